import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter

from latency_tables import get_space
from latency_tables.lowering.to_onnx import to_onnx
from latency_tables.lowering.to_tflite import to_tflite
from latency_tables.lowering.to_torch import to_torch, to_torch_folded
from latency_tables.network import ops
from latency_tables.network.graph import BlockBuilder, Network
from latency_tables.spaces.builtin_spaces import space_names
from tests.support import ofa_package


def run_onnx(model, x):
    onnx.checker.check_model(onnx.load_from_string(model), full_check=True)
    return onnxruntime.InferenceSession(model).run(None, {"input": x})[0]


def run_tflite(model, x):
    interpreter = Interpreter(model_content=model)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x.transpose(0, 2, 3, 1))
    interpreter.invoke()
    y = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    return y.transpose(0, 3, 1, 2) if y.ndim == 4 else y


def images(network, batch=2):
    return np.random.default_rng(0).standard_normal((batch, *network.input)).astype(np.float32)


def settled(model, x):
    """With batch-norm layers that do something, and statistics that keep activations near 1."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.5, 1)
            torch.nn.init.uniform_(module.bias, -0.2, 0.5)
    model.train()(torch.randn(8, *x.shape[1:]))
    return model.eval()


@torch.no_grad()
def assert_lowerings_agree(network):
    torch.manual_seed(0)
    x = images(network)
    model = settled(to_torch(network), x)
    expected, weights = model(torch.tensor(x)).numpy(), model.weights()
    assert expected.shape[1:] == network.output
    assert sum(p.numel() for p in model.parameters()) == network.counts.params
    for found in (
        to_torch_folded(network, weights)(torch.tensor(x)).numpy(),
        run_onnx(to_onnx(network, 2, weights=weights), x),
        run_tflite(to_tflite(network, 2, weights=weights), x),
    ):
        np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max())


def chain(*steps):
    builder = BlockBuilder((8, 11, 14))
    for at, step in enumerate(steps):
        op, *inputs = step if isinstance(step, tuple) else (step,)
        builder.add(f"n{at}", op, *inputs)
    return Network((builder.block(),))


SINGLE_OPS = [
    chain(ops.Conv(6, (3, 3), (2, 2), (1, 1, 1, 1))),
    chain(ops.Conv(6, (1, 3), (1, 2), (0, 0, 0, 2), bias=True)),
    chain(ops.Conv(8, (3, 3), padding=(2, 2, 2, 2), dilation=(2, 2))),
    chain(ops.Conv(8, (5, 5), (2, 2), (2, 2, 2, 2), groups=8)),
    chain(ops.Conv(12, groups=2)),
    chain(ops.BatchNorm()),
    *(chain(ops.Activation(kind)) for kind in ops.ACTIVATIONS),
    chain(ops.Conv(8), (ops.Add(), 1, 0)),
    chain(ops.GlobalMean(), (ops.Scale(), 0, 1)),
    chain(ops.MaxPool((3, 3), (2, 2), (1, 1, 1, 1))),
    chain(ops.MeanPool((2, 2), (2, 2), (0, 0, 1, 0))),
    chain(ops.GlobalMean(), ops.Flatten(), ops.Linear(5)),
    chain(ops.Shuffle(2)),
    chain(ops.Polynomial(0.01, 0.5, 0)),
    chain(ops.Polynomial(-0.25, 0, 1.5)),
    chain(ops.Shortcut(13, 2)),
    chain(ops.Take(2, 5), (ops.Concat(), 1, 0, 1)),
    chain(ops.Upsample((2, 3))),
    chain(ops.Upsample((2, 2), smooth=True)),
]


def test_every_op_is_among_those_compared():
    compared = {type(node.op) for network in SINGLE_OPS for node in network.blocks[0].nodes}
    assert compared == set(ops.OPS.values()) - {ops.Exported}  # which only ONNX can hold


@pytest.mark.parametrize("network", SINGLE_OPS, ids=lambda n: str(n.blocks[0].nodes[-1].op))
def test_the_lowerings_agree_on_each_op(network):
    assert_lowerings_agree(network)


@pytest.mark.parametrize(
    "name", [*space_names(), "cnas-resnet+polynomial", "ofa-resnet50+polynomial"]
)
def test_the_lowerings_agree_on_random_nets(name):
    assert_lowerings_agree(get_space(name).at([72]).sample(1, seed=1)[0].network())


@pytest.mark.parametrize(
    "name", [*space_names(), "cnas-resnet+polynomial", "ofa-resnet50+polynomial"]
)
def test_generated_weights_keep_activations_normal_and_int8_runs(name):
    network = get_space(name).at([64]).largest().network()
    x = images(network, 1)
    assert 1e-3 < np.abs(run_onnx(to_onnx(network), x)).mean() < 1e3
    for y in (
        run_onnx(to_onnx(network, precision="int8"), x),
        run_tflite(to_tflite(network, precision="int8"), x),
    ):
        assert y.shape == (1, *network.output) and np.isfinite(y).all()


def test_an_int8_block_is_not_charged_for_quantising(space):
    block = Network(space.smallest().network().blocks[3:4])
    graph = onnx.load_from_string(to_onnx(block, precision="int8", inner=True)).graph
    assert graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    interpreter = Interpreter(model_content=to_tflite(block, precision="int8", inner=True))
    assert interpreter.get_input_details()[0]["dtype"] == np.int8


def test_a_description_rebuilds_the_same_network(space):
    network = space.largest().network()
    assert Network.read(network.describe()).key == network.key


@pytest.mark.parametrize("name", [name for name in space_names() if name.startswith("ofa-")])
@torch.no_grad()
def test_with_the_ofa_packages_weights_our_onnx_gives_its_outputs(name):
    torch.manual_seed(0)
    supernet = ofa_package.supernet(name)
    for arch in get_space(name).at([100]).sample(2, seed=3):
        network = arch.network()
        x = images(network)
        theirs, ours = settled(ofa_package.subnet(supernet, arch), x), to_torch(network)
        # Both list their tensors in the order they are used.
        ours.load_state_dict(
            dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True))
        )
        expected = theirs(torch.tensor(x)).numpy()
        found = run_onnx(to_onnx(network, 2, weights=ours.weights()), x)
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
