"""Model files are written in little memory, and latlab recognises only its own."""

import tracemalloc

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

from latency_tables.errors import InputError
from latency_tables.lowering.model_file import (
    TRAINED_MODEL,
    UNTRAINED_MODEL,
    model_bytes,
    model_pieces,
)
from latency_tables.network import ops
from latency_tables.network.graph import BlockBuilder, Network
from tests.support import models

FORMATS = ["onnx", "tflite"]


def chain(shape, *steps):
    builder = BlockBuilder(shape)
    for number, op in enumerate(steps):
        builder.add(f"n{number}", op)
    return Network((builder.block(),))


SMALL = chain((3,), ops.Linear(300), ops.Linear(7))


@pytest.mark.parametrize("model_format", FORMATS)
@pytest.mark.parametrize(("precision", "weight_bytes"), [("fp32", 4), ("int8", 1)])
@pytest.mark.parametrize(
    "network",
    [chain((8000,), ops.Linear(9999)), chain((1,), ops.Linear(40_000_000))],
    ids=["square", "narrow"],
)
def test_80_million_parameters_stream_in_a_few_megabytes(
    network, model_format, precision, weight_bytes
):
    model_bytes(SMALL, model_format)  # This imports the format's library.
    tracemalloc.start()
    try:
        size = sum(map(len, model_pieces(network, model_format, precision=precision)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size > network.counts.params * weight_bytes
    assert peak < 5e6


@pytest.mark.parametrize("model_format", FORMATS)
@pytest.mark.parametrize(
    ("network", "problem"),
    [
        (chain((2**15,), ops.Linear(2**15)), "over 2 GiB"),
        (chain((4,)), "holds no op"),
        (chain((4,), ops.BatchNorm()), "needs an image"),
    ],
)
def test_a_network_that_cannot_be_written_fails_before_any_piece(network, problem, model_format):
    with pytest.raises(InputError, match=problem):
        model_pieces(network, model_format)


def test_tflite_weights_are_aligned():
    content = model_bytes(SMALL, "tflite", precision="int8")
    start = np.frombuffer(content, np.uint8).ctypes.data
    buffers = schema.ModelT.InitFromPackedBuf(content).buffers[1:]
    assert [(buffer.data.ctypes.data - start) % 16 for buffer in buffers] == [0] * 4


def kinds_of(path):
    return [kind for kind in (UNTRAINED_MODEL, TRAINED_MODEL) if kind.recognises(path)]


@pytest.mark.parametrize("model_format", FORMATS)
def test_generated_and_trained_models_are_told_apart_until_someone_edits_them(
    tmp_path, model_format
):
    shapes = {"0.n0.weight": (300, 3), "0.n0.bias": 300, "0.n1.weight": (7, 300), "0.n1.bias": 7}
    trained = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    path = tmp_path / f"net.{model_format}"
    for weights, kind in ((None, UNTRAINED_MODEL), (trained, TRAINED_MODEL)):
        content = bytearray(model_bytes(SMALL, model_format, weights=weights))
        path.write_bytes(content)
        assert kinds_of(path) == [kind]
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
        assert kinds_of(path) == []


def test_a_users_model_is_never_taken_for_ours(tmp_path):
    derived = onnx.load_from_string(model_bytes(SMALL, "onnx"))
    derived.graph.node[0].name = "mine"
    (tmp_path / "empty.onnx").touch()
    for path in (
        models.save(derived, tmp_path / "derived.onnx"),
        models.save(models.residual(), tmp_path / "own.onnx"),
        tmp_path / "empty.onnx",
        tmp_path / "missing.onnx",
        tmp_path,
    ):
        assert kinds_of(path) == []
