"""Whether a table still holds, from a few nets measured now."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from latency_tables.errors import InputError, MeasurementError, NotCoveredError
from latency_tables.fitting.judging import mean_error
from latency_tables.lowering.model_file import model_bytes
from latency_tables.network.graph import Network
from latency_tables.tables.block_table import Table

if TYPE_CHECKING:
    from latency_tables.tables.kernel_table import KernelTable

NETS, VISITS = 12, 3
_MIN_TOLERANCE, _MAX_TOLERANCE = 3.0, 10.0  # percent


def nets_to_check(table: Table) -> list[str]:
    """Some of the table's reference nets, and some it has never seen."""
    drawn = table.space.sample_encoded(20_000)
    priced = drawn[~np.isnan(table.priced(drawn))][:NETS]
    if not len(priced):
        raise InputError("this table has too many missing rows to draw nets from")
    references = [net["arch"] for net in table.document["references"]][: NETS // 3]
    return (references + table.space.texts(priced))[:NETS]


def models_to_check(table: "KernelTable") -> Iterator[tuple[dict[str, Any], bytes]]:
    """A kernel table's reference nets: what it says of each, and the file."""
    for net in table.document["references"]:
        how = table.target["batch"], table.target["precision"]
        content = model_bytes(Network.read(net["network"]), table.format, *how)
        with suppress(NotCoveredError):
            yield {"arch": net["arch"]} | table.predict_model(table.read(content)).result(), content


def judge(
    said: list[dict[str, Any]],
    results: list[dict[str, Any]],
    tolerance_percent: float | None = None,
) -> dict[str, Any]:
    """By default a table may be off by what its own interval allows, within 3 to 10%."""
    archs = [each["arch"] for each in said]
    for arch, result in zip(archs, results, strict=True):
        if result.get("error"):
            raise MeasurementError(f"{arch} could not be measured: {result['error']}")
    predicted, measured = (np.array([r["latency_ms"] for r in each]) for each in (said, results))
    if tolerance_percent is None:
        high = np.array([each["high_ms"] or 1.05 * each["latency_ms"] for each in said])
        reach = 100 * float(np.mean(high / predicted - 1))
        tolerance_percent = round(min(max(reach, _MIN_TOLERANCE), _MAX_TOLERANCE), 1)
    shift = float(np.median(measured / predicted))
    error = mean_error(predicted, measured)
    return {
        "holds": error <= tolerance_percent,
        "mean_percent": error,
        "tolerance_percent": tolerance_percent,
        "shift_percent": round(100 * (shift - 1), 2),
        "mean_percent_without_shift": mean_error(predicted * shift, measured),
        "table": said[0]["table"],
        "nets": [
            {"arch": arch, "measured_ms": now, "predicted_ms": then}
            for arch, now, then in zip(archs, measured.tolist(), predicted.tolist(), strict=True)
        ],
    }
