"""Reads every spelling of an arch into codes and a resolution, and writes the text form.

The text form joins the entries of each field with commas and the fields with colons, and ends in
the resolution: `2,3:3,5,0,7,7,3@192`. The dict form has a list for each field, and the key `r`.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from itertools import repeat
from math import isfinite
from numbers import Real
from operator import getitem
from typing import Any

import numpy as np

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.spaces.choices import Choices
from latency_tables.spaces.slots import UNUSED

RESOLUTION_KEYS = ("r", "image_size", "resolution")
MIN_RESOLUTION, MAX_RESOLUTION = 8, 1024
MAX_ARCH_CHARS = 10_000

_UNUSED_FOR_EVER = repeat(UNUSED)
_COMMA_FOR_EVER = repeat(",")


def read_resolution(value: Any) -> int:
    """Returns a resolution that is given as a number, as text, or as a list of one."""
    entries = _entries(value)
    pixels = _plain(entries[0]) if len(entries) == 1 else None
    if not (
        isinstance(pixels, float)
        and pixels.is_integer()
        and MIN_RESOLUTION <= pixels <= MAX_RESOLUTION
    ):
        raise InputError(
            f"resolution {excerpt(value)} is not one whole number of pixels "
            f"from {MIN_RESOLUTION} to {MAX_RESOLUTION}"
        )
    return int(pixels)


def read_literal(text: str) -> Any:
    """Reads JSON, or the Python literal that `str(dict)` leaves in a CSV file. No code is run."""
    if len(text) > MAX_ARCH_CHARS:
        raise InputError(f"an arch of {len(text):,} characters is over {MAX_ARCH_CHARS:,}")
    try:
        return ast.literal_eval(text) if "'" in text or "None" in text else json.loads(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(f"{excerpt(text)} is neither JSON nor a Python literal") from error


class ArchNotation:
    """Reads and writes the archs of one space."""

    def __init__(self, space_name: str, choices: Choices, standard_resolution: int | None) -> None:
        self._space_name = space_name
        self._choices = choices
        self._standard_resolution = standard_resolution
        self._lengths = [(field, len(span)) for field, span in choices.fields.items()]
        self._commas = [length - 1 for _, length in self._lengths]
        self._code_of = [
            _codes_by_spelling(variable.options, canonical)
            for variable, canonical in zip(
                choices.variables, choices.canonical.tolist(), strict=True
            )
        ]
        self._text_of = _texts_by_code(choices)

    def write(self, codes: bytes, resolution: int) -> str:
        """Returns the text form of an arch's normal codes."""
        return f"{''.join(map(getitem, self._text_of, codes))}{resolution}"

    def read(self, arch: Any) -> tuple[bytes, int]:
        """Returns the normal codes and the resolution of an arch in any spelling.

        Searches look up millions of archs, so the two usual spellings are tried first, by a short
        way. Everything else goes the long way, which also says what is wrong with a bad arch.
        """
        try:
            entries, pixels = (
                self._split_dict(arch) if type(arch) is dict else self._split_text(arch)
            )
            codes = bytes(map(dict.get, self._code_of, entries, _UNUSED_FOR_EVER))
        except (KeyError, TypeError, ValueError, AttributeError):
            return self._read_any_spelling(arch)
        if type(pixels) is int and MIN_RESOLUTION <= pixels <= MAX_RESOLUTION:
            normal = self._choices.mark_unused(codes)
            if normal:
                return normal, pixels
        return self._read_any_spelling(arch)

    def _split_dict(self, arch: dict[str, Any]) -> tuple[list[Any], Any]:
        """Returns the entries and resolution of a dict of full lists. Any other dict raises."""
        entries: list[Any] = []
        for field, length in self._lengths:
            values = arch[field]
            if len(values) != length or not isinstance(values, (list, tuple, np.ndarray)):
                raise ValueError(field)
            entries.extend(values)
        has_empty_width = arch.get("wid", 0) is None
        if len(arch) != len(self._lengths) + 1 + has_empty_width:
            raise ValueError("the dict has other keys")
        pixels = arch["r"] if "r" in arch else arch["image_size"]
        if type(pixels) is list:
            (pixels,) = pixels
        return entries, pixels

    def _split_text(self, arch: str) -> tuple[list[Any], Any]:
        """Returns the entries and resolution of a text with full lists. Anything else raises."""
        body, at_sign, pixels = arch.partition("@")
        if list(map(str.count, body.split(":"), _COMMA_FOR_EVER)) != self._commas:
            raise ValueError("the lists have other lengths")
        entries = body.replace(":", ",").split(",")
        return entries, int(pixels) if at_sign else self._standard_resolution

    def _read_any_spelling(self, arch: Any) -> tuple[bytes, int]:
        """Returns the codes and the resolution of an arch, however it is spelled."""
        given = self._as_dict(arch)
        resolution = self._pop_resolution(given)
        if given.pop("wid", None) is not None:
            raise InputError("'wid' must be null: the width is part of the space's name")
        fields = self._choices.fields
        if given.keys() != fields.keys():
            raise InputError(
                f"an arch of {self._space_name} has the keys {listing([*fields, 'r'])}, "
                f"not {excerpt(list(given))}"
            )
        return self._read_lists({field: _entries(given[field]) for field in fields}), resolution

    def _as_dict(self, arch: Any) -> dict[str, Any]:
        """Returns the parts of an arch under lower-case keys, without reading their entries."""
        if isinstance(arch, str) and (len(arch) > MAX_ARCH_CHARS or arch.lstrip().startswith("{")):
            arch = read_literal(arch.strip())
        if isinstance(arch, Mapping):
            return {str(key).strip().lower(): value for key, value in arch.items()}
        if not isinstance(arch, str):
            raise InputError(f"an arch is text or a dict, not {excerpt(arch)}")
        body, at_sign, pixels = arch.partition("@")
        lists = body.split(":")
        if len(lists) != len(self._lengths):
            form = ":".join(f"<{length} {field}>" for field, length in self._lengths)
            raise InputError(
                f"{excerpt(arch)} is not an arch of {self._space_name}: {form}@<pixels>"
            )
        parts = dict(zip(self._choices.fields, lists, strict=True))
        return parts | {"r": pixels} if at_sign else parts

    def _pop_resolution(self, given: dict[str, Any]) -> int:
        """Removes the resolution from an arch's parts and returns it, or else the standard one."""
        stated = {read_resolution(given.pop(key)) for key in RESOLUTION_KEYS if key in given}
        if len(stated) > 1:
            raise InputError(f"the arch has two resolutions: {listing(sorted(stated))}")
        if stated:
            return stated.pop()
        if self._standard_resolution is None:
            raise InputError(f"{self._space_name} has no standard resolution: add one, as in @224")
        return read_resolution(self._standard_resolution)

    def _read_lists(self, lists: dict[str, list[Any]]) -> bytes:
        """Returns normal codes. A list is full, or has entries only for the variables in use."""
        fields = self._choices.fields
        entries: dict[int, Any] = {}
        # Full lists come first, since they hold the depths that say which variables are in use.
        for field, span in fields.items():
            if len(lists[field]) == len(span):
                entries.update(zip(span, lists[field], strict=True))
        codes = self._read_entries(entries)
        for field, span in fields.items():
            if len(lists[field]) == len(span):
                continue
            in_use = [variable for variable in span if codes[variable] != UNUSED]
            if len(lists[field]) != len(in_use):
                short = (
                    f", or {len(in_use)} for the blocks in use" if len(in_use) < len(span) else ""
                )
                raise InputError(
                    f"{field} has {len(lists[field])} entries; "
                    f"{self._space_name} takes {len(span)}{short}"
                )
            entries.update(zip(in_use, lists[field], strict=True))
            codes = self._read_entries(entries)
        for variable, code in enumerate(codes):
            if code != UNUSED and variable not in entries:
                raise InputError(f"{self._choices.variables[variable]} is in use, and has no entry")
        return codes

    def _read_entries(self, entries: dict[int, Any]) -> bytes:
        """Returns normal codes for the entries that are known so far, given by variable.

        A variable that is in use and has no entry yet gets the code 0.
        """
        codes = np.full((1, len(self._code_of)), UNUSED, dtype=np.uint8)
        for variable, entry in entries.items():
            code_of = self._code_of[variable]
            as_written = code_of.get(entry.lower()) if isinstance(entry, str) else None
            codes[0, variable] = (
                code_of.get(_plain(entry), UNUSED) if as_written is None else as_written
            )
        is_unknown = self._choices.active(codes)[0] & (codes[0] == UNUSED)
        for index in np.flatnonzero(is_unknown).tolist():
            if index in entries:
                unknown = self._choices.variables[index]
                raise InputError(
                    f"{unknown} is {excerpt(entries[index])}; "
                    f"{self._space_name} offers {listing(unknown.options)}"
                )
        return self._choices.normalise(codes).tobytes()


