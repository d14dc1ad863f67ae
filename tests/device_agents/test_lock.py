import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from device_agents import measurer as measurer_module
from device_agents.lock import exclusive
from latency_tables.errors import DeviceUnavailableError, MeasurementError
from tests.device_agents.items import BLOCK, python_command
from tests.support.processes import until

_AS_ANOTHER_USER = """
import os, sys
from device_agents.lock import MachineBusyError, exclusive
os.umask(0o077)
os.setuid(int(sys.argv[1]))
try:
    with exclusive("this machine", patience_s=0):
        print("locked")
except MachineBusyError:
    print("busy")
"""


def test_two_agents_on_one_machine_never_measure_at_once(measurer, tmp_path):
    busy = tmp_path / "busy"
    command = f"sh -c 'mkdir {busy} && sleep 0.03 && rmdir {busy} && echo 1' {{model}}"

    def errors_of(name):
        device = measurer(name=name, runtime="command", command=command)
        return [device.measure(BLOCK).error for _ in range(8)]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(errors_of, "ab")) == [[None] * 8] * 2


def test_whoever_waits_for_the_machine_says_so_and_then_gets_a_turn(measurer, monkeypatch, caplog):
    monkeypatch.setattr(measurer_module, "_FIRST_LOCK_PATIENCE_S", 0.05)
    device = measurer(**python_command("print(1)"))
    with ThreadPoolExecutor() as pool:
        with exclusive("this machine"):
            starting = pool.submit(device.start)
            until(lambda: "another latlab process is measuring on this machine" in caplog.text)
        assert starting.result().runtime == "command"

        with exclusive("this machine"):
            with pytest.raises(DeviceUnavailableError, match="another latlab process"):
                device.measure(BLOCK)
            measuring = pool.submit(device.measure, BLOCK)
            with pytest.raises(TimeoutError):  # Having said why, it keeps its place in the line.
                measuring.result(timeout=0.3)
        assert measuring.result().visit.latency_ms == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_users_share_the_lock_in_a_sticky_folder(monkeypatch):
    def attempt(user_id):
        command = [sys.executable, "-c", _AS_ANOTHER_USER, str(user_id)]
        return subprocess.check_output(command, text=True).strip()

    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o1777)
        monkeypatch.setenv("LATLAB_LOCK_DIR", folder)
        assert [attempt(60001), attempt(60002)] == ["locked", "locked"]
        with exclusive("this machine"):
            assert attempt(60002) == "busy"


def test_a_lock_folder_that_cannot_be_used_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("LATLAB_LOCK_DIR", str(tmp_path / "file" / "locks"))
    (tmp_path / "file").touch()
    with pytest.raises(MeasurementError, match="LATLAB_LOCK_DIR"), exclusive("this machine"):
        pass
