"""Imports and exports the flat YAML tables of Once-for-All, ProxylessNAS and NSGANetV2.

Such a table maps a key that describes a block to its mean latency in milliseconds:

    Conv-input:224x224x3-output:112x112x24:
      mean: 3.17
"""

import re
from collections.abc import Mapping, Sequence
from math import isfinite
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from latency_tables.base.arrays import Floats
from latency_tables.base.disk import read_text
from latency_tables.base.identifiers import digest
from latency_tables.base.outputs import FileKind
from latency_tables.base.table_format import MAX_TABLE_BYTES
from latency_tables.errors import InputError, listing
from latency_tables.exchange.peer_yaml import Means, read_means
from latency_tables.network import ops
from latency_tables.network.blocks import Recipe, make_block
from latency_tables.network.ops import Shape
from latency_tables.spaces.layout import EMPTY, Layout, lay_out
from latency_tables.spaces.space import Space
from latency_tables.tables.block_rows import BlockRows
from latency_tables.tables.block_table import Table
from latency_tables.tables.heading import Heading, Source


class Dialect(NamedTuple):
    """How one tool writes the keys of its table."""

    block: str
    """The tool's name for an mbconv block."""
    fields: tuple[str, ...]
    """The properties of an mbconv block that its key lists."""
    slots: dict[str, str | None]
    """The tool's name for each of our other slots, or None where it has no row for one."""


DIALECTS = {
    "ofa": Dialect(
        block="expanded_conv",
        fields=("expand", "kernel", "stride", "idskip", "se", "hs"),
        slots={
            "stem": "Conv",
            "head": "Conv_1",
            "pool": "AvgPool2D",
            "mix": "Conv_2",
            "classifier": "Logits",
        },
    ),
    "proxyless": Dialect(
        block="expanded_conv",
        fields=("expand", "kernel", "stride", "idskip"),
        slots={"stem": "Conv", "head": "Conv_1", "classifier": "Logits"},
    ),
    "nsganetv2": Dialect(
        block="MBConv",
        fields=("expand", "kernel", "stride", "idskip", "se"),
        slots={
            "stem": "first_conv",
            "head": "final_expand_layer",
            "pool": None,
            "mix": "feature_mix_layer",
            "classifier": "classifier",
        },
    ),
}


class _Entry(NamedTuple):
    """One key of another tool's table, and our rows whose times add up to its mean."""

    key: str
    rows: list[int]


def fits(layout: Layout, name: str) -> bool:
    """Says whether the named format has a key for every block of the layout's space."""
    return _can_hold(layout.space, name)


def export(table: Table, name: str) -> dict[str, bytes]:
    """Returns the table in the named format, as the contents of files by their usual names."""
    files: dict[str, Means] = {}
    for position, resolution in enumerate(table.space.resolutions):
        file = f"{resolution}_lookup_table.yaml" if name == "ofa" else "table.yaml"
        means = files.setdefault(file, {})
        for entry in _entries(table.layout, name, position):
            ms = float(table.row_ms[entry.rows].sum())
            if isfinite(ms) and means.setdefault(entry.key, ms) != ms:
                raise InputError(
                    f"{entry.key} differs between this table's resolutions, and the {name} format "
                    "has one row for all; use the ofa format, or import one resolution"
                )
    return {file: _signed_yaml(means) for file, means in files.items()}


def import_path(space: Space, path: Path, resolutions: Sequence[int] | None = None) -> Table:
    """Makes a table of the space from another tool's YAML file, or from a folder of them."""
    files = sorted(file for file in path.glob("*") if file.suffix.lower() in (".yaml", ".yml"))
    if path.is_dir() and not files:
        raise InputError(f"{path} holds no .yaml file")
    texts = {str(file): read_text(file, MAX_TABLE_BYTES) for file in files or [path]}
    return import_texts(space, texts, resolutions)


def import_texts(
    space: Space, texts: Mapping[str, str], resolutions: Sequence[int] | None = None
) -> Table:
    """Makes a table of the space from the texts of another tool's files, given by file name.

    The format is recognised from the keys. The default is every resolution that the files cover.
    """
    files = read_means(texts)
    name = _recognise_format(files)
    by_resolution = _sort_by_resolution(files, DIALECTS[name])
    if not by_resolution or not set(resolutions or ()) <= set(by_resolution):
        raise InputError(
            f"{listing(texts)} has rows for resolutions {listing(sorted(by_resolution))} only"
        )
    if not _can_hold(space, name):
        raise InputError(f"this is a {name} table, and that format cannot hold {space.name}")

    # Each of OFA's files was measured apart, so one block may differ between resolutions.
    layout = lay_out(space.at(resolutions or by_resolution), share_rows=False)
    row_ms = np.full(len(layout.recipes), np.nan)
    for position, resolution in enumerate(layout.space.resolutions):
        for entry in _entries(layout, name, position):
            row_ms[entry.rows] = 0.0
            row_ms[entry.rows[0]] = by_resolution[resolution].get(entry.key.lower(), np.nan)
        _require_a_priced_net(layout, row_ms, name, position)
    return Table.new(
        Heading(source=Source(kind="import", format=name)), BlockRows.of(layout, row_ms)
    )


