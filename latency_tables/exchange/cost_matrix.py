"""A table in the shape that differentiable searches want."""

from typing import Any, NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError
from latency_tables.spaces.spelling import read_resolution
from latency_tables.tables.block_table import Table


class CostMatrix(NamedTuple):
    """A net costs `fixed_ms` plus one entry from each line of `ms`."""

    ms: Floats  # layers x choices; infinite where a layer lacks a choice, or the table a row
    layers: list[str]
    choices: list[dict[str, Any]]  # {} is "no block"
    fixed_ms: float


def cost_matrix(table: Table, resolution: int | None = None) -> CostMatrix:
    space = table.space
    pixels = read_resolution(resolution or space.spec.get("standard_resolution"))
    if pixels not in space.resolutions:
        raise table.layout.uncovered(pixels)
    lines: dict[str, dict[tuple[tuple[str, Any], ...], float]] = {}
    fixed_ms = 0.0
    for slot, placed in zip(space.slots, table.layout.slots, strict=True):
        rows = placed.rows[space.resolutions.index(pixels)]
        line: dict[tuple[tuple[str, Any], ...], float] = {}
        for cell in np.ndindex(rows.shape):
            codes = dict(zip(placed.variables, cell, strict=True))
            is_open = not slot.gate or slot.gate.values[codes[slot.gate.variable]]
            chosen = [space.choices.variables[at] for at, _ in slot.chosen.values()]
            picks = zip(chosen, slot.chosen.values(), strict=True)
            choice = tuple((v.field, v.options[codes[at]]) for v, (at, _) in picks if is_open)
            row = rows[cell]
            ms = float(np.nan_to_num(table.row_ms[row], nan=np.inf)) if row >= 0 else 0.0
            if line.setdefault(choice, ms) != ms:
                raise InputError(
                    f"{space.name} has no cost matrix: {slot.name} depends on other layers' choices"
                )
        if list(line) == [()]:
            fixed_ms += line[()]
        else:
            lines[slot.name] = line
    choices = list(dict.fromkeys(choice for line in lines.values() for choice in line))
    ms_matrix = np.array([[line.get(c, np.inf) for c in choices] for line in lines.values()])
    return CostMatrix(ms_matrix, list(lines), [dict(choice) for choice in choices], fixed_ms)
