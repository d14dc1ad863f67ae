"""The spaces that a server knows: the built-in ones, and those that users have described."""

import time
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from latency_tables.base.identifiers import digest
from latency_tables.errors import NotFoundError, excerpt, listing
from latency_tables.spaces.builtin_spaces import builtin_space, is_space, plain_name, space_names
from latency_tables.spaces.space import Space
from latency_tables.spaces.variants import changed
from profiler_server.storage.database import Database, upsert
from profiler_server.storage.schema import spaces

_IN_MEMORY = 64


class Spaces:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._stored = lru_cache(maxsize=_IN_MEMORY)(self._load)
        self._changed = lru_cache(maxsize=_IN_MEMORY)(self._change)

    def resolve(self, given: str | dict[str, Any]) -> Space:
        """A description is checked and kept, and its name then means the latest one kept."""
        if not isinstance(given, str):
            from latency_tables.spaces.describing import described_space

            return self.keep(described_space(given, "custom"))
        if is_space(given):
            return builtin_space(given)
        with self._database.read() as db:
            latest = latest_ids(db)
        if (name := plain_name(given)) in latest:
            return self._stored(latest[name])
        base, _, rules = name.partition("+")
        if base not in latest:
            known = listing([*space_names(), *sorted(latest)[:100]])
            raise NotFoundError(f"unknown space {excerpt(given)}; there are {known}")
        return self._changed(latest[base], rules)

    def keep(self, space: Space) -> Space:
        if space_id := id_of(space):
            row = {"id": space_id, "name": space.name, "stored_at": time.time(), "spec": space.spec}
            with self._database.write() as db:
                upsert(db, spaces, [row])
        return space

    def of_job(self, name: str, space_id: str | None) -> Space | None:
        """Returns a job's space. A job for a model or for a kernel table has none."""
        if space_id:
            return self._stored(space_id)
        return builtin_space(name) if is_space(name) else None

    def own(self) -> list[Space]:
        with self._database.read() as db:
            latest = latest_ids(db)
        return [self._stored(latest[name]) for name in sorted(latest)]

    def _change(self, space_id: str, rules: str) -> Space:
        return self.keep(changed(self._stored(space_id), rules.split("+")))

    def _load(self, space_id: str) -> Space:
        with self._database.read() as db:
            return Space(db.scalars(sa.select(spaces.c.spec).where(spaces.c.id == space_id)).one())


def id_of(space: Space) -> str | None:
    """None for a built-in one."""
    return None if is_space(space.name) else digest(space.spec)


def latest_ids(db: sa.Connection) -> dict[str, str]:
    rows = db.execute(sa.select(spaces.c.name, spaces.c.id).order_by(spaces.c.stored_at))
    return {row.name: row.id for row in rows}
