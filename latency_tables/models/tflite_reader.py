"""A TFLite model as a `ModelGraph`, and as one small model for each of its kernels."""

import copy
import struct
from collections.abc import Iterator
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from latency_tables.base.disk import Content
from latency_tables.errors import InputError
from latency_tables.lowering.tflite_file import packed
from latency_tables.models.graph import (
    MAX_NODES,
    Declared,
    Dims,
    ModelGraph,
    ModelNode,
    Shapes,
    Tensor,
    is_open,
    settle_shapes,
)


def _names(enumeration: Any) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


_KINDS, _DTYPES = _names(schema.BuiltinOperator), _names(schema.TensorType)
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
_DAMAGE = (struct.error, ValueError, IndexError, TypeError, KeyError, OverflowError)
_DAMAGED = "it is a TFLite file that is cut short or damaged"


def parse(content: Content) -> Any:
    """A `ModelT`, whose buffers are views of `content`."""
    try:
        model = schema.ModelT.InitFromPackedBuf(content)
        for buffer in (each for each in model.buffers if each.offset > 1):
            buffer.data = memoryview(content)[buffer.offset : buffer.offset + buffer.size]
            if len(buffer.data) != buffer.size:
                raise InputError(_DAMAGED)
        count = len(model.subgraphs[0].operators or ())
    except _DAMAGE:
        raise InputError(_DAMAGED) from None
    if getattr(model, "externalBuffers", None):
        raise InputError("it keeps its weights in outside files; convert it to one file")
    if count > MAX_NODES:
        raise InputError(f"it has {count:,} nodes, over {MAX_NODES:,}")
    return model


def _text(name: bytes | str | None) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else name or ""


def _ints(values: Any) -> Dims:
    return () if values is None else tuple(map(int, values))


def _input_names(model: Any) -> dict[str, int]:
    main = model.subgraphs[0]
    names = [_text(main.tensors[at].name) for at in main.inputs]
    return {
        name if name and names.count(name) == 1 else f"{name}#{place}": int(at)
        for place, (name, at) in enumerate(zip(names, main.inputs, strict=True))
    }


def declared_inputs(model: Any) -> Declared:
    tensors = {name: model.subgraphs[0].tensors[at] for name, at in _input_names(model).items()}
    return {
        name: ["?" if size < 0 else size for size in _ints(t.shapeSignature) or _ints(t.shape)]
        for name, t in tensors.items()
    }


def resize(model: Any, content: Content, given: Shapes, batch: int = 1) -> None:
    """Gives every tensor the shape that it has with these inputs."""
    tensors, inputs = model.subgraphs[0].tensors, _input_names(model)
    shapes = settle_shapes(declared := declared_inputs(model), given, batch)
    if not any(map(is_open, declared.values())):
        return
    from ai_edge_litert import interpreter as api

    plain = api.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    try:
        interpreter = api.Interpreter(
            model_content=bytes(content), experimental_op_resolver_type=plain
        )
        for name, at in inputs.items():
            interpreter.resize_tensor_input(at, shapes[name])
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise InputError(f"it does not take inputs of that size: {error}") from None
    for found in interpreter.get_tensor_details():
        if found["index"] < len(tensors):
            tensors[found["index"]].shape = found["shape"]


def read(model: Any) -> ModelGraph:
    try:
        return _read(model)[0]
    except _DAMAGE:
        raise InputError(_DAMAGED) from None


def _read(model: Any) -> tuple[ModelGraph, list[int]]:
    """Also the operator that each node is."""
    main = model.subgraphs[0]
    stored = [model.buffers[tensor.buffer].data for tensor in main.tensors]
    tensors = [
        Tensor(_ints(t.shape), _DTYPES[t.type].lower(), data is not None and len(data) > 0)
        for t, data in zip(main.tensors, stored, strict=True)
    ]
    nodes, operators, taken = [], [], {""}
    for at, operator in enumerate(main.operators or ()):
        code = model.operatorCodes[operator.opcodeIndex]
        kind = _text(code.customCode) or _KINDS[max(code.builtinCode, code.deprecatedBuiltinCode)]
        x, y = tuple(t for t in _ints(operator.inputs) if t >= 0), _ints(operator.outputs)
        if kind == "SHAPE" or (x and all(tensors[t].constant for t in x)):
            for result in y:
                tensors[result] = tensors[result]._replace(constant=True)
            continue
        name = _text(main.tensors[y[0]].name) if y else ""  # an operator has none of its own
        name = f"{name or kind}#{at}" if name in taken else name
        taken.add(name)
        listed = stored[x[1]] if len(x) > 1 and tensors[x[1]].dtype == "int32" else None
        operand = [] if listed is None else memoryview(bytes(listed[:64])).cast("i").tolist()
        settings = _settings(kind, operator.builtinOptions, [tensors[t] for t in x], operand)
        nodes.append(ModelNode(name, kind, x, y, settings))
        operators.append(at)
    outputs = list(_ints(main.outputs))
    return ModelGraph("tflite", nodes, tensors, _input_names(model), outputs), operators


