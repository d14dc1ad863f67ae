"""What the tests of searches and training share."""

import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from latency_tables import get_space
from latency_tables.tables.heading import Interval
from tests.support.tables import exact_table

SMALL = get_space("cnas-small")
SCORE_MODULE = "def score(arch):\n    return sum(arch['d']) + sum(arch['e']) / 10\n"
TINY_SPACE = """\
resolutions: [8]
choices: {depth: [1, 2], kernel: [1, 3]}
layers:
  - {name: stem, block: conv, out: 8, kernel: 3, act: relu}
  - {name: body, block: conv, out: 8, act: relu, depth: {choice: depth}, kernel: {choice: kernel}}
  - {name: classifier, block: classifier, classes: 3}
"""


def toy_accuracy(arch):
    """Scores a MobileNetV3 dict by the sizes of its blocks, with diminishing returns."""
    used = [at for at in range(20) if at % 4 < arch["d"][at // 4]]
    return float(np.log(sum(at * arch["e"][at] + arch["ks"][at] for at in used) * arch["r"][0]))


def small_score(arch):
    """Scores a dict of `cnas-small` as `SCORE_MODULE` does."""
    return sum(arch["d"]) + sum(arch["e"]) / 10


def small_table(**heading):
    """Returns a table of `cnas-small`, with a narrow interval."""
    return exact_table(SMALL, interval=Interval(0.01, 2), **heading)


def write_images(folder, seed=0):
    """Writes 8-pixel squares of noise, each tinted by its class."""
    rng = np.random.default_rng(seed)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(12):
            pixels = rng.integers(0, 160, (8, 8, 3), dtype=np.uint8)
            pixels[..., channel] += 90
            Image.fromarray(pixels).save(Path(folder, name, f"{number}.png"))


def unpack_first_release():
    """Puts the files that the first release stored into the current folder."""
    with tarfile.open(Path(__file__).parents[1] / "released/0.1.0.tar.xz") as archive:
        archive.extractall(filter="data")


def contents(folder):
    """Returns the content of each file in a folder, by name."""
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
