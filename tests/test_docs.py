"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from latency_tables import save_table
from pfnas_client import Client
from profiler_server.lab import Options
from profiler_server.serving import running
from tests.support import simulated

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_python_examples_run(page, table, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    save_table(table, "cpu.json")
    with running("lab.db", Options()) as url, simulated.working(url, simulated.Measurer("i5")):
        Client(url).upload(table, "i5")
        for code in examples(page):
            if '"ofa"' in code:  # which would download
                predictor = request.getfixturevalue("data") / "ofa-accuracy/acc_predictor.pth"
                code = code.replace('"ofa"', repr(f"ofa:{predictor}"))
            code = code.replace("http://127.0.0.1:8000", url).replace(
                "pth', seed=0", "pth', steps=12"
            )
            names = {}
            exec(code, names)
            assert len(names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
