"""What a runtime provides. One that runs in this process only has to prepare a callable."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from device_agents import host
from device_agents.core_watch import CoreWatch
from device_agents.settings import Settings
from device_agents.timing import Effort, Run, time_runs
from latency_tables.base.extras import require
from latency_tables.errors import InputError, MeasurementError
from latency_tables.lowering import LOWERING_VERSION
from latency_tables.lowering.model_file import model_bytes
from latency_tables.network.blocks import Recipe, make_network
from latency_tables.network.graph import Network
from latency_tables.protocol.messages import KernelTime, Readings, Visit
from latency_tables.protocol.target import RuntimeAbilities, Statistic, Target

# Run at start, so that a runtime that cannot work says so before it takes any work.
PROBE = make_network([Recipe.of("conv", {"out": 16, "kernel": 3, "act": "relu"}, (16, 32, 32))])

_NOISE = np.random.default_rng(0).standard_normal(65_521).astype(np.float32)


@dataclass(frozen=True)
class Task:
    network: Network = PROBE
    inner: bool = False
    content: bytes | None = None  # a user's model, or the network's as it was written elsewhere
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # of a user's inputs


class Runtime(ABC):
    accepts: ClassVar[frozenset[str]] = frozenset()  # which of the runtime-specific settings
    model_format: str | None = None
    machine = "this machine"  # agents that name the same machine take turns
    on_cpu = False  # whether it computes in this process, on its cores

    hardware: str
    version: str
    backend: str

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cores = settings.cores
        self.details: Readings = {}
        self.statistic: Statistic = "median"

    @abstractmethod
    def visit(self, task: Task) -> Visit: ...

    def visit_kernels(self, task: Task, alive: Callable[[], None]) -> Visit:
        """Where there is no profiler, each kernel is cut out and timed alone."""
        if self.model_format != "tflite":
            raise MeasurementError(f"--runtime {self.settings.runtime} cannot time each kernel")
        require("tflite", "timing each kernel")
        from latency_tables.models import tflite_reader

        model, kernels = tflite_reader.parse(content := self.model(task)), []
        tflite_reader.resize(model, content, task.shapes)
        for nodes, shape, piece in tflite_reader.kernels(model):
            ms, names = self.visit(Task(content=piece)).latency_ms, [node.name for node in nodes]
            kernels.append(KernelTime(kernel=nodes[-1].kind, nodes=names, shape=list(shape), ms=ms))
            alive()
        return self.visit(task).model_copy(update={"kernels": kernels})

    def probe(self, task: Task) -> None:
        self.statistic = self.visit(task).statistic

    def model(self, task: Task) -> bytes:
        if task.content:
            return task.content
        batch, precision = self.settings.batch, self.settings.precision
        return model_bytes(task.network, str(self.model_format), batch, precision, task.inner)

    def refuse(self, precision: str, reason: str) -> None:
        if self.settings.precision == precision:
            raise InputError(f"--precision {precision}: {reason}")

    def target(self) -> Target:
        settings = self.settings
        return Target(
            device=settings.name,
            hardware=self.hardware,
            runtime=settings.runtime,
            runtime_version=self.version,
            backend=self.backend,
            threads=settings.threads,
            cores=tuple(self.cores) if self.cores else None,
            batch=settings.batch,
            precision=settings.precision,
            statistic=self.statistic,
            lowering=LOWERING_VERSION,
            details=self.details,
            abilities=RuntimeAbilities(
                model_format=self.model_format, times_kernels=self.model_format is not None
            ),
        )


class LocalRuntime(Runtime):
    effort = Effort()
    on_cpu = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.cores = host.claim_cores(settings.cores, settings.threads)
        self.hardware = host.processor()
        self._watch = CoreWatch(may_move=settings.threads == 1, hindrance=self.hindrance)

    @abstractmethod
    def prepare(self, task: Task) -> Run: ...

    def probe(self, task: Task) -> None:
        self.prepare(task)()

    def hindrance(self) -> str | None:
        """Why the run just made cannot be trusted, if the hardware knows of a reason."""
        return None

    def conditions(self) -> Readings:
        return dict(host.conditions())

    def visit(self, task: Task) -> Visit:
        return self.timed(self.prepare(task))

    def timed(self, run: Run) -> Visit:
        own_clock = time.thread_time if self.on_cpu and self.settings.threads == 1 else None
        with self._watch.visit():
            samples, discarded, crowded = time_runs(run, self.effort, self._watch, own_clock)
        conditions = self.conditions() | {"discarded": discarded, "pulse_us": self._watch.pulse_us}
        return Visit(samples_ms=samples, crowded=crowded, conditions=conditions)


def example_input(shape: Any, dtype: DTypeLike, name: str = "") -> NDArray[Any]:
    kind = np.dtype(dtype)
    if kind.kind == "f" or (kind.kind in "iu" and kind.itemsize == 1):
        noise = _NOISE if kind.kind == "f" else (_NOISE * 16).astype(np.int8)
        return np.resize(noise[: prod(shape)].astype(kind, copy=False), shape)
    # Wider integers are ids, lengths or masks. One is valid for all but ids of a single type.
    return np.full(shape, not re.search("(?i)type|segment", name), kind)
