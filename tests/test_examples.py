import subprocess
import sys
from pathlib import Path

from latency_tables import save_table

ROOT = Path(__file__).parents[1]


def test_the_optuna_example_finds_a_net_within_its_budget(table, tmp_path):
    save_table(table, tmp_path / "t.json")
    command = [sys.executable, ROOT / "examples/optuna_search.py", tmp_path / "t.json", "20"]
    assert 15 < table(subprocess.check_output(command, text=True).strip()) <= 20
