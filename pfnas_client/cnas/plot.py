"""Draws a search's accuracies against phi and against each figure, with the limits."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from latency_tables.base.arrays import Floats
from pfnas_client.cnas.history import History
from pfnas_client.cnas.limits import UNPRICED, Constraint
from pfnas_client.search.winners import Winner


class _Panel(NamedTuple):
    label: str
    values: Floats
    """The position of each net along the axis. A net with NaN is not drawn."""
    limit: float = np.inf


def draw_front(history: History, winners: list[Winner]) -> Figure:
    """Returns a figure with a panel for phi, and one for each constraint."""
    limits = history.limits
    nets, accuracy = history.scored()
    is_feasible = limits.feasible(nets)
    is_winner = np.isin(limits.space.texts(nets), [winner["arch"] for winner in winners])
    phi = np.where(is_feasible, limits.phi(nets), np.nan)
    panels = [_Panel("Φ", phi), *map(_panel, limits.constraints, limits.values(nets).T)]

    figure = Figure((3.4 * len(panels), 3.8), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    order = np.argsort(phi)[: is_feasible.sum()]
    best_so_far = np.maximum.accumulate(accuracy[order])
    all_axes[0].step(phi[order], best_so_far, where="post", linewidth=1, label="front")
    for axes, (label, values, limit) in zip(all_axes, panels, strict=True):
        axes.scatter(values[~is_feasible], accuracy[~is_feasible], s=8, color="0.75")
        axes.scatter(values[is_feasible], accuracy[is_feasible], s=8, label="feasible")
        axes.scatter(values[is_winner], accuracy[is_winner], s=30, color="C3", label="returned")
        axes.set_xlabel(label, fontsize="small")
        if limit != np.inf:
            axes.axvline(limit, color="black", linestyle="--", linewidth=1)
    all_axes[0].set_ylabel("accuracy")
    all_axes[0].legend(frameon=False, loc="lower right")
    figure.suptitle(f"{limits.space.name}: {len(nets)} nets scored; dashed lines are the limits")
    return figure


def _panel(constraint: Constraint, values: Floats) -> _Panel:
    is_count = constraint.cost.kind not in ("latency", "memory")
    unit, factor = ("millions", 1e-6) if is_count else (constraint.cost.unit, 1)
    shown = np.where(values < UNPRICED, values * factor, np.nan)
    return _Panel(f"{constraint.name} ({unit})", shown, constraint.limit * factor)
