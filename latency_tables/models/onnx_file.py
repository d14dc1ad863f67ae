"""Parses an ONNX file, and deals with the other files in which it may keep its weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import inliner

from latency_tables.base.disk import Content
from latency_tables.errors import InputError, excerpt
from latency_tables.lowering.protobuf import without_large
from latency_tables.models.graph import MAX_NODES, unique_name

_PATH_TO_WEIGHTS = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_IR_VERSION_KEY = b"\x08"  # Every writer puts this field first.
_FIRST_IR_WITH_OPSETS = 3
_NO_MODEL = "it is neither an ONNX nor a TFLite model"


def parse(content: Content, weights: bool = True) -> onnx.ModelProto:
    """Returns the model in a file's content, or raises an InputError.

    Without `weights`, large tensors keep only their shapes, and their bytes are never read.
    """
    try:
        message: Any = memoryview(content)
        if not weights:
            message = without_large(message, _PATH_TO_WEIGHTS)
        model = onnx.ModelProto.FromString(message)
    except (DecodeError, IndexError):
        if content[:1] == _IR_VERSION_KEY:
            raise InputError("it is an ONNX file that is cut short or damaged") from None
        raise InputError(_NO_MODEL) from None
    if not (model.ir_version and model.graph.output):
        raise InputError(_NO_MODEL)
    # The opsets are written after the graph, so a file can lose them and still parse.
    if not model.opset_import and model.ir_version >= _FIRST_IR_WITH_OPSETS:
        raise InputError("it is an ONNX file that is cut short: it names no opset")
    return model


def external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Yields every tensor whose values are in another file.

    It searches the whole message, since attributes, subgraphs and functions hold tensors too.
    """
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL or message.external_data:
            yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                children: Any = [value] if isinstance(value, Message) else value
                for child in children:
                    yield from external_tensors(child)


def require_whole(model: onnx.ModelProto) -> None:
    """Raises an InputError if the model refers to any other file."""
    tensor = next(external_tensors(model), None)
    if tensor is not None:
        location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        raise InputError(
            f"it refers to the outside file {excerpt(location)}. Send one file that holds its "
            "weights; the latlab command and client pack them for you"
        )


def packed(content: Content, folder: Path, limit: int) -> Content:
    """Returns the model with its external data inside, in at most `limit` bytes.

    onnx reads such data only from within `folder`.
    """
    if next(external_tensors(parse(content, weights=False)), None) is None:
        return content
    model, size = parse(content), len(content)
    for tensor in list(external_tensors(model)):
        try:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"its external data cannot be read: {error}") from None
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        size += len(tensor.raw_data)
        if size > limit:
            raise InputError(f"with its external data it is over the limit of {limit >> 20} MB")
    return model.SerializeToString()


def named(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with its functions inlined, and with a unique name for each node.

    A model that has no functions is changed in place.
    """
    if model.functions:
        model = inliner.inline_local_functions(model)
    if len(model.graph.node) > MAX_NODES:
        raise InputError(f"it has {len(model.graph.node):,} nodes, over {MAX_NODES:,}")
    taken: set[str] = set()
    for position, node in enumerate(model.graph.node):
        node.name = unique_name(node.name, node.op_type, position, taken)
    return model


def nested_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes in the bodies of an If, a Loop or a Scan, at any depth."""
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            for inner in attribute.g.node:
                yield inner
                yield from nested_nodes(inner)
