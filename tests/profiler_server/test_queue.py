"""The queue's rules, on both databases, with the clock in the test's hands."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from latency_tables.building.work import Work
from latency_tables.errors import BusyError, InputError
from latency_tables.protocol.messages import Message, Outcome, Visit
from profiler_server import devices, queue
from profiler_server.storage import schema
from profiler_server.storage.database import Database
from tests.support import simulated

TARGET = simulated.target()


def conclude(db, job_id):
    return sorted(row.label for row in queue.visit_records(db, job_id))


class Queue:
    def __init__(self, url):
        self.database, self.now = Database(url), 0.0
        self.do(devices.register, TARGET, 0.0)

    def do(self, action, *arguments, **named):
        self.now += 0.001
        with self.database.write() as db:
            return action(db, *arguments, **named)

    def submit(self, count):
        work = [Work("bench", str(at)) for at in range(count)]
        job = queue.NewJob("benchmark", TARGET.id, Message(), None, "s")
        return self.do(queue.submit, job, work, self.now)

    def lease(self, count):
        return self.do(queue.lease, TARGET.id, None, count, self.now, 30)

    def report(self, leased, count=None):
        outcomes = [
            Outcome(item=item, visit=Visit(samples_ms=[1.0])) for item in [*leased.work][:count]
        ]
        with self.database.write() as db:
            if job := queue.holder(db, leased.token):
                queue.report(db, job, leased.token, outcomes, self.now, conclude)

    def wait(self, seconds):
        self.now += seconds
        for job_id in self.do(queue.overdue, self.now):
            self.do(queue.expire, job_id, self.now, conclude)

    def job(self, job_id):
        return self.do(queue.find, job_id, schema.jobs.c.result)


@pytest.fixture
def q(database_url):
    made = Queue(database_url)
    yield made
    made.database.engine.dispose()


def test_the_migrations_give_the_schema_and_a_newer_one_is_refused(q, database_url):
    with q.database.write() as db:
        assert compare_metadata(MigrationContext.configure(db), schema.metadata) == []
        db.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="schema 9999"):
        Database(database_url)


def test_a_small_job_does_not_wait_behind_a_large_one(q):
    large = q.submit(100)
    first = q.lease(5)
    small = q.submit(2)
    q.now += 1
    q.report(first)
    q.report(q.lease(5))
    assert (q.job(small).status, q.job(large).open_items) == ("done", 95)


def test_a_heartbeat_keeps_a_lease_and_silence_loses_it(q):
    job = q.submit(1)
    leased = q.lease(1)
    assert q.do(queue.extend, leased.token, 100)
    q.wait(50)
    assert q.lease(1) is None
    q.wait(60)
    again = q.lease(1)
    assert not q.do(queue.extend, leased.token, 200)
    q.report(leased)
    assert q.job(job).status == "running"
    q.report(again)
    q.report(again)
    assert q.job(job).result == ["0"]


def test_a_late_report_counts_if_nobody_took_the_work_since(q):
    job = q.submit(2)
    leased = q.lease(2)
    q.wait(60)
    q.report(leased)
    assert q.job(job).result == ["0", "1"] and q.lease(1) is None


def test_retries_are_bounded_but_handing_work_back_is_free(q):
    job = q.submit(1)
    for _ in range(2 * queue.MAX_ATTEMPTS):
        q.report(q.lease(1), count=0)
    for _ in range(queue.MAX_ATTEMPTS):
        assert q.lease(1)
        q.wait(60)
    (outcome,) = q.do(queue.visit_records, job)
    assert outcome.ms is None and "vanished" in outcome.error


def test_cancelling_ends_leases_and_stores_nothing(q):
    job = q.submit(4)
    leased = q.lease(2)
    q.do(queue.cancel, job)
    q.report(leased)
    assert (q.job(job).status, q.lease(1), q.do(queue.visit_records, job)) == (
        "cancelled",
        None,
        [],
    )


def test_a_full_queue_refuses_more(q, monkeypatch):
    monkeypatch.setattr(queue, "MAX_OPEN_ITEMS", 10)
    q.submit(8)
    with pytest.raises(BusyError):
        q.submit(3)


@pytest.mark.parametrize("seed", range(4))
def test_in_any_order_of_events_each_item_ends_exactly_once(q, seed):
    rng, sizes, leases, cancelled = random.Random(seed), {}, [], set()
    for _ in range(150):
        event = rng.choice(["submit", "lease", "lease", "report", "report", "wait", "cancel"])
        if event == "submit":
            size = rng.randint(1, 9)
            sizes[q.submit(size)] = size
        elif event == "lease":
            leases += filter(None, [q.lease(rng.randint(1, 4))])
        elif event == "report" and leases:
            q.report(rng.choice(leases[-5:]), rng.choice([None, 0, 1]))
        elif event == "wait":
            q.wait(rng.choice([5, 40]))
        elif event == "cancel" and sizes and rng.random() < 0.2:
            cancelled.add(job := rng.choice(list(sizes)))
            q.do(queue.cancel, job)
    q.wait(60)
    while leased := q.lease(9):
        q.report(leased)
    for job in sizes.keys() - cancelled:
        assert q.job(job).result == sorted(map(str, range(sizes[job])))


def test_two_servers_never_lease_one_item_twice(q, database_url):
    jobs = [q.submit(40) for _ in range(5)]
    other = Queue(database_url)

    def drain(server):
        taken = []
        while leased := server.lease(3):
            taken += leased.work
            server.report(leased)
        return taken

    with ThreadPoolExecutor(6) as pool:
        taken = [item for each in pool.map(drain, [q, other] * 3) for item in each]
    assert len(taken) == len(set(taken)) == 200
    assert {q.job(job).status for job in jobs} == {"done"}


def test_a_database_of_the_first_schema_keeps_its_jobs(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/old.db")
    with engine.begin() as db:
        settings = config.Config(attributes={"connection": db})
        settings.set_main_option("script_location", "profiler_server.storage:migrations")
        command.upgrade(settings, "0001")
        target = json.dumps(TARGET.settings())
        db.exec_driver_sql(f"INSERT INTO targets VALUES ('t', 'i5', '{target}', 0, 0, NULL)")
        columns = "id, kind, target_id, space, status, created_at, total_items, open_items, spent_s"
        values = "'j', 'table', 't', 'fbnet', 'done', 0, 0, 0, 0, '{}'"
        db.exec_driver_sql(f"INSERT INTO jobs ({columns}, request) VALUES ({values})")
    with Database(f"{tmp_path}/old.db").read() as db:
        job = queue.find(db, "j")
    assert (job.space, job.space_id) == ("fbnet", None)
