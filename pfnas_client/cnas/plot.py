"""Accuracy against each figure, with the limits drawn in."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from latency_tables.exchange.pictures import save_picture
from pfnas_client.cnas.rounds import Outcome


def plot_front(outcome: Outcome, winners: list[dict[str, Any]], path: Path) -> None:
    limits, (nets, accuracy) = outcome.limits, outcome.scored()
    fits, values = limits.feasible(nets), limits.values(nets)
    won = np.isin(limits.space.texts(nets), [winner["arch"] for winner in winners])
    figure = Figure((3.4 * (len(limits.figures) + 1), 3.8), layout="constrained")
    first, *rest = figure.subplots(1, len(limits.figures) + 1, sharey=True)
    phi = np.where(fits, limits.phi(nets), np.nan)
    order = np.argsort(phi)[: fits.sum()]
    first.step(
        phi[order], np.maximum.accumulate(accuracy[order]), where="post", linewidth=1, label="front"
    )
    panels = [(first, "Φ", phi, np.inf)]
    for axes, each, column in zip(rest, limits.figures, values.T, strict=True):
        unit, factor = (
            ("millions", 1e-6)
            if each.cost.kind not in ("latency", "memory")
            else (each.cost.unit, 1)
        )
        panels.append(
            (
                axes,
                f"{each.name} ({unit})",
                np.where(column < 1e15, column, np.nan) * factor,
                each.limit * factor,
            )
        )
    for axes, label, x, limit in panels:
        axes.scatter(x[~fits], accuracy[~fits], s=8, color="0.75")
        axes.scatter(x[fits], accuracy[fits], s=8, label="feasible")
        axes.scatter(x[won], accuracy[won], s=30, color="C3", label="returned")
        axes.set_xlabel(label, fontsize="small")
        if limit != np.inf:
            axes.axvline(limit, color="black", linestyle="--", linewidth=1)
    first.set_ylabel("accuracy")
    first.legend(frameon=False, loc="lower right")
    figure.suptitle(f"{limits.space.name}: {len(nets)} nets scored; dashed lines are the limits")
    save_picture(figure, path)
