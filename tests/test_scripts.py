"""The scripts that set a checkout up."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def old_python(path):
    """Makes a program that fails the check of its version, as Python 3.10 would."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("#!/bin/sh\nexit 1\n")
    path.chmod(0o755)
    return path


def install(checkout, python):
    command = ["bash", "-euc", "source scripts/environment.sh; install .venv pip"]
    environment = os.environ | {"PYTHON": str(python)}
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def test_an_old_python_is_refused_and_leaves_no_environment(checkout):
    done = install(checkout, old_python(checkout / "python3"))
    assert done.returncode == 2 and "Python 3.11 or later" in done.stderr
    assert not (checkout / ".venv").exists()


@pytest.mark.slow
def test_an_environment_of_an_old_python_is_replaced_and_pip_shows_its_progress(checkout):
    for name in ("python", "pip"):
        old_python(checkout / ".venv/bin" / name)
    (checkout / ".venv/pyvenv.cfg").touch()
    done = install(checkout, sys.executable)
    assert done.returncode == 0 and "Requirement already satisfied: pip" in done.stderr
    assert install(checkout, sys.executable).stderr == ""
