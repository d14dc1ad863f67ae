"""A table: milliseconds per block on one target, and the latency of any arch as their sum."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product, repeat
from math import hypot
from operator import call, getitem, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError, NotCoveredError, listing
from latency_tables.network.blocks import Recipe
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.layout import Layout
from latency_tables.spaces.slots import UNUSED
from latency_tables.spaces.space import Arch, ArchLike, Space

Archs = Iterable[ArchLike] | Encoded

_CHUNK = 2048  # archs whose cells fit in a core's cache


@dataclass(frozen=True)
class Spread:
    """How far a fresh measurement may lie from the sum. All of it is one standard deviation."""

    relative: float  # of the sum: noise, drift, and what no sum describes
    own_ms: Floats  # per row, independent of the others
    shared_ms: Floats  # rows x factors: errors that many rows have in common
    reach: float  # how many deviations the 95% interval spans on each side

    def factor(self, variance: Any) -> Floats:
        """Between a sum and the ends of its interval, given the rows' relative variance."""
        factor: Floats = np.e ** (self.reach * (variance + self.relative**2) ** 0.5)
        return factor

    def of_rows(self, rows: list[int]) -> "Spread":
        return Spread(self.relative, self.own_ms[rows], self.shared_ms[rows], self.reach)


class Prediction:
    """`low_ms` and `high_ms` bound a 95% interval. They are None for a table never validated."""

    __slots__ = ("_codes", "_resolution", "_table", "latency_ms")
    source = "table"

    def __init__(self, table: "Table", codes: bytes, resolution: int, latency_ms: float) -> None:
        self._table, self._codes, self._resolution = table, codes, resolution
        self.latency_ms = latency_ms

    def _factor(self) -> float | None:
        return self._table.reach_of_one(self._codes, self._resolution, self.latency_ms)

    @property
    def arch(self) -> Arch:
        return Arch(
            self._table.space, self._table.space.choices.normal(self._codes), self._resolution
        )

    @property
    def low_ms(self) -> float | None:
        return (factor := self._factor()) and self.latency_ms / factor

    @property
    def high_ms(self) -> float | None:
        return (factor := self._factor()) and self.latency_ms * factor

    def result(self) -> dict[str, Any]:
        return self._table.result(str(self.arch), self.latency_ms, self._factor())

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)}" for name in ("latency_ms", "low_ms", "high_ms"))
        return f"Prediction({', '.join(fields)})"


