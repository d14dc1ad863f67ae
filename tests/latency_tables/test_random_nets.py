"""Random nets depend only on their seed, and hold only what their target can run."""

import numpy as np
import pytest

from latency_tables.building.random_nets import random_net, random_net_for
from latency_tables.lowering.model_file import model_bytes
from latency_tables.network import ops
from latency_tables.protocol.target import RuntimeAbilities, Target
from tests.latency_tables.test_lowering import images, run_onnx, run_tflite

SEEDS = [str(number) for number in range(60)]
TOKEN_OPS = {ops.LayerNorm, ops.MatMul, ops.Attention}


def nets_for(model_format, precision):
    names = dict.fromkeys(("device", "hardware", "runtime", "runtime_version", "backend"), "x")
    abilities = RuntimeAbilities(model_format=model_format)
    target = Target(
        **names, threads=1, batch=1, precision=precision, lowering=1, abilities=abilities
    )
    return [random_net_for(seed, target) for seed in SEEDS]


def ops_in(*networks):
    return {type(node.op) for network in networks for node in network.blocks[0].nodes}


@pytest.mark.parametrize(
    ("model_format", "precision", "expected"),
    [
        ("onnx", "fp32", TOKEN_OPS | {ops.Exported}),
        ("tflite", "fp32", TOKEN_OPS),
        ("onnx", "int8", set()),
    ],
)
def test_the_ops_of_random_nets_suit_the_target(model_format, precision, expected):
    assert ops_in(*nets_for(model_format, precision)) & (TOKEN_OPS | {ops.Exported}) == expected


@pytest.mark.parametrize(("model_format", "run"), [("onnx", run_onnx), ("tflite", run_tflite)])
def test_a_random_net_with_attention_runs(model_format, run):
    nets = [net for net in nets_for(model_format, "fp32") if ops.Attention in ops_in(net)]
    network = min(nets, key=lambda net: net.counts.macs)
    output = run(model_bytes(network, model_format), images(network, 1))
    assert output.shape == (1, *network.output) and np.isfinite(output).all()


def test_a_seed_keeps_its_net_so_that_stored_builds_can_resume():
    assert [random_net(seed, exported=False).key for seed in "012"] == [
        "90e66a632fb35b9e",
        "11627c5d9450209f",
        "ef7d7ff3ce1d0c75",
    ]
