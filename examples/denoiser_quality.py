"""Scores a denoiser by training it briefly: the PSNR, in dB, on pictures it has not seen."""

import torch
from torch.nn import functional

from latency_tables import get_space
from latency_tables.lowering.to_torch import to_torch

SPACE = get_space(__file__.replace("_quality.py", ".yaml"))
STEPS, NOISE = 40, 0.3


def pictures(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns smooth random patterns, with noise and without. Put your own data here."""
    clean = functional.interpolate(torch.rand(count, 1, 5, 5), size=32, mode="bicubic")
    return clean + NOISE * torch.randn_like(clean), clean


def psnr(arch: dict) -> float:
    """Trains the arch on small pictures, and returns its peak signal-to-noise ratio."""
    torch.manual_seed(0)
    test_noisy, test_clean = pictures(64)
    model = to_torch(SPACE.parse(arch | {"r": 32}).network())
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(STEPS):
        noisy, clean = pictures(8)
        optimiser.zero_grad()
        functional.mse_loss(model(noisy), clean).backward()
        optimiser.step()
    with torch.no_grad():
        error = functional.mse_loss(model.eval()(test_noisy), test_clean)
    return -10 * error.log10().item()
