"""Names ops as users know them, and puts one op in the place of another.

Swaps are written as `relu=gelu+maxpool=meanpool`. Each op is swapped once at most, so under
`relu=gelu+gelu=tanh` a ReLU becomes a GELU and stays one.
"""

import re
from collections.abc import Mapping
from functools import lru_cache

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network import ops
from latency_tables.network.ops import Shape

SWAP = "swap"
"""The parameter of a block that holds its swaps."""
NAMES = (*ops.ACTIVATIONS, *(name.lower() for name in ops.OPS if name != "Activation"))
"""Every result of `name_of`."""

_POOLS = {"maxpool": ops.MaxPool, "meanpool": ops.MeanPool}
_NUMBER = r"(-?\d{1,6}(?:\.\d{1,12})?(?:e-\d\d?)?)"
_POLYNOMIAL = re.compile(rf"poly\({_NUMBER},{_NUMBER},{_NUMBER}\)")


def name_of(op: ops.Op) -> str:
    """Returns the name by which a rule refers to the op, such as `relu` or `maxpool`."""
    return op.kind if isinstance(op, ops.Activation) else type(op).__name__.lower()


@lru_cache(maxsize=256)
def read_swaps(text: str) -> dict[str, str]:
    """Checks swaps that are written as text, and returns each new op's name by the old one's."""
    swaps = {}
    for rule in filter(None, text.split("+")):
        old, _, new = rule.partition("=")
        if old in _POOLS:
            if new not in _POOLS:
                raise InputError(f"{old} can become {listing(_POOLS)}, not {excerpt(new)}")
        elif old not in ops.ACTIVATIONS:
            known = listing([*ops.ACTIVATIONS, *_POOLS])
            raise InputError(f"{excerpt(old)} cannot be replaced; these can: {known}")
        elif new not in ops.ACTIVATIONS and not _POLYNOMIAL.fullmatch(new):
            options = listing([*ops.ACTIVATIONS, "poly(A,B,C)"])
            raise InputError(f"{old} can become {options}, not {excerpt(new)}")
        swaps[old] = new
    return swaps


def write_swaps(swaps: Mapping[str, str]) -> str:
    """Returns swaps as the text that `read_swaps` reads. Equal swaps give equal text."""
    return "+".join(f"{old}={new}" for old, new in sorted(swaps.items()))


def swapped(op: ops.Op, shape: Shape, swaps: dict[str, str]) -> ops.Op:
    """Returns what the swaps put in the place of an op whose input has this shape."""
    new = swaps.get(name_of(op))
    if new is None:
        return op
    if isinstance(op, ops.Pool):
        # TFLite can average only with its own kind of padding, which gives the same size.
        padding = ops.same_padding(shape, op.kernel, op.stride) if any(op.padding) else op.padding
        return _POOLS[new](op.kernel, op.stride, padding)
    terms = _POLYNOMIAL.fullmatch(new)
    return ops.Polynomial(*map(float, terms.groups())) if terms else ops.Activation(new)
