"""Checks the exported torch modules in a description that comes from outside.

An exported step holds a fragment: a piece of ONNX graph as JSON text, in the form that
`lowering.fragments` writes. Agents turn it into a model, and generate weights of the shapes that it
states, so a server accepts none that is malformed or that understates its size.
"""

from math import prod
from typing import Annotated, Any, Literal, NamedTuple

import onnx
from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError

from latency_tables.errors import InputError, excerpt
from latency_tables.lowering.fragments import SOURCE
from latency_tables.network.steps import Step
from latency_tables.spaces.layout import MAX_BLOCK_PARAMS
from latency_tables.spaces.problems import first_problem

MAX_FRAGMENT_CHARS = 2**20

_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")

_Count = Annotated[int, Field(ge=0, lt=2**62)]
_Shape = Annotated[list[_Count], Field(max_length=8)]
_DataType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "float16", "float32", "float64"
]


class _Node(NamedTuple):
    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class _Weight(NamedTuple):
    name: str
    shape: _Shape
    scale: float


class _Constant(NamedTuple):
    name: str
    dtype: _DataType
    shape: _Shape
    values: list[float]


class _Fragment(BaseModel):
    opset: int = Field(ge=1, le=onnx.defs.onnx_opset_version())
    result: str
    nodes: list[_Node]
    weights: list[_Weight]
    constants: list[_Constant]


class _ExportedStep(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    fragment: Json[_Fragment]
    result: _Shape = Field(min_length=1)
    params: _Count = Field(0, strict=True)
    work: _Count = Field(0, strict=True)


def check_exported_step(step: Step, place: str) -> None:
    """Raises an InputError, which starts with `place`, unless the step is a sound export."""
    text = step.get("fragment")
    if not isinstance(text, str) or len(text) > MAX_FRAGMENT_CHARS:
        raise InputError(f"{place}: a fragment is JSON text of at most 1 MB")
    try:
        _check_graph(_ExportedStep.model_validate(step).fragment)
    except ValidationError as error:
        raise InputError(f"{place}: {first_problem(error)}") from None
    except InputError as error:
        raise InputError(f"{place}: its fragment {error}") from None


def _check_graph(fragment: _Fragment) -> None:
    """Checks the sizes of the tensors, the kinds of op, and that each tensor is made before use."""
    weights = sum(prod(weight.shape) for weight in fragment.weights)
    if weights > MAX_BLOCK_PARAMS:
        raise InputError(f"has {weights:,} weights, over {MAX_BLOCK_PARAMS:,}")
    for constant in fragment.constants:
        if prod(constant.shape) != len(constant.values):
            raise InputError(f"has values for {excerpt(constant.name)} that do not fit its shape")

    # The empty name stands for an optional input that is left out.
    known = {SOURCE, "", *(weight.name for weight in fragment.weights)}
    known.update(constant.name for constant in fragment.constants)
    for node in fragment.nodes:
        if node.kind in _CONTROL_FLOW or not onnx.defs.has(node.kind, fragment.opset):
            raise InputError(f"holds {excerpt(node.kind)}; only plain ONNX ops are allowed")
        missing = set(node.inputs) - known
        if missing:
            raise InputError(f"reads {excerpt(min(missing))}, which nothing before it makes")
        known.update(node.outputs)
    if not fragment.result or fragment.result not in known:
        raise InputError(f"never makes its result, {excerpt(fragment.result)}")
