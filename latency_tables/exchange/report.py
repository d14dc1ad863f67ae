"""A picture of a table: predicted against measured, and where the time goes."""

import io
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latency_tables.base.disk import require_writable, write_whole
from latency_tables.errors import InputError, listing
from latency_tables.tables.block_table import Table
from latency_tables.tables.file import AnyTable


def require_picture(path: Path) -> None:
    require_writable(path)
    kinds = ("png", "svg", "pdf", "jpg")
    if path.suffix[1:].lower() not in kinds:
        raise InputError(f"{path}: a picture's name ends in one of {listing(kinds)}")


def save_picture(figure: Figure, path: Path) -> None:
    require_picture(path)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    write_whole(path, picture.getvalue())


def write_report(table: AnyTable, path: Path) -> None:
    figure = Figure((11, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    target = table.target or {}
    where = f" on {target['hardware']}, {target['runtime']}" if target else ""
    figure.suptitle(f"{table.summary()['space']}{where}", parse_math=False)
    _held_out(left, table)
    if isinstance(table, Table):
        _slots(right, table)
    else:
        rows = sorted(table.document["rows"], key=lambda row: row["measured"])[-24:]
        right.barh(range(len(rows)), [row["measured"] for row in rows], log=True)
        right.set_yticks(range(len(rows)), [r["kernel"] for r in rows], size=7, parse_math=False)
        right.set_title("Kernels measured")
    save_picture(figure, path)


def _held_out(axes: Axes, table: AnyTable) -> None:
    if not (table.error and table.document["test"]):
        axes.set_title("No measured error")
        axes.set_axis_off()
        return
    test = table.document["test"]
    measured, predicted = ([net[key] for net in test] for key in ("measured_ms", "predicted_ms"))
    ends = np.array([0.9 * min(measured), 1.05 * max(measured)])
    axes.fill_between(ends, 0.95 * ends, 1.05 * ends, color="0.9", label="within 5%")
    axes.plot(ends, ends, color="0.5", linewidth=1)
    axes.scatter(measured, predicted, s=16, zorder=3, label="nets not fitted to")
    title = f"Mean error {table.error['mean_percent']:.1f}% on {table.error['nets']} nets"
    axes.set(xlabel="measured (ms)", ylabel="predicted (ms)", title=title)
    axes.legend(frameon=False)


def _slots(axes: Axes, table: Table) -> None:
    names, low, mean, high = zip(*table.slot_costs(), strict=True)
    reach = np.abs(np.array([low, high]) - mean)
    axes.bar(range(len(names)), mean, yerr=reach, error_kw={"elinewidth": 1, "ecolor": "0.3"})
    axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    title = f"Blocks at {table.space.resolutions[-1]} px: mean, cheapest and dearest choice"
    axes.set(ylabel="ms", title=title)
