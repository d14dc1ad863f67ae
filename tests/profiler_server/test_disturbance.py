"""What a benchmark does with visits that were crowded."""

import pytest

from latency_tables.protocol.messages import KernelTime, Outcome, Visit
from pfnas_client import Client
from tests.support import simulated

QUIET_MS, CROWDED_MS = 1.0, 4.0


class Neighboured(simulated.Measurer):
    """A device whose visits are four times slower whenever `is_crowded` says so."""

    def __init__(self, is_crowded):
        super().__init__()
        self.is_crowded = is_crowded

    def measure(self, item):
        self.visits += 1
        crowded = self.is_crowded(self.visits, item)
        ms = CROWDED_MS if crowded else QUIET_MS
        kernels = [KernelTime(kernel="Conv", nodes=[], shape=[1], ms=each) for each in (ms, 1.0)]
        visit = Visit(
            samples_ms=[ms],
            crowded=crowded,
            conditions={"fully_delegated": False},
            kernels=kernels if item.by_kernel else None,
        )
        return Outcome(item=item.id, visit=visit)


@pytest.fixture
def location(database_url):
    return database_url


def test_crowded_visits_are_made_again_and_only_quiet_ones_count(url, space):
    with simulated.working(url, Neighboured(lambda number, _: number <= 4)) as device:
        first, again = (Client(url).benchmark(space, [space.smallest()])[0] for _ in range(2))
    assert (first["latency_ms"], first["visits"], first["disturbed"]) == (QUIET_MS, 5, False)
    assert again["cached"] and device.visits == 9
    assert first["conditions"] == again["conditions"] == {"fully_delegated": False}


def test_a_result_with_too_few_quiet_visits_is_marked_and_never_reused(url, space):
    client, archs = Client(url), [space.smallest()]
    with simulated.working(url, Neighboured(lambda *_: True)) as device:
        (result,) = client.benchmark(space, archs, visits=2)
        assert (result["disturbed"], device.visits) == (True, 6)
        device.is_crowded = lambda *_: False
        (result,) = client.benchmark(space, archs, visits=2)
    assert (result["cached"], result["latency_ms"]) == (False, QUIET_MS)


def test_crowded_profiles_are_made_again_or_mark_the_result(url, space):
    client, archs = Client(url), [space.smallest()]
    with simulated.working(url, Neighboured(lambda number, _: number in (4, 5))) as device:
        (result,) = client.benchmark(space, archs, visits=3, per_op=True)
        assert [kernel["latency_ms"] for kernel in result["kernels"]] == [0.5, 0.5]
        assert not result["disturbed"]
        device.is_crowded = lambda _, item: item.by_kernel
        assert client.benchmark(space, archs, visits=3, per_op=True)[0]["disturbed"]
