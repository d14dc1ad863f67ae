"""Reads users' lists of archs and measurements: one a line, CSV, JSON or JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.base.disk import read_text
from latency_tables.base.units import MS_PER_UNIT
from latency_tables.errors import InputError, excerpt, listing
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from latency_tables.spaces.spelling import RESOLUTION_KEYS, read_literal, read_resolution

MAX_FILE_BYTES = 256 * 2**20
_TITLE_LINES = 30
_COMMENT = re.compile(r"#+(\s|$)")  # not an id such as #1, nor a spreadsheet's #N/A
_ARCH_NAMES = ("arch", "architecture", "subnet", "sub-network", "net", "network", "config")

Row = tuple[str, dict[str, Any]]  # where in the file, and the cells by lower-case name


@dataclass(frozen=True)
class Records:
    path: Path
    rows: list[Row]
    nets: Encoded

    @property
    def places(self) -> Iterator[str]:
        return (f"{self.path}, {place}" for place, _ in self.rows)

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0][1])

    def numbers(self, column: str, units: Mapping[str, float], default: float = 1.0) -> Floats:
        """A column whose cells may carry one of `units`; without one they count `default`."""
        wanted = _name(column)
        found = [n for n in self.columns if n == wanted] or [
            n for n in self.columns if n.endswith(f".{wanted}") or n.startswith(f"{wanted} #")
        ]
        if len(found) != 1 or f"{wanted} #2" in self.columns:
            problem = "several columns named" if found else "no column"
            raise InputError(
                f"{self.path} has {problem} {column!r}; it has {listing(self.columns)}"
            )
        cells = [str(fields.get(found[0], "")).strip().lower() for _, fields in self.rows]
        # "1,234" may be a decimal or thousands. Another cell of the column has to settle it.
        decimal_commas = any(
            re.match(r"(\d*,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+)(?![\d.,])", c) for c in cells
        )
        values = []
        for place, cell in zip(self.places, cells, strict=True):
            number, unit = re.fullmatch(r"(.*?)\s*([a-zµ%]*)", cell[:100], re.DOTALL).groups()  # type: ignore[union-attr]
            if "," in number and "." in number:
                number = number.replace(min(",.", key=number.index), "").replace(",", ".")
            elif re.fullmatch(r"\d{1,3}[,.]\d{3}", number) and ("," in number) != decimal_commas:
                raise InputError(f"{place}: {cell!r} may be thousands or decimals; write 1234.5")
            try:
                values.append(float(number.replace(",", ".")) * (units[unit] if unit else default))
            except (ValueError, KeyError):
                values.append(np.nan)
            if not np.isfinite(values[-1]):
                raise InputError(f"{place}: {column} is {excerpt(cell)}, which is not a number")
        return np.array(values)

    def milliseconds(self, column: str, unit: str = "ms") -> Floats:
        if unit not in MS_PER_UNIT:
            raise InputError(f"unknown unit {unit!r}; there are {listing(MS_PER_UNIT)}")
        ms = self.numbers(column, MS_PER_UNIT, MS_PER_UNIT[unit])
        for at in np.flatnonzero(ms <= 0)[:1]:
            place = f"{self.path}, {self.rows[at][0]}"
            raise InputError(f"{place}: {column} is {ms[at]:g}, and a latency must be positive")
        return ms


def read_records(path: Path, space: Space) -> Records:
    text = read_text(path, MAX_FILE_BYTES)
    rows: list[Row] = []
    archs = []
    try:
        rows = _from_json(text) or _from_lines(text, space)
        if not rows:
            raise InputError(
                f"it has no arch of {space.name}. Give one a line, or a column 'arch', "
                f"or the columns {listing([*space.choices.fields, 'r'])}"
            )
        for place, fields in rows:
            try:
                archs.append(_arch(fields, space))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
        return Records(path, rows, space.encode(archs, (place for place, _ in rows)))
    except (InputError, csv.Error) as error:
        raise InputError(
            f"{path}{',' if str(error).startswith(('line', 'entry')) else ':'} {error}"
        ) from None


def _name(text: object) -> str:
    return " ".join(str(text).lower().split())


def _fields(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        return {"arch": entry}
    fields: dict[str, Any] = {}
    for key, value in entry.items():
        if isinstance(value, dict) and _name(key) not in _ARCH_NAMES:
            fields |= {f"{_name(key)}.{_name(inner)}": cell for inner, cell in value.items()}
        else:
            fields[_name(key)] = value
    return fields


def _from_json(text: str) -> list[Row]:
    if not re.match(r'\s*(\[\s*["{\]]|\{)', text):
        return []
    try:
        document = json.loads(text)
    except RecursionError:
        raise InputError("it is nested too deeply") from None
    except ValueError as error:
        if text.lstrip().startswith("[") or re.match(r"\s*\{\s*\n", text):
            raise InputError(f"it is not valid JSON: {error}") from None
        return []
    if isinstance(document, dict):
        document = document.get("archs") or document.get("results") or [document]
    entries = document if isinstance(document, list) else [document]
    return [(f"entry {at}", _fields(entry)) for at, entry in enumerate(entries, 1)]


def _from_lines(text: str, space: Space) -> list[Row]:
    """Finds where the data starts, and how its cells are separated, by where an arch shows up."""
    words = {
        str(option).lower() for variable in space.choices.variables for option in variable.options
    }

    def resembles_arch(cell: str) -> bool:
        cell = cell.strip()
        tokens = re.split(r"[\s,:]+", cell[:2000].lower().partition("@")[0])
        known = sum(token in words or token == "0" for token in tokens)
        return cell[:1] + cell[-1:] == "{}" or (
            known >= min(3, len(space.choices.variables)) and 2 * known >= len(tokens)
        )

    def split(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))

    lines = list(io.StringIO(text, newline=None))
    filled = (at for at, line in enumerate(lines) if line.strip(' \t\n,;|"'))
    above = None
    for at in islice(filled, _TITLE_LINES):
        for separator in ",;\t|":
            cells = [] if lines[at].lstrip().startswith("{") else split(lines[at], separator)
            if set(space.choices.fields) <= set(map(_name, cells)):
                return _table(lines, at + 1, separator, cells)
            holders = [column for column, cell in enumerate(cells) if resembles_arch(cell)]
            if holders and len(cells) > 1 and not _COMMENT.match(lines[at]):
                names: list[str] = [] if above is None else split(lines[above], separator)
                names = names if len(names) > 1 else [""] * len(cells)
                if not set(_ARCH_NAMES) & set(map(_name, names)) and holders[0] < len(names):
                    names[holders[0]] = "arch"
                return _table(lines, at, separator, names)
            if len(cells) > 1 and "arch" in map(_name, cells):
                return _table(lines, at + 1, separator, cells)
        if resembles_arch(_rejoined(lines[at])) and not _COMMENT.match(lines[at]):
            return list(_one_a_line(lines, at))
        above = at
    return []


def _rejoined(line: str) -> str:
    """A spreadsheet keeps an arch in one quoted cell, or splits it at its commas."""
    line = line.strip(" \t\n,;")
    line = line.strip('"').replace('""', '"') if line.startswith('"') else line
    return line if line.startswith("{") else re.sub(r'"?[,;\t]"?', ",", line)


def _one_a_line(lines: list[str], start: int) -> Iterator[Row]:
    for number, line in enumerate(lines[start:], start + 1):
        line = _rejoined(line)
        try:
            if line and not _COMMENT.match(line):
                yield f"line {number}", _fields(read_literal(line) if line[0] == "{" else line)
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None


def _table(lines: list[str], start: int, separator: str, header: list[str]) -> list[Row]:
    names: list[str] = []
    for column, cell in enumerate(header, 1):
        name = _name(cell) or str(column)
        names.append(f"{name} #2" if name in names else name)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    rows = []
    for cells in reader:
        place = f"line {start + reader.line_num}"
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{place} has {len(cells)} cells under {len(names)} columns; "
                f"put quotes around a cell that holds {separator!r}"
            )
        if any(map(str.strip, cells)) and cells != header and not _COMMENT.match(cells[0]):
            rows.append((place, dict(zip(names, cells, strict=False))))
    return rows


def _arch(fields: dict[str, Any], space: Space) -> Any:
    sizes = {key: fields[key] for key in RESOLUTION_KEYS if key in fields}
    if fields.keys() >= space.choices.fields.keys():
        width = {"wid": fields["wid"]} if fields.get("wid") not in (None, "", "None") else {}
        return {key: fields[key] for key in space.choices.fields} | sizes | width
    arch = next((fields[name] for name in _ARCH_NAMES if name in fields), None)
    if arch is None:
        raise InputError(f"there is no 'arch', nor all of {listing(space.choices.fields)}")
    if isinstance(arch, str) and arch.lstrip().startswith("{"):
        arch = read_literal(arch.strip())
    # A resolution in a column of its own counts, and must not contradict the arch's.
    for size in sizes.values():
        pixels = read_resolution(size)
        if isinstance(arch, str) and "@" not in arch:
            arch = f"{arch}@{pixels}"
        elif isinstance(arch, dict) and not arch.keys() & set(RESOLUTION_KEYS):
            arch = arch | {"r": pixels}
        elif (own := space.parse(arch).resolution) != pixels:
            raise InputError(f"the arch has two resolutions: {own}, {pixels}")
    return arch
