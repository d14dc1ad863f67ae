"""Devices and their targets: which are online, who holds each, and which one a request means.

Two boards with the same name and settings would have the same target, and their timings would be
pooled. So one agent at a time holds a target. It renews its hold by a long poll, and loses it when
it leaves, when that poll is dropped, or when it has been silent for HOLD_S.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from latency_tables.base.typed_json import from_json, to_json
from latency_tables.errors import ConflictError, InputError, NotFoundError, excerpt, listing
from latency_tables.protocol.target import Target
from latency_tables.spaces.space import Space
from profiler_server import queue
from profiler_server.storage.database import upsert
from profiler_server.storage.schema import targets
from profiler_server.views import DeviceView

ONLINE_S = 45.0
HOLD_S = 10.0

_SETTINGS = [each.name for each in fields(Target) if each.compare]
_DESCRIBED_SETTINGS = ("runtime", "backend", "threads", "batch", "precision")


class RegisteredTarget(NamedTuple):
    """A target that an agent has offered, and what was last heard of it."""

    id: str
    target: Target
    registered_at: float
    seen_at: float
    waiting_for: str | None
    holder: str | None
    """The id of the agent that holds it, or last did."""
    held_until: float | None

    def is_online(self, now: float) -> bool:
        """Says whether an agent of this target has been heard from lately."""
        return now - self.seen_at < ONLINE_S

    def is_held_by_another(self, agent: str | None, now: float) -> bool:
        """Says whether some other agent than this one holds the target."""
        return self.holder not in (None, agent) and (self.held_until or 0) > now

    def refusal(self) -> ConflictError:
        """Returns the error for an agent that wants the target while another holds it."""
        return ConflictError(
            f"another agent is already running as {self.target.device}, with the same settings. "
            "Timings of two devices are never pooled: give this one another --name"
        )


@dataclass(frozen=True)
class TargetFilter:
    """Picks targets by their id, or by some of their settings."""

    id: str | None
    settings: Mapping[str, Any]

    @classmethod
    def read(cls, given: str | Mapping[str, Any] | None) -> "TargetFilter | None":
        """Reads a request's `target`: an id, some settings, or some settings as JSON text."""
        if given is None:
            return None
        if isinstance(given, str) and not given.lstrip().startswith("{"):
            return cls(given, {})
        try:
            settings = json.loads(given) if isinstance(given, str) else given
        except (ValueError, RecursionError):
            raise InputError(
                f"target {excerpt(given)} is neither an id nor settings as JSON"
            ) from None
        # A listing shows a target with its abilities, and a client may send that back whole.
        settings = {name: value for name, value in settings.items() if name != "abilities"}
        unknown = sorted(settings.keys() - _SETTINGS)
        if unknown:
            raise InputError(f"a target has no {excerpt(unknown[0])}; it has {listing(_SETTINGS)}")
        return cls(None, settings)

    def matches(self, target: Target) -> bool:
        """Says whether a target is one of those that are wanted."""
        if self.id is not None:
            return self.id == target.id
        return all(to_json(getattr(target, name)) == value for name, value in self.settings.items())


def register(db: sa.Connection, target: Target, now: float, replace: bool = True) -> None:
    """Records a target as its device's default. Without `replace`, a known one stays as it is."""
    row = {"id": target.id, "device": target.device, "settings": to_json(target)}
    state = {"registered_at": now, "seen_at": now, "waiting_for": None}
    upsert(db, targets, [row | state], replace)


def hold(db: sa.Connection, target_id: str, agent: str | None, now: float) -> bool:
    """Takes or renews an agent's hold on a target. Returns False if another agent has it.

    An agent with no id may use a free target, and leaves it free.
    """
    taking = sa.update(targets).where(targets.c.id == target_id, _is_free_for(agent, now))
    return (
        db.execute(taking.values(holder=agent, held_until=now + HOLD_S, seen_at=now)).rowcount > 0
    )


def release(db: sa.Connection, target_id: str, agent: str | None, now: float) -> None:
    """Frees a target and shows it as offline, unless another agent holds it."""
    leaving = sa.update(targets).where(targets.c.id == target_id, _is_free_for(agent, now))
    db.execute(leaving.values(holder=None, held_until=None, seen_at=now - ONLINE_S))


def _is_free_for(agent: str | None, now: float) -> sa.ColumnElement[bool]:
    return sa.or_(targets.c.holder.is_(None), targets.c.holder == agent, targets.c.held_until < now)


def mark_seen(db: sa.Connection, target_id: str, now: float) -> None:
    """Records that an agent of a target has been heard from."""
    db.execute(sa.update(targets).where(targets.c.id == target_id).values(seen_at=now))


