import copy
import json
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latency_tables import LatlabError, cost_matrix, get_space, load_table, save_table
from latency_tables.base.typed_json import to_json
from latency_tables.errors import InputError, NotCoveredError
from latency_tables.spaces.builtin_spaces import space_names
from latency_tables.tables.file import parse_table, table_bytes
from tests.support import simulated
from tests.support.random_spaces import space_descriptions
from tests.support.tables import document_of, exact_table, results_of


@pytest.mark.parametrize("name", space_names())
def test_every_route_sums_the_blocks_of_the_network(name):
    table = exact_table(get_space(name))
    archs = table.space.sample(40, seed=0)
    expected = simulated.truth(archs)
    for given_as in (archs, list(map(str, archs)), [arch.to_dict() for arch in archs]):
        np.testing.assert_allclose(table.predict_many(given_as), expected)
        np.testing.assert_allclose([table.predict(a).latency_ms for a in given_as], expected)
    np.testing.assert_allclose(table.predict_many(table.space.encode(archs)), expected)
    assert sum(table.breakdown(archs[0]).values()) == pytest.approx(expected[0])


def test_one_prediction_and_many_have_the_same_interval(table):
    arch = table.space.sample(1, seed=0)[0]
    prediction = table.predict(arch.to_dict())
    assert prediction.low_ms < prediction.latency_ms < prediction.high_ms
    assert prediction.result() == pytest.approx(results_of(table, [arch])[0])
    assert prediction.arch == str(arch)
    assert results_of(table, []) == []


def test_a_table_survives_a_file_and_another_process(table, tmp_path):
    save_table(table, tmp_path / "t.json")
    assert document_of(load_table(tmp_path / "t.json")) == document_of(table)
    arch = table.space.largest()
    assert pickle.loads(pickle.dumps(table))(arch) == table(arch)
    assert [path.name for path in tmp_path.iterdir()] == ["t.json"]


def test_loading_a_table_imports_nothing_but_numpy(table, tmp_path):
    save_table(table, tmp_path / "t.json")
    script = (
        "import sys, numpy.random; before = set(sys.modules)\n"
        "from latency_tables import load_table\n"
        "t = load_table(sys.argv[1]); t.predict(t.space.sample(1)[0]).high_ms\n"
        "print(*{m.split('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    found = subprocess.check_output([sys.executable, "-c", script, tmp_path / "t.json"], text=True)
    assert set(found.split()) <= {"latency_tables", "numpy"}


def test_a_missing_row_or_resolution_is_never_a_number(table):
    arch = table.space.largest()
    document = copy.deepcopy(document_of(table))
    document["rows"][table.layout.rows_of(table.space.encode([arch]))[0][4]]["ms"] = None
    holed = parse_table(json.dumps(document))
    for route in (holed.predict, lambda a: holed.predict_many([a])):
        with pytest.raises(NotCoveredError, match=r"no number for stage1\.2 .*kernel 7"):
            route(arch)
        with pytest.raises(NotCoveredError, match="resolution 128 .* 160, 176"):
            route(arch.to_dict() | {"r": 128})
    assert holed(table.space.smallest()) == table(table.space.smallest())


@pytest.mark.parametrize(
    "codes", [[[0] * 44 + [224]], [[3] + [0] * 44 + [224]], [[-1] + [0] * 44 + [224]]]
)
def test_a_bad_encoded_array_is_refused(table, codes):
    with pytest.raises(InputError, match="encoded"):
        table.predict_many(np.array(codes))


def test_a_newer_format_is_refused_by_name(table):
    with pytest.raises(InputError, match="latlab-table version 3"):
        parse_table(json.dumps(document_of(table) | {"version": 3}))


@pytest.fixture(scope="module")
def small_table():
    return simulated.build(get_space("fbnet-cifar100"), seconds=3)


@given(st.data())
def test_a_damaged_file_is_refused_or_still_gives_positive_numbers(small_table, data):
    document = holder = json.loads(table_bytes(small_table))
    while True:
        key = data.draw(
            st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder)))
        )
        if not (
            isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 3))
        ):
            break
        holder = holder[key]
    holder[key] = data.draw(st.sampled_from([None, -1, 10**12, "x", [], {}, [[1]], float("nan")]))
    try:
        table = parse_table(json.dumps(document))
        json.dumps(to_json(table.summary()), allow_nan=False)
        assert all(r["latency_ms"] > 0 for r in results_of(table, table.space.sample(3, seed=0)))
    except LatlabError as error:
        assert str(error)


def test_the_cost_matrix_adds_up_to_the_prediction():
    table = exact_table(get_space("fbnet"))
    matrix, arch = cost_matrix(table), table.space.sample(1, seed=0)[0]
    picked = [matrix.choices.index({"ops": op}) for op in arch.to_dict()["ops"]]
    assert matrix.ms.shape == (22, 9)
    assert matrix.fixed_ms + matrix.ms[range(22), picked].sum() == pytest.approx(table(arch))


def test_the_cost_matrix_marks_layers_that_may_be_left_out(table):
    matrix = cost_matrix(table, 160)
    assert matrix.ms[:4, matrix.choices.index({})].tolist() == [np.inf, np.inf, 0, 0]
    with pytest.raises(InputError, match="depends on other layers"):
        cost_matrix(exact_table(get_space("ofa-resnet50").at([224])))


def test_a_file_whose_keys_were_sorted_gives_the_same_numbers(table):
    archs = table.space.sample(5, seed=0)
    resorted = parse_table(json.dumps(document_of(table), sort_keys=True))
    for spell in (str, lambda arch: arch.to_dict()):
        assert list(map(resorted, map(spell, archs))) == list(map(table, archs))


@given(space_descriptions())
def test_a_saved_and_loaded_table_is_the_same_table(description):
    table = exact_table(get_space(description))
    loaded = parse_table(table_bytes(table))
    archs = table.space.sample(5, seed=0)
    assert (loaded.heading, loaded.body, loaded.space) == (table.heading, table.body, table.space)
    assert loaded.layout.keys == [row.key for row in table.body.rows]
    assert loaded.predict_many(archs) == pytest.approx(simulated.truth(archs))


def test_every_route_refuses_a_choice_that_is_no_option():
    table = exact_table(get_space("cnas-resnet"))
    for route in (table, table.predict, table.breakdown, lambda a: table.predict_many([a])):
        with pytest.raises(InputError, match=r"ks\[0\] is '7'"):
            route("6,6,5:7,7,7:6,6,6@41")


def test_a_first_lookup_does_not_grow_with_the_combinations_of_choices():
    """Twelve concatenating layers make 8,190 cells, where a table of lookups had 800,000."""
    grow = [{"op": "conv", "out": "$growth"}, {"op": "concat", "with": "input"}]
    layers = [{"block": "grow", "growth": {"choice": "growth"}, "repeat": 12}]
    description = {"choices": {"growth": [8, 16]}, "blocks": {"grow": grow}, "layers": layers}
    table = exact_table(get_space(description | {"resolutions": [16]}))
    arch = table.space.largest()
    tracemalloc.start()
    ms = table.predict(str(arch)).latency_ms
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ms == pytest.approx(simulated.truth([arch])[0]) and peak_bytes < 100_000
