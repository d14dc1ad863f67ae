import json
import os
import secrets
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.postgres import free_port
from tests.support.processes import latlab_json, started

_SCORE = """
import os, sys
def score(arch):
    assert "ray._private.worker" in sys.modules and os.environ.get("RAY_JOB_ID"), "not on a worker"
    if arch["d"] == [1, 1, 1] and arch["r"] == [24]:
        os._exit(1)
    return sum(arch["d"]) / (arch["r"] != [28])
"""


@pytest.mark.slow
def test_candidates_are_scored_on_a_real_cluster_and_failures_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(_SCORE)
    # Without this file, Ray asks cloud metadata addresses where it runs, even with reporting off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps it to loopback
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    port = free_port()
    head = ["start", "--head", "--block", "--disable-usage-stats", "--include-dashboard=false"]
    head += ["--node-ip-address=127.0.0.1", f"--port={port}", "--num-cpus=2", "--num-gpus=0"]
    head += ["--object-store-memory=100000000"]
    ray, unbuffered = Path(sys.executable).with_name("ray"), os.environ | {"PYTHONUNBUFFERED": "1"}
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short_path,  # for its sockets
        started(*head, f"--temp-dir={short_path}", program=[ray], env=unbuffered) as cluster,
    ):
        assert any("Ray runtime started" in line for line in cluster.stdout)
        search = "search cnas cnas-small --accuracy mine:score --evaluations 24 -o out"
        # It gets a process of its own, because Ray leaves threads and hooks behind.
        command = [*search.split(), "--ray", f"127.0.0.1:{port}"]
        results = latlab_json(*command, cwd=tmp_path)
        # Resuming scores one net again, which must happen on a worker too.
        assert latlab_json(*command, cwd=tmp_path) == results
    evaluations = json.loads((tmp_path / "out/evaluations.json").read_text())["evaluations"]
    errors = " ".join(each.get("error", "") for each in evaluations)
    assert len(evaluations) == 24 and "ZeroDivisionError" in errors and "died" in errors
    assert results[0]["accuracy"] == sum(results[0]["subnet"]["d"])
