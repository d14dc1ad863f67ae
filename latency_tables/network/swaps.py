"""Ops by the names users know them by, and putting one in another's place."""

import re
from functools import lru_cache

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network import ops
from latency_tables.network.ops import Shape

POOLS = ("maxpool", "meanpool")
NAMES = (*ops.ACTIVATIONS, *(name.lower() for name in ops.OPS if name != "Activation"))

_NUMBER = r"(-?\d{1,6}(?:\.\d{1,12})?(?:e-\d\d?)?)"
_POLYNOMIAL = re.compile(rf"poly\({_NUMBER},{_NUMBER},{_NUMBER}\)")


def name_of(op: ops.Op) -> str:
    return op.kind if isinstance(op, ops.Activation) else type(op).__name__.lower()


@lru_cache(maxsize=256)
def read_swaps(text: str) -> dict[str, str]:
    """From `old=new+old=new`."""
    swaps = {old: new for old, _, new in (rule.partition("=") for rule in text.split("+") if rule)}
    for old, new in swaps.items():
        if old not in (*ops.ACTIVATIONS, *POOLS):
            known = listing((*ops.ACTIVATIONS, *POOLS))
            raise InputError(f"{excerpt(old)} cannot be replaced; these can: {known}")
        options = POOLS if old in POOLS else (*ops.ACTIVATIONS, "poly(A,B,C)")
        if new not in options and (old in POOLS or not _POLYNOMIAL.fullmatch(new)):
            raise InputError(f"{old} can become {listing(options)}, not {excerpt(new)}")
    return swaps


def swapped(op: ops.Op, x: Shape, swaps: dict[str, str]) -> ops.Op:
    new = swaps.get(name_of(op))
    if new is None:
        return op
    if isinstance(op, ops.Pool):
        # TFLite can average only with its own kind of padding, which gives the same size.
        padding = ops.same_padding(x, op.kernel, op.stride) if any(op.padding) else op.padding
        return (ops.MaxPool if new == "maxpool" else ops.MeanPool)(op.kernel, op.stride, padding)
    terms = _POLYNOMIAL.fullmatch(new)
    return ops.Polynomial(*map(float, terms.groups())) if terms else ops.Activation(new)
