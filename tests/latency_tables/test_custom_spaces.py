import copy
import json
import pickle
from pathlib import Path
from unittest.mock import create_autospec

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
from latency_tables.network.ops import Activation
from latency_tables.spaces import layout, variants
from latency_tables.spaces.counting import count_many
from latency_tables.spaces.plain_yaml import read_yaml
from latency_tables.spaces.released import upgrade_spec
from latency_tables.spaces.space import Space
from latency_tables.tables.file import table_bytes
from pfnas_client.cnas.rules import read_rules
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
        (["choices", "width"], ["!"] * 100_000, "at most 64 items"),
        (["order"], [0] * 100_000, "over 10,000 of its values"),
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


def one_layer(layer, **parts):
    return {"name": "mine", "resolutions": [32], "layers": [{"name": "body"} | layer]} | parts


CONV = {"block": "conv", "out": 8, "repeat": 3}
CHOSEN_STRIDES = {
    "shared": CONV | {"stride": {"choice": "s", "index": 0}},
    "next": CONV | {"stride": {"choice": "s"}},
    "variant": CONV | {"variant": {"choice": "s", "values": [{"stride": 1}, {"stride": 2}]}},
}


@pytest.mark.parametrize("layer", CHOSEN_STRIDES.values(), ids=CHOSEN_STRIDES)
def test_a_chosen_stride_goes_to_the_first_block_only(layer):
    net = get_space(one_layer(layer, choices={"s": [1, 2]})).largest().network()
    assert [block.output for block in net.blocks] == [(8, 16, 16)] * 3


def two_kinds_of_block(rules):
    """Has a ReLU in a built-in block, and then a ReLU and a GELU in a block of the user's."""
    description = {
        "resolutions": [8],
        "choices": {"out": [8, 16]},
        "blocks": {"own": [{"op": "conv", "out": 8, "act": "relu"}, {"op": "gelu"}]},
        "layers": [{"block": "conv", "out": {"choice": "out"}, "act": "relu"}, {"block": "own"}],
    }
    return variants.changed(get_space(description), rules)


def activations(space):
    ops = [node.op for block in space.largest().network().blocks for node in block.nodes]
    return [op.kind for op in ops if isinstance(op, Activation)]


def test_an_op_is_swapped_once_in_a_users_block_as_in_ours():
    assert activations(two_kinds_of_block(["relu=gelu", "gelu=tanh"])) == ["gelu", "gelu", "tanh"]


def test_a_released_space_keeps_its_double_swaps_under_another_key():
    today = two_kinds_of_block(["relu=gelu", "gelu=tanh"])
    released = Space(upgrade_spec(today.spec))
    assert activations(released) == ["gelu", "tanh", "tanh"]
    assert released.key != today.key
    assert get_space(released.spec) == released == Space(upgrade_spec(released.spec))


@pytest.mark.parametrize(("kind", "count"), [("shared", 1), ("next", 3), ("variant", 3)])
def test_a_released_space_keeps_its_repeated_strides_under_another_key(kind, count):
    choices = {"s": {"count": count, "options": [1, 2]}}
    today = get_space(one_layer(CHOSEN_STRIDES[kind], choices=choices))
    released = Space(upgrade_spec(today.spec))
    arch = released.largest()
    assert str(arch) == ",".join("2" * count) + "@32" and arch.network().output == (8, 4, 4)
    assert list(arch.by_slot()) == ["body.1", "body.2", "body.3"]
    assert released.key != today.key
    assert get_space(released.spec) == released == Space(upgrade_spec(released.spec))


def test_released_spaces_that_read_the_same_today_are_left_as_they_are():
    never_strides = CONV | {"variant": {"choice": "s", "values": [{"stride": 1}, {"kernel": 3}]}}
    spaces = [
        *map(get_space, ["fbnet", "cnas-resnet+relu=gelu+gelu=tanh", SPEECH]),
        get_space(one_layer(CHOSEN_STRIDES["next"] | {"repeat": 1}, choices={"s": [1, 2]})),
        get_space(one_layer(never_strides, choices={"s": [1, 2]})),
        two_kinds_of_block(["relu=silu"]),
        two_kinds_of_block(["hswish=silu", "silu=tanh"]),
    ]
    for space in spaces:
        assert upgrade_spec(space.spec) is space.spec


