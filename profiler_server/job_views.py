"""Shows jobs to clients."""

import time

import sqlalchemy as sa

from profiler_server import benchmark_results, devices, queue
from profiler_server.storage.schema import jobs
from profiler_server.stores import Stores
from profiler_server.views import JobView

_LARGE_RESULT_CHARS = 500_000


def latest(stores: Stores, count: int) -> list[JobView]:
    """Returns the progress of the latest jobs, newest first."""
    with stores.database.read() as db:
        return [_progress(db, job) for job in queue.latest(db, count)]


def has_large_result(db: sa.Connection, job_id: str) -> bool:
    """Says whether a job's result should be read only in the sandbox."""
    chars = queue.read_column(db, job_id, sa.func.length(sa.cast(jobs.c.result, sa.Text)))
    return bool(chars and chars > _LARGE_RESULT_CHARS)


def whole_view(stores: Stores, job: queue.StoredJob, resumed: bool | None) -> bytes:
    """Returns the JSON of a job's progress and, if it is done, of its results or its table's id."""
    with stores.database.read() as db:
        view = _progress(db, job)
        result = queue.read_column(db, job.id, jobs.c.result) if job.status == "done" else None
    if resumed is not None:
        view.resumed = resumed
    if result is not None and job.kind == "table":
        view.table = result["table"]
    elif result is not None:
        stored = map(benchmark_results.StoredResult.model_validate, result)
        view.results = [each.shown_at(time.time()) for each in stored]
    return view.as_json()


def _progress(db: sa.Connection, job: queue.StoredJob) -> JobView:
    """Returns a job's view without its results. To a client, planning counts as running."""
    registered = devices.find(db, job.target_id)
    target, waiting_for, budget_s = registered.target, None, job.budget_s
    if job.status in queue.OPEN:
        waiting_for = registered.waiting_for
        if not registered.is_online(time.time()):
            waiting_for = f"no agent of {target.device} runs {devices.describe(target)}"
        if budget_s is not None:  # A round can take longer than its plan expected.
            budget_s = max(budget_s, job.spent_s)
    return JobView(
        id=job.id,
        kind=job.kind,
        status="running" if job.status == "planning" else job.status,
        device=target.device,
        target=registered.id,
        space=job.space,
        done=job.total_items - job.open_items,
        total=job.total_items,
        spent_s=round(job.spent_s, 2),
        budget_s=budget_s,
        waiting_for=waiting_for,
        error=job.error,
    )
