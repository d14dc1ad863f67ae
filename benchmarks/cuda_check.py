"""Checks the CUDA path on this machine's GPU, in under eight minutes.

Run it as `python -m benchmarks.cuda_check`.
"""

import subprocess
import sys
import time

import torch

from latency_tables import get_space
from latency_tables.lowering.to_torch import to_torch_folded

_SHORT_EFFORT = ["--builds", "1", "--seconds", "35", "--nets", "40", "--visits", "4"]


def compare_outputs() -> None:
    """Fails unless a net gives the same outputs on the GPU as on the CPU."""
    torch.backends.cudnn.allow_tf32 = False
    model = to_torch_folded(get_space("ofa-mbv3-w1.2").sample(1, seed=0)[0].network())
    images = torch.randn(2, 3, 224, 224)
    expected = model(images)
    torch.testing.assert_close(model.cuda()(images.cuda()).cpu(), expected, rtol=1e-3, atol=1e-3)
    print(f"{torch.cuda.get_device_name()} gives the CPU's outputs\n", flush=True)


def build_and_test_tables() -> None:
    """Builds a table and prints its error, at batch 1 and 64, eager and as a CUDA graph."""
    for batch in ("1", "64"):
        for mode in ([], ["--cuda-graph"]):
            target = ["--runtime", "torch", "--provider", "cuda", "--batch", batch, *mode]
            command = [sys.executable, "-m", "benchmarks.accuracy", *_SHORT_EFFORT, *target]
            subprocess.run(command, check=True)


def main() -> None:
    """Runs both checks."""
    start_s = time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    compare_outputs()
    build_and_test_tables()
    print(f"passed in {time.monotonic() - start_s:.0f} s")


if __name__ == "__main__":
    main()
