"""Benchmark jobs: visits to submitted archs or to a model, and one result for each."""

import random
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from pydantic import BaseModel
from scipy import special

from latency_tables.base.identifiers import digest
from latency_tables.building.visit_log import VisitRecord
from latency_tables.building.work import ArchSubject, ModelSubject, Role, Subject, Work
from latency_tables.errors import InputError, excerpt
from latency_tables.protocol.messages import Upload
from latency_tables.spaces.space import Space
from profiler_server import queue
from profiler_server.storage.database import upsert
from profiler_server.storage.schema import jobs, latencies

MAX_VISITS_IN_A_JOB = 200_000
MAX_PROFILED = 200
MODEL = "(model)"  # stands where a job's space would
_PROFILES = 3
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


class Asked(NamedTuple):
    entries: list[Entry]  # each has a `network`, which tells equal ones, or an `error`
    space: str = MODEL
    space_id: str | None = None
    subject: Subject = ArchSubject()


class BenchmarkOrder(BaseModel):
    entries: list[Entry]
    labels: dict[str, str]
    known: dict[str, Entry]


def of_model(upload: Upload, shapes: dict[str, list[int]]) -> Asked:
    entry = {"model": upload.id, "shapes": shapes, "network": digest([upload.id, shapes])}
    return Asked([entry], subject=ModelSubject(upload=upload))


def submit(
    db: sa.Connection, target_id: str, asked: Asked, visits: int, fresh: bool, per_op: bool,
    now: float,
) -> str:  # fmt: skip
    key = None if fresh else digest([target_id, asked[:3], visits, per_op])
    if key and (running := queue.open_with_key(db, key)):
        return running
    labels: dict[str, str] = {
        e["network"]: e.get("arch") or e["network"] for e in asked.entries if "network" in e
    }
    known = {} if fresh or per_op else _cached(db, target_id, list(labels), visits)
    wanted = [label for network, label in labels.items() if network not in known]
    if len(wanted) * visits > MAX_VISITS_IN_A_JOB:
        raise InputError(f"archs times visits may be at most {MAX_VISITS_IN_A_JOB:,} in one job")
    if per_op and len(wanted) > MAX_PROFILED:
        raise InputError(f"per_op takes at most {MAX_PROFILED} archs in one job")
    roles: list[Role] = ["bench"] * visits
    roles += ["profile"] * (min(visits, _PROFILES) * per_op)
    # Shuffled passes, so that a disturbance cannot hit every visit of one net.
    work = [
        Work(role, label, asked.subject)
        for role in roles
        for label in random.sample(wanted, len(wanted))
    ]
    order = BenchmarkOrder(entries=asked.entries, labels=labels, known=known)
    job = queue.NewJob("benchmark", target_id, order, key, asked.space, asked.space_id)
    job_id = queue.submit(db, job, work, now)
    if not work:
        queue.finish(db, job_id, "done", result=conclude(db, job_id))
    return job_id


def conclude(db: sa.Connection, job_id: str) -> list[Entry]:
    job = queue.find(db, job_id, jobs.c.request)
    visits, profiles, unprofiled = defaultdict(list), defaultdict(list), {}
    for outcome in queue.visit_records(db, job_id, with_kernels=True):
        if outcome.role == "bench":
            visits[outcome.label].append(outcome)
        elif outcome.error:
            unprofiled[outcome.label] = {"error": f"its kernels were not timed: {outcome.error}"}
        else:
            profiles[outcome.label].append([each.model_dump() for each in outcome.kernels])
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
        network = entry.pop("network", None)
        found, label = new.get(network) or known.get(network) or {}, labels.get(network, "")
        results.append(entry | blank | {"source": "measured", "cached": network in known} | found)
        if profiles[label] and found.get("latency_ms"):
            results[-1]["kernels"] = _breakdown(profiles[label], found["latency_ms"])
        elif found.get("latency_ms"):
            results[-1] |= unprofiled.get(label, {})
    return results


def _breakdown(profiles: list[list[Entry]], total_ms: float) -> list[Entry]:
    """Each kernel's share of the undisturbed total, and what it took while it was watched."""
    alike = [profile for profile in profiles if len(profile) == len(profiles[0])]
    ms = np.median([[kernel["ms"] for kernel in profile] for profile in alike], axis=0)
    shares = total_ms * ms / max(ms.sum(), 1e-12)
    return [
        {key: kernel[key] for key in ("kernel", "nodes", "shape")}
        | {"latency_ms": share, "profiled_ms": own}
        for kernel, own, share in zip(profiles[0], ms.tolist(), shares.tolist(), strict=True)
    ]


def _cached(
    db: sa.Connection, target_id: str, networks: list[str], visits: int
) -> dict[str, Entry]:
    c = latencies.c
    query = sa.select(c.network, *c[_FIGURES]).where(
        c.target_id == target_id, c.network.in_(networks), c.visits >= visits
    )
    return {row[0]: dict(zip(_FIGURES, row[1:], strict=True)) for row in db.execute(query)}


def _figures(visits: list[VisitRecord]) -> Entry:
    for failed in (visit for visit in visits if visit.error is not None):
        return {"error": failed.error}
    quiet = [visit for visit in visits if not visit.crowded]
    ms = np.array([visit.ms for visit in (quiet if len(quiet) > 1 else visits)], dtype=float)
    latency, low, high = float(np.median(ms)), None, None
    if len(ms) > 1:
        spread = _MEDIAN_SPREAD * np.log(ms).std(ddof=1) / np.sqrt(len(ms))
        factor = float(np.exp(min(special.stdtrit(len(ms) - 1, 0.975) * spread, 10)))
        low, high = latency / factor, latency * factor
    at = max(visit.at_s for visit in visits)
    return dict(zip(_FIGURES, (latency, low, high, len(visits), at), strict=True))
