import copy
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from latency_tables import LatlabError, get_space, load_table, save_table
from latency_tables.errors import InputError
from latency_tables.lowering.model_file import model_bytes
from latency_tables.tables.file import table_bytes
from tests.latency_tables.test_lowering import assert_lowerings_agree
from tests.support import simulated

EXAMPLES = Path(__file__).parents[2] / "examples"
SPEECH = {
    "name": "speech",
    "input": [40, 1, "r"],
    "resolutions": [49, 98],
    "choices": {"width": [32, 48], "act": ["relu", "silu", "gelu"], "gated": [False, True]},
    "blocks": {
        "halves": [
            {"op": "take", "start": 0, "stop": "$in * 0.5", "name": "kept"},
            {"op": "conv", "from": "input", "out": 8, "kernel": [1, 5], "act": "$act"},
            {"op": "concat", "with": "kept"},
            {"op": "shuffle", "groups": 2, "name": "image"},
            {"op": "global_mean"},
            {"op": "sigmoid", "name": "gate"},
            {"op": "scale", "from": "image", "with": "gate"},
        ]
    },
    "layers": [
        {"block": "separable", "out": {"choice": "width"}, "kernel": [1, 9], "stride": [1, 2]},
        {"block": "halves", "act": {"choice": "act"}, "repeat": 2},
        {"block": "mbconv", "out": 16, "kernel": 3, "expand": 2, "se": {"choice": "gated"}},
        {"block": "upsample", "factor": [1, 2]},
        {"block": "mean_pool", "kernel": [1, 2], "stride": [1, 2]},
        {"block": "conv", "out": 4, "kernel": [1, 3], "dilation": 2, "act": "tanh"},
    ],
}


def changed(path, value):
    spec = place = copy.deepcopy(SPEECH)
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return spec


@pytest.mark.parametrize("source", [SPEECH, EXAMPLES / "denoiser.yaml"], ids=["dict", "file"])
def test_a_users_blocks_compute_the_same_on_every_runtime(source):
    space = get_space(source)
    for arch in (space.smallest(), space.largest(), *space.sample(2, seed=0)):
        assert space.parse(str(arch).lower()) == space.parse(arch.to_dict()) == arch
        assert_lowerings_agree(arch.network())
        assert all(model_bytes(arch.network(), kind, 1, "int8") for kind in ("onnx", "tflite"))


def test_a_file_in_other_letter_case_with_windows_line_ends_is_the_same_space(tmp_path):
    text = (EXAMPLES / "denoiser.yaml").read_text()
    (tmp_path / "Denoiser.YML").write_bytes(text.upper().replace("\n", "\r\n").encode("utf-8-sig"))
    assert get_space(tmp_path / "Denoiser.YML") == get_space(EXAMPLES / "denoiser.yaml")


def test_a_table_carries_its_space_and_rules_change_a_file(tmp_path):
    space = get_space(SPEECH)
    save_table(table := simulated.build(space, seconds=10), tmp_path / "t.json")
    archs = get_space(tmp_path / "t.json").sample(20, seed=1)
    assert np.allclose(
        load_table(tmp_path / "t.json").predict_many(archs), simulated.truth(archs), 0.05
    )
    assert json.loads(table_bytes(table))["error"]["nets"] >= 8
    smooth = get_space(f"{EXAMPLES / 'denoiser.yaml'}+relu=gelu+no-relu")
    assert smooth.name == "denoiser+relu=gelu+no-relu"


def test_a_space_of_a_dozen_nets_keeps_some_to_fit_to():
    layers = [{"block": "conv", "out": {"choice": "w"}, "kernel": {"choice": "k"}}]
    choices = {"w": [8, 16, 24, 32], "k": [1, 3, 5]}
    space = get_space({"resolutions": 32, "choices": choices, "layers": layers})
    assert json.loads(table_bytes(simulated.build(space, seconds=5)))["error"]["nets"] == 3


