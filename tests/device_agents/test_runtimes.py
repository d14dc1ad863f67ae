"""One contract for every runtime. A new runtime joins it with a line in `WORKING`."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from device_agents.runtimes import find_runtime, runtime_classes, runtime_names
from device_agents.settings import Settings
from latency_tables import LatlabError, read_model
from latency_tables.base.typed_json import to_json
from latency_tables.lowering.model_file import model_bytes
from latency_tables.models.loading import graph_of
from latency_tables.network.blocks import Recipe, make_network
from latency_tables.protocol.messages import NetworkItem
from latency_tables.protocol.released import upgrade_target
from pfnas_client.cli.target_options import settings_like
from tests.device_agents.items import BLOCK, BLOCK_NETWORK, NET, measure_model, python_command
from tests.support import models

NONSENSE = NetworkItem(
    id=3, network=[{"input": [3, 8, 8], "nodes": [["x", {"op": "Teleport"}, [0]]]}]
)
CONVOLUTIONS = make_network(
    [
        Recipe.of("conv", {"out": 32, "kernel": 3, "act": "relu"}, (16, 32, 32)),
        Recipe.of("conv", {"out": 32, "kernel": 1, "act": "relu"}, (32, 32, 32)),
    ]
)

_TIMER = """
import os, sys, time
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
feed = {"input": numpy.ones(session.get_inputs()[0].shape, "float32")}
for _ in range(5):
    start = time.perf_counter(); session.run(None, feed); print(time.perf_counter() - start, "s")