class Table:
    """Made by `load_table`. Calling it gives an arch's milliseconds, so it is a cost function."""

    def __init__(
        self, document: dict[str, Any], layout: Layout, row_ms: Floats, spread: Spread | None
    ) -> None:
        self.document, self.layout, self.row_ms, self.spread = document, layout, row_ms, spread
        self.space: Space = layout.space
        self.id: str = document["id"]
        self.target: dict[str, Any] | None = document["target"]
        self.error: dict[str, Any] | None = document["error"]
        self._cell_ms = np.append(row_ms, 0.0)[layout.cells]  # NaN where a row has no number
        self._cited: str = document["source"].get("table", self.id)  # a kernel table, if from one
        self._skim = self.space.skim
        self._lookups: dict[int, tuple[float, list[Any], list[dict[Any, float]]]] = {}

    def __repr__(self) -> str:
        return f"Table({self.id!r}, {self.space.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.document, self.layout, self.row_ms, self.spread)

    def summary(self) -> dict[str, Any]:
        """What listings show of it."""
        return heading(self.document) | {
            "space": self.space.name,
            "resolutions": list(self.space.resolutions),
            "rows": len(self.row_ms),
            "missing_rows": int(np.isnan(self.row_ms).sum()),
        }

    def on(self, space: Space | str) -> "Table":
        """Itself, if it is of that space. A kernel table has this too, for any space."""
        from latency_tables.spaces.loading import get_space

        if (space := get_space(space)) != self.space:
            other = "another version of it" if space.name == self.space.name else self.space.name
            raise InputError(
                f"{space.name} needs a table of its own: {self.id} is of {other}. "
                "`latlab build` makes one"
            )
        return self

    def predict(self, arch: ArchLike) -> Prediction:
        codes, resolution = self._skim(arch)
        fixed, pickers, costs = self._lookups.get(resolution) or self._look_up(resolution)
        try:
            total = sum(map(getitem, costs, map(call, pickers, repeat(codes))), fixed)
        except KeyError:  # an odd spelling, a bad choice or a missing row: the long way says which
            parsed = self.space.parse(arch)
            codes, total = parsed.codes, float(self.predict_many([parsed])[0])
        return Prediction(self, codes, resolution, total)

    def __call__(self, arch: ArchLike) -> float:
        return self.predict(arch).latency_ms

    # The names that Once-for-All's two evolution finders call.
    predict_efficiency = get_efficiency = __call__

    def predict_many(self, archs: Archs, places: Iterable[str] | None = None) -> Floats:
        """Milliseconds for archs in any spelling or, fastest, for `space.encode`'s array."""
        encoded = self._encoded(archs, places)
        totals = self.priced(encoded)
        for unknown in encoded[np.isnan(totals)][:1]:
            raise self._hole(unknown)
        return totals

    def priced(self, encoded: Encoded) -> Floats:
        """As `predict_many` for checked archs, but with NaN for those that need a missing row."""
        ones = np.ones(len(self.layout.slots))
        return np.concatenate([self._cell_ms.take(cells) @ ones for cells in self._cells(encoded)])

    def bounds(self, archs: Archs) -> tuple[Floats, Floats] | None:
        """The low and high ends of each arch's 95% interval."""
        encoded = self._encoded(archs)
        totals = self.predict_many(encoded)
        if self.spread is None:
            return None
        factor = self.reach(encoded, totals)
        return totals / factor, totals * factor

    def reach(self, encoded: Encoded, totals: Floats) -> Floats:
        """The factor between each checked arch's total and the ends of its interval."""
        assert self.spread
        sums = np.concatenate([self._cell_spread.take(c.T, 0).sum(0) for c in self._cells(encoded)])
        return self.spread.factor((sums[:, 0] + (sums[:, 1:] ** 2).sum(axis=1)) / totals**2)

    def reach_of_one(self, codes: bytes, resolution: int, total: float) -> float | None:
        if self.spread is None:
            return None
        own, *shared = (
            self._cell_spread.take(self.layout.cells_of_one(codes, resolution), 0).sum(0).tolist()
        )
        return float(self.spread.factor((own + hypot(*shared) ** 2) / total**2))

    def results(self, archs: Archs, places: Iterable[str] | None = None) -> list[dict[str, Any]]:
        """Predictions as the CLI and the server give them."""
        encoded = self._encoded(archs, places)
        totals = self.predict_many(encoded)
        factors = self.reach(encoded, totals).tolist() if self.spread else repeat(None)
        return list(map(self.result, self.space.texts(encoded), totals.tolist(), factors))

    def result(self, arch: str, ms: float, factor: float | None) -> dict[str, Any]:
        return {
            "arch": arch,
            "latency_ms": ms,
            "low_ms": factor and ms / factor,
            "high_ms": factor and ms * factor,
            "source": "table",
            "table": self._cited,
        }

    def breakdown(self, arch: ArchLike) -> dict[str, float]:
        """Milliseconds by slot, for the slots that hold a block."""
        encoded = self.space.encode([self.predict(arch).arch])
        rows = self.layout.rows_of(encoded)[0]
        named = zip(self.layout.slots, rows, strict=True)
        return {slot.name: float(self.row_ms[row]) for slot, row in named if row >= 0}

    def slot_costs(self) -> list[tuple[str, float, float, float]]:
        """Each slot's cheapest, mean and dearest block at the highest resolution."""
        costs = []
        for slot in self.layout.slots:
            rows = np.unique(slot.rows[-1])
            ms = self.row_ms[rows[rows >= 0]]
            if len(known := ms[~np.isnan(ms)]):
                costs.append(
                    (slot.name, float(known.min()), float(known.mean()), float(known.max()))
                )
        return costs

    def _encoded(self, archs: Archs, places: Iterable[str] | None = None) -> Encoded:
        if isinstance(archs, np.ndarray) and archs.dtype.kind not in "OU":
            self.space.check(archs)
            return archs
        return self.space.encode(archs.tolist() if isinstance(archs, np.ndarray) else archs, places)

    def _cells(self, encoded: Encoded) -> Iterator[NDArray[np.intp]]:
        for start in range(0, len(encoded) or 1, _CHUNK):
            yield self.layout.cells_of(encoded[start : start + _CHUNK])

    @cached_property
    def _cell_spread(self) -> Floats:
        assert self.spread
        columns = np.column_stack([self.spread.own_ms**2, self.spread.shared_ms])
        padded: Floats = np.vstack([columns, np.zeros(columns.shape[1])])[self.layout.cells]
        return padded

    def _look_up(self, resolution: int) -> tuple[float, list[Any], list[dict[Any, float]]]:
        """Plain dicts for one resolution: for a single arch they beat NumPy several times over."""
        if resolution not in self.space.resolutions:
            raise self.layout.uncovered(resolution)
        fixed, pickers, costs = 0.0, [], []
        for slot in self.layout.slots:
            rows = slot.rows[self.space.resolutions.index(resolution)]
            if not slot.variables and (rows < 0 or not np.isnan(self.row_ms[rows])):
                fixed += float(self.row_ms[rows]) if rows >= 0 else 0.0
                continue
            cost = {}
            for codes in product(*([*range(size), UNUSED] for size in rows.shape)):
                # A variable may be left UNUSED exactly where it makes no difference.
                found = set(np.ravel(rows[tuple(slice(None) if c == UNUSED else c for c in codes)]))
                row = found.pop()
                ms = float(self.row_ms[row]) if row >= 0 else 0.0
                if not found and not np.isnan(ms):
                    cost[codes[0] if len(codes) == 1 else codes] = ms
            pickers.append(itemgetter(*slot.variables or (0,)))
            costs.append(cost)
        self._lookups[resolution] = fixed, pickers, costs
        return fixed, pickers, costs

    def _hole(self, arch: Encoded) -> NotCoveredError:
        rows = self.layout.rows_of(arch[None])[0]
        at = next(at for at, row in enumerate(rows) if row >= 0 and np.isnan(self.row_ms[row]))
        unpriced = self.document["source"].get("unpriced")
        advice = (
            f"The kernel table lacks {listing(unpriced)}; `latlab model` writes a net to --cover"
            if unpriced
            else "Measure nets that contain this block, or build a new table"
        )
        return NotCoveredError(
            f"this table has no number for {self.layout.slots[at].name} of "
            f"{self.space.texts(arch[None])[0]}: {describe(self.layout.recipes[rows[at]])}. "
            + advice
        )


def heading(document: dict[str, Any]) -> dict[str, Any]:
    """The part of a summary that every kind of table has."""
    shown = {key: document[key] for key in ("id", "created", "target", "source", "error")}
    return shown | {"device": document["target"] and document["target"]["device"]}


def describe(recipe: Recipe) -> str:
    params = ", ".join(f"{name} {value}" for name, value in recipe.shown.items())
    return f"{recipe.block} ({params}) on {'x'.join(map(str, recipe.input))}"
