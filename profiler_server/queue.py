"""Every transition of a job and its items.

A job is queued, running, planning (between two rounds of a build), done, failed or cancelled.
An item is queued, leased or closed. Whoever changes an item first locks its job's row, so
PostgreSQL cannot deadlock; SQLite has one writer at a time anyway.
"""

import secrets
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel, TypeAdapter

from latency_tables.building.visit_log import VisitRecord
from latency_tables.building.work import Role, Subject, Work
from latency_tables.errors import BusyError, NotFoundError, excerpt
from latency_tables.protocol.messages import KernelTime, Outcome
from profiler_server.storage.schema import items, jobs, measurements

OPEN = ("queued", "running", "planning")
MAX_ATTEMPTS = 5
MAX_OPEN_ITEMS = 500_000  # for one target

Job = sa.Row[Any]
# Gives a benchmark's result once its last item has closed.
Conclude = Callable[[sa.Connection, str], Any]

_BRIEF = [column for column in jobs.c if column.name not in ("request", "result")]


_SUBJECTS: TypeAdapter[Subject] = TypeAdapter(Subject)
_KERNELS = TypeAdapter(list[KernelTime])


class NewJob(NamedTuple):
    """A job that is about to be submitted."""

    kind: Literal["benchmark", "table"]
    target_id: str
    request: BaseModel
    """All that it takes to plan the job and to conclude it."""
    request_key: str | None
    """While the job is open, another request with this key joins it."""
    space: str
    space_id: str | None = None


class Leased(NamedTuple):
    """Some of one job's work, by the id of its item."""

    token: str
    job: Job
    work: dict[int, Work]


def find(db: sa.Connection, job_id: str, *more: sa.Column[Any], lock: bool = False) -> Job:
    query = sa.select(*_BRIEF, *more).where(jobs.c.id == job_id)
    job = db.execute(query.with_for_update() if lock else query).first()
    if job is None:
        raise NotFoundError(f"unknown job {excerpt(job_id)}; GET /jobs lists the latest")
    return job


def latest(db: sa.Connection, count: int) -> list[Job]:
    return list(db.execute(sa.select(*_BRIEF).order_by(jobs.c.created_at.desc()).limit(count)))


def open_with_key(db: sa.Connection, request_key: str) -> str | None:
    found: str | None = db.scalar(sa.select(jobs.c.id).where(jobs.c.request_key == request_key))
    return found


def backlog(db: sa.Connection, target_id: str | None = None) -> dict[str, tuple[int, int]]:
    """Open jobs and their open items, by target."""
    counts = sa.func.count(), sa.func.sum(jobs.c.open_items)
    query = sa.select(jobs.c.target_id, *counts).where(jobs.c.status.in_(OPEN))
    query = query.where(jobs.c.target_id == target_id) if target_id else query
    return {row[0]: (row[1], row[2]) for row in db.execute(query.group_by(jobs.c.target_id))}


def submit(db: sa.Connection, job: NewJob, work: list[Work], now: float) -> str:
    """Queues a job and returns its id. A job with no work starts in planning."""
    if backlog(db, job.target_id).get(job.target_id, (0, 0))[1] + len(work) > MAX_OPEN_ITEMS:
        raise BusyError(f"this would put over {MAX_OPEN_ITEMS:,} visits in the device's queue")
    job_id = secrets.token_hex(8)
    counts = {"total_items": len(work), "open_items": len(work), "spent_s": 0.0}
    state = {"status": "queued", "turn": now} if work else {"status": "planning", "turn": None}
    columns = job._asdict() | {"request": job.request.model_dump()}
    db.execute(sa.insert(jobs), {"id": job_id, "created_at": now} | counts | state | columns)
    _add(db, job_id, work)
    return job_id


def has_work(db: sa.Connection, target_id: str, job_id: str | None) -> bool:
    return db.execute(_next_job(target_id, job_id)).first() is not None


def lease(
    db: sa.Connection, target_id: str, job_id: str | None, count: int, now: float, lease_s: float
) -> Leased | None:
    """Items of the job that has waited longest for a turn."""
    job = db.execute(_next_job(target_id, job_id).with_for_update()).first()
    if job is None:
        return None
    token = secrets.token_hex(16)
    claim = (
        sa.update(items)
        .where(items.c.id.in_(_queued(job.id).order_by(items.c.id).limit(count)))
        .values(
            state="leased", token=token, expires_at=now + lease_s, attempts=items.c.attempts + 1
        )
        .returning(items.c.id, items.c.role, items.c.label, items.c.subject)
    )
    claimed = sorted(db.execute(claim), key=lambda item: item.id)
    _change(db, job.id, status="running", turn=_turn(job.id, now))
    work = {
        item.id: Work(item.role, item.label, _SUBJECTS.validate_python(item.subject))
        for item in claimed
    }
    return Leased(token, job, work) if work else None


