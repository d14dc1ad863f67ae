"""The process that measures. It reads one JSON request a line and answers likewise."""

import gc
import json
import os
import sys
import time
from pathlib import Path
from typing import Any, TextIO

from pydantic import TypeAdapter, ValidationError

from device_agents import host
from device_agents.lock import exclusive
from device_agents.runtimes import open_runtime
from device_agents.runtimes.base import PROBE, Runtime, Task
from device_agents.settings import Settings
from latency_tables.base.memory import memory_limit
from latency_tables.base.typed_json import to_json
from latency_tables.errors import DeviceUnavailableError, LatlabError, MeasurementError
from latency_tables.lowering.model_file import can_write
from latency_tables.network.graph import Network
from latency_tables.protocol.messages import Item


class _Child:
    runtime: Runtime

    def __init__(self, replies: TextIO) -> None:
        self._replies = replies

    def send(self, **reply: Any) -> None:
        print(json.dumps(reply), file=self._replies, flush=True)

    def open(self, settings: dict[str, Any]) -> None:
        self.runtime = open_runtime(Settings(**settings))
        needed = self.runtime.model_format
        self.send(
            fetch=needed if needed and not can_write(needed) else None, probe=PROBE.describe()
        )

    def probe(self, file: str | None) -> None:
        with exclusive(self.runtime.machine):
            self.send(started=True)
            self.runtime.probe(Task(content=Path(file).read_bytes() if file else None))
        gc.freeze()  # what is imported by now never needs collecting
        self.send(target=to_json(self.runtime.target()))

    def visit(self, item: dict[str, Any], file: str | None) -> None:
        wanted: Item = TypeAdapter(Item).validate_python(item)
        # A user's model can ask for any amount of memory. A GPU's driver maps more than it uses.
        spare = host.spare_bytes() if self.runtime.on_cpu else None
        with exclusive(self.runtime.machine), memory_limit(spare):
            self.send(started=True)
            start = time.perf_counter()
            gc.disable()
            try:
                content = Path(file).read_bytes() if file else None
                if wanted.kind == "model":
                    task = Task(content=content, shapes=wanted.model.shapes)
                else:
                    task = Task(Network.read(wanted.network), wanted.inner, content)
                if wanted.by_kernel:
                    visit = self.runtime.visit_kernels(task, lambda: self.send(alive=True))
                else:
                    visit = self.runtime.visit(task)
            finally:
                gc.enable()
                gc.collect()  # only one model is alive at a time: idle thread pools spin
        if visit.statistic != self.runtime.statistic:
            raise MeasurementError(f"got a {visit.statistic}; the target is of the other statistic")
        self.send(visit=visit.model_dump(), cost_s=time.perf_counter() - start)


def main() -> None:
    # Runtimes print as they like, so replies get a descriptor of their own.
    child = _Child(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    actions = {"open": child.open, "probe": child.probe, "visit": child.visit}
    for line in sys.stdin:
        action, arguments = json.loads(line)
        try:
            actions[action](**arguments)  # type: ignore[operator]
        except DeviceUnavailableError as error:
            child.send(unavailable=str(error))
        except LatlabError as error:
            child.send(error=str(error))
        except ValidationError as error:
            first = error.errors()[0]
            child.send(error=f"the runtime gave {first['input']!r}: {first['msg']}")
        except Exception as error:  # a runtime's state is unknown after this
            child.send(error=f"{type(error).__name__}: {error}", restart=True)


if __name__ == "__main__":
    main()
