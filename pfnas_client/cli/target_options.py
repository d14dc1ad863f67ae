"""The options that say what to measure on, and how they follow from a model or a table."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from device_agents.options import OptionField, flag, option_fields
from device_agents.runtimes import default_runtime, find_runtime, runtime_classes, runtime_names
from device_agents.settings import Settings
from latency_tables.errors import InputError, listing
from latency_tables.protocol.target import Target
from pfnas_client.cli.options import read_integers

GivenOptions = dict[str, Any]
"""The options that the user set, by name, as `Settings.of` and `local_device` take them."""

SELECTING = ("runtime", "threads", "batch", "precision", "cores")
"""With a server, these options choose among the targets that its agents have offered."""


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of every runtime to a command.

    The command receives those that the user set in its parameter `settings`.
    """
    added = _parameters()

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        values = {parameter.name: arguments.pop(parameter.name) for parameter in added}
        given = {name: value for name, value in values.items() if value is not None}
        if "cores" in given:
            given["cores"] = read_integers(given["cores"], "--cores")
        command(settings=given, **arguments)

    own = inspect.signature(command).parameters.values()
    parameters = [parameter for parameter in own if parameter.name != "settings"] + added
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapped


def _parameters() -> list[inspect.Parameter]:
    """Returns a parameter for each common option, and for each option that any runtime declares."""
    fields = option_fields(Settings)
    helps = {name: [_help(field)] for name, field in fields.items()}
    helps["runtime"].append(f"There are {listing(runtime_names())}.")
    for runtime in runtime_classes():
        for name, field in option_fields(runtime.Options).items():
            fields.setdefault(name, field)
            helps.setdefault(name, []).append(f"For {runtime.label()}: {_help(field)}")
    return [_parameter(field, " ".join(helps[name])) for name, field in fields.items()]


def _help(field: OptionField) -> str:
    return f"{field.option.help} Default: {field.default}." if field.default else field.option.help


def _parameter(field: OptionField, help_text: str) -> inspect.Parameter:
    """Returns the parameter from which typer makes an option. It is None unless it is given."""
    # Anything but a switch or a number is read as text, and checked by whoever declared it.
    types = (field.value_type, *get_args(field.value_type))
    value_type = next((each for each in types if each in (bool, int, float)), str)
    annotation: Any = Annotated[value_type | None, typer.Option(flag(field.name), help=help_text)]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def settings_for(
    models: list[Path], given: GivenOptions, remote: bool, timing_them: bool = True
) -> GivenOptions:
    """Returns the given options, with a runtime that is set to run the models' format.

    With `remote`, the server chooses the runtime. `timing_them` is false where the models only
    show which kernels to measure, so that `--precision` still has a meaning.
    """
    from latency_tables.base.disk import read_start
    from latency_tables.models.loading import format_of

    formats = {format_of(read_start(model, 8)) for model in models}
    if len(formats) > 1:
        raise InputError("give either ONNX or TFLite models: each needs its own runtime")
    if remote or not formats:
        return given
    (model_format,) = formats
    chosen = {"runtime": default_runtime(model_format)} | given
    settings = Settings.of(**chosen)
    runtime = find_runtime(settings)
    if timing_them and settings.precision not in ("fp32", *runtime.casts_models_to):
        raise InputError("--precision is for archs: a model file has its own")
    if "model_format" in option_fields(runtime.Options):
        chosen.setdefault("model_format", model_format)
    return chosen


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
