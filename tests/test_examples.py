import runpy
import subprocess
import sys
from pathlib import Path

from latency_tables import save_table
from tests.support import ofa_package

ROOT = Path(__file__).parents[1]


def test_the_optuna_example_finds_a_net_within_its_budget(table, tmp_path):
    save_table(table, tmp_path / "t.json")
    command = [sys.executable, ROOT / "examples/optuna_search.py", tmp_path / "t.json", "20"]
    assert 15 < table(subprocess.check_output(command, text=True).strip()) <= 20


def test_the_ofa_example_takes_a_budget_that_the_finder_would_refuse(
    table, tmp_path, monkeypatch, capsys
):
    ofa_package.ofa("tutorial")
    budget_ms = 1.15 * table(table.space.largest())
    save_table(table, tmp_path / "t.json")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "t.json"), str(max(budget_ms, 61))])
    runpy.run_path(str(ROOT / "examples/ofa_search.py"))
    assert table(capsys.readouterr().out.strip()) <= budget_ms
