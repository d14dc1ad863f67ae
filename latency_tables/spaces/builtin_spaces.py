"""The built-in spaces. Each is one YAML file in the folder `builtin`, with nothing left out."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from latency_tables.errors import NotFoundError, excerpt, listing
from latency_tables.spaces.space import Space
from latency_tables.spaces.variants import changed

_FOLDER = Path(__file__).with_name("builtin")
_LISTED_PARTS = ("name", "description", "resolutions", "choices")


@cache
def space_names() -> tuple[str, ...]:
    """Returns the names of the built-in spaces, in alphabetical order."""
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.yaml")))


@lru_cache(maxsize=64)
def builtin_space(name: str) -> Space:
    """Returns a built-in space, changed by any rules that follow its name after a `+`.

    Unlike `get_space`, this never reads a user's file, so a server may give it any name.
    """
    base, *rules = plain_name(name).split("+")
    if base not in space_names():
        raise NotFoundError(f"unknown space {excerpt(name)}; there are {listing(space_names())}")
    return changed(_load(base), rules)


def plain_name(name: str) -> str:
    """Returns a space's name and rules in lower case, joined by `+` and with no spaces."""
    # A URL turns each + into a space, but a space after a comma is inside a `poly(A, B, C)`.
    words = re.sub(r",\s+", ",", name).lower().replace("+", " ").split()
    return "+".join(words)


def is_space(name: str) -> bool:
    """Says whether the name, without any rules, is that of a built-in space."""
    return plain_name(name).partition("+")[0] in space_names()


def describe_spaces(own: Iterable[Space] = ()) -> list[dict[str, Any]]:
    """Returns the JSON that lists the built-in spaces and then `own`, each with an example arch."""
    return [
        {part: space.spec[part] for part in _LISTED_PARTS}
        | {"example": str(space.sample(1, seed=0)[0])}
        for space in (*map(builtin_space, space_names()), *own)
    ]


@cache
def _load(name: str) -> Space:
    # A table embeds its space, so a program that only reads tables never needs PyYAML.
    from latency_tables.spaces.plain_yaml import read_yaml

    return Space({"name": name} | read_yaml((_FOLDER / f"{name}.yaml").read_text("utf-8")))
