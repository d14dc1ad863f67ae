"""Reads a model of either format from a file, from bytes or from one of our networks.

Each format's library is slow to import or optional, so its reader is imported only when needed.
"""

from os import PathLike
from pathlib import Path
from types import ModuleType

from latency_tables.base.disk import Content, mapped
from latency_tables.base.extras import require
from latency_tables.errors import InputError
from latency_tables.models.graph import ModelGraph
from latency_tables.models.shapes import Declared, Shapes
from latency_tables.network.graph import Network

MAX_MODEL_BYTES = 2**30
SUFFIXES = (".onnx", ".tflite", ".lite")

ModelSource = str | PathLike[str] | bytes


def is_model_path(text: str) -> bool:
    """Says whether a command's argument names a model file."""
    return text.lower().endswith(SUFFIXES)


def format_of(content: Content) -> str:
    """Returns "tflite" or "onnx". ONNX has no signature, so it stands for anything else."""
    return "tflite" if content[4:8] == b"TFL3" else "onnx"


def whole_model(source: ModelSource) -> Content:
    """Returns a model as one file's content, with any external data of ONNX's packed in."""
    if isinstance(source, bytes):
        return source
    path = Path(source)
    content = _content_of(path)
    if format_of(content) == "tflite":
        return content
    from latency_tables.models import onnx_file

    try:
        return onnx_file.packed(content, path.parent, MAX_MODEL_BYTES)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def checked_inputs(content: Content) -> tuple[str, Declared]:
    """Returns a model's format and its inputs' declared shapes.

    It raises an InputError unless the content is a whole model that refers to no other file.
    """
    model_format = format_of(content)
    return model_format, _reader(model_format).checked_inputs(content)


def read_model(source: ModelSource, shapes: Shapes | None = None, batch: int = 1) -> ModelGraph:
    """Returns what an ONNX or TFLite model computes, without reading its weights.

    `shapes` settles open dimensions, by input name. An open first dimension is otherwise `batch`.
    """
    if isinstance(source, bytes):
        return _read_content(source, shapes or {}, batch)
    content = _content_of(Path(source))
    try:
        return _read_content(content, shapes or {}, batch)
    except InputError as error:
        raise InputError(f"{source!s}: {error}") from None


def graph_of(
    network: Network, model_format: str, batch: int, precision: str, inner: bool = False
) -> ModelGraph:
    """Returns what `read_model` would find in the network's file, without writing that file."""
    if model_format == "onnx":
        from latency_tables.lowering.to_onnx import outline
        from latency_tables.models import onnx_reader

        return onnx_reader.read(outline(network, batch, precision, inner), {})
    require("tflite", "a TFLite kernel table")
    from latency_tables.lowering.to_tflite import tflite_file_of
    from latency_tables.models import tflite_reader

    return tflite_reader.read(tflite_file_of(network, batch, precision, None, inner).outline())


def _content_of(path: Path) -> Content:
    try:
        return mapped(path, MAX_MODEL_BYTES)
    except OSError as error:  # A folder may be closed to us, or a file system may not map files.
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read_content(content: Content, shapes: Shapes, batch: int) -> ModelGraph:
    graph: ModelGraph = _reader(format_of(content)).read_content(content, shapes, batch)
    return graph


def _reader(model_format: str) -> ModuleType:
    """Returns the module that reads a format. Each has `checked_inputs` and `read_content`."""
    if model_format == "onnx":
        from latency_tables.models import onnx_reader

        return onnx_reader
    require("tflite", "reading a TFLite model")
    from latency_tables.models import tflite_reader

    return tflite_reader
