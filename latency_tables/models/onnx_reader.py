"""An ONNX model as a `ModelGraph`: shapes inferred, constants folded, old opsets read as new."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper, shape_inference

from latency_tables.base.identifiers import digest
from latency_tables.errors import InputError, excerpt
from latency_tables.models import onnx_file
from latency_tables.models.graph import (
    Declared,
    Dims,
    ModelGraph,
    ModelNode,
    Shapes,
    Tensor,
    settle_shapes,
)

_SMALL = 4096  # elements of a constant that may be a shape, an axis or a bound
_WINDOWS = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "QLinearConv", "ConvInteger"}
_PASSING = {"Identity", "Dropout"}
# A runtime keeps these for its fusions to find, or because they differ on each run.
_NEVER_FOLDED = {"DequantizeLinear", "RandomNormal", "RandomUniform", "If", "Loop", "Scan"}
_DTYPES = {code: name.lower() for name, code in TensorProto.DataType.items()}

Types = dict[str, onnx.TypeProto]


def declared_inputs(model: onnx.ModelProto) -> Declared:
    weights = {tensor.name for tensor in model.graph.initializer}  # old files list them as inputs
    declared: dict[str, list[int | str] | None] = {}
    for source in (each for each in model.graph.input if each.name not in weights):
        if not source.type.HasField("tensor_type"):
            raise InputError(f"input {source.name} is no tensor, and latlab feeds only tensors")
        kind = source.type.tensor_type
        dims = [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in kind.shape.dim]
        declared[source.name] = dims if kind.HasField("shape") else None
    return declared


def read(model: onnx.ModelProto, given: Shapes, batch: int = 1) -> ModelGraph:
    try:
        model = onnx_file.named(model)
        return _Reader(model, settle_shapes(declared_inputs(model), given, batch)).graph()
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise InputError(f"its graph is damaged: {excerpt(error, 200)}") from None


def _type(dtype: int, shape: Any) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(dtype, shape)


def _dims(kind: onnx.TypeProto | None) -> Dims | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return (
        tuple([d.dim_value for d in dims]) if all(d.HasField("dim_value") for d in dims) else None
    )


class _Reader:
    def __init__(self, model: onnx.ModelProto, shapes: dict[str, Dims]) -> None:
        self._model, self._shapes = model, shapes
        self._opsets = {each.domain: each.version for each in model.opset_import} or {"": 1}
        self._opset = self._opsets.get("", self._opsets.get("ai.onnx", 1))
        weights = model.graph.initializer
        self._data = {t.name: t for t in weights if prod(t.dims) <= _SMALL}
        self._folded: dict[str, onnx.NodeProto] = {}
        self._constants = {tensor.name for tensor in weights}
        self._types = self._infer()

    def _infer(self) -> Types:
        """What onnx can tell at once, from a copy that has no weights."""
        source = self._model.graph
        types = {
            each.name: _type(each.type.tensor_type.elem_type, self._shapes[each.name])
            for each in source.input
            if each.name in self._shapes
        } | {tensor.name: _type(tensor.data_type, tensor.dims) for tensor in source.initializer}
        small = (
            t for t in self._data.values() if t.data_type != TensorProto.FLOAT or prod(t.dims) <= 8
        )
        # Only the file knows the shapes that come out of a runtime's own ops.
        foreign = {name for node in source.node if node.domain for name in node.output}
        told = {v.name: v.type for v in (*source.value_info, *source.output) if v.name in foreign}
        return self._inferred(source.node, types, small, told, strict=False) | types

    def _inferred(
        self, nodes: Iterable[onnx.NodeProto], inputs: Types, values: Iterable[TensorProto],
        told: Types, strict: bool,
    ) -> Types:  # fmt: skip
        light = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=self._model.opset_import)
        light.graph.node.extend(nodes)
        light.graph.initializer.extend(values)
        for place, types in ((light.graph.input, inputs), (light.graph.value_info, told)):
            place.extend(helper.make_value_info(*each) for each in types.items())
        try:
            found = shape_inference.infer_shapes(light, strict_mode=strict, data_prop=not strict)
        except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise InputError(f"its nodes do not fit together at this size: {error}") from None
        return {each.name: each.type for each in found.graph.value_info}

    def graph(self) -> ModelGraph:
        index: dict[str, int] = {}
        tensors: list[Tensor] = []

        def tensor(name: str) -> int:
            if name not in index:
                kind, index[name] = self._types.get(name), len(tensors)
                dtype = _DTYPES.get(kind.tensor_type.elem_type if kind else 0, "undefined")
                tensors.append(Tensor(_dims(kind), dtype, name in self._constants))
            return index[name]

        inputs = {name: tensor(name) for name in self._shapes}
        nodes: list[ModelNode] = []
        made: dict[tuple[Any, ...], Dims] = {}
        for node in self._model.graph.node:
            sources = [name for name in (*node.input, *_captured(node)) if name]
            results = [name for name in node.output if name]
            if any(_dims(self._types.get(name)) is None for name in results):
                self._infer_one(node)
            if is_constant := self._is_constant(node, sources):
                self._constants.update(results)
                self._folded |= dict.fromkeys(results, node)
            if node.op_type in _PASSING and results:
                index[results[0]] = tensor(sources[0])
            elif not is_constant:
                for name in node.input:
                    if name and name not in index and name not in self._constants:
                        raise InputError(f"node {node.name} reads {name}, which nothing has made")
                kind = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
                x, y = tuple(map(tensor, sources)), tuple(map(tensor, results))
                twin = kind, x, len(y), *(each.SerializeToString() for each in node.attribute)
                if made.setdefault(twin, y) == y or node.op_type in _NEVER_FOLDED:
                    nodes.append(ModelNode(node.name, kind, x, y, self._settings(node)))
                else:  # a runtime computes it once
                    index |= zip(results, made[twin], strict=True)
        outputs = [tensor(each.name) for each in self._model.graph.output]
        return ModelGraph("onnx", nodes, tensors, inputs, outputs)

    def _shape(self, name: str) -> Dims | None:
        return _dims(self._types.get(name))

    def _is_constant(self, node: onnx.NodeProto, sources: list[str]) -> bool:
        if node.op_type in ("Shape", "Size"):
            return self._shape(sources[0]) is not None
        return node.op_type not in _NEVER_FOLDED and self._constants.issuperset(sources)

    def _infer_one(self, node: onnx.NodeProto) -> None:
        """Exporters compute shapes with ops of the graph, so this runs those that it needs."""
        sources = [name for name in node.input if name]
        if node.domain or any(self._shape(name) is None for name in sources):
            return
        values = filter(None, map(self._constant, dict.fromkeys(sources)))
        if not any(_nested(node)):
            self._types |= self._inferred(
                [node], {n: self._types[n] for n in sources}, values, {}, True
            )

    def _constant(self, name: str) -> TensorProto | None:
        """The value of a small constant, worked out when it is first asked for."""
        node, shape = self._folded.pop(name, None), self._shape(name)
        if node is None or shape is None or prod(shape) > _SMALL:
            return self._data.get(name)
        if node.op_type == "Constant" and node.attribute[0].type == AttributeProto.TENSOR:
            self._data[name] = value = copy.copy(node.attribute[0].t)
            value.name = name
            return value
        feeds: dict[str, Any] = {}
        for source in filter(None, node.input):
            if node.op_type in ("Shape", "Size"):
                feeds[source] = np.broadcast_to(np.int8(0), self._shape(source) or ())
            elif found := self._constant(source):
                feeds[source] = numpy_helper.to_array(found)
            else:
                return None
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        with suppress(NotImplementedError, RuntimeError, TypeError, ValueError, IndexError):
            # Given a bare node, it would take the newest definition of the op.
            edges = (
                map(helper.make_empty_tensor_value_info, side) for side in (feeds, node.output)
            )
            alone = helper.make_graph([node], "constant", *map(list, edges))  # type: ignore[arg-type]
            values: Any = ReferenceEvaluator(alone, opsets=self._opsets).run(None, feeds)
            for result, array in zip(node.output, values, strict=False):
                self._data[result] = numpy_helper.from_array(np.asarray(array), result)
        return self._data.get(name)

    def _operand(self, node: onnx.NodeProto, at: int) -> list[Any] | None:
        found = self._constant(node.input[at]) if len(node.input) > at else None
        return numpy_helper.to_array(found).ravel().tolist() if found else None

    def _settings(self, node: onnx.NodeProto) -> dict[str, Any]:
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        kind, x = node.op_type, self._shape(node.input[0]) if node.input else None
        if not x:
            return {}
        if kind in _WINDOWS:
            return self._window(node, given, x)
        if kind == "Transpose":
            return {"order": list(given.get("perm") or range(len(x))[::-1])}
        if kind == "Gemm":
            return {"mode": f"{given.get('transA', 0)}{given.get('transB', 0)}"}
        if kind == "Pad":
            pads = given.get("pads") or self._operand(node, 1) or [1]
            spatial = not any(pads[:2] + pads[len(x) : len(x) + 2])
            return {"mode": given.get("mode", b"constant").decode(), "spatial": spatial}
        if kind in ("Resize", "Upsample"):
            how = given.get("coordinate_transformation_mode", b"half_pixel").decode()
            return {"mode": given.get("mode", b"nearest").decode(), "corners": how}
        if kind.startswith("Reduce"):
            axes = given.get("axes") or self._operand(node, 1) or range(len(x))
            return {"axes": sorted(axis % len(x) for axis in axes)}
        if kind in ("Concat", "Split", "Softmax", "LogSoftmax", "Gather", "LayerNormalization"):
            usual = -1 if "Softmax" in kind or "Norm" in kind else 0
            return {"axes": [given.get("axis", usual) % len(x)]}
        # For the rest, only a choice of algorithm or a body tells two nodes of one kind apart.
        words = [v.decode(errors="replace") for v in given.values() if isinstance(v, bytes)]
        words = [word for word in words if word != "none"]
        words += [digest([n.op_type for n in _nested(node)])] * any(True for _ in _nested(node))
        return {"mode": " ".join(words)[:200]} if words else {}

    def _window(self, node: onnx.NodeProto, given: dict[str, Any], x: Dims) -> dict[str, Any]:
        weight = node.input[3 if node.op_type == "QLinearConv" else 1] if node.input[1:] else ""
        ones = [1] * (len(x) - 2)
        return {
            "kernel": list(given.get("kernel_shape") or (self._shape(weight) or ())[2:] or ones),
            "stride": list(given.get("strides") or ones),
            "dilation": list(given.get("dilations") or ones),
            "groups": given.get("group", 1) if weight else x[1],
            "counts_padding": bool(given.get("count_include_pad")),
            "ceil": bool(given.get("ceil_mode")),
            # onnxruntime has another, slower kernel for the newer definition.
            "new": node.op_type == "AveragePool" and self._opset >= 19,
        }


def _nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            for inner in attribute.g.node:
                yield inner
                yield from _nested(inner)


def _captured(node: onnx.NodeProto) -> list[str]:
    """What the bodies of an If or a Loop read from the graph around them."""
    inner = list(_nested(node))
    made = {name for each in inner for name in each.output}
    return list({name: None for each in inner for name in each.input if name not in made})
