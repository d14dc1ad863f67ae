"""What every op has in common, and the types that describe shapes and windows."""

from dataclasses import dataclass
from typing import ClassVar

# An image is (channels, height, width), and a vector is (features,). The batch and the number
# format belong to the target, and the order of axes in memory belongs to the lowering.
Shape = tuple[int, ...]
Pair = tuple[int, int]  # The height comes first.
Padding = tuple[int, int, int, int]  # The order is top, left, bottom, right.


@dataclass(frozen=True)
class Op:
    """One operation of a network, which knows its output's shape, its weights and its arithmetic.

    The defaults suit an op that has one input, keeps its shape and has no weights. Methods that
    take `x` are given the shape of the op's first input.
    """

    input_count: ClassVar[int | None] = 1
    """How many inputs the op takes, or None if it takes any number."""
    counts_as_activation: ClassVar[bool] = False
    """Whether its output is part of `Counts.activations`."""
    in_place: ClassVar[bool] = False
    """Whether a runtime may write the output over the first input."""

    def output(self, *inputs: Shape) -> Shape:
        """Returns the output's shape, or raises an InputError if the inputs do not suit the op."""
        return inputs[0]

    def weights(self, x: Shape) -> dict[str, Shape]:
        """Returns the shapes of its trainable tensors, named and shaped as in torch."""
        return {}

    def macs(self, x: Shape) -> int:
        """Returns the multiply-accumulates of its convolutions and matrix products."""
        return 0

    def elementwise_macs(self, x: Shape) -> int:
        """Returns the further arithmetic that CNAS counts on top of `macs`."""
        return 0

    def scratch_elements(self, x: Shape) -> int:
        """Returns how many elements it holds while it runs, besides its inputs and its output."""
        return 0
