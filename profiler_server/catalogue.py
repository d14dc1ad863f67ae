"""Stored tables, and which of them a query means."""

import json
import tempfile
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from latency_tables.base.identifiers import digest
from latency_tables.base.typed_json import to_json
from latency_tables.errors import ConflictError, InputError, NotFoundError, excerpt, listing
from latency_tables.exchange.formats import formats_of
from latency_tables.kernels import OPS
from latency_tables.spaces.builtin_spaces import plain_name, space_names
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table
from latency_tables.tables.file import parse_table, table_bytes
from latency_tables.tables.interface import LatencyTable
from profiler_server import confined, devices
from profiler_server.spaces import latest_ids
from profiler_server.storage.database import Database, upsert
from profiler_server.storage.schema import tables

Summary = dict[str, Any]

_TABLES_IN_MEMORY = 16


def store(db: sa.Connection, table: LatencyTable, device: str | None, now: float) -> Summary:
    """Under another `device` than the one it was measured on, it is stored as a copy."""
    if device and device != table.summary().device:
        target = table.target and replace(table.target, device=device)
        table = table.with_heading(
            replace(table.heading, id=digest([table.id, device]), target=target)
        )
    content = table_bytes(table)
    stored = db.scalar(sa.select(tables.c.content).where(tables.c.id == table.id))
    if stored is not None and json.loads(table_bytes(parse_table(stored))) != json.loads(content):
        raise ConflictError(f"a different table already has the id {table.id}")
    summary: Summary = to_json(table.summary()) | {"target_id": table.target and table.target.id}
    summary["formats"] = formats_of(table)
    summary["device"] = device or summary["device"]
    upsert(db, tables, [{"id": table.id, "stored_at": now, "summary": summary, "content": content}])
    return summary


class Catalogue:
    """What was stored when it was read. It answers without the database."""

    def __init__(self, db: sa.Connection, now: float) -> None:
        stored = db.execute(sa.select(tables.c.summary, tables.c.stored_at)).all()
        stored = sorted(
            stored, key=lambda row: (row.summary["created"], row.stored_at), reverse=True
        )
        self.summaries: list[Summary] = [row.summary for row in stored]
        self._current = {name: known[0].id for name, known in devices.by_device(db, now).items()}
        self._spaces = {*space_names(), *latest_ids(db), *(s["space"] for s in self.summaries), OPS}
        self.choose = lru_cache(maxsize=256)(self._choose)

    def find(self, table_id: str) -> Summary:
        for summary in self.summaries:
            if summary["id"] == table_id:
                return summary
        latest = listing(summary["id"] for summary in self.summaries[:20])
        raise NotFoundError(f"unknown table {excerpt(table_id)}; the latest are {latest}")

    def latest_kernel_table(self, target_id: str) -> str | None:
        own = (s["id"] for s in self.summaries if (s["space"], s["target_id"]) == (OPS, target_id))
        return next(own, None)

    def _choose(
        self, device: str | None, space: str | None, target: str | None, table_id: str | None
    ) -> Summary:
        """`target` is an id, or settings as JSON. A kernel table stands in for any space's."""
        wanted = read_target(target)
        devices.require_device(
            device, {*self._current, *(s["device"] for s in self.summaries)} - {None}
        )
        if (
            space is not None
            and not {space := plain_name(space), space.partition("+")[0]} & self._spaces
        ):
            known = listing(sorted(self._spaces))
            raise NotFoundError(f"unknown space {excerpt(space)}; there are {known}")
        pool = [self.find(table_id)] if table_id else self.summaries
        named = [
            s
            for s in pool
            if device in (None, s["device"]) and (space is None or s["space"] in (space, OPS))
        ]
        fitting = [s for s in named if devices.matches(s["target_id"], s["target"], wanted)]
        if not table_id:
            current = [s for s in fitting if self._is_current(s)]
            fitting = current if current or wanted is None else fitting
        fitting = [s for s in fitting if s["space"] != OPS] or fitting
        if not fitting:
            if table_id:
                raise NotFoundError(f"table {table_id} is not that: it is of {_choices(pool)}")
            if named and wanted is None:
                raise NotFoundError(
                    "no table is for the target that the device's agent now runs. Build one, or "
                    f"name one of these targets: {_choices(named)}"
                )
            raise NotFoundError(
                f"no table fits; POST /tables builds one. There are: {_choices(pool)}"
            )
        if (
            len({(s["device"], s["space"]) for s in fitting}) > 1
            or len({s["target_id"] for s in fitting} - {None}) > 1
        ):
            raise ConflictError(
                f"several tables fit; name the device, space or target: {_choices(fitting)}"
            )
        return max(
            fitting, key=lambda s: (bool(s["error"]), (s["error"] or {}).get("verdict") != "poor")
        )

    def _is_current(self, summary: Summary) -> bool:
        """A table with no target, or of a device with no agent, has nothing to disagree with."""
        target_id = summary["target_id"]
        return target_id is None or self._current.get(summary["device"], target_id) == target_id


class Shelf:
    """Tables by id. They never change, so the ones in use stay parsed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.parsed: dict[str, LatencyTable] = {}
        self._derived = lru_cache(maxsize=_TABLES_IN_MEMORY)(self._derive)

    def content(self, table_id: str) -> bytes:
        with self._database.read() as db:
            return bytes(
                db.scalars(sa.select(tables.c.content).where(tables.c.id == table_id)).one()
            )

    def load(self, table_id: str) -> LatencyTable:
        table = self.parsed.get(table_id) or parse_table(self.content(table_id))
        self.parsed = dict([*self.parsed.items(), (table_id, table)][-_TABLES_IN_MEMORY:])
        return table

    def on(self, table_id: str, space: Space) -> Table:
        """A kernel table's prices for the blocks of a space."""
        return self._derived(table_id, space, space.resolutions)

    def _derive(self, table_id: str, space: Space, _resolutions: tuple[int, ...]) -> Table:
        # Its blocks may hold ONNX that a user wrote.
        with tempfile.TemporaryDirectory(prefix="latlab-") as folder:
            (file := Path(folder) / "table.json").write_bytes(self.content(table_id))
            return parse_table(confined.run("blocks", file, spec=space.spec)).on()


def read_target(text: str | None) -> devices.Wanted:
    if text is None or not text.lstrip().startswith("{"):
        return text
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        raise InputError(f"target {excerpt(text)} is neither an id nor settings as JSON") from None


def _choices(summaries: list[Summary]) -> str:
    lines = {
        f"{s['space']} on {s['device'] or 'no named device'}, "
        f"{devices.describe(s['target_id'], s['target'])}": None
        for s in summaries
    }
    return "; ".join(list(lines)[:50]) or "none"
