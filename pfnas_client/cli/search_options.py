"""What the commands `search pfnas` and `search cnas` share."""

from pathlib import Path
from typing import TYPE_CHECKING

from latency_tables.errors import InputError
from pfnas_client.cli.inputs import space_files

if TYPE_CHECKING:
    from pfnas_client.search.sources import SourceOptions


def refuse_unused(flag: str, is_given: bool, is_used: bool, needs: str) -> None:
    """Raises an InputError for an option that was given, and that would have no effect."""
    if is_given and not is_used:
        raise InputError(f"{flag} would have no effect here: it goes with {needs}")


def check_source_options(
    accuracy: str | None, options: "SourceOptions", *, has_triplets: bool, has_cluster: bool
) -> None:
    """Refuses the options that this kind of accuracy source does not take."""
    from pfnas_client.search.sources import DEFAULT_TRAIN_STEPS, source_kind

    kind = source_kind(accuracy) if accuracy else None
    reads_file = has_triplets or kind == "file"
    # On a cluster, --train-on also reserves a GPU for a user's own function.
    picks_hardware = has_cluster or kind in ("train", "supernet")
    has_steps = options.train_steps != DEFAULT_TRAIN_STEPS
    refuse_unused("--accuracy-column", bool(options.column), reads_file, "a file of accuracies")
    refuse_unused("--data", bool(options.data), kind == "supernet", "--accuracy supernet:PATH")
    refuse_unused("--train-steps", has_steps, kind == "train", "--accuracy train:DIR")
    refuse_unused(
        "--train-on", options.provider != "cpu", picks_hardware, "train:DIR or supernet:PATH"
    )


def named_files(*arguments: str | Path | None) -> list[Path]:
    """Returns the paths that arguments may stand for. A space's file may be followed by rules."""
    return [path for argument in arguments if argument for path in space_files(str(argument))]
