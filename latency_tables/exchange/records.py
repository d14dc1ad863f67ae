"""Reads users' files of archs, and the measurements that stand beside the archs."""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import isfinite, nan
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.base.disk import read_text
from latency_tables.base.units import MS_PER_UNIT
from latency_tables.errors import InputError, excerpt, listing
from latency_tables.exchange.record_headers import (
    column_unit,
    may_name_resolution,
    names_error,
    names_resolution,
)
from latency_tables.exchange.record_rows import (
    ARCH_COLUMNS,
    REPEAT_MARK,
    Row,
    column_name,
    read_rows,
)
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from latency_tables.spaces.spelling import (
    MIN_RESOLUTION,
    RESOLUTION_KEYS,
    read_literal,
    read_resolution,
)

MAX_FILE_BYTES = 256 * 2**20

_UNIT_LETTERS = ascii_lowercase + "%\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}"
# A comma is decimal if it cannot be a separator of thousands, as in 1,5 or 0,125 or 1234,567.
_DECIMAL_COMMA = re.compile(r"(\d*,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+)(?![\d.,])")
_THOUSANDS_OR_DECIMAL = re.compile(r"\d{1,3}[,.]\d{3}")


class _Quantity(NamedTuple):
    """The content of a numeric cell. The unit is empty if the cell has none."""

    number: float
    unit: str


