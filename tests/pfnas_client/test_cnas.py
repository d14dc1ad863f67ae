import json
import shutil

import numpy as np
import onnx
import pytest

from latency_tables import get_space, save_table
from latency_tables.errors import InputError, MeasurementError
from latency_tables.exchange.records import read_records
from latency_tables.spaces.counting import count_many
from pfnas_client import cnas
from pfnas_client.cnas.rules import read_rules
from pfnas_client.training.images import ImageFolder
from tests.latency_tables.test_lowering import run_onnx, run_tflite
from tests.pfnas_client.test_pfnas import toy_accuracy
from tests.support import simulated
from tests.support.processes import latlab, latlab_json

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
    table = simulated.build(ENCRYPTED.at([40]), seconds=2)
    assert table.space == ENCRYPTED != get_space("cnas-resnet")


def test_phi_is_the_papers():
    limits = cnas.Limits(TINY, 2.2e6, 7e6, 0.3e6)
    small, large = limits.phi(TINY.encode([TINY.smallest(), TINY.largest()]))
    assert small == pytest.approx(2.5412, abs=0.01) and large == pytest.approx(
        1.150375e11, rel=0.01
    )


def test_every_net_tried_under_tight_limits_is_new_and_feasible():
    limits = cnas.Limits(TINY, 2.2e6, 7e6, 0.3e6)
    outcome = cnas.search(limits, toy_accuracy, evaluations=110)
    nets, _ = outcome.scored()
    assert len(set(TINY.texts(nets))) == 110 and limits.feasible(nets).all()
    assert {each["surrogate"] for each in outcome.rounds[1:]} <= {"gp", "rbf", "trees", "mlp"}


@pytest.mark.parametrize("method", cnas.METHODS)
def test_a_search_returns_only_feasible_nets_and_resumes_to_the_same_end(table, tmp_path, method):
    limits = cnas.Limits(table.space, params=6e6, memory_mb=6, latency=[(table, 15)])
    total, calls = 116 if method == "paper" else 56, []

    def accuracy(arch):
        calls.append(arch)
        if len(calls) == total + total - 5:
            raise KeyboardInterrupt
        return toy_accuracy(arch) / (arch["ks"][:2] != [5, 7])

    how = {"evaluations": total, "method": method}
    whole = cnas.search(limits, accuracy, **how)
    with pytest.raises(KeyboardInterrupt):
        cnas.search(limits, accuracy, checkpoint=tmp_path / "c.json", **how)
    resumed = cnas.search(limits, accuracy, checkpoint=tmp_path / "c.json", **how)
    assert resumed.evaluations == whole.evaluations and len(calls) == 2 * total + 1
    assert any("ZeroDivisionError" in each.get("error", "") for each in whole.evaluations)
    for result in whole.top(10):
        assert (
            result["params"] <= 6e6
            and result["high_ms"] <= 15
            and result["peak_activations"] * 4 <= 6e6
        )
    with pytest.raises(InputError, match="other settings"):
        cnas.search(limits, accuracy, checkpoint=tmp_path / "c.json", seed=1, **how)


def test_a_search_ends_when_no_net_is_left_and_fails_when_all_do():
    limits = cnas.Limits(ENCRYPTED.at([40]), params=200_000)
    assert 2 < len(cnas.search(limits, lambda arch: sum(arch["d"])).evaluations) < 30
    with pytest.raises(MeasurementError, match="all failed"):
        cnas.search(limits, lambda arch: float("nan"))


def test_limits_that_no_net_meets_fail_at_once():
    with pytest.raises(InputError, match="6,846,071 on macs.* 6,846,072"):
        cnas.Limits(TINY, macs=6_846_071)
    assert cnas.Limits(TINY, macs=6_846_072)


def test_several_devices_limit_one_search(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_table(table, "a.json")
    save_table(simulated.build(table.space, 2, seed=1), "b.json")
    (tmp_path / "mine.py").write_text(
        "def score(arch):\n    return sum(arch['d']) + arch['r'][0] / 100\n"
    )
    command = [
        "search",
        "cnas",
        table.space.name,
        "--accuracy",
        "mine:score",
        "-o",
        "out",
        "--evaluations",
        20,
    ]
    results = latlab_json(
        *command, "--table", "a.json", "--max-latency", 30, "--table", "b.json", "--max-latency", 14
    )
    assert results and all(result["latencies"][1]["high_ms"] <= 14 for result in results)
    assert "smallest possible value" in latlab(*command, "--max-params", "2.2M", status=2).stderr


@pytest.mark.parametrize(
    ("name", "limits"),
    [("cnas-small", ["2.2M", "7M", "0.3M"]), ("cnas-resnet+polynomial", ["0.5M", "50M", "5M"])],
)
def test_from_images_to_an_exported_winner(images, tmp_path, monkeypatch, name, limits):
    monkeypatch.chdir(tmp_path)
    # The search must not open the test split.
    shutil.copytree(images, "spoiled")
    (tmp_path / "spoiled/test/red/0.png").write_text("x")
    bounds = [
        part
        for pair in zip(["--max-params", "--max-macs", "--max-activations"], limits, strict=True)
        for part in pair
    ]
    found = latlab_json(
        "search",
        "cnas",
        name,
        "--accuracy",
        "train:spoiled",
        *bounds,
        "--evaluations",
        3,
        "--train-steps",
        3,
        "-o",
        "s",
    )
    assert (tmp_path / "s/front.png").exists()
    result = latlab_json(
        "train",
        name,
        "--data",
        images,
        "--arch",
        "s/winner-1.json",
        "--epochs",
        4,
        "--batch",
        16,
        "-o",
        "t",
    )
    assert (result["arch"], result["scored_on"]) == (found[0]["arch"], "test") and result[
        "accuracy"
    ] > 80

    test = ImageFolder(images, 32).test()
    x = test.inputs(get_space(name).parse(result["arch"]).resolution, "cpu").contiguous().numpy()
    for kind, run in (("onnx", run_onnx), ("tflite", run_tflite)):
        guesses = [
            run((tmp_path / f"t/net.{kind}").read_bytes(), image[None]).argmax() for image in x
        ]
        assert 100 * np.mean(guesses == test.labels.numpy()) == pytest.approx(result["accuracy"])
    if "polynomial" in name:
        kinds = {node.op_type for node in onnx.load("t/net.onnx").graph.node}
        assert kinds == {"Conv", "Gemm", "Add", "Mul", "AveragePool", "Slice", "Pad", "Flatten"}
