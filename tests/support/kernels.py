"""A device that fuses as the real runtime does, but whose timings follow a known law."""

from math import prod

from device_agents import measurer
from device_agents.settings import Settings


def law_ms(kernels):
    return [0.002 + 1e-6 * prod(kernel["shape"]) for kernel in kernels]


class Measurer(measurer.Measurer):
    def __init__(self, name, runtime="onnxruntime"):
        super().__init__(Settings(name=name, runtime=runtime))
        self.items = []

    def measure(self, item):
        self.items.append(item)
        outcome = super().measure(item.model_copy(update={"by_kernel": True}))
        if visit := outcome.visit:
            times = law_ms(visit.model_dump()["kernels"])
            for kernel, ms in zip(visit.kernels, times, strict=True):
                kernel.ms = ms
            visit.samples_ms, visit.crowded, outcome.cost_s = [sum(times)], False, 0.1
            visit.kernels = visit.kernels if item.by_kernel else None
        return outcome
