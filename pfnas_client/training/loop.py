"""The training loop: SGD with Nesterov momentum, on one net or on a supernet's subnets."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from latency_tables.errors import MeasurementError
from latency_tables.spaces.space import Arch, Space
from pfnas_client.training.images import Images
from pfnas_client.training.supernet import Supernet
from pfnas_client.training.threads import ThreadGovernor, torch_threads

_RATE_PER_IMAGE, _MAX_SCALED_BATCH = 0.0016, 256  # The peak learning rate grows with the batch.
_POLYNOMIAL_RATE_FACTOR = 0.3
_WARM_UP_SHARE, _FIRST_RATE_FACTOR = 0.1, 0.05
_MOMENTUM, _WEIGHT_DECAY, _LABEL_SMOOTHING, _MAX_GRADIENT_NORM = 0.9, 5e-4, 0.1, 2.0
_MAX_OVERFLOWS_IN_A_ROW = 20

# A supernet's lists of choices start to vary in this order, between these shares of its training.
_SHRINKING_ORDER = ("ks", "d", "e")
_SHRINKING_STARTS, _SHRINKING_ENDS = 0.2, 0.5


def draw_subnet(space: Space, done: float, rng: np.random.Generator) -> Arch:
    """Returns the arch for a supernet's next step, by progressive shrinking.

    At first that is the largest net. As the share `done` grows, kernels, depths and widths vary.
    """
    fields = sorted(space.choices.fields, key=lambda name: (*_SHRINKING_ORDER, name).index(name))
    starts = np.linspace(_SHRINKING_STARTS, _SHRINKING_ENDS, len(fields))
    net = space.sample_encoded(1, rng)
    for field, start in zip(fields, starts, strict=True):
        if done < start:
            variables = space.choices.fields[field]
            net[0, variables] = space.choices.sizes[variables] - 1
    return space.decode(net)[0]


@dataclass
class Trainer:
    """Trains for `seconds` if they are set, and otherwise for `steps`.

    To resume a run, set `step` and `spent_s`, and load the state of the `optimiser`. Without a
    `governor`, every step uses as many threads as torch is set to.
    """

    net: Supernet
    images: Images
    device: torch.device
    batch: int = 128
    steps: int | None = None
    seconds: float | None = None
    seed: int = 0
    governor: ThreadGovernor | None = None
    step: int = 0
    spent_s: float = 0.0

    def __post_init__(self) -> None:
        self.batch = min(self.batch, len(self.images.labels))
        tensors = self.net.to(self.device).tensors.values()
        self._weights = [tensor for tensor in tensors if tensor.requires_grad]
        kernels = [tensor for tensor in self._weights if tensor.ndim > 1]
        biases_and_scales = [tensor for tensor in self._weights if tensor.ndim == 1]
        groups: list[dict[str, Any]] = [
            {"params": kernels, "weight_decay": _WEIGHT_DECAY},
            {"params": biases_and_scales},
        ]
        self.optimiser = torch.optim.SGD(groups, momentum=_MOMENTUM, nesterov=True, foreach=True)
        self._overflows = 0

    @property
    def done(self) -> float:
        """The share of the training that is done. It is 1 or more at the end."""
        if self.seconds:
            return self.spent_s / self.seconds
        return self.step / self.steps if self.steps else 1

    def run(self, after_step: Callable[[float], None] = lambda loss: None) -> None:
        """Trains to the end, and reports the loss after each step."""
        batches, rng = self._batches(), np.random.default_rng([self.seed, self.step])
        while self.done < 1:
            began = time.monotonic()
            arch = self.net.only or draw_subnet(self.net.space, self.done, rng)
            threads = self.governor.threads if self.governor else torch.get_num_threads()
            with torch_threads(threads):
                loss = self._train_on(arch, next(batches))
            seconds = time.monotonic() - began
            if self.governor:
                self.governor.record(seconds)
            self.step += 1
            self.spent_s += seconds
            after_step(loss)

    def _train_on(self, arch: Arch, batch: Images) -> float:
        """Takes one step, and returns its loss."""
        inputs = batch.inputs(arch.resolution, self.device)
        with _quick_arithmetic(self.device):
            logits = self.net(arch, inputs)
        loss = torch.nn.functional.cross_entropy(
            logits.float(), batch.labels.to(self.device), label_smoothing=_LABEL_SMOOTHING
        )
        self.optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._weights, _MAX_GRADIENT_NORM, foreach=True)
        # One wild image can overflow a polynomial net. Such a batch is passed over.
        self._overflows = 0 if norm.isfinite() else self._overflows + 1
        if self._overflows > _MAX_OVERFLOWS_IN_A_ROW:
            raise MeasurementError(f"training diverged at step {self.step}")
        if not self._overflows:
            for group in self.optimiser.param_groups:
                group["lr"] = self._learning_rate()
            self.optimiser.step()
        return loss.item()

    def _learning_rate(self) -> float:
        """Returns a rate that rises during the warm-up, and then falls in a line to zero."""
        peak = _RATE_PER_IMAGE * min(self.batch, _MAX_SCALED_BATCH)
        if self.net.is_polynomial:
            peak *= _POLYNOMIAL_RATE_FACTOR
        rising = _FIRST_RATE_FACTOR + self.done / _WARM_UP_SHARE
        falling = (1 - self.done) / (1 - _WARM_UP_SHARE)
        return peak * min(rising, falling)

    def _batches(self) -> Iterator[Images]:
        """Yields whole, augmented batches without end, in a new order for each epoch."""
        rng = torch.Generator().manual_seed(self.seed + self.step)
        while True:
            order = torch.randperm(len(self.images.labels), generator=rng)
            for chosen in order[: len(order) // self.batch * self.batch].split(self.batch):
                yield self.images.take(chosen).augmented(rng)


def _quick_arithmetic(device: torch.device) -> AbstractContextManager[Any]:
    """Computes in bfloat16 where the hardware has it. Weights and scoring stay in fp32."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=is_native)
