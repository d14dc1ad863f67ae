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
