"""Measures the server under load, all on loopback.

python -m benchmarks.server           lookups, the queue, and a million stored measurements
python -m benchmarks.server faults    10,000 jobs and 50 agents on each database, under kills
python -m benchmarks.server limits    each stated limit, just under and just over (Linux only)

The first needs `wrk`. After `limits`, you may name some of its groups of cases.
"""

import json
import re
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.parse import urlencode

import httpx
import psutil

from benchmarks.common import seconds, show
from benchmarks.server_limits import limits
from latency_tables import get_space
from latency_tables.base.typed_json import to_json
from latency_tables.protocol.messages import PROTOCOL, Lease
from pfnas_client import Client
from tests.support import simulated
from tests.support.fault_run import fault_run
from tests.support.postgres import free_port, postgres_server
from tests.support.processes import started, until

SPACE = get_space("ofa-mbv3-w1.2")
_MS_BY_UNIT = {"us": 1e-3, "ms": 1, "s": 1e3}
_EMPTY_APP = """
import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.get("/")
async def nothing():
    return {}
uvicorn.run(app, port=int(sys.argv[1]), log_level="warning", access_log=False)
"""


class Load(NamedTuple):
    """What `wrk` found."""

    requests_per_s: float
    p99_ms: float


def load(url: str, duration_s: int = 3) -> Load:
    """Asks for a URL as fast as eight connections can."""
    command = ["wrk", "-t1", "-c8", f"-d{duration_s}", "--latency", url]
    text = subprocess.check_output(command, text=True)
    assert "Non-2xx" not in text, text
    rate = re.search(r"Requests/sec:\s+([\d.]+)", text)[1]
    p99, unit = re.search(r"99%\s+([\d.]+)(\w+)", text).groups()
    return Load(float(rate), float(p99) * _MS_BY_UNIT[unit])


