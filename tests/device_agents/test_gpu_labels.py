"""GPUs and onnxruntime's other providers, on stand-ins for CUDA, NVML and the providers."""

import ctypes
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import pytest

from device_agents import host
from device_agents.runtimes import onnx_runtime, open_runtime
from device_agents.runtimes.onnx_providers import choose_provider
from device_agents.runtimes.pytorch import wheel_advice
from device_agents.runtimes.task import Task
from device_agents.settings import Settings
from latency_tables.errors import InputError, MeasurementError
from pfnas_client.cli.target_options import settings_like
from tests.support import models

TITAN = SimpleNamespace(id=f"GPU-{UUID(int=1)}", name="TITAN X", capability=(5, 2), parent=None)
H100 = SimpleNamespace(id=f"GPU-{UUID(int=2)}", name="H100", capability=(9, 0), parent=None)
SLICE = SimpleNamespace(id=f"MIG-{UUID(int=3)}", name="H100 MIG 1g.10gb", parent=H100)
DEVICES = {"0": TITAN, "1": H100, SLICE.id: SLICE}
PROVIDERS = [
    f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "OpenVINO", "CoreML", "QNN", "CPU")
]


class CudaDriver:
    """It numbers the devices that CUDA_VISIBLE_DEVICES lists, and each call returns a status."""

    def __init__(self, library):
        names = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        self._visible = [DEVICES[name] for name in names]

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, device, index):
        device.contents.value = index
        return 0 if index < len(self._visible) else 101

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.raw = UUID(self._visible[device.value].id[4:]).bytes
        return 0


class Nvml:
    """It sees every card, and has no sensors on a MIG slice."""

    NVMLError = LookupError
    NVML_CLOCK_SM, NVML_CLOCK_MEM, NVML_TEMPERATURE_GPU = 1, 2, 0

    def __getattr__(self, call):
        def sensor(value):
            return lambda device, *_: {None: value}[device.parent and "not supported"]

        return {
            "nvmlInit": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "580.1",
            "nvmlDeviceGetHandleByUUID": {each.id: each for each in DEVICES.values()}.__getitem__,
            "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda device: device.parent,
            "nvmlDeviceGetName": lambda device: device.name,
            "nvmlDeviceGetCudaComputeCapability": lambda device: device.capability,
            "nvmlDeviceGetCurrentClocksEventReasons": sensor(0),
            "nvmlDeviceGetClockInfo": sensor(1980),
            "nvmlDeviceGetTemperature": sensor(41),
            "nvmlDeviceGetComputeRunningProcesses": sensor([]),
        }.get(call)


def gpu_build_of(real, on_cpu):
    """Returns an onnxruntime whose providers compute on the CPU, and leave `on_cpu` ops to it."""

    class Session(real.InferenceSession):
        def __init__(self, content, options, providers, enable_fallback):
            ((self._provider, library.last_options),) = providers
            profiling = real.SessionOptions()
            profiling.enable_profiling = options.enable_profiling
            profiling.profile_file_prefix = options.profile_file_prefix
            super().__init__(content, profiling)

        def get_providers(self):
            return [self._provider, "CPUExecutionProvider"]

        def io_binding(self):
            binding = super().io_binding()
            bind_output = binding.bind_output
            binding.bind_output = lambda name, *device: bind_output(name)
            return binding

        def end_profiling(self):
            path = Path(super().end_profiling())
            events = json.loads(path.read_text())
            for event in events:
                if event["args"].get("op_name") not in on_cpu:
                    event["args"]["provider"] = self._provider
            path.write_text(json.dumps(events))
            return path

    def to_device(values, device, number):
        library.last_device = device, number
        return real.OrtValue.ortvalue_from_numpy(values)

    library = SimpleNamespace(
        __version__=real.__version__,
        get_available_providers=lambda: PROVIDERS,
        SessionOptions=real.SessionOptions,
        InferenceSession=Session,
        OrtValue=SimpleNamespace(ortvalue_from_numpy=to_device),
    )
    return library


