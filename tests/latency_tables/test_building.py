import numpy as np
import pytest

from latency_tables import get_space
from latency_tables.building.evidence import Timing
from latency_tables.errors import MeasurementError, NotCoveredError
from latency_tables.fitting.judging import mean_error
from latency_tables.network.blocks import make_block
from latency_tables.spaces.layout import lay_out
from tests.support import simulated


def true_error(table, pace=1.0):
    archs = table.space.sample(200, seed=99)
    return mean_error(table.predict_many(archs), pace * simulated.truth(archs))


def test_a_build_beats_both_baselines_and_keeps_to_its_time(table):
    assert true_error(table) < 0.4
    error = table.error
    assert error["mean_percent"] < 1 < min(error["lone_sum_percent"], error["macs_fit_percent"])
    assert error["verdict"] == "good"
    assert 18 < table.document["source"]["device_seconds"] < 21


def test_its_intervals_cover_fresh_measurements(table):
    archs = table.space.sample(1000, seed=5)
    visits = np.exp(np.random.default_rng(0).normal(0, 0.01, (3, 1000))) * simulated.truth(archs)
    measured, (low, high) = np.median(visits, axis=0), table.bounds(archs)
    assert 0.9 < np.mean((low < measured) & (measured < high)) < 0.999


def test_held_out_nets_play_no_part_in_the_fit(space):
    def alter(timing, _):
        return timing._replace(ms=timing.ms * 2) if timing.role == "test" else timing

    table = simulated.build(space, 8, alter=alter)
    assert true_error(table) < 1
    assert table.error["mean_percent"] == pytest.approx(50, abs=1)
    assert table.error["verdict"] == "poor"


@pytest.mark.parametrize("noticed", [True, False])
def test_a_disturbance_for_a_fifth_of_the_build_does_little_harm(space, table, noticed):
    def alter(timing, _):
        hit = 9 < timing.at_s < 13
        return timing._replace(ms=timing.ms * 1.4, crowded=noticed) if hit else timing

    assert true_error(simulated.build(space, 20, alter=alter)) < true_error(table) + 0.5


def test_a_resumed_build_takes_the_level_of_its_latest_sitting(space):
    def alter(timing, _):
        if timing.at_s < 12:
            return timing._replace(ms=timing.ms * 1.2)
        return timing._replace(at_s=timing.at_s + 3600) if timing.at_s < 3600 else timing

    table = simulated.build(space, 20, alter=alter)
    assert true_error(table) < 0.6
    assert table.error["mean_percent"] < 1.5


def test_old_results_help_the_shape_but_do_not_set_the_level(space):
    old = space.sample(300, seed=7)
    earlier = [
        Timing("reused", str(a), 1.3 * ms, -1e4)
        for a, ms in zip(old, simulated.truth(old), strict=True)
    ]
    table = simulated.build(space, 3, earlier=earlier)
    assert table.document["source"]["reused_results"] == 300
    assert true_error(table) < min(0.7, true_error(simulated.build(space, 3)))


def test_a_quiet_device_is_let_go_early(space):
    table = simulated.build(space, 200, noise=0.0005)
    assert table.document["source"]["device_seconds"] < 100
    assert true_error(table) < 0.1


def test_a_block_that_always_fails_gets_no_number(space):
    arch = space.largest()
    bad = make_block(arch.recipes()[2]).key

    def alter(timing, network):
        fails = any(block.key == bad for block in network.blocks)
        return timing._replace(ms=None, error="crash") if fails else timing

    table = simulated.build(space, 10, alter=alter)
    assert table.summary()["missing_rows"] == 1
    with pytest.raises(NotCoveredError):
        table.predict(arch)


def test_a_device_on_which_all_fails_gives_the_cause_and_no_table(space):
    with pytest.raises(MeasurementError, match="out of memory"):
        simulated.build(space, 10, alter=lambda t, _: t._replace(ms=None, error="out of memory"))


def test_a_target_that_no_sum_describes_is_called_poor(space):
    def alter(timing, network):
        spills = network.counts.params > 6.8e6
        return timing._replace(ms=timing.ms * (1.5 if spills else 1))

    assert simulated.build(space, 20, alter=alter).error["verdict"] == "poor"


@pytest.mark.parametrize("name", ["ofa-resnet50", "ofa-proxyless-w1.3", "fbnet"])
@pytest.mark.parametrize("seconds", [0.01, 15])
def test_every_kind_of_space_builds_in_any_time(name, seconds):
    space = get_space(name)
    table = simulated.build(space, seconds)
    assert len(table.row_ms) == len(lay_out(space).recipes)
    assert true_error(table) < (1 if seconds > 1 else 10)
