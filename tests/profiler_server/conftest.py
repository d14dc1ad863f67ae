import random
from contextlib import ExitStack

import httpx
import pytest

from profiler_server.lab import Options
from profiler_server.serving import running
from tests.support import simulated


@pytest.fixture
def location(tmp_path):
    return str(tmp_path / "lab.db")


@pytest.fixture
def url(location):
    with running(location, Options()) as url:
        yield url


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture
def agent(url):
    """Starts a simulated agent, and gives its measurer."""
    with ExitStack() as stack:
        yield lambda *name, **how: stack.enter_context(
            simulated.working(url, simulated.Measurer(*name, **how))
        )


@pytest.fixture
def repeatable_visits(monkeypatch):
    """Makes benchmarks and builds ask for the same visits each time, even on a busy machine."""
    monkeypatch.setattr("secrets.randbits", lambda bits: 1)  # This is the seed of a build.
    monkeypatch.setattr("profiler_server.benchmarks.random", random.Random(0))
    # The real time between visits would otherwise come out of the simulated device's budget.
    monkeypatch.setattr("latency_tables.building.visit_log._OWN_GAP_S", 0.0)
