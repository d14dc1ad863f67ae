"""Writes agents' leases and model files, and takes their reports."""

import time
from pathlib import Path

from latency_tables.errors import InputError
from latency_tables.lowering.model_file import model_pieces
from latency_tables.network.graph import Network
from latency_tables.protocol.messages import Lease, LeaseRequest, ModelRequest, Report
from profiler_server import benchmark_results, devices, queue
from profiler_server.stores import Stores

MAX_MODEL_PARAMS = 80_000_000

_FULL_LEASE_CHARS = 4_000_000


def write_lease(stores: Stores, request: LeaseRequest, job_id: str, lease_s: float) -> bytes | None:
    """Leases some of a job's items, and returns the lease as JSON. None means that none is left.

    Items that would make the lease too long are left out, and the report then hands them back.
    """
    with stores.database.write() as db:
        registered = devices.find(db, request.target)
        require_holder(registered, request)
        leased = queue.lease(db, request.target, job_id, request.max_items, time.time(), lease_s)
    if leased is None:
        return None
    space = stores.spaces.of_job(leased.job.space, leased.job.space_id)
    items, chars = [], 0
    for item_id, work in leased.work.items():
        items.append(work.item(item_id, registered.target, space))
        if leased.job.space_id:  # Only the nets of a user's own space can be that long.
            chars += len(items[-1].model_dump_json())
        if chars > _FULL_LEASE_CHARS:
            break
    return Lease(token=leased.token, lease_s=lease_s, items=items).model_dump_json().encode()


def require_holder(registered: devices.RegisteredTarget, request: LeaseRequest) -> None:
    """Refuses an agent whose target another one holds, unless it only wants one job of its own."""
    if request.job is None and registered.is_held_by_another(request.agent, time.time()):
        raise registered.refusal()


def take_report(stores: Stores, token: str, report: Report) -> None:
    """Stores a report's outcomes and ends its lease. If that has ended already, nothing changes."""
    with stores.database.write() as db:
        job = queue.job_of_lease(db, token)
        if job is None:
            return
        registered = devices.find(db, job.target_id)
        statistic = registered.target.statistic
        if any(each.visit and each.visit.statistic != statistic for each in report.outcomes):
            raise InputError(f"this target's visits are {statistic}s; statistics are never mixed")
        queue.report(db, job, token, report.outcomes, time.time(), benchmark_results.conclude)
        if registered.waiting_for != report.waiting_for:
            devices.mark_waiting(db, registered.id, report.waiting_for, time.time())


def write_model(request: ModelRequest, path: Path) -> None:
    """Writes the model file of a network. Anyone may have described it, so use the sandbox."""
    network = Network.read(request.network)
    if not 0 <= network.counts.params <= MAX_MODEL_PARAMS:
        raise InputError(f"a network may have at most {MAX_MODEL_PARAMS:,} parameters")
    pieces = model_pieces(network, request.format, request.batch, request.precision, request.inner)
    with path.open("wb") as file:
        file.writelines(pieces)
