"""Triplets whose latencies were really measured: on a device now, or by someone else."""

import re
from pathlib import Path

import numpy as np

from latency_tables.errors import InputError, MeasurementError, listing
from latency_tables.exchange.records import read_records
from latency_tables.fitting.from_measurements import fit_table
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table
from pfnas_client.pfnas.verification import Measure
from pfnas_client.search import accuracy
from pfnas_client.search.evolution import Triplets

_PFNAS_COLUMN = re.compile(r"(w\d\.\d\.)?(mobile|cpu|gpu)_latency")  # theirs are in seconds


def measured(
    space: Space, count: int, seed: int, source: accuracy.Accuracy, measure: Measure
) -> Triplets:
    nets = space.sample_encoded(count, seed)
    scores = source(nets)  # first: it is the quicker one to fail
    results = measure(space.texts(nets))
    ms = np.array([result["latency_ms"] for result in results], dtype=float)
    if np.isnan(ms).mean() > 0.5:
        raise MeasurementError(next(result["error"] for result in results if "error" in result))
    return Triplets(nets, ms, scores).take(~np.isnan(ms))


def from_file(
    path: Path, space: Space, resolutions: list[int] | None, latency_column: str | None,
    accuracy_column: str | None,
) -> tuple[Space, Triplets, accuracy.Accuracy]:  # fmt: skip
    """The space at the file's resolutions, its triplets, and a surrogate for other nets."""
    records = read_records(path, space)
    found = [latency_column] if latency_column else [c for c in records.columns if "latency" in c]
    if len(found) != 1:
        raise InputError(
            f"name the latency in {path} with --latency-column; it has {listing(records.columns)}"
        )
    theirs = [c for c in records.columns if c.startswith("w") and _PFNAS_COLUMN.fullmatch(c)]
    if theirs and not any(space.name.endswith(column[:4]) for column in theirs):
        raise InputError(f"{path} is for width {theirs[0][1:4]}, not for {space.name}")
    ms = records.milliseconds(
        found[0], "s" if theirs and _PFNAS_COLUMN.fullmatch(found[0]) else "ms"
    )
    space = space.at(resolutions or set(records.nets[:, -1].tolist()))
    triplets = Triplets(records.nets, ms, accuracy.accuracy_column(records, accuracy_column))
    return space, triplets, accuracy.from_records(records, space, accuracy_column)


def table_of(space: Space, triplets: Triplets) -> Table:
    """To price the nets that were not measured."""
    return fit_table(space, triplets.nets, triplets.cost, space.resolutions)
