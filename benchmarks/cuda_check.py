"""Checks the CUDA path on this machine's GPU, in under eight minutes.

python -m benchmarks.cuda_check
"""

import subprocess
import sys
import time

import torch

from latency_tables import get_space
from latency_tables.lowering.to_torch import to_torch_folded


def main() -> None:
    start = time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    torch.backends.cudnn.allow_tf32 = False
    model = to_torch_folded(get_space("ofa-mbv3-w1.2").sample(1, seed=0)[0].network())
    x = torch.randn(2, 3, 224, 224)
    expected = model(x)
    torch.testing.assert_close(model.cuda()(x.cuda()).cpu(), expected, rtol=1e-3, atol=1e-3)
    print(f"{torch.cuda.get_device_name()} gives the CPU's outputs\n", flush=True)
    for batch in ("1", "64"):
        for mode in ([], ["--cuda-graph"]):
            target = ["--runtime", "torch", "--provider", "cuda", "--batch", batch, *mode]
            effort = ["--builds", "1", "--seconds", "35", "--nets", "40", "--visits", "4"]
            subprocess.run(
                [sys.executable, "-m", "benchmarks.accuracy", *effort, *target], check=True
            )
    print(f"passed in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
