"""The file `controller.npz`: a frontier as arrays and JSON, with its table inside and no pickle."""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from latency_tables.base.disk import read_bytes
from latency_tables.base.outputs import FileKind, write_file
from latency_tables.base.typed_json import from_json, to_json
from latency_tables.errors import InputError, LatlabError
from latency_tables.spaces.released import upgrade_spec
from latency_tables.spaces.space import Space
from latency_tables.tables.file import MAX_TABLE_BYTES, parse_table, table_bytes
from pfnas_client.pfnas.controller import Controller
from pfnas_client.pfnas.frontier import Frontier, SourceRecord
from pfnas_client.results_folder import Receipt
from pfnas_client.search.accuracy import Accuracy, OldScores
from pfnas_client.search.costs import CostFunction
from pfnas_client.search.settings import SearchSettings
from pfnas_client.search.sources import AccuracySource, SourceOptions, open_accuracy
from pfnas_client.search.triplets import Triplets

FILE_NAME, VERSION = "controller.npz", 2

_MAX_BYTES = 4 * MAX_TABLE_BYTES
_DAMAGE = (ValueError, LookupError, TypeError, RuntimeError, EOFError, zipfile.BadZipFile)


@dataclass(frozen=True, kw_only=True)
class About:
    """The JSON in the file. Version 1 has no source, settings or receipts."""

    version: int
    space: dict[str, Any]
    table: dict[str, Any] | None
    budget_in: str
    budgets: list[float]
    method: str
    seed: int
    anchors: list[list[float]]
    """The anchors of each controller."""
    source: SourceRecord | None = None
    settings: SearchSettings = field(default_factory=dict)
    """The settings of the command that wrote the file."""
    receipts: list[Receipt] = field(default_factory=list)


class SavedFrontier(NamedTuple):
    """All that the file holds."""

    frontier: Frontier
    about: About


def save_frontier(frontier: Frontier, path: str | PathLike[str], *, force: bool = False) -> None:
    """Writes to a file, or into a folder. Without `force`, it replaces only another frontier."""
    write_frontier(frontier, _file(path), force=force)


def load_frontier(path: str | PathLike[str], accuracy: AccuracySource | None = None) -> Frontier:
    """Reads a frontier from its file, or from a search's folder.

    Given the search's own accuracy source, the frontier also scores fresh samples for each budget.
    Any other source is refused, and so is one that has changed.
    """
    file = _file(path)
    if not file.exists() and (file.parent / "evaluations.json").exists():
        raise InputError(f"{path} is a CNAS search, and only PFNAS trains a controller to ask")
    frontier = read_frontier(file).frontier
    if accuracy is not None:
        options = frontier.source_record.options if frontier.source_record else None
        frontier.accuracy = open_accuracy(accuracy, frontier.cost.space, options)
        change = source_change(frontier, frontier.accuracy)
        if change:
            raise InputError(
                f"{accuracy} is not the accuracy source that {file} was trained with: {change}"
            )
    return frontier


def source_change(loaded: Frontier, accuracy: Accuracy) -> str | None:
    """Says how a source differs from the one behind a loaded frontier, or returns None."""
    record = loaded.source_record
    if record is None:
        # Most known nets may have a file's own accuracies. The cheapest has the predictor's.
        known = loaded.known.take(np.array([0])) if accuracy.cheap else loaded.known
        return accuracy.change_since(OldScores(known.nets, known.accuracy))
    nets = loaded.cost.space.encode(list(record.scores))
    scores = np.array(list(record.scores.values()))
    # One function has other hashes as a callable than as `module:function`. Scores then decide.
    is_comparable = record.fingerprint.parts.keys() & accuracy.fingerprint().parts.keys()
    fingerprint = record.fingerprint if is_comparable else None
    return accuracy.change_since(OldScores(nets, scores, fingerprint))


def write_frontier(
    frontier: Frontier,
    file: Path,
    *,
    force: bool,
    options: SourceOptions | None = None,
    settings: SearchSettings | None = None,
    receipts: list[Receipt] | None = None,
) -> None:
    """Writes the file, with what a command knows about the search besides the frontier."""
    cost, known = frontier.cost, frontier.known
    # The winners are stored as known nets, so that they are given again without the source.
    for budget in frontier.budgets:
        known = known.plus(frontier.pick(budget))
    about = About(
        version=VERSION,
        space=cost.space.spec,
        table=json.loads(table_bytes(cost.table)) if cost.table else None,
        budget_in=cost.kind,
        budgets=frontier.budgets,
        method=frontier.method,
        seed=int(frontier.seed),
        anchors=[controller.anchors for controller in frontier.controllers],
        source=_record_source(frontier, options or SourceOptions()),
        settings=settings or {},
        receipts=receipts or [],
    )
    arrays: dict[str, Any] = known.front()._asdict()
    arrays["about"] = np.frombuffer(json.dumps(to_json(about)).encode(), np.uint8)
    for number, controller in enumerate(frontier.controllers):
        for name, tensor in controller.state_dict().items():
            arrays[f"{number}.{name}"] = tensor.numpy()
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_file(file, content.getvalue(), CONTROLLER, force=force)


def read_frontier(file: Path) -> SavedFrontier:
    """Reads the file of this or any earlier version."""
    try:
        with np.load(io.BytesIO(read_bytes(file, _MAX_BYTES)), allow_pickle=False) as arrays:
            about = _read_about(arrays, file)
            return SavedFrontier(_build_frontier(about, arrays), about)
    except LatlabError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{file} is not a controller that `latlab search` wrote: {error}"
        ) from None


def _file(path: str | PathLike[str]) -> Path:
    return Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)


def _record_source(frontier: Frontier, options: SourceOptions) -> SourceRecord | None:
    accuracy, cost = frontier.accuracy, frontier.cost
    if frontier.source_record or accuracy is None:
        return frontier.source_record
    scores = zip(cost.space.texts(cost.extremes), accuracy(cost.extremes).tolist(), strict=True)
    return SourceRecord(accuracy.fingerprint(finished=True), options, dict(scores))


def _read_about(arrays: Mapping[str, Any], file: Path) -> About:
    document = json.loads(arrays["about"].tobytes())
    if document["version"] not in (1, VERSION):
        raise InputError(f"{file} is version {document['version']}; upgrade latlab")
    about = from_json(About, document)
    return replace(about, space=upgrade_spec(about.space)) if about.version == 1 else about


def _build_frontier(about: About, arrays: Mapping[str, Any]) -> Frontier:
    space = Space(about.space)
    table = parse_table(json.dumps(about.table)).on(space) if about.table else None
    cost = CostFunction(space, table, about.budget_in)
    known = Triplets._make(arrays[name] for name in Triplets._fields)
    frontier = Frontier(
        cost, about.budgets, about.method, known, about.seed, source_record=about.source
    )
    for number, anchors in enumerate(about.anchors):
        controller = Controller(space, anchors, direct=about.method == "refined")
        names = controller.state_dict()
        controller.load_state_dict(
            {name: torch.from_numpy(arrays[f"{number}.{name}"]) for name in names}
        )
        frontier.controllers.append(controller)
    return frontier


def _is_our_controller(file: Path) -> bool:
    try:
        read_frontier(file)
    except LatlabError:
        return False
    return True


CONTROLLER = FileKind("a search's controller", _is_our_controller)
