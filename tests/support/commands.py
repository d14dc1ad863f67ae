"""The files that tests of the command line work on."""

from pathlib import Path

from latency_tables import get_space
from tests.support import simulated

ARCH = str(get_space("ofa-mbv3-w1.2").smallest())
OWN_SPACE = """
resolutions: [32]
choices: {kernel: [1, 3, 5], expand: [1, 2, 4]}
layers:
  - {block: conv, out: 32, kernel: 3}
  - {block: mbconv, out: 32, kernel: {choice: kernel}, expand: {choice: expand}, repeat: 3}
"""


def write_measurements(path, column="ms", per_ms=1):
    """Writes a CSV file with the true latencies of some archs of own.yaml, and returns those."""
    archs = get_space("own.yaml").sample(30, seed=0)
    pairs = zip(archs, simulated.truth(archs), strict=True)
    Path(path).write_text(f"arch;{column}\n" + "".join(f"{a};{ms * per_ms}\n" for a, ms in pairs))
    return archs
