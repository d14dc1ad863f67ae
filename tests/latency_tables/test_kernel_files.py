"""The kernel part of a table's file, and the prices that come from it."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latency_tables import LatlabError, get_space, read_model
from latency_tables.errors import InputError, NotCoveredError
from latency_tables.kernels import features, levelling
from latency_tables.kernels.trees import LEAF, Forest, Trees
from latency_tables.lowering.model_file import model_bytes
from latency_tables.tables import derived, kernel_table
from latency_tables.tables.file import parse_table, table_bytes
from tests.support import kernels, models
from tests.support.tables import document_of

RESIDUAL = read_model(models.residual().SerializeToString())


@pytest.fixture(scope="module")
def files():
    return {1: kernels.released_file(), 2: table_bytes(kernels.released_table())}


@pytest.fixture
def ops():
    """A table that has derived nothing yet."""
    return parse_table(kernels.released_file())


def prices(content):
    table, arch = parse_table(content), get_space("cnas-small").at([32]).largest()
    found = [table.predict(RESIDUAL), table.predict(kernels.graph(arch.network()))]
    return [prediction.result() for prediction in (*found, table.predict(arch))]


@pytest.mark.parametrize("version", [1, 2])
def test_a_new_feature_and_another_order_change_no_price(files, version, monkeypatch):
    expected, sizes = prices(files[1]), features._sizes
    monkeypatch.setattr(features, "FEATURES", ("new", *reversed(features.FEATURES)))
    monkeypatch.setattr(features, "_sizes", lambda geometry: sizes(geometry) | {"new": 1e9})
    assert prices(files[version]) == expected


def test_levelling_terms_are_found_by_name(ops, monkeypatch):
    _, described = ops.pricer.kernels(RESIDUAL)
    net = levelling.ProfiledKernels(described, np.full(len(described), 0.05))
    expected = ops.body.level.shares_ms(net, 1.0)
    monkeypatch.setattr(levelling, "_TERMS", levelling._TERMS[::-1])
    assert ops.body.level.shares_ms(net, 1.0) == pytest.approx(expected)
    assert expected.sum() == pytest.approx(1) and np.ptp(expected) > 0


@pytest.mark.parametrize("place", ["terms", "limits", "trees", "level"])
def test_a_file_that_needs_an_unknown_feature_is_refused_by_name(ops, place):
    document = document_of(ops)
    row = document["rows"][0]
    if place == "trees":
        row["trees"]["features"][0] = "sparsity"
    else:
        (document["level"]["terms"] if place == "level" else row[place])["sparsity"] = 1.0
    with pytest.raises(InputError, match="needs the .*'sparsity'"):
        parse_table(json.dumps(document))


def test_trees_are_listed_level_by_level():
    trees = Trees(
        features=["stride", "macs"],
        roots=[0, 5],
        splits=[0, LEAF, 1, LEAF, LEAF, LEAF],
        values=[1.5, 10, 100, 20, 30, 0.5],
    )
    three = features.KernelFeatures(["a"] * 3, np.zeros((3, len(features.FEATURES))))
    three["stride"][:], three["macs"][:] = [1, 2, 2], [500, 100, 101]
    assert Forest(trees).predict(three.values).tolist() == [10.5, 20.5, 30.5]


@pytest.mark.parametrize("version", [1, 2])
@given(data=st.data(), junk=st.sampled_from([None, -1, 10**9, "x", [], [[]], {}]))
def test_a_damaged_table_is_refused_or_still_gives_a_positive_number(files, version, data, junk):
    document = json.loads(files[version])
    place = document
    key = data.draw(st.sampled_from(["rows", "rules", "interval", "exceptions", "level"]))
    while isinstance(place[key], dict | list) and place[key] and data.draw(st.integers(0, 5)):
        place = place[key]
        key = data.draw(st.sampled_from(list(place if type(place) is dict else range(len(place)))))
    place[key] = junk
    try:
        found = parse_table(json.dumps(document)).predict(RESIDUAL)
        assert 0 < found.low_ms <= found.latency_ms <= found.high_ms < np.inf
    except LatlabError as error:
        assert "damaged" in str(error) or "cannot price" in str(error)


@pytest.mark.parametrize("junk", [None, "1", [1]])
@pytest.mark.parametrize("name", ["splits", "values"])
def test_a_tree_with_anything_but_its_numbers_is_refused(ops, name, junk):
    document = document_of(ops)
    document["rows"][0]["trees"][name][1] = junk
    with pytest.raises(InputError, match="damaged"):
        parse_table(json.dumps(document))


def test_a_rule_that_would_never_end_is_refused(ops):
    document = document_of(ops)
    loop = {"condition": "dense", "if_true": 0, "if_false": 0}
    document["rules"]["Conv"] = {"steps": [loop], "start": 0}
    with pytest.raises(InputError, match="fusion rules are malformed"):
        parse_table(json.dumps(document))


def test_loading_imports_no_other_library(files, tmp_path):
    path = tmp_path / "ops.json"
    path.write_bytes(files[1])
    program = (
        "import sys, latency_tables; latency_tables.load_table(sys.argv[1]); print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, path], text=True)
    assert not {"pydantic", "onnx", "scipy", "sklearn", "yaml"} & set(printed.split())


def test_a_kernel_far_beyond_those_measured_or_of_no_fixed_shape_has_no_price(ops):
    body = "(float[1,16,64,64] x) => (float[1,16,4,4] y) { y = Conv(x, w) }"
    with pytest.raises(NotCoveredError, match="with kernel height 61 at node_y"):
        ops.predict(models.from_text(body, w=(16, 16, 61, 61)).SerializeToString())
    sparse = models.from_text("(float[9] x) => (int64[1,K] y) { y = NonZero(x) }")
    with pytest.raises(NotCoveredError, match="only running the model shows"):
        ops.predict(sparse.SerializeToString())
    with pytest.raises(InputError, match="runs onnx files, and the model is tflite"):
        ops.predict(model_bytes(get_space("cnas-tinyml").smallest().network(), "tflite"))


def test_an_op_that_was_only_seen_inside_a_fusion_is_not_free_elsewhere(ops):
    body = "(float[1,16,8,8] x) => (float[1,16,8,8] y) { r = Relu(x) y = Erf(r) }"
    with pytest.raises(NotCoveredError, match="Erf at node_y"):
        ops.predict(models.from_text(body).SerializeToString())


@pytest.mark.parametrize(
    ("model_format", "name"),
    [("onnx", "ofa-mbv3-w1.0"), ("onnx", "ofa-resnet50"), ("tflite", "fbnet")],
)
def test_an_arch_costs_what_its_model_file_does(model_format, name):
    table, space = kernels.released_table(model_format), get_space(name)
    space = space.at(space.resolutions[:1])
    for arch in space.sample(2, seed=0):
        as_file = table(model_bytes(arch.network(), model_format))
        assert table.on(space)(arch) == pytest.approx(as_file, rel=0.05)


@pytest.mark.parametrize("name", ["cnas-small", "cnas-tinyml"])
def test_an_arch_has_one_price_whichever_resolutions_were_derived(ops, name, monkeypatch):
    # Blocks have equal shapes at different resolutions here, as each is twice the one before.
    space = get_space(name).at([16, 32, 64])
    archs = space.at([32]).sample(5, seed=0)
    expected = [pytest.approx(found.result()) for found in ops.predict_archs(archs, space)]
    monkeypatch.setattr(derived, "_BLOCKS_AT_ONCE", 7)
    for resolutions in ([16, 32], [32, 64]):
        table = ops.on(space.at(resolutions))
        assert [table.predict(str(arch)).result() for arch in archs] == expected
    assert [ops.predict(arch).result() for arch in archs] == expected
    mixed = ops.predict_many([*archs, RESIDUAL])
    assert mixed == pytest.approx([*map(ops, archs), ops(RESIDUAL)])


@pytest.fixture
def derivations(monkeypatch):
    """Lists the resolutions of each table that is derived."""
    calls = []

    def derive(heading, pricer, model_format, space):
        calls.append(space.resolutions)
        return derived.derive_block_table(heading, pricer, model_format, space)

    monkeypatch.setattr(kernel_table, "derive_block_table", derive)
    return calls


def tiny_space():
    layers = [{"block": "conv", "out": 16, "kernel": {"choice": "k"}}]
    return get_space(
        {"name": "tiny", "resolutions": [32], "choices": {"k": [1, 3]}, "layers": layers}
    )


def test_first_lookups_at_the_same_time_derive_once(ops, derivations):
    with ThreadPoolExecutor(8) as pool:
        tables = list(pool.map(ops.on, [get_space("cnas-small").at([32])] * 8))
    assert derivations == [(32,)] and all(table is tables[0] for table in tables)


def test_lookups_that_cycle_through_many_resolutions_derive_each_once(ops, derivations):
    archs = [tiny_space().at([resolution]).largest() for resolution in range(20, 45)]
    for arch in archs * 2:
        ops(arch)
    assert derivations == [(resolution,) for resolution in range(20, 45)]


def test_a_first_lookup_reads_each_block_once(ops, monkeypatch):
    graphs, graph_of = [], derived.graph_of
    monkeypatch.setattr(derived, "graph_of", lambda *how: graphs.append(how) or graph_of(*how))
    table = ops.on(get_space("cnas-small").at([32, 48]))
    whole_nets = len(table.space.resolutions)
    assert len(graphs) == len(table.row_ms) + whole_nets


def test_it_can_be_sent_to_another_process(ops):
    assert pickle.loads(pickle.dumps(ops))(RESIDUAL) == ops(RESIDUAL)
