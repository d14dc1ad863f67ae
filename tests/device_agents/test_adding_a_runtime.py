"""The page on adding a runtime is followed to the letter, in a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import models

ROOT = Path(__file__).parents[2]
_PRINT_OPTIONS = """
from pfnas_client.cli.target_options import with_settings
print(*with_settings(lambda settings: None).__signature__.parameters)
"""


def test_the_pages_toy_runtime_measures_with_its_own_option(tmp_path):
    page = (ROOT / "docs/adding-a-runtime.md").read_text()
    source, registration = re.findall(r"```(?:py|text)\n(.*?)```", page, re.DOTALL)
    (command,) = re.findall(r"```console\n\$ latlab (.*)", page)
    runtimes = shutil.copytree(ROOT / "device_agents", tmp_path / "device_agents") / "runtimes"
    (runtimes / "reference.py").write_text(source)
    registry = runtimes / "__init__.py"
    registry.write_text(registry.read_text().replace('",\n)\n', f'",\n{registration})\n', 1))
    models.save(models.residual(), tmp_path / "resnet50.onnx")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
        program = [sys.executable, *arguments]
        return subprocess.check_output(program, cwd=tmp_path, env=environment, text=True)

    assert "keep_tensors" in python("-c", _PRINT_OPTIONS).split()
    (result,) = json.loads(python("-m", "pfnas_client", *command.split(), "--json"))
    assert result["latency_ms"] > 0
