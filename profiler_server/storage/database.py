"""Opens SQLite or PostgreSQL, brings the schema up to date, and hands out transactions."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeGuard

import sqlalchemy as sa
from filelock import FileLock
from sqlalchemy.dialects import postgresql, sqlite

from latency_tables.base.extras import missing
from latency_tables.errors import InputError, ServerError

HEAD = "0003"
_MIGRATION_LOCK = 0x6C61746C6162


class Database:
    def __init__(self, location: str) -> None:
        """`location` is an SQLAlchemy URL, or the path of an SQLite file."""
        self.location = location
        try:
            url = sa.make_url(location if "://" in location else f"sqlite:///{location}")
        except (sa.exc.ArgumentError, ValueError):
            raise InputError("--db takes a file, or postgresql://USER:PASSWORD@HOST/NAME") from None
        self._is_sqlite = url.get_backend_name() == "sqlite"
        # SQLite makes a second writer sleep and try again, which is far slower than a queue.
        self._writer: AbstractContextManager[Any] = nullcontext()
        try:
            if self._is_sqlite:
                self.engine, self._writer = _open_sqlite(url), threading.Lock()
            elif url.get_backend_name() in ("postgresql", "postgres"):
                self.engine = _open_postgresql(url)
            else:
                raise InputError(f"--db takes SQLite or PostgreSQL, not {url.get_backend_name()}")
            self._migrate()
        except (sa.exc.DBAPIError, OSError) as error:
            raise ServerError(f"cannot open {url}: {getattr(error, 'orig', error)}") from None

    @staticmethod
    def is_outage(error: BaseException | None) -> TypeGuard[Exception]:
        """Says whether an error means only that the database is away for now."""
        return isinstance(error, sa.exc.OperationalError | sa.exc.TimeoutError | ServerError)

    def read(self) -> sa.Connection:
        return self.engine.connect()

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        with self._writer, self.engine.begin() as connection:
            if self._is_sqlite:  # a transaction that read first could not wait for its turn
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def _migrate(self) -> None:
        with self.write() as connection:
            if not self._is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            found = None
            if sa.inspect(connection).has_table("alembic_version"):
                found = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
            if found and found > HEAD:
                raise InputError(
                    f"this database has schema {found}, and this latlab knows up to {HEAD}: "
                    "upgrade latlab"
                )
            if found != HEAD:
                from alembic import command, config

                settings = config.Config(attributes={"connection": connection})
                settings.set_main_option("script_location", f"{__package__}:migrations")
                command.upgrade(settings, "head")


def upsert(
    connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]], replace: bool = True
) -> None:
    insert: Any = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)
    changes = {name: insert.excluded[name] for name in rows[0]}
    replacing = insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes)
    connection.execute(replacing if replace else insert.on_conflict_do_nothing(), rows)


def _open_sqlite(url: sa.URL) -> sa.Engine:
    if url.database in (None, "", ":memory:"):
        raise InputError("--db needs a file: an in-memory database would lose every measurement")
    Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
    engine = sa.create_engine(
        url, connect_args={"timeout": 60, "isolation_level": None}, pool_size=8, max_overflow=-1
    )
    sa.event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA foreign_keys = ON"))
    # Two processes that switch a new file to WAL at once can both fail.
    with FileLock(f"{url.database}.lock"), engine.connect() as connection:
        # A new file gives back the room of a deleted model.
        connection.exec_driver_sql("PRAGMA auto_vacuum = FULL")
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
    return engine


def _open_postgresql(url: sa.URL) -> sa.Engine:
    try:
        return sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            pool_pre_ping=True,
            pool_size=10,
            hide_parameters=True,
            connect_args={"connect_timeout": 10},
        )
    except ModuleNotFoundError:
        raise missing("postgres", "PostgreSQL") from None
