"""The runtimes. Each declares itself in its own file, and has one line in `RUNTIMES`.

The command line reads the declarations to show its help, which must be quick. So a runtime's file
imports its library, NumPy and pydantic only inside functions. See docs/adding-a-runtime.md.
"""

from pkgutil import resolve_name

from device_agents.runtimes.base import Runtime
from device_agents.settings import Settings
from latency_tables.base.extras import missing
from latency_tables.errors import InputError, listing

# The first one that runs a model format is the default for files of that format.
RUNTIMES = (
    "device_agents.runtimes.onnx_runtime:OnnxRuntime",
    "device_agents.runtimes.tflite:Tflite",
    "device_agents.runtimes.android:Android",
    "device_agents.runtimes.pytorch:Torch",
    "device_agents.runtimes.openvino:OpenVino",
    "device_agents.runtimes.command:Command",
)


def runtime_classes() -> list[type[Runtime]]:
    """Returns the class of every runtime, without loading any runtime's library."""
    return [resolve_name(place) for place in RUNTIMES]


def runtime_names() -> list[str]:
    """Returns the values that `--runtime` takes."""
    return list(dict.fromkeys(runtime.name for runtime in runtime_classes()))


def default_runtime(model_format: str) -> str:
    """Returns the name of the runtime for files of a format, unless the user names another."""
    return next(each.name for each in runtime_classes() if each.model_format == model_format)


def find_runtime(settings: Settings) -> type[Runtime]:
    """Returns the class that the settings ask for."""
    named = [runtime for runtime in runtime_classes() if runtime.name == settings.runtime]
    if not named:
        raise InputError(
            f"unknown runtime {settings.runtime!r}; there are {listing(runtime_names())}"
        )
    selected = [runtime for runtime in named if runtime.selected_by in settings.runtime_options]
    return (selected or named)[0]


def open_runtime(settings: Settings) -> Runtime:
    """Loads the runtime that the settings ask for, or says what must be installed first."""
    runtime_class = find_runtime(settings)
    try:
        return runtime_class(settings)
    except ModuleNotFoundError as error:
        if runtime_class.extra:
            raise missing(runtime_class.extra, f"--runtime {settings.runtime}") from error
        raise InputError(f"--runtime {settings.runtime} needs: pip install {error.name}") from error
