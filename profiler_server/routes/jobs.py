"""Asking for measurements, and following them."""

import time
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import Query, Request, Response
from starlette.concurrency import run_in_threadpool

from profiler_server import benchmarks, build_requests, devices, queue, spaces, uploads
from profiler_server.lab import Lab
from profiler_server.routes.plumbing import Id, Wait, lab_of, make_router, reply
from profiler_server.routes.shapes import BenchmarkRequest, BuildRequest, JobView, Plan
from profiler_server.storage.schema import jobs

router = make_router("jobs")

_ACCEPTED: dict[int | str, dict[str, Any]] = {202: {"model": JobView, "description": "Accepted"}}


def _view(db: sa.Connection, job: queue.Job) -> dict[str, Any]:
    target, is_open = devices.find(db, job.target_id), job.status in queue.OPEN
    offline = (
        None
        if devices.is_online(target, time.time())
        else f"no agent of {target.device} runs {devices.describe(target.id, target.settings)}"
    )
    return {
        "id": job.id,
        "kind": job.kind,
        "status": "running" if job.status == "planning" else job.status,
        "device": target.device,
        "target": target.id,
        "space": job.space,
        "done": job.total_items - job.open_items,
        "total": job.total_items,
        "spent_s": round(job.spent_s, 2),
        "budget_s": job.budget_s,
        "waiting_for": (offline or target.waiting_for) if is_open else None,
        "error": job.error,
    }


def _full_view(lab: Lab, job_id: str) -> dict[str, Any]:
    with lab.database.read() as db:
        job = queue.find(db, job_id, jobs.c.result)
        view = _view(db, job)
    if job.status != "done":
        return view
    if job.kind == "table":
        lab.refresh()  # another server may have stored it a moment ago
        return view | {"table": job.result["table"]}
    for result in job.result:
        if "measured_at" in result:
            result["age_s"] = round(time.time() - result.pop("measured_at"), 1)
    return view | {"results": job.result}


def _has_ended(view: dict[str, Any]) -> bool:
    return view["status"] not in queue.OPEN


async def _follow(lab: Lab, job_id: str, wait_s: float) -> dict[str, Any]:
    return await lab.signals.poll(job_id, lambda: _full_view(lab, job_id), _has_ended, wait_s)


@router.post("/benchmark", response_model=JobView, responses=_ACCEPTED)
async def benchmark(request: Request, body: BenchmarkRequest, wait: Wait = 0) -> Response:
    """Measures archs or a model. A repeat is answered from what is stored, unless `fresh`."""
    lab = lab_of(request)

    def submit() -> str:
        space = lab.spaces.resolve(body.space) if body.space is not None else None
        with lab.database.read() as db:
            known = devices.resolve(db, body.device, body.target, time.time())
        if space:
            devices.require_fit(space, devices.target_of(known))
            entries = benchmarks.read_entries(space, body.listed())
            asked = benchmarks.Asked(entries, space.name, spaces.id_of(space))
        else:
            model = lab.uploads.find(str(body.model))
            asked = benchmarks.of_model(
                *uploads.for_agent(model, body.shapes, devices.target_of(known))
            )
        target, how = known.id, (body.visits, body.fresh, body.per_op)
        with lab.database.write() as db:
            job = benchmarks.submit(db, target, asked, *how, time.time())
        lab.changed(job, target)
        return job

    view = await _follow(lab, await run_in_threadpool(submit), wait)
    return reply(view, 200 if wait and _has_ended(view) else 202)


@router.post("/tables", response_model=JobView | Plan, responses=_ACCEPTED)
async def build(request: Request, body: BuildRequest, wait: Wait = 0) -> Response:
    """Builds a table on a device. If the same build is under way, this joins it."""
    lab = lab_of(request)
    order = await run_in_threadpool(build_requests.prepare, lab, body)
    if body.dry_run:
        return reply(order.plan)
    job_id, resumed = await run_in_threadpool(build_requests.submit, lab, order.job)
    lab.plan_soon()
    view = await _follow(lab, job_id, wait) | {"resumed": resumed}
    return reply(view, 200 if wait and _has_ended(view) else 202)


@router.get("/jobs", response_model=list[JobView])
def latest(request: Request, limit: Annotated[int, Query(ge=1, le=1000)] = 50) -> Response:
    """The latest jobs, newest first, without their results."""
    with lab_of(request).database.read() as db:
        return reply([_view(db, job) for job in queue.latest(db, limit)])


@router.get("/jobs/{id}", response_model=JobView)
async def follow(request: Request, id: Id, wait: Wait = 0) -> Response:
    """A job's progress and, once it is done, its results or its table's id."""
    return reply(await _follow(lab_of(request), id, wait))


@router.delete("/jobs/{id}", response_model=JobView)
def cancel(request: Request, id: Id) -> Response:
    """Cancels a job. One that has ended stays as it is."""
    lab = lab_of(request)
    with lab.database.write() as db:
        queue.cancel(db, id)
    lab.signals.notify(id)
    return reply(_full_view(lab, id))