def mark_waiting(db: sa.Connection, target_id: str, reason: str | None, now: float) -> None:
    """Records why a target cannot measure now, or that it can again."""
    waiting = sa.update(targets).where(targets.c.id == target_id)
    db.execute(waiting.values(seen_at=now, waiting_for=reason))


def find(db: sa.Connection, target_id: str) -> RegisteredTarget:
    """Returns the target with an id, or raises a NotFoundError."""
    row = db.execute(sa.select(targets).where(targets.c.id == target_id)).first()
    if row is None:
        raise NotFoundError(f"unknown target {excerpt(target_id)}")
    return _from_row(row)


def _from_row(row: sa.Row[Any]) -> RegisteredTarget:
    return RegisteredTarget(
        id=row.id,
        target=from_json(Target, row.settings, "target"),
        registered_at=row.registered_at,
        seen_at=row.seen_at,
        waiting_for=row.waiting_for,
        holder=row.holder,
        held_until=row.held_until,
    )


def by_device(db: sa.Connection, now: float) -> dict[str, list[RegisteredTarget]]:
    """Returns each device's targets. The first is the one that its agent runs now, or ran last."""

    def recency(registered: RegisteredTarget) -> tuple[bool, float]:
        """Ranks online targets first, by when they joined, and others by when they were seen."""
        is_online = registered.is_online(now)
        return is_online, registered.registered_at if is_online else registered.seen_at

    devices: dict[str, list[RegisteredTarget]] = {}
    everything = map(_from_row, db.execute(sa.select(targets)))
    for registered in sorted(everything, key=recency, reverse=True):
        devices.setdefault(registered.target.device, []).append(registered)
    return dict(sorted(devices.items()))


def overview(db: sa.Connection, now: float) -> list[DeviceView]:
    """Returns the state and the backlog of every device."""
    backlogs, views = queue.backlogs(db), []
    for name, (current, *others) in by_device(db, now).items():
        own = [backlogs[each.id] for each in (current, *others) if each.id in backlogs]
        state = _state(current, current.id in backlogs, now)
        view = DeviceView(
            name=name,
            state=state,
            waiting_for=current.waiting_for if state == "waiting" else None,
            seen_s_ago=round(now - current.seen_at, 1),
            open_jobs=sum(backlog.jobs for backlog in own),
            open_visits=sum(backlog.items for backlog in own),
            target_id=current.id,
            target=current.target,
            other_targets={each.id: each.target for each in others},
        )
        views.append(view)
    return views


def _state(
    current: RegisteredTarget, has_jobs: bool, now: float
) -> Literal["idle", "busy", "waiting", "offline"]:
    """Returns the word that clients are shown for what a device is doing."""
    if not current.is_online(now):
        return "offline"
    if not has_jobs:
        return "idle"
    return "waiting" if current.waiting_for else "busy"


def describe(target: Target | None) -> str:
    """Returns a target's id and main settings, for a message that lists targets to choose from."""
    if target is None:
        return "no recorded target"
    settings = (f"{name} {getattr(target, name)}" for name in _DESCRIBED_SETTINGS)
    return f"{target.id} ({', '.join(settings)})"


def require_device(name: str | None, known: Collection[str]) -> None:
    """Raises a NotFoundError if a device is named that is not among the known ones."""
    if name is not None and name not in known:
        raise NotFoundError(f"unknown device {excerpt(name)}; there are {listing(sorted(known))}")


def resolve(
    db: sa.Connection, device: str | None, wanted: TargetFilter | None, now: float
) -> Target:
    """Returns the target that a request to measure means. It need not name the only device."""
    devices = by_device(db, now)
    require_device(device, devices)
    if not devices:
        raise NotFoundError("no device has joined this server; start one with `latlab agent`")
    offered = [each.target for name in ([device] if device else devices) for each in devices[name]]
    fitting = [target for target in offered if wanted is None or wanted.matches(target)]
    if wanted and not fitting:
        shown, options = excerpt(wanted.id or wanted.settings), listing(map(describe, offered))
        raise NotFoundError(f"no agent has offered {shown}; there are {options}")
    names = dict.fromkeys(target.device for target in fitting)
    if len(names) > 1:
        raise ConflictError(f"name a device; there are {listing(names)}")
    return fitting[0]


def require_fit(space: Space, target: Target) -> None:
    """Raises an InputError if a target cannot run the nets of a space."""
    runs_plain_onnx = target.abilities.model_format == "onnx" and target.precision == "fp32"
    if space.has_modules and not runs_plain_onnx:
        raise InputError(
            f"{space.name} is made of torch modules, which are measured as fp32 ONNX; "
            f"{target.device} runs {target.runtime} in {target.precision}"
        )
