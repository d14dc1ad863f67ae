import json
import shutil

import numpy as np
import onnx
import pytest

from latency_tables import get_space
from latency_tables.errors import InputError, MeasurementError
from latency_tables.exchange.records import read_records
from latency_tables.spaces.counting import count_many
from latency_tables.tables.heading import SizeLimit
from pfnas_client import cnas
from pfnas_client.cnas.rules import read_rules
from pfnas_client.training.images import ImageFolder
from tests.latency_tables.test_lowering import run_onnx, run_tflite
from tests.support.processes import latlab_json
from tests.support.searches import SMALL, small_score, small_table, toy_accuracy

TINY, ENCRYPTED = get_space("cnas-tinyml"), get_space("cnas-resnet+polynomial")


def test_the_papers_two_rows():
    rows = [
        TINY.smallest(),
        ENCRYPTED.parse({"d": [6, 6, 5], "ks": [3] * 3, "e": [1] * 3, "r": 41}),
    ]
    assert [(a.counts.params, a.counts.cnas_macs, a.counts.activations) for a in rows] == [
        (2_142_602, 6_846_072, 233_194),
        (487_386, 137_510_160, 1_192_874),
    ]


def test_counts_agree_with_the_authors_logs(data):
    off = []
    for name, space in (("tinyml", TINY), ("unconstrained", TINY), ("he", ENCRYPTED)):
        records = read_records(data / f"cnas/{name}.jsonl", space)
        theirs = np.column_stack(
            [records.numbers(column, {}) for column in ("params", "flops", "activations")]
        )
        off += (
            np.abs((count_many(space, records.nets)[:, [0, 2, 3]] / 1e6).round(2) - theirs)
            .max(axis=1)
            .tolist()
        )
    assert len(off) == 828 and max(off) < 0.011 and sum(each > 1e-6 for each in off) <= 1


def test_rules_change_a_space_and_a_forbidden_op_needs_one(tmp_path):
    with pytest.raises(InputError, match="uses hsigmoid, hswish, which the rules forbid"):
        get_space("cnas-tinyml+polynomial")
    for rule, message in [
        ("relu=mish", "can become"),
        ("conv=relu", "cannot be replaced"),
        ("no-magic", "unknown rule"),
    ]:
        with pytest.raises(InputError, match=message):
            get_space(f"cnas-resnet+{rule}")
    (tmp_path / "rules.yaml").write_text(
        "Forbid: [hswish]\nreplace:\n  hswish: poly(0.1, 0.5, 0)\n"
    )
    changed = get_space("+".join(["cnas-tinyml", *read_rules(tmp_path / "rules.yaml")]))
    assert "hswish" not in json.dumps(changed.largest().network().describe())
    assert ENCRYPTED.at([40]) == ENCRYPTED != get_space("cnas-resnet")


def test_phi_is_the_papers():
    limits = cnas.Limits(TINY, 2.2e6, 7e6, 0.3e6)
    small, large = limits.phi(TINY.encode([TINY.smallest(), TINY.largest()]))
    assert small == pytest.approx(2.5412, abs=0.01) and large == pytest.approx(
        1.150375e11, rel=0.01
    )


def test_every_net_tried_under_tight_limits_is_new_and_feasible():
    limits = cnas.Limits(TINY, 2.2e6, 7e6, 0.3e6)
    history = cnas.search(limits, toy_accuracy, evaluations=40)
    nets, _ = history.scored()
    assert len(set(TINY.texts(nets))) == 40 and limits.feasible(nets).all()
    assert {each.surrogate for each in history.rounds[1:]} <= {"gp", "rbf", "trees", "mlp"}


