"""The frontier, and where the controller's samples fall."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from latency_tables.exchange.pictures import save_picture
from pfnas_client.pfnas.frontier import Frontier, Result


def _label(frontier: Frontier) -> str:
    cost = frontier.cost
    bounded = cost.kind == "latency" and cost.table and cost.table.heading.interval
    return f"{cost.kind} ({cost.unit}{', top of the 95% interval' if bounded else ''})"


def plot_frontier(frontier: Frontier, results: list[Result], path: Path) -> None:
    figure = Figure((7, 4.6), layout="constrained")
    axes, cost = figure.subplots(), frontier.cost
    if sample := frontier.random_sample:
        axes.scatter(
            sample.cost[:4000], sample.accuracy[:4000], s=3, color="0.75", label="random nets"
        )
    axes.step(frontier.known.cost, frontier.known.accuracy, where="post", label="best nets scored")
    winners = [result for result in results if result["arch"]]
    costs = cost(cost.space.encode([result["arch"] for result in winners]))
    axes.scatter(
        costs, [result["accuracy"] for result in winners], color="C3", zorder=3, label="winners"
    )
    for budget in frontier.budgets:
        axes.axvline(budget, color="0.5", linestyle=":", linewidth=1)
    axes.set(
        xlabel=_label(frontier),
        ylabel="accuracy score",
        title=f"{cost.space.name}: {frontier.method}",
    )
    axes.legend(frameon=False, loc="lower right")
    save_picture(figure, path)


def plot_histograms(frontier: Frontier, path: Path) -> None:
    figure = Figure((7, 5.2), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    cost = frontier.cost
    low, high = cost(cost.ends)
    bins = np.linspace(0.99 * low, 1.01 * high, 120).tolist()
    if frontier.random_sample:
        top.hist(frontier.random_sample.cost, bins, color="0.6")
    for at, budget in enumerate(frontier.budgets if frontier.controllers else []):
        costs = cost(frontier.sample_encoded(budget, 1000))
        label = f"{budget:g}: {np.mean(costs <= budget):.0%} meet it"
        bottom.hist(costs[np.isfinite(costs)], bins, color=f"C{at}", alpha=0.7, label=label)
        bottom.axvline(budget, color=f"C{at}", linestyle=":", linewidth=1)
    top.set(title="Random nets", ylabel="nets")
    bottom.set(
        title="1,000 of the controller's samples for each budget",
        xlabel=_label(frontier),
        ylabel="nets",
    )
    if frontier.controllers and len(frontier.budgets) <= 10:
        bottom.legend(frameon=False, fontsize="small")
    save_picture(figure, path)
