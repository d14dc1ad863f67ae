"""Table jobs: between two rounds of measuring, some server plans the next or fits the table."""

import logging
import multiprocessing
import os
import secrets
import signal
import threading
import time
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from latency_tables.digest import digest
from latency_tables.errors import LatlabError
from latency_tables.spaces.catalog import get_space
from latency_tables.spaces.space import Space
from latency_tables.table_file import parse_table, table_bytes
from profiler_server import benchmarks, catalogue, devices, queue
from profiler_server.storage.database import Database

if TYPE_CHECKING:
    from latency_tables.building.planner import Planner

log = logging.getLogger("latlab.server")

_REUSED_RESULTS = 600
_PLANNER_LEASE_S = 6.0

Step = tuple[list[queue.NewItem], float] | bytes  # a round and the budget, or the table


def submit(
    db: sa.Connection, target_id: str, space: Space, seconds: float | None, now: float
) -> tuple[str, bool]:
    """The job, and whether it was already under way."""
    key = digest([target_id, space.key, space.resolutions, seconds])
    if running := queue.open_with_key(db, key):
        return running, True
    request = {
        "resolutions": space.resolutions,
        "seconds": seconds,
        "seed": secrets.randbits(48),
        "reused": benchmarks.recent(db, target_id, space, _REUSED_RESULTS),
    }
    job = {"kind": "table", "target_id": target_id, "space": space.name, "request_key": key}
    return queue.submit(db, [], now, request=request, budget_s=seconds, **job), False


def planning_pool(own_process: bool) -> Executor:
    """A process keeps a fit from holding up requests; a thread starts sooner."""
    if own_process:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _become_helper)
    return ThreadPoolExecutor(1)


def plan_one(database: Database, pool: Executor) -> queue.Job | None:
    """Moves on one build that is between rounds, if there is one."""
    with database.read() as db:
        if db.scalar(queue.unplanned(time.time())) is None:
            return None
    token = secrets.token_hex(8)
    with database.write() as db:
        job = queue.claim_planning(db, token, time.time(), time.time() + _PLANNER_LEASE_S)
    if job is None:
        return None
    with database.read() as db:
        timings = [tuple(row) for row in queue.outcomes(db, job.id)]
        target = devices.find(db, job.target_id).settings
    future = pool.submit(_next_step, job.space, job.request, timings, target)
    while wait([future], _PLANNER_LEASE_S / 3).not_done:
        with database.write() as db:
            queue.keep_planning(db, job.id, token, time.time() + _PLANNER_LEASE_S)

    failure = future.exception()
    if isinstance(failure, BrokenExecutor):  # no fault of the job's: its lease runs out instead
        raise failure
    step = None if failure else future.result()
    table = parse_table(step) if isinstance(step, bytes) else None
    with database.write() as db:
        if not queue.keep_planning(db, job.id, token, 0.0):
            return job
        if table:
            catalogue.store(db, table, None, time.time())
            queue.finish(db, job.id, "done", result={"table": table.id})
            log.info("job %s built table %s", job.id, table.id)
        elif isinstance(step, tuple):
            queue.start_round(db, job.id, *step, time.time())
        else:
            expected = isinstance(failure, LatlabError)
            log.warning(
                "job %s failed: %s", job.id, failure, exc_info=None if expected else failure
            )
            queue.finish(db, job.id, "failed", error=str(failure) if expected else repr(failure))
    return job


def _next_step(
    space: str, request: dict[str, Any], rows: list[tuple[Any, ...]], target: dict[str, Any]
) -> Step:
    from threadpoolctl import threadpool_limits

    from latency_tables.building.evidence import Timing

    planner = _planner(space, tuple(request["resolutions"]), request["seconds"], request["seed"])
    timings = [Timing(*row) for row in rows] + [Timing("reused", *old) for old in request["reused"]]
    # More threads would spin on after the fit, beside the next measurement.
    with threadpool_limits(1):
        work, budget_s = planner.next_round(timings)
        if not work:
            return table_bytes(planner.table(timings, target))
    return [queue.NewItem(*each) for each in work], budget_s


@lru_cache(maxsize=8)
def _planner(
    space: str, resolutions: tuple[int, ...], seconds: float | None, seed: int
) -> "Planner":
    from latency_tables.building.planner import Planner

    return Planner(get_space(space).at(resolutions), seconds, seed)


def _become_helper() -> None:
    def end_with_server() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "nice"):
        os.nice(10)
    threading.Thread(target=end_with_server, daemon=True).start()