class LoadedServer:
    """A server with one target and one table, and the measurements that are taken of it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.archs = SPACE.texts(SPACE.sample_encoded(50_000, 0))
        registration = {"protocol": PROTOCOL, "target": to_json(simulated.target())}
        self.target = self.http.post("/agent/targets", json=registration).json()["target"]
        self.table = Client(url).upload(simulated.build(SPACE, 10))["id"]
        query = {"arch": self.archs[0], "device": "sim", "space": SPACE.name}
        self.lookup = f"/latency?{urlencode(query)}"

    def drain(self, job: str) -> int:
        """Works through a job as an agent that takes no time. Returns the number of its visits."""
        request, done = {"target": self.target, "max_items": 32, "wait_s": 0.1}, 0
        while self.http.get(f"/jobs/{job}").json()["status"] != "done":
            response = self.http.post("/agent/leases", json=request)
            if response.content:
                done += self._report(Lease.model_validate_json(response.content))
        return done

    def _report(self, lease: Lease) -> int:
        outcomes = [
            {
                "item": item.id,
                "visit": {"samples_ms": [len(item.network) + item.id % 7 / 10]},
                "cost_s": 0.01 if item.inner else 0.06,
            }
            for item in lease.items
        ]
        path = f"/agent/leases/{lease.token}/report"
        self.http.post(path, json={"outcomes": outcomes}).raise_for_status()
        return len(outcomes)

    def benchmark(self, archs: list[str], fresh: bool = False) -> int:
        """Has some archs measured, and returns the number of visits that it took."""
        request = {"space": SPACE.name, "archs": archs, "fresh": fresh}
        return self.drain(self.http.post("/benchmark", json=request).json()["id"])

    def show_single_lookups(self, empty_url: str) -> None:
        """Compares the rate of GET /latency with that of a route which does nothing."""
        urls = (self.url + self.lookup, empty_url)
        rates = [[load(url).requests_per_s for url in urls] for _ in range(3)]
        ours, empty = map(median, zip(*rates, strict=True))
        share = 100 * ours / empty
        show([{"GET /latency a second": ours, "an empty route": empty, "share %": share}])

    def show_batches(self) -> None:
        """Shows how fast many archs are priced, and how fast items pass through the queue."""
        body = json.dumps({"archs": self.archs})
        priced_s = seconds(lambda: self.http.post("/latency", content=body).raise_for_status())
        began_s = time.perf_counter()
        item_rate = self.benchmark(self.archs[:1000]) / (time.perf_counter() - began_s)
        arch_rate = round(len(self.archs) / priced_s)
        show([{"POST /latency, archs a second": arch_rate, "queue, items a second": item_rate}])

    def show_lookups_during_build(self) -> None:
        """Shows how long lookups take while the server plans and fits a table."""
        job = self.http.post("/tables", json={"space": SPACE.name, "seconds": 200}).json()
        builder = threading.Thread(target=self.drain, args=(job["id"],))
        builder.start()
        p99_ms = []
        while builder.is_alive():
            p99_ms.append(load(self.url + self.lookup, 2).p99_ms)
        show([{"p99 of GET /latency during a build, ms": median(p99_ms), "worst 2 s": max(p99_ms)}])

    def query_times_ms(self) -> dict[str, float]:
        """Times the usual queries, and returns their milliseconds by name."""
        paths = ["/", "/devices", "/jobs?limit=3", "/tables", f"/tables/{self.table}", "/metrics"]
        times_s = {}
        for path in [*paths, self.lookup]:
            name = path.partition("?")[0].replace(self.table, "ID")
            times_s[name] = seconds(partial(self._get, path), 41)
        cached = {"space": SPACE.name, "archs": self.archs[:100]}
        times_s["100 cached results"] = seconds(
            lambda: self.http.post("/benchmark", json=cached), 11
        )
        times_s["160 new visits"] = seconds(lambda: self.benchmark(self.archs[:32], fresh=True))
        return {name: 1000 * time_s for name, time_s in times_s.items()}

    def _get(self, path: str) -> None:
        self.http.get(path).raise_for_status()


def add_history(path: Path, target: str) -> None:
    """Adds 10,000 finished jobs of 100 measurements each to an SQLite file."""
    numbers = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < {})"
    visit = json.dumps({"samples_ms": [4.1234, 4.2345, 4.3456], "conditions": {"load": 1.0}})
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(
            f"{numbers.format(9_999)} INSERT INTO jobs (id, kind, target_id, space, status, "
            "created_at, total_items, open_items, spent_s, request, result) "
            "SELECT 'old' || i, 'benchmark', ?, ?, 'done', i, 100, 0, 5, '{}', '[]' FROM n",
            (target, SPACE.name),
        )
        db.execute(
            f"{numbers.format(999_999)} "
            "INSERT INTO items (id, job_id, role, label, state, attempts) "
            "SELECT 1000000 + i, 'old' || (i / 100), 'bench', ?, 'closed', 1 FROM n",
            (str(SPACE.largest()),),
        )
        db.execute(
            f"{numbers.format(999_999)} INSERT INTO measurements "
            "SELECT 1000000 + i, i, 0.05, 4.2, 0, NULL, ? FROM n",
            (visit,),
        )
        db.execute(
            f"{numbers.format(199_999)} INSERT INTO latencies "
            "SELECT ?, 'old' || i, ?, ?, 4.2, 4.1, 4.3, 5, i, '{}' FROM n",
            (target, SPACE.name, str(SPACE.largest())),
        )


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def throughput(folder: Path) -> None:
    """Shows the rates of lookups and of the queue, and what a long history does to queries."""
    database, empty_port = folder / "lab.db", free_port()
    with (
        started("serve", "--port", 0, "--db", database, stderr=subprocess.DEVNULL) as process,
        started(empty_port, program=[sys.executable, "-c", _EMPTY_APP]),
    ):
        server = LoadedServer(process.stdout.readline().strip())
        empty_url = f"http://127.0.0.1:{empty_port}/"
        until(lambda: _answers(empty_url))
        server.show_single_lookups(empty_url)
        server.show_batches()
        server.show_lookups_during_build()

        before = server.query_times_ms()
        add_history(database, server.target)
        after = server.query_times_ms()
        show([{"query": name, "ms": before[name], "with a million": after[name]} for name in after])

        watched = psutil.Process(process.pid)
        helper_bytes = sum(child.memory_info().rss for child in watched.children())
        show([{"server MB": watched.memory_info().rss / 1e6, "its helpers": helper_bytes / 1e6}])


def faults(folder: Path) -> None:
    """Shows what happens to a large lab on each database while its parts are killed."""
    size = {"jobs": 10_000, "agents": 50, "pause_s": 10, "timeout_s": 1500}
    show([{"database": "SQLite"} | fault_run(f"sqlite:///{folder}/faults.db", None, **size)])
    with postgres_server() as postgres:
        show([{"database": "PostgreSQL"} | fault_run(postgres.new_database(), postgres, **size)])


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        match arguments:
            case []:
                throughput(Path(scratch))
            case ["faults"]:
                faults(Path(scratch))
            case ["limits", *groups]:
                sys.exit(0 if limits(Path(scratch), groups) else 1)
            case _:
                sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
