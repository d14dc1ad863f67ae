"""The built-in spaces: one YAML file each."""

from functools import cache
from pathlib import Path
from typing import Any

from latency_tables.errors import NotFoundError, excerpt, listing
from latency_tables.spaces.space import Space

_FOLDER = Path(__file__).with_name("builtin")


@cache
def space_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.yaml")))


def get_space(name: str) -> Space:
    known = name.strip().lower()
    if known not in space_names():
        raise NotFoundError(f"unknown space {excerpt(name)}; there are {listing(space_names())}")
    return _load(known)


def describe_spaces() -> list[dict[str, Any]]:
    return [
        {key: space.spec[key] for key in ("name", "description", "resolutions", "choices")}
        | {"example": str(space.sample(1, seed=0)[0])}
        for space in map(get_space, space_names())
    ]


@cache
def _load(name: str) -> Space:
    import yaml  # a table embeds its space, so reading one does without this import

    return Space({"name": name} | yaml.safe_load((_FOLDER / f"{name}.yaml").read_text("utf-8")))
