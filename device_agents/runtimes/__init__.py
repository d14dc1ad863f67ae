"""The runtimes, each loaded by name on first use."""

from importlib import import_module

from device_agents.runtimes.base import Runtime
from device_agents.settings import Settings
from latency_tables.base.extras import missing
from latency_tables.errors import InputError, listing

# name: (module, class, the extra that installs what it needs)
RUNTIMES = {
    "onnxruntime": ("onnx_runtime", "OnnxRuntime", None),
    "tflite": ("tflite", "Tflite", "tflite"),
    "torch": ("pytorch", "Torch", "torch"),
    "command": ("command", "Command", None),
}
_OVER_ADB = ("android", "Android", "tflite")


def open_runtime(settings: Settings) -> Runtime:
    if settings.runtime not in RUNTIMES:
        raise InputError(f"unknown runtime {settings.runtime!r}; there are {listing(RUNTIMES)}")
    on_phone = settings.runtime == "tflite" and settings.adb
    module, name, extra = _OVER_ADB if on_phone else RUNTIMES[settings.runtime]
    try:
        kind: type[Runtime] = getattr(import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        if extra:
            raise missing(extra, f"--runtime {settings.runtime}") from error
        raise InputError(f"--runtime {settings.runtime} needs: pip install {error.name}") from error
    for option in sorted(settings.special() - kind.accepts):
        where = " on a phone" if on_phone else ""
        raise InputError(
            f"--{option.replace('_', '-')} does not apply to --runtime {settings.runtime}{where}"
        )
    return kind(settings)
