import subprocess
import sys
import time
from pathlib import Path

import pytest

from latency_tables.base.typed_json import to_json
from latency_tables.errors import InputError, LatlabError
from latency_tables.protocol.messages import PROTOCOL
from latency_tables.tables.file import table_bytes
from pfnas_client import Client
from pfnas_client.embedded import private_server
from profiler_server import serving, tokens
from profiler_server.storage.database import Database
from tests.support import models, simulated
from tests.support.processes import until
from tests.support.tables import document_of


def registration(device):
    return {"protocol": PROTOCOL, "target": to_json(simulated.target()) | {"device": device}}


def test_off_loopback_it_will_not_start_without_tokens(location, monkeypatch):
    monkeypatch.setattr(serving, "_listen", pytest.fail)
    with pytest.raises(InputError, match="needs tokens"):
        serving.serve(location, "0.0.0.0", 0, 30, print)


def test_tokens_keep_callers_to_their_roles_and_can_be_revoked(location, http, url, space, caplog):
    caplog.set_level("DEBUG", "latlab")
    database = Database(location)
    with database.write() as db:
        made = {
            name: tokens.create(db, name, device, time.time())
            for name, device in [("me", None), ("a", "a"), ("b", "b")]
        }
    as_ = {name: {"Authorization": f"Bearer {token}"} for name, token in made.items()}
    until(lambda: http.get("/devices").status_code == 401)
    assert http.get("/healthz").is_success and http.get("/").is_success
    assert http.get("/metrics", headers={"Authorization": "Bearer guess"}).status_code == 401
    assert http.get("/devices", headers=as_["a"]).status_code == 403
    for caller, status in [("me", 403), ("b", 403), ("a", 200)]:
        response = http.post("/agent/targets", json=registration("a"), headers=as_[caller])
        assert response.status_code == status

    http.post(
        "/benchmark", json={"space": space.name, "arch": str(space.smallest())}, headers=as_["me"]
    )
    wanted = {"target": response.json()["target"]}
    assert http.post("/agent/leases", json=wanted, headers=as_["b"]).status_code == 403
    lease = http.post("/agent/leases", json=wanted, headers=as_["a"]).json()
    for caller, status in [("me", 403), ("b", 403), ("a", 204)]:
        path = f"/agent/leases/{lease['token']}"
        assert http.post(f"{path}/heartbeat", headers=as_[caller]).status_code == status
        assert (
            http.post(f"{path}/report", json={"outcomes": []}, headers=as_[caller]).status_code
            == status
        )

    assert Client(url, made["me"]).devices()
    with database.write() as db:
        for name in made:
            tokens.revoke(db, name, time.time())
    until(lambda: http.get("/devices", headers=as_["me"]).status_code == 401)
    assert http.get("/devices").status_code == 401
    stored = b"".join(path.read_bytes() for path in Path(location).parent.glob("lab.db*"))
    assert not any(token.encode() in stored or token in caplog.text for token in made.values())


def test_a_private_server_is_closed_to_other_users_of_the_machine():
    with private_server() as (url, token):
        assert Client(url, token).tables() == []
        with pytest.raises(LatlabError, match="needs a valid token"):
            Client(url).tables()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Host": "other.example:8000"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_a_page_from_another_site_cannot_drive_it(http, url, headers):
    assert http.post("/agent/targets", json=registration("a"), headers=headers).status_code == 403
    assert http.get("/devices", headers={"Origin": url}).json() == []


@pytest.mark.parametrize("name", ["<script>", "=cmd()", "-x", "a b", "a\n", "x" * 65])
def test_a_device_name_that_is_not_plain_is_refused(http, table, name):
    assert http.post("/agent/targets", json=registration(name)).status_code == 422
    assert (
        http.put("/tables", params={"device": name}, content=table_bytes(table)).status_code == 422
    )
    assert (
        http.put(
            "/tables",
            json=document_of(table) | {"target": to_json(table.target) | {"device": name}},
        ).status_code
        == 422
    )


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(http, url, table, tmp_path):
    http.put("/tables", content=table_bytes(table))
    http.post("/agent/targets", json=registration("sim"))
    # Long polls would only make it wait.
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"query.wait" = 0\n')
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
    command += [
        "--checks=not_a_server_error",
        "--max-examples=25",
        "--seed=1",
        "--phases=coverage,fuzzing",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout[-6000:]
    assert 'status="500"' not in http.get("/metrics").text


def test_an_agent_downloads_only_what_an_open_job_of_its_device_names(location, http, url):
    with Database(location).write() as db:
        made = {name: tokens.create(db, name, name, time.time()) for name in "ab"}
        client = Client(url, tokens.create(db, "me", None, time.time()))
        made["me"] = tokens.create(db, "me-too", None, time.time())
    headers = {name: {"Authorization": f"Bearer {token}"} for name, token in made.items()}
    until(lambda: http.get("/devices").status_code == 401)
    for device in "ab":
        http.post("/agent/targets", json=registration(device), headers=headers[device])
    model = client.upload_model(models.residual().SerializeToString())

    def statuses():
        path = f"/agent/models/{model}"
        return [http.get(path, headers=headers[device]).status_code for device in "ab"]

    assert statuses() == [403, 403]
    job = http.post("/benchmark", json={"device": "a", "model": model}, headers=headers["me"])
    assert statuses() == [200, 403]
    client.cancel(job.json()["id"])
    assert statuses() == [403, 403]
