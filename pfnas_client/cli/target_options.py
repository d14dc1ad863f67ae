"""The options that say what to measure on, and how they follow from a model or a table."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from latency_tables.errors import InputError
from latency_tables.protocol.target import Target
from pfnas_client.cli.options import read_integers

GivenOptions = dict[str, Any]
"""The options that the user set, by name, as `Settings.of` and `local_device` take them."""

SELECTING = ("runtime", "threads", "batch", "precision", "cores")
"""With a server, these options choose among the targets that its agents have offered."""

_SETTINGS: dict[str, tuple[type, str]] = {
    "runtime": (str, "onnxruntime (the default), tflite, torch or command."),
    "threads": (int, "1 by default."),
    "batch": (int, "1 by default. A latency is for the whole batch."),
    "precision": (str, "fp32 (the default), fp16 or int8."),
    "cores": (str, "Pin to these cores, as in 2,3 or 4-7."),
    "provider": (str, "onnxruntime's provider; for torch, cpu, cuda or cuda:N."),
    "cuda_graph": (bool, "torch on CUDA: replay a captured graph."),
    "tf32": (bool, "torch on CUDA: allow TF32 arithmetic."),
    "delegate": (str, "TFLite: xnnpack (the default) or none; on a phone also gpu or nnapi."),
    "adb": (str, "TFLite: the serial of the Android phone to measure on."),
    "benchmark_model": (str, "With --adb: TFLite's benchmark program, built for the phone."),
    "max_temperature": (float, "With --adb: wait while the battery is hotter (38 °C)."),
    "command": (str, "For --runtime command: a program that times {model}."),
    "model_format": (str, "For --runtime command: onnx (the default) or tflite."),
    "pattern": (str, "For --runtime command: a regular expression for each time."),
    "timeout": (float, "Seconds that one visit may take (120)."),
}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of every runtime to a command.

    The command receives those that the user set in its parameter `settings`.
    """

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in _SETTINGS}
        given = {name: value for name, value in values.items() if value is not None}
        if "cores" in given:
            given["cores"] = read_integers(given["cores"], "--cores")
        command(settings=given, **arguments)

    own = inspect.signature(command).parameters.values()
    parameters = [parameter for parameter in own if parameter.name != "settings"]
    parameters += [_parameter(name, kind, text) for name, (kind, text) in _SETTINGS.items()]
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapped


def _parameter(name: str, kind: type, text: str) -> inspect.Parameter:
    """Returns the parameter from which typer makes an option. It is None unless it is given."""
    annotation = Annotated[kind | None, typer.Option(flag(name), help=text)]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def flag(name: str) -> str:
    """Returns an option's name as it is typed, such as `--cuda-graph`."""
    return "--" + name.replace("_", "-")


def settings_for(
    models: list[Path], given: GivenOptions, remote: bool, timing_them: bool = True
) -> GivenOptions:
    """Returns the given options, with a runtime for the models' format if they name none.

    With `remote`, the server chooses the runtime. `timing_them` is false where the models only
    show which kernels to measure, so that `--precision` still has a meaning.
    """
    from latency_tables.base.disk import read_start
    from latency_tables.models.loading import format_of

    formats = {format_of(read_start(model, 8)) for model in models}
    if len(formats) > 1:
        raise InputError("give either ONNX or TFLite models: each needs its own runtime")
    if remote:
        return given
    if timing_them and given.get("precision", "fp32") != "fp32" and "delegate" not in given:
        raise InputError("--precision is for archs: a model file has its own")
    return ({"runtime": "tflite"} if formats == {"tflite"} else {}) | given


def settings_like(target: Target | None, given: GivenOptions, remote: bool) -> GivenOptions:
    """Returns the options that open a table's target again, overridden by the given ones.

    With `remote`, these are only the options that select one of a server's targets.
    """
    if target is None:
        return given
    stored = target.settings()
    selecting = {name: stored[name] for name in SELECTING if stored[name] is not None}
    if remote or given.get("runtime", target.runtime) != target.runtime:
        return selecting | given
    lacking = [flag(name) for name in target.abilities.private_options if name not in given]
    if lacking:
        raise InputError(
            f"this table was measured on {target.hardware}: "
            f"add {' and '.join(lacking)}, or --server"
        )
    return selecting | target.abilities.options | given
