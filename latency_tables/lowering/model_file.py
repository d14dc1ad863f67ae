"""A network as the bytes of a model file, by format."""

from importlib.util import find_spec

from latency_tables.base.extras import require
from latency_tables.errors import InputError, listing
from latency_tables.lowering.layers import Weights
from latency_tables.network.graph import Network

_WRITERS = {"onnx": "onnx", "tflite": "ai_edge_litert"}


def can_write(model_format: str) -> bool:
    return find_spec(_WRITERS[model_format]) is not None


def model_bytes(
    network: Network,
    model_format: str,
    batch: int = 1,
    precision: str = "fp32",
    inner: bool = False,
    weights: Weights | None = None,
) -> bytes:
    if model_format not in _WRITERS:
        raise InputError(f"unknown model format {model_format!r}; there are {listing(_WRITERS)}")
    if model_format == "onnx":
        from latency_tables.lowering.to_onnx import to_onnx

        return to_onnx(network, batch, precision, weights, inner)
    require("tflite", "writing a TFLite model")
    from latency_tables.lowering.to_tflite import to_tflite

    return to_tflite(network, batch, precision, weights, inner)
