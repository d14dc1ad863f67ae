import os
from contextlib import ExitStack, closing

import pytest

from device_agents.measurer import Measurer
from device_agents.settings import Settings
from tests.support.phone import Phone


@pytest.fixture
def phone(tmp_path, monkeypatch):
    """A stand-in phone, whose `adb` is on the PATH."""
    phone = Phone(tmp_path / "phone")
    monkeypatch.setenv("PATH", f"{phone.root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return phone


@pytest.fixture
def measurer():
    """Makes measurers from flat options, and closes them after the test."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(Measurer(Settings.of(**settings))))