@dataclass(frozen=True)
class Records:
    """The rows of a file, and the arch of each. `read_records` makes one."""

    path: Path
    rows: list[Row]
    nets: Encoded

    @property
    def places(self) -> Iterator[str]:
        """Where each row is, as a message names it."""
        return map(self._place, range(len(self.rows)))

    @property
    def columns(self) -> list[str]:
        """The names of the columns, in lower case."""
        return list(self.rows[0].cells)

    def numbers(self, column: str, units: Mapping[str, float], default: float = 1.0) -> Floats:
        """Returns a column's numbers, each multiplied by the factor of its unit.

        A cell may end in one of `units`, and a bare number is multiplied by `default`. Where "%" is
        among the units, a column that mixes fractions with percentages is refused.
        """
        quantities = self._quantities(column, units)
        if "%" in units:
            self._require_one_scale(column, quantities)
        return np.array([number * units.get(unit, default) for number, unit in quantities])

    def accuracies(self, column: str) -> Floats:
        """Returns a column of scores as it gives them: all fractions, or all percentages.

        A column of errors or losses is refused, since a search would pick the worst net by it.
        """
        header = self._find(column)
        if names_error(header):
            raise InputError(
                f"{self.path}: the column {header!r} is better when lower, and a search looks for "
                "the highest accuracy; give a column such as 100 less the error, or rename this one"
            )
        return self.numbers(column, {"%": 1.0})

    def milliseconds(self, column: str, unit: str | None = None) -> Floats:
        """Returns a column of latencies in milliseconds.

        A cell may state its own unit. Bare numbers are in the unit that the header states, or in
        `unit`, or else in milliseconds. A `unit` that contradicts the header is refused.
        """
        header = self._find(column)
        try:
            unit = column_unit(header, unit)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        quantities = self._quantities(column, MS_PER_UNIT)
        if unit is None:
            self._require_bare_numbers_in_ms(column, quantities)
        ms = np.array([number * MS_PER_UNIT[own or unit or "ms"] for number, own in quantities])
        is_usable = (ms > 0) & np.isfinite(ms)
        if not is_usable.all():
            index = int(is_usable.argmin())
            raise InputError(
                f"{self._place(index)}: {column} is {ms[index]:g}, and a latency must be positive"
            )
        return ms

    def _place(self, index: int) -> str:
        return f"{self.path}, {self.rows[index].place}"

    def _find(self, column: str) -> str:
        """Returns the full name of the one column that has this name, or this name after a dot."""
        wanted, columns = column_name(column), self.columns
        found = [name for name in columns if name in (wanted, wanted + REPEAT_MARK)]
        found = found or [name for name in columns if name.endswith(f".{wanted}")]
        if len(found) != 1:
            problem = "several columns named" if found else "no column"
            raise InputError(f"{self.path} has {problem} {column!r}; it has {listing(columns)}")
        return found[0]

    def _quantities(self, column: str, units: Mapping[str, float]) -> list[_Quantity]:
        """Reads every cell of a column as a finite number, with one of `units` or with none."""
        name = self._find(column)
        cells = [str(row.cells.get(name, "")).strip().lower() for row in self.rows]
        # "1,234" may be a decimal or thousands. Another cell of the column has to settle it.
        has_decimal_commas = any(map(_DECIMAL_COMMA.match, cells))
        quantities = []
        for index, cell in enumerate(cells):
            digits = cell.rstrip(_UNIT_LETTERS)
            unit, digits = cell[len(digits) :], digits.strip()
            if _THOUSANDS_OR_DECIMAL.fullmatch(digits) and ("," in digits) != has_decimal_commas:
                raise InputError(
                    f"{self._place(index)}: {cell!r} may be thousands or decimals; write 1234.5"
                )
            number = _read_number(digits)
            if not isfinite(number) or (unit and unit not in units):
                raise InputError(
                    f"{self._place(index)}: {column} is {excerpt(cell)}, which is not a number"
                )
            quantities.append(_Quantity(number, unit))
        return quantities

    def _require_one_scale(self, column: str, quantities: list[_Quantity]) -> None:
        """Refuses a column in which some cells look like fractions and others like percentages."""
        numbers = np.array([quantity.number for quantity in quantities])
        is_marked = np.array([quantity.unit == "%" for quantity in quantities])
        is_fraction = ~is_marked & (numbers > 0) & (numbers <= 1)
        # A score that merely spans a wide range has more values from 1 to 10 than it has below 1.
        has_gap = ((numbers > 1) & (numbers <= 10)).sum() <= is_fraction.sum()
        is_percentage = is_marked | (has_gap & (numbers > 10) & (numbers.max() <= 100))
        if is_fraction.any() and is_percentage.any():
            fraction, percentage = int(is_fraction.argmax()), int(is_percentage.argmax())
            raise InputError(
                f"{self._place(fraction)}: {column} is {numbers[fraction]:g}, which looks like a "
                f"fraction, but {self.rows[percentage].place} has the percentage "
                f"{numbers[percentage]:g}; use one scale, or write % after a percentage below 1"
            )

    def _require_bare_numbers_in_ms(self, column: str, quantities: list[_Quantity]) -> None:
        """Refuses bare numbers among cells in another unit, which they may well share."""
        units = [quantity.unit for quantity in quantities]
        others = {unit for unit in units if unit and MS_PER_UNIT[unit] != 1}
        if others and "" in units:
            raise InputError(
                f"{self._place(units.index(''))}: {column} has no unit, and other cells are in "
                f"{min(others)}; give the unit of bare numbers with --unit"
            )


def read_records(path: Path, space: Space) -> Records:
    """Reads a file of the space's archs: one on each line, CSV, JSON or JSON Lines."""
    text = read_text(path, MAX_FILE_BYTES)
    try:
        rows = read_rows(text, space)
        if not rows:
            raise InputError(
                f"it has no arch of {space.name}. Give one a line, or a column 'arch', "
                f"or the columns {listing([*space.choices.fields, 'r'])}"
            )
        nets = space.encode(_archs(rows, space), (row.place for row in rows))
    except (InputError, csv.Error) as error:
        joint = "," if str(error).startswith(("line", "entry")) else ":"
        raise InputError(f"{path}{joint} {error}") from None
    return Records(path, rows, nets)


