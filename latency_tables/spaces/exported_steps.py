"""Checks the exported torch modules in a description that comes from outside.

An exported step holds a fragment: a piece of ONNX graph as JSON text, in the form that
`lowering.fragments` writes. Agents turn it into a model, and generate weights of the shapes that it
states, so a server accepts none that is malformed or that understates its size.
"""

from typing import Annotated

import onnx
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from latency_tables.errors import InputError, excerpt
from latency_tables.network.fragment_format import FragmentGraph, read_fragment
from latency_tables.network.steps import Step
from latency_tables.spaces.layout import MAX_BLOCK_PARAMS
from latency_tables.spaces.problems import first_problem

_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")

_Count = Annotated[int, Field(ge=0, lt=2**62)]
_Shape = Annotated[list[_Count], Field(max_length=8)]


class _ExportedStep(BaseModel):
    """A torch module as a description stores it: its graph, output shape and counts."""

    model_config = ConfigDict(allow_inf_nan=False)
    fragment: str
    result: _Shape = Field(min_length=1)
    params: _Count = Field(0, strict=True)
    work: _Count = Field(0, strict=True)


def check_exported_step(step: Step, place: str) -> None:
    """Raises an InputError, which starts with `place`, unless the step is a sound export."""
    try:
        _check_graph(read_fragment(_ExportedStep.model_validate(step).fragment))
    except ValidationError as error:
        raise InputError(f"{place}: {first_problem(error)}") from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _check_graph(graph: FragmentGraph) -> None:
    """Checks what `read_fragment` leaves open: the number of weights, and the kinds of op."""
    if graph.weight_count > MAX_BLOCK_PARAMS:
        raise InputError(f"it has {graph.weight_count:,} weights, over {MAX_BLOCK_PARAMS:,}")
    if graph.opset > onnx.defs.onnx_opset_version():
        raise InputError(f"its opset {graph.opset} is unknown")
    for node in graph.nodes:
        if node.kind in _CONTROL_FLOW or not onnx.defs.has(node.kind, graph.opset):
            raise InputError(f"it holds {excerpt(node.kind)}; only plain ONNX ops are allowed")
