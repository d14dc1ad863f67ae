"""Real servers and simulated agents on loopback, with everything killed at random."""

import logging
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import sqlalchemy as sa

from device_agents.agent import Agent
from latency_tables import get_space
from profiler_server.storage import schema
from profiler_server.storage.database import Database
from tests.support import simulated
from tests.support.postgres import free_port
from tests.support.processes import LATLAB, until

SPACE = get_space("fbnet-cifar100")


class Server:
    def __init__(self, database_url):
        self._port, self._database_url = free_port(), database_url
        self.url = f"http://127.0.0.1:{self._port}"
        self.start()

    def start(self):
        command = [
            *LATLAB,
            "serve",
            "--port",
            str(self._port),
            "--db",
            self._database_url,
            "--lease",
            "4",
        ]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert self._process.stdout.readline(), "the server did not start"

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()


class MortalAgent(Agent):
    """Once killed, it says nothing more: no report and no heartbeat."""

    def __init__(self, url, device):
        super().__init__(url, simulated.Measurer(device))
        self.device = device
        threading.Thread(target=self._live, daemon=True).start()

    def _live(self):
        with suppress(SystemExit):
            self.run()

    def kill(self):
        def vanish(*_, **__):
            raise SystemExit

        self._http.post = vanish


def fault_run(database_url, postgres, jobs, agents, seed=0, pause_s=3.0, timeout_s=300):
    """`postgres` is None for SQLite. Checks that nothing was lost, and says what happened."""
    logging.getLogger("latlab.agent").setLevel(logging.ERROR)
    rng, kills, began = random.Random(seed), Counter(), time.monotonic()
    servers = [Server(database_url) for _ in range(2 if postgres else 1)]
    devices = [f"sim{at}" for at in range(max(1, agents // 5))]
    workers = [
        MortalAgent(servers[at % len(servers)].url, devices[at % len(devices)])
        for at in range(agents)
    ]
    http, calm = httpx.Client(timeout=60, trust_env=False), threading.Event()

    def post(path, body):
        while True:
            assert time.monotonic() - began < timeout_s, "the run took too long"
            with suppress(httpx.TransportError):
                response = http.post(
                    random.choice(servers).url + path, json=body | {"space": SPACE.name}
                )
                assert response.status_code in (202, 404, 503), response.text
                if response.status_code == 202:
                    return response.json()["id"]
            time.sleep(0.2)

    def cause_faults():
        while not calm.wait(rng.uniform(0.5, 1.5) * pause_s):
            for at in rng.sample(range(agents), max(1, agents // 10)):
                workers[at].kill()
                workers[at] = MortalAgent(rng.choice(servers).url, workers[at].device)
                kills["agents"] += 1
            victim = (
                postgres
                if postgres and kills["servers"] > kills["database"]
                else rng.choice(servers)
            )
            victim.kill()
            victim.start()
            kills["database" if victim is postgres else "servers"] += 1

    def submit(numbered):
        at, arch = numbered
        return post(
            "/benchmark", {"device": devices[at % len(devices)], "arch": str(arch), "visits": 2}
        )

    def count(query):
        with suppress(sa.exc.OperationalError), database.read() as db:
            return db.scalar(query)

    database, faults = Database(database_url), threading.Thread(target=cause_faults)
    faults.start()
    try:
        build = post("/tables", {"device": devices[0], "seconds": 60})
        with ThreadPoolExecutor(4) as pool:
            accepted = list(pool.map(submit, enumerate(SPACE.sample(jobs, seed))))
        unfinished = sa.select(sa.func.count()).where(
            schema.jobs.c.status.not_in(["done", "failed"])
        )
        until(lambda: time.sleep(0.5) or count(unfinished) == 0, timeout_s)
    finally:
        calm.set()
        faults.join()
        for each in (*workers, *servers):
            each.kill()

    with database.read() as db:
        results = dict(db.execute(sa.select(schema.jobs.c.id, schema.jobs.c.result)).all())
        stored = db.scalar(sa.select(sa.func.count()).select_from(schema.measurements))
        planned = db.scalar(sa.select(sa.func.sum(schema.jobs.c.total_items)))
    database.engine.dispose()
    assert all(
        results[job][0]["latency_ms"] > 0 and results[job][0]["visits"] == 2 for job in accepted
    )
    assert stored == planned and results[build]["table"]
    return {
        "jobs": len(accepted),
        "visits stored": stored,
        "s": round(time.monotonic() - began),
    } | {f"{name} killed": times for name, times in kills.items()}
