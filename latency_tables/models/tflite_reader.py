"""Reads a TFLite model as a `ModelGraph`, and cuts it into one small model for each kernel.

A parsed model is a `ModelT` of LiteRT's schema. Only its first subgraph is read.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from latency_tables.base.disk import Content
from latency_tables.errors import InputError
from latency_tables.models.graph import (
    MAX_NODES,
    ModelGraph,
    ModelNode,
    NodeSettings,
    Tensor,
    unique_name,
)
from latency_tables.models.shapes import UNNAMED, Declared, Dims, Shapes, is_open, settle_shapes
from latency_tables.models.tflite_cutting import ModelCutter, integers, stored_values


def _names_by_code(enumeration: Any) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


_KINDS = _names_by_code(schema.BuiltinOperator)
_DTYPES = _names_by_code(schema.TensorType)
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_ABSORB_PADDING = ("CONV_2D", "DEPTHWISE_CONV_2D")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
_MAX_OPERAND_BYTES = 64  # A list of axes or of paddings has at most 16 numbers.
_DAMAGE = (struct.error, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_DAMAGED = "it is a TFLite file that is cut short or damaged"


class LoneKernel(NamedTuple):
    """One kernel of a model, cut out so that it can be timed alone."""

    nodes: list[ModelNode]
    output_shape: Dims
    content: bytes
    """A TFLite file that holds only these nodes."""


def checked_inputs(content: Content) -> Declared:
    """Returns the inputs of a file, which has to be a whole model that refers to no other file."""
    model = parse(content)
    read(model)
    return declared_inputs(model)


def read_content(content: Content, given: Shapes, batch: int = 1) -> ModelGraph:
    """Returns the graph of a file, for inputs of the given shapes."""
    model = parse(content)
    read(model)  # This refuses a damaged file before the interpreter is given it.
    resize(model, content, given, batch)
    return read(model)


def parse(content: Content) -> Any:
    """Returns the model in a file's content. Its buffers are views of that content."""
    try:
        model = schema.ModelT.InitFromPackedBuf(content)
        for buffer in model.buffers:
            # Large models give an offset into the file. The values 0 and 1 mean that there is none.
            if buffer.offset > 1:
                buffer.data = memoryview(content)[buffer.offset : buffer.offset + buffer.size]
                if len(buffer.data) != buffer.size:
                    raise InputError(_DAMAGED)
        operator_count = len(model.subgraphs[0].operators or ())
    except _DAMAGE:
        raise InputError(_DAMAGED) from None
    if getattr(model, "externalBuffers", None):
        raise InputError("it keeps its weights in outside files; convert it to one file")
    if operator_count > MAX_NODES:
        raise InputError(f"it has {operator_count:,} nodes, over {MAX_NODES:,}")
    return model


def declared_inputs(model: Any) -> Declared:
    """Returns the shape that the model declares for each input."""
    declared: dict[str, list[int | str]] = {}
    for name, index in _input_indices(model).items():
        tensor = model.subgraphs[0].tensors[index]
        sizes = integers(tensor.shapeSignature) or integers(tensor.shape)
        declared[name] = [UNNAMED if size < 0 else size for size in sizes]
    return declared


