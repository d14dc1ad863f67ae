"""Checks the fields of an op that arrives as JSON against the types that its class declares."""

import dataclasses
from typing import Any

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network.fragment_format import MAX_RANK
from latency_tables.network.op_base import Op, Padding, Pair, Shape

_MAX_COUNT = 2**63 - 1
_MAX_SIDE = 2**30  # Model files hold the sides of windows in 32 bits.
_MAX_FLOAT32 = 3.4e38


def checked_fields(kind: type[Op], given: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments for an op of that kind, with lists turned into tuples.

    A field that is unknown, missing or of the wrong type raises an InputError.
    """
    declared = {field.name: field for field in dataclasses.fields(kind)}
    required = {name for name, field in declared.items() if field.default is dataclasses.MISSING}
    if not required <= given.keys() <= declared.keys():
        raise InputError(f"{kind.__name__} takes {listing(declared)}, not {excerpt(list(given))}")
    arguments = {}
    for name, value in given.items():
        if not _fits(declared[name].type, value):
            raise InputError(f"the {name} of a {kind.__name__} cannot be {excerpt(value)}")
        arguments[name] = tuple(value) if isinstance(value, list) else value
    return arguments


def is_shape(value: Any) -> bool:
    """Says whether a JSON value is a tensor's shape."""
    return _are_sides(value, least=1) and 1 <= len(value) <= MAX_RANK


def _are_sides(value: Any, least: int) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return all(type(side) is int and least <= side <= _MAX_SIDE for side in value)


def _fits(annotation: object, value: Any) -> bool:
    """Says whether a JSON value suits a field of that type. No op has a negative whole number."""
    if annotation is int:
        return type(value) is int and 0 <= value <= _MAX_COUNT
    if annotation is float:
        return type(value) in (int, float) and abs(value) <= _MAX_FLOAT32
    if annotation is bool:
        return value in (True, False)
    if annotation == Pair:
        return _are_sides(value, least=1) and len(value) == 2
    if annotation == Padding:
        return _are_sides(value, least=0) and len(value) == 4
    if annotation == Shape:
        return is_shape(value)
    return type(value) is annotation