@pytest.mark.parametrize(
    ("path", "value", "problem"),
    [
        (["name"], "fbnet", "name of a built-in space"),
        (["layer"], [], "layer: unknown key; there are name"),
        (["resolutions"], None, "resolutions is missing"),
        (["choices", "width"], [32, 32], "listed twice"),
        (["choices", "extra"], [1, 2], "extra: no layer"),
        (["choices", "r"], [1, 2], "cannot be named"),
        (["layers", 0, "block"], "seperable", "layer layer1: unknown block 'seperable'; there are"),
        (["layers", 0, "kernal"], 3, "it takes out, kernel, stride"),
        (["layers", 0, "out"], {"choice": "wide"}, "layer1: wide is no choice; there are width"),
        (["layers", 1, "strides"], 2, r"no step uses \$strides"),
        (["layers", 0, "out"], {"choice": "width", "values": [1]}, "2 options, and 1 values"),
        (["layers", 0, "out"], {"options": [1]}, "write out as"),
        (["layers", 0, "kernel"], 0, "0 is no size"),
        (["layers", 0, "depth"], {"choice": "width", "values": [0, 1]}, "must always hold a block"),
        (["layers", 2, "out"], 10**9, "at most 536,870,912 elements"),
        (["layers", 2, "repeat"], 10**9, "less than or equal to 512"),
        (["blocks", "halves", 1, "from"], "later", "no earlier step is named 'later'"),
        (["blocks", "halves", 1, "out"], "$size", r"'\$size' is not set"),
        (["blocks", "halves", 2, "op"], "add", "cannot add shapes"),
    ],
)
def test_a_mistake_is_named(path, value, problem):
    with pytest.raises(InputError, match=problem):
        get_space(changed(path, value))


def places(value, path=()):
    children = enumerate(value) if isinstance(value, list) else ()
    for key, child in value.items() if isinstance(value, dict) else children:
        yield (*path, key)
        yield from places(child, (*path, key))


JUNK = [None, -1, 0, 2.5, 1e99, float("nan"), True, "", "x", "$x * y", [], [[1]], {}, {"choice": 3}]


@pytest.mark.parametrize("value", JUNK, ids=repr)
@given(path=st.sampled_from(list(places(SPEECH))))
def test_any_wrong_value_gives_a_message_or_a_space_that_works(path, value):
    try:
        space = get_space(changed(path, value))
    except LatlabError as error:
        assert str(error)
    else:
        assert model_bytes(space.largest().network(), "onnx")


def test_anchors_that_multiply_are_refused_quickly(tmp_path):
    lines = ["a0: &a0 [1, 1]", *(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 30}]" for n in range(1, 7))]
    (tmp_path / "s.yaml").write_text("\n".join(lines))
    with pytest.raises(InputError, match="at most 500,000 values"):
        get_space(tmp_path / "s.yaml")


def gated(shape, width, skip, gate=nn.GLU):
    if skip:
        return nn.Identity()
    return nn.Sequential(nn.Conv1d(shape[0], 2 * width, 3), nn.BatchNorm1d(2 * width), gate(1))


def test_torch_modules_become_plain_data_with_their_counts_and_shapes():
    stem = {"block": gated, "width": 8, "skip": False, "gate": nn.GLU}
    layer = {"block": gated, "width": {"choice": "w"}, "skip": {"choice": "skip"}, "repeat": 2}
    choices = {"w": [8, 16], "skip": [True, False]}
    space = get_space(
        {"input": [4, "r"], "resolutions": [20, 40], "choices": choices, "layers": [stem, layer]}
    )
    assert get_space(yaml.safe_load(yaml.safe_dump(space.spec, sort_keys=False))) == space
    arch = space.parse("16,8:false,true@40")
    same = nn.Sequential(gated((4,), 8, False), gated((8,), 16, False))
    assert arch.counts.params == sum(p.numel() for p in same.parameters())
    assert arch.counts.macs == 38 * 16 * 4 * 3 + 36 * 32 * 8 * 3
    session = onnxruntime.InferenceSession(model_bytes(arch.network(), "onnx", batch=3))
    (y,) = session.run(None, {"input": np.ones((3, 4, 40), np.float32)})
    assert y.shape == same(torch.ones(3, 4, 40)).shape and np.isfinite(y).all()
    with pytest.raises(InputError, match="runs as ONNX, not on TFLite"):
        model_bytes(arch.network(), "tflite")
    with pytest.raises(InputError, match="not exported for shape"):
        space.parse("16,8:false,true@30").network()


def test_a_python_file_that_fails_names_its_line(tmp_path):
    (tmp_path / "mine.py").write_text("print('hello')\nSPACE = undefined\n")
    with pytest.raises(InputError, match="mine.py: line 2: NameError"):
        get_space(tmp_path / "mine.py")


def test_a_key_that_is_given_twice_is_refused(tmp_path):
    (tmp_path / "s.yaml").write_text("choices:\n  k: [3, 9]\n  k: [5, 7]\n")
    with pytest.raises(InputError, match="line 3: k is given twice"):
        get_space(tmp_path / "s.yaml")
