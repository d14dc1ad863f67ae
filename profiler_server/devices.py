"""Devices and their targets, and which target a request means."""

from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from latency_tables.base.typed_json import from_json, to_json
from latency_tables.errors import ConflictError, InputError, NotFoundError, excerpt, listing
from latency_tables.protocol.target import Target
from latency_tables.spaces.space import Space
from profiler_server import queue
from profiler_server.storage.database import upsert
from profiler_server.storage.schema import targets

ONLINE_S = 45.0

Wanted = str | Mapping[str, Any] | None  # a target's id, or some of its settings
Known = sa.Row[Any]


def register(db: sa.Connection, target: Target, now: float) -> None:
    row = {"id": target.id, "device": target.device, "settings": to_json(target)}
    upsert(db, targets, [row | {"registered_at": now, "seen_at": now, "waiting_for": None}])


def mark_seen(db: sa.Connection, target_id: str, now: float, **more: str | None) -> None:
    db.execute(sa.update(targets).where(targets.c.id == target_id).values(seen_at=now, **more))


def mark_gone(db: sa.Connection, target_id: str, now: float) -> None:
    mark_seen(db, target_id, now - ONLINE_S)


def find(db: sa.Connection, target_id: str) -> Known:
    found = db.execute(sa.select(targets).where(targets.c.id == target_id)).first()
    if found is None:
        raise NotFoundError(f"unknown target {excerpt(target_id)}")
    return found


def by_device(db: sa.Connection, now: float) -> dict[str, list[Known]]:
    """Each device's targets. The first is the one its agent runs now, or ran last."""
    devices: dict[str, list[Known]] = {}
    rows = sorted(
        db.execute(sa.select(targets)),
        key=lambda row: (
            is_online(row, now),
            row.registered_at if is_online(row, now) else row.seen_at,
        ),
        reverse=True,
    )
    for row in rows:
        devices.setdefault(row.device, []).append(row)
    return dict(sorted(devices.items()))


def overview(db: sa.Connection, now: float) -> list[dict[str, Any]]:
    backlog, views = queue.backlog(db), []
    for name, (current, *others) in by_device(db, now).items():
        counts = [backlog.get(target.id, (0, 0)) for target in (current, *others)]
        working = "waiting" if current.waiting_for else "busy"
        state = "offline" if not is_online(current, now) else working if counts[0][0] else "idle"
        view = {
            "name": name,
            "state": state,
            "waiting_for": current.waiting_for if state == "waiting" else None,
            "seen_s_ago": round(now - current.seen_at, 1),
            "open_jobs": sum(jobs for jobs, _ in counts),
            "open_visits": sum(visits for _, visits in counts),
            "target_id": current.id,
            "target": current.settings,
            "other_targets": {target.id: target.settings for target in others},
        }
        views.append(view)
    return views


def is_online(target: Known, now: float) -> bool:
    return bool(now - target.seen_at < ONLINE_S)


def matches(target_id: str | None, settings: Mapping[str, Any] | None, wanted: Wanted) -> bool:
    if wanted is None or isinstance(wanted, str):
        return wanted in (None, target_id)
    for name in wanted.keys() - Target.__dataclass_fields__.keys():
        raise InputError(
            f"a target has no {excerpt(name)}; it has {listing(Target.__dataclass_fields__)}"
        )
    return settings is not None and all(settings.get(k) == v for k, v in wanted.items())


def describe(target_id: str | None, settings: Mapping[str, Any] | None) -> str:
    if settings is None:
        return "no recorded target"
    names = ("runtime", "backend", "threads", "batch", "precision")
    return f"{target_id} ({', '.join(f'{name} {settings.get(name)}' for name in names)})"


def require_device(name: str | None, known: Iterable[str]) -> None:
    if name is not None and name not in known:
        raise NotFoundError(f"unknown device {excerpt(name)}; there are {listing(sorted(known))}")


def resolve(db: sa.Connection, device: str | None, wanted: Wanted, now: float) -> Known:
    devices = by_device(db, now)
    require_device(device, devices)
    devices = {device: devices[device]} if device else devices
    fitting = {
        name: found
        for name, known in devices.items()
        if (found := [t for t in known if matches(t.id, t.settings, wanted)])
    }
    if len(fitting) > 1:
        raise ConflictError(f"name a device; there are {listing(fitting)}")
    if not devices:
        raise NotFoundError("no device has joined this server; start one with `latlab agent`")
    if not fitting:
        options = (describe(t.id, t.settings) for known in devices.values() for t in known)
        raise NotFoundError(f"no agent has offered {excerpt(wanted)}; there are {listing(options)}")
    return next(iter(fitting.values()))[0]


def target_of(known: Known) -> Target:
    return from_json(Target, known.settings, "target")


def require_fit(space: Space, target: Target) -> None:
    if "exports" in space.spec and (target.abilities.model_format, target.precision) != (
        "onnx",
        "fp32",
    ):
        raise InputError(
            f"{space.name} is made of torch modules, which are measured as fp32 ONNX; "
            f"{target.device} runs {target.runtime} in {target.precision}"
        )
