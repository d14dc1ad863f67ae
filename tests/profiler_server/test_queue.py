"""The queue's rules, on both databases, with the clock in the test's hands."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from latency_tables.building.work import Work
from latency_tables.errors import BusyError
from latency_tables.protocol.messages import Message, Outcome, Visit
from profiler_server import devices, queue, stored_visits
from profiler_server.storage import schema
from profiler_server.storage.database import Database
from tests.support import simulated

TARGET = simulated.target()


def conclude(db, job_id):
    return sorted(row.label for row in stored_visits.visit_records(db, job_id))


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
            job = queue.job_of_lease(db, leased.token)
            if job:
                queue.report(db, job, leased.token, outcomes, self.now, conclude)

    def wait(self, seconds):
        self.now += seconds
        for job_id in self.do(queue.overdue, self.now):
            self.do(queue.expire, job_id, self.now, conclude)

    def job(self, job_id):
        return self.do(queue.find, job_id)

    def result(self, job_id):
        return self.do(queue.read_column, job_id, schema.jobs.c.result)


@pytest.fixture
def lab(database_url):
    made = Queue(database_url)
    yield made
    made.database.engine.dispose()


def test_a_small_job_does_not_wait_behind_a_large_one(lab):
    large = lab.submit(100)
    first = lab.lease(5)
    small = lab.submit(2)
    lab.now += 1
    lab.report(first)
    lab.report(lab.lease(5))
    assert (lab.job(small).status, lab.job(large).open_items) == ("done", 95)


def test_a_heartbeat_keeps_a_lease_and_silence_loses_it(lab):
    job = lab.submit(1)
    leased = lab.lease(1)
    assert lab.do(queue.extend, leased.token, 100)
    lab.wait(50)
    assert lab.lease(1) is None
    lab.wait(60)
    again = lab.lease(1)
    assert not lab.do(queue.extend, leased.token, 200)
    lab.report(leased)
    assert lab.job(job).status == "running"
    lab.report(again)
    lab.report(again)
    assert lab.result(job) == ["0"]


def test_a_late_report_counts_if_nobody_took_the_work_since(lab):
    job = lab.submit(2)
    leased = lab.lease(2)
    lab.wait(60)
    lab.report(leased)
    assert lab.result(job) == ["0", "1"] and lab.lease(1) is None


def test_retries_are_bounded_but_handing_work_back_is_free(lab):
    job = lab.submit(1)
    for _ in range(2 * queue.MAX_ATTEMPTS):
        lab.report(lab.lease(1), count=0)
    for _ in range(queue.MAX_ATTEMPTS):
        assert lab.lease(1)
        lab.wait(60)
    (outcome,) = lab.do(stored_visits.visit_records, job)
    assert outcome.ms is None and "vanished" in outcome.error


def test_cancelling_ends_leases_and_stores_nothing(lab):
    job = lab.submit(4)
    leased = lab.lease(2)
    lab.do(queue.cancel, job)
    lab.report(leased)
    assert (lab.job(job).status, lab.lease(1), lab.do(stored_visits.visit_records, job)) == (
        "cancelled",
        None,
        [],
    )


def test_a_full_queue_refuses_more(lab, monkeypatch):
    monkeypatch.setattr(queue, "MAX_OPEN_ITEMS", 10)
    lab.submit(8)
    with pytest.raises(BusyError):
        lab.submit(3)


@pytest.mark.parametrize("seed", range(4))
def test_in_any_order_of_events_each_item_ends_exactly_once(lab, seed):
    rng, sizes, leases, cancelled = random.Random(seed), {}, [], set()
    for _ in range(150):
        event = rng.choice(["submit", "lease", "lease", "report", "report", "wait", "cancel"])
        if event == "submit":
            size = rng.randint(1, 9)
            sizes[lab.submit(size)] = size
        elif event == "lease":
            leases += filter(None, [lab.lease(rng.randint(1, 4))])
        elif event == "report" and leases:
            lab.report(rng.choice(leases[-5:]), rng.choice([None, 0, 1]))
        elif event == "wait":
            lab.wait(rng.choice([5, 40]))
        elif event == "cancel" and sizes and rng.random() < 0.2:
            cancelled.add(job := rng.choice(list(sizes)))
            lab.do(queue.cancel, job)
    lab.wait(60)
    while leased := lab.lease(9):
        lab.report(leased)
    for job in sizes.keys() - cancelled:
        assert lab.result(job) == sorted(map(str, range(sizes[job])))


def test_two_servers_never_lease_one_item_twice(lab, database_url):
    jobs = [lab.submit(40) for _ in range(5)]
    other = Queue(database_url)

    def drain(server):
        taken = []
        while leased := server.lease(3):
            taken += leased.work
            server.report(leased)
        return taken

    with ThreadPoolExecutor(6) as pool:
        taken = [item for each in pool.map(drain, [lab, other] * 3) for item in each]
    assert len(taken) == len(set(taken)) == 200
    assert {lab.job(job).status for job in jobs} == {"done"}
