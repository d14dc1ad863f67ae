"""Parsing an ONNX file, and the other files that it may point to."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import inliner

from latency_tables.base.disk import Content
from latency_tables.errors import InputError, excerpt
from latency_tables.lowering.protobuf import without_large
from latency_tables.models.graph import MAX_NODES

_GRAPH, _INITIALIZER = onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER


def parse(content: Content, weights: bool = True) -> onnx.ModelProto:
    """Without `weights`, large tensors keep only their shapes, and their bytes are never read."""
    try:
        path = _GRAPH, _INITIALIZER, onnx.TensorProto.RAW_DATA_FIELD_NUMBER
        whole: Any = memoryview(content)
        model = onnx.ModelProto.FromString(whole if weights else without_large(whole, path))
    except (DecodeError, IndexError):
        # Every writer puts the IR version first.
        raise InputError(
            "it is an ONNX file that is cut short or damaged"
            if content[:1] == b"\x08"
            else "it is neither an ONNX nor a TFLite model"
        ) from None
    if not (model.ir_version and model.graph.output):
        raise InputError("it is neither an ONNX nor a TFLite model")
    if not model.opset_import and model.ir_version >= 3:  # they are written after the graph
        raise InputError("it is an ONNX file that is cut short: it names no opset")
    return model


def outside_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever they are: attributes, subgraphs, functions and sparse tensors all hold tensors."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL or message.external_data:
            yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                inner: Any = [value] if isinstance(value, Message) else value
                for each in inner:
                    yield from outside_tensors(each)


def require_whole(model: onnx.ModelProto) -> None:
    for tensor in outside_tensors(model):
        place = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        raise InputError(
            f"it refers to the outside file {excerpt(place)}. Send one file that holds its "
            "weights; the latlab command and client pack them for you"
        )


def packed(content: Content, folder: Path, limit: int) -> Content:
    """With its external data, which onnx reads only from within `folder`, put inside."""
    if not any(outside_tensors(parse(content, weights=False))):
        return content
    model, room = parse(content), limit - len(content)
    for tensor in list(outside_tensors(model)):
        try:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"its external data cannot be read: {error}") from None
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        if (room := room - len(tensor.raw_data)) < 0:
            raise InputError(f"with its external data it is over the limit of {limit >> 20} MB")
    return model.SerializeToString()


def named(model: onnx.ModelProto) -> onnx.ModelProto:
    """With its functions written out, and a name of its own for each node."""
    model = inliner.inline_local_functions(model) if model.functions else model
    if len(model.graph.node) > MAX_NODES:
        raise InputError(f"it has {len(model.graph.node):,} nodes, over {MAX_NODES:,}")
    taken = {""}
    for at, node in enumerate(model.graph.node):
        if node.name in taken:
            node.name = f"{node.name or node.op_type}#{at}"
        taken.add(node.name)
    return model
