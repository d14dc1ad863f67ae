"""Reads every spelling of an arch into codes and a resolution, and writes the text form."""

import ast
import json
import re
from collections.abc import Mapping
from itertools import repeat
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

_UNKNOWN = repeat(UNUSED)


def read_resolution(value: Any) -> int:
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
    """JSON, or the Python literal that `str(dict)` leaves in a CSV file. Nothing is evaluated."""
    if len(text) > MAX_ARCH_CHARS:
        raise InputError(f"an arch of {len(text):,} characters is over {MAX_ARCH_CHARS:,}")
    try:
        return ast.literal_eval(text) if "'" in text or "None" in text else json.loads(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(f"{excerpt(text)} is neither JSON nor a Python literal") from error


def _entries(value: Any) -> list[Any]:
    if isinstance(value, str):
        return re.findall(r"[^\s,\[\]()'\"]+", value)
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    return list(value) if isinstance(value, list | tuple) else [value]


def _plain(token: Any) -> float | str:
    """A number as a float, anything else as lower-case text."""
    try:
        return float(token) if isinstance(token, str | Real) else str(token)
    except (ValueError, OverflowError):
        return str(token).lower()


class Speller:
    def __init__(self, name: str, choices: Choices, standard: int | None) -> None:
        self._name, self._choices, self._standard = name, choices, standard
        self._lengths = [(field, len(span)) for field, span in choices.fields.items()]
        self._commas = [length - 1 for _, length in self._lengths]
        self._codes = [
            {
                spelling: code
                for code, option in enumerate(variable.options)
                for spelling in (option, str(option), str(option).lower(), _plain(option))
            }
            for variable in choices.variables
        ]
        ends = {span[-1]: ":" for span in choices.fields.values()} | {len(self._codes) - 1: "@"}
        self._words = [
            {
                code: f"{option}{ends.get(at, ',')}"
                for code, option in [*enumerate(v.options), (UNUSED, 0)]
            }
            for at, v in enumerate(choices.variables)
        ]

    def write(self, codes: bytes, resolution: int) -> str:
        return f"{''.join(map(getitem, self._words, codes))}{resolution}"

    def skim(self, arch: Any) -> tuple[bytes, int] | None:
        """The two common spellings, quickly. None, or UNUSED where it matters, means: `read` it."""
        try:
            if type(arch) is dict:
                tokens: list[Any] = []
                for field, length in self._lengths:
                    entries = arch[field]
                    if len(entries) != length or type(entries) is str:
                        return None
                    tokens.extend(entries)
                if len(arch) - (arch.get("wid", 0) is None) != len(self._lengths) + 1:
                    return None
                pixels = arch["r"] if "r" in arch else arch["image_size"]
                if type(pixels) is list:
                    (pixels,) = pixels
            else:
                body, marked, suffix = arch.partition("@")
                if list(map(str.count, body.split(":"), repeat(","))) != self._commas:
                    return None
                tokens = body.replace(":", ",").split(",")
                pixels = int(suffix) if marked else self._standard
            if type(pixels) is not int or not MIN_RESOLUTION <= pixels <= MAX_RESOLUTION:
                return None
            return bytes(map(dict.get, self._codes, tokens, _UNKNOWN)), pixels
        except (KeyError, TypeError, ValueError, AttributeError):
            return None

    def read(self, arch: Any) -> tuple[bytes, int]:
        """Any spelling, as normalised codes, or an error that names what is wrong."""
        if skimmed := self.skim(arch):
            codes = np.frombuffer(skimmed[0], np.uint8)[None]
            if not (self._choices.active(codes) & (codes == UNUSED)).any():
                return self._choices.normal(skimmed[0]), skimmed[1]
        fields = self._fields(arch)
        pixels = {read_resolution(fields.pop(key)) for key in RESOLUTION_KEYS if key in fields}
        if len(pixels) > 1:
            raise InputError(f"the arch has two resolutions: {listing(sorted(pixels))}")
        resolution = pixels.pop() if pixels else self._standard
        if resolution is None:
            raise InputError(f"{self._name} has no standard resolution: add one, as in @224")
        if fields.pop("wid", None) is not None:
            raise InputError("'wid' must be null: the width is part of the space's name")
        expected = self._choices.fields
        if fields.keys() != expected.keys():
            raise InputError(
                f"an arch of {self._name} has the keys {listing([*expected, 'r'])}, "
                f"not {excerpt(list(fields))}"
            )
        return self._encode({field: _entries(fields[field]) for field in expected}), resolution

    def _fields(self, arch: Any) -> dict[str, Any]:
        if isinstance(arch, str) and (len(arch) > MAX_ARCH_CHARS or arch.lstrip().startswith("{")):
            arch = read_literal(arch.strip())
        if isinstance(arch, Mapping):
            return {str(key).strip().lower(): value for key, value in arch.items()}
        if not isinstance(arch, str):
            raise InputError(f"an arch is text or a dict, not {excerpt(arch)}")
        body, marked, pixels = arch.partition("@")
        parts = body.split(":")
        if len(parts) != len(self._lengths):
            form = ":".join(f"<{length} {field}>" for field, length in self._lengths)
            raise InputError(f"{excerpt(arch)} is not an arch of {self._name}: {form}@<pixels>")
        return dict(zip(self._choices.fields, parts, strict=True)) | (
            {"r": pixels} if marked else {}
        )

    def _encode(self, fields: dict[str, list[Any]]) -> bytes:
        choices = self._choices
        codes = np.full((1, len(choices.variables)), UNUSED, dtype=np.uint8)
        tokens: dict[int, Any] = {}

        def place(variables: Any, entries: list[Any]) -> None:
            for at, token in zip(variables, entries, strict=True):
                tokens[at] = token
                codes[0, at] = self._codes[at].get(_plain(token), UNUSED)

        # Full lists first: they hold the depths that say where a short list's entries go.
        for field, span in choices.fields.items():
            if len(fields[field]) == len(span):
                place(span, fields[field])
        active = choices.active(codes)[0]
        self._check(tokens, active & (codes[0] == UNUSED))
        for field, span in choices.fields.items():
            entries, used = fields[field], [at for at in span if active[at]]
            if len(entries) not in (len(span), len(used)):
                shorter = f", or {len(used)} for the blocks in use" * (len(used) < len(span))
                raise InputError(
                    f"{field} has {len(entries)} entries; {self._name} takes {len(span)}{shorter}"
                )
            if len(entries) != len(span):
                place(used, entries)
                active = choices.active(codes)[0]
                self._check(tokens, active & (codes[0] == UNUSED))
        return choices.normalise(codes).tobytes()

    def _check(self, tokens: dict[int, Any], unknown: Any) -> None:
        for at in np.flatnonzero(unknown).tolist():
            if at in tokens:
                variable = self._choices.variables[at]
                raise InputError(
                    f"{variable} is {excerpt(tokens[at])}; "
                    f"{self._name} offers {listing(variable.options)}"
                )
