"""What agents call: register, lease, heartbeat, report."""

import itertools
import logging
import time
from typing import Any

import sqlalchemy as sa
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from latency_tables.errors import ConflictError, ForbiddenError, InputError, LatlabError
from latency_tables.lowering.model_file import model_bytes
from latency_tables.network.graph import Network
from latency_tables.protocol import messages
from profiler_server import benchmarks, devices, queue
from profiler_server.routes.plumbing import Id, lab_of, make_router, reply

log = logging.getLogger("latlab.server")
router = make_router("agents")

MAX_MODEL_PARAMS = 80_000_000
_A_FILE: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}}


def _require_own(request: Request, device: str) -> None:
    allowed = request.scope["caller"].device
    if allowed not in (None, device):
        raise ForbiddenError(f"this token is for the device {allowed}, not for {device}")


def _own_target(request: Request, db: sa.Connection, target_id: str) -> devices.Known:
    target = devices.find(db, target_id)
    _require_own(request, target.device)
    return target


@router.post("/agent/targets", response_model=dict[str, str])
def register(request: Request, body: messages.Registration) -> Response:
    """Announces what an agent runs, which becomes its device's default target."""
    _require_own(request, body.target.device)
    lab = lab_of(request)
    with lab.database.write() as db:
        devices.register(db, body.target, time.time())
    lab.refresh()
    log.info(
        "%s joined as %s",
        body.target.device,
        devices.describe(body.target.id, body.target.settings()),
    )
    return reply({"target": body.target.id})


@router.delete("/agent/targets/{id}", status_code=204)
def leave(request: Request, id: Id) -> None:
    """Says that an agent has stopped. Its target's jobs and tables stay."""
    lab = lab_of(request)
    with lab.database.write() as db:
        devices.mark_gone(db, _own_target(request, db, id).id, time.time())
    lab.refresh()


@router.post(
    "/agent/leases", response_model=messages.Lease, responses={204: {"description": "No work"}}
)
async def lease(request: Request, body: messages.LeaseRequest) -> Response:
    """Takes a batch of work, waiting up to `wait_s` for some."""
    lab = lab_of(request)
    lease_s, attempts = lab.options.lease_s, itertools.count()

    def has_work() -> bool:
        with lab.database.read() as db:
            target = _own_target(request, db, body.target)
            found = queue.has_work(db, body.target, body.job)
        # Only as the poll begins: by its end the agent may have left.
        if next(attempts) == 0 and time.time() - target.seen_at > devices.ONLINE_S / 5:
            with lab.database.write() as db:
                devices.mark_seen(db, body.target, time.time())
        return found

    def take() -> bytes | None:
        with lab.database.write() as db:
            leased = queue.lease(db, body.target, body.job, body.max_items, time.time(), lease_s)
            target = devices.target_of(devices.find(db, body.target))
        if leased is None:
            return None
        space = lab.spaces.of_job(leased.job.space, leased.job.space_id)
        items = [work.item(item_id, target, space) for item_id, work in leased.work.items()]
        lease = messages.Lease(token=leased.token, lease_s=lease_s, items=items)
        return lease.model_dump_json().encode()

    # Work leased to an agent that died while it waited would sit until the lease expired.
    found = await lab.signals.poll(body.target, has_work, bool, body.wait_s)
    if found and not await request.is_disconnected() and (content := await run_in_threadpool(take)):
        return Response(content, media_type="application/json")
    return Response(status_code=204)


@router.post("/agent/leases/{token}/heartbeat", status_code=204)
def heartbeat(request: Request, token: Id) -> None:
    """Keeps a lease. 409 means that it has been lost, or its job cancelled."""
    lab = lab_of(request)
    with lab.database.write() as db:
        job = queue.holder(db, token)
        if not job or not queue.extend(db, token, time.time() + lab.options.lease_s):
            raise ConflictError("this lease has ended")
        devices.mark_seen(db, _own_target(request, db, job.target_id).id, time.time())


@router.post("/agent/leases/{token}/report", status_code=204)
def report(request: Request, token: Id, body: messages.Report) -> None:
    """Ends a lease. Sending it again, or after the lease was lost, changes nothing."""
    lab = lab_of(request)
    with lab.database.write() as db:
        job = queue.holder(db, token)
        if job is None:
            return
        target = _own_target(request, db, job.target_id)
        statistic = target.settings["statistic"]
        if any(o.visit and o.visit.statistic != statistic for o in body.outcomes):
            raise InputError(f"this target's visits are {statistic}s; statistics are never mixed")
        queue.report(db, job, token, body.outcomes, time.time(), benchmarks.conclude)
        if target.waiting_for != body.waiting_for:
            devices.mark_seen(db, target.id, time.time(), waiting_for=body.waiting_for)
    lab.reported_visits += len(body.outcomes)
    lab.changed(job.id, job.target_id)
    if job.kind == "table":
        lab.plan_soon()


@router.get("/agent/models/{id}", responses=_A_FILE, response_class=Response)
def download(request: Request, id: Id) -> Response:
    """A user's model."""
    uploads = lab_of(request).uploads
    return StreamingResponse(
        uploads.pieces(uploads.find(id)), media_type="application/octet-stream"
    )


@router.post("/agent/model", responses=_A_FILE, response_class=Response)
def model(body: messages.ModelRequest) -> Response:
    """Writes a model file for an agent that can run the format but not write it."""
    try:
        network = Network.read(body.network)
        if not 0 <= network.counts.params <= MAX_MODEL_PARAMS:
            raise InputError(f"a network may have at most {MAX_MODEL_PARAMS:,} parameters")
        content = model_bytes(network, body.format, body.batch, body.precision, body.inner)
    except LatlabError:
        raise
    except Exception as error:  # a description can be wrong in as many ways as it has fields
        raise InputError(f"this is not a network's description: {error!r}") from None
    return Response(content, media_type="application/octet-stream")
