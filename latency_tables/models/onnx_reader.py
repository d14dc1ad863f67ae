"""Reads an ONNX model as a `ModelGraph` of the nodes that a runtime would really run."""

from collections.abc import Hashable

import onnx

from latency_tables.base.disk import Content
from latency_tables.errors import InputError, excerpt
from latency_tables.models import onnx_file
from latency_tables.models.graph import ModelGraph, ModelNode, Tensor
from latency_tables.models.onnx_inference import NEVER_FOLDED, TensorInference
from latency_tables.models.onnx_settings import node_settings
from latency_tables.models.shapes import (
    UNNAMED,
    Declared,
    DeclaredShape,
    Dims,
    Shapes,
    settle_shapes,
)

_PASS_THROUGH = {"Identity", "Dropout"}
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def checked_inputs(content: Content) -> Declared:
    """Returns the inputs of a file, which has to be a whole model that refers to no other file."""
    model = onnx_file.parse(content, weights=False)
    onnx_file.require_whole(model)
    return declared_inputs(model)


def read_content(content: Content, given: Shapes, batch: int = 1) -> ModelGraph:
    """Returns the graph of a file, for inputs of the given shapes."""
    return read(onnx_file.parse(content, weights=False), given, batch)


def declared_inputs(model: onnx.ModelProto) -> Declared:
    """Returns the shape that the model declares for each input."""
    weights = {tensor.name for tensor in model.graph.initializer}  # Old files list them as inputs.
    inputs = [source for source in model.graph.input if source.name not in weights]
    return {source.name: _declared_shape(source) for source in inputs}


def _declared_shape(source: onnx.ValueInfoProto) -> DeclaredShape:
    """Returns an input's dimensions as sizes or names, or None if it declares no shape."""
    if not source.type.HasField("tensor_type"):
        raise InputError(f"input {source.name} is no tensor, and latlab feeds only tensors")
    if not source.type.tensor_type.HasField("shape"):
        return None
    dims = source.type.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or UNNAMED for dim in dims]


def read(model: onnx.ModelProto, given: Shapes, batch: int = 1) -> ModelGraph:
    """Returns the graph of a parsed model, for inputs of the given shapes."""
    try:
        model = onnx_file.named(model)
        input_shapes = settle_shapes(declared_inputs(model), given, batch)
        return _GraphReader(model, input_shapes).read()
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"its graph is damaged: {excerpt(error, 200)}") from None


class _GraphReader:
    """Walks the nodes once, and drops those that a runtime drops.

    Those are the nodes that compute constants, pass their input on, or repeat an earlier node.
    """

    def __init__(self, model: onnx.ModelProto, input_shapes: dict[str, Dims]) -> None:
        self._graph, self._input_names = model.graph, list(input_shapes)
        self._inference = TensorInference(model, input_shapes)
        self._nodes: list[ModelNode] = []
        self._tensors: list[Tensor] = []
        self._index_by_name: dict[str, int] = {}
        self._outputs_by_computation: dict[Hashable, tuple[int, ...]] = {}

    def read(self) -> ModelGraph:
        """Returns the graph, without the nodes that fold into constants or only pass a value on."""
        inputs = {name: self._index(name) for name in self._input_names}
        for node in self._graph.node:
            sources = [name for name in (*node.input, *_captured_tensors(node)) if name]
            results = [name for name in node.output if name]
            is_folded = self._inference.visit(node, sources)
            if node.op_type in _PASS_THROUGH and results:
                self._index_by_name[results[0]] = self._index(sources[0])
            elif not is_folded:
                self._require_inputs_exist(node)
                self._add_node(node, sources, results)
        outputs = [self._index(output.name) for output in self._graph.output]
        return ModelGraph("onnx", self._nodes, self._tensors, inputs, outputs)

    def _index(self, name: str) -> int:
        """Returns a tensor's index. The tensor is added to the graph when it is first named."""
        if name not in self._index_by_name:
            self._index_by_name[name] = len(self._tensors)
            self._tensors.append(self._inference.tensor(name))
        return self._index_by_name[name]

    def _require_inputs_exist(self, node: onnx.NodeProto) -> None:
        for name in filter(None, node.input):
            if name not in self._index_by_name and not self._inference.is_constant(name):
                raise InputError(f"node {node.name} reads {name}, which nothing has made")

    def _add_node(self, node: onnx.NodeProto, sources: list[str], results: list[str]) -> None:
        """Adds a node, unless an earlier one computes the same, whose outputs then serve for it."""
        kind = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        inputs, outputs = tuple(map(self._index, sources)), tuple(map(self._index, results))
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        computation = (kind, inputs, len(outputs), attributes)
        first_outputs = self._outputs_by_computation.setdefault(computation, outputs)
        if first_outputs == outputs or node.op_type in NEVER_FOLDED:
            settings = node_settings(node, self._inference)
            self._nodes.append(ModelNode(node.name, kind, inputs, outputs, settings))
        else:
            self._index_by_name.update(zip(results, first_outputs, strict=True))


def _captured_tensors(node: onnx.NodeProto) -> list[str]:
    """Returns the names that the bodies of an If or a Loop read from the graph around them."""
    body = list(onnx_file.nested_nodes(node))
    made = {name for inner in body for name in inner.output}
    return list(dict.fromkeys(name for inner in body for name in inner.input if name not in made))
