"""The training loop, and scoring."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from latency_tables.errors import InputError, MeasurementError
from latency_tables.lowering.to_torch import TorchNetwork
from latency_tables.spaces.space import Arch, Space
from pfnas_client.training.images import ImageFolder, Images
from pfnas_client.training.supernet import Supernet

_RATE_PER_IMAGE, _WARM_UP, _DECAY = 0.0016, 0.1, 5e-4
_LARGEST_ONLY, _ALL_ELASTIC = 0.2, 0.5  # shares of a supernet's training
_SHRINK_FIRST = ("ks", "d", "e")
_CALIBRATION_IMAGES = 1024
_MAX_OVERFLOWS = 20  # in a row


def open_provider(provider: str) -> torch.device:
    found = re.fullmatch(r"cpu|cuda(?::(\d{1,2}))?", provider)
    if not found:
        raise InputError(f"training runs on cpu, cuda or cuda:N, not on {provider!r}")
    if provider != "cpu" and int(found[1] or 0) >= torch.cuda.device_count():
        raise InputError(f"torch {torch.__version__} finds no GPU {found[1] or 0}")
    torch.set_flush_denormal(True)
    return torch.device(provider)


def require_classes(space: Space, folder: ImageFolder) -> None:
    outputs, classes = space.smallest().network().output[0], len(folder.classes)
    if classes > outputs:
        raise InputError(
            f"the images have {classes} classes and {space.name} has {outputs} outputs; "
            f"use the space {space.name}+classes={classes}"
        )


def shrunk(space: Space, done: float, rng: np.random.Generator) -> Arch:
    """Progressive shrinking: the largest net first; then kernels, depths and widths vary."""
    fields = sorted(space.choices.fields, key=lambda f: (*_SHRINK_FIRST, f).index(f))
    starts = np.linspace(_LARGEST_ONLY, _ALL_ELASTIC, len(fields))
    net = space.sample_encoded(1, rng)
    for field, start in zip(fields, starts, strict=True):
        if done < start:
            span = space.choices.fields[field]
            net[0, span] = space.choices.sizes[span] - 1
    return space.decode(net)[0]


@dataclass
class Trainer:
    """It ends after `seconds` if set, or else `steps`. The rate follows the share done."""

    net: Supernet
    images: Images
    device: torch.device
    batch: int = 128
    steps: int | None = None
    seconds: float | None = None
    seed: int = 0
    step: int = 0
    spent_s: float = 0.0

    def __post_init__(self) -> None:
        self.batch = min(self.batch, len(self.images.labels))
        trained = [t for t in self.net.to(self.device).tensors.values() if t.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [t for t in trained if t.ndim > 1], "weight_decay": _DECAY},
            {"params": [t for t in trained if t.ndim == 1]},
        ]
        self._trained = trained
        self.optimiser = torch.optim.SGD(groups, 0.1, momentum=0.9, nesterov=True, foreach=True)

    @property
    def done(self) -> float:
        return (
            self.spent_s / self.seconds
            if self.seconds
            else self.step / self.steps
            if self.steps
            else 1
        )

    def run(self, after_step: Callable[[float], None] = lambda loss: None) -> None:
        batches, rng = self._batches(), np.random.default_rng([self.seed, self.step])
        overflows = 0
        rate = _RATE_PER_IMAGE * min(self.batch, 256) * (0.3 if self.net.is_polynomial else 1)
        while (done := self.done) < 1:
            began, batch = time.monotonic(), next(batches)
            for group in self.optimiser.param_groups:
                shape = min(0.05 + done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
                group["lr"] = rate * shape
            arch = self.net.only or shrunk(self.net.space, done, rng)
            x = batch.inputs(arch.resolution, self.device)
            with _quick_arithmetic(self.device):
                logits = self.net(arch, x)
            loss = torch.nn.functional.cross_entropy(
                logits.float(), batch.labels.to(self.device), label_smoothing=0.1
            )
            self.optimiser.zero_grad()
            loss.backward()
            # One wild image can overflow a polynomial net. Such a batch is passed over.
            if torch.nn.utils.clip_grad_norm_(self._trained, 2.0, foreach=True).isfinite():
                self.optimiser.step()
                overflows = 0
            elif (overflows := overflows + 1) > _MAX_OVERFLOWS:
                raise MeasurementError(f"training diverged at step {self.step}")
            self.step += 1
            self.spent_s += time.monotonic() - began
            after_step(loss.item())

    def _batches(self) -> Iterator[Images]:
        rng = torch.Generator().manual_seed(self.seed + self.step)
        while True:
            order = torch.randperm(len(self.images.labels), generator=rng)
            for chosen in order[: len(order) // self.batch * self.batch].split(self.batch):
                yield self.images.take(chosen).shifted(rng)


def _quick_arithmetic(device: torch.device) -> AbstractContextManager[Any]:
    """bfloat16, where the hardware has it. Weights and scoring stay in fp32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


@torch.no_grad()
def calibrated(net: Supernet, arch: Arch, images: Images, device: torch.device) -> TorchNetwork:
    """The arch on its own, with batch-norm statistics that are its own too."""
    model = net.subnet(arch)
    some = images.take(slice(_CALIBRATION_IMAGES))
    chunks = some.pixels.tensor_split(max(1, len(some.pixels) // 128))
    batches = (Images(chunk, some.labels).inputs(arch.resolution, device) for chunk in chunks)
    torch.optim.swa_utils.update_bn(batches, model)
    return model


@torch.no_grad()
def top1(model: TorchNetwork, images: Images, resolution: int, device: torch.device) -> float:
    """In percent."""
    right = sum(
        int((model(batch.inputs(resolution, device)).argmax(dim=1).cpu() == batch.labels).sum())
        for batch in images.batches(125)
    )
    return 100 * right / len(images.labels)
