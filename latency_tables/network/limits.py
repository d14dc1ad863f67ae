"""How large a network's description may be, which bounds the cost of writing its model."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

from latency_tables.errors import InputError
from latency_tables.network import ops
from latency_tables.network.fragment_format import read_fragment
from latency_tables.network.ops import Op, Shape


@dataclass(frozen=True, kw_only=True)
class NetworkLimits:
    """The most of each thing that a network may hold.

    Within the defaults, `model_pieces` needs under 250 MB, so they suit a server. For
    comparison, a net as deep as DenseNet-264 has about 1,000 nodes.
    """

    weights: int = 2**31
    """An exported block counts the values that its graph stores, if it declares fewer."""
    nodes: int = 5_000
    node_inputs: int = 25_000
    norms_and_attentions: int = 1_000
    """Each layer norm or attention becomes tens of nodes in a file."""
    channels: int = 1_000_000
    """These are of convolutions and batch norms. An int8 file lists a scale for each."""
    exported_chars: int = 2**22
    exported_links: int = 100_000
    """This limits the sum of `FragmentGraph.link_count`."""

    def check_description(self, description: list[dict[str, Any]]) -> None:
        """Raises an InputError if a description is too long, before any of it is built."""
        _require_at_most(self.nodes, len(description), "blocks")
        _require_at_most(self.nodes, sum(len(block["nodes"]) for block in description), "nodes")
        input_count = sum(len(inputs) for block in description for _, _, inputs in block["nodes"])
        _require_at_most(self.node_inputs, input_count, "inputs of nodes")

    def check_ops(self, ops_and_inputs: Iterable[tuple[Op, Shape]]) -> None:
        """Raises an InputError if these ops, on inputs of these shapes, are too much together."""
        weights = channels = norms_and_attentions = chars = links = 0
        for op, x in ops_and_inputs:
            if isinstance(op, ops.Exported):
                chars += len(op.fragment)
                _require_at_most(self.exported_chars, chars, "characters of exported graphs")
                fragment = read_fragment(op.fragment)
                links += fragment.link_count
                weights += max(fragment.weight_count, op.params)
            else:
                weights += sum(map(prod, op.weights(x).values()))
            if isinstance(op, ops.Conv | ops.BatchNorm):
                channels += op.output(x)[0]
            if isinstance(op, ops.LayerNorm | ops.Attention):
                norms_and_attentions += 1
        _require_at_most(self.weights, weights, "parameters")
        _require_at_most(self.channels, channels, "channels in its convolutions and batch norms")
        _require_at_most(
            self.norms_and_attentions, norms_and_attentions, "layer norms and attentions"
        )
        _require_at_most(self.exported_links, links, "uses of tensors in exported graphs")


DEFAULT_LIMITS = NetworkLimits()

# A process that is going to run the network needs far more memory for that than for its file.
MEASURING_LIMITS = NetworkLimits(
    nodes=200_000,
    node_inputs=2_000_000,
    norms_and_attentions=200_000,
    channels=100_000_000,
    exported_chars=2**27,
    exported_links=10_000_000,
)


def _require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise InputError(f"a network may have at most {limit:,} {what}, and this has {count:,}")
