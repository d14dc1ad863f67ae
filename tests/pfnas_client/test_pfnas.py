import numpy as np
import pytest
import torch

from latency_tables import get_space
from latency_tables.errors import InputError, MeasurementError
from latency_tables.exchange.peers import import_path
from latency_tables.tables.heading import SizeLimit
from pfnas_client import pfnas
from pfnas_client.pfnas.controller import anchor_weights
from pfnas_client.pfnas.evaluator import dominates
from pfnas_client.pfnas.measured_triplets import measure_triplets
from pfnas_client.search import ofa_predictor
from pfnas_client.search.sources import open_accuracy
from tests.support import ofa_package, simulated
from tests.support.searches import SMALL, small_score, small_table, toy_accuracy
from tests.support.tables import exact_table

BUDGETS = [12, 20, 30]
QUICK = {"samples": 100, "steps": 10}


@pytest.fixture(scope="module")
def frontier(table):
    return pfnas.search(table, toy_accuracy, BUDGETS, samples=2000, steps=250)


def test_the_dominance_rule():
    cost, accuracy = torch.tensor([1.0, 2, 5, 6]), torch.tensor([70.0, 75, 90, 99])
    assert dominates(cost, accuracy, budget=2).sum(dim=1).tolist() == [1, 3, -1, -3]


def test_embeddings_are_interpolated_between_budgets():
    assert anchor_weights([10, 20, 40], np.array([5, 20, 25.0])).tolist() == [
        [1, 0, 0],
        [0, 1, 0],
        [0, 0.75, 0.25],
    ]


@pytest.mark.slow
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
def test_every_method_meets_its_budgets_and_repeats_with_its_seed(tmp_path, method, per_budget):
    table = small_table()
    low, middle, high = np.quantile(table.predict_many(SMALL.sample(50, 0)), [0.2, 0.5, 0.8])
    how = {"method": method, "per_budget": per_budget, "seed": 3, **QUICK}
    first, second = (pfnas.search(table, small_score, [low, high], **how) for _ in range(2))
    assert first.results() == second.results()
    assert all(result["high_ms"] <= result["budget_ms"] for result in first.results())
    pfnas.save_frontier(first, tmp_path)
    loaded = pfnas.load_frontier(tmp_path)
    assert loaded.ask(high)["accuracy"] >= first.ask(high)["accuracy"]
    assert len(loaded.controllers) == len(first.controllers)
    if first.controllers:
        assert loaded.sample(middle, 5) == first.sample(middle, 5)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("fbnet", "macs"), ("ofa-resnet50", "memory"), ("ofa-proxyless-w1.3", "latency")],
)
def test_it_searches_any_space_under_any_kind_of_budget(name, kind):
    space = get_space(name)
    space = space.at(space.resolutions[-1:])
    found = pfnas.search(
        exact_table(space) if kind == "latency" else space,
        lambda arch: len(str(arch)),
        budget_in=kind,
        **QUICK,
    )
    assert len(found.results()) == 5
    for budget, result in zip(found.budgets, found.results(), strict=True):
        spent = {"macs": result["macs"] / 1e6, "memory": result["peak_activations"] * 4e-6}
        assert spent.get(kind, result["latency_ms"]) <= budget


def test_a_table_with_holes_never_wins_with_a_missing_row(data):
    table = import_path(get_space("ofa-proxyless-w1.0"), data / "proxyless")
    found = pfnas.search(table, lambda arch: -sum(abs(e - 4) for e in arch["e"]), **QUICK)
    assert all(table(result["arch"]) <= result["budget_ms"] for result in found.results())


@pytest.mark.parametrize("kind", ["latency", "macs"])
def test_a_net_that_is_too_large_for_the_device_never_wins(kind):
    limit = int(1.2 * SMALL.smallest().counts.params)
    table = small_table(size_limits=(SizeLimit("params", limit),))
    found = pfnas.search(table, small_score, [1e6], budget_in=kind, **QUICK)
    assert SMALL.smallest().counts.params < found.ask(1e6)["params"] <= limit
    with pytest.raises(InputError, match="prices too few nets"):
        pfnas.search(small_table(size_limits=(SizeLimit("params", 1),)), small_score, **QUICK)


def device(pace, disturbed_calls=0):
    """Returns a stand-in for measuring `cnas-small`, whose first calls may be disturbed."""

    def measure(archs):
        measure.calls.append(archs)
        marks = {"disturbed": True} if len(measure.calls) <= disturbed_calls else {}
        times = pace * simulated.truth(map(SMALL.parse, archs))
        return [
            {"latency_ms": ms, "low_ms": None, "high_ms": None, "source": "measured", **marks}
            for ms in times
        ]

    measure.calls = []
    return measure


@pytest.fixture
def small_frontier():
    return pfnas.search(small_table(), small_score, method="random", samples=1000)


def test_winners_that_overshoot_on_the_device_are_replaced(small_frontier):
    for result in pfnas.verified(small_frontier, device(1.3), small_frontier.budgets[1:3]):
        assert 0.8 * result["budget_ms"] < result["latency_ms"] <= result["budget_ms"]
        assert result["replaced"] and result["source"] == "measured"
    hopeless = pfnas.verified(small_frontier, device(50))[0]
    assert hopeless["arch"] is None and "no measured net met" in hopeless["error"]


def test_a_disturbed_measurement_does_not_verify_a_winner(small_frontier):
    once = device(1, disturbed_calls=1)
    results = pfnas.verified(small_frontier, once)
    assert once.calls == [[result["arch"] for result in results]] * 2
    assert not any(result["replaced"] for result in results)
    for result in pfnas.verified(small_frontier, device(1, disturbed_calls=99)):
        assert result["arch"] is None and "disturbed" in result["error"]


def test_disturbed_samples_are_measured_again_or_refused():
    source = open_accuracy(small_score, SMALL)
    assert len(measure_triplets(SMALL, 20, 0, source, device(1, disturbed_calls=1)).cost) == 20
    with pytest.raises(MeasurementError, match="disturbed"):
        measure_triplets(SMALL, 20, 0, source, device(1, disturbed_calls=2))


def test_bad_input_fails_before_any_training(space):
    table = small_table()
    with pytest.raises(InputError, match=r"budget of 0.001 ms: .* runs from \d.* to \d+"):
        pfnas.search(table, pytest.fail, [0.001, 20])
    with pytest.raises(InputError, match="is nan"):
        pfnas.search(table, lambda arch: float("nan"))
    with pytest.raises(InputError, match="160 to 224 px, not at 128"):
        open_accuracy("ofa", space.at([128, 160]))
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
