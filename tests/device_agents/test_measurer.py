"""Failures that must cost one item and no more, and the processes that must not be left behind."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from device_agents import scratch
from device_agents.lock import exclusive
from latency_tables.errors import InputError, MeasurementError
from latency_tables.lowering.model_file import model_bytes
from latency_tables.network.graph import Network
from tests.device_agents.items import BLOCK, NET, python_command
from tests.support.processes import until

_AGENT = """
import json, sys
from device_agents.measurer import Measurer
from device_agents.settings import Settings
Measurer(Settings.of(**json.loads(sys.argv[1]))).start()
"""


def on_large_models(misdeed):
    """Returns the settings of a device that misbehaves on a whole net, but not on a block."""
    return python_command(
        f"import os, sys, time\nif os.path.getsize(sys.argv[1]) > 1e6: {misdeed}\nelse: print(1.5)"
    )


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("misdeed", "message"),
    [
        ("print(0)", "positive times"),
        ("print('nan')", "positive times"),
        ("print(-1)", "positive times"),
        ("print(1); sys.exit('on fire')", "on fire"),
        ("time.sleep(600)", "no result in 2 s"),
        ("os.kill(os.getppid(), 9)", "the runtime crashed"),
    ],
)
def test_a_crash_a_hang_or_a_bad_time_fails_that_item_alone(measurer, misdeed, message):
    before = set(psutil.Process().children())
    device = measurer(timeout=2, **on_large_models(misdeed))
    assert message in device.measure(NET).error
    assert device.measure(BLOCK).visit.latency_ms == 1.5
    device.close()
    assert set(psutil.Process().children()) <= before


def test_a_program_does_not_outlive_a_child_that_crashed(measurer, tmp_path):
    note = f"open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))"
    device = measurer(**on_large_models(f"{note}; os.kill(os.getppid(), 9); time.sleep(600)"))
    assert "crashed" in device.measure(NET).error
    with suppress(psutil.NoSuchProcess):
        program = psutil.Process(int((tmp_path / "pid").read_text()))
        until(lambda: not is_running(program))


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL], ids=lambda each: each.name)
def test_a_hung_program_ends_with_its_agent_and_frees_the_machine(tmp_path, ending):
    hung, temporary = tmp_path / "hung", tmp_path / "temporary"
    temporary.mkdir()
    settings = {
        "runtime": "command",
        "command": f"sh -c 'sleep 600 & touch {hung}; wait' {{model}}",
    }
    with subprocess.Popen(
        [sys.executable, "-c", _AGENT, json.dumps(settings)],
        env=os.environ | {"TMPDIR": str(temporary)},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # Under nohup it is not.
    ) as agent:
        until(hung.exists)
        descendants = psutil.Process(agent.pid).children(recursive=True)
        agent.send_signal(ending)
    assert len(descendants) >= 3
    until(lambda: not any(map(is_running, descendants)))
    with exclusive("this machine", patience_s=1):
        assert not list(temporary.iterdir())


def test_a_net_that_the_server_will_not_write_fails_alone(measurer, tmp_path, monkeypatch):
    # This is an old board, where the package that writes TFLite files cannot be imported.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ai_edge_litert'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def fetch(request):
        if len(request.network) > 1:
            raise InputError("the net is over the limit")
        return model_bytes(Network.read(request.network), request.format)

    device = measurer(model_format="tflite", **python_command("print(1.5)"))
    device.fetch = fetch
    assert "over the limit" in device.measure(NET).error
    assert device.measure(BLOCK).visit.latency_ms == 1.5
    assert not device.target.abilities.times_kernels


def test_a_full_temporary_folder_is_named_at_the_start(measurer, monkeypatch):
    def full(prefix):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "mkdtemp", full)
    with pytest.raises(MeasurementError, match="No space left.*TMPDIR"):
        measurer().start()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_a_full_temporary_folder_is_named_when_a_model_is_written(tmp_path):
    (tmp_path / "model.onnx").symlink_to("/dev/full")
    with pytest.raises(MeasurementError, match="No space left.*TMPDIR"):
        scratch.write(tmp_path / "model.onnx", b"weights")


def test_a_full_temporary_folder_is_named_when_a_library_leaves_a_file_cut_short(monkeypatch):
    with pytest.raises(json.JSONDecodeError), scratch.folder():
        json.loads("[{")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(MeasurementError, match="No space left.*TMPDIR"), scratch.folder():
        json.loads("[{")
