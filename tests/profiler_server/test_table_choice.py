"""Which table answers, and what the name of a space means."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from latency_tables import get_space
from latency_tables.errors import NotFoundError
from latency_tables.tables.file import table_bytes
from latency_tables.tables.heading import SizeLimit
from pfnas_client import Client
from tests.support import simulated
from tests.support.tables import document_of, exact_table


def net(out, resolutions=(16, 32)):
    layer = {"block": "conv", "out": out, "kernel": {"choice": "k"}, "repeat": 3}
    parts = {"choices": {"k": [1, 3, 5]}, "layers": [layer]}
    return get_space({"name": "net", "resolutions": list(resolutions)} | parts)


NARROW, WIDE = net(16), net(64)
SMALL_ARCH, LARGE_ARCH = str(NARROW.smallest()), str(NARROW.largest())


@pytest.fixture
def put(http, agent):
    """Uploads a table of a space that was made some minutes ago, and gives its id."""
    agent()

    def put(space, minutes_ago=0, kind="build", gap=False, **heading):
        created = datetime.now(UTC) - timedelta(minutes=minutes_ago)
        table = exact_table(
            space, target=simulated.target(), created=created.isoformat(), **heading
        )
        document = document_of(table) | {"source": {"kind": kind}}
        if gap:
            rows = table.layout.rows_of(space.encode([space.largest()]))
            document["rows"][int(np.max(rows))]["ms"] = None
        response = http.put("/tables", json=document)
        assert response.status_code == 201, response.text
        return table.id

    return put


def answer(http, arch=LARGE_ARCH, **query):
    found = http.get("/latency", params={"arch": arch, "space": "net"} | query).json()
    return found.get("table") or found["detail"]


def current(http, **query):
    found = http.get("/tables/current", params={"space": "net"} | query).json()
    return found.get("id") or found["detail"]


def test_a_table_stops_answering_once_its_space_is_described_anew(url, http, put):
    old = put(NARROW, minutes_ago=5)
    client = Client(url)
    assert answer(http) == old
    client.benchmark(WIDE, [LARGE_ARCH], visits=1)

    assert "has changed since its table" in answer(http)
    assert "has changed" in http.get("/latency", params={"arch": LARGE_ARCH}).text
    assert "has changed" in http.post("/latency", json={"space": "net", "arch": LARGE_ARCH}).text
    with pytest.raises(NotFoundError, match="has changed"):
        client.cost(space="net")
    assert answer(http, table=old) == old

    client.benchmark(NARROW, [LARGE_ARCH], visits=1)
    assert answer(http) == old


def test_no_upload_or_query_turns_a_name_back(url, http, put):
    old = put(NARROW, minutes_ago=5)
    client = Client(url)
    client.benchmark(WIDE, [LARGE_ARCH], visits=1)

    client.upload(client.table(old))
    client.upload(client.table(old), "other")
    put(net(24), minutes_ago=3)
    put(net(32), minutes_ago=-500_000)
    assert client.latency([LARGE_ARCH], "sim", NARROW)[0]["table"] == old
    client.plan(NARROW)
    assert client.space("net") == WIDE
    assert "has changed" in answer(http, device="sim")


def test_a_later_table_of_a_new_version_moves_the_name_on(http, put):
    put(NARROW, minutes_ago=5)
    new = put(WIDE, minutes_ago=1)
    assert answer(http) == current(http) == new


def test_a_name_with_rules_follows_its_base(url, http, put):
    client = Client(url)
    client.benchmark(NARROW, [LARGE_ARCH], visits=1)
    swapped = put(client.space("net+relu=gelu"))
    assert answer(http, space="net+relu=gelu") == swapped
    client.benchmark(WIDE, [LARGE_ARCH], visits=1)
    assert "has changed" in answer(http, space="net+relu=gelu")


@pytest.mark.parametrize(
    "rival",
    [{"kind": "fit"}, {"kind": "import"}, {"kind": "kernels"}, {"minutes_ago": -500_000}],
    ids=str,
)
def test_a_measured_table_is_not_displaced(http, put, rival):
    measured = put(NARROW, minutes_ago=5)
    put(NARROW, **rival)
    assert answer(http) == current(http) == measured


def test_uploading_an_old_table_again_does_not_make_it_the_newest(url, http, put):
    old, new = put(NARROW, minutes_ago=5), put(NARROW, minutes_ago=1)
    http.put("/tables", content=table_bytes(Client(url).table(old)))
    put(NARROW, minutes_ago=3)
    assert answer(http) == http.get("/tables").json()[0]["id"] == new


def test_a_narrower_table_answers_only_what_it_covers(http, put):
    whole, narrow = put(NARROW, minutes_ago=5), put(NARROW.at([16]))
    assert (answer(http, LARGE_ARCH), answer(http, SMALL_ARCH)) == (whole, narrow)
    both = http.post("/latency", json={"archs": [SMALL_ARCH, LARGE_ARCH]}).json()["results"]
    assert [result["table"] for result in both] == [whole, whole]
    assert current(http) == current(http, resolutions="16,32") == whole
    assert current(http, resolutions="16") == narrow
    assert "no table has the resolutions 48" in current(http, resolutions="48")
    assert "resolution 48 is not in this table" in answer(http, LARGE_ARCH.replace("@32", "@48"))


def test_a_table_with_a_missing_row_gives_way_for_the_archs_that_need_it(http, put):
    whole, gapped = put(NARROW, minutes_ago=5), put(NARROW, gap=True)
    assert (answer(http, LARGE_ARCH), answer(http, SMALL_ARCH)) == (whole, gapped)
    assert current(http) == whole


def test_a_net_that_was_too_large_for_the_device_gets_no_price_from_a_fit(http, put):
    put(NARROW.at([16, 32, 48]), kind="fit")
    put(NARROW, size_limits=(SizeLimit("macs", NARROW.smallest().counts.macs),))
    assert "failed on the device" in answer(http)


def test_one_arch_and_many_get_the_same_answers_and_refusals(http, put):
    put(NARROW)
    for arch in (SMALL_ARCH, json.dumps(NARROW.largest().to_dict()), "1,1,7@16", "1,1@16", "1,1,1"):
        one, many = (
            http.get("/latency", params={"arch": arch}),
            http.post("/latency", json={"archs": [arch]}),
        )
        assert one.status_code == many.status_code
        if one.is_success:
            assert [one.json()] == many.json()["results"]
        else:
            assert one.json()["detail"].removeprefix("arch") in many.json()["detail"]
    assert "give one space" in http.get(f"/latency?arch={SMALL_ARCH}&space=net&space=fbnet").text
