"""Benchmark jobs: visits to submitted archs, and one result for each."""

import random
from collections import defaultdict
from itertools import islice
from typing import Any

import numpy as np
import sqlalchemy as sa
from scipy import special

from latency_tables.digest import digest
from latency_tables.errors import InputError, excerpt
from latency_tables.spaces.space import Space
from profiler_server import queue
from profiler_server.storage.database import upsert
from profiler_server.storage.schema import jobs, latencies

MAX_VISITS_IN_A_JOB = 200_000
_FIGURES = ("latency_ms", "low_ms", "high_ms", "visits", "measured_at")
_MEDIAN_SPREAD = 1.2533  # a median varies this much more than a mean

Entry = dict[str, Any]


def read_entries(space: Space, archs: list[Any]) -> list[Entry]:
    """A bad arch fails alone, unless nothing else is left."""
    entries = []
    for given in archs:
        try:
            arch = space.parse(given)
            entries.append({"arch": str(arch), "network": arch.id})
        except InputError as error:
            entries.append({"arch": excerpt(given, 300), "error": str(error)})
    if all("error" in entry for entry in entries):
        raise InputError(entries[0]["error"])
    return entries


def submit(
    db: sa.Connection, target_id: str, space: Space, entries: list[Entry], visits: int, fresh: bool,
    now: float,
) -> str:  # fmt: skip
    key = None if fresh else digest([target_id, space.name, entries, visits])
    if key and (running := queue.open_with_key(db, key)):
        return running
    labels = {entry["network"]: entry["arch"] for entry in entries if "network" in entry}
    known = {} if fresh else _cached(db, target_id, list(labels), visits)
    wanted = [label for network, label in labels.items() if network not in known]
    if len(wanted) * visits > MAX_VISITS_IN_A_JOB:
        raise InputError(f"archs times visits may be at most {MAX_VISITS_IN_A_JOB:,} in one job")
    # Shuffled passes, so that a disturbance cannot hit every visit of one net.
    work = [
        queue.NewItem("bench", label)
        for _ in range(visits)
        for label in random.sample(wanted, len(wanted))
    ]
    request = {"entries": entries, "labels": labels, "known": known}
    job = {"kind": "benchmark", "target_id": target_id, "space": space.name, "request_key": key}
    job_id = queue.submit(db, work, now, request=request, **job)
    if not work:
        queue.finish(db, job_id, "done", result=conclude(db, job_id))
    return job_id


def conclude(db: sa.Connection, job_id: str) -> list[Entry]:
    job = queue.find(db, job_id, jobs.c.request)
    visits = defaultdict(list)
    for outcome in queue.outcomes(db, job_id):
        visits[outcome.label].append(outcome)
    labels, known = job.request["labels"], job.request["known"]
    new = {network: _figures(visits[label]) for network, label in labels.items() if label in visits}
    common = {"target_id": job.target_id, "space": job.space}
    if rows := [
        common | {"network": network, "arch": labels[network]} | figures
        for network, figures in sorted(new.items())
        if "error" not in figures
    ]:
        upsert(db, latencies, rows)
    blank = dict.fromkeys(_FIGURES[:3])
    results = []
    for entry in job.request["entries"]:
        network = entry.get("network")
        found = new.get(network) or known.get(network) or {"error": entry["error"]}
        marks = {"source": "measured", "cached": network in known}
        results.append({"arch": entry["arch"]} | blank | marks | found)
    return results


def recent(
    db: sa.Connection, target_id: str, space: Space, count: int
) -> list[tuple[str, float, float]]:
    """The latest results at the space's resolutions: arch, milliseconds and when."""
    c = latencies.c
    query = sa.select(c.arch, c.latency_ms, c.measured_at).order_by(c.measured_at.desc())
    query = query.where(c.target_id == target_id, c.space == space.name).limit(4 * count)
    sizes = tuple(f"@{resolution}" for resolution in space.resolutions)
    return list(
        islice(
            (
                (row.arch, row.latency_ms, row.measured_at)
                for row in db.execute(query)
                if row.arch.endswith(sizes)
            ),
            count,
        )
    )


def _cached(
    db: sa.Connection, target_id: str, networks: list[str], visits: int
) -> dict[str, Entry]:
    c = latencies.c
    query = sa.select(c.network, *c[_FIGURES]).where(
        c.target_id == target_id, c.network.in_(networks), c.visits >= visits
    )
    return {row[0]: dict(zip(_FIGURES, row[1:], strict=True)) for row in db.execute(query)}


def _figures(visits: list[sa.Row[Any]]) -> Entry:
    for failed in (visit for visit in visits if visit.error is not None):
        return {"error": failed.error}
    quiet = [visit for visit in visits if not visit.crowded]
    ms = np.array([visit.latency_ms for visit in (quiet if len(quiet) > 1 else visits)])
    latency, low, high = float(np.median(ms)), None, None
    if len(ms) > 1:
        spread = _MEDIAN_SPREAD * np.log(ms).std(ddof=1) / np.sqrt(len(ms))
        factor = float(np.exp(min(special.stdtrit(len(ms) - 1, 0.975) * spread, 10)))
        low, high = latency / factor, latency * factor
    at = max(visit.measured_at for visit in visits)
    return dict(zip(_FIGURES, (latency, low, high, len(visits), at), strict=True))
