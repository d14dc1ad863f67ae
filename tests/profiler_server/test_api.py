import io
import json
import re
import zipfile

import pytest

from latency_tables.base.typed_json import to_json
from latency_tables.errors import MeasurementError
from latency_tables.exchange.formats import export_files
from latency_tables.fitting.judging import mean_error
from latency_tables.protocol.messages import PROTOCOL
from latency_tables.tables.file import table_bytes
from pfnas_client import Client
from tests.support import models, ofa_package, simulated
from tests.support.processes import until
from tests.support.tables import document_of, results_of

SPACE = "ofa-mbv3-w1.2"


def bench(http, archs, **more):
    response = http.post(
        "/benchmark?wait=60", json={"device": "sim", "space": SPACE, "archs": archs} | more
    )
    assert response.status_code == 200, response.text
    return response.json()["results"]


def test_a_mixed_batch_gets_one_result_for_each_arch_in_order(http, agent, space):
    old, new, crashing = space.sample(3, seed=0)
    device = agent(fails=lambda network: network.key == crashing.id)
    (first,) = bench(http, [str(old)])
    results = bench(http, [str(new), old.to_dict(), "nonsense", str(crashing), new.to_dict()])
    assert [r["arch"] for r in results] == [
        str(new),
        str(old),
        "'nonsense'",
        str(crashing),
        str(new),
    ]
    assert [r["latency_ms"] is None for r in results] == [False, False, True, True, False]
    assert (
        results[1]["cached"]
        and results[1]["latency_ms"] == first["latency_ms"]
        and results[1]["age_s"] >= 0
    )
    assert (
        results[0]["latency_ms"]
        == results[4]["latency_ms"]
        == pytest.approx(simulated.truth([new])[0], rel=0.02)
    )
    assert results[0]["low_ms"] < results[0]["latency_ms"] < results[0]["high_ms"]
    assert "crashed" in results[3]["error"] and results[0]["source"] == "measured"

    before = device.visits
    bench(http, [str(new), str(old)])
    assert device.visits == before
    assert not bench(http, [str(old)], fresh=True)[0]["cached"]
    assert device.visits == before + 5


def register(http, **changes):
    target = simulated.target(**changes)
    assert http.post(
        "/agent/targets", json={"protocol": PROTOCOL, "target": to_json(target)}
    ).is_success
    return target.id


def test_a_job_can_be_followed_joined_and_cancelled(http, space):
    register(http)
    body = {"space": SPACE, "arch": str(space.smallest())}
    response = http.post("/benchmark", json=body)
    job = response.json()
    assert (response.status_code, job["status"]) == (202, "queued")
    assert http.post("/benchmark?wait=0.1", json=body).json()["id"] == job["id"]
    assert http.get("/devices").json()[0]["open_visits"] == 5
    assert http.delete(f"/jobs/{job['id']}").json()["status"] == "cancelled"
    assert http.get(f"/jobs/{job['id']}?wait=30").json()["status"] == "cancelled"
    assert [each["id"] for each in http.get("/jobs").json()] == [job["id"]]


@pytest.mark.parametrize(
    "visit",
    [
        '{"samples_ms": [0]}',
        '{"samples_ms": [-1]}',
        '{"samples_ms": [NaN]}',
        '{"samples_ms": []}',
        '{"summary": {"statistic": "mean", "value_ms": 1}}',
    ],
)
def test_a_result_that_is_no_time_is_refused(http, space, visit):
    target = register(http)
    job = http.post("/benchmark", json={"space": SPACE, "arch": str(space.smallest())}).json()
    lease = http.post("/agent/leases", json={"target": target}).json()
    body = f'{{"outcomes": [{{"item": {lease["items"][0]["id"]}, "visit": {visit}}}]}}'
    assert http.post(f"/agent/leases/{lease['token']}/report", content=body).is_client_error
    assert http.get(f"/jobs/{job['id']}").json()["done"] == 0


def test_an_agent_of_another_version_is_told_so(http):
    response = http.post("/agent/targets", json={"protocol": 99, "target": {"new": "shape"}})
    assert "protocol 99" in response.json()["detail"]


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"device": "pixel9"}, 404, "'pixel9'; there are sim"),
        ({"space": "mbv9"}, 404, "'mbv9'; there are .*ofa-mbv3-w1.2"),
        ({"arch": {"d": [9] * 5, "ks": [3] * 20, "e": [3] * 20}}, 422, "offers 2, 3, 4"),
        ({"target": {"threads": 8}}, 404, "threads 1"),
        ({"target": {"thread": 8}}, 422, "no 'thread'"),
        ({"threads": 8}, 422, "threads"),
    ],
)
@pytest.mark.parametrize("path", ["/benchmark", "/latency"])
def test_what_is_unknown_is_named_beside_what_exists(http, table, path, change, status, message):
    register(http)
    http.put("/tables", content=table_bytes(table))
    response = http.post(
        path, json={"device": "sim", "space": SPACE, "arch": str(table.space.smallest())} | change
    )
    assert response.status_code == status
    assert re.search(message, response.json()["detail"])


