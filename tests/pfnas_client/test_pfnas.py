import json

import numpy as np
import pytest
import torch

from latency_tables import get_space, save_table
from latency_tables.errors import InputError
from latency_tables.exchange.peers import import_path
from pfnas_client import pfnas
from pfnas_client.pfnas.controller import blend
from pfnas_client.pfnas.evaluator import dominates
from pfnas_client.search import ofa_predictor
from pfnas_client.search.accuracy import open_accuracy
from tests.support import ofa_package, simulated
from tests.support.processes import latlab, latlab_json
from tests.support.tables import exact_table

BUDGETS = [12, 20, 30]
QUICK = {"samples": 1000, "steps": 40}


def toy_accuracy(arch):
    used = [at for at in range(20) if at % 4 < arch["d"][at // 4]]
    return float(np.log(sum(at * arch["e"][at] + arch["ks"][at] for at in used) * arch["r"][0]))


@pytest.fixture(scope="module")
def frontier(table):
    return pfnas.search(table, toy_accuracy, BUDGETS, samples=2000, steps=250)


def test_the_dominance_rule():
    cost, accuracy = torch.tensor([1.0, 2, 5, 6]), torch.tensor([70.0, 75, 90, 99])
    assert dominates(cost, accuracy, budget=2).sum(dim=1).tolist() == [1, 3, -1, -3]


def test_embeddings_are_interpolated_between_budgets():
    assert blend([10, 20, 40], np.array([5, 20, 25.0])).tolist() == [
        [1, 0, 0],
        [0, 1, 0],
        [0, 0.75, 0.25],
    ]


@pytest.mark.parametrize("budget", [*BUDGETS, 16, 27])
def test_winners_keep_the_promise_and_beat_a_random_sample(frontier, table, budget):
    sample, result = frontier.random_sample, frontier.ask(budget)
    assert 0.85 * budget < result["latency_ms"] < result["high_ms"] <= budget
    assert result["accuracy"] == toy_accuracy(result["subnet"])
    best_random = sample.accuracy[sample.cost <= budget].max()
    assert result["accuracy"] >= frontier.ask(budget, refine=False)["accuracy"] > best_random
    assert np.mean(table.predict_many(frontier.sample(budget, 300)) <= budget) > 0.85


@pytest.mark.parametrize(
    ("method", "per_budget"),
    [(method, False) for method in pfnas.METHODS] + [("paper", True), ("multi-objective", True)],
)
def test_every_method_meets_its_budgets_and_repeats_with_its_seed(
    table, tmp_path, method, per_budget
):
    first, second = (
        pfnas.search(
            table,
            toy_accuracy,
            BUDGETS,
            method=method,
            per_budget=per_budget,
            seed=3,
            samples=300,
            steps=12,
        )
        for _ in range(2)
    )
    assert first.results() == second.results()
    assert all(result["high_ms"] <= result["budget_ms"] for result in first.results())
    pfnas.save_frontier(first, tmp_path)
    loaded = pfnas.load_frontier(tmp_path)
    assert loaded.ask(20)["accuracy"] >= first.ask(20)["accuracy"]
    assert len(loaded.controllers) == len(first.controllers)
    if first.controllers:
        assert loaded.sample(25, 5) == first.sample(25, 5)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("fbnet", "macs"), ("ofa-resnet50", "memory"), ("ofa-proxyless-w1.3", "latency")],
)
def test_it_searches_any_space_under_any_kind_of_budget(name, kind):
    space = get_space(name)
    found = pfnas.search(
        exact_table(space) if kind == "latency" else space,
        lambda arch: space.parse(arch).counts.params,
        budget_in=kind,
        samples=200,
        steps=12,
    )
    assert len(found.results()) == 5
    for budget, result in zip(found.budgets, found.results(), strict=True):
        spent = {"macs": result["macs"] / 1e6, "memory": result["peak_activations"] * 4e-6}
        assert spent.get(kind, result["latency_ms"]) <= budget


def test_a_table_with_holes_never_wins_with_a_missing_row(data):
    table = import_path(get_space("ofa-proxyless-w1.0"), data / "proxyless")
    found = pfnas.search(table, lambda arch: -sum(abs(e - 4) for e in arch["e"]), **QUICK)
    assert all(table(result["arch"]) <= result["budget_ms"] for result in found.results())


def test_winners_that_overshoot_on_the_device_are_replaced(frontier, table):
    def device(pace):
        def measure(archs):
            ms = pace * simulated.truth(map(table.space.parse, archs))
            return [
                {"latency_ms": each, "low_ms": None, "high_ms": None, "source": "measured"}
                for each in ms
            ]

        return measure

    for result in pfnas.verified(frontier, device(1.2)):
        assert 0.85 * result["budget_ms"] < result["latency_ms"] <= result["budget_ms"]
        assert result["replaced"] and result["source"] == "measured"
    hopeless = pfnas.verified(frontier, device(50))[0]
    assert hopeless["arch"] is None and "no measured net met 12 ms" in hopeless["error"]


