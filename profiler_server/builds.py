"""Table jobs: between two rounds of measuring, some server plans the next or fits the table."""

import json
import logging
import multiprocessing
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

from latency_tables.errors import LatlabError
from latency_tables.kernels import OPS
from latency_tables.models.graph import ModelGraph
from latency_tables.spaces.space import Space
from latency_tables.tables.file import AnyTable, parse_table, table_bytes
from profiler_server import catalogue, devices, queue
from profiler_server.spaces import Spaces
from profiler_server.storage.database import Database

if TYPE_CHECKING:
    from latency_tables.building.block_build import Planner, Round
    from latency_tables.tables.kernel_table import KernelTable

log = logging.getLogger("latlab.server")

_PLANNER_LEASE_S = 6.0

Step = tuple[list[queue.NewItem], float | None] | bytes  # a round and the budget, or the table


def planning_pool(own_process: bool) -> Executor:
    """A process keeps a fit from holding up requests; a thread starts sooner."""
    if own_process:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _become_helper)
    return ThreadPoolExecutor(1)


def plan_one(
    database: Database, spaces: Spaces, shelf: catalogue.Shelf, pool: Executor
) -> queue.Job | None:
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
        profiles = queue.profiles(db, job.id)
    if job.space == OPS:
        base = job.request["base"] and shelf.content(job.request["base"])
        future = pool.submit(_next_kernel_step, job.request, timings, target, profiles, base)
    else:
        spec = json.dumps(spaces.of_job(job.space, job.space_id).spec)
        future = pool.submit(_next_step, spec, job.request, timings, target)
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
            log.info("job %s built table %s", job.id, table.id)
            if job.request.get("cover") and not job.request["base"]:
                queue.plan_again(db, job.id, job.request | {"base": table.id})
            else:
                queue.finish(db, job.id, "done", result={"table": table.id})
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
    spec: str, request: dict[str, Any], rows: list[tuple[Any, ...]], target: dict[str, Any]
) -> Step:
    from latency_tables.building.evidence import Timing

    planner = _planner(spec, tuple(request["resolutions"]), request["seconds"], request["seed"])
    timings = [Timing(*row) for row in (*rows, *request.get("borrowed", ()))]
    return _step(lambda: planner.next_round(timings), lambda: planner.table(timings, target))


def _next_kernel_step(
    request: dict[str, Any], rows: list[tuple[Any, ...]], target: dict[str, Any],
    profiles: list[Any], base: bytes | None,
) -> Step:  # fmt: skip
    from latency_tables.building.cover_build import Cover
    from latency_tables.building.evidence import Timing
    from latency_tables.building.kernel_build import KernelPlanner

    planner: Cover | KernelPlanner = KernelPlanner(target, request["seconds"], request["seed"])
    if base:
        models = [(upload, ModelGraph.from_plain(graph)) for upload, graph in request["cover"]]
        planner = Cover(cast("KernelTable", parse_table(base)), target, models)
    timings = [Timing(*row) for row in rows]
    return _step(lambda: planner.next_round(timings), lambda: planner.table(timings, profiles))


def _step(next_round: Callable[[], "Round"], table: Callable[[], AnyTable]) -> Step:
    from threadpoolctl import threadpool_limits

    # More threads would spin on after the fit, beside the next measurement.
    with threadpool_limits(1):
        work, budget_s = next_round()
        return ([queue.NewItem(*each) for each in work], budget_s) if work else table_bytes(table())


@lru_cache(maxsize=8)
def _planner(
    spec: str, resolutions: tuple[int, ...], seconds: float | None, seed: int
) -> "Planner":
    from latency_tables.building.block_build import Planner

    return Planner(Space(json.loads(spec)).at(resolutions), seconds, seed)


def _become_helper() -> None:
    def end_with_server() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "nice"):
        os.nice(10)
    threading.Thread(target=end_with_server, daemon=True).start()
