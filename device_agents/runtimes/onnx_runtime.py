"""onnxruntime, on any of its providers."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import

import numpy as np
import onnxruntime as ort

from device_agents import host
from device_agents.runtimes.base import LocalRuntime, Task, example_input
from device_agents.settings import Settings
from device_agents.timing import Effort, Run, clocked
from latency_tables.errors import InputError, MeasurementError, listing

_CPU, _SUFFIX = "CPUExecutionProvider", "ExecutionProvider"
_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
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

    def session(self, task: Task) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.settings.threads
        options.log_severity_level = 3
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        if self.backend != _CPU:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = ort.InferenceSession(self.model(task), options, [self.backend], enable_fallback=0)
        if session.get_providers()[0] != self.backend:
            raise MeasurementError(f"onnxruntime fell back from {self.backend} to the CPU")
        return session

    def prepare(self, task: Task) -> Run:
        session = self.session(task)
        # Bound buffers keep allocation, and on a GPU the copies, out of the timing.
        binding, device = session.io_binding(), "cuda" if self.backend in _ON_CUDA else "cpu"
        source = session.get_inputs()[0]
        data = example_input(source.shape, _DTYPES[source.type])
        value = ort.OrtValue.ortvalue_from_numpy(data, device)
        binding.bind_ortvalue_input(source.name, value)
        binding.bind_output(session.get_outputs()[0].name, device)

        def run(_alive: object = (data, value)) -> None:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return clocked(run)
