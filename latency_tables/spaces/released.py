"""Keeps the meaning of the descriptions that the first release stored.

That release read two things differently:

- In a layer that repeats, a stride that was a choice, or part of a variant, went to every block.
- In a user's own block, swaps were applied twice, so `relu=gelu+gelu=tanh` made a ReLU a tanh.

Tables were measured, and weights trained, on those networks. `upgrade_spec` therefore writes the
old behaviour out in the description. That also changes the space's `key`, so that such a table is
never taken for one of the space that the user's file describes today.
"""

from typing import Any

from latency_tables.network.steps import EXPORTED, JOINS, Step
from latency_tables.network.swaps import SWAP, read_swaps
from latency_tables.spaces.definitions import Spec
from latency_tables.spaces.layout import EMPTY, lay_out
from latency_tables.spaces.slots import REPEAT_CHOSEN_STRIDE, Layer, variants_of
from latency_tables.spaces.space import Space


def upgrade_spec(stored: Spec) -> Spec:
    """Returns a description that makes today the networks that `stored` made in that release.

    It has the same slots, variables and spellings of archs. Nearly always it is `stored` itself.
    """
    return _keep_double_swaps(_keep_repeated_strides(stored))


def _keep_repeated_strides(spec: Spec) -> Spec:
    layers = [
        layer | {REPEAT_CHOSEN_STRIDE: True} if _repeats_a_stride(layer, spec) else layer
        for layer in spec["layers"]
    ]
    return spec if layers == spec["layers"] else spec | {"layers": layers}


def _repeats_a_stride(layer: Layer, spec: Spec) -> bool:
    """Says whether it matters that the blocks after the layer's first got its chosen stride."""
    if layer.get("repeat", 1) == 1:
        return False
    strides: list[Any] = [values["stride"] for values in variants_of(layer) if "stride" in values]
    reference = layer.get("stride")
    if isinstance(reference, dict):
        if "index" not in reference:
            return True  # Every block had a variable of its own, which archs spell.
        strides += reference.get("values", spec["choices"][reference["choice"]]["options"])
    # Our blocks default to a stride of 1, but a torch module is exported for its exact parameters.
    return bool(strides) and ("exports" in spec or any(stride != 1 for stride in strides))


def _keep_double_swaps(spec: Spec) -> Spec:
    """Gives the layer's swaps to each step as well, if a second round of them changes a block."""
    if not spec.get("blocks") or not any(map(_has_chained_swaps, spec["layers"])):
        return spec
    blocks = {name: list(map(_swapping_first, steps)) for name, steps in spec["blocks"].items()}
    upgraded = spec | {"blocks": blocks}
    return spec if _block_in_each_cell(upgraded) == _block_in_each_cell(spec) else upgraded


def _has_chained_swaps(layer: Layer) -> bool:
    """Says whether the result of one of the layer's swaps is itself swapped."""
    swaps = read_swaps(layer.get(SWAP, ""))
    return any(swaps.get(new, new) != new for new in swaps.values())


def _swapping_first(step: Step) -> Step:
    holds_swappable_ops = step["op"] not in (EXPORTED, *JOINS)
    return step | {SWAP: f"${SWAP}"} if holds_swappable_ops else step


def _block_in_each_cell(spec: Spec) -> list[str | None]:
    layout = lay_out(Space(spec))
    keys = layout.keys
    return [None if row == EMPTY else keys[row] for row in layout.cells.tolist()]
