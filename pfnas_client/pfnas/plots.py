"""Draws the frontier, and where the controller's samples fall."""

import numpy as np
from matplotlib.figure import Figure

from pfnas_client.pfnas.frontier import Frontier
from pfnas_client.search.costs import CostFunction
from pfnas_client.search.winners import Winner

_MAX_POINTS, _SAMPLES_PER_BUDGET, _BINS, _MAX_LEGEND_ENTRIES = 4000, 1000, 120, 10


def draw_frontier(frontier: Frontier, results: list[Winner]) -> Figure:
    """Returns accuracy against cost for the random nets, the best nets and the winners."""
    figure = Figure((7, 4.6), layout="constrained")
    axes, cost = figure.subplots(), frontier.cost
    if frontier.random_sample:
        _, costs, accuracies = (column[:_MAX_POINTS] for column in frontier.random_sample)
        axes.scatter(costs, accuracies, s=3, color="0.75", label="random nets")
    axes.step(frontier.known.cost, frontier.known.accuracy, where="post", label="best nets scored")
    winners = [result for result in results if result["arch"]]
    axes.scatter(
        cost(cost.space.encode([winner["arch"] for winner in winners])),
        [winner["accuracy"] for winner in winners],
        color="C3",
        zorder=3,
        label="winners",
    )
    for budget in frontier.budgets:
        axes.axvline(budget, color="0.5", linestyle=":", linewidth=1)
    title = f"{cost.space.name}: {frontier.method}"
    axes.set(xlabel=_axis_label(cost), ylabel="accuracy score", title=title)
    axes.legend(frameon=False, loc="lower right")
    return figure


def draw_histograms(frontier: Frontier) -> Figure:
    """Returns the costs of random nets, above those of the controller's nets for each budget."""
    figure = Figure((7, 5.2), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    cost = frontier.cost
    low, high = cost(cost.extremes)
    bins = np.linspace(0.99 * low, 1.01 * high, _BINS).tolist()
    if frontier.random_sample:
        top.hist(frontier.random_sample.cost, bins, color="0.6")
    top.set(title="Random nets", ylabel="nets")

    budgets = frontier.budgets if frontier.controllers else []
    for number, budget in enumerate(budgets):
        costs, colour = cost(frontier.sample_encoded(budget, _SAMPLES_PER_BUDGET)), f"C{number}"
        label = f"{budget:g}: {np.mean(costs <= budget):.0%} meet it"
        bottom.hist(costs[np.isfinite(costs)], bins, color=colour, alpha=0.7, label=label)
        bottom.axvline(budget, color=colour, linestyle=":", linewidth=1)
    title = f"{_SAMPLES_PER_BUDGET:,} of the controller's samples for each budget"
    bottom.set(title=title, xlabel=_axis_label(cost), ylabel="nets")
    if 0 < len(budgets) <= _MAX_LEGEND_ENTRIES:
        bottom.legend(frameon=False, fontsize="small")
    return figure


def _axis_label(cost: CostFunction) -> str:
    remark = ", top of the 95% interval" if cost.is_upper_bound else ""
    return f"{cost.kind} ({cost.unit}{remark})"
