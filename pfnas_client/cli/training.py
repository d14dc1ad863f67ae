"""The `train` command."""

from pathlib import Path
from typing import Annotated

import typer

from latency_tables.base.extras import require
from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import open_space


def train(
    space: o.SpaceName,
    data: Annotated[Path, typer.Option(metavar="DIR", help="Images, in a folder for each class.")],
    output: o.Folder = Path("trained"),
    arch: Annotated[
        str | None,
        typer.Option(
            help="Train and export this net, not the supernet. An arch, or a winner's file."
        ),
    ] = None,
    epochs: Annotated[float, typer.Option(min=0, max=100_000, help="Passes over the images.")] = 30,
    minutes: Annotated[
        float | None,
        typer.Option(min=0.001, max=1e6, help="Train this long, in the place of --epochs."),
    ] = None,
    batch: Annotated[int, typer.Option(min=2, max=4096, help="Images in a step.")] = 128,
    start_from: Annotated[
        str | None, typer.Option("--from", help="A checkpoint, ours or Once-for-All's.")
    ] = None,
    resolutions: o.Resolutions = None,
    train_on: o.TrainOn = "cpu",
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
) -> None:
    """Train a supernet, or one arch, on an image folder.

    After an interruption, the same command resumes.
    """
    require("torch", "training")
    from pfnas_client.training import run

    family = open_space(space).at(o.read_resolutions(resolutions))
    chosen = o.read_arch(family, arch) if arch else None
    schedule = run.Schedule(epochs, minutes, batch, seed, start_from)
    with out.progress_bar("Training") as show:
        result = run.train(family, data, output, chosen, schedule, train_on, show)
    scores = ", ".join(
        f"{key.replace('_', ' ')} {value:.2f}%"
        for key, value in result.items()
        if key.endswith("accuracy")
    )
    out.emit(
        result,
        as_json,
        f"Wrote {output}: after {result['epochs']:g} epochs, "
        f"{scores} on the {result['scored_on']} images",
    )
