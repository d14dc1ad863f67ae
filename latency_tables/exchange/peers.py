"""The flat YAML tables of Once-for-All, ProxylessNAS and NSGANetV2."""

import re
from collections.abc import Mapping, Sequence
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from latency_tables.base.disk import read_text
from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network import ops
from latency_tables.network.blocks import Recipe, make_block
from latency_tables.network.ops import Shape
from latency_tables.spaces.layout import EMPTY, Layout, lay_out
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table
from latency_tables.tables.file import MAX_TABLE_BYTES, make_table


class Dialect(NamedTuple):
    block: str
    fields: tuple[str, ...]
    slots: dict[str, str | None]  # their name for each of our other slots; None if they lack it


_FIELDS = ("expand", "kernel", "stride", "idskip", "se", "hs")
DIALECTS = {
    "ofa": Dialect("expanded_conv", _FIELDS, {
        "stem": "Conv", "head": "Conv_1", "pool": "AvgPool2D", "mix": "Conv_2",
        "classifier": "Logits",
    }),
    "proxyless": Dialect("expanded_conv", _FIELDS[:4], {
        "stem": "Conv", "head": "Conv_1", "classifier": "Logits",
    }),
    "nsganetv2": Dialect("MBConv", _FIELDS[:5], {
        "stem": "first_conv", "head": "final_expand_layer", "pool": None,
        "mix": "feature_mix_layer", "classifier": "classifier",
    }),
}  # fmt: skip


def _shape(shape: Shape) -> str:
    return "x".join(map(str, (*shape[1:], shape[0])))


def _key(name: str, slot: str, recipe: Recipe) -> str | None:
    dialect, block, params = DIALECTS[name], make_block(recipe), dict(recipe.params)
    source = block.input[:1] if (name, slot) == ("nsganetv2", "classifier") else block.input
    shapes = f"input:{_shape(source)}-output:{_shape(block.output)}"
    if recipe.block != "mbconv":
        return dialect.slots[slot] and f"{dialect.slots[slot]}-{shapes}"
    middle = next(y[0] for node, _, y in block.walk() if node.name == "depthwise")
    values = {
        "expand": middle if name == "ofa" else params["expand"],
        "kernel": params["kernel"],
        "stride": params.get("stride", 1),
        "idskip": int(isinstance(block.nodes[-1].op, ops.Add)),
        "se": int(params.get("se", False)),
        "hs": int(params.get("act") == "hswish"),
    }
    return "-".join([dialect.block, shapes, *(f"{f}:{values[f]}" for f in dialect.fields)])


def fits(layout: Layout, name: str) -> bool:
    others = [slot.name for slot in layout.space.slots if slot.fixed.get("block") != "mbconv"]
    changed = any("swap" in slot.fixed for slot in layout.space.slots)  # their keys cannot say so
    return others == list(DIALECTS[name].slots) and not changed


def _entries(layout: Layout, name: str, at: int) -> list[tuple[str, list[int]]]:
    """Each of their keys at one resolution, with our rows that add up to it."""
    keyed: list[tuple[str, list[int]]] = []
    for slot in layout.slots:
        for row in sorted(set(np.ravel(slot.rows[at]).tolist()) - {EMPTY}):
            if key := _key(name, slot.name, layout.recipes[row]):
                keyed.append((key, [row]))
            else:  # their readers have no such row, so its time goes to the one before
                keyed[-1][1].append(row)
    return keyed


def export(table: Table, name: str) -> dict[str, bytes]:
    layout = table.layout
    files: dict[str, dict[str, float]] = {}
    for at, resolution in enumerate(table.space.resolutions):
        means = files.setdefault(
            f"{resolution}_lookup_table.yaml" if name == "ofa" else "table.yaml", {}
        )
        for key, rows in _entries(layout, name, at):
            if isfinite(ms := float(table.row_ms[rows].sum())) and means.setdefault(key, ms) != ms:
                raise InputError(
                    f"{key} differs between this table's resolutions, and the {name} format has "
                    "one row for all; use the ofa format, or import one resolution"
                )
    # PyYAML's writer gives floats the decimal point that its reader needs.
    return {
        file: yaml.dump(
            {key: {"mean": ms} for key, ms in means.items()}, Dumper=yaml.CSafeDumper
        ).encode()
        for file, means in files.items()
    }


