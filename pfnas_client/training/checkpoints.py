"""Checkpoints: tensors and plain data, which load without running anything."""

import io
from pathlib import Path
from typing import Any

import torch

from latency_tables.base.disk import write_whole
from latency_tables.errors import InputError
from latency_tables.spaces.space import Space
from pfnas_client.training.supernet import Supernet, from_ofa

FILE_NAME, FORMAT, VERSION = "checkpoint.pt", "latlab-checkpoint", 1


def write_checkpoint(path: Path, net: Supernet, **more: Any) -> None:
    content = io.BytesIO()
    about = {"format": FORMAT, "version": VERSION, "space": net.space.spec}
    tensors = {name: tensor.detach().cpu() for name, tensor in net.tensors.items()}
    torch.save(about | {"arch": net.only and str(net.only), "tensors": tensors} | more, content)
    write_whole(path, content.getvalue())


def read_checkpoint(path: Path, space: Space) -> tuple[Supernet, dict[str, Any]]:
    """Ours, or one of Once-for-All's, which is taken to be of `space`. Also all else it holds."""
    path = path / FILE_NAME if path.is_dir() else path
    try:
        saved = dict(torch.load(path, map_location="cpu", weights_only=True))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # torch has many ways to refuse a file
        raise InputError(f"{path} is not a checkpoint, or holds more than tensors") from None
    if saved.get("format") != FORMAT:
        try:
            return from_ofa(space, saved.get("state_dict", saved)), {}
        except (InputError, AttributeError, ValueError) as error:
            raise InputError(f"{path} is neither latlab's checkpoint nor OFA's: {error}") from None
    if saved["version"] != VERSION:
        raise InputError(f"{path} is {FORMAT} version {saved['version']}; upgrade latlab")
    own = Space(saved["space"])
    net = Supernet(own, saved["arch"] and own.parse(saved["arch"]))
    net.tensors = saved["tensors"]
    return net, saved
