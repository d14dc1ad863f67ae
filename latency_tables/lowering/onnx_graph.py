"""Collects ONNX nodes and constants, and serialises them without holding the weights in memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from latency_tables.errors import InputError, excerpt
from latency_tables.lowering.constants import Constant, streamed
from latency_tables.lowering.protobuf import field_header
from latency_tables.network.fragment_format import SOURCE, FragmentGraph, FragmentNode
from latency_tables.network.ops import Shape

# onnx's own defaults are newer than onnxruntime accepts.
IR_VERSION, OPSET = 10, 17


class OnnxGraph:
    """A model under construction. Methods that add a tensor return its name."""

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self._model = ModelProto(ir_version=IR_VERSION, producer_name="latlab")
        self._model.opset_import.add(version=OPSET)
        self._model.graph.name = "latlab"
        self._constants: list[tuple[str, Constant]] = []

    def node(self, kind: str, inputs: Sequence[str], name: str, **attributes: Any) -> str:
        """Adds a node, whose one output shares its name."""
        self._model.graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, constant: Constant) -> str:
        """Adds a constant tensor, and returns its name."""
        self._constants.append((name, constant))
        return name

    def integers(self, name: str, values: Sequence[int]) -> str:
        """Adds a constant such as a shape or a list of axes."""
        return self.constant(name, Constant.of(values, np.int64))

    def reshape(self, tensor: str, shape: Shape, name: str) -> str:
        """Adds a Reshape to that shape, which leaves out the batch."""
        target = self.integers(f"{name}.shape", (self.batch, *shape))
        return self.node("Reshape", [tensor, target], name)

    def transpose(self, tensor: str, order: Shape, name: str) -> str:
        """Adds a node that puts a tensor's axes in this order, and returns its output."""
        return self.node("Transpose", [tensor], name, perm=order)

    def splice(self, fragment: FragmentGraph, source: str, name: str) -> str:
        """Adds a fragment's graph. It reads `source`, and its result gets the given name."""
        opset = self._model.opset_import[0]
        opset.version = max(opset.version, fragment.opset)
        outer_names = {"": "", SOURCE: source, fragment.result: name}

        def renamed(tensor: str) -> str:
            return outer_names.get(tensor, f"{name}.{tensor}")

        try:
            for weight in fragment.weights:
                values = Constant.generated(weight.shape, abs(weight.scale), weight.scale < 0)
                self.constant(renamed(weight.name), values)
            for listed in fragment.constants:
                array = np.array(listed.values, listed.dtype).reshape(listed.shape)
                self.constant(renamed(listed.name), Constant.of(array))
            for node in fragment.nodes:
                inputs, outputs = list(map(renamed, node.inputs)), list(map(renamed, node.outputs))
                written = helper.make_node(node.kind, inputs, outputs, outputs[0])
                written.attribute.extend(_attributes(node))
                self._model.graph.node.append(written)
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise InputError(f"an exported block is not valid ONNX: {excerpt(error)}") from None
        return name

    def declare_input(self, name: str, dtype: np.dtype[Any], shape: Shape) -> None:
        """Makes the named tensor an input of the model."""
        self._model.graph.input.append(self._declaration(name, dtype, shape))

    def declare_output(self, name: str, dtype: np.dtype[Any], shape: Shape) -> None:
        """Makes the named tensor an output of the model."""
        self._model.graph.output.append(self._declaration(name, dtype, shape))

    def _declaration(self, name: str, dtype: np.dtype[Any], shape: Shape) -> Any:
        code = helper.np_dtype_to_tensor_dtype(dtype)
        return helper.make_tensor_value_info(name, code, (self.batch, *shape))

    def pieces(self) -> Iterator[bytes]:
        """Returns the model's file in pieces.

        Protobuf merges messages that follow one another. So the file is the model without its
        constants, and then each constant as a model whose graph holds that one initialiser.
        """
        parts: list[bytes | Constant] = [self._model.SerializeToString()]
        for name, constant in self._constants:
            header = _without_values(name, constant).SerializeToString()
            header += field_header(TensorProto.RAW_DATA_FIELD_NUMBER, constant.nbytes)
            for field in (GraphProto.INITIALIZER_FIELD_NUMBER, ModelProto.GRAPH_FIELD_NUMBER):
                header = field_header(field, len(header) + constant.nbytes) + header
            parts += [header, constant]
        return streamed(parts)

    def outline(self) -> ModelProto:
        """Returns the model with only the shapes of generated weights. It can be read, not run."""
        model = ModelProto()
        model.CopyFrom(self._model)
        for name, constant in self._constants:
            tensor = _without_values(name, constant)
            if constant.listed:
                tensor.raw_data = constant.period().tobytes()
            model.graph.initializer.append(tensor)
        return model


def _without_values(name: str, constant: Constant) -> TensorProto:
    code = helper.np_dtype_to_tensor_dtype(constant.dtype)
    return TensorProto(name=name, data_type=code, dims=constant.shape)


def _attributes(node: FragmentNode) -> Iterator[Any]:
    """Yields a fragment's attributes as ONNX's own, in the order of their names."""
    for key, value in sorted(node.attributes.items()):
        if isinstance(value, dict):
            value = numpy_helper.from_array(np.array(value["values"], value["dtype"]))
        yield helper.make_attribute(key, value)