@pytest.fixture
def machine(monkeypatch):
    """A machine with two cards. `on_cpu` holds the ops that its providers lack."""
    on_cpu = {"Shape", "Concat"}
    library = gpu_build_of(onnx_runtime.import_onnxruntime(), on_cpu)
    monkeypatch.setattr(onnx_runtime, "import_onnxruntime", lambda: library)
    monkeypatch.setattr(host, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(ctypes, "CDLL", CudaDriver)
    monkeypatch.setitem(sys.modules, "pynvml", Nvml())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    return SimpleNamespace(library=library, on_cpu=on_cpu)


def opened(**options):
    return open_runtime(Settings.of(**options))


def tagging():
    return Task(content=models.tagger().SerializeToString(), shapes={"ids": [1, 8], "mask": [1, 8]})


@pytest.mark.parametrize(
    ("visible", "provider", "card"),
    [
        ("0,1", "cuda", TITAN),
        ("1", "cuda", H100),
        ("1,0", "cuda:1", TITAN),
        (SLICE.id, "cuda", SLICE),
    ],
)
def test_the_card_that_is_named_is_the_one_that_cuda_uses(
    machine, monkeypatch, visible, provider, card
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    runtime = opened(provider=provider)
    assert runtime.target().hardware.startswith(f"{card.name} with ")
    assert runtime.conditions()["gpu_celsius"] == 41


def test_a_target_is_opened_again_on_its_own_card(machine):
    target = opened(provider="cuda:1").target()
    again = opened(**settings_like(target, {}, remote=False))
    again.probe(tagging())
    assert again.target() == target and target.hardware.startswith("H100")
    assert machine.library.last_options["device_id"] == "1"
    assert machine.library.last_device == ("cuda", 1)


def test_tf32_is_off_unless_it_is_asked_for_and_makes_another_target(machine):
    exact = opened(provider="cuda:1")
    exact.probe(tagging())
    assert machine.library.last_options["use_tf32"] == os.environ["NVIDIA_TF32_OVERRIDE"] == "0"
    assert exact.target().id != opened(provider="cuda:1", tf32=True).target().id
    assert "NVIDIA_TF32_OVERRIDE" not in os.environ


def test_only_shape_ops_may_be_left_to_the_cpu(machine):
    runtime = opened(provider="cuda")
    runtime.probe(tagging())
    assert runtime.conditions()["shape_ops_on_cpu"] == 2
    machine.on_cpu.add("Sin")
    with pytest.raises(MeasurementError, match="would leave Sin to the CPU"):
        runtime.probe(tagging())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"provider": "cuda:2"}, "CUDA finds no GPU 2"),
        ({"provider": "cuda", "tf32": True}, "Ampere card or newer, and this is a TITAN X"),
        ({"tf32": True}, "--tf32 needs --provider cuda"),
        ({"provider": "openvino:1"}, "only cuda and tensorrt"),
        ({"provider": "openvino", "precision": "fp16"}, "would compute in fp32"),
        ({"provider": "qnn"}, "cannot set the precision and the threads of QNN"),
    ],
)
def test_what_could_not_be_labelled_truly_is_refused(machine, options, message):
    with pytest.raises(InputError, match=message):
        opened(**options)


@pytest.mark.parametrize(
    ("provider", "settings", "expected"),
    [
        ("OpenVINOExecutionProvider", {"threads": 2}, {"num_of_threads": "2", "precision": "FP32"}),
        ("coreml", {}, {"ModelFormat": "MLProgram"}),
        ("tensorrt", {"precision": "fp16"}, {"trt_fp16_enable": "True"}),
    ],
)
def test_a_provider_is_held_to_the_targets_threads_and_precision(provider, settings, expected):
    chosen = choose_provider(provider, PROVIDERS, Settings.of(**settings), allows_tf32=False)
    assert expected.items() <= chosen.options.items()


def test_cuda_without_nvmls_package_says_what_to_install(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(InputError, match="pip install nvidia-ml-py"):
        opened(provider="cuda")


def test_an_old_card_is_told_to_replace_its_wheel():
    assert "--force-reinstall 'torch<2.15'" in wheel_advice((5, 2))
    assert "cu126" in wheel_advice((6, 1)) and "cu126" not in wheel_advice((12, 0))