def _codes_by_spelling(options: Sequence[Any], canonical: list[int]) -> dict[Any, int]:
    """Returns one variable's canonical codes, by each way to write its options."""
    pairs = list(zip(options, canonical, strict=False))
    codes: dict[Any, int] = {_plain(option): code for option, code in pairs}
    # An option as it is written wins over another that is merely the same number.
    for option, code in pairs:
        codes |= dict.fromkeys((option, str(option), str(option).lower()), code)
    return codes


def _texts_by_code(choices: Choices) -> list[dict[int, str]]:
    """Returns each variable's text for each code, with the punctuation that follows it."""
    endings = {span[-1]: ":" for span in choices.fields.values()}
    endings[len(choices.variables) - 1] = "@"
    texts = []
    for index, variable in enumerate(choices.variables):
        words = dict(enumerate(variable.options)) | {UNUSED: 0}
        texts.append({code: f"{word}{endings.get(index, ',')}" for code, word in words.items()})
    return texts


def _entries(value: Any) -> list[Any]:
    """Returns the entries of a list, which may be written as text with commas or spaces."""
    if isinstance(value, str):
        return re.findall(r"[^\s,\[\]()'\"]+", value)
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    return list(value) if isinstance(value, list | tuple) else [value]


def _plain(entry: Any) -> float | str:
    """Returns a finite number as a float, and anything else as lower-case text."""
    try:
        if isinstance(entry, str | Real) and isfinite(float(entry)):
            return float(entry)
    except (ValueError, OverflowError):
        pass
    return str(entry).lower()
