"""Works out which block sits in which slot, for every arch of a space at its resolutions.

The distinct blocks of a space are the rows of its tables. The block in a slot depends on a few
variables: those that the slot reads, and those that decide the shape of its input. Each slot so has
a grid, with an axis for the resolution and one for each of those variables. A cell of that grid
holds the row of a block.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latency_tables.base.arrays import Indices
from latency_tables.errors import InputError, NotCoveredError, listing
from latency_tables.network.blocks import Recipe, block_size, make_block
from latency_tables.network.ops import Shape
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.slots import Slot
from latency_tables.spaces.space import Space
from latency_tables.spaces.spelling import MAX_RESOLUTION

EMPTY = -1
"""The row of a slot that holds no block."""

MAX_BLOCKS = 60_000
MAX_CELLS = 300_000
MAX_TOTAL_SIZE = 2_000_000
"""The limit on the sum of `block_size` over a space, which is about its ops and parameters."""
MAX_BLOCK_PARAMS = 250_000_000
_MAX_SLOT_VARIABLES = 31  # An array may have 32 axes in every version of NumPy.


class SlotRows(NamedTuple):
    """The grid of one slot."""

    name: str
    variables: tuple[int, ...]
    rows: Indices
    """The row in each cell. The axes are the resolution and then each of `variables`."""


@dataclass(eq=False)
class Layout:
    """A space's rows, and the grids from which an arch's codes pick one row for each slot."""

    space: Space
    recipes: list[Recipe]
    """The block of each row."""
    slots: list[SlotRows]

    def __post_init__(self) -> None:
        self.cells = np.concatenate([slot.rows.ravel() for slot in self.slots])
        """All the grids, flattened and joined."""
        # A cell's index is linear in the codes, so one matrix product finds it for every slot.
        # The matrix holds floats in order that BLAS does the product. They are exact to 2**24.
        columns = len(self.space.choices.variables) + 1
        self._strides = np.zeros((columns, len(self.slots)), np.float32)
        for index, slot in enumerate(self.slots):
            strides = [prod(slot.rows.shape[axis + 1 :]) for axis in range(slot.rows.ndim)]
            self._strides[[-1, *slot.variables], index] = strides
        sizes = [slot.rows.size for slot in self.slots]
        self._starts = np.cumsum([0, *sizes[:-1]], dtype=np.float32)
        # This gives each resolution's position in the grids, or -1. Larger ones clip to its end.
        self._positions = np.full(MAX_RESOLUTION + 2, -1, dtype=np.float32)
        self._positions[list(self.space.resolutions)] = range(len(self.space.resolutions))

    @cached_property
    def keys(self) -> list[str]:
        """The hash of each row's block."""
        return [make_block(recipe).key for recipe in self.recipes]

    def uncovered(self, resolution: int) -> NotCoveredError:
        """Returns the error for an arch at a resolution that the layout lacks."""
        return NotCoveredError(
            f"resolution {resolution} is not in this table, which covers "
            f"{listing(self.space.resolutions)}; build or fit one with --resolutions {resolution}"
        )

    def cells_of(self, encoded: Encoded) -> Indices:
        """Returns, for each valid arch and each slot, an index into `cells`."""
        positions = self._positions.take(encoded[:, -1], mode="clip")
        # For a single arch, `min` would take as long as all the rest of this method.
        if len(positions) and positions[positions.argmin()] < 0:
            raise self.uncovered(int(encoded[positions.argmin(), -1]))
        codes = encoded.astype(np.float32)
        codes[:, -1] = positions
        cells: NDArray[np.float32] = codes.dot(self._strides)
        cells += self._starts
        return cells.astype(np.intp)

    def rows_of(self, encoded: Encoded) -> Indices:
        """Returns, for each valid arch and each slot, the row of its block, or EMPTY."""
        rows: Indices = self.cells[self.cells_of(encoded)]
        return rows


def lay_out(space: Space, share_rows: bool = True) -> Layout:
    """Returns the layout of a space, or raises an InputError if it is over the limits.

    Without `share_rows`, a block that several resolutions have in common gets a row for each.
    """
    walk = _ChainWalk(space, share_rows)
    slots = [walk.lay_out_slot(slot) for slot in space.slots]
    return Layout(space, walk.recipes, slots)


def check_blocks(space: Space) -> None:
    """Makes every block of a user's space, and raises an InputError if one is unusable."""
    first = lay_out(space).slots[0]
    if first.rows.min() == EMPTY:
        raise InputError(f"the first layer, {first.name}, must always hold a block")


class _Summary(NamedTuple):
    """What a layout needs to know of a block. The key is None for a block with no ops."""

    key: str | None
    output: Shape


