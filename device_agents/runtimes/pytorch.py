"""torch on the CPU or on CUDA, eager or as a CUDA graph."""

import re

import torch

from device_agents import host
from device_agents.runtimes.base import LocalRuntime, Task, example_input
from device_agents.runtimes.nvml import Card
from device_agents.settings import Settings
from device_agents.timing import Effort, Run, clocked
from latency_tables.errors import InputError
from latency_tables.lowering.to_torch import to_torch_folded
from latency_tables.protocol.messages import Readings

_OLDEST_IN_CUDA_12_8 = (7, 0)


class Torch(LocalRuntime):
    accepts = frozenset({"provider", "cuda_graph", "tf32"})

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        provider = (settings.provider or "cpu").lower()
        if not re.fullmatch(r"cpu|cuda(:\d+)?", provider):
            raise InputError(f"--provider {settings.provider}: torch takes cpu, cuda or cuda:N")
        self.refuse("int8", "it is measured on onnxruntime and TFLite only")
        # Otherwise page faults, which depend on what was freed before, move a net by a tenth.
        host.keep_freed_memory()
        torch.set_num_threads(settings.threads)
        torch.set_flush_denormal(True)
        torch.set_grad_enabled(False)
        self.version = str(torch.__version__)
        self._device = torch.device(provider)
        self._dtype = torch.float16 if settings.precision == "fp16" else torch.float32
        self._card: Card | None = None
        self.on_cpu = provider == "cpu"
        if self.on_cpu:
            self.backend = "cpu"
            self.refuse("fp16", "torch has it on CUDA only: add --provider cuda")
            if settings.cuda_graph or settings.tf32:
                raise InputError("--cuda-graph and --tf32 need --provider cuda")
        else:
            self._start_cuda()

    def _start_cuda(self) -> None:
        index, settings = self._device.index or 0, self.settings
        if index >= torch.cuda.device_count():
            why = "it has no CUDA support" if torch.version.cuda is None else "check nvidia-smi"
            raise InputError(f"torch {self.version} finds no GPU {index} ({why})")
        torch.cuda.set_device(index)
        gpu = torch.cuda.get_device_properties(index)
        if settings.tf32 and gpu.major < 8:
            raise InputError(f"--tf32 needs an Ampere card or newer, and this is a {gpu.name}")
        self._card = Card(f"GPU-{gpu.uuid}")
        # At batch 1 the host's launch rate sets the pace, so it is part of the target.
        self.hardware = f"{gpu.name} with {self.hardware}"
        self.backend = "cuda-graph" if settings.cuda_graph else "cuda-eager"
        self.effort = Effort(warmup_runs=3, warmup_ms=10, runs=5, run_ms=10)
        torch.backends.cudnn.benchmark = False  # tuning every new shape would take the whole build
        try:
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = settings.tf32
            ones = torch.ones(1, 8, 8, 8, device=self._device, dtype=self._dtype)
            torch.nn.functional.conv2d(ones, ones).item()
            cudnn = str(torch.backends.cudnn.version())
        except RuntimeError as error:
            raise InputError(wheel_advice(gpu.name, (gpu.major, gpu.minor), error)) from error
        self.details = {
            "tf32": settings.tf32,
            "cudnn": cudnn,
            "cudnn_benchmark": False,
            "cuda": str(torch.version.cuda),
            "driver": self._card.driver,
            "caches": "warm",
        }

    def prepare(self, task: Task) -> Run:
        model = to_torch_folded(task.network).to(self._device, self._dtype)
        data = example_input((self.settings.batch, *task.network.input), "float32")
        x = torch.tensor(data, device=self._device, dtype=self._dtype)
        if not self._card:
            return clocked(lambda: model(x))
        graph = _capture(model, x) if self.settings.cuda_graph else None
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def run() -> float:
            torch.cuda.synchronize()
            start.record()
            if graph:
                graph.replay()
            else:
                model(x)
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end))

        return run

    def hindrance(self) -> str | None:
        return self._card.slowdown() if self._card else None

    def conditions(self) -> Readings:
        return super().conditions() | (self._card.readings() if self._card else {})


def _capture(model: torch.nn.Module, x: torch.Tensor) -> "torch.cuda.CUDAGraph":
    # Libraries set themselves up on a first call, which must happen outside the capture.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model(x)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(x)
    return graph


def wheel_advice(card: str, capability: tuple[int, int], error: Exception) -> str:
    problem = f"torch {torch.__version__} cannot run a convolution on the {card}: {error}"
    if capability < _OLDEST_IN_CUDA_12_8:
        return (
            f"{problem}\nMaxwell and Pascal cards need a CUDA 12.6 build of torch 2.14 or older: "
            "pip install 'torch<2.15' --index-url https://download.pytorch.org/whl/cu126"
        )
    return f"{problem}\nInstall a build for compute capability {capability[0]}.{capability[1]}."