def holder(db: sa.Connection, token: str) -> Job | None:
    """The job that a lease belongs to, locked."""
    job_id = db.scalar(sa.select(items.c.job_id).where(items.c.token == token).limit(1))
    return find(db, job_id, lock=True) if job_id else None


def extend(db: sa.Connection, token: str, until: float) -> bool:
    held = sa.update(items).where(items.c.token == token, items.c.state == "leased")
    return db.execute(held.values(expires_at=until)).rowcount > 0


def report(
    db: sa.Connection, job: Job, token: str, outcomes: list[Outcome], now: float, conclude: Conclude
) -> None:
    """Ends a lease. One that expired still counts, for the items nobody has leased since."""
    by_item = {outcome.item: outcome for outcome in outcomes}
    mine = items.c.token == token
    closed = _close(db, mine, items.c.id.in_(by_item))
    unspent = items.c.attempts - sa.case((items.c.state == "leased", 1), else_=0)
    back = {"state": "queued", "token": None, "expires_at": None, "attempts": unspent}
    db.execute(sa.update(items).where(mine).values(back))
    _record(db, [by_item[item.id] for item in closed], now)

    # A net that crashed or hung would do so on each of its other visits.
    failed = {item.label for item in closed if by_item[item.id].error and item.role == "bench"}
    if failed:
        closed += _close(db, items.c.id.in_(_queued(job.id)), items.c.label.in_(failed))
    cost_s = sum(by_item[item.id].cost_s for item in closed if item.id in by_item)
    _advance(db, job, len(closed), cost_s, now, conclude)


def overdue(db: sa.Connection, now: float) -> list[str]:
    return list(set(db.scalars(sa.select(items.c.job_id).where(items.c.expires_at < now))))


def expire(db: sa.Connection, job_id: str, now: float, conclude: Conclude) -> Job:
    job = find(db, job_id, lock=True)
    late = items.c.job_id == job_id, items.c.state == "leased", items.c.expires_at < now
    given_up = _close(db, *late, items.c.attempts >= MAX_ATTEMPTS)
    error = f"its agent vanished while measuring it, {MAX_ATTEMPTS} times"
    _record(db, [Outcome(item=item.id, error=error) for item in given_up], now)
    if (
        db.execute(sa.update(items).where(*late).values(state="queued", expires_at=None)).rowcount
        or given_up
    ):
        _advance(db, job, len(given_up), 0.0, now, conclude)
    return job


def claim_planning(db: sa.Connection, token: str, now: float, until: float) -> Job | None:
    job_id = db.scalar(unplanned(now).with_for_update(skip_locked=True))
    if job_id is None:
        return None
    _change(db, job_id, planner_token=token, planner_expires_at=until)
    return find(db, job_id)


def unplanned(now: float) -> sa.Select[Any]:
    free = sa.or_(jobs.c.planner_expires_at.is_(None), jobs.c.planner_expires_at < now)
    return sa.select(jobs.c.id).where(jobs.c.status == "planning", free).limit(1)


def keep_planning(db: sa.Connection, job_id: str, token: str, until: float) -> bool:
    """Whether this planner still has the job. If so, the job is locked."""
    mine = jobs.c.id == job_id, jobs.c.status == "planning", jobs.c.planner_token == token
    return db.execute(sa.update(jobs).where(*mine).values(planner_expires_at=until)).rowcount > 0


def start_round(
    db: sa.Connection, job_id: str, work: list[Work], budget_s: float | None, now: float
) -> None:
    _add(db, job_id, work)
    counts = {"total_items": jobs.c.total_items + len(work), "open_items": len(work)}
    free = {"planner_token": None, "planner_expires_at": None}
    _change(db, job_id, status="running", turn=now, budget_s=budget_s, **counts, **free)


def plan_again(db: sa.Connection, job_id: str, request: BaseModel) -> None:
    """For a build that has made one table, and goes on from it."""
    _change(db, job_id, request=request.model_dump(), planner_token=None, planner_expires_at=None)


def finish(db: sa.Connection, job_id: str, status: str, **values: Any) -> None:
    _change(db, job_id, status=status, request_key=None, turn=None, **values)


