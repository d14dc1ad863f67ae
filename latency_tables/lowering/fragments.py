"""A piece of ONNX graph as plain JSON, with one input, one output and no values for its weights."""

import json
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from latency_tables.network.ops import Exported, Shape

SOURCE = "x"


class Fragment:
    """Collects nodes. Each method gives the name of the tensor that it adds."""

    def __init__(self, opset: int = 17) -> None:
        self.opset = opset
        self.nodes: list[tuple[str, Sequence[str], Sequence[str], dict[str, Any]]] = []
        self._weights: list[tuple[str, Shape, float]] = []
        self._constants: list[tuple[str, str, Shape, list[Any]]] = []

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append((kind, inputs, [f"t{len(self.nodes)}"], attributes))
        return self.nodes[-1][2][0]

    def weight(self, shape: Shape, scale: float = 0.2, positive: bool = False) -> str:
        """Generated around zero with the spread `scale` or, if `positive`, above one."""
        rounded = float(f"{scale:.2g}")
        self._weights.append((f"w{len(self._weights)}", shape, -rounded if positive else rounded))
        return self._weights[-1][0]

    def constant(self, values: Any, dtype: str = "int64") -> str:
        array, name = np.asarray(values, dtype), f"c{len(self._constants)}"
        self._constants.append((name, dtype, array.shape, array.ravel().tolist()))
        return name

    def op(self, result: str, shape: Shape, macs: int = 0) -> Exported:
        parts = {"nodes": self.nodes, "weights": self._weights, "constants": self._constants}
        text = json.dumps({"opset": self.opset, "result": result} | parts, separators=(",", ":"))
        return Exported(text, shape, sum(prod(weight[1]) for weight in self._weights), macs)
