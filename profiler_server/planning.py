"""Moves builds on. Between two rounds of visits, some server plans the next or makes the table."""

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

from pydantic import TypeAdapter

from latency_tables.base.memory import memory_limit
from latency_tables.building.orders import BuildOrder
from latency_tables.building.visit_log import VisitLog
from latency_tables.errors import LatlabError
from latency_tables.protocol.logs import escaping_logger
from profiler_server import devices, queue, stored_visits
from profiler_server.storage.database import Database, StorageError
from profiler_server.storage.schema import jobs
from profiler_server.stored_tables import store_table
from profiler_server.stores import Stores

log = escaping_logger("latlab.server")

MAX_PLANNER_BYTES = 4 * 2**30

_PLANNER_LEASE_S = 6.0
_PLANNER_NICENESS = 10  # Planning yields the CPU to measurements, and also to requests.
_ORDERS: TypeAdapter[BuildOrder] = TypeAdapter(BuildOrder)


def planning_pool(own_process: bool) -> Executor:
    """Returns where planning runs. A process holds up no requests, and a thread starts sooner."""
    if own_process:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _become_planner)
    return ThreadPoolExecutor(1)


def plan_one(stores: Stores, pool: Executor) -> queue.StoredJob | None:
    """Takes the next step of one build that is between rounds. Returns its job, if there is one."""
    database = stores.database
    with database.read() as db:
        if db.scalar(queue.unplanned(time.time())) is None:
            return None
    token = secrets.token_hex(8)
    with database.write() as db:
        job = queue.claim_planning(db, token, time.time(), time.time() + _PLANNER_LEASE_S)
    if job is None:
        return None

    # A limit on memory holds for a whole process, so a thread cannot have one.
    memory_bytes = MAX_PLANNER_BYTES if isinstance(pool, ProcessPoolExecutor) else None
    step = pool.submit(_take_step_within, memory_bytes, stores, job.id, token)
    while wait([step], _PLANNER_LEASE_S / 3).not_done:
        with database.write() as db:
            queue.keep_planning(db, job.id, token, time.time() + _PLANNER_LEASE_S)

    failure = step.exception()
    if isinstance(failure, BrokenExecutor | StorageError):
        raise failure  # This is no fault of the job's, so its lease runs out and it is tried again.
    if failure:
        _fail(database, job.id, token, failure)
    elif step.result():
        log.info("job %s built table %s", job.id, step.result())
    return job


def _take_step_within(
    memory_bytes: int | None, stores: Stores, job_id: str, token: str
) -> str | None:
    """Takes a step under a limit on memory, and explains the failure if it is exceeded."""
    try:
        with memory_limit(memory_bytes):
            return _take_step(stores, job_id, token)
    except MemoryError:
        raise LatlabError(
            "this build takes more memory than the server allows; build fewer resolutions at once"
        ) from None


def _take_step(stores: Stores, job_id: str, token: str) -> str | None:
    """Queues a build's next round, or stores its table and returns the table's id.

    It reads and writes the database itself, so that the server never holds a build's visits.
    """
    from threadpoolctl import threadpool_limits

    database = stores.database
    with database.read() as db:
        job = queue.find(db, job_id)
        order = _ORDERS.validate_python(queue.read_column(db, job_id, jobs.c.request))
        target = devices.find(db, job.target_id).target
        visits = order.borrowed_visits() + stored_visits.visit_records(db, job_id)
    space = stores.spaces.of_job(job.space, job.space_id)
    build = order.build(target, space, stores.tables.load)

    # More threads would spin on after the fit, beside the next measurement.
    with threadpool_limits(1):
        planned = build.next_round(VisitLog(visits))
        if planned.work:
            with database.write() as db:
                if queue.release_planning(db, job_id, token):
                    queue.start_round(db, job_id, planned.work, planned.expected_s, time.time())
            return None
        with database.read() as db:
            visits = order.borrowed_visits() + stored_visits.visit_records(
                db, job_id, with_kernels=True
            )
        table = build.table(VisitLog(visits))

    with database.write() as db:
        if not queue.release_planning(db, job_id, token):
            return None
        store_table(db, table, None, time.time())
        remainder = order.continued_from(table.id)
        if remainder:
            queue.plan_again(db, job_id, remainder)
        else:
            queue.finish(db, job_id, "done", result={"table": table.id})
    return table.id


def _fail(database: Database, job_id: str, token: str, failure: BaseException) -> None:
    """Ends a job with the error that its planning raised."""
    is_expected = isinstance(failure, LatlabError)
    log.warning("job %s failed: %s", job_id, failure, exc_info=None if is_expected else failure)
    with database.write() as db:
        if queue.release_planning(db, job_id, token):
            queue.finish(db, job_id, "failed", error=str(failure) if is_expected else repr(failure))


def _become_planner() -> None:
    """Sets up the planning process: it yields to measurements, and it ends with its server."""

    def end_with_server() -> None:
        server = multiprocessing.parent_process()
        if server:
            server.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "nice"):
        os.nice(_PLANNER_NICENESS)
    threading.Thread(target=end_with_server, daemon=True).start()
