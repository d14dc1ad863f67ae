"""A table as CSV: one line for each block."""

import csv
import io

from latency_tables.tables.block_table import Table


def _text(value: object) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = str(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_files(table: Table) -> dict[str, bytes]:
    rows = table.document["rows"]
    params = list(dict.fromkeys(name for row in rows for name in row["params"]))
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(map(_text, ["key", "block", "input", "output", *params, "latency_ms"]))
    for row in rows:
        shapes = ["x".join(map(str, row[side])) for side in ("input", "output")]
        cells = [row["key"], row["block"], *shapes, *(row["params"].get(p, "") for p in params)]
        writer.writerow([*map(_text, cells), row["ms"]])  # no number is an empty cell
    return {"table.csv": out.getvalue().encode()}
