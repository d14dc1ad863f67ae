"""Opens SQLite or PostgreSQL, brings the schema up to date, and hands out transactions."""

import errno
import json
import re
import sqlite3
import stat
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock
from sqlalchemy.dialects import postgresql, sqlite

from latency_tables.base.extras import missing
from latency_tables.errors import InputError, ServerError

HEAD = "0004"
"""The latest migration."""

_MIGRATION_LOCK = 0x6C61746C6162  # This is "latlab" in ASCII. Any constant would do.
_POSTGRESQL_DISK_FULL = "53100"
_PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700
_SQLITE_SUFFIXES = ("", "-wal", "-shm", ".lock")
_USAGE = (
    "--db takes a file, or postgresql://USER:PASSWORD@HOST/NAME, "
    "where an @ in the password is written %40"
)


class StorageError(ServerError):
    """The database is away or damaged, or the server cannot write a file."""


class DiskFullError(StorageError):
    """There is no room for the database or for a temporary file."""


class Database:
    """A database whose schema is up to date. Its failures are raised as StorageError."""

    def __init__(self, location: str, must_exist: bool = False, is_set_up: bool = False) -> None:
        """Opens the database at an SQLAlchemy URL, or at the path of an SQLite file.

        With `must_exist`, a location that holds no latlab database is refused and left alone.
        With `is_set_up`, the server has opened it already, so nothing is done until it is used.
        """
        url = _read_location(location)
        self._is_sqlite = url.get_backend_name() == "sqlite"
        self.location = str(Path(url.database or "").absolute()) if self._is_sqlite else location
        """Opens the same database in another process, whatever its working folder."""
        # The query is left out because it can hold a password too.
        self._name = str(url.database if self._is_sqlite else url.set(query={}))
        # SQLite makes a second writer sleep and try again, which is far slower than a queue.
        self._writer: AbstractContextManager[Any] = (
            threading.Lock() if self._is_sqlite else nullcontext()
        )
        if must_exist and self._is_sqlite and not Path(self._name).is_file():
            raise self._absent()
        self.engine = _sqlite_engine(url) if self._is_sqlite else _postgresql_engine(url)
        if is_set_up:
            return
        if self._is_sqlite:
            self._set_up_file()
        self._migrate(must_exist)

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Lends a connection for queries that change nothing."""
        with self._translating_errors(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Lends a connection in a transaction, which is committed unless the block raises."""
        with self._translating_errors(), self._writer, self.engine.begin() as connection:
            if self._is_sqlite:  # A transaction that began by reading could not wait for its turn.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turns the driver's errors into ours, apart from those that can only be bugs."""
        try:
            yield
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise
        except sa.exc.TimeoutError:
            raise StorageError(f"the database {self._name} is busy; try again") from None
        except sa.exc.DBAPIError as error:
            raise self._explain(error.orig) from None

    def _explain(self, cause: BaseException | None) -> StorageError:
        """Returns the error that tells a user what the driver's error means."""
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF  # The upper bits only add detail.
        if code == sqlite3.SQLITE_FULL or getattr(cause, "sqlstate", "") == _POSTGRESQL_DISK_FULL:
            return DiskFullError(f"the disk that holds the database {self._name} is full")
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return StorageError(
                f"the database {self._name} is damaged ({cause}); restore it from a backup"
            )
        return StorageError(f"cannot use the database {self._name}: {str(cause).strip()}")

    def _absent(self) -> InputError:
        return InputError(
            f"there is no latlab database at {self._name}. Give the --db that the server uses"
        )

    def _set_up_file(self) -> None:
        """Makes an SQLite file private, and lets its readers work while someone writes."""
        path = Path(self.location).resolve()
        try:
            _make_private(path)
            # Two processes that switch a new file to WAL at once can both fail.
            with FileLock(f"{path}.lock", mode=_PRIVATE_FILE), self.read() as connection:
                # With this, a new file gives back the room of a deleted model.
                connection.exec_driver_sql("PRAGMA auto_vacuum = FULL")
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        except OSError as error:
            kind = DiskFullError if error.errno == errno.ENOSPC else StorageError
            raise kind(f"cannot open {self._name}: {error.strerror or error}") from None

    def _migrate(self, must_exist: bool) -> None:
        """Runs the migrations that the database lacks, all in one transaction."""
        with self.write() as connection:
            if not self._is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            version = None
            if sa.inspect(connection).has_table("alembic_version"):
                version = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
            if version is None and must_exist:
                raise self._absent()
            if version and version > HEAD:
                raise InputError(
                    f"this database has schema {version}, and this latlab knows up to {HEAD}: "
                    "upgrade latlab"
                )
            if version != HEAD:
                migrate(connection, HEAD)


def migrate(connection: sa.Connection, version: str) -> None:
    """Upgrades the schema to a version."""
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", f"{__package__}:migrations")
    command.upgrade(settings, version)


def upsert(
    connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]], replace: bool = True
) -> None:
    """Inserts rows. One whose key is taken updates the stored row, unless `replace` is False."""
    insert: Any = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)
    changes = {name: insert.excluded[name] for name in rows[0]}
    replacing = insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes)
    connection.execute(replacing if replace else insert.on_conflict_do_nothing(), rows)


def _read_location(location: str) -> sa.URL:
    """Returns the URL of a location. No error repeats the location, which may hold a password."""
    if not re.match(r"[\w+]+://", location):
        if re.search(r"^postgres(ql)?:|\bpassword=", location):
            raise InputError(_USAGE)
        return sa.URL.create("sqlite", database=location)  # A path is taken letter for letter.
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(_USAGE) from None
    if url.get_backend_name() not in ("sqlite", "postgresql", "postgres"):
        raise InputError(f"--db takes SQLite or PostgreSQL, not {url.get_backend_name()}")
    if url.get_backend_name() != "sqlite" and "@" in f"{url.host}{url.database}":
        raise InputError(_USAGE)  # A part of the password would be shown as the host.
    return url


def _read_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise StorageError("a value in the database is damaged; restore a backup") from None


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    """Returns an engine for a file, with foreign keys on and no implicit transactions."""
    if url.database in (None, "", ":memory:"):
        raise InputError("--db needs a file: an in-memory database would lose every measurement")
    engine = sa.create_engine(
        url,
        connect_args={"timeout": 60, "isolation_level": None},
        pool_size=8,
        max_overflow=-1,
        json_deserializer=_read_json,
        hide_parameters=True,
    )
    sa.event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA foreign_keys = ON"))
    return engine


def _make_private(path: Path) -> None:
    """Makes an SQLite file if it is missing, and closes it and its companions to other users.

    SQLite gives the companions that it makes later the mode of the main file. A folder that
    exists already is the user's, so its mode stays.
    """
    path.parent.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(_PRIVATE_FILE)
    for file in (Path(f"{path}{suffix}") for suffix in _SQLITE_SUFFIXES):
        # Only a file's owner may change its mode, and a companion can vanish at any time.
        with suppress(FileNotFoundError, PermissionError):
            if file.is_file():
                file.chmod(stat.S_IMODE(file.stat().st_mode) & _PRIVATE_FILE)


def _postgresql_engine(url: sa.URL) -> sa.Engine:
    """Returns an engine that uses psycopg, or says which extra to install."""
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