def _can_hold(space: Space, name: str) -> bool:
    other_slots = [slot.name for slot in space.slots if slot.fixed.get("block") != "mbconv"]
    # A key cannot say that an op was swapped, or that a variant put another block in the slot.
    is_changed = any("swap" in slot.fixed or "variant" in slot.chosen for slot in space.slots)
    return other_slots == list(DIALECTS[name].slots) and not is_changed


def _entries(layout: Layout, name: str, position: int) -> list[_Entry]:
    """Returns the format's entries for the resolution at this position among the layout's."""
    entries: list[_Entry] = []
    for slot in layout.slots:
        for row in sorted(set(np.ravel(slot.rows[position]).tolist()) - {EMPTY}):
            key = _key(name, slot.name, layout.recipes[row])
            if key:
                entries.append(_Entry(key, [row]))
            else:
                # The tool's reader has no such row, so the time goes to the row before it.
                entries[-1].rows.append(row)
    return entries


def _key(name: str, slot: str, recipe: Recipe) -> str | None:
    """Returns the named format's key for a block, or None if the format has no row for it."""
    dialect, block, params = DIALECTS[name], make_block(recipe), dict(recipe.params)
    is_input_flat = (name, slot) == ("nsganetv2", "classifier")
    source = block.input[:1] if is_input_flat else block.input
    shapes = f"input:{_channels_last(source)}-output:{_channels_last(block.output)}"
    if recipe.block != "mbconv":
        return f"{dialect.slots[slot]}-{shapes}" if dialect.slots[slot] else None
    expanded = next(output[0] for node, _, output in block.walk() if node.name == "depthwise")
    values = {
        "expand": expanded if name == "ofa" else params["expand"],
        "kernel": params["kernel"],
        "stride": params.get("stride", 1),
        "idskip": int(isinstance(block.nodes[-1].op, ops.Add)),
        "se": int(any(isinstance(node.op, ops.Scale) for node in block.nodes)),
        "hs": int(params.get("act") == "hswish"),
    }
    fields = (f"{field}:{values[field]}" for field in dialect.fields)
    return "-".join([dialect.block, shapes, *fields])


def _channels_last(shape: Shape) -> str:
    return "x".join(map(str, (*shape[1:], shape[0])))


def _recognise_format(files: Mapping[str, Means]) -> str:
    """Returns the name of the format whose last field ends the key of the first mbconv block."""
    block_keys = (key for means in files.values() for key in means if "-kernel:" in key)
    last_field = next(block_keys, "").rpartition("-")[2].partition(":")[0]
    for name, dialect in DIALECTS.items():
        if dialect.fields[-1] == last_field:
            return name
    raise InputError(f"{listing(files)} is in none of the formats {listing(DIALECTS)}")


def _sort_by_resolution(files: Mapping[str, Means], dialect: Dialect) -> dict[int, Means]:
    """Returns, for each resolution, the means of the file that has a stem for it."""
    stem = re.compile(rf"{dialect.slots['stem']}-input:(\d{{1,4}})x", re.IGNORECASE)
    file_of: dict[int, str] = {}
    for file, means in files.items():
        for resolution in {int(found[1]) for found in map(stem.match, means) if found}:
            first = file_of.setdefault(resolution, file)
            if first != file and files[first] != means:
                raise InputError(
                    f"{first} and {file} both have rows for {resolution} px; import one of them"
                )
    return {resolution: files[file] for resolution, file in file_of.items()}


def _require_a_priced_net(layout: Layout, row_ms: Floats, name: str, position: int) -> None:
    """Raises an InputError if a slot that every net fills has no number at one resolution."""
    for slot in layout.slots:
        rows = np.ravel(slot.rows[position])
        if EMPTY not in rows and np.isnan(row_ms[rows]).all():
            key = _key(name, slot.name, layout.recipes[rows[0]])
            raise InputError(
                f"no net of {layout.space.name} can be priced at "
                f"{layout.space.resolutions[position]} px: the table lacks "
                f"{key}. Is it for another width?"
            )


def _signed_yaml(means: Means) -> bytes:
    """Returns the content of a file: a comment that marks it as ours, and then the means."""
    # PyYAML's writer gives floats the decimal point that its reader needs.
    body = yaml.dump({key: {"mean": ms} for key, ms in means.items()}, Dumper=yaml.CSafeDumper)
    return f"{_signature(body)}\n{body}".encode()


def _signature(body: str) -> str:
    return f"# Exported by latlab. Checksum of the lines below: {digest(body)}"


def _is_unedited_export(path: Path) -> bool:
    try:
        first_line, _, body = read_text(path, MAX_TABLE_BYTES).replace("\r\n", "\n").partition("\n")
    except InputError:
        return False
    return first_line == _signature(body)


EXPORTED_YAML = FileKind("an unedited YAML export", _is_unedited_export)
"""The files that `export` makes. Another tool's table is none, and nor is an edited export."""
