"""A frontier on disk: arrays and JSON in one .npz file, with its table inside. No pickles."""

import io
import json
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latency_tables.base.disk import read_bytes, write_whole
from latency_tables.errors import InputError, LatlabError
from latency_tables.spaces.space import Space
from latency_tables.tables.file import MAX_TABLE_BYTES, parse_table, table_bytes
from pfnas_client.pfnas.controller import Controller
from pfnas_client.pfnas.frontier import Frontier
from pfnas_client.search.accuracy import Source, open_accuracy
from pfnas_client.search.costs import Cost
from pfnas_client.search.evolution import Triplets

FILE_NAME, VERSION = "controller.npz", 1
_MAX_BYTES = 4 * MAX_TABLE_BYTES


def save_frontier(frontier: Frontier, path: str | PathLike[str]) -> None:
    cost, known = frontier.cost, frontier.known
    for budget in frontier.budgets:  # so that it gives them again without its accuracy source
        known = known.plus(frontier.pick(budget))
    about = {
        "version": VERSION,
        "space": cost.space.spec,
        "table": cost.table and json.loads(table_bytes(cost.table)),
        "budget_in": cost.kind,
        "anchors": [controller.anchors for controller in frontier.controllers],
    } | {name: getattr(frontier, name) for name in ("budgets", "method", "seed")}
    arrays: dict[str, Any] = known.front()._asdict()
    for at, controller in enumerate(frontier.controllers):
        arrays |= {f"{at}.{name}": value.numpy() for name, value in controller.state_dict().items()}
    content = io.BytesIO()
    np.savez(content, about=np.frombuffer(json.dumps(about).encode(), np.uint8), **arrays)
    write_whole(_file(path), content.getvalue())


def load_frontier(path: str | PathLike[str], accuracy: Source | None = None) -> Frontier:
    """Given an accuracy source, it also scores fresh samples for each budget asked."""
    if not (file := _file(path)).exists() and (file.parent / "evaluations.json").exists():
        raise InputError(f"{path} is a CNAS search, and only PFNAS trains a controller to ask")
    try:
        with np.load(io.BytesIO(read_bytes(file, _MAX_BYTES)), allow_pickle=False) as arrays:
            frontier = _read(arrays, file)
    except LatlabError:
        raise
    except (ValueError, KeyError, TypeError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file} is not a controller that `latlab search` wrote: {error}"
        ) from None
    if accuracy is not None:
        frontier.accuracy = source = open_accuracy(accuracy, frontier.cost.space)
        ends = frontier.known.take(np.array([0, -1]))
        if not np.allclose(source(ends.nets), ends.accuracy, rtol=0.02):
            raise InputError(f"{accuracy} is not the accuracy source that {file} was trained with")
    return frontier


def _file(path: str | PathLike[str]) -> Path:
    return Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)


def _read(arrays: Any, file: Path) -> Frontier:
    about = json.loads(arrays["about"].tobytes())
    if about["version"] != VERSION:
        raise InputError(f"{file} is version {about['version']}; this latlab reads {VERSION}")
    space = Space(about["space"])
    cost = Cost(
        space,
        about["table"] and parse_table(json.dumps(about["table"])).on(space),
        about["budget_in"],
    )
    known = Triplets._make(arrays[name] for name in Triplets._fields)
    frontier = Frontier(cost, about["budgets"], about["method"], known, about["seed"])
    for at, anchors in enumerate(about["anchors"]):
        controller = Controller(space, anchors, direct=about["method"] == "refined")
        names = controller.state_dict()
        controller.load_state_dict(
            {name: torch.from_numpy(arrays[f"{at}.{name}"]) for name in names}
        )
        frontier.controllers.append(controller)
    return frontier
