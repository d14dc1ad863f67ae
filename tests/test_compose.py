"""Checks docker-compose.yml, and runs each service's command and environment as a local process."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from pfnas_client import Client
from tests.support.phone import SERIAL, Phone
from tests.support.postgres import free_port
from tests.support.processes import latlab, started

FILE = Path(__file__).parents[1] / "docker-compose.yml"


def configured(**variables):
    """Runs `docker-compose config` with these variables, and no others."""
    program = shutil.which("docker-compose") or pytest.skip("docker-compose is not installed")
    options = ["-f", FILE, "--env-file", os.devnull, "--profile", "*"]
    command = [program, *options, "config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_there_is_no_default_password_and_no_open_port():
    assert "POSTGRES_PASSWORD" in configured().stderr
    services = json.loads(configured(POSTGRES_PASSWORD="x").stdout)["services"]
    assert {name: service.get("profiles") for name, service in services.items()} == {
        "db": None,
        "server": None,
        "cpu": None,
        "cuda": ["cuda"],
        "android": ["android"],
    }
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"]


@pytest.mark.slow
def test_the_services_commands_make_a_working_lab(postgres, tmp_path):
    postgres.new_database("latlab")
    phone, port = Phone(tmp_path / "phone"), free_port()
    local_by_container_text = {
        ":8000": f":{port}",
        '"8000"': f'"{port}"',
        "0.0.0.0": "127.0.0.1",
        "@db:5432": f"@127.0.0.1:{postgres.port}",
        "//server:": "//127.0.0.1:",
        "/opt/benchmark_model": str(phone.benchmark_model),
    }
    variables = {"POSTGRES_PASSWORD": postgres.password, "PHONE_SERIAL": SERIAL}

    def service(name):
        """Returns a service's definition, and the environment that runs it on this machine."""
        text = configured(**variables).stdout
        for in_container, local in local_by_container_text.items():
            text = text.replace(in_container, local)
        definition = json.loads(text)["services"][name]
        path = {"PATH": f"{phone.root / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        return definition, os.environ | path | definition["environment"]

    server, server_environment = service("server")
    with mock.patch.dict(os.environ, server_environment):  # The server has never run yet.
        token = latlab("token", "create", "me").stdout.strip()
        for name in ("cpu", "gpu", "phone"):
            made = latlab("token", "create", name, "--device", name)
            variables[f"{name.upper()}_TOKEN"] = made.stdout.strip()

    with ExitStack() as stack:
        process = stack.enter_context(started(*server["command"], env=server_environment))
        client = stack.enter_context(Client(process.stdout.readline().strip(), token))
        subprocess.run([sys.executable, *server["healthcheck"]["test"][2:]], check=True, env={})
        for name, device in (("cpu", "cpu"), ("android", "phone")):
            agent, environment = service(name)
            process = stack.enter_context(started(*agent["command"], env=environment))
            assert process.stdout.readline()
            arch = ",".join(["k3_e1"] * 22)
            (result,) = client.benchmark("fbnet-cifar100", [arch], device, visits=1)
            assert result["latency_ms"] > 0

        agent, environment = service("cuda")
        environment["CUDA_VISIBLE_DEVICES"] = ""
        assert "finds no GPU" in latlab(*agent["command"], env=environment, status=2).stderr
