"""How each of onnxruntime's providers is made to compute as its target says.

Left alone, several do not: CUDA uses TF32 for fp32, OpenVINO's provider ignores the session's
threads, and Core ML's default format computes in fp16. An unknown provider is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from device_agents.settings import Settings
from latency_tables.errors import InputError, listing

_SUFFIX = "ExecutionProvider"
CPU = "CPUExecutionProvider"
_CUDA, _TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_OPENVINO, _XNNPACK = "OpenVINOExecutionProvider", "XnnpackExecutionProvider"
_CORE_ML = "CoreMLExecutionProvider"


@dataclass(frozen=True)
class Provider:
    """A provider, with the options that it is to be given."""

    name: str
    options: dict[str, str]
    """The options that change its timings, which are therefore part of the target."""
    cuda_device: int | None = None
    """CUDA's number for the card, if it runs on one."""

    def session_options(self) -> dict[str, str]:
        """Returns all the options that a session passes to it."""
        if self.cuda_device is None:
            return self.options
        return self.options | {"device_id": str(self.cuda_device)}


def choose_provider(
    wanted: str, available: Sequence[str], settings: Settings, allows_tf32: bool
) -> Provider:
    """Returns the provider for a value of `--provider`, such as `cpu` or `cuda:1`."""
    by_short_name = {name.removesuffix(_SUFFIX).lower(): name for name in available}
    parts = re.fullmatch(rf"([a-z0-9]+?)(?:{_SUFFIX.lower()})?(?::(\d+))?", wanted.lower())
    if parts is None or parts[1] not in by_short_name:
        raise InputError(f"--provider {wanted}: this onnxruntime has {listing(by_short_name)}")
    name, device = by_short_name[parts[1]], parts[2]
    options = _options_for(name, settings, allows_tf32)
    if name in (_CUDA, _TENSORRT):
        return Provider(name, options, cuda_device=int(device or 0))
    if device:
        raise InputError(f"--provider {wanted}: only cuda and tensorrt take a card's number")
    if allows_tf32:
        raise InputError("--tf32 needs --provider cuda or tensorrt")
    if settings.precision == "fp16" and name != _CORE_ML:
        raise InputError(f"--precision fp16: onnxruntime's {name} would compute in fp32")
    return Provider(name, options)


def _options_for(name: str, settings: Settings, allows_tf32: bool) -> dict[str, str]:
    """Returns the options that hold a provider to the settings' precision and threads."""
    threads = str(settings.threads)
    known: dict[str, dict[str, str]] = {
        CPU: {},
        _CUDA: {"use_tf32": str(int(allows_tf32))},
        _TENSORRT: {
            "trt_fp16_enable": str(settings.precision == "fp16"),
            "trt_int8_enable": str(settings.precision == "int8"),
        },
        _OPENVINO: {
            "device_type": "CPU",
            "precision": "FP32",
            "num_of_threads": threads,
            "num_streams": "1",
        },
        _XNNPACK: {"intra_op_num_threads": threads},
        _CORE_ML: {"ModelFormat": "MLProgram", "MLComputeUnits": "ALL"},
    }
    if name not in known:
        raise InputError(
            f"latlab cannot set the precision and the threads of {name}, so it could not label "
            "its timings; time it with a program of your own, through --runtime command"
        )
    return known[name]
