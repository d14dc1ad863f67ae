import hashlib
import json

import psutil
import pytest

from device_agents.runtimes.benchmark_model import read_transcript
from device_agents.runtimes.phone_state import read_state
from latency_tables import get_space, load_table
from latency_tables.errors import DeviceUnavailableError, MeasurementError
from latency_tables.protocol.messages import NetworkItem
from tests.device_agents.test_runtimes import BLOCK
from tests.support.processes import latlab


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        ("01", {"runs": 15, "mean_us": 66767.6, "median_us": None}),
        ("02", {"profiled_ops": 31, "mean_us": 79760.9, "runs": None}),
        ("03", {"runs": 50, "mean_us": 119375, "median_us": None, "delegated": {"gpu": True}}),
        ("04", {"runs": 1000, "median_us": 51891, "mean_us": 63743.2, "max_us": 686105}),
        ("06", {"runs": 1000, "median_us": 1373, "mean_us": 1379.64}),
    ],
)
def test_published_transcripts_are_read_as_their_source_says(data, number, expected):
    log = next((data / "benchmark_model").glob(f"{number}_*")).read_text()
    assert {name: getattr(read_transcript(log), name) for name in expected} == expected
    with pytest.raises(MeasurementError):
        read_transcript(log[:200])


def test_the_published_failure_gives_no_timing(data):
    with pytest.raises(MeasurementError, match="failed"):
        read_transcript((data / "benchmark_model/05_classic_recent_failure.txt").read_text())


@pytest.mark.parametrize(
    ("fault", "message", "log"),
    [
        ("empty", "ends before its summary", "(empty)"),
        ("cut", "ends before its summary", "count=5"),
        ("failed", "exit status 1", "Benchmarking failed"),
        ("flag", "ignored a flag", "Unconsumed"),
        ("undelegated", "took no ops", "STARTING"),
    ],
)
def test_doubtful_output_fails_the_item_with_the_raw_log(measurer, phone, fault, message, log):
    device = measurer(**phone.settings)
    device.start()
    phone.set(fault=fault)
    outcome = device.measure(BLOCK)
    assert outcome.visit is None and message in outcome.error and log in outcome.error


def test_a_hung_run_is_ended_on_the_phone(measurer, phone):
    device = measurer(timeout=5, **phone.settings)
    device.start()
    phone.set(fault="hang")
    assert "no result" in device.measure(BLOCK).error
    folders = [
        p.info["cwd"]
        for p in psutil.process_iter(["cwd", "cmdline"])
        if "--graph=model.tflite" in (p.info["cmdline"] or [])
    ]
    assert str(phone.root / "tmp/latlab") not in folders


def test_a_hot_or_unplugged_phone_is_waited_for_and_no_item_fails(measurer, phone):
    device = measurer(**phone.settings)
    device.start()
    phone.set(temperature="451")
    with pytest.raises(DeviceUnavailableError, match="45.1 °C"):
        device.measure(BLOCK)
    phone.set(temperature="310", unplug="")
    with pytest.raises(DeviceUnavailableError, match="offline"):
        device.measure(BLOCK)
    phone.set(state="unauthorized")
    with pytest.raises(DeviceUnavailableError, match="accept the debugging prompt"):
        device.measure(BLOCK)
    phone.set(state="device")
    assert device.measure(BLOCK).visit.conditions["battery_celsius"] == 31


def test_cores_threads_and_the_binarys_hash_are_applied_and_pushes_are_small(measurer, phone):
    device = measurer(cores=[2, 3], threads=2, **phone.settings)
    largest = get_space("ofa-mbv3-w1.2").largest().network()
    assert device.measure(NetworkItem(id=1, network=largest.describe())).visit
    assert phone.get("mask") == "c" and "--num_threads=2" in phone.get("flags")
    sha256 = hashlib.sha256(phone.benchmark_model.read_bytes()).hexdigest()
    assert device.target.details["benchmark_model_sha256"] == sha256
    assert int(phone.get("pushed").split()[-1]) < largest.counts.params * 4 / 10


def test_cached_temperatures_are_not_taken_for_current_ones():
    dump = (
        "Thermal Status: 1\nCached temperatures:\n Temperature{mValue=90.0, mType=0, mName=cpu}\n"
        "Current temperatures from HAL:\n Temperature{mValue=41.5, mType=0, mName=cpu}\n"
    )
    assert read_state(dump) == {"thermal_status": 1, "cpu_celsius": 41.5}


def test_a_full_table_is_built_through_adb(phone, tmp_path):
    options = [part for k, v in phone.settings.items() for part in (f"--{k.replace('_', '-')}", v)]
    latlab("build", "fbnet-cifar100", "-o", tmp_path / "t.json", "--seconds", 15, *options)
    table = load_table(tmp_path / "t.json")
    stored = json.loads((tmp_path / "t.json").read_text())
    assert stored["target"]["hardware"] == "Pixel" and stored["error"]["nets"] >= 8
    assert table(table.space.largest()) > table(table.space.smallest()) > 0
