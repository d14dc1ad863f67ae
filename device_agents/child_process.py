"""The parent's side of the measuring process: its pipes, its timeouts and its end."""

import os
import queue
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from typing import TypeVar

from device_agents import child_messages as messages
from device_agents import host, scratch
from device_agents.lock import MachineBusyError
from latency_tables.errors import DeviceUnavailableError, MeasurementError

_LOG_TAIL_CHARS = 2000
_ERRORS: dict[messages.FailureCause, type[MeasurementError]] = {
    "machine busy": MachineBusyError,
    "device away": DeviceUnavailableError,
    "refused": MeasurementError,
    "runtime broken": MeasurementError,
}

ReplyT = TypeVar("ReplyT", bound=messages.Reply)


class ChildProcess:
    """A running `device_agents.child`."""

    def __init__(self) -> None:
        self.is_broken = False
        """Whether it has crashed, hung or failed in a way that calls for a new one."""
        self.folder = scratch.make_folder()
        """Its temporary files, which are removed with it."""
        self._log_file = scratch.write(self.folder / "log", b"")
        # Idle BLAS threads would spin beside the measurement.
        environment = {"OPENBLAS_NUM_THREADS": "1", "TMPDIR": str(self.folder)}
        with self._log_file.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "device_agents.child", str(self.folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,  # Ctrl-C reaches the agent alone, which then ends this.
            )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        """Queues each line of reply, and then an empty one for the end."""
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put(b"")

    def send(self, request: messages.Request) -> None:
        """Sends a request without waiting. If the child has died, `receive` says so."""
        assert self._process.stdin
        line = messages.as_line(request)
        with suppress(OSError, ValueError):
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def call(self, request: messages.Probe | messages.Measure, expected: type[ReplyT]) -> ReplyT:
        """Sends a request and returns its result. The wait for the machine's lock is no hang."""
        self.send(request)
        self.receive(messages.Started, timeout_s=None)
        return self.receive(expected, request.timeout_s)

    def receive(self, expected: type[ReplyT], timeout_s: float | None) -> ReplyT:
        """Returns the next reply that is not mere progress, or raises the child's failure."""
        reply = self._next_reply(timeout_s)
        while isinstance(reply, messages.Progress):
            reply = self._next_reply(timeout_s)
        if isinstance(reply, messages.Failed):
            self.is_broken = reply.cause == "runtime broken"
            raise _ERRORS[reply.cause](reply.text)
        assert isinstance(reply, expected)
        return reply

    def _next_reply(self, timeout_s: float | None) -> messages.Reply:
        """Returns the child's next message. A timeout or a crash marks the child as broken."""
        try:
            line = self._lines.get(timeout=timeout_s)
        except queue.Empty:
            self.is_broken = True
            raise MeasurementError(f"no result in {timeout_s:g} s; see --timeout") from None
        if not line.endswith(b"\n"):
            self.is_broken = True
            raise self._crash()
        return messages.REPLIES.validate_json(line)

    def _crash(self) -> MeasurementError:
        """Returns the error for a child that has died, with the last of what it printed."""
        text = f"the runtime crashed (status {self._process.wait()})"
        with suppress(OSError):
            tail = self._log_file.read_text(errors="replace")[-_LOG_TAIL_CHARS:].strip()
            if tail:
                text += f":\n{tail}"
        return MeasurementError(text)

    def kill(self) -> None:
        """Ends the child and all that it has started, and removes its files."""
        host.kill_process_tree(self._process.pid, is_alive=self._process.poll() is None)
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        shutil.rmtree(self.folder, ignore_errors=True)
