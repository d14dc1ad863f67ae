import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from latency_tables import get_space, load_table, save_table
from pfnas_client import Client
from profiler_server.lab import Options
from profiler_server.serving import running
from tests.support import simulated
from tests.support.processes import latlab, latlab_json, started, until
from tests.support.tables import document_of, results_of

SMALL = "fbnet-cifar100"
ARCH = str(get_space("ofa-mbv3-w1.2").smallest())


@pytest.fixture
def path(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_table(table, "t.json")
    return "t.json"


def stored_visits():
    with (
        suppress(sqlite3.Error),
        closing(
            sqlite3.connect(f"file:{os.environ['LATLAB_HOME']}/latlab.db?mode=ro", uri=True)
        ) as db,
    ):
        return db.execute("SELECT count(*) FROM measurements").fetchone()[0]
    return 0


def test_a_build_stops_cleanly_resumes_and_is_then_measured_afresh(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    command = ["build", SMALL, "-o", out / "t.json", "--seconds", 5]
    with started(*command, stderr=subprocess.PIPE) as process:
        until(lambda: stored_visits() > 50)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in process.stderr.read()
    assert children and not any(child.is_running() for child in children)
    assert list(out.iterdir()) == []

    resumed = latlab(*command, "--report", out / "t.png")
    assert "Resuming" in resumed.stderr and "a line through MACs" in resumed.stdout
    assert (out / "t.png").read_bytes().startswith(b"\x89PNG")
    first, visits = load_table(out / "t.json"), stored_visits()
    again = latlab_json(*command[:-1], 1)
    assert again["id"] != first.id and stored_visits() > visits
    assert [table["id"] for table in latlab_json("tables")] == [again["id"], first.id]
    assert latlab_json("devices")[0]["target"]["runtime"] == "onnxruntime"

    assert latlab_json("check", first.id, "--tolerance", 200)["holds"]
    slow = document_of(first)
    for row in slow["rows"]:
        row["ms"] *= 3
    (out / "slow.json").write_text(json.dumps(slow))
    assert "does not hold" in latlab("check", out / "slow.json", status=1).stdout


def test_serve_agent_and_a_remote_bench(tmp_path, path, table):
    arch = str(get_space(SMALL).smallest())
    with started("serve", "--port", 0, "--db", tmp_path / "lab.db") as server:
        remote = ["--server", server.stdout.readline().strip()]
        with started("agent", *remote, "--name", "i5", "--batch", 2) as agent:
            assert "batch 2" in agent.stdout.readline()
            results = latlab_json(
                "bench", SMALL, arch, arch, *remote, "--device", "i5", "--batch", 2
            )
            assert [(r["arch"], r["source"], r["cached"]) for r in results] == [
                (arch, "measured", False)
            ] * 2
            assert "batch 2" in latlab("bench", SMALL, arch, *remote, "--batch", 3, status=2).stderr
        latlab("upload", path, *remote)
        assert latlab_json("predict", table.id, ARCH, *remote)[0]["latency_ms"] == pytest.approx(
            table(ARCH)
        )
    assert (agent.returncode, server.returncode) == (0, 0)


def test_predict_count_and_sample_keep_the_order_of_their_input(path, table, tmp_path):
    (tmp_path / "archs.txt").write_text(
        latlab("sample", table.space.name, "-n", 70, "--seed", 1).stdout
    )
    archs = [table.space.parse(ARCH), *table.space.sample(70, seed=1)]
    assert latlab_json("predict", path, ARCH, "--file", "archs.txt") == results_of(table, archs)
    counts = latlab_json("count", table.space.name, ARCH, "--file", "archs.txt")
    assert counts == [{"arch": str(arch)} | arch.counts._asdict() for arch in archs]


def test_export_import_fit_and_model(path, table, tmp_path):
    name, archs = table.space.name, table.space.sample(30, seed=0)
    assert len(latlab_json("export", path, "--format", "ofa", "-o", "ofa")["files"]) == 5
    assert "no measured error" in latlab("import", name, "ofa", "-o", "back.json").stdout
    assert load_table("back.json")(ARCH) == pytest.approx(table(ARCH))
    latlab("export", "back.json", "--format", "picture", "-o", "back.svg")

    rows = [
        {"arch": str(a), "latency_ms": ms}
        for a, ms in zip(archs, simulated.truth(archs), strict=True)
    ]
    (tmp_path / "m.json").write_text(json.dumps(rows))
    assert (
        latlab_json("fit", name, "m.json", "--column", "latency_ms", "-o", "fit.json")["error"][
            "nets"
        ]
        == 30
    )
    for file, mark in (("n.onnx", b"latlab"), ("n.tflite", b"TFL3")):
        latlab("model", name, ARCH, "-o", file)
        assert mark in (tmp_path / file).read_bytes()[:20]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build mbv9 -o x.json", "ofa-mbv3-w1.2"),
        ("build fbnet -o nowhere/x.json", "no folder nowhere"),
        ("build fbnet -o x.json --report x.doc", "png"),
        ("build fbnet -o x.json --resolutions big", "FROM:TO:STEP"),
        ("build fbnet -o x.json --device pixel1", "needs --server"),
        ("build fbnet -o x.json --server lab:8000", "looks like http://"),
        ("build fbnet -o x.json --seconds 0", "seconds"),
        (f"predict t.json {ARCH.replace('@160', '@100')}", "covers 160, 176"),
        ("predict t.json", "give an arch"),
        ("predict absent.json x", "cannot read absent.json"),
        ("export t.json --format csv -o t.json", "overwrite"),
        (f"model ofa-mbv3-w1.2 {ARCH} -o n.pt", "onnx, tflite"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(path, arguments, message):
    assert message in latlab(*arguments.split(), status=2).stderr


def test_help_imports_nothing_heavy():
    code = "import sys, pfnas_client.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "httpx", "pydantic", "rich"} & set(loaded)


def test_a_servers_table_is_found_by_its_device_and_a_search_notices_an_edited_score(path, table):
    Path("score.py").write_text("def of(arch):\n    return sum(arch['d'])\n")
    with running("lab.db", Options()) as url:
        Client(url).upload(table, "i5")
        on = [table.space.name, "--server", url, "--device", "i5"]
        assert latlab_json("predict", *on, ARCH)[0]["latency_ms"] == pytest.approx(table(ARCH))
        search = [
            "search",
            "cnas",
            *on,
            "--max-latency",
            30,
            "--accuracy",
            "score.py:of",
            "-o",
            "c",
        ]
        assert latlab_json(*search, "--evaluations", 4)[0]["high_ms"] <= 30
        Path("score.py").write_text("def of(arch):\n    return sum(arch['ks'])\n")
        assert "was edited" in latlab(*search, "--evaluations", 6, status=2).stderr
