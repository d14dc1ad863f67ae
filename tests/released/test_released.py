"""What each release stored still opens, whole, and gives the answers that it gave then."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from device_agents.measurer import Measurer
from device_agents.settings import Settings
from latency_tables import load_table, save_table
from latency_tables.base.typed_json import from_json
from latency_tables.building.visit_log import VisitLog
from latency_tables.protocol.target import Target
from pfnas_client import Client
from profiler_server import stored_visits
from profiler_server.lab import Options
from profiler_server.serving import running
from profiler_server.storage.database import Database
from tests.support import simulated
from tests.support.processes import latlab_json
from tests.support.tables import document_of

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
TABLES = ["blocks", "own", "strided", "modules", "swapped", "fitted", "derived"]
KERNEL_TABLES = ["ops-onnx", "ops-tflite"]
# These depend on the moment of asking.
VOLATILE = {"age_s", "waiting_for", "seconds"}


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def unpacked(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def recorded(unpacked, tmp_path, monkeypatch):
    """Works in a copy of a release's files, and gives what that release answered."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "files"))
    return json.loads(Path("answers.json").read_text())


def assert_holds(found, expected, place="the answer"):
    """Asserts that all of the expected is there. Later releases may add keys."""
    if isinstance(expected, dict):
        for key in expected.keys() - VOLATILE:
            assert key in found, f"{place} lacks {key}"
            assert_holds(found[key], expected[key], f"{place}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for at, entry in enumerate(expected):
            assert_holds(found[at], entry, f"{place}[{at}]")
    else:
        assert found == (pytest.approx(expected) if type(expected) is float else expected), place


def answers_about(recorded, name):
    found = [each for each in recorded["commands"] if name in each["command"]]
    assert found
    return found


@pytest.mark.parametrize("name", TABLES + KERNEL_TABLES)
def test_a_table_gives_the_same_answers_before_and_after_it_is_saved_again(recorded, name):
    path = Path(f"{name}.json")
    original = json.loads(path.read_text())
    for _ in range(2):
        for each in answers_about(recorded, path.name):
            assert_holds(latlab_json(*each["command"]), each["answer"])
        save_table(load_table(path), path)
    changed = {"version", "space", *(["error"] if name == "derived" else [])}
    kept = {key: value for key, value in original.items() if key not in changed}
    if name in KERNEL_TABLES:
        kept = {key: kept[key] for key in kept.keys() - {"rows", "rules", "exceptions", "level"}}
    assert_holds(document_of(load_table(path)), kept)


@pytest.mark.parametrize("name", TABLES)
def test_a_tables_space_still_makes_the_blocks_that_were_measured(recorded, name):
    table = load_table(f"{name}.json")
    keys = [row.key for row in table.body.rows]
    assert table.layout.keys == keys
    for arch in table.space.sample(10, seed=0):
        rows = table.layout.rows_of(table.space.encode([arch]))[0]
        assert [block.key for block in arch.network().blocks] == [keys[r] for r in rows if r >= 0]


@pytest.mark.parametrize("folder", ["pfnas", "cnas", "supernet"])
def test_a_search_or_a_checkpoint_gives_the_same_answer(recorded, folder):
    (each,) = [e for e in recorded["commands"] if folder in e["command"][2:]]
    assert_holds(latlab_json(*each["command"]), each["answer"])


def test_a_database_keeps_its_tokens_tables_and_jobs(recorded):
    tokens = recorded["lab"]["tokens"]
    with running("lab.db", Options()) as url, httpx.Client(base_url=url, trust_env=False) as http:

        def get(path, token):
            return http.get(path, headers={"Authorization": f"Bearer {tokens[token]}"})

        for path, answer in recorded["lab"]["answers"].items():
            if not path.startswith("/models/"):  # It was swept a day after its last use.
                assert_holds(get(path, "client").json(), answer, path)
        assert [get("/tables", name).status_code for name in ("agent", "revoked")] == [403, 401]


def test_an_unfinished_kernel_build_does_not_take_its_old_visits_for_todays_nets(recorded):
    job = next(job for job in recorded["lab"]["answers"]["/jobs"] if job["space"] == "ops")
    with closing(sqlite3.connect("lab.db")) as db, db:
        query = "SELECT id FROM items WHERE job_id = ? LIMIT 3"
        visited = db.execute(query, [job["id"]]).fetchall()
        db.executemany("UPDATE items SET state = 'closed' WHERE id = ?", visited)
        db.executemany("INSERT INTO measurements VALUES (?, 0, 1, 5, 0, NULL, NULL)", visited)
    with Database("lab.db").read() as db:
        visits = stored_visits.visit_records(db, job["id"])
    assert len(visits) == 3 and VisitLog(visits).records == []


@pytest.mark.slow
def test_the_jobs_that_were_open_in_a_database_are_finished(recorded):
    tokens, jobs = recorded["lab"]["tokens"], recorded["lab"]["answers"]["/jobs"]
    with (
        running("lab.db", Options()) as url,
        closing(Measurer(Settings.of(name="box"))) as measurer,
    ):
        client = Client(url, tokens["client"])
        (device,) = client.devices()
        stored = from_json(Target, device["target"])
        assert stored.id == device["target_id"] == jobs[0]["target"]
        with simulated.working(url, _Renamed(measurer, stored), tokens["agent"]):
            unfinished = [job for job in jobs if job["status"] != "done"]
            finished = [client.follow(client.job(job["id"])) for job in unfinished]
        tables = [client.table(job["table"]) for job in finished if job["kind"] == "table"]
    assert (len(finished), len(tables)) == (5, 3)
    assert any(table.source.added for table in tables)
    results = [result for job in finished for result in job.get("results", ())]
    assert sorted(result["latency_ms"] is None for result in results) == [False] * 5 + [True]


class _Renamed:
    """Measures on this machine, as if it were the one that the release was recorded on."""

    def __init__(self, measurer, target):
        vars(self).update(_measurer=measurer, _target=target)

    def start(self):
        self._measurer.start()
        return self._target

    def __getattr__(self, name):
        return getattr(self._measurer, name)

    def __setattr__(self, name, value):
        setattr(self._measurer, name, value)
