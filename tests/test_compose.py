"""docker-compose.yml, with each service's command and environment run as a local process."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from pfnas_client import Client
from tests.support.phone import SERIAL, Phone
from tests.support.postgres import free_port
from tests.support.processes import LATLAB, latlab, started

FILE = Path(__file__).parents[1] / "docker-compose.yml"


def configured(**variables):
    program = shutil.which("docker-compose") or pytest.skip("docker-compose is not installed")
    command = [
        program,
        "-f",
        FILE,
        "--env-file",
        os.devnull,
        "--profile",
        "*",
        "config",
        "--format",
        "json",
    ]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_there_is_no_default_password_and_no_open_port():
    assert "POSTGRES_PASSWORD" in configured().stderr
    services = json.loads(configured(POSTGRES_PASSWORD="x").stdout)["services"]
    assert {name: s.get("profiles") for name, s in services.items()} == {
        "db": None, "server": None, "cpu": None, "cuda": ["cuda"], "android": ["android"],
    }  # fmt: skip
    assert [port["host_ip"] for s in services.values() for port in s.get("ports", [])] == [
        "127.0.0.1"
    ]


def test_the_services_commands_make_a_working_lab(postgres, tmp_path):
    postgres.new_database("latlab")
    phone, port = Phone(tmp_path / "phone"), str(free_port())
    places = {
        "0.0.0.0": "127.0.0.1",
        "@db:5432": f"@127.0.0.1:{postgres.port}",
        "//server:": "//127.0.0.1:",
        "/opt/benchmark_model": str(phone.benchmark_model),
    }  # fmt: skip
    variables = {"POSTGRES_PASSWORD": postgres.password, "PHONE_SERIAL": SERIAL}

    def service(name):
        text = (
            configured(**variables)
            .stdout.replace(":8000", f":{port}")
            .replace('"8000"', f'"{port}"')
        )
        for inside, here in places.items():
            text = text.replace(inside, here)
        found = json.loads(text)["services"][name]
        path = {"PATH": f"{phone.root / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        return found, {"env": os.environ | path | found["environment"]}

    server, how = service("server")
    token = latlab("token", "create", "me", **how).stdout.strip()
    for name in ("cpu", "gpu", "phone"):
        variables[f"{name.upper()}_TOKEN"] = latlab(
            "token", "create", name, "--device", name, **how
        ).stdout.strip()
    with ExitStack() as stack:
        url = stack.enter_context(started(*server["command"], **how)).stdout.readline().strip()
        subprocess.run([sys.executable, *server["healthcheck"]["test"][2:]], check=True, env={})
        for name in ("cpu", "android"):
            agent, how = service(name)
            assert stack.enter_context(started(*agent["command"], **how)).stdout.readline()
        for device in ("cpu", "phone"):
            (result,) = Client(url, token).benchmark(
                "fbnet-cifar100", [",".join(["k3_e1"] * 22)], device, visits=1
            )
            assert result["latency_ms"] > 0
        agent, how = service("cuda")
        how["env"]["CUDA_VISIBLE_DEVICES"] = ""
        refused = subprocess.run(
            [*LATLAB, *agent["command"]], capture_output=True, text=True, **how
        )
        assert "finds no GPU" in refused.stderr
