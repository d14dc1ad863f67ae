"""An agent on an old board: tflite-runtime 2.14, NumPy 1, and nothing that writes TFLite."""

import os
from pathlib import Path

import pytest

from pfnas_client import Client
from profiler_server.lab import Options
from profiler_server.serving import running
from tests.support.processes import started


def test_an_agent_with_only_tflite_runtime_gets_its_files_from_the_server(tmp_path, space):
    python = os.environ.get("LATLAB_OLD_TFLITE_PYTHON")
    if not python:
        pytest.skip("LATLAB_OLD_TFLITE_PYTHON names no environment with tflite-runtime")
    program = [python, "-m", "pfnas_client", "agent", "--name", "board", "--runtime", "tflite"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with (
        running(str(tmp_path / "lab.db"), Options()) as url,
        started("--server", url, program=program, env=environment) as agent,
    ):
        assert "tflite-runtime 2.14" in agent.stdout.readline()
        (result,) = Client(url).benchmark(space.name, [space.smallest()], visits=2)
    assert result["latency_ms"] > 0
