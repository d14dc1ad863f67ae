"""What is past a limit is refused, and heavy work is done once and outside the server.

`python -m benchmarks.server limits` tries the limits at their full size.
"""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latency_tables.errors import InputError
from latency_tables.protocol.messages import MAX_KERNELS
from latency_tables.tables.file import table_bytes
from pfnas_client import Client
from profiler_server import stored_tables
from profiler_server.caching import SizedCache
from profiler_server.lab import Options
from profiler_server.routes import bodies
from profiler_server.sandbox import CallLimits, Sandbox
from profiler_server.serving import running
from tests.profiler_server.test_table_choice import WIDE
from tests.support import simulated
from tests.support.tables import document_of, results_of

JSON_VALUES = st.recursive(
    st.integers(0, 9) | st.text('\\",:[{a'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('\\",:[{a'), inner),
)


def keys_in(value):
    if isinstance(value, dict):
        return len(value) + sum(map(keys_in, value.values()))
    return sum(map(keys_in, value)) if isinstance(value, list) else 0


@given(JSON_VALUES, st.integers(1, 5))
def test_json_is_counted_alike_wherever_it_is_cut(value, chunk_bytes):
    text, whole, cut = json.dumps(value).encode(), bodies.JsonCounter(), bodies.JsonCounter()
    whole.add(text)
    for start in range(0, len(text), chunk_bytes):
        cut.add(text[start : start + chunk_bytes])
    assert (cut.keys, cut.parsed_bytes) == (keys_in(value), whole.parsed_bytes)


def test_large_bodies_take_turns_and_small_ones_do_not_wait(monkeypatch):
    monkeypatch.setattr(bodies, "_MEMORY_FOR_BODIES", 3 * 2**20)
    memory, held = bodies.BodyMemory(), []

    async def hold(name, size):
        async def chunks():
            yield b" " * size

        async with memory.holding(chunks()):
            held.append(name)
            await asyncio.sleep(0.01)
            held.append(name)

    async def all_at_once():
        await asyncio.gather(hold("a", 2**20), hold("b", 2**20), hold("small", 10))

    asyncio.run(all_at_once())
    assert held[0] == "small" and [name for name in held if name != "small"] == list("aabb")


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/latency", lambda: b" " * (bodies.MAX_BODY_BYTES + 1), 413, "32 MB"),
        ("/latency", lambda: iter([b" " * 2**20] * 33), 413, "32 MB"),
        ("/latency", lambda: b"[" + b"[]," * 2_500_000 + b"[]]", 413, "once parsed"),
        ("/latency", lambda: b"{" + b'"k":0,' * 2_000_000 + b'"k":0}', 413, "keys"),
        ("/latency", lambda: b"[" * 300 + b"]" * 300, 400, "not JSON"),
        ("/latency", lambda: dict.fromkeys(map(str, range(9999))), 422, "9,999 keys"),
        ("/latency", lambda: {"archs": [""] * 100_001}, 422, "100000"),
        ("/latency", lambda: {"arch": "", "target": {"cores": [0] * 10**5}}, 422, "target"),
        ("/benchmark", lambda: {"space": "fbnet", "archs": [""] * 20_001}, 422, "20000"),
        (
            "/agent/leases/any/report",
            lambda: {"outcomes": [{"visit": {"kernels": [0] * MAX_KERNELS}}] * 2},
            422,
            "50,000 kernels",
        ),
    ],
)
def test_a_body_past_a_limit_is_refused(http, path, body, status, message):
    made = body()
    response = http.post(path, **{"json" if isinstance(made, dict) else "content": made})
    assert response.status_code == status and message in response.json()["detail"]


def test_a_vast_network_or_table_is_refused(http, table):
    for op in ({"op": "Conv", "channels": 10**9}, {"op": "Linear", "features": 10**9}):
        request = {"format": "onnx", "network": [{"input": [3, 8, 8], "nodes": [["c", op, [0]]]}]}
        assert http.post("/agent/model", json=request).status_code == 422
    document = document_of(table)
    vast = document["space"] | {"choices": {"d": {"count": 10**9, "options": [1]}}}
    assert "1 to 512 choices" in http.put("/tables", json=document | {"space": vast}).text
    wordy = document | {"source": {"kind": "x" * 10**5}}
    assert "64,000 characters" in http.put("/tables", json=wordy).text


def test_the_sandbox_ends_a_call_past_its_limits_and_carries_on():
    sandbox = Sandbox()
    try:
        first = sandbox.submit(os.getpid, CallLimits()).result()
        assert sandbox.submit(os.getpid, CallLimits()).result() == first != os.getpid()
        with pytest.raises(InputError, match="limit of 64 MB"):
            sandbox.submit(partial(bytearray, 2**30), CallLimits(memory_bytes=2**26)).result()
        with pytest.raises(InputError, match="crashed"):
            sandbox.submit(partial(os._exit, 1), CallLimits()).result()
        assert sandbox.submit(os.getpid, CallLimits()).result() != first
    finally:
        sandbox.close()


def test_a_cache_loads_once_and_keeps_to_its_size():
    cache, loaded = SizedCache(10), []

    def get(key):
        return cache.get(key, lambda: (loaded.append(key) or key, 4))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(get, "a" * 48))
    for key in "bac":
        get(key)
    assert loaded == list("abc") and [cache.peek(key) for key in "abc"] == ["a", None, "c"]


def test_a_shared_server_gives_the_same_answers_and_parses_no_large_table(
    location, table, monkeypatch
):
    monkeypatch.setattr(stored_tables, "_LARGE_TABLE_BYTES", 1)
    monkeypatch.setattr(stored_tables, "parse_table", pytest.fail)
    archs = table.space.sample(3, seed=0)
    with (
        running(location, Options(shared=True)) as url,
        simulated.working(url, simulated.Measurer()),
    ):
        client = Client(url)
        client.upload(table)
        assert client.latency(archs) == results_of(table, archs)
        assert table_bytes(client.table(table.id)) == table_bytes(table)
        results = client.benchmark(WIDE, WIDE.sample(200, seed=0), visits=6)
        assert all(result["visits"] == 6 for result in results)
        with pytest.raises(InputError, match="is not an arch"):
            client.latency(["nonsense"])


def test_many_first_lookups_in_a_kernel_table_all_succeed_in_one_helper(
    url, http, kernel_table, monkeypatch
):
    started, start = [], Sandbox._take_helper
    monkeypatch.setattr(
        Sandbox, "_take_helper", lambda *given: started.append(start(*given)) or started[-1]
    )
    Client(url).upload(kernel_table)
    derived = kernel_table.on("cnas-resnet")
    arch = derived.space.smallest()
    query = {"space": "cnas-resnet", "arch": str(arch)}
    with ThreadPoolExecutor(48) as pool:
        answers = list(pool.map(lambda _: http.get("/latency", params=query).json(), range(48)))
    assert [each["latency_ms"] for each in answers] == [pytest.approx(derived(arch))] * 48
    assert len(set(started)) == 1
