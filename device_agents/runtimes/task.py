"""What a runtime is asked to time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from latency_tables.network.graph import Network


@dataclass(frozen=True)
class Task:
    """One thing to time: a network of ours, or the content of a model file."""

    network: "Network | None" = None
    inner: bool = False
    """Whether the network is a lone block, to be timed as it would sit inside a network."""
    content: bytes | None = None
    """A user's model, or the network's if it was written elsewhere."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The shape of every input of a user's model, in order, if the file leaves any open."""
    is_lone_kernel: bool = False
    """Whether the content is one kernel that was cut out of a model."""
