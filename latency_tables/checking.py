"""Whether a table still holds, from a few nets measured now."""

from typing import Any

import numpy as np

from latency_tables.errors import InputError, MeasurementError
from latency_tables.fitting.judging import mean_error
from latency_tables.table import Table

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


def judge(
    table: Table, results: list[dict[str, Any]], tolerance_percent: float | None = None
) -> dict[str, Any]:
    """By default it may be off by what its own interval allows, within 3 to 10%."""
    for failed in (result for result in results if result.get("error")):
        raise MeasurementError(f"{failed['arch']} could not be measured: {failed['error']}")
    archs = [result["arch"] for result in results]
    measured = np.array([result["latency_ms"] for result in results])
    predicted, bounds = table.predict_many(archs), table.bounds(archs)
    if tolerance_percent is None:
        reach = 100 * float(np.mean(bounds[1] / predicted - 1)) if bounds else 5.0
        tolerance_percent = round(min(max(reach, _MIN_TOLERANCE), _MAX_TOLERANCE), 1)
    shift = float(np.median(measured / predicted))
    error = mean_error(predicted, measured)
    return {
        "holds": error <= tolerance_percent,
        "mean_percent": error,
        "tolerance_percent": tolerance_percent,
        "shift_percent": round(100 * (shift - 1), 2),
        "mean_percent_without_shift": mean_error(predicted * shift, measured),
        "table": table.id,
        "nets": [
            {"arch": arch, "measured_ms": now, "predicted_ms": then}
            for arch, now, then in zip(archs, measured.tolist(), predicted.tolist(), strict=True)
        ],
    }
