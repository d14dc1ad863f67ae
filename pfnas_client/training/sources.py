"""Accuracy on held-out images: of a supernet's subnet, or of a net trained briefly."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from latency_tables.errors import InputError
from latency_tables.spaces.space import Space
from pfnas_client.search.accuracy import SourceOptions
from pfnas_client.training import loop
from pfnas_client.training.checkpoints import read_checkpoint
from pfnas_client.training.images import ImageFolder
from pfnas_client.training.supernet import Supernet

_BRIEF_BATCH = 64
_SCORED_IMAGES = 2500


def image_source(
    kind: str, path: Path, space: Space, options: SourceOptions
) -> Callable[[dict[str, Any]], float]:
    device, shared = loop.open_provider(options.provider), None
    if kind == "supernet":
        shared, saved = read_checkpoint(path, space)
        if shared.only or shared.space != space:
            raise InputError(
                f"{path} is of {shared.only or shared.space.name}, and no supernet of {space.name}"
            )
        if saved and not set(space.resolutions) <= set(
            range(shared.space.resolutions[0], shared.space.resolutions[-1] + 1)
        ):
            raise InputError(
                f"{path} was trained at {shared.space.resolutions}; narrow --resolutions"
            )
        if not (data := options.data or saved.get("data")):
            raise InputError(f"{path} does not say which images to score on; add --data DIR")
        path = Path(data)
    folder = ImageFolder(path, space.resolutions[-1])
    loop.require_classes(space, folder)
    if shared:
        if saved and saved["classes"] != folder.classes:
            raise InputError(f"{path} has other classes than the supernet was trained on")
        shared.to(device)

    def score(choices: dict[str, Any]) -> float:
        arch, net = space.parse(choices), shared
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)
            if net is None:
                net = Supernet(space, arch)
                loop.Trainer(net, folder.training, device, _BRIEF_BATCH, options.train_steps).run()
            model = loop.calibrated(net, arch, folder.training, device)
        return loop.top1(
            model, folder.held_out.take(slice(_SCORED_IMAGES)), arch.resolution, device
        )

    return score