def _read_number(digits: str) -> float:
    """Returns a number with a decimal point or comma, or NaN if the text is none."""
    if "," in digits and "." in digits:
        thousands_separator = min(",.", key=digits.index)
        digits = digits.replace(thousands_separator, "")
    try:
        return nan if "_" in digits else float(digits.replace(",", "."))
    except ValueError:
        return nan


def _archs(rows: list[Row], space: Space) -> list[Any]:
    """Returns the arch of each row, in a spelling that the space reads."""
    archs = []
    for row in rows:
        try:
            archs.append(_with_resolution(_arch(row.cells, space), row.cells, space))
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None
    return archs


def _arch(cells: dict[str, Any], space: Space) -> Any:
    """Returns the arch that a row holds, in a column for each list of choices or in one column."""
    fields = space.choices.fields
    whole = next((cells[name] for name in ARCH_COLUMNS if name in cells), None)
    if cells.keys() >= fields.keys():
        arch = {field: cells[field] for field in fields}
        if cells.get("wid") not in (None, "", "None"):
            arch["wid"] = cells["wid"]
        if isinstance(whole, str) and "@" in whole and not cells.keys() & set(RESOLUTION_KEYS):
            arch["r"] = whole.rpartition("@")[2]
        return arch
    if whole is None:
        raise InputError(f"there is no 'arch', nor all of {listing(fields)}")
    if isinstance(whole, str) and whole.lstrip().startswith("{"):
        return read_literal(whole.strip())
    return whole


def _with_resolution(arch: Any, cells: dict[str, Any], space: Space) -> Any:
    """Returns the arch with the resolution that its row gives in a column, if it gives one."""
    certain, possible = _resolution_columns(tuple(cells), tuple(space.choices.fields))
    filled = [name for name in certain if str(cells[name]).strip()]
    # An empty cell is an error, unless the resolution is given elsewhere.
    for name in filled if filled or _has_resolution(arch) else certain:
        pixels = _read_pixels(cells[name])
        if _has_resolution(arch):
            own = space.parse(arch).resolution
            if own != pixels:
                raise InputError(f"the arch has two resolutions: {own}, {pixels}")
        elif isinstance(arch, dict):
            arch = arch | {"r": pixels}
        else:
            arch = f"{arch}@{pixels}"
    if possible and not _has_resolution(arch):
        for name in possible:
            _refuse_other_resolution(name, cells[name], space)
    return arch


@lru_cache(maxsize=64)
def _resolution_columns(
    columns: tuple[str, ...], fields: tuple[str, ...]
) -> tuple[list[str], list[str]]:
    """Returns the columns that give the resolution, and then those that may or may not."""
    others = [name for name in columns if name not in fields]
    return list(filter(names_resolution, others)), list(filter(may_name_resolution, others))


def _has_resolution(arch: Any) -> bool:
    if isinstance(arch, dict):
        return any(column_name(key) in RESOLUTION_KEYS for key in arch)
    return "@" in str(arch)


def _read_pixels(cell: Any) -> int:
    """Reads a resolution, which may also be written as `192 px`, `192x192` or `1x3x192x192`."""
    text = re.sub(r"(px|pixels)$", "", str(cell).strip().lower())
    sizes = re.split(r"[\sx×*,]+", text.strip("[]() "))
    if all(re.fullmatch(r"[0-9]{1,4}", size) for size in sizes):
        # The sizes that are too small for a resolution are a batch and channels.
        sides = {int(size) for size in sizes if int(size) >= MIN_RESOLUTION}
        if len(sides) == 1:
            return read_resolution(sides.pop())
    return read_resolution(cell)


def _refuse_other_resolution(column: str, cell: Any, space: Space) -> None:
    """Raises an InputError if a doubtful cell could give another resolution than the standard."""
    try:
        pixels = _read_pixels(cell)
    except InputError:
        return
    if pixels != space.standard_resolution:
        raise InputError(
            f"the arch has no resolution, and {pixels} in the column {column!r} may be one; "
            "if so, name that column 'resolution', and if not, add such a column"
        )
