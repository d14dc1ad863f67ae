"""Puts tables into the database, and takes them out again."""

import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from math import floor

import sqlalchemy as sa

from latency_tables.base.identifiers import digest
from latency_tables.base.typed_json import from_json, to_json
from latency_tables.errors import ConflictError, InputError
from latency_tables.exchange.formats import formats_of
from latency_tables.tables.file import parse_table, table_bytes
from latency_tables.tables.heading import TableSummary
from latency_tables.tables.interface import LatencyTable
from profiler_server.caching import SizedCache
from profiler_server.storage.database import Database, StorageError, upsert
from profiler_server.storage.schema import tables

# A parsed table takes about ten times the bytes of its file.
_LARGE_TABLE_BYTES = 3 * 2**20
_CACHED_TABLE_BYTES = 8 * 2**20
_MAX_SUMMARY_CHARS = 64_000
_CLOCK_SKEW_S = 300.0


@dataclass(frozen=True, kw_only=True)
class TableView(TableSummary):
    """What the server lists of a table."""

    target_id: str | None
    formats: tuple[str, ...]
    """The formats that it can be exported in."""


@dataclass(frozen=True)
class StoredTable:
    """All that it takes to choose a table without parsing it."""

    view: TableView
    stored_at: float
    """When the server first stored it."""
    size: int
    """The bytes in its file."""

    @cached_property
    def age_order(self) -> tuple[float, float]:
        """A key that sorts the newest table last."""
        return made_at(self.view.created, floor(self.stored_at)), self.stored_at

    @property
    def is_kernel_table(self) -> bool:
        """Whether it prices models and any space, rather than one space of its own."""
        return self.view.space_key is None

    @property
    def is_large(self) -> bool:
        """Whether it should be parsed only in the sandbox."""
        return self.size > _LARGE_TABLE_BYTES


def made_at(created: str, stored_at: float) -> float:
    """Returns when a table was made, as far as the server's clock bears out the table's own date.

    A date in the future says nothing about the table's age, so that table counts as the oldest.
    """
    date = datetime.fromisoformat(created)
    claimed = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return 0.0 if claimed > stored_at + _CLOCK_SKEW_S else min(claimed, stored_at)


def store_table(
    db: sa.Connection, table: LatencyTable, device: str | None, now: float
) -> TableView:
    """Stores a table. Under the name of another device than its own, it is stored as a copy."""
    if device and device != table.summary().device:
        target = table.target and replace(table.target, device=device)
        heading = replace(table.heading, id=digest([table.id, device]), target=target)
        table = table.with_heading(heading)
    summary = table.summary()
    summary = replace(summary, device=device or summary.device)
    view = TableView(
        **vars(summary),
        target_id=table.target.id if table.target else None,
        formats=tuple(formats_of(table)),
    )
    if len(json.dumps(to_json(view))) > _MAX_SUMMARY_CHARS:
        raise InputError(
            f"a table's source and error have at most {_MAX_SUMMARY_CHARS:,} characters"
        )

    content = table_bytes(table)
    stored = db.scalar(sa.select(tables.c.content).where(tables.c.id == table.id))
    if stored is not None and not _is_same_table(stored, content):
        raise ConflictError(f"a different table already has the id {table.id}")
    row = {"id": table.id, "stored_at": now, "summary": to_json(view), "content": content}
    upsert(db, tables, [row], replace=False)  # Storing a table again does not make it newer.
    return view


def _is_same_table(stored: bytes, content: bytes) -> bool:
    """Compares two files, of which the stored one may be of an earlier version of the format."""
    if stored == content:
        return True
    return bool(json.loads(table_bytes(parse_table(stored))) == json.loads(content))


def read_stored_tables(db: sa.Connection, known: dict[str, StoredTable]) -> dict[str, StoredTable]:
    """Returns every table by its id. A table never changes, so `known` ones are not read again."""
    columns = tables.c.summary, tables.c.stored_at, sa.func.length(tables.c.content)
    found = {}
    for table_id in db.scalars(sa.select(tables.c.id)).all():
        if table_id in known:
            found[table_id] = known[table_id]
            continue
        query = sa.select(*columns).where(tables.c.id == table_id)
        summary, stored_at, size = db.execute(query).one()
        found[table_id] = StoredTable(from_json(TableView, summary), stored_at, size)
    return found


class TableCache:
    """Loads stored tables by id, and keeps those in use parsed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._cache: SizedCache[LatencyTable] = SizedCache(_CACHED_TABLE_BYTES)

    def is_loaded(self, table_id: str) -> bool:
        """Says whether `load` would return at once."""
        return self._cache.peek(table_id) is not None

    def load(self, table_id: str) -> LatencyTable:
        """Returns a table that is known to be stored."""
        return self._cache.get(table_id, lambda: self._read(table_id))

    def _read(self, table_id: str) -> tuple[LatencyTable, int]:
        """Parses a stored table, and returns it with the size that it counts for in the cache."""
        with self._database.read() as db:
            content = db.scalars(sa.select(tables.c.content).where(tables.c.id == table_id)).one()
        try:
            return parse_table(content, f"the stored table {table_id}"), len(content)
        except InputError as error:
            raise StorageError(str(error)) from None
