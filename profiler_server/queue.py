"""Every transition of a job and of its items. An item is one visit that a job needs.

A job is queued, running, planning (between two rounds of a build), done, failed or cancelled.
An item is queued, leased or closed. Whoever changes an item first locks its job's row, so
PostgreSQL cannot deadlock. SQLite has one writer at a time anyway.

The jobs of a target take turns. A job's `turn` is the time at which it was last served, or null
while none of its items is queued, and the job with the earliest turn is served next.
"""

import secrets
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel, TypeAdapter

from latency_tables.building.work import Role, Subject, Work
from latency_tables.errors import BusyError, NotFoundError, excerpt
from latency_tables.protocol.messages import Outcome
from profiler_server.storage.schema import items, jobs, measurements

OPEN = ("queued", "running", "planning")
MAX_ATTEMPTS = 5
"""An item fails once this many agents have vanished with it."""
MAX_REPEATS = 2
"""A benchmark's visit is made again at most this many times while it comes out crowded."""
MAX_OPEN_ITEMS = 500_000
"""The most items in the queue of one target."""

Kind = Literal["benchmark", "table"]
Status = Literal["queued", "running", "planning", "done", "failed", "cancelled"]
Conclude = Callable[[sa.Connection, str], list[Any]]
"""Returns the results of the benchmark with this id, once its last item has closed."""

_SUBJECTS: TypeAdapter[Subject] = TypeAdapter(Subject)
_ROWS_AT_ONCE = 5_000
_RESULTS = TypeAdapter(list[Any])
_NO_PLANNER = {"planner_token": None, "planner_expires_at": None}


class StoredJob(NamedTuple):
    """A job, without its request and its result, which can be megabytes long."""

    id: str
    kind: Kind
    status: Status
    target_id: str
    space: str
    space_id: str | None
    total_items: int
    open_items: int
    spent_s: float
    budget_s: float | None
    error: str | None


class NewJob(NamedTuple):
    """A job that is about to be submitted."""

    kind: Kind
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
    job: StoredJob
    work: dict[int, Work]


class Backlog(NamedTuple):
    """How much of a target's work is open."""

    jobs: int
    items: int


class _ClosedItem(NamedTuple):
    """An item that has just been closed."""

    id: int
    role: Role
    label: str


_SELECT_JOBS = sa.select(*jobs.c[StoredJob._fields])


def find(db: sa.Connection, job_id: str, lock: bool = False) -> StoredJob:
    """Returns the job with an id, or raises a NotFoundError."""
    query = _SELECT_JOBS.where(jobs.c.id == job_id)
    row = db.execute(query.with_for_update() if lock else query).first()
    if row is None:
        raise NotFoundError(f"unknown job {excerpt(job_id)}; GET /jobs lists the latest")
    return StoredJob(*row)


def read_column(db: sa.Connection, job_id: str, column: sa.ColumnElement[Any]) -> Any:
    """Returns something of a job that `StoredJob` leaves out, such as its request or its result."""
    return db.scalar(sa.select(column).where(jobs.c.id == job_id))


def latest(db: sa.Connection, count: int) -> list[StoredJob]:
    """Returns the jobs that were submitted last, newest first."""
    rows = db.execute(_SELECT_JOBS.order_by(jobs.c.created_at.desc()).limit(count))
    return [StoredJob(*row) for row in rows]


def open_with_key(db: sa.Connection, request_key: str) -> str | None:
    """Returns the id of the open job that has a request key, if there is one."""
    found: str | None = db.scalar(sa.select(jobs.c.id).where(jobs.c.request_key == request_key))
    return found


def backlogs(db: sa.Connection) -> dict[str, Backlog]:
    """Returns the backlog of each target that has open jobs."""
    query = sa.select(jobs.c.target_id, sa.func.count(), sa.func.sum(jobs.c.open_items))
    rows = db.execute(query.where(jobs.c.status.in_(OPEN)).group_by(jobs.c.target_id))
    return {target_id: Backlog(job_count, item_count) for target_id, job_count, item_count in rows}


def submit(db: sa.Connection, job: NewJob, work: list[Work], now: float) -> str:
    """Queues a job and returns its id. A job with no work starts in planning."""
    is_waiting = jobs.c.status.in_(OPEN), jobs.c.target_id == job.target_id
    waiting = db.scalar(sa.select(sa.func.sum(jobs.c.open_items)).where(*is_waiting)) or 0
    if waiting + len(work) > MAX_OPEN_ITEMS:
        raise BusyError(f"this would put over {MAX_OPEN_ITEMS:,} visits in the device's queue")
    job_id = secrets.token_hex(8)
    counts = {"total_items": len(work), "open_items": len(work), "spent_s": 0.0}
    state = {"status": "queued", "turn": now} if work else {"status": "planning", "turn": None}
    columns = job._asdict() | {"request": job.request.model_dump()}
    db.execute(sa.insert(jobs), {"id": job_id, "created_at": now} | counts | state | columns)
    _add(db, job_id, work)
    return job_id


