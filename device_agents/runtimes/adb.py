"""The `adb` command, with its ways of failing quietly made loud."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from latency_tables.errors import DeviceUnavailableError, InputError

_END = "latlab-status="
_ADVICE = {
    "unauthorized": "accept the debugging prompt on its screen",
    "no permissions": "this user needs a udev rule for it",
}


class Finished(NamedTuple):
    status: int
    output: str  # both streams


class Adb:
    def __init__(self, serial: str) -> None:
        program = shutil.which("adb")
        if program is None:
            raise InputError("adb is not on the PATH: install Android's platform tools")
        self._serial, self._prefix = serial, [program, "-s", serial]

    def _call(self, *arguments: str, timeout_s: float) -> Finished:
        done = subprocess.run(
            [*self._prefix, *arguments],
            stdin=subprocess.DEVNULL,  # adb would eat the caller's
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=timeout_s,
            check=False,
        )
        return Finished(done.returncode, done.stdout)

    def _away(self, detail: str) -> DeviceUnavailableError:
        advice = "".join(f"; {text}" for state, text in _ADVICE.items() if state in detail)
        return DeviceUnavailableError(f"the phone {self._serial} is not ready ({detail}){advice}")

    def require_device(self) -> None:
        try:
            state = self._call("get-state", timeout_s=30).output.strip()
        except subprocess.TimeoutExpired:
            raise self._away("adb does not answer") from None
        if state.splitlines()[-1:] != ["device"]:
            raise self._away(state[-300:])

    def push(self, source: Path, destination: str, timeout_s: float) -> None:
        done = self._call("push", str(source), destination, timeout_s=timeout_s)
        if done.status:
            raise self._away(done.output.strip()[-300:])

    def shell(self, script: str, timeout_s: float = 30) -> Finished:
        """Runs a script whose words the caller has quoted."""
        # adb's own status cannot tell a failed command from a lost phone, which may even give 0.
        output = self._call("shell", f"({script}) 2>&1; echo {_END}$?", timeout_s=timeout_s).output
        end = re.search(rf"{_END}(\d+)\s*\Z", output)
        if end is None:
            self.require_device()
            return Finished(-1, output)
        return Finished(int(end[1]), output[: end.start()])