@pytest.mark.parametrize(("version", "side"), [(1, 4), (2, 16)])
def test_a_tables_space_is_read_as_the_version_of_its_file_meant_it(tmp_path, version, side):
    spec = get_space(one_layer(CHOSEN_STRIDES["shared"], choices={"s": [1, 2]})).spec
    table = {"format": "latlab-table", "version": version, "space": spec}
    (tmp_path / "t.json").write_text(json.dumps(table))
    assert get_space(tmp_path / "t.json").largest().network().output == (8, side, side)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"format": "latlab-table", "version": 1}', "is a kernel table"),
        ('{"format": "latlab-table", "space": {"name": "a"}}', "damaged: its space lacks"),
        ('{"d": [2, 2]}', "not a latlab table"),
        ("d: 2", "not JSON"),
    ],
)
def test_a_json_file_without_a_space_is_refused(tmp_path, text, problem):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(InputError, match=problem):
        get_space(tmp_path / "t.json")


def test_yaml_scalars_mean_what_they_look_like():
    text = "[064, -08, 1:30, no, On, 1_0, 2027-02-30, 1e-3, .5, TRUE, ~, =]"
    expected = [64, -8, "1:30", "no", "On", "1_0", "2027-02-30", 0.001, 0.5, True, None, "="]
    assert read_yaml(text) == expected


def test_yes_and_no_are_words_as_options_and_still_switch_a_flag(tmp_path):
    text = """
        description: 2027-02-30
        resolutions: 016
        choices: {on: [no, yes]}
        layers: [{block: conv, out: 064, bias: %s, bn: {choice: on}}]"""
    (tmp_path / "words.yaml").write_text(text % "off")
    (tmp_path / "flags.yaml").write_text(text % "false")
    space = get_space(tmp_path / "words.yaml")
    assert [space.parse(arch).counts.params for arch in ("no@16", "yes")] == [3 * 64, 5 * 64]
    assert space == get_space(tmp_path / "flags.yaml")


def aliases(form):
    """Returns a short flow sequence that stands for a billion values."""
    levels = (f"&a{n} {form % ', '.join([f'*a{n - 1}'] * 10)}" for n in range(1, 10))
    return f"[&a0 {{x: 1}}, {', '.join(levels)}]"


@pytest.mark.parametrize("form", ["[%s]", "{<<: [%s]}"])
@pytest.mark.parametrize(
    ("read", "text"),
    [
        (get_space, "exports: {a: [{op: exported, fragment: %s}]}"),
        (get_space, "description: %s"),
        (read_rules, "forbid: %s"),
    ],
)
def test_aliases_cannot_multiply_under_any_key_of_any_file(tmp_path, read, text, form):
    (tmp_path / "s.yaml").write_text(text % aliases(form))
    with pytest.raises(InputError, match="at most 500,000 values"):
        read(tmp_path / "s.yaml")


@pytest.mark.parametrize("text", ["&a [*a]", "[" * 5000, "!!int many", "!!bool maybe", "9" * 5000])
def test_yaml_that_cannot_be_built_is_refused(text):
    with pytest.raises(InputError):
        read_yaml(text)