def next_job(
    db: sa.Connection, target_id: str, only: str | None, lock: bool = False
) -> StoredJob | None:
    """Returns the target's job whose turn it is. With `only`, just that job is considered."""
    query = _SELECT_JOBS.where(jobs.c.target_id == target_id, jobs.c.turn.is_not(None))
    if only:
        query = query.where(jobs.c.id == only)
    query = query.order_by(jobs.c.turn).limit(1)
    row = db.execute(query.with_for_update() if lock else query).first()
    return StoredJob(*row) if row else None


def lease(
    db: sa.Connection, target_id: str, only: str | None, count: int, now: float, lease_s: float
) -> Leased | None:
    """Leases up to `count` items of the job that `next_job` gives."""
    job = next_job(db, target_id, only, lock=True)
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


def job_of_lease(db: sa.Connection, token: str, lock: bool = True) -> StoredJob | None:
    """Returns the job that a lease belongs to, or None if the lease has ended."""
    job_id = db.scalar(sa.select(items.c.job_id).where(items.c.token == token).limit(1))
    return find(db, job_id, lock) if job_id else None


def extend(db: sa.Connection, token: str, until: float) -> bool:
    """Makes a lease last longer. Returns False if it has expired already."""
    held = sa.update(items).where(items.c.token == token, items.c.state == "leased")
    return db.execute(held.values(expires_at=until)).rowcount > 0


def report(
    db: sa.Connection,
    job: StoredJob,
    token: str,
    outcomes: list[Outcome],
    now: float,
    conclude: Conclude,
) -> None:
    """Ends a lease. One that expired still counts, for the items that nobody has leased since."""
    by_item = {outcome.item: outcome for outcome in outcomes}
    closed = _close(db, items.c.token == token, items.c.id.in_(by_item))
    _hand_back(db, token)
    accepted = [by_item[item.id] for item in closed]
    _record(db, accepted, now)

    added = 0
    if job.kind == "benchmark":
        crowded = [each.item for each in accepted if each.visit and each.visit.crowded]
        added = _repeat(db, crowded)
    # A net that crashed or hung would do so on each of its other visits.
    failed = {item.label for item in closed if by_item[item.id].error and item.role == "bench"}
    if failed:
        closed += _close(db, items.c.id.in_(_queued(job.id)), items.c.label.in_(failed))
    progressed = job._replace(
        total_items=job.total_items + added,
        open_items=job.open_items + added - len(closed),
        spent_s=job.spent_s + sum(outcome.cost_s for outcome in accepted),
    )
    _advance(db, progressed, now, conclude)


def overdue(db: sa.Connection, now: float) -> list[str]:
    """Returns the ids of the jobs that have a lease whose time is up."""
    return list(set(db.scalars(sa.select(items.c.job_id).where(items.c.expires_at < now))))


def expire(db: sa.Connection, job_id: str, now: float, conclude: Conclude) -> StoredJob:
    """Queues a job's overdue items again, or fails them after MAX_ATTEMPTS. Returns the job."""
    job = find(db, job_id, lock=True)
    is_late = items.c.job_id == job_id, items.c.state == "leased", items.c.expires_at < now
    given_up = _close(db, *is_late, items.c.attempts >= MAX_ATTEMPTS)
    error = f"its agent vanished while measuring it, {MAX_ATTEMPTS} times"
    _record(db, [Outcome(item=item.id, error=error) for item in given_up], now)
    # The items keep their token, so that a late report still counts.
    requeued = db.execute(sa.update(items).where(*is_late).values(state="queued", expires_at=None))
    if requeued.rowcount or given_up:
        _advance(db, job._replace(open_items=job.open_items - len(given_up)), now, conclude)
    return job


def unplanned(now: float) -> sa.Select[Any]:
    """Returns a query for the id of one build that is between rounds and has no planner."""
    is_free = sa.or_(jobs.c.planner_expires_at.is_(None), jobs.c.planner_expires_at < now)
    return sa.select(jobs.c.id).where(jobs.c.status == "planning", is_free).limit(1)


def claim_planning(db: sa.Connection, token: str, now: float, until: float) -> StoredJob | None:
    """Gives an unplanned build to the planner with this token, and returns its job."""
    job_id = db.scalar(unplanned(now).with_for_update(skip_locked=True))
    if job_id is None:
        return None
    _change(db, job_id, planner_token=token, planner_expires_at=until)
    return find(db, job_id)


def keep_planning(db: sa.Connection, job_id: str, token: str, until: float) -> bool:
    """Says whether a planner still has a job. If so, it locks the job and renews the claim."""
    is_own = jobs.c.id == job_id, jobs.c.status == "planning", jobs.c.planner_token == token
    return db.execute(sa.update(jobs).where(*is_own).values(planner_expires_at=until)).rowcount > 0


