"""One running server: what it remembers of the database, where it does work, and its chores."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from latency_tables.protocol.logs import escaping_logger
from latency_tables.spaces.builtin_spaces import is_space, plain_name, space_names
from profiler_server import benchmark_results, devices, planning, queue, tokens
from profiler_server.sandbox import CallLimits, Sandbox
from profiler_server.signals import Signals
from profiler_server.spaces import Description, SpaceNames, SpaceVersion
from profiler_server.storage.database import Database, StorageError
from profiler_server.stored_tables import read_stored_tables
from profiler_server.stores import Stores, resolve_space
from profiler_server.table_choice import TableIndex

T = TypeVar("T")

log = escaping_logger("latlab.server")

_CHORE_INTERVAL_S = 1.0
_WORK_THREADS = 4  # More would only compete for the interpreter lock, and delay quick requests.
_STOP_PATIENCE_S = 10.0
_USUAL_LIMITS = CallLimits()


@dataclass(frozen=True)
class Options:
    """How a server is run."""

    exposed: bool = False
    """Whether it listens beyond loopback, so that every request needs a token."""
    owner_token: str | None = None
    """The one token of a private server, which serves a single command. It allows everything."""
    lease_s: float = 30.0
    """How long a silent agent keeps its work."""
    shared: bool = False
    """Whether planning and heavy requests go to other processes, so as to hold nobody else up.

    Without it they run in threads, which start sooner.
    """


class Lab:
    """The state of one server. All that matters is in the database, so servers can share one."""

    def __init__(self, database: Database, options: Options) -> None:
        self.database, self.options = database, options
        self.stores = Stores(database)
        self.signals = Signals()
        self.responses: Counter[int] = Counter()
        self.reported_visits = 0
        self.tables = TableIndex({}, {})
        self._sandbox = Sandbox()
        self._work_threads = ThreadPoolExecutor(_WORK_THREADS, "work")
        self._topic_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._planner = planning.planning_pool(options.shared)
        self._stopping, self._has_planning = threading.Event(), threading.Event()
        self._refreshing = threading.Lock()
        self._chores: list[threading.Thread] = []
        self.refresh()

    def refresh(self) -> None:
        """Reads what requests consult all the time, so that they need not wait for the database."""
        with self._refreshing, self.database.read() as db:
            owner = self.options.owner_token
            self.callers = {tokens.hashed(owner): tokens.ANYONE} if owner else tokens.callers(db)
            # A table's space is stored before it is, so reading in this order never misses one.
            stored = read_stored_tables(db, self.tables.by_id)
            self.space_names = SpaceNames(db)
            registered = devices.by_device(db, time.time())
            self.tables = TableIndex(stored, {name: own[0].id for name, own in registered.items()})

    async def in_thread(self, call: Callable[[], T]) -> T:
        """Makes a call that takes little memory and at most a moment."""
        return await asyncio.wrap_future(self._work_threads.submit(call))

    async def in_sandbox(
        self, call: Callable[[], T], limits: CallLimits = _USUAL_LIMITS, topic: str | None = None
    ) -> T:
        """Makes a call in a helper process. Every call that parses a user's model does so.

        Calls with the same `topic` take turns, so that later ones find what the first has cached.
        """
        lock = self._topic_locks.setdefault(topic, asyncio.Lock()) if topic else asyncio.Lock()
        async with lock:
            return await asyncio.wrap_future(self._sandbox.submit(call, limits, topic))

    async def run(self, call: Callable[[], T], is_heavy: bool, topic: str | None = None) -> T:
        """Makes a call in a thread or, if it is heavy and the server is shared, in the sandbox."""
        if is_heavy and self.options.shared:
            return await self.in_sandbox(call, topic=topic)
        return await self.in_thread(call)

    async def space_version(
        self, given: str | Description, to_measure: bool = False
    ) -> SpaceVersion:
        """Returns what `SpaceStore.resolve` does, and at once if the name has been met before."""
        if isinstance(given, str):
            name = plain_name(given)
            if name in space_names():
                return SpaceVersion.of_builtin(name)
            if is_space(name):
                return await self.in_thread(partial(SpaceVersion.of_builtin, name))
            if to_measure or name not in self.space_names.latest:
                # Another server may have been sent the space a moment ago.
                await self.in_thread(self.refresh)
            version = self.space_names.find(name)
            if version:
                return version
        call = partial(resolve_space, self.stores, given, to_measure)
        version = await self.run(call, is_heavy=True)
        await self.in_thread(self.refresh)
        return version

    def changed(self, job: queue.StoredJob) -> None:
        """Wakes those who follow a job, and the agents of its target."""
        self.signals.notify(job.id, job.target_id)

    def plan_soon(self) -> None:
        """Says that a build may be waiting for its next round."""
        self._has_planning.set()

    def start(self) -> None:
        """Starts the background threads that keep the queue moving."""
        for chore, wake in ((self._plan, self._has_planning), (self._sweep, self._stopping)):
            thread = threading.Thread(target=self._repeat, args=(chore, wake), daemon=True)
            thread.start()
            self._chores.append(thread)

    def stop(self) -> None:
        """Ends the background threads and the helper processes."""
        self._stopping.set()
        self._has_planning.set()
        for thread in self._chores:
            thread.join(_STOP_PATIENCE_S)
        self._planner.shutdown(wait=False, cancel_futures=True)
        self._work_threads.shutdown(wait=False, cancel_futures=True)
        self._sandbox.close()

    def _repeat(self, chore: Callable[[], None], wake: threading.Event) -> None:
        """Does a chore every second, or sooner if woken, and logs a lasting failure only once."""
        last_problem = None
        while not self._stopping.is_set():
            try:
                chore()
                last_problem = None
            except StorageError as error:
                if str(error) != last_problem:
                    log.warning("%s", error)
                last_problem = str(error)
            except Exception:
                log.exception("background work failed")
            wake.wait(_CHORE_INTERVAL_S)

    def _plan(self) -> None:
        """Moves on every build that is between rounds."""
        self._has_planning.clear()
        try:
            while not self._stopping.is_set():
                job = planning.plan_one(self.stores, self._planner)
                if job is None:
                    return
                self.refresh()
                self.changed(job)
        except BrokenExecutor:
            log.warning("the planning process died; starting another")
            self._planner = planning.planning_pool(self.options.shared)

    def _sweep(self) -> None:
        """Catches up with other servers, and clears away idle helpers, models and leases."""
        self._sandbox.end_idle_helpers()
        self.refresh()
        self.stores.models.sweep(time.time())
        with self.database.read() as db:
            overdue = queue.overdue(db, time.time())
        for job_id in overdue:
            with self.database.write() as db:
                job = queue.expire(db, job_id, time.time(), benchmark_results.conclude)
            log.info("a lease of job %s expired", job_id)
            self.changed(job)
