"""The scripts in examples/ do what they say."""

import runpy
import sys
from pathlib import Path

import pytest

from latency_tables import save_table
from tests.support import ofa_package

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def search(table, tmp_path, monkeypatch, capsys):
    """Gives a function that runs an example with a budget, and returns the arch that it prints."""
    save_table(table, tmp_path / "t.json")

    def run(script, budget_ms):
        monkeypatch.setattr(sys, "argv", [script, str(tmp_path / "t.json"), str(budget_ms)])
        runpy.run_path(str(EXAMPLES / script))
        return capsys.readouterr().out.strip()

    return run


def test_the_optuna_example_finds_a_net_within_its_budget(search, table):
    assert 15 < table(search("optuna_search.py", 20)) <= 20


def test_the_ofa_example_takes_a_budget_that_the_finder_would_refuse(search, table):
    ofa_package.ofa("tutorial")
    budget_ms = 61  # Once-for-All's finder accepts budgets of 15 to 60 ms.
    assert table(table.space.smallest()) < table(search("ofa_search.py", budget_ms)) <= budget_ms
