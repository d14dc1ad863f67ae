"""The built-in spaces: one YAML file each."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from latency_tables.errors import NotFoundError, excerpt, listing
from latency_tables.spaces.space import Space
from latency_tables.spaces.variants import changed

_FOLDER = Path(__file__).with_name("builtin")


@cache
def space_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.yaml")))


@lru_cache(maxsize=64)
def builtin_space(name: str) -> Space:
    """With any rules that change it after a `+`. It never reads a file of the user's."""
    base, *rules = plain_name(name).split("+")
    if base not in space_names():
        raise NotFoundError(f"unknown space {excerpt(name)}; there are {listing(space_names())}")
    return changed(_load(base), rules)


def plain_name(name: str) -> str:
    # A URL turns + into a space.
    return "+".join(re.sub(r",\s+", ",", name).lower().replace("+", " ").split())


def is_space(name: str) -> bool:
    return plain_name(name).partition("+")[0] in space_names()


def describe_spaces(own: Iterable[Space] = ()) -> list[dict[str, Any]]:
    return [
        {key: space.spec[key] for key in ("name", "description", "resolutions", "choices")}
        | {"example": str(space.sample(1, seed=0)[0])}
        for space in (*map(builtin_space, space_names()), *own)
    ]


@cache
def _load(name: str) -> Space:
    import yaml  # a table embeds its space, so reading one does without this import

    return Space({"name": name} | yaml.safe_load((_FOLDER / f"{name}.yaml").read_text("utf-8")))
