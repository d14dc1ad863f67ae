"""A block of the user's own: a list of steps, each one of our blocks or ops."""

import json
import re
from collections.abc import Callable
from math import prod
from typing import Any

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network import ops
from latency_tables.network.graph import Block, BlockBuilder
from latency_tables.network.ops import Shape

JOINS: dict[str, ops.Op] = {"add": ops.Add(), "concat": ops.Concat(), "scale": ops.Scale()}
EXPORTED = "exported"  # a step that holds a torch module's graph

MakePart = Callable[[str, dict[str, Any], Shape], Block]


def follow(
    b: BlockBuilder, steps: list[dict[str, Any]], params: dict[str, Any], make: MakePart
) -> None:
    tensors, last = {"input": 0}, 0
    used = set(re.findall(r"\$([^\s*\"]+)", json.dumps(steps, ensure_ascii=False)))
    if (unused := params.keys() - used) and steps[0]["op"] not in (EXPORTED, "identity"):
        raise InputError(f"no step uses ${min(unused)}; they use {listing(sorted(used))}")

    def tensor(name: Any) -> int:
        if name not in tensors:
            raise InputError(
                f"no earlier step is named {excerpt(name)}; there are {listing(tensors)}"
            )
        return tensors[name]

    for number, step in enumerate(steps, 1):
        given = dict(step)
        kind, name = given.pop("op"), given.pop("name", None)
        last = tensor(given.pop("from")) if "from" in given else last
        known = {"stride": 1, "in": b.shapes[last][0], "input": b.shapes[0][0]} | params
        if kind == EXPORTED:
            last = b.add(f"s{number}", ops.read_op(given | {"op": "Exported"}), last)
        elif kind in JOINS:
            others = given.pop("with", "input")
            parts = [last, *map(tensor, others if isinstance(others, list) else [others])]
            optional = given.pop("optional", False)
            if given or (kind != "concat" and len(parts) != 2):
                raise InputError(f"{kind} takes `with`: one earlier step, or for concat a list")
            if not optional or b.shapes[parts[0]] == b.shapes[parts[1]]:
                last = b.add(f"s{number}_{kind}", JOINS[kind], *parts)
        else:
            values = {key: _value(value, known) for key, value in given.items()}
            if kind in ops.ACTIVATIONS:
                kind, values = "activation", values | {"act": kind}
            places = [last]
            for node in make(kind, values, b.shapes[last]).nodes:
                places.append(
                    b.add(f"s{number}_{node.name}", node.op, *(places[t] for t in node.inputs))
                )
            last = places[-1]
        if name:
            tensors[name] = last
    if last != b.last:
        raise InputError("a block's last step gives its result, and this one's adds nothing")


def _value(value: Any, known: dict[str, Any]) -> Any:
    """`$name` is a parameter, and a product such as `$in * 0.5` is rounded."""
    if isinstance(value, list):
        return tuple(_value(each, known) for each in value)
    if not isinstance(value, str) or "$" not in value:
        return value
    factors = []
    for word in (part.strip() for part in value.split("*")):
        if word.startswith("$") and word[1:] not in known:
            raise InputError(f"{excerpt(word)} is not set; the layer gives {listing(known)}")
        factors.append(known[word[1:]] if word.startswith("$") else float(word))
    return factors[0] if len(factors) == 1 else max(round(prod(map(float, factors))), 1)