def cancel(db: sa.Connection, job_id: str) -> None:
    if find(db, job_id, lock=True).status in OPEN:
        _close(db, items.c.job_id == job_id, items.c.state != "closed")
        finish(db, job_id, "cancelled")


def visit_records(db: sa.Connection, job_id: str, with_kernels: bool = False) -> list[VisitRecord]:
    """Returns the outcome of each of a job's visits. Reading the profiles' kernels takes longer."""
    visit = (
        sa.case((items.c.role == "profile", measurements.c.visit)) if with_kernels else sa.null()
    )
    outcome = measurements.c["latency_ms", "measured_at", "cost_s", "crowded", "error"]
    query = (
        sa.select(items.c.role, items.c.label, *outcome, visit.label("visit"))
        .join_from(items, measurements)
        .where(items.c.job_id == job_id)
        .order_by(measurements.c.measured_at)
    )
    return [
        VisitRecord(
            role=row.role,
            label=row.label,
            ms=row.latency_ms,
            at_s=row.measured_at,
            cost_s=row.cost_s,
            crowded=row.crowded,
            error=row.error,
            kernels=_KERNELS.validate_python(row.visit["kernels"] or []) if row.visit else (),
        )
        for row in db.execute(query.execution_options(yield_per=64))
    ]


def recent_visit_cost_s(db: sa.Connection, target_id: str, *roles: Role) -> float | None:
    """Returns the mean cost of a target's latest visits in these roles, if it has made any."""
    recent_jobs = sa.select(jobs.c.id).where(jobs.c.target_id == target_id)
    recent_jobs = recent_jobs.order_by(jobs.c.created_at.desc()).limit(10)
    costs = db.scalars(
        sa.select(measurements.c.cost_s)
        .join_from(items, measurements)
        .where(items.c.job_id.in_(recent_jobs), items.c.role.in_(roles))
        .where(measurements.c.error.is_(None))
        .order_by(items.c.id.desc())
        .limit(100)
    ).all()
    return sum(costs) / len(costs) if costs else None


def _advance(
    db: sa.Connection, job: Job, closed: int, cost_s: float, now: float, conclude: Conclude
) -> None:
    if job.status != "running":
        return
    left = job.open_items - closed
    _change(db, job.id, open_items=left, spent_s=job.spent_s + cost_s, turn=_turn(job.id, now))
    if not left and job.kind == "table":
        _change(db, job.id, status="planning")
    elif not left:
        finish(db, job.id, "done", result=conclude(db, job.id))


def _next_job(target_id: str, only: str | None) -> sa.Select[Any]:
    waiting = jobs.c.target_id == target_id, jobs.c.turn.is_not(None)
    query = sa.select(*jobs.c["id", "space", "space_id", "target_id"]).where(*waiting)
    query = query.order_by(jobs.c.turn).limit(1)
    return query.where(jobs.c.id == only) if only else query


def _queued(job_id: str) -> sa.Select[Any]:
    return (
        sa.select(items.c.id)
        .where(items.c.job_id == job_id, items.c.state == "queued")
        .correlate(None)
    )


def _turn(job_id: str, now: float) -> sa.ColumnElement[Any]:
    return sa.case((_queued(job_id).exists(), now))


def _change(db: sa.Connection, job_id: str, **values: Any) -> None:
    db.execute(sa.update(jobs).where(jobs.c.id == job_id).values(values))


def _add(db: sa.Connection, job_id: str, work: Iterable[Work]) -> None:
    queued = {"job_id": job_id, "state": "queued", "attempts": 0}
    rows = [queued | each._asdict() | {"subject": each.subject.model_dump()} for each in work]
    if rows:
        db.execute(sa.insert(items), rows)


def _close(db: sa.Connection, *where: sa.ColumnElement[bool]) -> list[sa.Row[Any]]:
    closing = sa.update(items).where(*where).values(state="closed", token=None, expires_at=None)
    return list(db.execute(closing.returning(items.c.id, items.c.role, items.c.label)))


def _record(db: sa.Connection, finished: list[Outcome], now: float) -> None:
    rows = [
        {
            "item_id": outcome.item,
            "measured_at": now - outcome.age_s,
            "cost_s": outcome.cost_s,
            "latency_ms": outcome.visit and outcome.visit.latency_ms,
            "crowded": bool(outcome.visit and outcome.visit.crowded),
            "error": outcome.error,
            "visit": outcome.visit and outcome.visit.model_dump(),
        }
        for outcome in finished
    ]
    if rows:
        db.execute(sa.insert(measurements), rows)