def release_planning(db: sa.Connection, job_id: str, token: str) -> bool:
    """Says whether a planner still has a job. If so, it locks the job and gives up the claim.

    The caller stores what it has planned in the same transaction, so no other planner intervenes.
    """
    return keep_planning(db, job_id, token, until=0.0)


def start_round(
    db: sa.Connection, job_id: str, work: list[Work], budget_s: float | None, now: float
) -> None:
    """Queues a build's next round. `budget_s` is the expected time of the whole build."""
    _add(db, job_id, work)
    counts = {"total_items": jobs.c.total_items + len(work), "open_items": len(work)}
    _change(db, job_id, status="running", turn=now, budget_s=budget_s, **counts, **_NO_PLANNER)


def plan_again(db: sa.Connection, job_id: str, request: BaseModel) -> None:
    """Gives a new request to a build that has made one table, and has to go on from it."""
    _change(db, job_id, request=request.model_dump(), budget_s=None, **_NO_PLANNER)


def finish(db: sa.Connection, job_id: str, status: Status, **values: Any) -> None:
    """Ends a job. `values` are its `result` or its `error`."""
    _change(db, job_id, status=status, request_key=None, turn=None, **values)


def finish_benchmark(db: sa.Connection, job_id: str, results: list[Any]) -> None:
    """Ends a benchmark, and stores its results as JSON without the fields that were never set."""
    finish(db, job_id, "done", result=_RESULTS.dump_python(results, exclude_unset=True))


def cancel(db: sa.Connection, job_id: str) -> None:
    """Ends an open job and its leases. A job that has ended stays as it is."""
    if find(db, job_id, lock=True).status in OPEN:
        db.execute(_closing(items.c.job_id == job_id, items.c.state != "closed"))
        finish(db, job_id, "cancelled")


def _advance(db: sa.Connection, job: StoredJob, now: float, conclude: Conclude) -> None:
    """Saves a job's new counts. With no item left, a build plans again and a benchmark ends."""
    if job.status != "running":
        return
    counts = {"total_items": job.total_items, "open_items": job.open_items, "spent_s": job.spent_s}
    _change(db, job.id, turn=_turn(job.id, now), **counts)
    if job.open_items:
        return
    if job.kind == "table":
        _change(db, job.id, status="planning")
    else:
        finish_benchmark(db, job.id, conclude(db, job.id))


def _queued(job_id: str) -> sa.Select[Any]:
    """Returns a query for the ids of a job's queued items."""
    is_queued = items.c.job_id == job_id, items.c.state == "queued"
    return sa.select(items.c.id).where(*is_queued).correlate(None)


def _turn(job_id: str, now: float) -> sa.ColumnElement[Any]:
    """Returns the `turn` of a job that has just been served."""
    return sa.case((_queued(job_id).exists(), now))


def _change(db: sa.Connection, job_id: str, **values: Any) -> None:
    db.execute(sa.update(jobs).where(jobs.c.id == job_id).values(values))


def _add(db: sa.Connection, job_id: str, work: list[Work]) -> None:
    queued = {"job_id": job_id, "state": "queued", "attempts": 0}
    for start in range(0, len(work), _ROWS_AT_ONCE):
        part = work[start : start + _ROWS_AT_ONCE]
        rows = [queued | each._asdict() | {"subject": each.subject.model_dump()} for each in part]
        db.execute(sa.insert(items), rows)


def _repeat(db: sa.Connection, item_ids: list[int]) -> int:
    """Queues a copy of each item that has repeats left, behind the rest. Returns their number."""
    if not item_ids:
        return 0
    query = sa.select(*items.c["job_id", "role", "label", "subject", "repeats"])
    originals = db.execute(query.where(items.c.id.in_(item_ids), items.c.repeats < MAX_REPEATS))
    copies = [
        row._asdict() | {"state": "queued", "attempts": 0, "repeats": row.repeats + 1}
        for row in originals
    ]
    if copies:
        db.execute(sa.insert(items), copies)
    return len(copies)


def _hand_back(db: sa.Connection, token: str) -> None:
    """Queues what is left of a lease. That does not count as an attempt, unless it had expired."""
    attempts = items.c.attempts - sa.case((items.c.state == "leased", 1), else_=0)
    left = sa.update(items).where(items.c.token == token)
    db.execute(left.values(state="queued", token=None, expires_at=None, attempts=attempts))


def _closing(*conditions: sa.ColumnElement[bool]) -> sa.Update:
    return sa.update(items).where(*conditions).values(state="closed", token=None, expires_at=None)


def _close(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[_ClosedItem]:
    rows = db.execute(_closing(*conditions).returning(*items.c[_ClosedItem._fields]))
    return [_ClosedItem(*row) for row in rows]


def _record(db: sa.Connection, outcomes: list[Outcome], now: float) -> None:
    """Stores each outcome as a measurement, dated by the server's clock."""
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
        for outcome in outcomes
    ]
    if rows:
        db.execute(sa.insert(measurements), rows)