@pytest.mark.parametrize(("method", "total"), [("feasible", 22), ("paper", 108)])
def test_a_search_returns_only_feasible_nets_and_resumes_to_the_same_end(tmp_path, method, total):
    table, calls = small_table(), []
    limit_ms = float(np.median(table.predict_many(SMALL.sample(50, seed=0))))
    limits = cnas.Limits(SMALL, params=5e5, memory_mb=0.2, latency=[(table, limit_ms)])

    def accuracy(arch):
        calls.append(arch)
        if len(calls) == total + total - 5:
            raise KeyboardInterrupt
        return small_score(arch) / (arch["d"][:2] != [1, 2])

    how = {"evaluations": total, "method": method}
    whole = cnas.search(limits, accuracy, **how)
    with pytest.raises(KeyboardInterrupt):
        cnas.search(limits, accuracy, checkpoint=tmp_path / "c.json", **how)
    resumed = cnas.search(limits, accuracy, checkpoint=tmp_path / "c.json", **how)
    # One call was interrupted, and one checked that the function still gives the same score.
    assert resumed.evaluations == whole.evaluations and len(calls) == 2 * total + 2
    assert any("ZeroDivisionError" in str(each.error) for each in whole.evaluations)
    for result in whole.top(10):
        assert result["params"] <= 5e5 and result["high_ms"] <= limit_ms
        assert result["peak_activations"] * 4 <= 2e5
    with pytest.raises(InputError, match="other settings, for the seed"):
        cnas.search(limits, accuracy, checkpoint=tmp_path / "c.json", seed=1, **how)


@pytest.mark.parametrize("method", cnas.METHODS)
def test_a_net_that_is_too_large_for_the_device_never_wins(method):
    limit = 2 * SMALL.smallest().counts.params
    table = small_table(size_limits=(SizeLimit("params", limit),))
    limits = cnas.Limits(SMALL, latency=[(table, 1e9)])
    winners = cnas.search(limits, small_score, evaluations=8, method=method).top(8)
    assert all(winner["params"] <= limit for winner in winners)
    with pytest.raises(InputError, match="a number of ms"):
        cnas.Limits(SMALL, latency=[(table, np.inf)])


def test_a_search_ends_when_no_net_is_left_and_fails_when_all_do():
    limits = cnas.Limits(ENCRYPTED.at([40]), params=200_000)
    assert 2 < len(cnas.search(limits, lambda arch: sum(arch["d"])).evaluations) < 30
    with pytest.raises(MeasurementError, match="all failed"):
        cnas.search(limits, lambda arch: float("nan"))


def test_limits_that_no_net_meets_fail_at_once():
    with pytest.raises(InputError, match="6,846,071 on macs.* 6,846,072"):
        cnas.Limits(TINY, macs=6_846_071)
    assert cnas.Limits(TINY, macs=6_846_072)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limits"),
    [("cnas-small", ["2.2M", "7M", "0.3M"]), ("cnas-resnet+polynomial", ["0.5M", "50M", "5M"])],
)
def test_from_images_to_an_exported_winner(images, tmp_path, monkeypatch, name, limits):
    monkeypatch.chdir(tmp_path)
    # The search must not open the test split.
    shutil.copytree(images, "spoiled")
    (tmp_path / "spoiled/test/red/0.png").write_text("x")
    search = f"search cnas {name} --accuracy train:spoiled --evaluations 3 --train-steps 3 -o s"
    bounds = "--max-params {} --max-macs {} --max-activations {}".format(*limits)
    found = latlab_json(*search.split(), *bounds.split())
    assert (tmp_path / "s/front.png").exists()
    train = f"train {name} --arch s/winner-1.json --epochs 4 --batch 16 -o t"
    result = latlab_json(*train.split(), "--data", images)
    assert (result["arch"], result["scored_on"]) == (found[0]["arch"], "test")
    assert result["accuracy"] > 80

    test = ImageFolder(images, 32).load_test()
    x = test.inputs(get_space(name).parse(result["arch"]).resolution, "cpu").contiguous().numpy()
    for kind, run in (("onnx", run_onnx), ("tflite", run_tflite)):
        guesses = [
            run((tmp_path / f"t/net.{kind}").read_bytes(), image[None]).argmax() for image in x
        ]
        assert 100 * np.mean(guesses == test.labels.numpy()) == pytest.approx(result["accuracy"])
    if "polynomial" in name:
        kinds = {node.op_type for node in onnx.load("t/net.onnx").graph.node}
        assert kinds == {"Conv", "Gemm", "Add", "Mul", "AveragePool", "Slice", "Pad", "Flatten"}
