"""onnxruntime, on any of its providers."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import

import onnxruntime as ort

from device_agents import host
from device_agents.runtimes.base import LocalRuntime, Task, example_input
from device_agents.settings import Settings
from device_agents.timing import Effort, Run, clocked
from latency_tables.errors import InputError, MeasurementError, listing
from latency_tables.protocol.messages import Visit

_CPU, _SUFFIX = "CPUExecutionProvider", "ExecutionProvider"
_WEIGHTS_APART = "session.optimized_model_external_initializers_file_name"
_ON_CUDA = {"CUDAExecutionProvider", "TensorrtExecutionProvider"}


class OnnxRuntime(LocalRuntime):
    accepts = frozenset({"provider"})
    model_format = "onnx"
    effort = Effort(warmup_runs=2)  # the second run is the one that lays out memory

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        host.keep_freed_memory()
        ort.disable_telemetry_events()
        available = {p.removesuffix(_SUFFIX).lower(): p for p in ort.get_available_providers()}
        wanted = (settings.provider or "cpu").lower().removesuffix(_SUFFIX.lower())
        if wanted not in available:
            raise InputError(
                f"--provider {settings.provider}: this onnxruntime has {listing(available)}"
            )
        self.version, self.backend = ort.__version__, available[wanted]
        self.on_cpu = self.backend == _CPU
        if self.on_cpu:
            self.refuse("fp16", "onnxruntime's CPU provider would compute in fp32")
        if self.backend in _ON_CUDA:
            from device_agents.runtimes.nvml import Card

            self.hardware = f"{Card().name} with {self.hardware}"

    def session(self, task: Task, options: Any = None) -> ort.InferenceSession:
        options = options or ort.SessionOptions()
        options.intra_op_num_threads = self.settings.threads
        options.log_severity_level = 3
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        if self.backend != _CPU:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = ort.InferenceSession(self.model(task), options, [self.backend], enable_fallback=0)
        if session.get_providers()[0] != self.backend:
            raise MeasurementError(f"onnxruntime fell back from {self.backend} to the CPU")
        return session

    def visit_kernels(self, task: Task, alive: Callable[[], None]) -> Visit:
        import onnx

        from device_agents.runtimes.onnx_kernels import kernel_times
        from latency_tables.models import onnx_file, onnx_reader

        if not self.on_cpu:
            raise MeasurementError(f"{self.backend}'s profile shows launches, not kernels")
        model = onnx_file.parse(content := self.model(task), weights=False)
        names = [node.name for node in model.graph.node]
        model = onnx_file.named(model)
        if [node.name for node in model.graph.node] != names:
            content = onnx_file.named(onnx_file.parse(content)).SerializeToString()
        running = {node.name for node in onnx_reader.read(model, task.shapes).nodes}
        with tempfile.TemporaryDirectory(prefix="latlab-") as folder:
            options, saved = ort.SessionOptions(), f"{folder}/optimised.onnx"
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            options.optimized_model_filepath = saved
            options.add_session_config_entry(_WEIGHTS_APART, "weights")
            session = self.session(replace(task, content=content), options)
            run, every_ms = self._bound(session, task), []

            def noted() -> float:
                every_ms.append(run())
                return every_ms[-1]

            watched = self.timed(noted)
            events = json.loads(Path(session.end_profiling()).read_bytes())
            visit = self.timed(run)
            optimised = onnx.load(saved, load_external_data=False).graph
        runs: list[list[dict[str, Any]]] = [[]]
        for event in events:
            if event["name"] == "model_run":  # it is written as a run ends
                runs.append([])
            elif event["name"].endswith("_kernel_time"):
                runs[-1].append(event)
        kept = [each for each, ms in zip(runs, every_ms, strict=False) if ms in watched.samples_ms]
        running |= {kernel.name for kernel in optimised.node}  # open dimensions keep shape ops in
        nodes = [node for node in model.graph.node if node.name in running]
        kernels = kernel_times(nodes, optimised, kept or runs[self.effort.warmup_runs : -1])
        return visit.model_copy(update={"kernels": list(kernels)})

    def prepare(self, task: Task) -> Run:
        return self._bound(self.session(task), task)

    def _bound(self, session: ort.InferenceSession, task: Task) -> Run:
        # Bound buffers keep allocation, and on a GPU the copies, out of the timing.
        binding, device = session.io_binding(), "cuda" if self.backend in _ON_CUDA else "cpu"
        held = []
        for source in session.get_inputs():
            kind = source.type.removeprefix("tensor(").removesuffix(")")
            if kind in ("string", "bfloat16") or kind.startswith("float8"):
                raise MeasurementError(
                    f"input {source.name} is a {kind}, which latlab cannot make up"
                )
            shape = task.shapes.get(source.name, source.shape)
            data = example_input(shape, "float32" if kind == "float" else kind, source.name)
            held.append((data, ort.OrtValue.ortvalue_from_numpy(data, device)))
            binding.bind_ortvalue_input(source.name, held[-1][1])
        for result in session.get_outputs():
            binding.bind_output(result.name, device)

        def run(_alive: object = held) -> None:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return clocked(run)
