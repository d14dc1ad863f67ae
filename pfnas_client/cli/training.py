"""The command `train`."""

from pathlib import Path
from typing import Annotated

import typer

from latency_tables.base.extras import require
from latency_tables.errors import InputError
from pfnas_client.cli import options
from pfnas_client.cli.connecting import open_space
from pfnas_client.cli.output import emit, progress_bar, reserve_stdout
from pfnas_client.cli.search_options import named_files


def train(
    space: options.SpaceName,
    data: Annotated[Path, typer.Option(metavar="DIR", help="Images, in a folder for each class.")],
    output: options.Folder = Path("trained"),
    arch: Annotated[
        str | None,
        typer.Option(
            help="Train and export this net, not the supernet. An arch, or a winner's file."
        ),
    ] = None,
    epochs: Annotated[
        float | None,
        typer.Option(min=0, max=100_000, help="Passes over the images. Default: 30."),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(min=0.001, max=1e6, help="Train this long, in the place of --epochs."),
    ] = None,
    batch: Annotated[int, typer.Option(min=2, max=4096, help="Images in a step.")] = 128,
    start_from: Annotated[
        str | None, typer.Option("--from", help="A checkpoint, ours or Once-for-All's.")
    ] = None,
    resolutions: options.Resolutions = None,
    train_on: options.TrainOn = "cpu",
    seed: options.Seed = 0,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Train a supernet, or one arch, on an image folder.

    After an interruption, the same command resumes.
    """
    if epochs is not None and minutes is not None:
        raise InputError("give either --epochs or --minutes, not both")
    require("torch", "training")
    from pfnas_client.training import requirements, run

    reserve_stdout()
    pixels = options.read_resolutions(resolutions)
    trained = open_space(space).at(pixels)
    requirements.require_image_classifier(trained)
    chosen = options.read_arch(trained, arch) if arch else None
    if chosen and pixels and chosen.resolution not in pixels:
        raise InputError(
            f"the arch is at {chosen.resolution} px, and --resolutions is for a supernet; "
            "give the arch another resolution after an @"
        )
    epochs = run.Schedule.epochs if epochs is None else epochs
    schedule = run.Schedule(epochs, minutes, batch, seed, start_from)
    arch_file = arch if arch and arch.lower().endswith(".json") else None
    inputs = tuple(named_files(space, arch_file))
    with progress_bar("Training") as show:
        result = run.train(
            trained, data, output, chosen, schedule, train_on, show, force=force, inputs=inputs
        )
    scores = ", ".join(
        f"{key.replace('_', ' ')} {value:.2f}%"
        for key, value in result.items()
        if key.endswith("accuracy")
    )
    summary = f"after {result['epochs']:g} epochs, {scores} on the {result['scored_on']} images"
    emit(result, as_json, f"Wrote {output}: {summary}")
