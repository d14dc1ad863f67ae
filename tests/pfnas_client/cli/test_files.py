"""The commands replace only their own earlier output, and delete only what they stored."""

import os
import re
import stat
from pathlib import Path

import onnx
import pytest

from latency_tables import get_space, load_table
from latency_tables.errors import NotFoundError
from pfnas_client.cli.connecting import open_server
from pfnas_client.embedded import local_device
from pfnas_client.home import home
from tests.support import models
from tests.support.commands import write_measurements
from tests.support.processes import latlab

FIT = "fit own.yaml m.csv --column ms"
IMPORT = "import ofa-mbv3-w1.2 ofa"
MODEL = "model own.yaml winner.json"


@pytest.fixture
def inputs(device):
    write_measurements("m.csv")
    latlab("export", "t.json", "--format", "ofa", "-o", "ofa")
    Path("winner.json").write_text(f'["{get_space("own.yaml").smallest()}"]')
    Path("time.sh").write_text("echo 5")


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("build own.yaml --seconds 1 -o", "x.json"),
        (f"{FIT} -o", "x.json"),
        (f"{FIT} -o fit.json --report", "x.png"),
        (f"{IMPORT} -o", "x.json"),
        (f"{MODEL} -o", "x.onnx"),
        ("export t.json --format json -o", "x.json"),
        ("export t.json --format csv -o", "x.csv"),
        ("export t.json --format nsganetv2 -o", "x.yaml"),
        ("export t.json --format picture -o", "x.svg"),
    ],
)
def test_a_users_file_is_replaced_only_with_force(inputs, device, command, name):
    path = Path(name)
    path.write_text("my notes")
    path.chmod(0o600)
    assert "--force" in latlab(*command.split(), name, status=2).stderr
    assert path.read_text() == "my notes" and device.visits == 0

    latlab(*command.split(), name, "--force")
    assert path.read_bytes() != b"my notes" and mode_of(path) == 0o600
    latlab(*command.split(), name)  # Now it is the command's own earlier output.


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (FIT, "own.yaml"),
        (FIT, "m.csv"),
        (IMPORT, "ofa/160_lookup_table.yaml"),
        (MODEL, "winner.json"),
        ("build own.yaml+relu=gelu", "own.yaml"),
        ("build t.json", "t.json"),
        ("export t.json --format json", "t.json"),
    ],
)
def test_not_even_force_replaces_an_input(inputs, command, name):
    before = Path(name).read_bytes()
    assert "the input" in latlab(*command.split(), "-o", name, "--force", status=2).stderr
    assert Path(name).read_bytes() == before


def test_a_models_external_data_and_a_commands_script_are_inputs_too(inputs):
    models.save(models.residual(), "m.onnx")
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="m.data")
    cover = ["build", "ops", "--cover", "m.onnx", "-o", "m.data"]
    timed = ["build", "own.yaml", "--runtime", "command", "--command", "sh time.sh {model}"]
    for command in (cover, [*timed, "-o", "time.sh"]):
        assert "the input" in latlab(*command, "--force", status=2).stderr


def test_a_fit_replaces_neither_a_measured_table_nor_the_database(inputs):
    assert "not a fitted" in latlab(*FIT.split(), "-o", "t.json", status=2).stderr
    latlab("tables")
    refused = latlab(*FIT.split(), "-o", home() / "latlab.db", "--force", status=2)
    assert "is a database" in refused.stderr


def test_an_export_into_a_folder_writes_all_of_its_files_or_none():
    Path("measured").mkdir()
    Path("measured/224_lookup_table.yaml").write_text("my: {mean: 1.0}")
    latlab("export", "t.json", "--format", "ofa", "-o", "measured", status=2)
    assert [path.name for path in Path("measured").iterdir()] == ["224_lookup_table.yaml"]


def test_a_built_table_that_cannot_be_written_is_not_lost(device):
    def take_the_name(network):
        Path("late.json").write_text("written during the build")
        return False

    device.fails = take_the_name
    failed = latlab("build", "own.yaml", "-o", "late.json", "--seconds", 1, status=2)
    advice = re.search("`latlab (export .*)`", failed.stderr)[1]
    latlab(*advice.replace("FILE", "saved.json").split())
    assert load_table("saved.json").source.kind == "build"


def test_measuring_here_deletes_only_the_models_that_nobody_else_stored_or_needs(device):
    for name, model in (("stored", models.residual()), ("new", models.tagger())):
        models.save(model, f"{name}.onnx")
    latlab("model", "own.yaml", get_space("own.yaml").smallest(), "-o", "queued.onnx")
    with open_server(None) as lab:
        stored = lab.upload_model("stored.onnx")
        with local_device() as client:
            ids = [client.upload_model(f"{name}.onnx") for name in ("stored", "new", "queued")]
            lab._server.post("/benchmark", {"model": ids[2], "device": "local"})
        for kept in (stored, ids[2]):
            assert lab._server.ask("GET", f"/models/{kept}")["id"] == kept
        with pytest.raises(NotFoundError):
            lab._server.ask("GET", f"/models/{ids[1]}")


@pytest.mark.parametrize(("before", "after"), [(None, 0o700), (0o755, 0o700), (0o1777, 0o1777)])
def test_the_home_is_closed_to_other_users_unless_it_is_everyones(before, after):
    folder = Path(os.environ["LATLAB_HOME"])
    if before:
        folder.mkdir()
        folder.chmod(before)
    latlab("tables")
    assert mode_of(folder) == after
