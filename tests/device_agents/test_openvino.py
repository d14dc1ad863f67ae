import json
import os
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest

from device_agents import host
from device_agents.runtimes import open_runtime
from device_agents.runtimes.openvino import _Counters
from device_agents.settings import Settings
from latency_tables.errors import InputError
from latency_tables.kernels.fusion import TO_BLOCKED, TO_PLAIN
from tests.device_agents.items import BLOCK, NET
from tests.support.processes import latlab


def test_opening_it_loads_no_telemetry():
    code = (
        "import sys\n"
        "from device_agents.runtimes import Settings, open_runtime\n"
        "open_runtime(Settings(runtime='openvino'))\n"
        "print(*(name for name, module in sys.modules.items() if module))"
    )
    # OpenVINO sends nothing from CI, which keeps this test harmless even when it fails.
    loaded = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"CI": "true"})
    assert b"openvino" in loaded.split() and b"openvino_telemetry" not in loaded


def test_without_its_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setattr(host, "keep_freed_memory", lambda: None)
    with pytest.raises(InputError, match="'openvino' extra: pip install openvino$"):
        open_runtime(Settings(runtime="openvino"))


@pytest.mark.skipif(len(host.allowed_cores()) < 2, reason="there is one core")
def test_its_precision_threads_and_hint_are_checked_and_recorded(measurer):
    target = measurer(runtime="openvino", threads=2).start()
    assert target.threads == 2
    assert target.details["inference_precision"] == "f32"
    assert target.details["performance_hint"] == "LATENCY"


def test_changes_of_layout_stand_for_no_node_and_every_other_kernel_for_some(measurer):
    device = measurer(runtime="openvino")
    for item in (BLOCK, NET):
        kernels = device.measure(item.model_copy(update={"by_kernel": True})).visit.kernels
        conversions = [kernel for kernel in kernels if kernel.kernel in (TO_BLOCKED, TO_PLAIN)]
        assert conversions and conversions == [kernel for kernel in kernels if not kernel.nodes]


def test_a_cold_or_disturbed_run_is_taken_out_of_the_running_averages():
    request, times_us = SimpleNamespace(), []
    counters = _Counters(request)
    for time_us in (900, 100, 102, 4000, 98):
        times_us.append(time_us)
        average = timedelta(microseconds=sum(times_us) // len(times_us))
        request.profiling_info = [SimpleNamespace(node_name="conv", real_time=average)]
        counters.read()
    assert counters.mean_ms([1, 2, 4]) == {"conv": pytest.approx(0.1, abs=0.002)}


@pytest.mark.slow
@pytest.mark.parametrize("space", ["cnas-small", "ops"])
def test_it_builds_both_kinds_of_table(space, tmp_path):
    latlab("build", space, "--runtime", "openvino", "--seconds", 30, "-o", tmp_path / "table.json")
    stored = json.loads((tmp_path / "table.json").read_text())
    assert stored["target"]["runtime"] == "openvino"
    assert stored["error"]["kendall_tau"] > 0
