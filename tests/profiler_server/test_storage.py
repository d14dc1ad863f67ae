"""Opening a database, keeping it private, upgrading it, and what its failures look like."""

import errno
import json
import sqlite3
import stat
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from latency_tables.base.typed_json import to_json
from latency_tables.errors import InputError, LatlabError
from latency_tables.tables.file import table_bytes
from pfnas_client import Client
from profiler_server import queue
from profiler_server.lab import Options
from profiler_server.serving import running
from profiler_server.storage import schema
from profiler_server.storage.database import Database, DiskFullError, migrate
from tests.profiler_server.test_table_choice import LARGE_ARCH, NARROW, WIDE
from tests.support import simulated
from tests.support.tables import exact_table


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


def test_new_and_existing_files_are_private_and_a_users_folder_keeps_its_mode(tmp_path):
    folder = tmp_path / "new"
    private = dict.fromkeys(["lab.db", "lab.db-wal", "lab.db-shm", "lab.db.lock"], 0o600)
    with Database(str(folder / "lab.db")).read():
        assert modes(tmp_path)["new"] == 0o700
        assert modes(folder).items() <= private.items() and "lab.db-wal" in modes(folder)
        folder.chmod(0o755)
        for path in folder.iterdir():
            path.chmod(0o644)
        Database(str(folder / "lab.db"))
        assert modes(tmp_path)["new"] == 0o755 and modes(folder).items() <= private.items()


@pytest.mark.parametrize("name", ["what?.db", "100%25.db", "a#b.db", "a b?mode=ro"])
def test_a_path_opens_that_very_file(tmp_path, name):
    Database(str(tmp_path / name))
    assert all(path.name.startswith(name) for path in tmp_path.iterdir())
    assert (tmp_path / name).stat().st_size


def test_a_database_that_must_exist_is_never_made(database_url, tmp_path):
    for _ in range(2):
        with pytest.raises(InputError, match="there is no latlab database"):
            Database(database_url, must_exist=True)
    assert not list(tmp_path.glob("lab.db*"))
    Database(database_url)
    Database(database_url, must_exist=True)


def test_no_error_shows_a_password(postgres):
    server = f"127.0.0.1:{postgres.port}"
    for location in (
        f"postgresql://latlab:hunter2@{server}/postgres",
        f"postgresql://latlab@{server}/postgres?password=hunter2",
        f"postgresql://latlab:a@hunter2@{server}/postgres",
        f"postgresql:/latlab:hunter2@{server}/postgres",
        "host=127.0.0.1 password=hunter2",
    ):
        with pytest.raises(LatlabError) as caught:
            Database(location)
        assert "hunter2" not in str(caught.value)


def test_a_corrupt_page_is_a_clear_error(location):
    Database(location).engine.dispose()
    with closing(sqlite3.connect(location)) as db:
        pages = db.execute("SELECT rootpage FROM sqlite_master WHERE tbl_name = 'jobs'").fetchall()
        (page_size,) = db.execute("PRAGMA page_size").fetchone()
    with Path(location).open("r+b") as file:
        for (page,) in pages:
            file.seek((page - 1) * page_size)
            file.write(b"\xff" * page_size)
    with running(location, Options()) as url:
        response = httpx.get(f"{url}/jobs", trust_env=False)
    assert response.status_code == 503 and "is damaged" in response.json()["detail"]
    Path(location).write_bytes(b"not a database" * 1000)
    with pytest.raises(LatlabError, match="is damaged"):
        Database(location)


def test_a_full_database_is_a_clear_error(location):
    piece = {"model_id": "m", "number": 0, "content": bytes(10**6)}
    with pytest.raises(DiskFullError, match="is full"), Database(location).write() as db:
        db.exec_driver_sql("PRAGMA max_page_count = 1")
        db.execute(sa.insert(schema.model_pieces), piece)


def test_a_full_temporary_folder_is_a_clear_error(http, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "mkdtemp", full)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    content = b" " * 2**21
    for response in (
        http.put("/models", content=content),
        http.put("/tables", content=content),
        http.post("/latency", content=content),
        http.post("/benchmark", files={"model": content}),
    ):
        assert response.status_code == 507 and "TMPDIR" in response.json()["detail"]