@pytest.mark.parametrize(
    ("fragment", "problem"),
    [
        ([[1]], "fragment: Input should be a valid string"),
        ("{", "graph is malformed"),
        ({"nodes": [["Frobnicate", ["x"], ["y"], {}]]}, "holds 'Frobnicate'"),
        ({"nodes": [["Relu", ["z"], ["y"], {}]]}, "reads a tensor that nothing has made"),
        ({"weights": [["w", [10**6, 10**6], 0.1]]}, "1,000,000,000,000 weights"),
        ({"constants": [["c", "int64", [10**9], [1]]]}, "do not fill its shape"),
        ({"result": "z"}, "nothing makes its result"),
    ],
)
def test_a_fragment_in_a_description_is_checked(fragment, problem):
    def described(fragment):
        step = {"op": "exported", "fragment": fragment, "result": [3, 32, 32]}
        layer = {"block": "own", "unused": {"choice": "k"}}
        return get_space(one_layer(layer, choices={"k": [1, 2]}, blocks={"own": [step]}))

    relu = ["Relu", ["x"], ["y"], {}]
    sound = {"opset": 17, "result": "y", "nodes": [relu], "weights": [], "constants": []}
    assert described(json.dumps(sound)).largest().network().output == (3, 32, 32)
    with pytest.raises(InputError, match=f"blocks > own.*{problem}"):
        described(json.dumps(sound | fragment) if isinstance(fragment, dict) else fragment)


def test_a_transformer_is_a_block_type_and_a_users_block_of_that_name_comes_first():
    def kinds(**description):
        patches = {"block": "conv", "out": 16, "kernel": 4, "stride": 4}
        layers = [patches, {"block": "attention", "heads": {"choice": "heads"}} | description]
        blocks = {"blocks": own} if own else {}
        space = get_space({"resolutions": 16, "choices": {"heads": [2]}, "layers": layers} | blocks)
        return [type(node.op).__name__ for node in space.largest().network().blocks[1].nodes]

    own = {}
    assert "Attention" in kinds(block="transformer", norm_first="no")
    assert kinds(block="transformer", norm_first="no")[-1] == "LayerNorm"
    own = {"attention": [{"op": "conv", "out": 8, "groups": "$heads", "bn": False}]}
    assert kinds() == ["Conv"]


def dense_space(layers):
    steps = [{"op": "conv", "out": "$growth"}, {"op": "concat", "with": "input"}]
    layer = {"block": "dense", "growth": {"choice": "growth"}, "repeat": layers}
    return one_layer(layer, choices={"growth": [8, 16]}, blocks={"dense": steps})


def test_concatenating_layers_cost_as_much_as_their_blocks_and_not_their_histories(monkeypatch):
    counted = create_autospec(Space.slot_recipe, side_effect=Space.slot_recipe)
    monkeypatch.setattr(Space, "slot_recipe", counted)
    get_space(dense_space(16))
    assert counted.call_count == 2 * sum(range(1, 17))  # There are 131,070 cells.
    with pytest.raises(InputError, match="too large at layer body.18: .* 300,000 combinations"):
        get_space(dense_space(100))


def test_a_space_is_refused_once_its_blocks_hold_too_many_ops(monkeypatch):
    monkeypatch.setattr(layout, "MAX_TOTAL_SIZE", 100)
    with pytest.raises(InputError, match="too large at layer body.[2-5]: .* 100 ops"):
        get_space(dense_space(12))


def test_modules_are_exported_when_needed_and_all_of_them_before_the_space_leaves():
    made = []

    def dense(shape, width):
        made.append((shape, width))
        return nn.Linear(shape[-1], width)

    layer = {"block": dense, "width": {"choice": "width"}, "repeat": 2}
    description = {"input": ["r", 5], "resolutions": [8, 16], "choices": {"width": [2, 3, 4]}}
    space = get_space(description | {"layers": [layer]})
    assert len(made) == 2  # These are the smallest net's.
    archs = space.at([16]).sample(60, seed=0)
    assert set(map(space.parse, map(str, archs))) == set(archs) and len(made) == 2

    seed = torch.get_rng_state()
    assert count_many(space, space.encode(["4,3@16"] * 60))[0, 0] == 6 * 4 + 5 * 3
    assert len(made) == 4 and torch.equal(seed, torch.get_rng_state())

    sent = pickle.loads(pickle.dumps(space.at([16])))
    assert len(sent.spec["exports"]) == len(made) == 2 * (3 + 9)
    untouched = get_space(description | {"layers": [layer]})
    assert sent == untouched and json.dumps(space.spec) == json.dumps(untouched.spec)