def test_bad_input_fails_before_any_training(table):
    with pytest.raises(InputError, match=r"budget of 1 ms: .* runs from \d.* to \d+"):
        pfnas.search(table, pytest.fail, [1, 20])
    with pytest.raises(InputError, match="is nan"):
        pfnas.search(table, lambda arch: float("nan"))
    with pytest.raises(InputError, match="160 to 224 px, not at 128"):
        open_accuracy("ofa", table.space.at([128, 160]))
    with pytest.raises(InputError, match="MobileNetV3 only"):
        open_accuracy("ofa", get_space("fbnet"))


def test_ofas_predictor_gives_the_scores_of_ofas_own_code(data, space):
    path, archs = data / "ofa-accuracy/acc_predictor.pth", space.sample(30, seed=0)
    theirs = ofa_package.ofa("tutorial.accuracy_predictor").AccuracyPredictor(False, "cpu")
    theirs.model.load_state_dict(torch.load(path, "cpu", weights_only=True))
    expected = 100 * theirs.predict_accuracy([arch.to_dict() for arch in archs]).numpy()[:, 0]
    np.testing.assert_allclose(
        open_accuracy(f"ofa:{path}", space)(space.encode(archs)), expected, rtol=1e-5
    )


def test_the_predictor_is_downloaded_once_and_checked(data, space, monkeypatch):
    replies = [(data / "ofa-accuracy/acc_predictor.pth").read_bytes(), b"something else"]
    httpx = ofa_predictor.httpx
    monkeypatch.setattr(
        httpx,
        "get",
        lambda url, **_: httpx.Response(
            200, content=replies.pop(), request=httpx.Request("GET", url)
        ),
    )
    with pytest.raises(InputError, match="hash differs"):
        open_accuracy("ofa", space)
    assert open_accuracy("ofa", space).cheap and open_accuracy("ofa", space).cheap and not replies


def test_a_surrogate_of_measured_accuracies_ranks_other_nets(data):
    from scipy.stats import kendalltau

    from latency_tables.exchange.records import read_records

    space = get_space("ofa-mbv3-w1.0").at([224])
    source = open_accuracy(data / "dynast/mbnv3w10_evonsga2_acc_macs.csv", space)
    other = read_records(data / "dynast/mbnv3w10_evoga_acc.csv", space)
    assert kendalltau(source(other.nets), other.numbers("top-1 acc (%)", {}))[0] > 0.7


def test_the_command_writes_its_results_and_answers_later_budgets(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_table(table, "t.json")
    (tmp_path / "mine.py").write_text(
        "def score(arch):\n    return sum(arch['d']) + arch['r'][0] / 100\n"
    )
    command = [
        "search",
        "pfnas",
        "t.json",
        "--accuracy",
        "mine:score",
        "-o",
        "out",
        "--samples",
        200,
        "--steps",
        12,
    ]
    results = latlab_json(*command, "--budgets", "20,12")
    assert [result["budget_ms"] for result in results] == [20, 12]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "results.json",
        "controller.npz",
        "frontier.png",
        "histograms.png",
        "winner-12.json",
        "winner-20.json",
    }
    assert table(json.loads((tmp_path / "out/winner-12.json").read_text())) == pytest.approx(
        results[1]["latency_ms"]
    )
    (later,) = latlab_json("search", "ask", "out", "--budgets", 900, "--verify")
    assert later["source"] == "measured" and later["latency_ms"] < 900
    assert "runs from" in latlab(*command, "--budgets", "0.5", status=2).stderr


def test_triplets_come_from_the_authors_format_or_from_the_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archs = get_space("ofa-mbv3-w1.2").at([224]).sample(200, seed=0)
    rows = [
        {
            "arch": str(arch).removesuffix("@224"),
            "w1.2": {
                "top1_acc": toy_accuracy(arch.to_dict()) / 20,
                "mobile_latency": ms / 1000,
                "cpu_latency": 1,
            },
        }
        for arch, ms in zip(archs, simulated.truth(archs), strict=True)
    ]
    (tmp_path / "architectures.json").write_text(json.dumps(rows))
    (result,) = latlab_json(
        "search",
        "pfnas",
        "ofa-mbv3-w1.2",
        "--triplets",
        "architectures.json",
        "--latency-column",
        "mobile_latency",
        "--budgets",
        30,
        "--steps",
        12,
        "-o",
        "a",
    )
    assert 24 < simulated.truth([archs[0].space.parse(result["arch"])])[0] <= 30

    (tmp_path / "mine.py").write_text("def score(arch):\n    return -arch['ops'].count('skip')\n")
    (result,) = latlab_json(
        "search",
        "pfnas",
        "fbnet-cifar100",
        "--accuracy",
        "mine:score",
        "--measure-samples",
        "--samples",
        30,
        "--budgets",
        500,
        "--steps",
        12,
        "-o",
        "b",
    )
    assert result["source"] == "measured" and result["accuracy"] == 0
