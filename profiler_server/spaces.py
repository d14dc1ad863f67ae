"""The spaces that a server knows, and which version of a space a name means.

Users edit their spaces, so one name can have many versions. The name means the version that someone
described last. Only a request to measure can turn a name back to an earlier version. A query or an
uploaded table moves it only to a version that the server has never seen.
"""

import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from latency_tables.base.identifiers import digest
from latency_tables.errors import NotFoundError, excerpt, listing
from latency_tables.spaces.builtin_spaces import builtin_space, is_space, plain_name, space_names
from latency_tables.spaces.space import Space
from latency_tables.spaces.variants import changed
from profiler_server.caching import SizedCache
from profiler_server.storage.database import Database, upsert
from profiler_server.storage.schema import spaces

Description = dict[str, Any]

# Past either of these, work on a space is done in the sandbox.
_LARGE_SPEC_CHARS, _LARGE_NET_OPS = 100_000, 2_000
_CACHED_SPEC_CHARS = 2_000_000
_LEAST_CACHED_CHARS = 50_000  # A short description can still have hundreds of slots.
_NAMES_LISTED = 100


class SpaceVersion(NamedTuple):
    """One version of a space, without its description, which can be megabytes long."""

    name: str
    key: str
    """This is `Space.key`, which a table of this version has as its `space_key`."""
    resolutions: tuple[int, ...]
    id: str | None = None
    """The id of its stored description. A built-in space has none."""
    is_large: bool = False
    described_at: float = 0.0

    @classmethod
    def of_builtin(cls, name: str) -> "SpaceVersion":
        """Returns the one version of a built-in space. Rules in its name take a while to apply."""
        space = builtin_space(name)
        return cls(space.name, space.key, space.resolutions)


class SpaceNames:
    """What each name of a user's space meant when the database was read."""

    def __init__(self, db: sa.Connection) -> None:
        query = sa.select(*spaces.c[SpaceVersion._fields])
        rows = db.execute(query.order_by(spaces.c.described_at, spaces.c.stored_at))
        self.latest = {
            row.name: SpaceVersion(*row)._replace(resolutions=tuple(row.resolutions))
            for row in rows
        }

    def find(self, name: str) -> SpaceVersion | None:
        """Returns the version that a name means, or None if its rules have yet to be applied.

        `net+relu=gelu` follows `net`, so it is out of date once `net` has been described again.
        """
        version = self.latest.get(name)
        base = self.latest.get(name.partition("+")[0])
        if version is None and base is None:
            known = listing([*space_names(), *sorted(self.latest)[:_NAMES_LISTED]])
            raise NotFoundError(f"unknown space {excerpt(name)}; there are {known}")
        if version and base and version.described_at < base.described_at:
            return None
        return version


class SpaceStore:
    """Stores the descriptions of users' spaces, and keeps those in use parsed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._cache: SizedCache[Space] = SizedCache(_CACHED_SPEC_CHARS)

    def load(self, version: SpaceVersion) -> Space:
        """Returns the space of a version."""
        return self._stored(version.id) if version.id else builtin_space(version.name)

    def of_job(self, name: str, space_id: str | None) -> Space | None:
        """Returns a job's space. A job for a model or for a kernel table has none."""
        if space_id:
            return self._stored(space_id)
        return builtin_space(name) if is_space(name) else None

    def resolve(self, given: str | Description, to_measure: bool = False) -> SpaceVersion:
        """Returns the version for a name, or checks and stores a description. It can take long.

        With `to_measure`, the name of a description comes to mean it even if it is an old one.
        """
        if isinstance(given, str):
            return self._named(plain_name(given))
        space = _checked(given)
        if to_measure or not self._has_seen(space):
            return self._store(space, time.time())
        return self._store(space, described_at=0.0)

    def introduce(self, space: Space, described_at: float) -> None:
        """Stores the space of an uploaded table, as described at the time when that was made."""
        if not is_space(space.name) and not self._has_seen(space):
            _checked(space.spec)
            self._store(space, described_at)

    def _named(self, name: str) -> SpaceVersion:
        """Returns the version that a name means. A new variant of a stored space is stored now."""
        if is_space(name):
            return SpaceVersion.of_builtin(name)
        with self._database.read() as db:
            names = SpaceNames(db)
        version = names.find(name)
        if version:
            return version
        base_name, *rules = name.split("+")
        base = names.latest[base_name]
        return self._store(changed(self.load(base), rules), base.described_at)

    def _has_seen(self, space: Space) -> bool:
        is_stored = sa.exists().where(spaces.c.name == space.name, spaces.c.key == space.key)
        with self._database.read() as db:
            return bool(db.scalar(sa.select(is_stored)))

    def _store(self, space: Space, described_at: float) -> SpaceVersion:
        """Stores a description. If it is there already, its `described_at` can only move on."""
        ops = sum(len(block.nodes) for block in space.largest().network().blocks)
        is_large = ops > _LARGE_NET_OPS or len(json.dumps(space.spec)) > _LARGE_SPEC_CHARS
        version = SpaceVersion(
            space.name, space.key, space.resolutions, digest(space.spec), is_large, described_at
        )
        row = version._asdict() | {"stored_at": time.time(), "spec": space.spec}
        is_older = spaces.c.id == version.id, spaces.c.described_at < described_at
        with self._database.write() as db:
            upsert(db, spaces, [row], replace=False)
            db.execute(sa.update(spaces).where(*is_older).values(described_at=described_at))
        return version

    def _stored(self, space_id: str) -> Space:
        """Returns a space from the cache, or else reads it from the database."""

        def read() -> tuple[Space, int]:
            with self._database.read() as db:
                spec = db.scalars(sa.select(spaces.c.spec).where(spaces.c.id == space_id)).one()
            return Space(spec), max(len(json.dumps(spec)), _LEAST_CACHED_CHARS)

        return self._cache.get(space_id, read)


def is_large_space(db: sa.Connection, space_id: str | None) -> bool:
    """Says whether work on a stored space belongs in the sandbox."""
    return bool(db.scalar(sa.select(spaces.c.is_large).where(spaces.c.id == space_id)))


def _checked(description: Mapping[str, Any]) -> Space:
    """Returns the space of a description, having made every one of its blocks."""
    from latency_tables.spaces.describing import described_space

    return described_space(description, "custom")