def test_the_migrations_give_the_schema_and_a_newer_one_is_refused(database_url):
    with Database(database_url).write() as db:
        assert compare_metadata(MigrationContext.configure(db), schema.metadata) == []
        db.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="schema 9999"):
        Database(database_url)


class OldDatabase:
    """Fills a database of an earlier schema with one target and one finished job."""

    def __init__(self, db, version):
        migrate(db, version)
        self._db, self._tables = db, sa.MetaData()
        self._tables.reflect(db)
        self.target = simulated.target()
        times = {"registered_at": 0, "seen_at": 0}
        self.add(
            "targets", id=self.target.id, device="sim", settings=self.target.settings(), **times
        )
        self.add(
            "jobs",
            **{"id": "j", "kind": "benchmark", "target_id": self.target.id, "space": "net"},
            **{"status": "done", "created_at": 0, "total_items": 0, "open_items": 0},
            **{"spent_s": 0, "request": {}},
        )
        self._items = 0

    def add(self, table, **row):
        self._db.execute(sa.insert(self._tables.tables[table]), row)

    def add_result(self, arch, crowded):
        """Adds a cached result, with a visit for each entry of `crowded`."""
        for is_crowded in crowded:
            self._items += 1
            item = {"job_id": "j", "role": "bench", "state": "closed", "attempts": 1}
            self.add("items", label=str(arch), **item)
            visit = {"samples_ms": [9.0], "conditions": {"load": 0.5}}
            figures = {"measured_at": self._items + 0.1, "latency_ms": 9.0}
            outcome = {"cost_s": 0, "crowded": is_crowded, "visit": visit}
            self.add("measurements", item_id=self._items, **figures, **outcome)
        place = {"target_id": self.target.id, "network": arch.id, "space": "net"}
        self.add("latencies", arch=str(arch), visits=len(crowded), **place, **figures)


def engine_of(database_url):
    return sa.create_engine(database_url.replace("postgresql:", "postgresql+psycopg:"))


def test_a_database_of_the_first_schema_keeps_its_jobs(database_url):
    with engine_of(database_url).begin() as db:
        OldDatabase(db, "0001")
    with Database(database_url).read() as db:
        job = queue.find(db, "j")
    assert (job.space, job.space_id) == ("net", None)


def test_an_upgrade_tells_versions_apart_and_drops_disturbed_results(database_url):
    table = exact_table(NARROW, target=simulated.target())
    summary = to_json(table.summary()) | {"target_id": table.target.id, "formats": ["json"]}
    del summary["space_key"]
    quiet, disturbed = WIDE.smallest(), WIDE.largest()
    with engine_of(database_url).begin() as db:
        old = OldDatabase(db, "0002")
        old.add("spaces", id="narrow", name="net", stored_at=1, spec=to_json(NARROW.spec))
        old.add("spaces", id="wide", name="net", stored_at=2, spec=to_json(WIDE.spec))
        stored = {"stored_at": 1, "summary": summary, "content": table_bytes(table)}
        old.add("latency_tables", id=table.id, **stored)
        damaged = {"summary": summary | {"id": "f" * 16}, "content": json.dumps({}).encode()}
        old.add("latency_tables", id="f" * 16, **stored | damaged)
        old.add_result(quiet, [False, True, False])
        old.add_result(disturbed, [True, True, False])

    with running(database_url, Options()) as url, simulated.working(url, simulated.Measurer()):
        client = Client(url)
        with pytest.raises(LatlabError, match="has changed"):
            client.cost(space="net")
        assert client.latency([LARGE_ARCH], space=NARROW)[0]["table"] == table.id
        kept, measured = client.benchmark("net", [quiet, disturbed], visits=3)
    assert (kept["cached"], kept["latency_ms"], kept["conditions"]) == (True, 9.0, {"load": 0.5})
    assert not measured["cached"]
