"""The checkpoint file: tensors and plain data, which load without running any code."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from latency_tables.base.outputs import FileKind, write_file
from latency_tables.base.typed_json import from_json, to_json
from latency_tables.errors import InputError
from latency_tables.spaces.released import upgrade_spec
from latency_tables.spaces.space import Space
from pfnas_client.results_folder import Receipt
from pfnas_client.training.supernet import Supernet, from_ofa

FILE_NAME, FORMAT, VERSION = "checkpoint.pt", "latlab-checkpoint", 2


@dataclass(frozen=True)
class Schedule:
    """How long a run trains, and from which start."""

    epochs: float = 30
    minutes: float | None = None
    """If this is set, it takes the place of `epochs`."""
    batch: int = 128
    seed: int = 0
    start_from: str | None = None
    """The path of a checkpoint whose weights the run starts from."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What a checkpoint says about the run that wrote it. Version 1 had no hashes or receipts."""

    schedule: Schedule
    space_key: str
    """The key of the description that the run began with, before any upgrade of it."""
    data: str
    """The absolute path of the images."""
    classes: list[str]
    images_sha256: str | None = None
    start_sha256: str | None = None
    """The hash of the weights that the run started from."""
    step: int = 0
    spent_s: float = 0.0
    receipts: list[Receipt] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    """Trained weights. A checkpoint of Once-for-All's holds nothing else."""

    net: Supernet
    run: RunRecord | None = None
    optimiser: dict[str, Any] = field(default_factory=dict)
    """The `state_dict` of the optimiser."""


def checkpoint_file(path: Path) -> Path:
    """Returns the checkpoint in a run's folder, or else the path itself."""
    return path / FILE_NAME if path.is_dir() else path


def write_checkpoint(path: Path, checkpoint: Checkpoint, *, force: bool = False) -> None:
    """Writes a checkpoint. Without `force`, it replaces only a checkpoint of latlab's."""
    net, content = checkpoint.net, io.BytesIO()
    document = {
        "format": FORMAT,
        "version": VERSION,
        "space": net.space.spec,
        "arch": str(net.only) if net.only else None,
        "tensors": {name: tensor.detach().cpu() for name, tensor in net.tensors.items()},
        "run": to_json(checkpoint.run),
        "optimiser": checkpoint.optimiser,
    }
    torch.save(document, content)
    write_file(path, content.getvalue(), CHECKPOINT, force=force)


def read_checkpoint(path: Path, space: Space) -> Checkpoint:
    """Reads a checkpoint of ours, or one of Once-for-All's, which is taken to be of `space`."""
    path = checkpoint_file(path)
    document = _load(path)
    if document.get("format") != FORMAT:
        try:
            return Checkpoint(from_ofa(space, document.get("state_dict", document)))
        except (InputError, AttributeError, ValueError) as error:
            raise InputError(f"{path} is neither latlab's checkpoint nor OFA's: {error}") from None
    if document.get("version") not in (1, VERSION):
        raise InputError(f"{path} is {FORMAT} version {document.get('version')}; upgrade latlab")
    try:
        if document["version"] == 1:
            document = _upgrade_version_1(document)
        own_space = Space(document["space"])
        net = Supernet(own_space, own_space.parse(document["arch"]) if document["arch"] else None)
        net.tensors = document["tensors"]
        return Checkpoint(net, from_json(RunRecord, document["run"]), document["optimiser"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None


def _load(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # torch has many ways to refuse a file.
        raise InputError(f"{path} is not a checkpoint, or holds more than tensors") from None


def _upgrade_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the first release's checkpoint in today's form."""
    run = {name: document[name] for name in ("data", "classes", "step", "spent_s")}
    run |= {"schedule": document["run"], "space_key": Space(document["space"]).key}
    return document | {"space": upgrade_spec(document["space"]), "run": run}


def _is_our_checkpoint(path: Path) -> bool:
    try:
        return _load(path).get("format") == FORMAT
    except InputError:
        return False


CHECKPOINT = FileKind("a checkpoint", _is_our_checkpoint)
