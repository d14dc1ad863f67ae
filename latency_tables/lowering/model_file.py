"""Writes a network as a model file, and recognises the files that were written so.

Each file ends with a stamp, which runtimes ignore. The stamp says whether the weights are generated
or trained, and holds a checksum of the rest. A file that anyone has changed since is therefore no
longer taken for latlab's own, and is not overwritten.
"""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from latency_tables.base.extras import require
from latency_tables.base.outputs import FileKind
from latency_tables.errors import InputError, listing
from latency_tables.lowering.layers import Weights
from latency_tables.lowering.protobuf import field_header
from latency_tables.network.graph import Network

_LIBRARY_BY_FORMAT = {"onnx": "onnx", "tflite": "ai_edge_litert"}
_ONNX_DOC_STRING_FIELD = 6
_READ_BYTES = 2**20


def can_write(model_format: str) -> bool:
    """Says whether the library that writes this format is installed."""
    return find_spec(_LIBRARY_BY_FORMAT[model_format]) is not None


def model_bytes(
    network: Network,
    model_format: str,
    batch: int = 1,
    precision: str = "fp32",
    inner: bool = False,
    weights: Weights | None = None,
    *,
    stamped: bool = True,
) -> bytes:
    """Returns the network's whole model file. The arguments are those of `model_pieces`."""
    pieces = model_pieces(network, model_format, batch, precision, inner, weights, stamped=stamped)
    return b"".join(pieces)


def model_pieces(
    network: Network,
    model_format: str,
    batch: int = 1,
    precision: str = "fp32",
    inner: bool = False,
    weights: Weights | None = None,
    *,
    stamped: bool = True,
) -> Iterator[bytes]:
    """Returns the network's model file as consecutive pieces, without ever holding it whole.

    The format is "onnx" or "tflite", and the precision is "fp32", "fp16" or "int8".
    Weights are generated unless they are given. An `inner` int8 model takes and gives integers,
    as a block inside a network does. A model that is only timed need not be `stamped`.

    A network that cannot be written raises an InputError from this call, before the first piece.
    """
    if model_format == "onnx":
        from latency_tables.lowering.to_onnx import onnx_pieces

        pieces = onnx_pieces(network, batch, precision, weights, inner)
    elif model_format == "tflite":
        require("tflite", "writing a TFLite model")
        from latency_tables.lowering.to_tflite import tflite_file_of

        pieces = tflite_file_of(network, batch, precision, weights, inner).pieces()
    else:
        known = listing(_LIBRARY_BY_FORMAT)
        raise InputError(f"unknown model format {model_format!r}; there are {known}")
    return _with_stamp(pieces, trained=weights is not None) if stamped else pieces


def _stamp(checksum: int, trained: bool) -> bytes:
    """Returns a file's last bytes.

    To ONNX they are the model's doc string. TFLite never reads past its last tensor.
    """
    origin = "trained" if trained else "generated"
    text = f"Written by latlab with {origin} weights (CRC-32 {checksum:08x}).".encode()
    return field_header(_ONNX_DOC_STRING_FIELD, len(text)) + text


def _with_stamp(pieces: Iterable[bytes], trained: bool) -> Iterator[bytes]:
    """Yields the pieces, and then the stamp that holds their checksum."""
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield _stamp(checksum, trained)


def _has_stamp(path: Path, trained: bool) -> bool:
    """Says whether a file ends with a stamp of that kind, and the checksum fits the rest."""
    checksum = 0
    try:
        unread = path.stat().st_size - len(_stamp(checksum, trained))
        with path.open("rb") as file:
            for start in range(0, unread, _READ_BYTES):
                checksum = zlib.crc32(file.read(min(_READ_BYTES, unread - start)), checksum)
            return file.read(_READ_BYTES) == _stamp(checksum, trained)
    except OSError:
        return False


# A command that writes one of these kinds may replace an existing file of the same kind.
UNTRAINED_MODEL = FileKind("a model with generated weights", partial(_has_stamp, trained=False))
TRAINED_MODEL = FileKind("a model with trained weights", partial(_has_stamp, trained=True))
