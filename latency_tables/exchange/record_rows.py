"""Splits the text of a user's file into rows of named cells.

The file may be JSON, JSON Lines, CSV with any usual separator, or a list with one arch on each
line. Nothing says which, and titles may come first. So the text is searched for its first arch, or
for a header that announces one, and the rest is read as that line is.
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from latency_tables.errors import InputError
from latency_tables.spaces.space import Space
from latency_tables.spaces.spelling import read_literal

ARCH_COLUMNS = ("arch", "architecture", "subnet", "sub-network", "net", "network", "config")
REPEAT_MARK = " #2"
"""What is added to the name of a column when an earlier column has the same name."""

_MAX_TITLE_LINES = 30
_SEPARATORS = ",;\t|"
_INSPECTED_CHARS = 2000  # This much of a cell shows whether it is an arch.
_COMMENT = re.compile(r"#+(\s|$)")  # An id such as #1 is none, and nor is a spreadsheet's #N/A.


class Row(NamedTuple):
    """One arch of a file, with whatever the file says about it."""

    place: str
    """Where it is, such as "line 3"."""
    cells: dict[str, Any]
    """Its values, by the `column_name` of their columns."""


def read_rows(text: str, space: Space) -> list[Row]:
    """Returns the rows of a file's text. There are none if it shows no arch of the space."""
    return _json_rows(text, space) or _text_rows(text, space)


def column_name(header: object) -> str:
    """Returns a header in lower case and with single spaces, which is how columns are known."""
    return " ".join(str(header).lower().split())


def _json_rows(text: str, space: Space) -> list[Row]:
    """Returns the rows of one JSON document, or none if the text is something else."""
    if not re.match(r'\s*(\[\s*["{\]]|\{)', text):
        return []
    try:
        document = json.loads(text)
    except RecursionError:
        raise InputError("it is nested too deeply") from None
    except ValueError as error:
        # Other text that opens with a brace may be JSON Lines, or Python dicts on a line each.
        if text.lstrip().startswith("[") or re.match(r"\s*\{\s*\n", text):
            raise InputError(f"it is not valid JSON: {error}") from None
        return []
    if isinstance(document, dict) and not document.keys() >= space.choices.fields.keys():
        document = document.get("archs") or document.get("results") or document
    entries = document if isinstance(document, list) else [document]
    return [Row(f"entry {number}", _cells(entry)) for number, entry in enumerate(entries, 1)]


def _cells(entry: Any) -> dict[str, Any]:
    """Returns the cells of a JSON value. A nested object gives columns named `outer.inner`."""
    if not isinstance(entry, dict):
        return {"arch": entry}
    cells: dict[str, Any] = {}
    for key, value in entry.items():
        name = column_name(key)
        if isinstance(value, dict) and name not in ARCH_COLUMNS:
            cells |= {f"{name}.{column_name(inner)}": cell for inner, cell in value.items()}
        else:
            cells[name] = value
    return cells


class _ArchSpotter:
    """Tells archs from titles, headers and other cells. A mistyped arch still counts as one."""

    def __init__(self, space: Space) -> None:
        self._space = space
        variables = space.choices.variables
        options = {str(option).lower() for variable in variables for option in variable.options}
        self._words = options | {"0"}  # The text form has 0 in unused places.

    def is_whole_arch(self, line: str) -> bool:
        """Says whether the line is one arch as text, so that its commas separate no cells."""
        choices = self._space.choices
        has_punctuation = (
            line.count(":") == len(choices.fields) - 1
            and line.count(",") == len(choices.variables) - len(choices.fields)
            and re.fullmatch(r'[^"@;|\t]+(@\d+)?', line.strip())
        )
        return bool(has_punctuation) and self.resembles_arch(line)

    def resembles_arch(self, cell: str) -> bool:
        """Says whether the cell is a dict, or consists mostly of the space's options."""
        cell = cell.strip()
        if cell.startswith("{") and cell.endswith("}"):
            return True
        words = re.split(r"[\s,:]+", cell[:_INSPECTED_CHARS].lower().partition("@")[0])
        known = sum(word in self._words for word in words)
        return known >= min(3, len(self._space.choices.variables)) and 2 * known >= len(words)


def _text_rows(text: str, space: Space) -> list[Row]:
    """Returns the rows of a list or of a CSV file, leaving out any titles above them."""
    spotter = _ArchSpotter(space)
    lines = list(io.StringIO(text, newline=None))
    filled = (index for index, line in enumerate(lines) if line.strip(' \t\n,;|"'))
    line_above = ""
    for index in islice(filled, _MAX_TITLE_LINES):
        line = lines[index]
        is_comment = _COMMENT.match(line)
        if spotter.is_whole_arch(line) and not is_comment:
            return list(_listed_rows(lines, index))
        for separator in _SEPARATORS:
            cells = [] if line.lstrip().startswith("{") else _split(line, separator)
            names = set(map(column_name, cells))
            if names >= space.choices.fields.keys():
                return _csv_rows(lines, index + 1, separator, cells)
            is_arch = list(map(spotter.resembles_arch, cells))
            if len(cells) > 1 and any(is_arch) and not is_comment:
                header = _header(_split(line_above, separator), len(cells), is_arch.index(True))
                return _csv_rows(lines, index, separator, header)
            if len(cells) > 1 and "arch" in names:
                return _csv_rows(lines, index + 1, separator, cells)
        if spotter.resembles_arch(_rejoined(line)) and not is_comment:
            return list(_listed_rows(lines, index))
        line_above = line
    return []


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _header(cells_above: list[str], width: int, arch_column: int) -> list[str]:
    """Returns the header for data whose first row has an arch in the given column."""
    header = cells_above if len(cells_above) > 1 else [""] * width
    if set(ARCH_COLUMNS).isdisjoint(map(column_name, header)) and arch_column < len(header):
        header[arch_column] = "arch"
    return header


def _rejoined(line: str) -> str:
    """Undoes what a spreadsheet does to a listed arch: quoting it, or splitting it at commas."""
    line = line.strip(" \t\n,;")
    if line.startswith('"'):
        line = line.strip('"').replace('""', '"')
    return line if line.startswith("{") else re.sub(r'"?[,;\t]"?', ",", line)


def _listed_rows(lines: list[str], start: int) -> Iterator[Row]:
    """Yields a row for each line from `start` on, which holds an arch's text or a dict."""
    for number, line in enumerate(map(_rejoined, lines[start:]), start + 1):
        if not line or _COMMENT.match(line):
            continue
        try:
            entry = read_literal(line) if line.startswith("{") else line
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        yield Row(f"line {number}", _cells(entry))


def _csv_rows(lines: list[str], start: int, separator: str, header: list[str]) -> list[Row]:
    """Returns the rows from `start` on. A column with no header is named by its number."""
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = column_name(cell) or str(number)
        if name in names:
            name += REPEAT_MARK
        names[f"{name} ({number})" if name in names else name] = None
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    rows = []
    for cells in reader:
        place = f"line {start + reader.line_num}"
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{place} has {len(cells)} cells under {len(names)} columns; "
                f"put quotes around a cell that holds {separator!r}"
            )
        is_empty = not any(map(str.strip, cells))
        # Files that were joined end to end repeat their header.
        if not is_empty and cells != header and not _COMMENT.match(cells[0]):
            rows.append(Row(place, dict(zip(names, cells, strict=False))))
    return rows
