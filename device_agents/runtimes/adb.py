"""The `adb` command, with its ways of failing quietly turned into errors."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from latency_tables.errors import DeviceUnavailableError, InputError

_STATUS_MARKER = "latlab-status="
_QUICK_COMMAND_S = 30.0
_DETAIL_CHARS = 300
_ADVICE_BY_STATE = {
    "unauthorized": "accept the debugging prompt on its screen",
    "no permissions": "this user needs a udev rule for it",
}


class Finished(NamedTuple):
    """What a command did."""

    status: int | None
    """Its exit status, or None if its output was cut before the end."""
    output: str
    """Both of its streams."""


class Adb:
    """The connection to one phone. Each method raises DeviceUnavailableError if it is away."""

    def __init__(self, serial: str) -> None:
        program = shutil.which("adb")
        if program is None:
            raise InputError("adb is not on the PATH: install Android's platform tools")
        self._program, self._serial = program, serial

    def require_device(self) -> None:
        """Checks that the phone is attached and takes commands."""
        state = self._call("get-state", timeout_s=_QUICK_COMMAND_S).output.strip()
        if state.splitlines()[-1:] != ["device"]:
            raise self._away(state)

    def push(self, source: Path, destination: str, timeout_s: float) -> None:
        """Copies a file to the phone."""
        pushed = self._call("push", str(source), destination, timeout_s=timeout_s)
        if pushed.status:
            raise self._away(pushed.output.strip())

    def shell(self, script: str, timeout_s: float = _QUICK_COMMAND_S) -> Finished:
        """Runs a script whose words the caller has quoted. It may raise TimeoutExpired."""
        # adb's own status cannot tell a failed command from a lost phone, which may even give 0.
        marked = f"({script}) 2>&1; echo {_STATUS_MARKER}$?"
        output = self._call("shell", marked, timeout_s=timeout_s).output
        end = re.search(rf"{_STATUS_MARKER}(\d+)\s*\Z", output)
        if end is None:
            self.require_device()
            return Finished(None, output)
        return Finished(int(end[1]), output[: end.start()])

    def _call(self, command: str, *arguments: str, timeout_s: float) -> Finished:
        """Runs one adb command on this phone, and returns its exit status and output."""
        try:
            done = subprocess.run(
                [self._program, "-s", self._serial, command, *arguments],
                stdin=subprocess.DEVNULL,  # adb would consume the caller's.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                timeout=timeout_s,
                check=False,
            )
        except subprocess.TimeoutExpired:
            if command == "get-state":
                raise self._away("adb does not answer") from None
            raise
        return Finished(done.returncode, done.stdout)

    def _away(self, detail: str) -> DeviceUnavailableError:
        """Returns the error for a phone that is not ready, with any advice that fits."""
        problem = f"the phone {self._serial} is not ready ({detail[-_DETAIL_CHARS:]})"
        advice = [text for state, text in _ADVICE_BY_STATE.items() if state in detail]
        return DeviceUnavailableError("; ".join([problem, *advice]))
