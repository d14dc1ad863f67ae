import csv
import io
import json

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from latency_tables import get_space
from latency_tables.errors import InputError, NotCoveredError
from latency_tables.exchange import peer_yaml, peers
from latency_tables.exchange.formats import export_files
from latency_tables.tables.file import parse_table, table_bytes
from tests.latency_tables.test_table import exact_table
from tests.support import ofa_package


def texts(table, name):
    return {file: content.decode() for file, content in export_files(table, name).items()}


@pytest.mark.parametrize(
    ("name", "dialect"),
    [("ofa-mbv3-w1.2", "ofa"), ("ofa-mbv3-w1.0", "nsganetv2"), ("ofa-proxyless-w1.3", "proxyless")],
)
def test_export_then_import_changes_no_sum(name, dialect):
    table = exact_table(get_space(name))
    back = peers.import_texts(table.space, texts(table, dialect))
    archs = table.space.sample(100, seed=0)
    np.testing.assert_allclose(back.predict_many(archs), table.predict_many(archs))
    assert back.error is None and back.predict(archs[0]).high_ms is None


@pytest.mark.parametrize(
    ("name", "folder", "dialect"),
    [
        ("ofa-mbv3-w1.2", "note10", "ofa"),
        ("ofa-mbv3-w1.0", "i7-8700k", "nsganetv2"),
        ("ofa-mbv3-w1.2", "i7-8700k", "nsganetv2"),
        ("ofa-proxyless-w1.0", "proxyless", "proxyless"),
    ],
)
def test_import_then_export_keeps_every_published_mean(data, name, folder, dialect):
    table = peers.import_path(get_space(name), data / folder)
    for file, text in texts(table, dialect).items():
        source = data / folder / file if dialect == "ofa" else next((data / folder).glob("*.yaml"))
        published, ours = (yaml.load(t, yaml.CSafeLoader) for t in (source.read_text(), text))
        assert len(ours) > 60
        assert {key: published[key]["mean"] for key in ours} == {
            k: v["mean"] for k, v in ours.items()
        }


def test_a_published_table_with_holes_refuses_only_the_nets_that_need_them(data):
    space = get_space("ofa-proxyless-w1.0").at([224])
    table = peers.import_path(space, data / "proxyless")
    assert table(space.largest()) > table(space.smallest()) > 0
    with pytest.raises(NotCoveredError, match="expand 4"):
        table(space.largest().to_dict() | {"e": [4] * 21})


def test_ofas_tutorial_reader_returns_our_totals(table, tmp_path):
    for file, text in texts(table, "ofa").items():
        (tmp_path / file).write_text(text)
    reader = ofa_package.tutorial_reader(tmp_path, table.space.resolutions)
    for arch in table.space.sample(50, seed=0):
        assert reader.predict_efficiency(arch.to_dict()) == pytest.approx(table(arch))


def test_ofas_proxyless_reader_returns_our_totals(tmp_path):
    table = exact_table(get_space("ofa-proxyless-w1.3"))
    (tmp_path / "t.yaml").write_text(texts(table, "proxyless")["table.yaml"])
    with ofa_package.old_yaml():
        reader = ofa_package.ofa("nas.efficiency_predictor").ProxylessNASLatencyTable(
            url=str(tmp_path / "t.yaml")
        )
    supernet = ofa_package.supernet(table.space.name)
    for arch in table.space.sample(3, seed=0):
        found = reader.predict_network_latency(ofa_package.subnet(supernet, arch), arch.resolution)
        assert found == pytest.approx(table(arch))


def test_both_of_ofas_finders_take_a_table_unchanged(table):
    class Accuracy:
        arch_encoder = ofa_package.ofa("nas.accuracy_predictor.arch_encoder").MobileNetArchEncoder(
            image_size_list=list(table.space.resolutions)
        )

        def predict_acc(self, archs):
            return np.array([sum(arch["d"]) for arch in archs], dtype=float)

        predict_accuracy = predict_acc

    how = {"population_size": 12, "max_time_budget": 3}
    tutorial = ofa_package.ofa("tutorial.evolution_finder").EvolutionFinder(
        "note10", 20, table, Accuracy(), **how
    )
    general = ofa_package.ofa("nas.search_algorithm").EvolutionFinder(table, Accuracy(), **how)
    for _, (_, arch, latency) in (
        tutorial.run_evolution_search(),
        general.run_evolution_search(20),
    ):
        assert table(arch) == latency <= 20


def test_a_table_for_another_width_names_the_key_it_lacks(table):
    with pytest.raises(
        InputError, match="lacks Conv-input:160x160x3-output:80x80x16.*another width"
    ):
        peers.import_texts(get_space("ofa-mbv3-w1.0"), texts(table, "ofa"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: {mean: 1.0}\nb: {mean: fast}", "line 2, 'b': the mean 'fast'"),
        ("a: {mean: 0}", "not a positive number"),
        ("a: {std: 1.0}", "line 1: 'a' has no mean"),
        ("a: &x [1]\nb: *x", "line 1: expected"),
        ("a: {mean: 1.0}\na: {mean: 2.0}", "appears twice"),
        ("", "none of the formats"),
    ],
)
def test_a_bad_yaml_table_is_refused_with_its_line(space, text, message):
    with pytest.raises(InputError, match=message):
        peers.import_texts(space, {"t.yaml": text})


@given(st.text("ab:{}[]- \n&*mean1.", max_size=40))
def test_arbitrary_yaml_is_refused_cleanly(text):
    with pytest.raises(InputError):
        peers.import_texts(get_space("ofa-mbv3-w1.2"), {"t.yaml": text})


def test_a_format_that_cannot_hold_a_space_lists_those_that_can():
    with pytest.raises(InputError, match="use json, csv$"):
        export_files(exact_table(get_space("fbnet")), "ofa")


def test_csv_has_every_row_and_no_formula(table):
    document = json.loads(table_bytes(table))
    document["rows"][0]["params"]["act"] = "=cmd()"
    rows = list(
        csv.DictReader(io.StringIO(texts(parse_table(json.dumps(document)), "csv")["table.csv"]))
    )
    assert [float(row["latency_ms"]) for row in rows] == table.row_ms.tolist()
    assert rows[0]["act"] == "'=cmd()"


def test_only_an_unedited_export_is_recognised_as_ours(table, tmp_path):
    path, text = tmp_path / "224_lookup_table.yaml", texts(table, "ofa")["224_lookup_table.yaml"]
    assert not peers.EXPORTED_YAML.recognises(path)
    measured_by_another_tool = text.partition("\n")[2]
    edited = text.replace("mean: ", "mean: 1", 1)
    for content, is_ours in [(text, True), (measured_by_another_tool, False), (edited, False)]:
        path.write_text(content)
        assert peers.EXPORTED_YAML.recognises(path) == is_ours


def test_two_files_for_one_resolution_are_refused(table):
    text = texts(table, "ofa")["224_lookup_table.yaml"]
    files = {"cpu.yaml": text, "gpu.yaml": text.replace("mean: ", "mean: 1")}
    with pytest.raises(InputError, match="cpu.yaml and gpu.yaml both have rows for 224 px"):
        peers.import_texts(table.space, files)


def test_reading_stops_at_the_limit_of_rows_over_all_files(space, monkeypatch):
    monkeypatch.setattr(peer_yaml, "MAX_ROWS", 100)
    text = "".join(f"key{number}: {{mean: 1}}\n" for number in range(60))
    with pytest.raises(InputError, match="b.yaml, line 41: .* at most 100 rows"):
        peers.import_texts(space, {"a.yaml": text, "b.yaml": text})