class TestOnBothDatabases:
    @pytest.fixture
    def location(self, database_url):
        return database_url

    @pytest.mark.usefixtures("repeatable_visits")
    def test_a_table_is_built_served_and_fetched_as_a_cost_function(self, url, http, agent, space):
        agent()
        client, archs = Client(url), space.sample(20, seed=0)
        client.benchmark(SPACE, space.sample(10, seed=1), visits=1)
        built = client.build(SPACE, device="sim", seconds=8)
        assert mean_error(built.predict_many(archs), simulated.truth(archs)) < 1
        assert document_of(built)["source"]["reused_results"] == 10

        one = http.get("/latency", params={"arch": json.dumps(archs[0].to_dict())}).json()
        assert one == pytest.approx(results_of(built, archs[:1])[0]) and one["table"] == built.id
        assert client.latency(archs, "sim", SPACE) == results_of(built, archs)
        assert client.cost(device="sim", space=SPACE)(archs[0]) == built(archs[0])
        assert len(http.get("/jobs").json()) == 2
        assert client.build(SPACE, seconds=1).id == client.cost().id != built.id


def test_a_build_on_a_broken_device_fails_with_the_cause(url, agent):
    agent(fails=lambda _: True)
    with pytest.raises(MeasurementError, match="the runtime crashed"):
        Client(url).build(SPACE)


def test_which_table_answers(http, table):
    def ask(**query):
        return http.get("/latency", params={"arch": str(table.space.smallest())} | query)

    def put(table_id, query="", **changes):
        assert (
            http.put(
                f"/tables{query}", json=document_of(table) | {"id": table_id * 16} | changes
            ).status_code
            == 201
        )

    assert ask().status_code == 404
    register(http)
    put("a")
    put("b", error=None, interval=None, created="2099-01-01T00:00:00+00:00")
    assert ask().json()["table"] == "a" * 16
    assert ask(table="b" * 16).json()["high_ms"] is None

    put("c", target=to_json(simulated.target(batch=8)))
    assert ask().json()["table"] == "a" * 16
    assert ask(target='{"batch": 8}').json()["table"] == "c" * 16
    assert ask(batch=8).status_code == 422
    register(http, runtime_version="2")
    assert "now runs" in ask().json()["detail"]

    register(http)
    put("d", "?device=other")
    assert ask().status_code == 409 and "on other" in ask().text and "on sim" in ask().text
    assert ask(device="other").json()["table"] != ask(device="sim").json()["table"]
    put("d", "?device=third")
    register(http, device="other")
    assert ask(device="other").is_success and ask(device="third").is_success
    changed = register(http, device="other", batch=2)
    assert ask(device="other").status_code == 404
    http.delete(f"/agent/targets/{changed}")
    assert ask(device="other").is_success
    assert ask(device="sim", arch=table.space.smallest().to_dict() | {"r": 96}).status_code == 422
    assert (
        http.put("/tables", json=document_of(table) | {"id": "a" * 16, "error": None}).status_code
        == 409
    )


def test_tables_go_out_and_come_back_in_other_formats(http, url, table, tmp_path, monkeypatch):
    Client(url).upload(table)
    assert http.get(f"/tables/{table.id}").json() == document_of(table)
    assert http.get(f"/tables/{table.id}?format=csv").text.startswith("key,block")
    assert http.get(f"/tables/{table.id}?format=xml").status_code == 422
    with zipfile.ZipFile(io.BytesIO(http.get(f"/tables/{table.id}?format=ofa").content)) as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    assert files.keys() == export_files(table, "ofa").keys()
    imported = http.post("/tables/import?device=copy", json={"space": SPACE, "files": files}).json()
    arch = table.space.sample(1, seed=0)[0]
    assert imported["error"] is None
    assert Client(url).cost("copy")(arch) == pytest.approx(table(arch))

    # Once-for-All's reader fetches the files itself.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tables = ofa_package.ofa("nas.efficiency_predictor")
    with ofa_package.old_yaml():
        reader = tables.MBv3LatencyTable(
            str(tmp_path), f"{url}/tables/{table.id}/{arch.resolution}_lookup_table.yaml"
        )
    subnet = ofa_package.subnet(ofa_package.supernet(SPACE), arch)
    assert reader.predict_network_latency(subnet, arch.resolution) == pytest.approx(table(arch))


def test_status_routes(http, agent, space):
    agent()
    bench(http, [str(space.smallest())])
    assert http.get("/healthz").json() == {"status": "ok"}
    assert SPACE in [each["name"] for each in http.get("/spaces").json()]
    assert 'latlab_device_online{device="sim"} 1.0' in http.get("/metrics").text
    paths = http.get("/openapi.json").json()["paths"]
    assert all(operation["description"] for path in paths.values() for operation in path.values())
    assert http.get("/docs").is_success


def test_a_model_that_an_open_job_names_can_be_spared(http):
    register(http)
    model = http.put("/models", content=models.residual().SerializeToString()).json()["id"]
    job = http.post("/benchmark", json={"model": model}).json()["id"]
    http.delete(f"/models/{model}?unless_needed=true")
    assert http.get(f"/models/{model}").is_success
    http.delete(f"/jobs/{job}")
    http.delete(f"/models/{model}?unless_needed=true")
    assert http.get(f"/models/{model}").status_code == 404


def test_a_build_has_no_budget_until_its_pilot_round_is_over(http, agent):
    register(http)
    path = f"/jobs/{http.post('/tables', json={'space': SPACE, 'seconds': 1}).json()['id']}"
    until(lambda: http.get(path).json()["total"])
    assert http.get(path).json()["budget_s"] is None
    agent()
    done = http.get(f"{path}?wait=60").json()
    assert done["budget_s"] == pytest.approx(done["spent_s"], rel=0.3)
