"""What a new build can borrow from the timings that its target already has."""

from contextlib import suppress
from typing import Any, NamedTuple

import sqlalchemy as sa

from latency_tables.errors import InputError
from latency_tables.spaces.layout import Layout
from latency_tables.spaces.space import Space
from profiler_server import queue
from profiler_server.spaces import Spaces
from profiler_server.storage.schema import jobs, latencies

_NETS = 600
_BUILDS = 10  # the latest, among which a related space is looked for
_RELATED = 0.3  # of the blocks in common

Borrowed = tuple[str, str, float, float]  # role, label, milliseconds and when


class Earlier(NamedTuple):
    timings: list[Borrowed]
    blocks: set[str]  # the keys of those that need no timing


def borrow(
    db: sa.Connection, spaces: Spaces, target_id: str, layout: Layout, fresh: bool
) -> Earlier:
    """A space that has grown takes over its last build. Building one again measures it again."""
    space, keys = layout.space, set(layout.keys)
    nets = [] if fresh else _benchmarked(db, target_id, space)
    built = sa.select(jobs.c.id, jobs.c.space, jobs.c.space_id, jobs.c.request).where(
        jobs.c.target_id == target_id, jobs.c.kind == "table", jobs.c.status == "done"
    )
    best: tuple[set[str], list[Borrowed], Any] = set(), [], None
    for job in (
        [] if fresh else db.execute(built.order_by(jobs.c.created_at.desc()).limit(_BUILDS)).all()
    ):
        if "resolutions" not in job.request:  # a kernel table
            continue
        own = [
            (o.role, o.label, o.latency_ms, o.measured_at)
            for o in queue.outcomes(db, job.id)
            if o.latency_ms and not o.crowded
        ]
        timings: list[Borrowed] = [*job.request.get("borrowed", ()), *own]
        shared = keys & {label for role, label, *_ in timings if role in ("lone", "earlier")}
        if len(shared) > len(best[0]):
            best = shared, timings, job
    shared, timings, job = best
    if not _RELATED * len(keys) <= len(shared) < len(keys):
        return Earlier(nets, set())
    old = spaces.of_job(job.space, job.space_id)
    whole = [t for t in timings if t[0] not in ("lone", "earlier")][-_NETS:]
    nets += [
        ("reused", text, ms, at)
        for _, label, ms, at in whole
        if (text := _spelled(space, label, old.parse(label).id))
    ]
    lone = [("earlier", label, ms, at) for _, label, ms, at in timings if label in shared]
    return Earlier(lone + nets[:_NETS], shared)


def _benchmarked(db: sa.Connection, target_id: str, space: Space) -> list[Borrowed]:
    c = latencies.c
    query = sa.select(c.arch, c.network, c.latency_ms, c.measured_at).order_by(c.measured_at.desc())
    query = query.where(c.target_id == target_id, c.space == space.name).limit(_NETS)
    return [
        ("reused", text, ms, at)
        for arch, network, ms, at in db.execute(query)
        if (text := _spelled(space, arch, network))
    ]


def _spelled(space: Space, text: str, network: str) -> str | None:
    """The arch in this space, if that text is still the same network, at a size that it covers."""
    with suppress(InputError):
        arch = space.parse(text)
        if arch.resolution in space.resolutions and arch.id == network:
            return str(arch)
    return None
