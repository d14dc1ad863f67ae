"""Works out the shapes of an ONNX model's tensors, and the values of its small constants.

onnx infers most shapes in one pass. But exporters also compute shapes with the graph's own ops, so
the rest are inferred node by node, by running just the constant nodes that each depends on.
"""

import copy
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper, shape_inference

from latency_tables.errors import InputError
from latency_tables.models.graph import Tensor
from latency_tables.models.onnx_file import nested_nodes
from latency_tables.models.shapes import Dims

# A runtime never folds or merges these. It keeps them for its fusions, or they differ on each run.
NEVER_FOLDED = {"DequantizeLinear", "RandomNormal", "RandomUniform", "If", "Loop", "Scan"}

_READS_ONLY_SHAPE = ("Shape", "Size")
_MAX_EVALUATED_ELEMENTS = 4096  # A larger constant is no shape, list of axes or bound.
_MAX_SCALES = 8  # The only floats that decide a shape are a few scales or bounds.
_DTYPE_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}

Types = dict[str, onnx.TypeProto]


class TensorInference:
    """What is known of each tensor, by name. Pass every node to `visit`, in running order."""

    def __init__(self, model: onnx.ModelProto, input_shapes: dict[str, Dims]) -> None:
        self._model = model
        self._opsets = {each.domain: each.version for each in model.opset_import} or {"": 1}
        self.opset = self._opsets.get("", self._opsets.get("ai.onnx", 1))
        stored = model.graph.initializer
        self._constants = {tensor.name for tensor in stored}
        self._values = {
            tensor.name: tensor for tensor in stored if prod(tensor.dims) <= _MAX_EVALUATED_ELEMENTS
        }
        self._unevaluated: dict[str, onnx.NodeProto] = {}  # The node that makes each constant.
        self._types = self._infer_whole_graph(input_shapes)

    def visit(self, node: onnx.NodeProto, sources: list[str]) -> bool:
        """Learns about a node's outputs, and says whether a runtime folds the node into constants.

        `sources` names every tensor that the node reads.
        """
        results = [name for name in node.output if name]
        if any(self.shape(name) is None for name in results):
            self._infer_node(node)
        if node.op_type in _READS_ONLY_SHAPE:
            is_folded = self.shape(sources[0]) is not None
        else:
            is_folded = node.op_type not in NEVER_FOLDED and self._constants.issuperset(sources)
        if is_folded:
            self._constants.update(results)
            self._unevaluated.update(dict.fromkeys(results, node))
        return is_folded

    def shape(self, name: str) -> Dims | None:
        """Returns a tensor's shape, or None if any of it is unknown."""
        known = self._types.get(name)
        if known is None or not known.tensor_type.HasField("shape"):
            return None
        dims = known.tensor_type.shape.dim
        if not all(dim.HasField("dim_value") for dim in dims):
            return None
        return tuple([dim.dim_value for dim in dims])

    def is_constant(self, name: str) -> bool:
        """Says whether a tensor's values are independent of the model's inputs."""
        return name in self._constants

    def tensor(self, name: str) -> Tensor:
        """Returns all that is known of a tensor."""
        known = self._types.get(name)
        dtype = _DTYPE_NAMES.get(known.tensor_type.elem_type if known else 0, "undefined")
        return Tensor(self.shape(name), dtype, self.is_constant(name))

    def value(self, name: str) -> TensorProto | None:
        """Returns the value of a small constant, or None. It is worked out on first use."""
        node, shape = self._unevaluated.pop(name, None), self.shape(name)
        if node is not None and shape is not None and prod(shape) <= _MAX_EVALUATED_ELEMENTS:
            if node.op_type == "Constant" and node.attribute[0].type == AttributeProto.TENSOR:
                self._values[name] = copy.copy(node.attribute[0].t)
                self._values[name].name = name
            else:
                self._evaluate(node)
        return self._values.get(name)

    def _infer_whole_graph(self, input_shapes: dict[str, Dims]) -> Types:
        """Returns the types that onnx can tell in one pass."""
        graph = self._model.graph
        given: Types = {}
        for source in graph.input:
            if source.name in input_shapes:
                dtype, shape = source.type.tensor_type.elem_type, input_shapes[source.name]
                given[source.name] = helper.make_tensor_type_proto(dtype, shape)
        for tensor in graph.initializer:
            given[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        values = [
            tensor
            for tensor in self._values.values()
            if tensor.data_type != TensorProto.FLOAT or prod(tensor.dims) <= _MAX_SCALES
        ]
        # Only the file knows the shapes that come out of a runtime's own ops.
        foreign = {name for node in graph.node if node.domain for name in node.output}
        declarations = (*graph.value_info, *graph.output)
        hints = {each.name: each.type for each in declarations if each.name in foreign}
        return self._run_inference(graph.node, given, values, hints, strict=False) | given

    def _infer_node(self, node: onnx.NodeProto) -> None:
        """Infers one node's outputs, from the values of its constant inputs too."""
        sources = [name for name in node.input if name]
        if node.domain or any(self.shape(name) is None for name in sources):
            return
        if any(nested_nodes(node)):
            return
        values = filter(None, map(self.value, dict.fromkeys(sources)))
        inputs = {name: self._types[name] for name in sources}
        self._types |= self._run_inference([node], inputs, values, {}, strict=True)

    def _run_inference(
        self,
        nodes: Iterable[onnx.NodeProto],
        inputs: Types,
        values: Iterable[TensorProto],
        hints: Types,
        strict: bool,
    ) -> Types:
        """Returns the types that onnx infers for a model of these nodes, which has no weights."""
        model = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=self._model.opset_import)
        model.graph.node.extend(nodes)
        model.graph.initializer.extend(values)
        model.graph.input.extend(helper.make_value_info(*each) for each in inputs.items())
        model.graph.value_info.extend(helper.make_value_info(*each) for each in hints.items())
        try:
            inferred = shape_inference.infer_shapes(model, strict_mode=strict, data_prop=not strict)
        except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise InputError(f"its nodes do not fit together at this size: {error}") from None
        return {each.name: each.type for each in inferred.graph.value_info}

    def _evaluate(self, node: onnx.NodeProto) -> None:
        """Runs a constant node and keeps its results, unless its inputs or its op are unknown."""
        feeds: dict[str, Any] = {}
        for source in filter(None, node.input):
            if node.op_type in _READS_ONLY_SHAPE:  # A view of one byte has the shape, at no cost.
                feeds[source] = np.broadcast_to(np.int8(0), self.shape(source) or ())
                continue
            value = self.value(source)
            if value is None:
                return
            feeds[source] = numpy_helper.to_array(value)
        from onnx.reference import ReferenceEvaluator  # It is slow to import, and seldom needed.

        # The node goes into a graph, since for a bare node the evaluator assumes the newest opset.
        inputs = [helper.make_empty_tensor_value_info(name) for name in feeds]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        graph = helper.make_graph([node], "constant", inputs, outputs)
        try:
            arrays: Any = ReferenceEvaluator(graph, opsets=self._opsets).run(None, feeds)
            for name, array in zip(node.output, arrays, strict=False):
                self._values[name] = numpy_helper.from_array(np.asarray(array), name)
        except (NotImplementedError, RuntimeError, TypeError, ValueError, IndexError):
            return  # The value stays unknown, and so does any shape that depends on it.
