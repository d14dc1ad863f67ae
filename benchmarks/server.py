"""The server under load, all on loopback. It needs `wrk`.

python -m benchmarks.server           lookups, the queue, and a million stored measurements
python -m benchmarks.server faults    10,000 jobs and 50 agents on each database, under kills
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
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

import httpx
import psutil

from benchmarks.common import seconds, show
from latency_tables import get_space
from latency_tables.base.typed_json import to_json
from latency_tables.protocol.messages import PROTOCOL
from pfnas_client import Client
from tests.support import simulated
from tests.support.fault_run import fault_run
from tests.support.postgres import free_port, postgres_server
from tests.support.processes import started, until

SPACE = get_space("ofa-mbv3-w1.2")
_EMPTY_APP = """
import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.get("/")
async def nothing():
    return {}
uvicorn.run(app, port=int(sys.argv[1]), log_level="warning", access_log=False)
"""


def load(url: str, duration_s: int = 3) -> tuple[float, float]:
    """Requests a second, and the 99th percentile in ms."""
    text = subprocess.check_output(
        ["wrk", "-t1", "-c8", f"-d{duration_s}", "--latency", url], text=True
    )
    assert "Non-2xx" not in text, text
    value, unit = re.search(r"99%\s+([\d.]+)(\w+)", text).groups()
    return float(re.search(r"Requests/sec:\s+([\d.]+)", text)[1]), float(value) * {
        "us": 1e-3,
        "ms": 1,
        "s": 1e3,
    }[unit]


def drain(http: httpx.Client, target: str, job: str) -> int:
    """An agent that takes no time to measure."""
    done = 0
    while http.get(f"/jobs/{job}").json()["status"] != "done":
        while (
            response := http.post(
                "/agent/leases", json={"target": target, "max_items": 32, "wait_s": 0.1}
            )
        ).status_code == 200:
            lease = response.json()
            outcomes = [
                {
                    "item": item["id"],
                    "visit": {"samples_ms": [len(item["network"]) + item["id"] % 7 / 10]},
                    "cost_s": 0.01 if item["inner"] else 0.06,
                }
                for item in lease["items"]
            ]
            http.post(
                f"/agent/leases/{lease['token']}/report", json={"outcomes": outcomes}
            ).raise_for_status()
            done += len(outcomes)
    return done


def add_history(path: Path, target: str) -> None:
    """10,000 finished jobs of 100 measurements each."""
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
            "SELECT ?, 'old' || i, ?, ?, 4.2, 4.1, 4.3, 5, i FROM n",
            (target, SPACE.name, str(SPACE.largest())),
        )


def throughput(folder: Path) -> None:
    port, texts = free_port(), SPACE.texts(SPACE.sample_encoded(50_000, 0))
    with (
        started(
            "serve", "--port", 0, "--db", folder / "lab.db", stderr=subprocess.DEVNULL
        ) as server,
        started(port, program=[sys.executable, "-c", _EMPTY_APP]),
    ):
        url, empty = server.stdout.readline().strip(), f"http://127.0.0.1:{port}/"
        http = httpx.Client(base_url=url, timeout=120, trust_env=False)

        def is_up() -> bool:
            with suppress(httpx.TransportError):
                return http.get(empty).is_success

        until(is_up)
        registration = {"protocol": PROTOCOL, "target": to_json(simulated.target())}
        target = http.post("/agent/targets", json=registration).json()["target"]
        table = Client(url).upload(simulated.build(SPACE, 10))["id"]
        lookup = f"/latency?{urlencode({'arch': texts[0], 'device': 'sim', 'space': SPACE.name})}"
        rates = [(load(url + lookup)[0], load(empty)[0]) for _ in range(3)]
        ours, theirs = map(median, zip(*rates, strict=True))
        show(
            [
                {
                    "GET /latency a second": ours,
                    "an empty route": theirs,
                    "share %": 100 * ours / theirs,
                }
            ]
        )
        body = json.dumps({"archs": texts})
        priced_s = seconds(lambda: http.post("/latency", content=body).raise_for_status())

        def benchmark(archs: list[str], **more: object) -> int:
            job = http.post("/benchmark", json={"space": SPACE.name, "archs": archs} | more).json()
            return drain(http, target, job["id"])

        start = time.perf_counter()
        rate = benchmark(texts[:1000]) / (time.perf_counter() - start)
        show(
            [
                {
                    "POST /latency, archs a second": round(len(texts) / priced_s),
                    "queue, items a second": rate,
                }
            ]
        )

        job = http.post("/tables", json={"space": SPACE.name, "seconds": 200}).json()
        builder = threading.Thread(target=drain, args=(http, target, job["id"]))
        builder.start()
        worst = []
        while builder.is_alive():
            worst.append(load(url + lookup, 2)[1])
        show([{"p99 of GET /latency during a build, ms": median(worst), "worst 2 s": max(worst)}])

        def timings() -> dict[str, float]:
            paths = [
                "/",
                "/devices",
                "/jobs?limit=3",
                "/tables",
                f"/tables/{table}",
                "/metrics",
                lookup,
            ]
            found = {
                path.partition("?")[0]: seconds(lambda p=path: http.get(p).raise_for_status(), 41)
                for path in paths
            }
            cached = {"space": SPACE.name, "archs": texts[:100]}
            found["100 cached results"] = seconds(lambda: http.post("/benchmark", json=cached), 11)
            return found | {"160 new visits": seconds(lambda: benchmark(texts[:32], fresh=True))}

        before = timings()
        add_history(folder / "lab.db", target)
        show(
            [
                {
                    "query": name.replace(table, "ID"),
                    "ms": 1000 * before[name],
                    "with a million": 1000 * after,
                }
                for name, after in timings().items()
            ]
        )
        process = psutil.Process(server.pid)
        helpers = sum(child.memory_info().rss for child in process.children())
        show([{"server MB": process.memory_info().rss / 1e6, "its planning helper": helpers / 1e6}])


def faults(folder: Path) -> None:
    how = {"jobs": 10_000, "agents": 50, "pause_s": 10, "timeout_s": 1500}
    show([{"database": "SQLite"} | fault_run(f"sqlite:///{folder}/faults.db", None, **how)])
    with postgres_server() as postgres:
        show([{"database": "PostgreSQL"} | fault_run(postgres.new_database(), postgres, **how)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (faults if sys.argv[1:] == ["faults"] else throughput)(Path(scratch))
