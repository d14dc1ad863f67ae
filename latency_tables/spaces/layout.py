"""Which block sits in which slot, for every arch of a space at its resolutions."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latency_tables.errors import InputError, NotCoveredError, listing
from latency_tables.network.blocks import Recipe, make_block
from latency_tables.network.graph import Block
from latency_tables.network.ops import Shape
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.slots import UNUSED
from latency_tables.spaces.space import Space
from latency_tables.spaces.spelling import MAX_RESOLUTION

EMPTY = -1  # the row of a slot that holds no block
MAX_ROWS, MAX_CELLS = 60_000, 300_000

Maker = Callable[[Recipe], Block]


class SlotRows(NamedTuple):
    name: str
    variables: tuple[int, ...]
    rows: NDArray[np.intp]  # one axis for the resolution, then one for each variable


@dataclass(eq=False)
class Layout:
    """Rows are the distinct blocks. Each slot picks one from a few of the arch's codes."""

    space: Space
    recipes: list[Recipe]
    slots: list[SlotRows]

    def __post_init__(self) -> None:
        self.cells = np.concatenate([slot.rows.ravel() for slot in self.slots])
        # One matrix product turns codes into every slot's cell. Floats, to have BLAS do it.
        self._strides = np.zeros((len(self.space.choices.sizes) + 1, len(self.slots)), np.float32)
        for at, slot in enumerate(self.slots):
            steps = np.cumprod([1, *slot.rows.shape[:0:-1]])[::-1]
            self._strides[[-1, *slot.variables], at] = steps
        self._starts = np.cumsum([0, *(s.rows.size for s in self.slots[:-1])], dtype=np.float32)
        self._position = np.full(MAX_RESOLUTION + 2, -1, dtype=np.float32)
        self._position[list(self.space.resolutions)] = range(len(self.space.resolutions))

    @property
    def keys(self) -> list[str]:
        return [make_block(recipe).key for recipe in self.recipes]

    def uncovered(self, resolution: int) -> NotCoveredError:
        return NotCoveredError(
            f"resolution {resolution} is not in this table, which covers "
            f"{listing(self.space.resolutions)}; build or fit one with --resolutions {resolution}"
        )

    def cells_of(self, encoded: Encoded) -> NDArray[np.intp]:
        """For checked archs, each slot's index into `cells`."""
        codes = encoded.astype(np.float32)
        codes[:, -1] = position = self._position.take(encoded[:, -1], mode="clip")
        if len(position) and position.min() < 0:
            raise self.uncovered(int(encoded[position.argmin(), -1]))
        cells = codes @ self._strides
        cells += self._starts
        return cells.astype(np.intp)

    def cells_of_one(self, codes: bytes, resolution: int) -> NDArray[np.intp]:
        """The same for a single arch, in fewer steps."""
        row = codes.replace(bytes([UNUSED]), b"\0") + bytes(
            [self.space.resolutions.index(resolution)]
        )
        cells: NDArray[np.intp] = (
            np.frombuffer(row, np.uint8) @ self._strides + self._starts
        ).astype(np.intp)
        return cells

    def rows_of(self, encoded: Encoded) -> NDArray[np.intp]:
        """For checked archs, each slot's row, or EMPTY."""
        rows: NDArray[np.intp] = self.cells[self.cells_of(encoded)]
        return rows


def lay_out(space: Space, share_rows: bool = True, make: Maker = make_block) -> Layout:
    """Walks the chain once, tracking which variables the current shape depends on.

    Without `share_rows`, a block that several resolutions have in common gets a row for each.
    """
    sizes = space.choices.sizes.tolist()
    recipes: list[Recipe] = []
    row_of: dict[tuple[str, int], int] = {}
    slots, cells = [], 0
    shaping: tuple[int, ...] = ()
    shapes: dict[tuple[int, ...], Shape] = {
        (at,): space.input_shape(r) for at, r in enumerate(space.resolutions)
    }
    for slot in space.slots:
        variables = tuple(sorted({*shaping, *(lookup.variable for lookup in slot.lookups)}))
        grid = (len(space.resolutions), *(sizes[v] for v in variables))
        if (cells := cells + prod(grid)) > MAX_CELLS or len(recipes) > MAX_ROWS:
            raise InputError(
                f"{space.name} is too large at layer {slot.name}: a space has at most {MAX_ROWS:,} "
                f"distinct blocks, in {MAX_CELLS:,} combinations of choices that shape them"
            )
        rows = np.full(grid, EMPTY, np.intp)
        outputs = {}
        for cell in product(*map(range, rows.shape)):
            codes = dict(zip(variables, cell[1:], strict=True))
            outputs[cell] = shape = shapes[(cell[0], *(codes[v] for v in shaping))]
            recipe = slot.recipe(codes, shape)
            try:
                block = recipe and make(recipe)
            except InputError as error:
                raise InputError(f"layer {slot.name}: {error}") from None
            if recipe and block and block.nodes:
                key = (block.key, 0 if share_rows else cell[0])
                rows[cell] = row = row_of.setdefault(key, len(recipes))
                if row == len(recipes):
                    recipes.append(recipe)
                outputs[cell] = block.output
        slots.append(SlotRows(slot.name, variables, rows))
        axes = [
            axis
            for axis in range(1, rows.ndim)
            if any(out != outputs[(*c[:axis], 0, *c[axis + 1 :])] for c, out in outputs.items())
        ]
        shaping = tuple(variables[axis - 1] for axis in axes)
        shapes = {(c[0], *(c[axis] for axis in axes)): out for c, out in outputs.items()}
    return Layout(space, recipes, slots)
