"""Opens the accuracy source that a user names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from latency_tables.base.arrays import Floats
from latency_tables.base.extras import require
from latency_tables.base.identifiers import digest
from latency_tables.errors import InputError, excerpt, listing
from latency_tables.exchange.records import Records, read_records
from latency_tables.spaces.space import Space
from pfnas_client.results_folder import file_sha256
from pfnas_client.search import SOURCES
from pfnas_client.search.accuracy import Accuracy
from pfnas_client.search.function_accuracy import (
    AccuracyFunction,
    CallableAccuracy,
    ImageAccuracy,
    import_accuracy,
)

AccuracySource = str | Path | AccuracyFunction
"""One of `SOURCES`, or a function."""

SourceKind = Literal["callable", "train", "supernet", "ofa", "function", "file"]

MIN_MEASURED_NETS = 20
DEFAULT_TRAIN_STEPS = 200

_ACCURACY_COLUMN = re.compile(
    r"(.*\.)?((val|test)[ _-]?)?(acc(uracy)?|top[ _-]?1([ _-]?acc(uracy)?)?)( ?\(%\))?"
)


@dataclass(frozen=True)
class SourceOptions:
    """The options that some kinds of source take."""

    column: str | None = None
    """The accuracy's column in a file."""
    data: str | None = None
    """The images for `supernet:`, if they are not where it was trained."""
    train_steps: int = DEFAULT_TRAIN_STEPS
    """For `train:`, the batches that each net is trained on."""
    provider: str = "cpu"
    """Where `train:` and `supernet:` run."""


def source_kind(source: AccuracySource) -> SourceKind:
    """Says which kind of source this is, without opening it."""
    if callable(source):
        return "callable"
    prefix, _, rest = str(source).partition(":")
    # `train:top1` is the user's function if there is a train.py, and no folder of that name.
    names_function = (
        rest.isidentifier() and Path(f"{prefix}.py").is_file() and not Path(rest).exists()
    )
    if prefix in ("train", "supernet") and rest and not names_function:
        return "train" if prefix == "train" else "supernet"
    if prefix == "ofa":
        return "ofa"
    if re.fullmatch(r"[\w.]+:\w+", str(source)) and not Path(source).exists():
        return "function"
    return "file"


def open_accuracy(
    source: AccuracySource | Accuracy, space: Space, options: SourceOptions | None = None
) -> Accuracy:
    """Returns a source that is ready to score nets of the space. An open one is passed through."""
    if isinstance(source, Accuracy):
        return source
    if callable(source):
        return CallableAccuracy(space, source)
    options, kind = options or SourceOptions(), source_kind(source)
    prefix, _, rest = str(source).partition(":")
    if kind in ("train", "supernet"):
        return _open_images(kind, Path(rest).expanduser(), space, options)
    if kind == "ofa":
        return _open_ofa_predictor(Path(rest).expanduser() if rest else None, space)
    if kind == "function":
        return import_accuracy(space, prefix, rest)
    if not Path(source).exists():
        raise InputError(f"the accuracy source {excerpt(str(source))} is no file; give {SOURCES}")
    return fit_accuracy(read_records(Path(source), space), space, options.column)


def fit_accuracy(records: Records, space: Space, column: str | None) -> Accuracy:
    """Returns a predictor that is fitted to the accuracies in a file."""
    from pfnas_client.search.ridge_predictor import RidgePredictor

    accuracies = read_accuracies(records, column)
    if len(accuracies) < MIN_MEASURED_NETS:
        raise InputError(
            f"{records.path} has {len(accuracies)} nets; a fit needs {MIN_MEASURED_NETS}"
        )
    lowest, highest = records.nets[:, -1].min(), records.nets[:, -1].max()
    outside = [pixels for pixels in space.resolutions if not lowest <= pixels <= highest]
    if outside:
        raise InputError(
            f"{records.path} has accuracies from {lowest} to {highest} px, which say "
            f"nothing of {listing(outside)}; narrow the search with --resolutions"
        )
    predictor = RidgePredictor(space, records.nets, accuracies)
    parts = {"the file of accuracies": digest([records.nets.tolist(), accuracies.tolist()])}
    return Accuracy(space, predictor, cheap=True, parts=parts, inputs=(records.path,))


def read_accuracies(records: Records, column: str | None) -> Floats:
    """Returns the column of that name, or else the one column with a usual name for accuracy."""
    found = [column] if column else list(filter(_ACCURACY_COLUMN.fullmatch, records.columns))
    if len(found) != 1:
        raise InputError(
            f"name the accuracy in {records.path} with --accuracy-column; "
            f"it has {listing(records.columns)}"
        )
    return records.accuracies(found[0])


def _open_ofa_predictor(path: Path | None, space: Space) -> Accuracy:
    require("torch", "OFA's predictor")
    from pfnas_client.search.ofa_predictor import OfaPredictor

    predictor = OfaPredictor(space, path)
    parts = {"the predictor's file": file_sha256(predictor.path)}
    return Accuracy(space, predictor, cheap=True, parts=parts, inputs=(predictor.path,))


def _open_images(kind: str, path: Path, space: Space, options: SourceOptions) -> Accuracy:
    require("torch", f"the accuracy source {kind}")
    from pfnas_client.training import scoring

    if kind == "train":
        scorer = scoring.brief_training(space, path, options.train_steps, options.provider)
    else:
        scorer = scoring.shared_weights(space, path, options.data, options.provider)
    return ImageAccuracy(scorer)
