"""Converts between dataclasses and plain JSON values.

Loading a table may import nothing but NumPy, so the types that a table holds cannot use pydantic.
"""

import dataclasses
from functools import cache
from math import isfinite
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")

_field_types = cache(get_type_hints)


def to_json(value: Any) -> Any:
    """Returns the value with dataclasses turned into dicts, and tuples into lists."""
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: to_json(getattr(value, field.name)) for field in fields}
    if isinstance(value, dict):
        return {key: to_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(entry) for entry in value]
    return value


def from_json(kind: type[T], value: Any, place: str) -> T:
    """Builds an instance of `kind` from a JSON value, and checks the type of every part.

    A part of the wrong type raises a ValueError that names it, starting from `place`.
    Keys that a dataclass does not declare are ignored.
    """
    return cast("T", _convert(kind, value, place))


def _convert(kind: Any, value: Any, place: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any or (origin is Literal and value in arguments):
        return value
    if origin in (Union, UnionType):
        return _convert_union(arguments, value, place)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _convert_dataclass(kind, value, place)
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_convert(arguments[0], entry, place) for entry in value)
    if origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], entry, place) for key, entry in value.items()}
    if kind is float and type(value) in (int, float) and isfinite(value):
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise ValueError(f"its {place} is malformed")


def _convert_union(kinds: tuple[Any, ...], value: Any, place: str) -> Any:
    """Converts the value to the first member of a union that it fits."""
    if value is None and NoneType in kinds:
        return None
    failures = []
    for kind in kinds:
        try:
            return _convert(kind, value, place)
        except ValueError as failure:
            failures.append(failure)
    raise failures[0]


def _convert_dataclass(kind: Any, value: dict[str, Any], place: str) -> Any:
    types, arguments = _field_types(kind), {}
    for field in dataclasses.fields(kind):
        name = field.name
        if name in value:
            arguments[name] = _convert(types[name], value[name], f"{place}.{name}")
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"its {place} lacks {name}")
    return kind(**arguments)
