"""Triplets whose latencies were really measured: on a device now, or earlier by someone else."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError, MeasurementError, listing
from latency_tables.exchange.records import Records, read_records
from latency_tables.spaces.space import Space
from pfnas_client.pfnas.verification import DISTURBED, Measure
from pfnas_client.results import Latency
from pfnas_client.search.accuracy import Accuracy
from pfnas_client.search.sources import read_accuracies
from pfnas_client.search.triplets import Triplets

# The PFNAS authors' file has such columns, under a width multiplier. Their unit is the second.
_AUTHORS_COLUMN = re.compile(r"(w(?P<width>\d\.\d)\.)?(mobile|cpu|gpu)_latency")
_COMPARED_NETS, _MAX_SCALE_DIFFERENCE = 3, 0.25


class TripletsFile(NamedTuple):
    """A file of archs, latencies and accuracies."""

    records: Records
    triplets: Triplets


def measure_triplets(
    space: Space, count: int, seed: int, accuracy: Accuracy, measure: Measure
) -> Triplets:
    """Measures random nets. Those that fail, or that are disturbed twice, are left out."""
    nets = space.sample_encoded(count, seed)
    scores = accuracy(nets)  # This comes first, since a bad source fails sooner than a device.
    archs = space.texts(nets)
    results = list(measure(archs))
    disturbed = [index for index, result in enumerate(results) if result.get("disturbed")]
    if disturbed:
        again = measure([archs[index] for index in disturbed])
        for index, result in zip(disturbed, again, strict=True):
            results[index] = result
    ms = np.array(list(map(_usable_ms, results)), dtype=float)
    is_lost = np.isnan(ms)
    if is_lost.mean() > 0.5:
        raise MeasurementError(results[int(is_lost.argmax())].get("error") or DISTURBED)
    return Triplets(nets, ms, scores).take(~is_lost)


def read_triplets(
    path: Path, space: Space, latency_column: str | None, accuracy_column: str | None
) -> TripletsFile:
    """Reads a file. A column that is not named is found by its header."""
    records = read_records(path, space)
    ms = _latencies(records, space, latency_column)
    return TripletsFile(
        records, Triplets(records.nets, ms, read_accuracies(records, accuracy_column))
    )


def require_same_scale(file: TripletsFile, accuracy: Accuracy) -> None:
    """Raises an InputError if a source's scores could not be ranked with the file's accuracies."""
    triplets = file.triplets
    in_space = np.flatnonzero(np.isin(triplets.nets[:, -1], accuracy.space.resolutions))
    some = triplets.take(in_space[:_COMPARED_NETS])
    if not len(some.nets):
        return
    in_file, from_source = some.accuracy.mean(), accuracy(some.nets).mean()
    if abs(in_file - from_source) > _MAX_SCALE_DIFFERENCE * abs(in_file) + triplets.accuracy.std():
        raise InputError(
            f"--accuracy gives about {from_source:.3g} for nets that have {in_file:.3g} in "
            f"{file.records.path}, and the two would be ranked together; use one scale, or leave "
            "--accuracy out"
        )


def _usable_ms(result: Latency) -> float | None:
    return None if result.get("disturbed") else result["latency_ms"]


def _latencies(records: Records, space: Space, column: str | None) -> Floats:
    found = [column] if column else [name for name in records.columns if "latency" in name]
    if len(found) != 1:
        raise InputError(
            f"name the latency in {records.path} with --latency-column; "
            f"it has {listing(records.columns)}"
        )
    matches = filter(None, map(_AUTHORS_COLUMN.fullmatch, records.columns))
    widths = [match["width"] for match in matches if match["width"]]
    if widths and not any(space.name.endswith(f"w{width}") for width in widths):
        raise InputError(f"{records.path} is for width {widths[0]}, not for {space.name}")
    is_authors = bool(widths and _AUTHORS_COLUMN.fullmatch(found[0].lower()))
    return records.milliseconds(found[0], "s" if is_authors else None)