def resize(model: Any, content: Content, given: Shapes, batch: int = 1) -> None:
    """Gives each of the model's tensors the shape that it has with these inputs."""
    declared = declared_inputs(model)
    shapes = settle_shapes(declared, given, batch)
    if not any(map(is_open, declared.values())):
        return
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    try:
        interpreter = Interpreter(
            model_content=bytes(content),
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        for name, index in _input_indices(model).items():
            interpreter.resize_tensor_input(index, shapes[name])
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise InputError(f"it does not take inputs of that size: {error}") from None
    tensors = model.subgraphs[0].tensors
    for details in interpreter.get_tensor_details():
        if details["index"] < len(tensors):  # The interpreter adds scratch tensors of its own.
            tensors[details["index"]].shape = details["shape"]


def read(model: Any) -> ModelGraph:
    """Returns the graph of a parsed model, with the shapes that its tensors have now."""
    try:
        graph, _ = _read_with_operators(model)
    except _DAMAGE:
        raise InputError(_DAMAGED) from None
    return graph


def kernels(model: Any) -> Iterator[LoneKernel]:
    """Yields each of the model's kernels. Every node is in exactly one."""
    graph, operators = _read_with_operators(model)
    cutter = ModelCutter(model, graph)
    padding_before: dict[int, list[int]] = {}  # The keys are the nodes that absorb a padding.
    for at, node in enumerate(graph.nodes):
        if _is_absorbed_padding(graph, node):
            (reader,) = graph.readers[node.outputs[0]]
            padding_before[reader] = [at]
            continue
        members = [*padding_before.get(at, []), at]
        shape = graph.tensors[node.outputs[0]].shape if node.outputs else None
        content = cutter.cut([operators[member] for member in members])
        yield LoneKernel([graph.nodes[member] for member in members], shape or (), content)


def _is_absorbed_padding(graph: ModelGraph, node: ModelNode) -> bool:
    """Says whether the node is a padding that XNNPACK leaves to the convolution after it."""
    if node.kind != "PAD" or not node.settings["spatial"] or not node.outputs:
        return False
    readers = graph.readers[node.outputs[0]]
    return len(readers) == 1 and graph.nodes[readers[0]].kind in _ABSORB_PADDING


def _text(name: bytes | str | None) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else name or ""


def _input_indices(model: Any) -> dict[str, int]:
    """Returns each input's tensor by name. A missing or shared name gets the input's position."""
    main = model.subgraphs[0]
    names = [_text(main.tensors[index].name) for index in main.inputs]
    indices = {}
    for position, (name, index) in enumerate(zip(names, main.inputs, strict=True)):
        is_unique = name and names.count(name) == 1
        indices[name if is_unique else f"{name}#{position}"] = int(index)
    return indices


def _read_with_operators(model: Any) -> tuple[ModelGraph, list[int]]:
    """Returns the model's graph, and the index of the operator that each node stands for."""
    main = model.subgraphs[0]
    stored = [stored_values(model, tensor) for tensor in main.tensors]
    tensors = [
        Tensor(integers(tensor.shape), _DTYPES[tensor.type].lower(), constant=values is not None)
        for tensor, values in zip(main.tensors, stored, strict=True)
    ]
    nodes, operators = [], []
    taken_names: set[str] = set()
    for position, operator in enumerate(main.operators or ()):
        code = model.operatorCodes[operator.opcodeIndex]
        kind = _text(code.customCode) or _KINDS[max(code.builtinCode, code.deprecatedBuiltinCode)]
        inputs = tuple(index for index in integers(operator.inputs) if index >= 0)
        outputs = integers(operator.outputs)
        sources = [tensors[index] for index in inputs]
        if kind == "SHAPE" or (sources and all(source.constant for source in sources)):
            for index in outputs:
                tensors[index] = tensors[index]._replace(constant=True)
            continue
        # An operator has no name of its own, so it takes its output's.
        name = _text(main.tensors[outputs[0]].name) if outputs else ""
        name = unique_name(name, kind, position, taken_names)
        has_operand = len(inputs) > 1 and sources[1].dtype == "int32"
        operand = _int32_values(stored[inputs[1]]) if has_operand else []
        settings = _settings(kind, operator.builtinOptions, sources, operand)
        nodes.append(ModelNode(name, kind, inputs, outputs, settings))
        operators.append(position)
    model_outputs = list(integers(main.outputs))
    return ModelGraph("tflite", nodes, tensors, _input_indices(model), model_outputs), operators


def _int32_values(stored: Any) -> list[int]:
    if stored is None:
        return []
    return memoryview(bytes(stored[:_MAX_OPERAND_BYTES])).cast("i").tolist()


def _settings(kind: str, options: Any, sources: list[Tensor], operand: list[int]) -> NodeSettings:
    """Returns an operator's settings. `operand` is its second input, if that lists integers."""
    shape = (sources[0].shape if sources else None) or (1,)
    if kind in _CONVOLUTIONS:
        return _window(kind, options, shape, sources[1].shape or ())
    if kind.endswith("POOL_2D"):
        return _window(kind, options, shape, ())
    if kind == "TRANSPOSE" and operand:
        return {"order": operand}
    if kind in _REDUCTIONS:
        return {"axes": sorted(axis % len(shape) for axis in operand)}
    if kind == "CONCATENATION":
        return {"axes": [options.axis % len(shape)]}
    if kind in ("PAD", "PADV2"):
        # The operand has two numbers for each of the batch, the height, the width and the channels.
        return {"spatial": len(shape) == 4 and not any(operand[:2] + operand[6:])}
    return {}


def _window(kind: str, options: Any, input_shape: Dims, weight_shape: Dims) -> NodeSettings:
    """Returns the settings of a convolution, or of a pooling, whose `weight_shape` is empty."""
    channels = input_shape[-1]
    if kind == "CONV_2D":
        groups = channels // weight_shape[-1] if weight_shape else 1
    elif kind == "TRANSPOSE_CONV":
        groups = 1
    else:
        groups = channels
    return {
        "kernel": list(weight_shape[1:3]) or [options.filterHeight, options.filterWidth],
        "stride": [options.strideH, options.strideW],
        "dilation": [getattr(options, f"dilation{side}Factor", 1) for side in "HW"],
        "groups": groups,
    }
