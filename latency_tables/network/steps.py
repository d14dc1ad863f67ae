"""Builds a block that a user has defined as a list of steps.

A step is a mapping whose `op` is a built-in block type, an activation, a join of several tensors,
or the graph of an exported torch module. It reads the previous step's result, or that of the step
which its `from` names. A value such as `$kernel` stands for a parameter of the layer.
"""

import re
from collections.abc import Callable
from math import prod
from typing import Any

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network import ops
from latency_tables.network.block_types import INPUT, read_flag
from latency_tables.network.graph import Block, BlockBuilder
from latency_tables.network.ops import Shape
from latency_tables.network.swaps import SWAP

JOINS: dict[str, ops.Op] = {"add": ops.Add(), "concat": ops.Concat(), "scale": ops.Scale()}
EXPORTED = "exported"
"""The `op` of a step that holds a torch module's graph."""

Step = dict[str, Any]
MakePart = Callable[[str, dict[str, Any], Shape], Block]
"""Makes a built-in block from its type, its parameters and the shape of its input."""


def add_steps(
    builder: BlockBuilder, steps: list[Step], params: dict[str, Any], make_part: MakePart
) -> None:
    """Adds the ops of all the steps to an empty builder. `params` are the layer's parameters."""
    _require_used(params, steps)
    block = _StepwiseBlock(builder, params, make_part)
    for number, step in enumerate(steps, 1):
        block.add(f"s{number}", step)
    if block.current != builder.last:
        raise InputError("a block's last step gives its result, and this one's adds nothing")


def _require_used(params: dict[str, Any], steps: list[Step]) -> None:
    """Refuses a parameter that no step refers to, since it is probably mistyped."""
    if steps[0]["op"] in (EXPORTED, "identity"):
        return  # A torch module has had its parameters before it was exported.
    used = set(re.findall(r"\$([^\s*'\"]+)", str(steps))) - {SWAP}
    unused = params.keys() - used - {SWAP}
    if unused:
        raise InputError(f"no step uses ${min(unused)}; they use {listing(sorted(used))}")


class _StepwiseBlock:
    """A block under construction, with the tensors that its steps have named so far."""

    def __init__(self, builder: BlockBuilder, params: dict[str, Any], make_part: MakePart) -> None:
        self._builder, self._params, self._make_part = builder, params, make_part
        self._named = {"input": INPUT}
        self.current = INPUT
        """The tensor that the next step reads, unless it names another."""

    def add(self, label: str, step: Step) -> None:
        """Adds one step. The names of its nodes start with the label."""
        arguments = dict(step)
        kind, name = arguments.pop("op"), arguments.pop("name", None)
        if "from" in arguments:
            self.current = self._tensor(arguments.pop("from"))
        if kind == EXPORTED:
            op = ops.read_op(arguments | {"op": "Exported"})
            self.current = self._builder.add(label, op, self.current)
        elif kind in JOINS:
            self._add_join(label, kind, arguments)
        else:
            self._add_part(label, kind, arguments)
        if name:
            self._named[name] = self.current

    def _tensor(self, name: Any) -> int:
        if name not in self._named:
            raise InputError(
                f"no earlier step is named {excerpt(name)}; there are {listing(self._named)}"
            )
        return self._named[name]

    def _add_join(self, label: str, kind: str, arguments: dict[str, Any]) -> None:
        """Joins the current tensor with earlier ones. An optional join needs equal shapes."""
        others = arguments.pop("with", "input")
        names = others if isinstance(others, list) else [others]
        inputs = [self.current, *map(self._tensor, names)]
        is_optional = read_flag("optional", arguments.pop("optional", False))
        if arguments or (kind != "concat" and len(inputs) != 2):
            raise InputError(f"{kind} takes `with`: one earlier step, or for concat a list")
        shapes = self._builder.shapes
        if not is_optional or shapes[inputs[0]] == shapes[inputs[1]]:
            self.current = self._builder.add(f"{label}_{kind}", JOINS[kind], *inputs)

    def _add_part(self, label: str, kind: str, arguments: dict[str, Any]) -> None:
        """Makes a built-in block on its own, and copies its nodes into this block."""
        shapes = self._builder.shapes
        known = {"stride": 1, "in": shapes[self.current][0], "input": shapes[INPUT][0]}
        known |= self._params
        values = {name: _evaluate(value, known) for name, value in arguments.items()}
        if kind in ops.ACTIVATIONS:
            kind, values = "activation", values | {"act": kind}
        # This holds our number for each tensor of the part, and grows with every node copied.
        tensors = [self.current]
        for node in self._make_part(kind, values, shapes[self.current]).nodes:
            inputs = [tensors[tensor] for tensor in node.inputs]
            tensors.append(self._builder.add(f"{label}_{node.name}", node.op, *inputs))
        self.current = tensors[-1]


def _evaluate(value: Any, known: dict[str, Any]) -> Any:
    """Returns the value with `$name` replaced. A product such as `$in * 0.5` is rounded."""
    if isinstance(value, list):
        return tuple(_evaluate(entry, known) for entry in value)
    if not isinstance(value, str) or "$" not in value:
        return value
    factors = []
    for word in map(str.strip, value.split("*")):
        if not word.startswith("$"):
            factors.append(float(word))
        elif word[1:] in known:
            factors.append(known[word[1:]])
        else:
            given = listing(name for name in known if name != SWAP)
            raise InputError(f"{excerpt(word)} is not set; the layer gives {given}")
    return factors[0] if len(factors) == 1 else max(round(prod(map(float, factors))), 1)