"""

HAS_GPU = Path("/dev/nvidiactl").exists()
_needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
_CUDA = {"runtime": "torch", "provider": "cuda"}
_PHONE = {"runtime": "tflite", "adb": "the stand-in's"}
WORKING = [
    {"runtime": "onnxruntime"},
    {"runtime": "onnxruntime", "precision": "int8", "batch": 2},
    {"runtime": "tflite", "cores": [0]},
    {"runtime": "tflite", "precision": "int8", "batch": 2},
    {"runtime": "tflite", "delegate": "none"},
    {"runtime": "torch", "batch": 2},
    {"runtime": "openvino"},
    {"runtime": "openvino", "precision": "int8", "batch": 2},
    {"runtime": "openvino", "model_format": "tflite", "cores": [0]},
    python_command(_TIMER),
    _PHONE,
]
ON_A_GPU = [
    pytest.param(_CUDA | {"precision": "fp16"}, marks=_needs_gpu),
    pytest.param(_CUDA | {"cuda_graph": True, "tf32": True}, marks=_needs_gpu),
]


def test_every_runtime_is_under_the_contract():
    assert {settings["runtime"] for settings in WORKING} == set(runtime_names())


@pytest.mark.parametrize("settings", WORKING + ON_A_GPU, ids=lambda settings: str(settings)[:70])
def test_a_runtime_does_all_that_it_declares(measurer, phone, settings):
    settings = phone.settings if settings is _PHONE else settings
    device = measurer(**settings)
    target = device.start()
    assert (target.runtime, target.batch) == (settings["runtime"], settings.get("batch", 1))
    assert (target.precision, target.threads) == (settings.get("precision", "fp32"), 1)
    _check_nets_and_blocks(device)
    _check_reopening(device, settings)
    if target.abilities.model_format:
        content = model_bytes(BLOCK_NETWORK, target.abilities.model_format)
        assert measure_model(device, content).visit.latency_ms > 0
    by_kernel = device.measure(NetworkItem(id=4, network=CONVOLUTIONS.describe(), by_kernel=True))
    if target.abilities.times_kernels:
        graph = graph_of(CONVOLUTIONS, target.abilities.model_format, 1, target.precision)
        _check_kernels(by_kernel.visit, graph)
    else:
        assert "cannot time each kernel" in by_kernel.error


def _check_nets_and_blocks(device):
    bad, net, block = map(device.measure, (NONSENSE, NET, BLOCK))
    assert "Teleport" in bad.error and bad.visit is None
    assert net.visit.latency_ms > 0 and block.visit.latency_ms > 0
    assert net.visit.statistic == device.target.statistic and net.visit.conditions
    assert net.cost_s * 1000 > net.visit.latency_ms


def _check_reopening(device, settings):
    """The target holds all of its settings but the private ones."""
    private = {name: settings[name] for name in device.target.abilities.private_options}
    again = Settings.of(**settings_like(device.target, private, remote=False))
    runtime = find_runtime(again)
    assert runtime is find_runtime(device.settings)
    assert runtime.read_options(again) == runtime.read_options(device.settings)
    assert replace(again, runtime_options={}) == replace(device.settings, runtime_options={})
    assert not any(value in str(to_json(device.target)) for value in private.values())


def _check_kernels(visit, graph):
    """Each convolution is in a kernel of its own, under the name that it has in the file."""
    convolutions = [node.name for node in graph.nodes if node.kind in ("Conv", "CONV_2D")]
    owners = [
        {tuple(kernel.nodes) for kernel in visit.kernels if name in kernel.nodes}
        for name in convolutions
    ]
    assert [len(owner) for owner in owners] == [1, 1] and owners[0] != owners[1]
    assert sum(kernel.ms for kernel in visit.kernels if convolutions[0] in kernel.nodes) > 0


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_users_model_is_profiled_under_its_own_names_at_the_given_shapes(measurer, runtime):
    device = measurer(runtime=runtime)
    for model, shapes, fused in [
        (models.residual(), {"image": [2, 3, 32, 32]}, {"node_inner", "node_normed"}),
        (models.tagger(), {"ids": [1, 24], "mask": [1, 24]}, {"node_tags"}),
    ]:
        content = model.SerializeToString()
        kernels = measure_model(device, content, shapes, by_kernel=True).visit.kernels
        running = {node.name for node in read_model(content, shapes).nodes}
        assert running <= {name for kernel in kernels for name in kernel.nodes}
        (kernel,) = [kernel for kernel in kernels if fused <= set(kernel.nodes)]
        assert kernel.shape[0] == next(iter(shapes.values()))[0]
    assert kernel.shape == [1, 24, 32]


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_each_input_gets_its_own_shape_even_if_another_is_unused(measurer, runtime):
    body = """(float[A] unused, float[B,C] right, float[D,B] left) => (float[D,C] product) {
        product = MatMul(left, right)
    }"""
    content = models.from_text(body).SerializeToString()
    shapes = {"unused": [7], "right": [3, 5], "left": [2, 3]}
    outcome = measure_model(measurer(runtime=runtime), content, shapes, by_kernel=True)
    assert [kernel.shape for kernel in outcome.visit.kernels] == [[2, 5]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runtime": "tvm"}, "'tvm'; there are onnxruntime, tflite, torch, openvino, command"),
        ({"precision": "fp16"}, "would compute in fp32"),
        ({"precision": "fp8"}, "--precision fp8: .*'int8'"),
        ({"provider": "cuda"}, "this onnxruntime has .*cpu"),
        ({"delegate": "gpu"}, "--delegate does not apply"),
        ({"threads": 1000}, "only .* cores"),
        ({"threads": 0}, "--threads 0"),
        ({"timeout": float("nan")}, "--timeout nan"),
        ({"name": "a b"}, "--name a b"),
        ({"cores": []}, "--cores needs"),
        ({"cores": [4000]}, "this process may use"),
        ({"runtime": "tflite", "delegate": "gpu"}, "add --adb"),
        ({"runtime": "tflite", "delegate": "npu"}, "--delegate npu: .*'nnapi'"),
        ({"runtime": "tflite", "max_temperature": 40}, "--max-temperature does not apply"),
        ({"runtime": "torch", "precision": "int8"}, "floating point only"),
        ({"runtime": "openvino", "precision": "fp16"}, "fp32 and int8 only"),
        ({"runtime": "command", "command": "true"}, "{model}"),
        ({"runtime": "command", "command": "true {model}"}, "did not print"),
        pytest.param(
            _CUDA, "finds no GPU", marks=pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
        ),
    ],
)
def test_what_a_runtime_cannot_honour_is_refused_at_the_start(measurer, settings, message):
    with pytest.raises(LatlabError, match=message):
        measurer(**settings).start()


@pytest.mark.parametrize("settings", [{}, {"runtime": "tflite"}, _PHONE], ids=str)
def test_a_target_is_the_one_that_the_first_release_stored(measurer, phone, settings):
    is_phone = settings is _PHONE
    device = measurer(**phone.settings if is_phone else settings)
    target = device.start()
    assert set(target.details) == ({"android", "benchmark_model_sha256"} if is_phone else set())
    released = upgrade_target(target.settings())["abilities"]
    assert target.abilities.model_format == released["model_format"]
    assert target.abilities.times_kernels == released["times_kernels"]
    assert (
        measurer(**settings_like(target, phone.settings if is_phone else {}, False)).start()
        == target
    )
    assert device.measure(BLOCK).visit.conditions["denormals_flushed"] is True


def test_reading_the_declarations_imports_no_runtimes_library():
    code = "import sys, device_agents.runtimes as r; r.runtime_classes(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"numpy", "pydantic", "onnx", "onnxruntime", "ai_edge_litert", "torch", "openvino"}
    assert not loaded & heavy
    assert {runtime.__module__ for runtime in runtime_classes()} <= loaded
