"""Options that several commands share, and how their values are read."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latency_tables.errors import InputError, excerpt

if TYPE_CHECKING:
    from latency_tables.spaces.choices import Encoded
    from latency_tables.spaces.space import Arch, Space

SpaceName = Annotated[
    str,
    typer.Argument(metavar="SPACE", help="A name from `latlab spaces`, or your own .yaml or .py."),
]
ForSpace = Annotated[
    str | None, typer.Option("--space", help="With a kernel table: the space of the archs.")
]
Shape = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[NAME=]1x3x224x224", help="A model's open dimensions. Repeat it by input."
    ),
]
PerOp = Annotated[bool, typer.Option("--per-op", help="Also show where the time goes.")]
TableName = Annotated[
    str, typer.Argument(metavar="TABLE", help="A file, or an id from `latlab tables`.")
]
Archs = Annotated[
    list[str] | None, typer.Argument(metavar="[ARCH]...", help="Text, or an OFA dict.")
]
ArchFile = Annotated[
    Path | None, typer.Option("--file", help="Archs: one a line, CSV, JSON or JSON Lines.")
]
Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write it.")]
Force = Annotated[
    bool, typer.Option("--force", help="Overwrite files that are not latlab's own earlier output.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Resolutions = Annotated[
    str | None, typer.Option(metavar="LIST", help="As in 160,224 or 128:224:4.")
]
Report = Annotated[
    Path | None, typer.Option(help="Also draw the table's error and costs (.png, .svg, .pdf).")
]
Server = Annotated[
    str | None, typer.Option(metavar="URL", envvar="LATLAB_SERVER", help="A latlab server.")
]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="One of the server's devices.")]
Database = Annotated[
    str | None,
    typer.Option(
        "--db", metavar="URL", envvar="LATLAB_DB", help="An SQLite file or a postgresql:// URL."
    ),
]

Folder = Annotated[Path, typer.Option("--output", "-o", help="The folder for the results.")]
Seed = Annotated[
    int, typer.Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")
]
AccuracyColumn = Annotated[str | None, typer.Option(help="In a file, if its name is unusual.")]
Data = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="For supernet: images, if not those it was trained on."),
]
TrainSteps = Annotated[
    int, typer.Option(min=1, help="For train: batches of 64 images for each net.")
]
TrainOn = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]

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
    """Gives a command an agent's options. It gets those the user set as `settings`."""

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in _SETTINGS}
        given["cores"] = given["cores"] and read_integers(given["cores"], "--cores")
        command(settings={name: v for name, v in given.items() if v is not None}, **arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None, typer.Option(f"--{name.replace('_', '-')}", help=text)
            ],
        )
        for name, (kind, text) in _SETTINGS.items()
    ]
    wrapped.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {p.name: p.annotation for p in own + added}
    return wrapped


def read_integers(text: str, option: str) -> list[int]:
    values: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,4})(?:[:-](\d{1,4})(?::([1-9]\d{0,3}))?)?\s*", part)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise InputError(f"{option} {excerpt(text)}: write numbers as A,B or FROM:TO:STEP")
        values += range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
    return values


def read_resolutions(text: str | None) -> list[int] | None:
    return None if text is None else read_integers(text, "--resolutions")


def read_arch(space: "Space", given: str) -> "Arch":
    """One arch, or a search's file of one."""
    from latency_tables.exchange.records import read_records

    if given.lower().endswith(".json"):
        return space.decode(read_records(Path(given), space).nets)[0]
    return space.parse(given)


def read_models(given: list[str], file: Path | None, shapes: list[str] | None) -> list[Path]:
    """The arguments as model files, or none if they are a space and its archs."""
    from latency_tables.models.loading import is_model_path
    from latency_tables.spaces.loading import is_space_file

    models = [text for text in given if is_model_path(text)]
    if models and (file or len(models) < len(given)):
        raise InputError("give either model files or archs, not both")
    for text in given if not models else ():
        if re.fullmatch(r"[^@:,{]+\.[a-z]\w{1,7}", text) and not (
            is_space_file(text) or Path(text).exists()
        ):
            raise InputError(f"there is no file {text}")
    if shapes and not models:
        raise InputError("--shape is for an .onnx or .tflite file")
    return list(map(Path, models))


def read_archs(
    space: "Space", archs: list[str] | None, file: Path | None
) -> tuple["Encoded", list[str]]:
    """Those on the command line, then those in the file, with where each came from."""
    import numpy as np

    from latency_tables.exchange.records import read_records

    if not archs and not file:
        raise InputError("give an arch or --file; `latlab sample SPACE` prints some")
    for name in (arch for arch in archs or [] if len(arch) < 200 and Path(arch).is_file()):
        raise InputError(f"{name} is a file: pass archs with --file; a model is .onnx or .tflite")
    places = [f"arch {at}" for at, _ in enumerate(archs or [], 1)]
    nets = space.encode(archs or [], places)
    if file is None:
        return nets, places
    records = read_records(file, space)
    return np.vstack([nets, records.nets]), [*places, *records.places]
