"""What a new build can borrow from the timings that its target already has."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import sqlalchemy as sa

from latency_tables.errors import InputError
from latency_tables.kernels import OPS
from latency_tables.spaces.layout import Layout
from latency_tables.spaces.space import Space
from profiler_server import queue
from profiler_server.spaces import Spaces
from profiler_server.storage.schema import jobs, latencies

_LONE = ("lone", "earlier")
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
    if fresh:
        return Earlier([], set())
    space, keys = layout.space, set(layout.keys)
    nets = _benchmarked(db, target_id, space)
    builds = [(keys & _blocks(timings), timings, job) for timings, job in _builds(db, target_id)]
    shared, timings, job = max(builds, key=lambda build: len(build[0]), default=(set(), [], None))
    if job is None or not _RELATED * len(keys) <= len(shared) < len(keys):
        return Earlier(nets, set())
    old = spaces.of_job(job.space, job.space_id)
    for _, label, ms, at in [timing for timing in timings if timing[0] not in _LONE][-_NETS:]:
        with suppress(InputError):  # a built-in space may have changed since
            if text := _spelled(space, label, old.parse(label).id):
                nets.append(("reused", text, ms, at))
    lone = [("earlier", label, ms, at) for _, label, ms, at in timings if label in shared]
    return Earlier(lone + nets[:_NETS], shared)


def _blocks(timings: list[Borrowed]) -> set[str]:
    return {label for role, label, _, _ in timings if role in _LONE}


def _builds(db: sa.Connection, target_id: str) -> Iterator[tuple[list[Borrowed], Any]]:
    """The latest first, each with what it measured and what it borrowed."""
    c = jobs.c
    query = sa.select(c.id, c.space, c.space_id, c.request).order_by(c.created_at.desc())
    query = query.where(c.target_id == target_id, c.kind == "table", c.status == "done")
    for job in db.execute(query.where(c.space != OPS).limit(_BUILDS)).all():
        good = (o for o in queue.outcomes(db, job.id) if o.latency_ms and not o.crowded)
        own = [(o.role, o.label, o.latency_ms, o.measured_at) for o in good]
        yield [*job.request.get("borrowed", ()), *own], job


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
