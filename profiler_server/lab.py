"""One server's view of the lab, and the background work that keeps the queue moving."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass

import sqlalchemy as sa

from profiler_server import benchmarks, planning, queue, tokens
from profiler_server.catalogue import Catalogue, Shelf
from profiler_server.signals import Signals
from profiler_server.spaces import Spaces
from profiler_server.storage.database import Database
from profiler_server.uploads import Uploads

log = logging.getLogger("latlab.server")

_TICK_S = 1.0


@dataclass(frozen=True)
class Options:
    exposed: bool = False  # listens beyond loopback, so every request needs a token
    owner_token: str | None = None  # of a private server: the one token, good for everything
    lease_s: float = 30.0
    plan_in_own_process: bool = False


class Lab:
    def __init__(self, database: Database, options: Options) -> None:
        self.database, self.options = database, options
        self.shelf, self.signals = Shelf(database), Signals()
        self.spaces, self.uploads = Spaces(database), Uploads(database)
        self.responses: Counter[int] = Counter()
        self.reported_visits = 0
        self._stopping, self._to_plan = threading.Event(), threading.Event()
        self._refreshing = threading.Lock()
        self._pool = planning.planning_pool(options.plan_in_own_process)
        self._threads: list[threading.Thread] = []
        self.refresh()

    def refresh(self) -> None:
        """Reads what requests consult all the time, so that they need not wait for the database."""
        with self._refreshing, self.database.read() as db:
            self.catalogue = Catalogue(db, time.time())
            owner = self.options.owner_token
            self.callers = {tokens.hashed(owner): tokens.ANYONE} if owner else tokens.callers(db)

    def changed(self, job_id: str, target_id: str) -> None:
        self.signals.notify(job_id, target_id)

    def plan_soon(self) -> None:
        self._to_plan.set()

    def start(self) -> None:
        for chore, wake in ((self._plan, self._to_plan), (self._sweep, self._stopping)):
            self._threads.append(
                threading.Thread(target=self._repeat, args=(chore, wake), daemon=True)
            )
            self._threads[-1].start()

    def stop(self) -> None:
        self._stopping.set()
        self._to_plan.set()
        for thread in self._threads:
            thread.join(10)
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _repeat(self, chore: Callable[[], None], wake: threading.Event) -> None:
        while not self._stopping.is_set():
            try:
                chore()
            except sa.exc.DBAPIError as error:
                log.warning("the database is away: %s", str(error.orig).strip())
            except Exception:
                log.exception("background work failed")
            wake.wait(_TICK_S)

    def _plan(self) -> None:
        self._to_plan.clear()
        try:
            while not self._stopping.is_set() and (
                job := planning.plan_one(self.database, self._pool)
            ):
                self.refresh()
                self.changed(job.id, job.target_id)
        except BrokenExecutor:
            log.warning("the planning process died; starting another")
            self._pool = planning.planning_pool(self.options.plan_in_own_process)

    def _sweep(self) -> None:
        self.refresh()
        self.uploads.sweep(time.time())
        with self.database.read() as db:
            overdue = queue.overdue(db, time.time())
        for job_id in overdue:
            with self.database.write() as db:
                job = queue.expire(db, job_id, time.time(), benchmarks.conclude)
            log.info("a lease of job %s expired", job_id)
            self.changed(job.id, job.target_id)
