"""Where a search gets a net's accuracy from."""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.base.extras import require
from latency_tables.errors import InputError, excerpt, listing
from latency_tables.exchange.records import Records, read_records
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from pfnas_client.search import SOURCES

Score = Callable[[Encoded], Floats]
Source = str | Path | Callable[[dict[str, Any]], float]


MIN_MEASURED_NETS = 20
_ACCURACY_NAME = re.compile(
    r"(.*\.)?((val|test)[ _-]?)?(acc(uracy)?|top[ _-]?1([ _-]?acc(uracy)?)?)( ?\(%\))?"
)


class Accuracy:
    """Higher is better. A `cheap` one may be asked about a million nets."""

    def __init__(self, space: Space, score: Score, cheap: bool) -> None:
        self._space, self._score, self.cheap = space, score, cheap

    def __call__(self, nets: Encoded) -> Floats:
        scores = self._score(nets) if len(nets) else np.empty(0)
        for at in np.flatnonzero(~np.isfinite(scores))[:1]:
            raise InputError(f"the accuracy of {self._space.texts(nets[[at]])[0]} is {scores[at]}")
        return scores


class SourceOptions(NamedTuple):
    column: str | None = None  # of a file
    data: str | None = None  # for `supernet:`, if not the folder it was trained on
    train_steps: int = 200  # for `train:`
    provider: str = "cpu"


def open_accuracy(source: Source, space: Space, options: SourceOptions | None = None) -> Accuracy:
    """One of `SOURCES`, or a function of an OFA dict."""
    options = options or SourceOptions()
    if callable(source):
        return Accuracy(space, _per_arch(source, space), cheap=False)
    name, _, rest = str(source).partition(":")
    if (
        name in ("train", "supernet")
        and rest
        and not (rest.isidentifier() and Path(f"{name}.py").is_file() and not Path(rest).exists())
    ):
        require("torch", f"the accuracy source {name}")
        from pfnas_client.training.sources import image_source

        return open_accuracy(image_source(name, Path(rest).expanduser(), space, options), space)
    if name == "ofa":
        require("torch", "OFA's predictor")
        from pfnas_client.search.ofa_predictor import OfaPredictor

        return Accuracy(
            space, OfaPredictor(space, Path(rest).expanduser() if rest else None), cheap=True
        )
    if _is_function(source):
        return open_accuracy(_imported(name, rest), space)
    if not Path(source).exists():
        raise InputError(f"the accuracy source {excerpt(str(source))} is no file; give {SOURCES}")
    return from_records(read_records(Path(source), space), space, options.column)


def _is_function(source: str | Path) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", str(source))) and not Path(source).exists()


def fingerprint(source: Source) -> str:
    """It changes when the user's function or file does."""
    name, _, rest = str(source).partition(":")
    if not callable(source) and Path(source).is_file():
        return hashlib.sha256(Path(source).read_bytes()).hexdigest()
    if not callable(source) and _is_function(source) and name not in ("train", "supernet", "ofa"):
        source = _imported(name, rest)
    with suppress(OSError, TypeError):  # it has no source text
        return inspect.getsource(source)  # type: ignore[arg-type]
    return str(getattr(source, "__qualname__", source))


def from_records(records: Records, space: Space, column: str | None) -> Accuracy:
    from pfnas_client.search.surrogate import Surrogate

    accuracy, sizes = accuracy_column(records, column), records.nets[:, -1]
    if len(accuracy) < MIN_MEASURED_NETS:
        raise InputError(
            f"{records.path} has {len(accuracy)} nets; a fit needs {MIN_MEASURED_NETS}"
        )
    if outside := [r for r in space.resolutions if not sizes.min() <= r <= sizes.max()]:
        raise InputError(
            f"{records.path} has accuracies from {sizes.min()} to {sizes.max()} px, which say "
            f"nothing of {listing(outside)}; narrow the search with --resolutions"
        )
    return Accuracy(space, Surrogate(space, records.nets, accuracy), cheap=True)


def accuracy_column(records: Records, column: str | None) -> Floats:
    found = [column] if column else list(filter(_ACCURACY_NAME.fullmatch, records.columns))
    if len(found) != 1:
        raise InputError(
            f"name the accuracy in {records.path} with --accuracy-column; "
            f"it has {listing(records.columns)}"
        )
    return records.numbers(found[0], {"%": 1.0})


def _imported(module: str, name: str) -> Callable[[dict[str, Any]], float]:
    sys.path.append(str(Path.cwd()))
    try:
        function = getattr(import_module(module.removesuffix(".py")), name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"cannot load the accuracy function {module}:{name}: {error}") from None
    if not callable(function):
        raise InputError(f"{module}:{name} is not a function")
    return function  # type: ignore[no-any-return]


def _per_arch(function: Callable[[dict[str, Any]], float], space: Space) -> Score:
    """Each net is asked about once."""
    known: dict[tuple[bytes, int], float] = {}

    def score(nets: Encoded) -> Floats:
        archs = space.decode(nets)
        for arch in archs:
            if (key := (arch.codes, arch.resolution)) not in known:
                try:
                    known[key] = float(function(arch.to_dict()))
                except Exception as error:
                    raise InputError(
                        f"the accuracy function failed on {arch}: {error!r}"
                    ) from error
                if not np.isfinite(known[key]):
                    raise InputError(f"the accuracy of {arch} is {known[key]}")
        return np.array([known[arch.codes, arch.resolution] for arch in archs])

    return score
