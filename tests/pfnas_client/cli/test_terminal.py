"""What reaches the terminal is harmless, and a terminal or a disk that fails gets a message."""

import errno
import io
import logging
import os
import re
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import onnx
import pytest

from latency_tables.errors import LatlabError
from latency_tables.protocol.connection import connection
from pfnas_client import Client, cli
from pfnas_client.cli import terminal
from pfnas_client.cli.output import aligned, progress_bar
from pfnas_client.home import home
from tests.support import models
from tests.support.commands import ARCH
from tests.support.postgres import free_port
from tests.support.processes import LATLAB, latlab

HOSTILE = "\x1b]0;title\x07\x1b[2J\r\x9b\u202e"
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def assert_spelled_out(text):
    assert "\\x1b" in text and not CONTROL.search(text)


def test_names_of_files_and_nodes_are_spelled_out_in_results_and_errors():
    assert_spelled_out(latlab("export", "t.json", "--format", "csv", "-o", HOSTILE).stdout)
    assert_spelled_out(latlab("predict", f"{HOSTILE}.json", ARCH, status=2).stderr)
    assert_spelled_out(latlab("sample", "fbnet", f"--{HOSTILE}", status=2).stderr)
    assert aligned([{"name": "one\nline"}], ["name"]) == "name\none\\nline"

    models.save(models.residual(), "m.onnx")
    graph = onnx.load("m.onnx")
    for node in graph.graph.node:
        node.name += HOSTILE
    Path("m.onnx").write_bytes(graph.SerializeToString())
    assert_spelled_out(latlab("bench", "m.onnx", "--per-op", "--visits", 1).stdout)


def test_a_devices_error_is_spelled_out(device):
    def fail(network):
        raise LatlabError(HOSTILE)

    device.fails = fail
    assert_spelled_out(latlab("bench", "ofa-mbv3-w1.2", ARCH, status=2).stderr)


def test_logs_and_progress_pass_through_the_same_guard():
    screen = io.StringIO()
    screen.isatty = lambda: True
    with redirect_stderr(screen), terminal.guarded([]), progress_bar("Measuring") as show:
        show(0.5, f"waiting: {HOSTILE}")
        record = logging.makeLogRecord({"msg": f"{HOSTILE} at http://me:hunter2@lab/"})
        logging.StreamHandler().emit(record)
    progress, erasing, logged = screen.getvalue().split("\r")
    assert erasing == " " * len(progress) and "http://me:***@lab/" in logged
    assert_spelled_out(progress)
    assert_spelled_out(logged)


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@127.0.0.1:PORT",
        "http://me:hun@ter2@127.0.0.1:PORT",
        "http://me:12/hunter2@127.0.0.1:PORT",
        "http://me:hunter2@127.0.0.1:port",
        "htp://me:hunter2@127.0.0.1",
        "http:/me:hunter2@127.0.0.1",
        "me:hunter2@127.0.0.1",
    ],
)
def test_a_servers_password_is_in_no_error(url):
    url = url.replace("PORT", str(free_port()))
    with pytest.raises(LatlabError, match="127.0.0.1") as raised:
        Client(url).tables()
    assert "ter2" not in str(raised.value)
    assert "ter2" not in latlab("tables", "--server", url, status=2).stderr


def test_a_servers_password_still_reaches_its_proxy():
    arguments = connection("https://me:a%40b@lab.example:8443/latlab", None)
    assert arguments["base_url"] == "https://lab.example:8443/latlab"
    assert arguments["auth"] == ("me", "a@b")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:PORT/lab",
        "postgresql://me@127.0.0.1:PORT/lab?password=hunter2",
        "postgresql://me:hun@ter2@127.0.0.1:PORT/lab",
        "postgresql:/me:hunter2@127.0.0.1/lab",
        "me:hunter2@127.0.0.1/lab",
    ],
)
def test_a_databases_password_is_in_no_error(url, monkeypatch):
    url = url.replace("PORT", str(free_port()))
    assert "ter2" not in latlab("token", "list", f"--db={url}", status=2).stderr
    monkeypatch.setenv("LATLAB_DB", url)
    assert "ter2" not in latlab("token", "list", status=2).stderr


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_help_and_results_survive_a_narrow_encoding(encoding):
    commands = [[command.name, "--help"] for command in cli.app.registered_commands]
    commands += [["search", name, "--help"] for name in ("pfnas", "cnas", "ask")]
    commands.append(["export", "t.json", "--format", "csv", "-o", "Φµ°.csv"])
    stdout = io.TextIOWrapper(io.BytesIO(), encoding)
    with redirect_stdout(stdout):
        assert {cli.run(command) for command in commands} == {0}
    assert b"Wrote \\u03a6" in stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("command", "reason"),
    [("--help >/dev/full", "No space left on device"), ("--version >&-", "it is closed")],
)
def test_a_full_or_closed_stdout_is_an_error(command, reason):
    line = f"{subprocess.list2cmdline(LATLAB)} {command}"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert done.stderr == f"latlab: cannot write to standard output: {reason}\n"
    assert done.returncode == 2


def test_a_pipe_that_nobody_reads_ends_the_command_in_silence():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*LATLAB, "--version"], stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


def test_a_result_that_is_cut_short_is_an_error_even_without_buffering():
    command = subprocess.list2cmdline([*LATLAB, "sample", "fbnet", "-n", "100"])
    line = f"ulimit -f 1; PYTHONUNBUFFERED=1 {command} >archs"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert done.returncode == 2 and "cannot write to standard output" in done.stderr


def test_any_failure_of_the_system_gets_a_message():
    full = OSError(errno.ENOSPC, "No space left on device", "/tmp/latlab-x")
    with mock.patch("pfnas_client.cli.archs.open_space", side_effect=full):
        failed = latlab("sample", "fbnet", status=2)
    assert failed.stderr == "latlab: /tmp/latlab-x: No space left on device\n"


def test_a_corrupt_database_gets_a_message(table):
    latlab("upload", "t.json")
    database, page_bytes = home() / "latlab.db", 4096
    content = database.read_bytes()
    database.write_bytes(content[: 3 * page_bytes].ljust(len(content), b"\xff"))
    for command in (["tables"], ["token", "list"], ["predict", table.id, ARCH]):
        assert "damaged" in latlab(*command, status=2).stderr
