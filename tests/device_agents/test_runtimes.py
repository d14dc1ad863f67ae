"""One contract for every runtime."""

import shlex
import sys
import threading

import psutil
import pytest
import torch

from device_agents.runtimes.pytorch import wheel_advice
from latency_tables import LatlabError, get_space
from latency_tables.network.graph import Network
from latency_tables.protocol.messages import NetworkItem

NETWORK = get_space("ofa-mbv3-w1.0").at([64]).smallest().network()
NET = NetworkItem(id=1, network=NETWORK.describe())
BLOCK = NetworkItem(id=2, network=Network(NETWORK.blocks[4:5]).describe(), inner=True)
NONSENSE = NetworkItem(
    id=3, network=[{"input": [3, 8, 8], "nodes": [["x", {"op": "Teleport"}, [0]]]}]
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


def python_command(code):
    return {"runtime": "command", "command": shlex.join([sys.executable, "-c", code, "{model}"])}


_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
_CUDA = {"runtime": "torch", "provider": "cuda"}
WORKING = [
    {},
    {"precision": "int8", "batch": 2},
    {"runtime": "tflite", "cores": [0]},
    {"runtime": "tflite", "precision": "int8", "batch": 2},
    {"runtime": "tflite", "delegate": "none"},
    {"runtime": "torch", "batch": 2},
    python_command(_TIMER),
    "phone",
    pytest.param(_CUDA | {"precision": "fp16"}, marks=_gpu),
    pytest.param(_CUDA | {"cuda_graph": True, "tf32": True}, marks=_gpu),
]


@pytest.mark.parametrize("settings", WORKING, ids=lambda s: str(s)[:60])
def test_a_runtime_times_nets_and_blocks_and_outlives_a_bad_item(measurer, phone, settings):
    settings = phone.settings if settings == "phone" else settings
    device = measurer(**settings)
    target = device.start()
    assert (target.runtime, target.batch) == (
        settings.get("runtime", "onnxruntime"),
        settings.get("batch", 1),
    )
    assert (target.precision, target.threads) == (settings.get("precision", "fp32"), 1)
    bad, net, block = map(device.measure, (NONSENSE, NET, BLOCK))
    assert "Teleport" in bad.error and bad.visit is None
    assert net.visit.latency_ms > 0 and block.visit.latency_ms > 0
    assert net.visit.statistic == target.statistic and net.visit.conditions and net.cost_s > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runtime": "tvm"}, "'tvm'; there are onnxruntime, tflite, torch, command"),
        ({"precision": "fp16"}, "would compute in fp32"),
        ({"provider": "cuda"}, "this onnxruntime has .*cpu"),
        ({"delegate": "gpu"}, "--delegate does not apply"),
        ({"threads": 1000}, "only .* cores"),
        ({"threads": 0}, "--threads 0"),
        ({"cores": [4000]}, "this process may use"),
        ({"runtime": "tflite", "delegate": "gpu"}, "add --adb"),
        ({"runtime": "torch", "precision": "int8"}, "onnxruntime and TFLite only"),
        ({"runtime": "command", "command": "true"}, "{model}"),
        ({"runtime": "command", "command": "true {model}"}, "did not print"),
        pytest.param(
            _CUDA,
            "finds no GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_what_a_runtime_cannot_honour_is_refused_at_the_start(measurer, settings, message):
    with pytest.raises(LatlabError, match=message):
        measurer(**settings).start()


def test_an_old_card_is_told_which_wheel_to_install():
    assert "cu126" in wheel_advice("TITAN X", (5, 2), RuntimeError("no kernel image"))


@pytest.mark.parametrize(
    ("misdeed", "message"),
    [
        ("print(0)", "positive times"),
        ("print('nan')", "positive times"),
        ("print(-1)", "positive times"),
        ("print(1); sys.exit('on fire')", "on fire"),
        ("time.sleep(600)", "no result in 3 s"),
        ("os.kill(os.getppid(), 9)", "the runtime crashed"),
    ],
)
def test_a_crash_a_hang_or_a_bad_time_fails_that_item_alone(measurer, misdeed, message):
    code = (
        f"import os, sys, time\nif os.path.getsize(sys.argv[1]) > 1e6: {misdeed}\nelse: print(1.5)"
    )
    before = set(psutil.Process().children(recursive=True))
    device = measurer(timeout=3, **python_command(code))
    assert message in device.measure(NET).error
    assert device.measure(BLOCK).visit.latency_ms == 1.5
    device.close()
    assert {
        p for p in psutil.Process().children(recursive=True) if "postgres" not in p.name()
    } <= before


def test_a_pattern_picks_times_out_of_any_output(measurer):
    device = measurer(pattern=r"took (\S+) (us)", **python_command("print('run 7 took 2500 us')"))
    assert device.measure(BLOCK).visit.samples_ms == [2.5]


def test_a_changed_setting_or_program_is_a_new_target(measurer):
    variants = [
        python_command("print(1)"),
        python_command("print(2)"),
        python_command("print(1)") | {"batch": 2},
    ]
    ids = [measurer(**settings).start().id for settings in [*variants, variants[0]]]
    assert len(set(ids)) == 3 and ids[0] == ids[3]


def test_two_agents_on_one_machine_never_measure_at_once(measurer, tmp_path):
    busy = str(tmp_path / "busy")
    code = f"import os, time; os.mkdir({busy!r}); time.sleep(0.05); os.rmdir({busy!r}); print(1)"
    outcomes = []

    def work(device):
        outcomes.extend(device.measure(BLOCK) for _ in range(8))

    threads = [
        threading.Thread(target=work, args=(measurer(name=n, **python_command(code)),))
        for n in "ab"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [outcome.error for outcome in outcomes] == [None] * 16
