"""A block table in the shape that differentiable searches want."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError
from latency_tables.spaces.layout import EMPTY
from latency_tables.spaces.spelling import read_resolution
from latency_tables.tables.block_table import Table

# A layer's choice is the option of each of its fields. It is empty where there is no block.
Choice = tuple[tuple[str, Any], ...]


class CostMatrix(NamedTuple):
    """A net costs `fixed_ms` plus one entry from each line of `ms`."""

    ms: Floats
    """A line for each layer and a column for each choice. A choice with no price is infinite."""
    layers: list[str]
    choices: list[dict[str, Any]]
    """The options that each column stands for. The empty dict means that there is no block."""
    fixed_ms: float


def cost_matrix(table: Table, resolution: int | None = None) -> CostMatrix:
    """Returns each layer's cost for each of its choices, by default at the standard resolution."""
    space = table.space
    pixels = read_resolution(resolution or space.spec.get("standard_resolution"))
    if pixels not in space.resolutions:
        raise table.layout.uncovered(pixels)
    lines: dict[str, dict[Choice, float]] = {}
    fixed_ms = 0.0
    for slot_index, slot in enumerate(space.slots):
        costs: dict[Choice, float] = {}
        for choice, ms in _slot_costs(table, slot_index, space.resolutions.index(pixels)):
            if costs.setdefault(choice, ms) != ms:
                raise InputError(
                    f"{space.name} has no cost matrix: {slot.name} depends on other layers' choices"
                )
        if list(costs) == [()]:
            fixed_ms += costs[()]
        else:
            lines[slot.name] = costs
    choices = list(dict.fromkeys(choice for costs in lines.values() for choice in costs))
    matrix = [[costs.get(choice, np.inf) for choice in choices] for costs in lines.values()]
    return CostMatrix(np.array(matrix), list(lines), [dict(each) for each in choices], fixed_ms)


def _slot_costs(
    table: Table, slot_index: int, resolution_index: int
) -> Iterator[tuple[Choice, float]]:
    """Yields the slot's own choice and its cost, for every combination that shapes its block."""
    slot, placed = table.space.slots[slot_index], table.layout.slots[slot_index]
    variables = table.space.choices.variables
    rows = placed.rows[resolution_index]
    for cell in np.ndindex(rows.shape):
        codes = dict(zip(placed.variables, cell, strict=True))
        is_filled = slot.gate is None or slot.gate.values[codes[slot.gate.variable]]
        own = [lookup.variable for lookup in slot.chosen.values()] if is_filled else []
        choice = tuple((variables[at].field, variables[at].options[codes[at]]) for at in own)
        ms = 0.0 if rows[cell] == EMPTY else float(table.row_ms[rows[cell]])
        yield choice, np.inf if np.isnan(ms) else ms
