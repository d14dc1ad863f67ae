"""A search resumes only while everything behind its old scores is as it was."""

import argparse
import json
import os
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from latency_tables import get_space, load_table, save_table
from latency_tables.errors import InputError
from pfnas_client import cnas
from pfnas_client.search.sources import SourceOptions
from pfnas_client.training import run
from tests.support.processes import latlab
from tests.support.searches import SMALL, TINY_SPACE, small_score, small_table, write_images

# Its scores are noisy, so that scoring a net again cannot show a change, and only a hash can.
PROJECT = {
    "q.py": """\
import json, random
from parts import depth
SCALE = 1.0
def helper(arch):
    from lazy import BONUS
    return depth.of(arch) + BONUS
def top1(arch):
    with open("calls.log", "a") as log:
        log.write("call\\n")
    with open("offset.json") as file:
        return SCALE * helper(arch) + json.load(file) + random.random()
""",
    "parts/__init__.py": "",
    "parts/depth.py": "from .weights import W\ndef of(arch):\n    return W * sum(arch['d'])\n",
    "parts/weights.py": "W = 1.0\n",
    "lazy.py": "BONUS = 1.0\n",
    "offset.json": "1.0",
}
COMMAND = ["search", "cnas", "cnas-small", "--accuracy", "q:top1", "-o", "out", "--evaluations"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Figure, "savefig", lambda figure, file, **_: file.write(b"a picture"))
    random.seed(0)
    Path("parts").mkdir()
    for name, text in PROJECT.items():
        Path(name).write_text(text)


@pytest.fixture(scope="module")
def limits():
    return cnas.Limits(SMALL)


def search(limits, source, **how):
    return cnas.search(limits, source, evaluations=4, method="paper", checkpoint="c.json", **how)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("q.py", "the module q"),
        ("parts/weights.py", "the module parts.weights"),
        ("lazy.py", "the module lazy"),
        ("offset.json", "the file offset.json"),
    ],
)
def test_an_edit_to_anything_that_the_function_uses_is_refused(name, named):
    latlab(*COMMAND, 3)
    Path(name).write_text(PROJECT[name].replace("1.0", "1.01"))
    assert named in latlab(*COMMAND, 4, status=2).stderr
    assert "Going on" not in latlab(*COMMAND, 4, "--force").stderr


def test_noise_a_comment_or_a_log_does_not_stop_a_search_from_resuming():
    latlab(*COMMAND, 3)
    Path("q.py").write_text("# A remark.\n" + PROJECT["q.py"])
    assert "Going on from the 3" in latlab(*COMMAND, 4).stderr


class Scorer:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, arch):
        return noisy(self.scale, arch)


def noisy(scale, arch):
    return float(np.sum(scale)) * small_score(arch) + random.random()


def with_settings(scale):
    settings = argparse.Namespace(scale=scale)
    return lambda arch: noisy(settings.scale, arch)


@pytest.mark.parametrize(
    "make",
    [
        lambda scale: partial(noisy, scale),
        lambda scale: partial(noisy, np.array([scale])),
        lambda scale: lambda arch: noisy(scale, arch),
        lambda scale: lambda arch, scale=scale: noisy(scale, arch),
        lambda scale: Scorer(scale).__call__,
        Scorer,
        with_settings,
    ],
)
def test_a_callable_with_other_values_inside_is_refused(limits, make):
    first = search(limits, make(1.0))
    assert search(limits, make(1.0)).evaluations == first.evaluations
    with pytest.raises(InputError, match="there is a change in"):
        search(limits, make(1.01))


def test_a_change_that_no_hash_sees_shows_when_a_net_is_scored_again(limits, monkeypatch):
    def score(arch):
        return small_score(arch) * float(os.environ["SCALE"])

    monkeypatch.setenv("SCALE", "1")
    search(limits, score)
    monkeypatch.setenv("SCALE", "1.001")
    with pytest.raises(InputError, match="scored .* then, and scores .* now"):
        search(limits, score)


def test_a_retrained_supernet_or_changed_images_are_refused():
    Path("tiny.yaml").write_text(TINY_SPACE)
    space = get_space("tiny.yaml")
    limits = cnas.Limits(space)

    def train(seed):
        schedule = run.Schedule(epochs=1, batch=8, seed=seed)
        run.train(space, Path("images"), Path("net"), None, schedule, force=True)

    write_images("images")
    train(seed=0)
    search(limits, "supernet:net")
    search(limits, "supernet:net/checkpoint.pt")
    train(seed=1)
    with pytest.raises(InputError, match="the supernet"):
        search(limits, "supernet:net")

    search(limits, "train:images", options=SourceOptions(train_steps=1), force=True)
    write_images("images", seed=1)
    with pytest.raises(InputError, match="the images"):
        search(limits, "train:images", options=SourceOptions(train_steps=1))


def test_a_changed_predictor_file_is_refused(space):
    def write_predictor():
        layers = {0: (4, 128), 2: (4, 4), 4: (4, 4), 6: (1, 4)}
        state = {f"{at}.weight": torch.rand(shape) for at, shape in layers.items()}
        torch.save(
            state | {f"{at}.bias": torch.rand(rows) for at, (rows, _) in layers.items()}, "p"
        )

    limits = cnas.Limits(space.at([224]))
    write_predictor()
    search(limits, "ofa:p")
    write_predictor()
    with pytest.raises(InputError, match="the predictor's file"):
        search(limits, "ofa:p")


def test_an_edited_table_is_refused():
    save_table(small_table(), "t.json")
    search(cnas.Limits(SMALL, latency=[(load_table("t.json"), 99)]), small_score)
    document = json.loads(Path("t.json").read_text())
    document["rows"][0]["ms"] *= 2
    Path("t.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="the tables"):
        search(cnas.Limits(SMALL, latency=[(load_table("t.json"), 99)]), small_score)
