"""Runs real servers and simulated agents on loopback, and kills them all at random."""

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
from profiler_server.storage.database import Database, StorageError
from tests.support import simulated
from tests.support.postgres import free_port
from tests.support.processes import LATLAB, until

SPACE = get_space("fbnet-cifar100")
VISITS = 2


class Server:
    """A server process that comes back on the same port."""

    def __init__(self, database_url):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = [*LATLAB, "serve", f"--port={port}", f"--db={database_url}", "--lease=4"]
        self.start()

    def start(self):
        self._process = subprocess.Popen(
            self._command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        assert self._process.stdout.readline(), "the server did not start"

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()


class MortalAgent(Agent):
    """Once it is killed, it says nothing more: no report, no heartbeat and no farewell."""

    def __init__(self, url, device):
        super().__init__(url, simulated.Measurer(device))
        threading.Thread(target=self.run, daemon=True).start()

    def kill(self):
        def unreachable(*_, **__):
            raise httpx.ConnectError("this agent is dead")

        self._server._http.request = unreachable
        self.stop()


class FaultyLab:
    """Some servers on one database, and one agent for each device."""

    def __init__(self, database_url, postgres, agents, seed, timeout_s):
        self._postgres, self._rng = postgres, random.Random(seed)
        self._deadline = time.monotonic() + timeout_s
        self._http = httpx.Client(timeout=60, trust_env=False)
        self._servers = [Server(database_url) for _ in range(2 if postgres else 1)]
        self.devices = [f"sim{number}" for number in range(agents)]
        self._agents = {device: self._new_agent(device) for device in self.devices}
        self.kills = Counter()

    def _new_agent(self, device):
        return MortalAgent(self._rng.choice(self._servers).url, device)

    def submit(self, path, body):
        """Keeps asking any server until one accepts a job, and returns the job's id."""
        while True:
            assert time.monotonic() < self._deadline, "the run took too long"
            url = random.choice(self._servers).url + path
            with suppress(httpx.TransportError):
                response = self._http.post(url, json=body | {"space": SPACE.name})
                assert response.status_code in (202, 404, 503), response.text
                if response.status_code == 202:
                    return response.json()["id"]
            time.sleep(0.2)

    def cause_faults(self, calm, pause_s, rounds):
        """Kills and replaces a tenth of the agents and a server or the database, in rounds."""
        for _ in range(rounds):
            if calm.wait(self._rng.uniform(0.5, 1.5) * pause_s):
                return
            for device in self._rng.sample(self.devices, max(1, len(self.devices) // 10)):
                self._agents[device].kill()
                self._agents[device] = self._new_agent(device)
                self.kills["agents"] += 1
            is_databases_turn = self._postgres and self.kills["servers"] > self.kills["database"]
            victim = self._postgres if is_databases_turn else self._rng.choice(self._servers)
            victim.kill()
            victim.start()
            self.kills["database" if is_databases_turn else "servers"] += 1

    def close(self):
        for each in (*self._agents.values(), *self._servers):
            each.kill()


def fault_run(
    database_url, postgres, jobs, agents, seed=0, pause_s=3.0, rounds=1000, timeout_s=300
):
    """Checks that no work is lost or doubled, and returns counts of what happened.

    `postgres` is None for SQLite. There are at most `rounds` of kills.
    """
    logging.getLogger("latlab.agent").setLevel(logging.ERROR)
    began_s, calm = time.monotonic(), threading.Event()
    lab = FaultyLab(database_url, postgres, agents, seed, timeout_s)
    database = Database(database_url)

    def benchmark(number, arch):
        device = lab.devices[number % agents]
        return lab.submit("/benchmark", {"device": device, "arch": str(arch), "visits": VISITS})

    faults = threading.Thread(target=lab.cause_faults, args=(calm, pause_s, rounds))
    faults.start()
    try:
        build = lab.submit("/tables", {"device": lab.devices[0], "seconds": 15})
        with ThreadPoolExecutor(4) as pool:
            benchmarks = list(pool.map(benchmark, range(jobs), SPACE.sample(jobs, seed)))
        until(lambda: _is_finished(database, "benchmark"), timeout_s)
        # On a busy machine, a server may never live long enough between kills to fit a table.
        calm.set()
        until(lambda: _is_finished(database, "table"), timeout_s)
    finally:
        calm.set()
        faults.join()
        lab.close()

    stored = _require_whole_results(database, build, benchmarks)
    database.engine.dispose()
    counts = {"jobs": jobs, "visits stored": stored, "s": round(time.monotonic() - began_s)}
    return counts | {f"{name} killed": times for name, times in lab.kills.items()}


def _is_finished(database, kind):
    time.sleep(0.5)
    is_open = schema.jobs.c.status.not_in(["done", "failed"])
    unfinished = sa.select(sa.func.count()).where(is_open, schema.jobs.c.kind == kind)
    with suppress(StorageError), database.read() as db:
        return db.scalar(unfinished) == 0
    return False


def _require_whole_results(database, build, benchmarks):
    """Asserts that each planned visit was stored exactly once, and returns their number."""
    with database.read() as db:
        results = dict(db.execute(sa.select(schema.jobs.c.id, schema.jobs.c.result)).all())
        stored = db.scalar(sa.select(sa.func.count()).select_from(schema.measurements))
        planned = db.scalar(sa.select(sa.func.sum(schema.jobs.c.total_items)))
    for job in benchmarks:
        (result,) = results[job]
        assert result["latency_ms"] > 0 and result["visits"] == VISITS
    assert stored == planned and results[build]["table"]
    return stored
