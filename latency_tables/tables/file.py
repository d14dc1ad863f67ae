"""The table file: plain JSON that holds all it takes to price an arch or a model."""

import json
import re
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.base.disk import read_bytes, write_whole
from latency_tables.base.identifiers import NAME, SPACE_NAME, digest
from latency_tables.errors import InputError, excerpt
from latency_tables.network.blocks import Recipe, make_block
from latency_tables.spaces.layout import EMPTY, Layout, SlotRows
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Spread, Table

if TYPE_CHECKING:
    from latency_tables.tables.kernel_table import KernelTable

AnyTable: TypeAlias = "Table | KernelTable"

FORMAT, VERSION = "latlab-table", 1
MAX_TABLE_BYTES = 32 * 2**20

_TARGET_KEYS = {
    "hardware", "runtime", "runtime_version", "backend", "threads", "cores", "batch", "precision",
    "details",
}  # fmt: skip


def load_table(path: str | PathLike[str]) -> AnyTable:
    return parse_table(read_bytes(Path(path), MAX_TABLE_BYTES), str(path))


def save_table(table: AnyTable, path: str | PathLike[str]) -> None:
    write_whole(Path(path), table_bytes(table))


def table_bytes(table: AnyTable) -> bytes:
    """One line for each row, slot and test net, so that the file can be read and compared."""
    parts = []
    for name, value in table.document.items():
        listed = isinstance(value, list) and value
        lines = ",\n".join(f"  {json.dumps(entry)}" for entry in value) if listed else None
        parts.append(f" {json.dumps(name)}: " + (f"[\n{lines}\n ]" if lines else json.dumps(value)))
    return ("{\n" + ",\n".join(parts) + "\n}\n").encode()


def parse_table(content: bytes | str, name: str = "the table") -> AnyTable:
    try:
        document = json.loads(content, parse_constant=_no_number)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name} is not JSON ({error}); `latlab import` reads other tools' tables"
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f'{name} is not a latlab table: it lacks "format": "{FORMAT}"')
    if document.get("version") != VERSION or document.get("model") not in ("sum", "kernels"):
        raise InputError(
            f"{name} is {FORMAT} version {excerpt(document.get('version'))} with a "
            f"{excerpt(document.get('model'))} model; this latlab reads version {VERSION} "
            "with a 'sum' or 'kernels' model. Upgrade latlab"
        )
    try:
        _check_heading(document)
        return _read(document) if document["model"] == "sum" else _read_kernels(document)
    except KeyError as error:
        raise InputError(f"{name} is damaged: it lacks {error}") from None
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise InputError(f"{name} is damaged: {error}") from None


def _no_number(name: str) -> None:
    raise ValueError(f"it holds {name}")


def _check_heading(document: dict[str, Any]) -> None:
    """The parts that are shown or filed rather than computed with."""
    target, error, interval = document["target"], document["error"], document["interval"]
    shapes = {
        "id": re.fullmatch("[0-9a-f]{16}", document["id"]),
        "created": datetime.fromisoformat(document["created"]),
        "source": isinstance(document["source"], dict),
        "space": document["model"] != "sum" or re.fullmatch(SPACE_NAME, document["space"]["name"]),
        "interval": interval is None
        or (0 <= interval["relative"] < 10 and 0 < interval["reach"] < 100),
        "target": target is None
        or (target.keys() >= _TARGET_KEYS and re.fullmatch(NAME, target["device"])),
        "error": error is None
        or (error["mean_percent"] >= 0 and "verdict" in error and error["nets"] > 0),
        "references": all(isinstance(net["arch"], str) for net in document["references"]),
        "test": all(min(net["measured_ms"], net["predicted_ms"]) > 0 for net in document["test"]),
    }
    for part in (part for part, is_right in shapes.items() if not is_right):
        raise ValueError(f"its {part} is malformed")


def _read_kernels(document: dict[str, Any]) -> "KernelTable":
    from latency_tables.tables.kernel_table import KernelTable

    if not (document["target"] and document["error"]):
        raise ValueError("a kernel table has a target and an error")
    return KernelTable(document)


