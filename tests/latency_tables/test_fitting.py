import tracemalloc

import numpy as np
import pytest
from scipy.stats import spearmanr

from latency_tables import get_space
from latency_tables.errors import InputError, NotCoveredError
from latency_tables.exchange.records import read_records
from latency_tables.fitting.from_measurements import fit_table
from latency_tables.fitting.gaussian import Matrix, Posterior, Prior
from latency_tables.fitting.judging import mean_error
from latency_tables.fitting.regression import Observations, fit_rows
from latency_tables.fitting.row_features import RowFeatures
from latency_tables.spaces.layout import lay_out
from tests.support import simulated


def measured(space, count, seed=0):
    archs = space.sample(count, seed)
    noise = np.exp(np.random.default_rng(seed).normal(0, 0.01, count))
    return space.encode(archs), simulated.truth(archs) * noise


def test_200_rows_find_the_cliffs_and_the_intervals_cover(space):
    table = fit_table(space, *measured(space, 200))
    nets, ms = measured(space, 500, seed=1)
    low, high = table.bounds(nets)
    assert mean_error(table.predict_many(nets), ms) == pytest.approx(
        table.error.mean_percent, abs=0.3
    )
    assert table.error.mean_percent < 1.3
    assert 0.9 < np.mean((low < ms) & (ms < high)) < 0.995


@pytest.mark.parametrize("harm", ["outliers", "drift", "sorted"])
def test_a_fit_withstands(space, harm):
    nets, ms = measured(space, 300)
    if harm == "outliers":
        ms[::15] *= 4
        ms[7] *= 1000
    elif harm == "drift":
        ms *= np.linspace(0.9, 1.1, 300)
    else:
        nets, ms = nets[np.argsort(ms)], np.sort(ms)
    archs = space.sample(300, seed=1)
    assert mean_error(fit_table(space, nets, ms).predict_many(archs), simulated.truth(archs)) < 0.8


def test_intervals_are_wider_where_data_is_thin(space):
    nets, ms = measured(space.at([160, 176, 192]), 150)
    with pytest.raises(InputError, match="measure a few nets at 224"):
        fit_table(space, nets, ms, [176, 224])
    nets[0, -1] = 224
    ms[0] = simulated.truth(space.decode(nets[:1]))[0]
    table = fit_table(space, nets, ms, [176, 224])
    near, far = (table.predict(str(space.at([r]).sample(1, seed=0)[0])) for r in (176, 224))
    assert far.high_ms / far.latency_ms > near.high_ms / near.latency_ms


def test_too_little_data_says_what_to_measure(space):
    nets, ms = measured(space.at([224]), 12)
    with pytest.raises(InputError, match="measure 3 more"):
        fit_table(space, np.tile(nets[:7], (3, 1)), np.tile(ms[:7], 3))
    with pytest.raises(InputError, match="measure a few nets at 160"):
        fit_table(space, nets, ms, [160, 224])


def test_a_kernel_that_was_never_measured_is_not_guessed(space):
    nets, _ = measured(space, 40)
    nets[:, 5:25] %= 2
    table = fit_table(space, nets, simulated.truth(space.decode(nets)))
    with pytest.raises(NotCoveredError, match="kernel 7"):
        table.predict(space.largest())


@pytest.mark.parametrize(
    ("name", "file", "column", "least"),
    [
        ("ofa-mbv3-w1.2", "ofa", "titan_rtx_64", 0.995),
        ("fbnet-cifar100", "fbnet", "titanx_1", 0.99),
    ],
)
def test_ten_real_measurements_rank_a_gpu(data, name, file, column, least):
    space = get_space(name)
    records = read_records(data / f"help/{file}_latency.csv", space)
    nets, ms = records.nets, records.milliseconds(column)
    sizes = sorted(set(nets[:, -1].tolist()))
    tables = [
        fit_table(space, nets[at : at + 10], ms[at : at + 10], sizes) for at in range(0, 50, 10)
    ]
    assert (
        np.median([spearmanr(t.predict_many(nets[4000:]), ms[4000:])[0] for t in tables]) >= least
    )


def test_a_fit_of_many_rows_takes_memory_in_proportion_to_them():
    choices = {"w": list(range(8, 200, 8)), "k": [1, 3, 5, 7], "a": ["relu", "hswish"]}
    layer = {"out": {"choice": "w"}, "kernel": {"choice": "k"}, "act": {"choice": "a"}}
    layers = [{"block": "conv", "repeat": 3} | layer]
    space = get_space({"resolutions": [32, 48], "choices": choices, "layers": layers})
    features, (nets, ms) = RowFeatures(lay_out(space)), measured(space, 200)
    observations = Observations(features.usage(nets), ms, np.ones(200), np.zeros(200, int))
    tracemalloc.start()
    fit = fit_rows(features, observations)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(fit.row_ms) > 9000 and peak_bytes < 15_000 * len(fit.row_ms)
    nets, ms = measured(space, 100, seed=1)
    assert mean_error(features.usage(nets) @ fit.row_ms, ms) < 2


def test_a_device_that_is_bound_by_its_launches_is_not_said_to_ignore_the_net():
    space = get_space("fbnet-cifar100")
    archs = space.sample(50, seed=0)
    ms = np.array([sum(len(block.nodes) for block in a.network().blocks) / 20 for a in archs])
    assert fit_table(space, space.encode(archs), ms).error.verdict == "good"
    assert fit_table(space, space.encode(archs), np.full(50, 5.0)).error.verdict == "poor"


def test_the_manuals_worked_example():
    """One visit to a net of two blocks, each with a prior sd of 10%, and a noise of 1%."""
    prior = Prior(Matrix(np.diag([0.1, 0.3])))
    posterior = Posterior(prior, Matrix([[1 / 4, 1 / 4]]) / 0.01)
    departures = posterior.mean(np.array([np.log(4.4 / 4)]) / 0.01)
    assert (np.array([1, 3]) + departures).round(2).tolist() == [1.04, 3.34]
