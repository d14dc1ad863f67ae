"""Owns the measuring process: starts it, gives it items, and kills it when it hangs."""

import json
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from device_agents.settings import Settings
from latency_tables.base.typed_json import from_json
from latency_tables.errors import DeviceUnavailableError, LatlabError, MeasurementError
from latency_tables.protocol.messages import MAX_LOG_CHARS, Item, ModelRequest, NetworkItem, Outcome
from latency_tables.protocol.target import Target

_START_TIMEOUT_S = 300.0
_KEPT_BYTES = 2**30

FetchModel = Callable[[ModelRequest], bytes]


class Measurer:
    """`fetch` has a model file written elsewhere, for a machine that cannot write it."""

    def __init__(self, settings: Settings, fetch: FetchModel | None = None) -> None:
        self.settings, self.fetch = settings, fetch
        self.download: Callable[[str, Path], None] | None = None  # a user's model, by its id
        self._child: _Child | None = None
        self._format: str | None = None
        self._target: Target | None = None
        self._closed = False

    def launch(self) -> "_Child":
        """Starts the process without waiting for its imports."""
        if self._closed:
            raise DeviceUnavailableError("the agent is stopping")
        if self._child is None:
            self._child = _Child()
            self._child.send("open", settings=self.settings.model_dump())
        return self._child

    def start(self) -> Target:
        """The target, once the runtime has shown that it works."""
        child = self.launch()
        if not child.ready:
            try:
                opened = child.receive(_START_TIMEOUT_S)
                self._format = opened["fetch"]
                file = self._model_file(child, NetworkItem(id=0, network=opened["probe"]))
                probed = child.call(_START_TIMEOUT_S, "probe", file=file)
                target = from_json(Target, probed["target"], "target")
            except BaseException:
                self._kill()
                raise
            child.ready, previous, self._target = True, self._target or target, target
            if target != previous:
                raise DeviceUnavailableError("the runtime changed, so this is now a new target")
        return self.target

    @property
    def target(self) -> Target:
        assert self._target, "not started"
        return self._target

    def measure(self, item: Item) -> Outcome:
        """A crash or a hang is the item's outcome. An absent device is raised instead."""
        self.start()
        child, began = self.launch(), time.monotonic()
        try:
            task = {"item": item.model_dump(), "file": self._model_file(child, item)}
            return Outcome(item=item.id, **child.call(self.settings.timeout, "visit", **task))
        except DeviceUnavailableError:
            raise
        except MeasurementError as error:
            if self._closed:
                raise DeviceUnavailableError("the agent is stopping") from None
            if child.broken:
                self._kill()
            log = str(error).replace("\0", "")[:MAX_LOG_CHARS]
            return Outcome(item=item.id, error=log, cost_s=time.monotonic() - began)

    def _model_file(self, child: "_Child", item: Item) -> str | None:
        if item.kind == "model":
            return str(self._upload(child.folder / "uploads" / item.model.id))
        if self._format is None:
            return None
        if self.fetch is None:
            raise LatlabError(
                f"this machine cannot write {self._format}, and has no server that can"
            )
        wanted = self.settings.model_dump(include={"batch", "precision"})
        request = ModelRequest(
            format=self._format, network=item.network, inner=item.inner, **wanted
        )
        path = child.folder / f"model.{self._format}"
        path.write_bytes(self.fetch(request))
        return str(path)

    def _upload(self, path: Path) -> Path:
        """Kept for its next visits, until newer ones push it out."""
        if not path.exists():
            assert self.download
            path.parent.mkdir(exist_ok=True)
            kept = sorted(path.parent.iterdir(), key=lambda file: file.stat().st_mtime)
            while sum(file.stat().st_size for file in kept) > _KEPT_BYTES:
                kept.pop(0).unlink()
            self.download(path.name, draft := path.with_name("draft"))
            draft.rename(path)
        return path

    def _kill(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()

    def close(self) -> None:
        """Safe from any thread; a measurement in progress is abandoned."""
        self._closed = True
        self._kill()


class _Child:
    def __init__(self) -> None:
        self.ready = self.broken = False
        self.folder = Path(tempfile.mkdtemp(prefix="latlab-"))
        # Idle BLAS threads would spin beside the measurement. Its temporary files die with it.
        environment = {"OPENBLAS_NUM_THREADS": "1", "TMPDIR": str(self.folder)}
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "device_agents.child"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | environment,
                text=True,
                start_new_session=True,  # Ctrl-C reaches the agent alone, which then ends this
            )
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._replies.put(line)
        self._replies.put("")

    def send(self, action: str, **arguments: Any) -> None:
        with suppress(OSError, ValueError):  # it has died, which `receive` reports
            print(json.dumps([action, arguments]), file=self._process.stdin, flush=True)

    def call(self, timeout_s: float, action: str, **arguments: Any) -> dict[str, Any]:
        self.send(action, **arguments)
        self.receive(None)  # waiting for another agent's turn is no hang
        while "alive" in (reply := self.receive(timeout_s)):
            pass
        return reply

    def receive(self, timeout_s: float | None) -> dict[str, Any]:
        try:
            line = self._replies.get(timeout=timeout_s)
        except queue.Empty:
            self.broken = True
            raise MeasurementError(f"no result in {timeout_s:g} s; see --timeout") from None
        if not line.endswith("\n"):
            self.broken = True
            raise MeasurementError(
                f"the runtime crashed (status {self._process.wait()}){self._log()}"
            )
        reply: dict[str, Any] = json.loads(line)
        if "unavailable" in reply:
            raise DeviceUnavailableError(reply["unavailable"])
        if "error" in reply:
            self.broken = "restart" in reply
            raise MeasurementError(reply["error"])
        return reply

    def _log(self) -> str:
        with suppress(OSError):
            if tail := (self.folder / "log").read_text(errors="replace")[-2000:].strip():
                return f":\n{tail}"
        return ""

    def kill(self) -> None:
        with suppress(psutil.Error):
            if self._process.poll() is None:
                for descendant in psutil.Process(self._process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        shutil.rmtree(self.folder, ignore_errors=True)