def _settings(kind: str, options: Any, x: list[Tensor], operand: list[int]) -> dict[str, Any]:
    shape = (x[0].shape if x else None) or (1,)
    if kind in _CONVOLUTIONS or kind.endswith("POOL_2D"):
        weight = x[1].shape or () if kind in _CONVOLUTIONS else ()
        return {
            "kernel": list(weight[1:3]) or [options.filterHeight, options.filterWidth],
            "stride": [options.strideH, options.strideW],
            "dilation": [getattr(options, f"dilation{side}Factor", 1) for side in "HW"],
            "groups": {"CONV_2D": shape[-1] // (weight or shape)[-1], "TRANSPOSE_CONV": 1}.get(
                kind, shape[-1]
            ),
        }
    if kind == "TRANSPOSE" and operand:
        return {"order": operand}
    if kind in _REDUCTIONS:
        return {"axes": sorted(axis % len(shape) for axis in operand)}
    if kind == "CONCATENATION":
        return {"axes": [options.axis % len(shape)]}
    if kind in ("PAD", "PADV2"):
        return {"spatial": len(shape) == 4 and not any(operand[:2] + operand[6:])}
    return {}


def kernels(model: Any) -> Iterator[tuple[list[ModelNode], Dims, bytes]]:
    """Each kernel's nodes, its output's shape, and a model that holds only it."""
    graph, operators = _read(model)
    leading: dict[int, list[int]] = {}
    for at, node in enumerate(graph.nodes):
        readers = graph.readers[node.outputs[0]] if node.outputs else []
        # XNNPACK has a convolution do the padding before it.
        if (
            node.kind == "PAD"
            and node.settings["spatial"]
            and [graph.nodes[reader].kind in _CONVOLUTIONS[:2] for reader in readers] == [True]
        ):
            leading[readers[0]] = [at]
            continue
        group = [*leading.get(at, []), at]
        shape = graph.tensors[node.outputs[0]].shape if node.outputs else ()
        content = _alone(model, graph, [operators[each] for each in group])
        yield [graph.nodes[each] for each in group], shape or (), content


def _alone(model: Any, graph: ModelGraph, chosen: list[int]) -> bytes:
    main = model.subgraphs[0]

    def is_stored(tensor: int) -> bool:
        data = model.buffers[main.tensors[tensor].buffer].data
        return data is not None and len(data) > 0

    for at in chosen:  # it grows by the operators that work out constants, such as fp16 weights
        for tensor in _ints(main.operators[at].inputs):
            if tensor >= 0 and graph.tensors[tensor].constant and not is_stored(tensor):
                chosen += [n for n, op in enumerate(main.operators) if tensor in op.outputs]
    operators = [copy.copy(main.operators[at]) for at in sorted(set(chosen))]
    made = [tensor for operator in operators for tensor in _ints(operator.outputs)]
    used = [t for operator in operators for t in _ints(operator.inputs) if t >= 0]
    place = {tensor: at for at, tensor in enumerate(dict.fromkeys(used + made))} | {-1: -1}
    tensors, contents, codes = [], [], []
    for tensor in list(place)[:-1]:
        tensors.append(copy.copy(main.tensors[tensor]))
        if is_stored(tensor):
            contents.append([memoryview(model.buffers[tensors[-1].buffer].data)])
        tensors[-1].buffer, tensors[-1].shapeSignature = len(contents) * is_stored(tensor), None
    for operator in operators:
        codes.append(model.operatorCodes[operator.opcodeIndex])
        operator.opcodeIndex = len(codes) - 1
        operator.inputs = [place[tensor] for tensor in _ints(operator.inputs)]
        operator.outputs = [place[tensor] for tensor in _ints(operator.outputs)]
    inputs = [place[t] for t in dict.fromkeys(used) if t not in made and not is_stored(t)]
    piece = schema.ModelT()
    piece.version, piece.operatorCodes = 3, codes
    piece.subgraphs = [schema.SubGraphT(tensors, inputs, operators[-1].outputs, operators)]
    return packed(piece, contents)