class _ChainWalk:
    """Walks along the chain once, and tracks which variables the current shape depends on.

    Many cells of a grid have the same input shape and the same parameters. When layers
    concatenate, for one, a thousand histories lead to a dozen widths. So the grids are filled by
    NumPy, and only each distinct case is worked out in Python.
    """

    def __init__(self, space: Space, share_rows: bool) -> None:
        self._space, self._share_rows = space, share_rows
        self._sizes: list[int] = space.choices.sizes.tolist()
        self.recipes: list[Recipe] = []
        self._row_of: dict[tuple[str, int], int] = {}
        self._summaries: dict[Recipe, _Summary] = {}
        self._block_keys: set[str] = set()
        self._cells = self._total_size = 0

        # The input of the next slot has the shape `_shapes[_shape_grid[resolution, *codes]]`,
        # where the codes are those of `_shaping_variables`.
        inputs = list(map(space.begin_net, space.resolutions))
        self._shapes = list(dict.fromkeys(inputs))
        self._shape_grid: Indices = np.array(list(map(self._shapes.index, inputs)))
        self._shaping_variables: list[int] = []

    def lay_out_slot(self, slot: Slot) -> SlotRows:
        """Returns the grid of the next slot in the chain, and moves on to its output."""
        own = sorted({lookup.variable for lookup in slot.lookups})
        variables = sorted({*self._shaping_variables, *own})
        grid = (len(self._space.resolutions), *(self._sizes[variable] for variable in variables))
        self._cells += prod(grid)
        if self._cells > MAX_CELLS or len(variables) > _MAX_SLOT_VARIABLES:
            raise self._too_large(slot, f"{MAX_CELLS:,} combinations of choices that shape blocks")

        cases, case_grid = self._distinct_cases(grid, variables, own)
        rows, outputs = [], []
        for resolution, shape, *codes in cases:
            chosen = dict(zip(own, codes, strict=True))
            row, output = self._place_block(slot, chosen, self._shapes[shape], resolution)
            rows.append(row)
            outputs.append(output)
        self._move_on(variables, outputs, case_grid)
        return SlotRows(slot.name, tuple(variables), np.array(rows, np.intp)[case_grid])

    def _distinct_cases(
        self, grid: tuple[int, ...], variables: list[int], own: list[int]
    ) -> tuple[list[list[int]], Indices]:
        """Returns a grid's distinct cases, in order of first appearance, and each cell's case.

        A case lists the resolution's position (or 0 if resolutions share rows), the index of the
        input's shape, and the codes of the slot's own variables.
        """
        resolutions, *axes = np.indices(grid, sparse=True)
        codes = dict(zip(variables, axes, strict=True))
        shapes = self._shape_grid[resolutions, *map(codes.get, self._shaping_variables)]
        if self._share_rows:
            resolutions = np.zeros_like(resolutions)
        parts = [resolutions, shapes, *(codes[variable] for variable in own)]
        columns = [np.broadcast_to(part, grid).ravel() for part in parts]
        numbers = np.zeros(prod(grid), np.int64)
        for column in columns:
            numbers = numbers * (column.max() + 1) + column
        _, first_cells, sorted_cases = np.unique(numbers, return_index=True, return_inverse=True)
        order = np.argsort(first_cells)
        cases = np.column_stack([column[first_cells[order]] for column in columns])
        return cases.tolist(), np.argsort(order)[sorted_cases].reshape(grid)

    def _place_block(
        self, slot: Slot, codes: dict[int, int], shape: Shape, resolution: int
    ) -> tuple[int, Shape]:
        """Returns the row and the output of the block in one case. A new block gets a new row."""
        recipe = self._space.slot_recipe(slot, codes, shape)
        if recipe is None:
            return EMPTY, shape
        key, output = self._summaries.get(recipe) or self._summarise(slot, recipe)
        if key is None:
            return EMPTY, shape
        row = self._row_of.setdefault((key, resolution), len(self.recipes))
        if row == len(self.recipes):
            self.recipes.append(recipe)
        return row, output

    def _summarise(self, slot: Slot, recipe: Recipe) -> _Summary:
        """Makes a block for the first time, and holds it and the space to the limits."""
        try:
            block = make_block(recipe)
        except InputError as error:
            raise InputError(f"layer {slot.name}: {error}") from None
        params = sum(
            prod(size) for node, x, _ in block.walk() for size in node.op.weights(x).values()
        )
        if params > MAX_BLOCK_PARAMS:
            raise InputError(
                f"a {recipe.block} has {params:,} parameters, over {MAX_BLOCK_PARAMS:,}"
            )
        self._total_size += block_size(recipe, block)
        if self._total_size > MAX_TOTAL_SIZE:
            raise self._too_large(slot, f"{MAX_TOTAL_SIZE:,} ops and settings in all its blocks")
        if block.nodes:
            self._block_keys.add(block.key)
        if len(self._block_keys) > MAX_BLOCKS:
            raise self._too_large(slot, f"{MAX_BLOCKS:,} distinct blocks")
        self._summaries[recipe] = _Summary(block.key if block.nodes else None, block.output)
        return self._summaries[recipe]

    def _move_on(self, variables: list[int], outputs: list[Shape], case_grid: Indices) -> None:
        """Makes a slot's outputs the current shapes, and drops the variables that they ignore."""
        index_of = {shape: index for index, shape in enumerate(dict.fromkeys(outputs))}
        grid = np.array([index_of[shape] for shape in outputs])[case_grid]
        self._shaping_variables = []
        for variable in variables:
            axis = len(self._shaping_variables) + 1
            if np.diff(grid, axis=axis).any():
                self._shaping_variables.append(variable)
            else:
                grid = grid.take(0, axis=axis)
        self._shapes, self._shape_grid = list(index_of), grid

    def _too_large(self, slot: Slot, limit: str) -> InputError:
        return InputError(
            f"{self._space.name} is too large at layer {slot.name}: a space has at most {limit}"
        )
