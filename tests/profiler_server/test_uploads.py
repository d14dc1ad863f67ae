"""Users' own models and spaces, through the server."""

import copy
import json
import time
from contextlib import closing

import pytest
from ai_edge_litert import schema_py_generated as schema

from device_agents.measurer import Measurer
from device_agents.settings import Settings
from latency_tables import get_space
from latency_tables.errors import InputError, NotFoundError
from latency_tables.lowering.model_file import model_bytes
from latency_tables.lowering.to_tflite import tflite_file_of
from pfnas_client import Client
from profiler_server import model_reading, uploads
from profiler_server.lab import Options
from profiler_server.routes import bodies
from profiler_server.serving import running
from profiler_server.storage.database import Database
from tests.latency_tables.test_custom_spaces import EXAMPLES, SPEECH
from tests.support import models, simulated
from tests.support.processes import latlab, latlab_json

RESIDUAL = models.residual().SerializeToString()


@pytest.fixture
def real(url):
    with closing(Measurer(Settings(name="cpu"))) as measurer, simulated.working(url, measurer):
        yield Client(url)


def test_a_form_is_measured_and_a_repeat_costs_nothing(http, real):
    def post(**fields):
        return http.post("/benchmark?wait=60", data=fields, files={"model": RESIDUAL}).json()

    first, again = post(visits=2)["results"][0], post(visits=2)["results"][0]
    assert first["shapes"] == {"image": [1, 3, 32, 32]} and first["latency_ms"] > 0
    assert (again["cached"], again["latency_ms"]) == (True, first["latency_ms"])
    other = post(shapes=json.dumps({"image": [2, 3, 32, 32]}), per_op="true")["results"][0]
    assert not other["cached"] and other["kernels"][-1]["shape"] == [2, 10]
    assert "cannot be 1x3x9x9" in post(shapes="1x3x9x9")["detail"]


@pytest.mark.parametrize(
    ("model", "shapes"), [(models.tagger(), {"": [1, 16]}), (models.residual(opset=7), {})]
)
def test_each_node_that_runs_is_in_the_breakdown_of_the_undisturbed_total(real, model, shapes):
    found = real.benchmark_model(model.SerializeToString(), shapes=shapes, visits=2, per_op=True)
    names = {name for kernel in found["kernels"] for name in kernel["nodes"]}
    assert names == {node.name for node in model.graph.node} - {"node_one"}
    assert sum(each["latency_ms"] for each in found["kernels"]) == pytest.approx(
        found["latency_ms"]
    )


def test_nodes_with_no_names_get_some(real):
    model = models.residual()
    for node in model.graph.node:
        node.name = ""
    found = real.benchmark_model(model.SerializeToString(), visits=1, per_op=True)
    assert found["kernels"][0]["nodes"] == ["Conv#0", "Relu#1"]


def test_a_model_that_the_runtime_refuses_or_that_wants_all_memory_fails_alone(real):
    greedy = """(float[1] x) => (float[1] y) {
        size = Constant<value = int64[2] {1000000, 1000000}>()
        vast = Expand(x, size)
        y = ReduceSum(vast)
    }"""
    for body in ("(float[1] x) => (float[1] y) { y = NoSuchOp(x) }", greedy):
        found = real.benchmark_model(models.from_text(body).SerializeToString(), visits=3)
        assert found["latency_ms"] is None and found["error"]
    assert real.benchmark_model(RESIDUAL, visits=1)["latency_ms"] > 0


def test_the_command_packs_external_data_and_keeps_no_copy(tmp_path, http):
    outside = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    path = models.save(models.residual(), tmp_path / "m.onnx", **outside)
    assert "outside file 'weights'" in http.put("/models", content=path.read_bytes()).text
    (tmp_path / "notes.onnx").write_text("hello")
    done = latlab("bench", path, tmp_path / "notes.onnx", "--visits", 1, "--json", status=1)
    good, bad = json.loads(done.stdout)
    assert good["model"] == str(path) and good["latency_ms"] > 0
    assert "neither an ONNX nor a TFLite" in bad["error"]
    with Database(str(tmp_path / "home/latlab.db")).read() as db:
        assert db.exec_driver_sql("SELECT count(*) FROM model_pieces").scalar() == 0


def test_a_tflite_file_chooses_its_runtime_and_takes_a_shape(tmp_path):
    conv = {"block": "conv", "out": {"choice": "w"}, "kernel": 3}
    space = get_space({"resolutions": 16, "choices": {"w": [8]}, "layers": [conv]})
    file = tflite_file_of(space.smallest().network(), 1, "fp32", None, False)
    source: schema.TensorT = file.outline().subgraphs[0].tensors[0]
    source.shapeSignature = [1, -1, -1, 3]
    (path := tmp_path / "m.tflite").write_bytes(file.pack())
    assert "give its size" in latlab("bench", path, status=2).stderr
    (found,) = latlab_json("bench", path, "--shape", "1x20x30x3", "--per-op", "--visits", 1)
    assert [kernel["shape"] for kernel in found["kernels"]] == [[1, 20, 30, 8]]


