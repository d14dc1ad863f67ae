"""The command line's options derive from what the runtimes declare."""

import pytest
import typer
from typer.testing import CliRunner

from latency_tables.base.typed_json import from_json
from latency_tables.errors import InputError
from latency_tables.lowering.model_file import model_bytes
from latency_tables.protocol.released import upgrade_target
from latency_tables.protocol.target import Target
from pfnas_client.cli.target_options import settings_for, settings_like, with_settings
from tests.device_agents.items import BLOCK_NETWORK


def test_a_command_gets_the_options_that_were_given_with_their_declared_types():
    app, received = typer.Typer(rich_markup_mode=None), []

    @app.command()
    @with_settings
    def command(settings: dict) -> None:
        received.append(settings)

    words = "--runtime tflite --cores 2-3 --threads 2 --max-temperature 40.5 --tf32"
    CliRunner().invoke(app, words.split())
    assert received == [
        {"runtime": "tflite", "cores": [2, 3], "threads": 2, "max_temperature": 40.5, "tf32": True}
    ]
    help_text = " ".join(CliRunner().invoke(app, ["--help"]).output.split())
    assert "openvino" in help_text and "For torch: cpu, cuda or cuda:N. Default: cpu." in help_text


@pytest.fixture
def tflite_file(tmp_path):
    (tmp_path / "net.tflite").write_bytes(model_bytes(BLOCK_NETWORK, "tflite"))
    return tmp_path / "net.tflite"


def test_a_models_format_chooses_the_runtime_or_the_format_of_the_given_one(tflite_file):
    assert settings_for([tflite_file], {}, remote=False) == {"runtime": "tflite"}
    assert settings_for([tflite_file], {}, remote=True) == {}
    chosen = settings_for([tflite_file], {"runtime": "openvino"}, remote=False)
    assert chosen == {"runtime": "openvino", "model_format": "tflite"}


def test_a_model_file_takes_only_a_precision_that_its_runtime_can_cast_it_to(tflite_file):
    on_phone = {"adb": "123", "delegate": "gpu", "precision": "fp16"}
    assert settings_for([tflite_file], on_phone, remote=False)["precision"] == "fp16"
    with pytest.raises(InputError, match="a model file has its own"):
        settings_for([tflite_file], {"delegate": "xnnpack", "precision": "int8"}, remote=False)


def test_a_released_phones_table_asks_for_the_options_that_it_does_not_hold():
    stored = {
        "device": "local",
        "hardware": "Pixel",
        "runtime": "tflite",
        "runtime_version": "benchmark_model 0123",
        "backend": "gpu",
        "threads": 2,
        "batch": 1,
        "precision": "fp16",
        "lowering": 1,
        "details": {"android": "10"},
    }
    target = from_json(Target, upgrade_target(stored), "target")
    with pytest.raises(InputError, match="Pixel: add --adb and --benchmark-model, or --server"):
        settings_like(target, {}, remote=False)
    selecting = {"runtime": "tflite", "threads": 2, "batch": 1, "precision": "fp16"}
    assert settings_like(target, {}, remote=True) == selecting
    given = {"adb": "123", "benchmark_model": "program"}
    assert settings_like(target, given, remote=False) == selecting | {"delegate": "gpu"} | given