def import_path(space: Space, path: Path, resolutions: Sequence[int] | None = None) -> Table:
    """From one file, or from a folder of them."""
    files = sorted(p for p in path.glob("*") if p.suffix.lower() in (".yaml", ".yml"))
    if path.is_dir() and not files:
        raise InputError(f"{path} holds no .yaml file")
    texts = {str(file): read_text(file, MAX_TABLE_BYTES) for file in files or [path]}
    return import_texts(space, texts, resolutions)


def import_texts(
    space: Space, texts: Mapping[str, str], resolutions: Sequence[int] | None = None
) -> Table:
    tables = {name: _read(name, text) for name, text in texts.items()}
    keys = [key for means in tables.values() for key in means]
    blocks = [key for key in keys if "-kernel:" in key]
    name = next(
        (n for n, d in DIALECTS.items() if blocks and f"-{d.fields[-1]}:" in blocks[0][-10:]), None
    )
    if name is None:
        raise InputError(f"{listing(texts)} is in none of the formats {listing(DIALECTS)}")
    stem = re.compile(rf"{DIALECTS[name].slots['stem']}-input:(\d{{1,4}})x", re.IGNORECASE)
    home = {int(m[1]): means for means in tables.values() for m in map(stem.match, means) if m}
    if not home or not set(resolutions or ()) <= set(home):
        raise InputError(f"{listing(texts)} has rows for resolutions {listing(sorted(home))} only")

    # Each of OFA's files was measured apart, so one block may differ between resolutions.
    layout = lay_out(space.at(resolutions or home), share_rows=False)
    if not fits(layout, name):
        raise InputError(f"this is a {name} table, and that format cannot hold {space.name}")
    row_ms = np.full(len(layout.recipes), np.nan)
    for at, resolution in enumerate(layout.space.resolutions):
        for key, (row, *merged) in _entries(layout, name, at):
            row_ms[row], row_ms[merged] = home[resolution].get(key.lower(), np.nan), 0.0
        for slot in layout.slots:
            rows = np.ravel(slot.rows[at])
            if EMPTY not in rows and np.isnan(row_ms[rows]).all():
                raise InputError(
                    f"no net of {space.name} can be priced at {resolution} px: the table lacks "
                    f"{_key(name, slot.name, layout.recipes[rows[0]])}. Is it for another width?"
                )
    return make_table(layout, row_ms, {"kind": "import", "format": name})


def _read(name: str, text: str) -> dict[str, float]:
    """Walks the parser's events: aliases and nesting cannot blow up, and lines are known."""
    means: dict[str, float] = {}
    path: list[Any] = []  # at each open mapping, the key whose value comes next
    lines: dict[str, int] = {}
    try:
        for event in yaml.parse(text, Loader=yaml.CSafeLoader):
            line = event.start_mark.line + 1 if event.start_mark else 0
            place = f"{name}, line {line}"
            if isinstance(event, yaml.MappingStartEvent) and len(path) < 2:
                path.append(None)
            elif isinstance(event, yaml.MappingEndEvent):
                path[-2:] = [None] * (len(path) - 1)
            elif isinstance(event, yaml.ScalarEvent) and path and path[-1] is None:
                path[-1] = event.value.strip().lower()
                if len(path) == 1:
                    lines[path[0]] = line
            elif isinstance(event, yaml.ScalarEvent) and len(path) == 2:
                if path[1] == "mean":
                    ms = _mean(event.value, f"{place}, {path[0]}")
                    if means.setdefault(path[0], ms) != ms:
                        raise InputError(f"{place}: {path[0]} appears twice, with different means")
                path[1] = None
            elif isinstance(event, yaml.NodeEvent):
                raise InputError(
                    f"{place}: expected `<block>: {{mean: <ms>}}`, as in {listing(DIALECTS)}"
                )
    except yaml.YAMLError as error:
        raise InputError(f"{name} is not valid YAML: {error}") from None
    for key in lines.keys() - means.keys():
        raise InputError(f"{name}, line {lines[key]}: {excerpt(key)} has no mean")
    return means


def _mean(text: str, place: str) -> float:
    try:
        if 0 < (ms := float(text)) < float("inf"):
            return ms
    except ValueError:
        pass
    raise InputError(f"{place}: the mean {excerpt(text)} is not a positive number")
