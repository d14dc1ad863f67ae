"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest
import typer
import yaml

from latency_tables import get_space, save_table
from latency_tables.base.typed_json import to_json
from latency_tables.lowering.model_file import model_bytes
from latency_tables.tables.file import parse_table
from pfnas_client import Client
from pfnas_client.cli import app
from pfnas_client.cnas.rules import read_rules
from profiler_server.lab import Options
from profiler_server.serving import running
from tests.support import kernels, models, simulated
from tests.support.processes import started, until
from tests.support.tables import document_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SERVER = "http://127.0.0.1:8000"

# Lines that set up a machine, and options that need hardware or a service.
NOT_OURS = re.compile(r"(pip|docker|echo|sqlite3|pg_dump|scripts/test|python -m) ?")
ELSEWHERE = re.compile(r"--(adb|provider cuda|db postgresql|command|cores 2|threads 4)")
# Appended, so that they override the example's own.
SHORTER = {
    "latlab build": "--seconds 1",
    "latlab bench": "--visits 1",
    "latlab check": "--tolerance 1000",
    "latlab search pfnas": "--steps 10 --samples 200 --budgets 30,40",
    "latlab search ask": "--budgets 35",
    "latlab search cnas": "--evaluations 3 --train-steps 2",
    "latlab train": "--minutes 0.02",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    cleaned = (re.sub(r"^\s*(scripts/(?=latlab))?|\s+#.*", "", line) for line in lines)
    return [line for line in cleaned if line and not NOT_OURS.match(line)]


@pytest.fixture
def folder(table, kernel_table, images, tmp_path, monkeypatch):
    """With the files that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    save_table(table, "cpu.json")
    save_table(kernel_table, "ops.json")
    archs = table.space.sample(20, seed=0)
    Path("measured.csv").write_text(
        "arch;latency_ms\n" + "".join(f"{a};{table(a)}\n" for a in archs)
    )
    models.save(models.residual(), "resnet50.onnx")
    models.save(models.tagger(), "bert.onnx")
    small = get_space("cnas-small").smallest()
    Path("mobilenet.tflite").write_bytes(model_bytes(small.network(), "tflite"))
    Path("cifar10").symlink_to(images)
    Path("small").mkdir()
    Path("small/winner-1.json").write_text(f'["{small}"]')


def with_predictor(text, request):
    """The examples' own would be downloaded."""
    if not re.search(r'"ofa"|--accuracy ofa', text):
        return text
    predictor = f"ofa:{request.getfixturevalue('data') / 'ofa-accuracy/acc_predictor.pth'}"
    return text.replace('"ofa"', repr(predictor)).replace(
        "--accuracy ofa", f"--accuracy {predictor}"
    )


@pytest.fixture
def server(folder, table):
    with (
        running("lab.db", Options()) as url,
        closing(kernels.Measurer("i5")) as measurer,
        simulated.working(url, measurer),
    ):
        document = document_of(table) | {"target": to_json(measurer.target)}
        Client(url).upload(parse_table(json.dumps(document)))
        yield url


def check_options(line):
    command, words = typer.main.get_command(app), shlex.split(line.partition("latlab ")[2])
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    assert command.make_context("latlab", words).params


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_shell_examples_run(page, folder, request):
    url = request.getfixturevalue("server") if page.name == "api.md" else None
    with ExitStack() as stack:
        for given in commands(page):
            line = with_predictor(given, request).replace(SERVER, url or SERVER)
            line = line.replace("-n 100", "-n 3")
            # A kernel table takes too long to build twice, so the tests' own stands in.
            if ELSEWHERE.search(line) or line == "latlab build ops -o ops.json":
                check_options(line)
            elif line == "latlab serve":
                url = stack.enter_context(started("serve", "--port", 0)).stdout.readline().strip()
            elif line.startswith("latlab agent"):
                stack.enter_context(started(*shlex.split(line)[1:]))
                until(lambda url=url: httpx.get(f"{url}/devices", trust_env=False).json())
            else:
                line += "".join(
                    f" {more}" for start, more in SHORTER.items() if line.startswith(start)
                )
                line = line.replace("--max-latency 1.5", "--max-latency 1000")
                done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=600)
                assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, folder, request):
    for code in blocks(page, "python"):
        if SERVER in code:
            code = code.replace(SERVER, request.getfixturevalue("server"))
        names = {}
        exec(with_predictor(code, request).replace("pth', seed=0", "pth', steps=12"), names)
        assert len(names) > 2


def test_yaml_examples_are_read(tmp_path):
    (space,), (rules,) = (
        blocks(ROOT / "docs" / name, "yaml") for name in ("own-spaces.md", "cnas.md")
    )
    assert get_space(yaml.safe_load(space)).largest().network().output == (12,)
    (tmp_path / "rules.yaml").write_text(rules)
    assert "no-hswish" in read_rules(tmp_path / "rules.yaml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
