"""One training run in a folder: checkpointed, resumable, and ending in exported models."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from latency_tables.base.disk import require_writable, write_whole
from latency_tables.base.outputs import make_folder
from latency_tables.errors import InputError, listing
from latency_tables.lowering.model_file import can_write, model_bytes
from latency_tables.spaces.space import Arch, Space
from latency_tables.spaces.variants import changed
from pfnas_client.training import checkpoints, loop
from pfnas_client.training.images import MEAN, STD, ImageFolder, Images
from pfnas_client.training.supernet import Supernet

_SAVE_EVERY_S = 30.0


@dataclass(frozen=True)
class Schedule:
    epochs: float = 30
    minutes: float | None = None  # in the place of epochs
    batch: int = 128
    seed: int = 0
    start_from: str | None = None  # a checkpoint


def train(
    space: Space,
    data: Path,
    folder: Path,
    arch: Arch | None = None,
    schedule: Schedule | None = None,
    provider: str = "cpu",
    progress: Callable[[float, str], None] = lambda share, note: None,
) -> dict[str, Any]:
    """Trains `arch` or, without one, the space's supernet."""
    schedule, device = schedule or Schedule(), loop.open_provider(provider)
    unchanged, path = space, folder / checkpoints.FILE_NAME
    run = asdict(schedule) | {
        "space": space.name,
        "resolutions": list(space.resolutions),
        "arch": arch and str(arch),
    }
    if not (schedule.epochs or schedule.minutes or schedule.start_from):
        raise InputError("with no epochs and no --from, there would be no trained weights")
    images = ImageFolder(data, arch.resolution if arch else space.resolutions[-1])
    if arch and arch.network().output != (len(images.classes),):  # one output for each class
        space = changed(space, [f"classes={len(images.classes)}"])
        arch = space.parse(str(arch))
    loop.require_classes(space, images)
    torch.manual_seed(schedule.seed)
    net, saved = (
        checkpoints.read_checkpoint(path, space) if path.exists() else (Supernet(space, arch), None)
    )
    if saved is not None:
        was, now = (
            saved.get("run", {}) | {"data": saved.get("data")},
            run | {"data": str(data.resolve())},
        )
        if differing := [f"{key} {was.get(key)}" for key in now if was.get(key) != now[key]]:
            raise InputError(
                f"{folder} holds another run's checkpoint, with {listing(differing)}. "
                f"Choose another -o; --from {folder} starts from its weights"
            )
    elif schedule.start_from:
        net.inherit(checkpoints.read_checkpoint(Path(schedule.start_from), unchanged)[0])
    # A supernet never sees the held-out images, since searches score on them.
    test = images.test() if arch else None
    training = images.everything if test else images.training
    make_folder(folder)
    require_writable(path)

    per_epoch = max(1, len(training.labels) // schedule.batch)
    seconds = schedule.minutes and 60 * schedule.minutes
    trainer = loop.Trainer(
        net,
        training,
        device,
        schedule.batch,
        round(schedule.epochs * per_epoch),
        seconds,
        schedule.seed,
    )
    if saved:
        trainer.step, trainer.spent_s = saved["step"], saved["spent_s"]
        trainer.optimiser.load_state_dict(saved["optimiser"])
    saved_at = time.monotonic()

    def save() -> None:
        nonlocal saved_at
        state = {
            "step": trainer.step,
            "spent_s": trainer.spent_s,
            "optimiser": trainer.optimiser.state_dict(),
        }
        checkpoints.write_checkpoint(
            path, net, run=run, data=str(data.resolve()), classes=images.classes, **state
        )
        saved_at = time.monotonic()

    def after_step(loss: float) -> None:
        left_s = trainer.spent_s * max(0, 1 / trainer.done - 1)
        progress(
            trainer.done,
            f"epoch {trainer.step / per_epoch:.1f}, loss {loss:.2f}, about {left_s:.0f} s left",
        )
        if time.monotonic() - saved_at > _SAVE_EVERY_S:
            save()

    try:
        trainer.run(after_step)
    except KeyboardInterrupt:
        save()
        raise
    save()
    result = {
        "space": space.name,
        "epochs": round(trainer.step / per_epoch, 2),
        "seconds": round(trainer.spent_s, 1),
        "scored_on": "test" if test else "held-out",
    } | _scored(net, training, test or images.held_out, device, folder)
    result |= {"classes": images.classes, "input": {"scale": 1 / 255, "mean": MEAN, "std": STD}}
    write_whole(folder / "result.json", json.dumps(result, indent=1).encode())
    return result


def _scored(
    net: Supernet, training: Images, scoring: Images, device: torch.device, folder: Path
) -> dict[str, Any]:
    """One net is exported too. A supernet is scored at both its ends."""
    found: dict[str, Any] = {}
    ends = {"smallest_accuracy": net.space.smallest(), "largest_accuracy": net.space.largest()}
    for key, arch in ({"accuracy": net.only} if net.only else ends).items():
        model = loop.calibrated(net, arch, training, device)
        found[key] = loop.top1(model, scoring, arch.resolution, device)
    if net.only:
        files = [folder / f"net.{kind}" for kind in ("onnx", "tflite") if can_write(kind)]
        for file in files:
            write_whole(file, model_bytes(arch.network(), file.suffix[1:], weights=model.weights()))
        found |= {"arch": str(arch), "files": list(map(str, files))} | arch.counts._asdict()
    return found
