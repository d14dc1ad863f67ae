"""The routes that ask for measurements, and follow them."""

from functools import partial
from typing import Annotated, Any

from fastapi import Query, Request, Response
from starlette.concurrency import run_in_threadpool

from profiler_server import benchmarks, build_requests, job_views, queue
from profiler_server.lab import Lab
from profiler_server.model_reading import limits_for_models
from profiler_server.requests import BenchmarkRequest, BuildRequest, asks_for_kernels
from profiler_server.routes.responses import LongPoll, send_bytes
from profiler_server.routes.routing import Id, Wait, has_large_body, lab_of, make_router
from profiler_server.views import JobView, Plan

router = make_router("jobs")

_ACCEPTED: dict[int | str, dict[str, Any]] = {202: {"model": JobView, "description": "Accepted"}}
_FEW_VISITS = 1_000


@router.post("/benchmark", response_model=JobView, responses=_ACCEPTED)
async def benchmark(request: Request, body: BenchmarkRequest, wait: Wait = 0) -> Response:
    """Measures archs or a model. A repeat is answered from what is stored, unless it is `fresh`."""
    lab = lab_of(request)
    version = None
    if body.space is not None:
        version = await lab.space_version(body.space, to_measure=True)
    is_heavy = (
        len(body.listed()) * body.visits > _FEW_VISITS
        or (version is not None and version.is_large)
        or await has_large_body(request)
    )
    job = await lab.run(partial(benchmarks.submit, lab.stores, body, version), is_heavy)
    lab.changed(job)
    return LongPoll(partial(_submitted, job.id, wait, None))


@router.post("/tables", response_model=JobView | Plan, responses=_ACCEPTED)
async def build(request: Request, body: BuildRequest, wait: Wait = 0) -> Response:
    """Builds a table on a device. If the same build is under way, this joins it."""
    lab = lab_of(request)
    if asks_for_kernels(body.space):
        outcome = await _request_kernel_table(lab, body)
    else:
        version = await lab.space_version(body.space, to_measure=not body.dry_run)
        call = partial(build_requests.request_block_table, lab.stores, body, version)
        outcome = await lab.run(call, is_heavy=True)
    if isinstance(outcome, bytes):
        return await send_bytes(outcome)
    lab.plan_soon()
    return LongPoll(partial(_submitted, outcome.job_id, wait, outcome.resumed))


async def _request_kernel_table(lab: Lab, body: BuildRequest) -> build_requests.Outcome:
    call = partial(build_requests.request_kernel_table, lab.stores, body)
    if not body.cover:
        return await lab.in_thread(call)
    models = [await run_in_threadpool(lab.stores.models.use, each.model) for each in body.cover]
    return await lab.in_sandbox(call, limits_for_models([model.size for model in models]))


@router.get("/jobs", response_model_exclude_unset=True)
def latest(request: Request, limit: Annotated[int, Query(ge=1, le=1000)] = 50) -> list[JobView]:
    """Lists the latest jobs, newest first, without their results."""
    return job_views.latest(lab_of(request).stores, limit)


@router.get("/jobs/{id}", response_model=JobView)
async def follow(request: Request, id: Id, wait: Wait = 0) -> Response:
    """Shows a job's progress and, once it is done, its results or its table's id."""
    lab = lab_of(request)
    return await _show(lab, await _await_end(lab, id, wait))


@router.delete("/jobs/{id}", response_model=JobView)
async def cancel(request: Request, id: Id) -> Response:
    """Cancels a job. One that has ended stays as it is."""
    lab = lab_of(request)

    def cancel_job() -> queue.StoredJob:
        with lab.database.write() as db:
            queue.cancel(db, id)
            return queue.find(db, id)

    job = await run_in_threadpool(cancel_job)
    lab.changed(job)
    return await _show(lab, job)


async def _submitted(
    job_id: str, wait_s: float, resumed: bool | None, request: Request
) -> Response:
    """Answers the request that submitted a job, with 200 only if it waited and the job ended."""
    lab = lab_of(request)
    job = await _await_end(lab, job_id, wait_s)
    status = 200 if wait_s and job.status not in queue.OPEN else 202
    return await _show(lab, job, status, resumed)


async def _await_end(lab: Lab, job_id: str, wait_s: float) -> queue.StoredJob:
    """Returns a job once it has ended, or as it is when the time is up."""

    def read() -> queue.StoredJob:
        with lab.database.read() as db:
            return queue.find(db, job_id)

    return await lab.signals.poll(job_id, read, lambda job: job.status not in queue.OPEN, wait_s)


async def _show(
    lab: Lab, job: queue.StoredJob, status: int = 200, resumed: bool | None = None
) -> Response:
    """Answers with a job's view. One with a large result is written in the sandbox."""

    def prepare() -> bool:
        """Loads any new table, and says whether the job's result is large."""
        if job.kind == "table":
            lab.refresh()  # Another server may have stored its table a moment ago.
        with lab.database.read() as db:
            return job_views.has_large_result(db, job.id)

    is_heavy = job.status == "done" and await run_in_threadpool(prepare)
    content = await lab.run(partial(job_views.whole_view, lab.stores, job, resumed), is_heavy)
    return await send_bytes(content, status)
