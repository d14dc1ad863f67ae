"""TFLite in this process, from `ai-edge-litert` or from the older `tflite-runtime`."""

from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import numpy as np

from device_agents import host
from device_agents.runtimes.base import LocalRuntime, Task, example_input
from device_agents.settings import Settings
from device_agents.timing import Run, clocked
from latency_tables.errors import InputError

_PACKAGE = "ai_edge_litert" if find_spec("ai_edge_litert") else "tflite_runtime"
_api = import_module(f"{_PACKAGE}.interpreter")


class Tflite(LocalRuntime):
    accepts = frozenset({"delegate"})
    model_format = "tflite"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        host.keep_freed_memory()
        self.version = f"{_PACKAGE.replace('_', '-')} {metadata.version(_PACKAGE)}"
        self.backend = settings.delegate or "xnnpack"
        if self.backend not in ("xnnpack", "none"):
            raise InputError(f"--delegate {self.backend} runs on a phone: add --adb SERIAL")
        if _PACKAGE == "tflite_runtime" and not np.__version__.startswith("1."):
            raise InputError("tflite-runtime crashes under NumPy 2: pip install 'numpy<2'")
        self.refuse("fp16", "TFLite computes in fp16 only on a phone's GPU or NNAPI delegate")

    def interpreter(self, task: Task) -> Any:
        resolver = "AUTO" if self.backend == "xnnpack" else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        interpreter = _api.Interpreter(
            model_content=self.model(task),
            num_threads=self.settings.threads,
            experimental_op_resolver_type=_api.OpResolverType[resolver],
        )
        for source, shape in zip(
            interpreter.get_input_details(), task.shapes.values(), strict=False
        ):
            interpreter.resize_tensor_input(source["index"], shape)
        interpreter.allocate_tensors()
        return interpreter

    def probe(self, task: Task) -> None:
        super().probe(task)
        # No public call says whether a delegate took anything.
        kernels = {op["op_name"] for op in self.interpreter(task)._get_ops_details()}
        if self.backend == "xnnpack" and "DELEGATE" not in kernels:
            raise InputError(
                f"{self.version} runs {self.settings.precision} without XNNPACK here; "
                "pass --delegate none to time its built-in kernels"
            )

    def prepare(self, task: Task) -> Run:
        interpreter = self.interpreter(task)
        for source in interpreter.get_input_details():
            data = example_input(source["shape"], source["dtype"], source["name"])
            interpreter.set_tensor(source["index"], data)
        return clocked(interpreter.invoke)