def test_files_past_a_limit_or_for_another_runtime_are_refused(http, url, agent, monkeypatch):
    agent("sim", batch=4)
    client = Client(url)
    with pytest.raises(InputError, match="the model is tflite, and sim runs onnxruntime"):
        client.benchmark_model(model_bytes(get_space(SPEECH).smallest().network(), "tflite"))
    with pytest.raises(InputError, match="the target is of batch 4"):
        client.benchmark_model(RESIDUAL, shapes={"image": [1, 3, 32, 32]})
    with pytest.raises(InputError, match="cut short"):
        client.upload_model(RESIDUAL[:-100])
    with monkeypatch.context() as patch:
        patch.setattr(model_reading, "MAX_SECONDS", 1e-4)
        assert (
            "over the limit of 0.0001 s"
            in http.put("/models", content=RESIDUAL + b"0\0" * 10**5).text
        )
    with monkeypatch.context() as patch:
        patch.setattr(model_reading, "MAX_MEMORY_BYTES", 100 * 2**20)
        nodes = b"\x0a\x00" * 4_000_000  # each of which takes a hundred bytes once parsed
        swollen = RESIDUAL + b"\x3a\x80\xa4\xe8\x03" + nodes
        assert http.put("/models", content=swollen).status_code == 422
    monkeypatch.setattr(bodies, "MAX_MODEL_BYTES", 1000)
    for body in (b"x" * 10**5, iter([b"x" * 10**5])):
        assert http.put("/models", content=body).status_code == 413


def test_a_model_is_kept_whole_until_a_day_after_its_use(database_url, monkeypatch):
    monkeypatch.setattr(uploads, "_PIECE_BYTES", 1000)
    with running(database_url, Options()) as url:
        model_id = Client(url).upload_model(RESIDUAL)
    kept = uploads.ModelStore(Database(database_url))
    kept.sweep(time.time() + 0.9 * uploads.KEPT_S)
    assert b"".join(kept.pieces(kept.use(model_id))) == RESIDUAL
    kept.sweep(time.time() + 1.1 * uploads.KEPT_S)
    with pytest.raises(NotFoundError):
        kept.use(model_id)


class Counting(simulated.Measurer):
    blocks = 0

    def measure(self, item):
        self.blocks += item.kind == "network" and item.inner
        return super().measure(item)


def test_after_one_choice_is_added_only_its_blocks_are_timed(database_url):
    wider = copy.deepcopy(SPEECH)
    wider["choices"]["act"].append("hswish")
    with running(database_url, Options()) as url, simulated.working(url, Counting()) as device:
        client = Client(url)
        first = client.build(SPEECH, seconds=10)
        plan, device.blocks = client.plan(wider), 0
        second = client.build(wider)
        new = len(second.row_ms) - len(first.row_ms)
        assert sum(row["new"] for row in plan["rows"]) == new and plan["seconds"] < 30
        assert device.blocks == 2 * new  # each is visited twice
        archs = second.space.sample(50, seed=0)
        assert second.predict_many(archs) == pytest.approx(simulated.truth(archs), rel=0.04)
        assert all(row["new"] for row in client.plan(wider)["rows"])  # again means afresh
        assert client.cost(space="speech").id == second.id
        with pytest.raises(InputError, match="is of another version of it"):
            client.cost(space=SPEECH)


def test_a_space_sent_once_is_known_by_name_and_no_path_is_ever_opened(http, url, agent):
    agent()
    client, path = Client(url), str(EXAMPLES / "denoiser.yaml")
    arch = str(get_space(path).smallest())
    assert http.post("/benchmark", json={"space": path, "arch": arch}).status_code == 404
    first = client.benchmark(path, [arch])[0]
    assert client.benchmark("denoiser", [arch])[0]["latency_ms"] == first["latency_ms"]
    assert client.spaces()[-1]["name"] == "denoiser"
    assert latlab_json("bench", "denoiser+relu=gelu", arch, "--server", url)[0]["latency_ms"] > 0


def test_a_space_of_torch_modules_reaches_onnxruntime_only(url, real, agent):
    space = get_space(EXAMPLES / "text_encoder.py")
    assert real.benchmark(space, [space.largest()], visits=1)[0]["latency_ms"] > 0
    agent("phone", runtime="tflite")
    with pytest.raises(InputError, match="measured as fp32 ONNX; phone runs tflite"):
        real.build(space, "phone")
