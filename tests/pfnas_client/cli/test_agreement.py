"""Every way to ask a table for a price gives the same price, or else they all refuse."""

import json
from pathlib import Path

import httpx
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from latency_tables import LatlabError, get_space, save_table
from pfnas_client import Client
from profiler_server.lab import Options
from profiler_server.serving import running
from tests.support.processes import latlab, latlab_json
from tests.support.random_spaces import space_descriptions
from tests.support.tables import exact_table

REFUSED = -1.0
# Shrinking a failure would take minutes, with a command and a server in each example.
QUICK = settings(max_examples=10, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


@pytest.fixture
def server():
    with (
        running("lab.db", Options()) as url,
        Client(url) as client,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        yield client, http


@st.composite
def damaged(draw, text):
    """Draws the text with a short part replaced or repeated, which may leave it valid."""
    start = draw(st.integers(0, len(text)))
    end = min(start + draw(st.integers(0, 2)), len(text))
    part = draw(st.sampled_from(["", ",", ":", "@", "-", " ", "1", "3", "x", text[start:end] * 2]))
    return text[:start] + part + text[end:]


def price_by_library(ask):
    try:
        return float(ask())
    except LatlabError:
        return REFUSED


def price_by_http(response):
    if response.status_code == 422:
        return REFUSED
    answer = response.raise_for_status().json()
    return answer.get("results", [answer])[0]["latency_ms"]


def price_by_command(arch):
    done = latlab("predict", "--json", "random.json", "--", arch, status=(0, 2))
    return REFUSED if done.returncode else json.loads(done.stdout)[0]["latency_ms"]


@QUICK
@given(description=space_descriptions(), data=st.data())
def test_all_paths_agree_on_valid_and_damaged_archs(server, description, data):
    client, http = server
    table = exact_table(get_space(description))
    save_table(table, "random.json", force=True)
    client.upload(table)
    arch = table.space.sample(1, seed=data.draw(st.integers(0, 99)))[0]
    spellings = [str(arch), json.dumps(arch.to_dict())]

    for text in spellings + [data.draw(damaged(spellings[turn % 2])) for turn in (0, 0, 0, 1)]:
        query = {"table": table.id, "arch": text}
        prices = [
            price_by_library(lambda text=text: table(text)),
            price_by_library(lambda text=text: table.predict(text).latency_ms),
            price_by_library(lambda text=text: table.predict_many([text])[0]),
            price_by_library(lambda text=text: table.predict_many([str(arch), text] * 40)[-1]),
            price_by_http(http.get("/latency", params=query)),
            price_by_http(http.post("/latency", json=query)),
            price_by_command(text),
        ]
        expected = table(arch) if text in spellings else prices[0]
        assert prices == pytest.approx([expected] * len(prices), rel=1e-12), text


@QUICK
@given(description=space_descriptions(), count=st.sampled_from([1, 2, 7]))
def test_whatever_sample_prints_is_read_back(description, count):
    Path("random.yaml").write_text(json.dumps(description))
    archs = list(map(str, get_space("random.yaml").sample(count, seed=1)))
    for form in ([], ["--json"]):
        printed = latlab("sample", "random.yaml", "-n", count, "--seed", 1, *form).stdout
        Path("archs").write_text(printed)
        assert [
            row["arch"] for row in latlab_json("count", "random.yaml", "--file", "archs")
        ] == archs
