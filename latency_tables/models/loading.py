"""A model of either format, from a file, from bytes or from one of our networks."""

from os import PathLike
from pathlib import Path

from latency_tables.base.disk import Content, mapped
from latency_tables.base.extras import require
from latency_tables.errors import InputError
from latency_tables.models.graph import Declared, ModelGraph, Shapes
from latency_tables.network.graph import Network

MAX_MODEL_BYTES = 2**30
SUFFIXES = (".onnx", ".tflite", ".lite")

ModelSource = str | PathLike[str] | bytes


def is_model_path(text: str) -> bool:
    return text.lower().endswith(SUFFIXES)


def format_of(content: Content) -> str:
    return "tflite" if content[4:8] == b"TFL3" else "onnx"


def whole_model(source: ModelSource) -> Content:
    """As one file: ONNX's external data is packed in."""
    if isinstance(source, bytes):
        return source
    content = mapped(path := Path(source), MAX_MODEL_BYTES)
    if format_of(content) == "tflite":
        return content
    from latency_tables.models import onnx_file

    try:
        return onnx_file.packed(content, path.parent, MAX_MODEL_BYTES)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def checked_inputs(content: Content) -> tuple[str, Declared]:
    """The format and the inputs of a file, which must be a model, whole and in one piece."""
    if format_of(content) == "onnx":
        from latency_tables.models import onnx_file, onnx_reader

        onnx_file.require_whole(model := onnx_file.parse(content, weights=False))
        return "onnx", onnx_reader.declared_inputs(model)
    require("tflite", "reading a TFLite model")
    from latency_tables.models import tflite_reader

    tflite_reader.read(model := tflite_reader.parse(content))
    return "tflite", tflite_reader.declared_inputs(model)


def read_model(source: ModelSource, shapes: Shapes | None = None, batch: int = 1) -> ModelGraph:
    """`shapes` settle open dimensions, by input name. An open first one is otherwise `batch`."""
    content = source if isinstance(source, bytes) else mapped(Path(source), MAX_MODEL_BYTES)
    try:
        if format_of(content) == "onnx":
            from latency_tables.models import onnx_file, onnx_reader

            return onnx_reader.read(onnx_file.parse(content, weights=False), shapes or {}, batch)
        require("tflite", "reading a TFLite model")
        from latency_tables.models import tflite_reader

        tflite_reader.read(model := tflite_reader.parse(content))
        tflite_reader.resize(model, content, shapes or {}, batch)
        return tflite_reader.read(model)
    except InputError as error:
        raise InputError(error if source is content else f"{source!s}: {error}") from None


def graph_of(
    network: Network, model_format: str, batch: int, precision: str, inner: bool = False
) -> ModelGraph:
    """What `read_model` would find in the network's file, without writing it."""
    if model_format == "onnx":
        from latency_tables.lowering.to_onnx import outline
        from latency_tables.models import onnx_reader

        return onnx_reader.read(outline(network, batch, precision, inner), {})
    require("tflite", "a TFLite kernel table")
    from latency_tables.lowering.to_tflite import written
    from latency_tables.models import tflite_reader

    return tflite_reader.read(written(network, batch, precision, None, inner).outline())
