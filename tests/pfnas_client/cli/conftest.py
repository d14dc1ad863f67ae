from pathlib import Path

import pytest

from latency_tables import save_table
from tests.support.commands import OWN_SPACE
from tests.support.local_device import LocalDevice


@pytest.fixture(autouse=True)
def folder(table, tmp_path, monkeypatch):
    """Works in a folder that holds a measured table, t.json, and a small space, own.yaml."""
    monkeypatch.chdir(tmp_path)
    save_table(table, "t.json")
    Path("own.yaml").write_text(OWN_SPACE)


@pytest.fixture
def device():
    """A simulated device, which commands without a server measure."""
    simulated = LocalDevice()
    with simulated.installed():
        yield simulated
