"""Turns whatever a user gives as a description into plain JSON values, within limits."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from latency_tables.errors import InputError, excerpt
from latency_tables.network.block_types import FLAG_WORDS, FLAGS, RESERVED_BLOCK_TYPES
from latency_tables.network.blocks import DEFINITION
from latency_tables.spaces.plain_yaml import MAX_VALUES

Modules = dict[str, Callable[..., Any]]
"""The functions and classes in a description, by the names that stand in their places."""

CALLABLE_SUFFIX = ".fn"
"""The end of the name of a callable that is a parameter, so that no word is mistaken for it."""

_MAX_DEPTH = 8
_MAX_WORD_CHARS = 1000
_VERBATIM_KEYS = ("description", "fragment")


class Tidier:
    """Copies a description with keys and words in lower case, and with names for callables."""

    def __init__(self) -> None:
        self.modules: Modules = {}
        self._values = 0

    def tidy(self, value: Any, depth: int = 0, key: str = "") -> Any:
        """Returns the tidy copy of a value, which stands under `key` if it is in a mapping."""
        # One list may be referred to many times, so a small object can hold any number of values.
        self._values += 1
        if self._values > MAX_VALUES or depth > _MAX_DEPTH:
            raise InputError(
                f"a space holds at most {MAX_VALUES:,} values, {_MAX_DEPTH} levels deep"
            )
        if isinstance(value, Mapping):
            return self._tidy_mapping(value, depth)
        if isinstance(value, list | tuple | range):
            return [self.tidy(entry, depth + 1) for entry in value]
        if isinstance(value, str):
            return value if key in _VERBATIM_KEYS else _tidy_text(value)
        if callable(value):
            return self._name_callable(value, is_block=key == "block")
        if value is None or isinstance(value, int | float):
            return value
        raise InputError(f"{excerpt(value)} is no number, word or list")

    def _tidy_mapping(self, mapping: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        """Returns a mapping with its keys and values tidied, and refuses a repeated key."""
        tidied: dict[str, Any] = {}
        for given_key, value in mapping.items():
            key = _tidy_word(str(given_key))
            if key in tidied or key == DEFINITION:
                raise InputError(f"the key {excerpt(key)} is given twice, or is reserved")
            tidied[key] = self.tidy(value, depth + 1, key)
        # `bn: no` is the same space as `bn: false`. A torch module gets its words as they are.
        if not any(map(callable, mapping.values())):
            for key in tidied.keys() & FLAGS:
                if isinstance(tidied[key], str):
                    tidied[key] = FLAG_WORDS.get(tidied[key], tidied[key])
        return tidied

    def _name_callable(self, function: Callable[..., Any], is_block: bool) -> str:
        """Records a callable in `modules`, under a name that nothing else has, and returns that."""
        name = re.sub(r"\W+", "", getattr(function, "__name__", "module")).lower()
        if not is_block:
            name += CALLABLE_SUFFIX
        while (
            name in RESERVED_BLOCK_TYPES or self.modules.setdefault(name, function) is not function
        ):
            name += "_"
        return name


def _tidy_text(text: str) -> str | float:
    """Returns a word, or a number for text such as `1e-3`, which YAML 1.1 readers leave as text."""
    word = _tidy_word(text)
    return float(word) if re.fullmatch(r"\d+e-\d+", word) else word


def _tidy_word(text: str) -> str:
    if len(text) > _MAX_WORD_CHARS:
        raise InputError(f"{excerpt(text)} is over {_MAX_WORD_CHARS:,} characters long")
    return text.strip().lower()
