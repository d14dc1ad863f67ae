"""Everything that a server has stored, with one process's caches in front of it."""

from functools import cache
from typing import Any

from profiler_server.spaces import Description, SpaceStore, SpaceVersion
from profiler_server.storage.database import Database
from profiler_server.stored_tables import TableCache
from profiler_server.uploads import ModelStore


class Stores:
    """The database, and the tables, spaces and models in it.

    A function that needs no more than this can run in the server or in a helper process alike.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.tables = TableCache(database)
        self.spaces = SpaceStore(database)
        self.models = ModelStore(database)

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrives in another process as that process's own stores for the same database."""
        return _stores_at, (self.database.location,)


def resolve_space(stores: Stores, given: str | Description, to_measure: bool) -> SpaceVersion:
    """Calls `SpaceStore.resolve`. Unlike that method, this can be sent to another process."""
    return stores.spaces.resolve(given, to_measure)


@cache
def _stores_at(location: str) -> Stores:
    return Stores(Database(location, is_set_up=True))