def _read(document: dict[str, Any]) -> Table:
    space, rows = Space(document["space"]), document["rows"]
    row_ms = np.array([np.nan if row["ms"] is None else row["ms"] for row in rows], dtype=float)
    known = np.array([row["ms"] is not None for row in rows], dtype=bool)
    for at in np.flatnonzero(known & ~((row_ms >= 0) & (row_ms < np.inf)))[:1]:
        raise ValueError(f"row {at} takes {rows[at]['ms']} ms")
    slots = []
    for slot in document["slots"]:
        shape = (len(space.resolutions), *space.choices.sizes[slot["variables"]])
        picked = np.array(slot["rows"], dtype=np.intp).reshape(shape)
        if picked.min() < EMPTY or picked.max() >= len(rows) or min([0, *slot["variables"]]) < 0:
            raise ValueError(f"slot {excerpt(slot['name'])} refers to a row that does not exist")
        slots.append(SlotRows(slot["name"], tuple(slot["variables"]), picked))
    if [slot.name for slot in slots] != [slot.name for slot in space.slots]:
        raise ValueError("its slots are not those of its space")
    spread = None
    if interval := document["interval"]:
        own, shared = (
            np.array([row[key] for row in rows], float) for key in ("sd_ms", "shared_ms")
        )
        spread = Spread(float(interval["relative"]), own, shared, float(interval["reach"]))
        if not np.isfinite(
            [own.sum(), shared.sum(axis=1).sum(), spread.relative, spread.reach]
        ).all():
            raise ValueError("its interval is not a number")
    recipes = [Recipe.of(row["block"], row["params"], row["input"]) for row in rows]
    return Table(document, Layout(space, recipes, slots), row_ms, spread)


def _rounded(value: float, digits: int) -> float | None:
    return None if np.isnan(value) else float(f"{value:.{digits}g}")


def make_table(
    layout: Layout,
    row_ms: Floats,
    source: dict[str, Any],
    *,
    target: dict[str, Any] | None = None,
    error: dict[str, Any] | None = None,
    spread: Spread | None = None,
    lone_ms: Floats | None = None,
    references: list[dict[str, Any]] | None = None,
    test: list[dict[str, Any]] | None = None,
    stamp: dict[str, str] | None = None,
) -> Table:
    """NaN in `row_ms` is a row with no number. `stamp` sets its id and its time."""
    rows = []
    for at, recipe in enumerate(layout.recipes):
        block = make_block(recipe)
        row: dict[str, Any] = {
            "key": block.key,
            "block": recipe.block,
            "params": recipe.shown,
            "input": recipe.input,
            "output": block.output,
            "ms": None if np.isnan(row_ms[at]) else float(row_ms[at]),
        }
        if lone_ms is not None:
            row["lone_ms"] = _rounded(lone_ms[at], 5)
        if spread:
            row["sd_ms"] = _rounded(spread.own_ms[at], 3)
            row["shared_ms"] = [_rounded(value, 3) for value in spread.shared_ms[at]]
        rows.append(row)
    content = {
        "target": target,
        "source": source,
        "error": error,
        "interval": spread and {"relative": spread.relative, "reach": spread.reach},
        "space": layout.space.spec,
        "rows": rows,
        "slots": [
            {"name": slot.name, "variables": slot.variables, "rows": slot.rows.ravel().tolist()}
            for slot in layout.slots
        ],
        "references": references or [],
        "test": test or [],
    }
    return _read(_document("sum", content) | (stamp or {}))


def make_kernel_table(content: dict[str, Any]) -> "KernelTable":
    return _read_kernels(_document("kernels", content))


def _document(model: str, content: dict[str, Any]) -> dict[str, Any]:
    """As it will be once written and read again."""
    created = datetime.now(UTC).isoformat(timespec="seconds")
    head = {"format": FORMAT, "version": VERSION, "id": "", "created": created, "model": model}
    document = head | {name: part for name, part in content.items() if name not in head}
    return dict(json.loads(json.dumps(document | {"id": digest(document)}, allow_nan=False)))
