"""Tries each of the server's limits just under and just over, and watches the server meanwhile.

For each case it prints the statuses, the worst delay of /healthz, and the peak memory of the server
and of its helpers together. The server runs on loopback, under a cap on its memory.
"""

import json
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import onnx
import psutil

from benchmarks.common import show
from latency_tables import get_space
from latency_tables.base.typed_json import to_json
from latency_tables.exchange.formats import export_files
from latency_tables.lowering.protobuf import field_header
from latency_tables.models.loading import MAX_MODEL_BYTES
from latency_tables.protocol.messages import MAX_KERNELS, MAX_SAMPLES, PROTOCOL
from latency_tables.spaces.layout import lay_out
from latency_tables.tables.block_rows import BlockRows, RowUncertainty
from latency_tables.tables.block_table import Table
from latency_tables.tables.file import table_bytes
from latency_tables.tables.heading import Heading, Source
from profiler_server.routes.bodies import MAX_BODY_BYTES, MAX_KEYS
from tests.support import models, simulated
from tests.support.processes import started
from tests.support.tables import exact_table

SPACE = get_space("ofa-mbv3-w1.2")
TARGET = simulated.target(backend="CPUExecutionProvider")
MAX_DELAY_S, MAX_SERVER_MB = 1.0, 500

_MEMORY_CAP = 6 * 2**30  # The helpers inherit it, and the one that reads 1 GB may take 4.
_ONNX_GRAPH, _ONNX_INITIALIZER, _ONNX_RAW_DATA = 7, 5, 9  # These are protobuf's field numbers.


@dataclass
class _Peaks:
    delay_s: float = 0.0
    server_bytes: int = 0
    helper_bytes: int = 0


class _Bench:
    """Sends requests to one server, and keeps a row for each case."""

    def __init__(self, url: str, server: psutil.Process) -> None:
        self._url, self._server = url, server
        self.http = httpx.Client(base_url=url, timeout=400, trust_env=False)
        self.rows: list[dict[str, Any]] = []
        registration = {"protocol": PROTOCOL, "target": to_json(TARGET)}
        self.target = self.http.post("/agent/targets", json=registration).json()["target"]

    def request(self, method: str, path: str, body: Any = None, **how: Any) -> Callable[[], Any]:
        """Returns a function that sends a request. Its body is encoded beforehand."""
        if isinstance(body, dict):
            body = json.dumps(body, separators=(",", ":")).encode()
        return lambda: self.http.request(
            method, path, content=body() if callable(body) else body, **how
        )

    def case(self, name: str, *requests: Callable[[], Any]) -> httpx.Response:
        """Sends some requests all at once, records the case, and returns the first response."""
        began_s = time.monotonic()
        with self._watching() as peaks, ThreadPoolExecutor(len(requests)) as pool:
            responses = list(pool.map(lambda send: send(), requests))
        statuses = Counter(response.status_code for response in responses)
        is_within = peaks.delay_s <= MAX_DELAY_S and peaks.server_bytes / 1e6 <= MAX_SERVER_MB
        self.rows.append(
            {
                "case": name,
                "status": " ".join(map(str, sorted(statuses))),
                "s": time.monotonic() - began_s,
                "/healthz s": peaks.delay_s,
                "server MB": round(peaks.server_bytes / 1e6),
                "helpers MB": round(peaks.helper_bytes / 1e6),
                "within": "yes" if is_within and max(statuses) < 500 else "NO",
            }
        )
        return responses[0]

    def post(self, name: str, path: str, body: Any, at_once: int = 1) -> httpx.Response:
        """Records a case of one POST, or of several equal ones at once."""
        return self.case(name, *[self.request("POST", path, body)] * at_once)

    def get(self, name: str, path: str, at_once: int = 1, **query: Any) -> httpx.Response:
        """Records a case of one GET, or of several equal ones at once."""
        return self.case(name, *[self.request("GET", path, params=query)] * at_once)

    @contextmanager
    def _watching(self) -> Iterator[_Peaks]:
        peaks, done = _Peaks(), threading.Event()

        def watch_health() -> None:
            with httpx.Client(base_url=self._url, timeout=400, trust_env=False) as http:
                while not done.wait(0.01):
                    began_s = time.monotonic()
                    http.get("/healthz").raise_for_status()
                    peaks.delay_s = max(peaks.delay_s, time.monotonic() - began_s)

        def watch_memory() -> None:
            while not done.is_set():
                with suppress(psutil.NoSuchProcess):
                    peaks.server_bytes = max(peaks.server_bytes, self._server.memory_info().rss)
                    helpers = sum(child.memory_info().rss for child in self._server.children())
                    peaks.helper_bytes = max(peaks.helper_bytes, helpers)
                done.wait(0.02)

        with ThreadPoolExecutor(2) as pool:
            watchers = [pool.submit(watch_health), pool.submit(watch_memory)]
            try:
                yield peaks
            finally:
                done.set()
        for watcher in watchers:
            watcher.result()


def _json_bodies(bench: _Bench) -> None:
    def keys(count: int) -> bytes:
        return ("{" + ",".join(f'"k{number}":0' for number in range(count)) + "}").encode()

    def one_arch(entry: str, count: int) -> bytes:
        arch = ",".join([entry] * count)
        return f'{{"device":"sim","space":"{SPACE.name}","arch":[{arch}]}}'.encode()

    bench.post("2 million unknown keys", "/latency", keys(2_000_000))
    bench.post("700,000 unknown keys", "/latency", keys(MAX_KEYS))
    bench.post("the same, 8 at once", "/latency", keys(MAX_KEYS), at_once=8)
    numbers = one_arch("0.5", 3_900_000)
    bench.post("3.9 million numbers", "/latency", numbers)
    bench.post("the same, 4 at once", "/benchmark", numbers, at_once=4)
    bench.post("4 million numbers", "/latency", one_arch("0.5", 4_000_000))
    bench.post("2.3 million lists", "/latency", one_arch("[]", 2_300_000))
    strings = {"space": SPACE.name, "arch": [f"{number:x}" for number in range(2_600_000)]}
    bench.post("2.6 million strings", "/benchmark", strings)
    bench.post(
        "32 MB of text, 20 at once",
        "/latency",
        {"device": "sim", "space": SPACE.name, "arch": "x" * (2**25 - 99)},
        20,
    )
    bench.post("a body of 32 MB and 1 byte", "/latency", b" " * (MAX_BODY_BYTES + 1))
    bench.post("201 levels", "/latency", b"[" * 202 + b"]" * 202)


def _lookups(bench: _Bench) -> None:
    archs = SPACE.sample(100_001, seed=0)
    texts, dicts = [str(arch) for arch in archs], [arch.to_dict() for arch in archs[1:]]
    about = {"device": "sim", "space": SPACE.name}
    bench.post("100,000 archs as text", "/latency", about | {"archs": texts[1:]})
    bench.post("100,001 archs", "/latency", about | {"archs": texts})
    bench.post("100,000 archs as dicts, 4 at once", "/latency", about | {"archs": dicts}, at_once=4)


def _benchmarks(bench: _Bench) -> None:
    texts = SPACE.texts(SPACE.sample_encoded(20_001, 0))
    largest = {"space": SPACE.name, "archs": texts[1:], "visits": 10, "fresh": True}
    bench.post("20,001 archs to measure", "/benchmark", largest | {"archs": texts})
    bench.post("20,000 archs x 11 visits", "/benchmark", largest | {"visits": 11})
    bench.post("20,000 archs x 10 visits, 3 at once", "/benchmark", largest, at_once=3)
    bench.get("list those jobs", "/jobs", limit=1000)
    _cancel_all(bench)

    job = bench.http.post("/benchmark", json=largest | {"visits": 1}).json()["id"]
    bench.case("measure 20,000 archs", lambda: _work_until_done(bench, job, {"samples_ms": [1]}))
    bench.get("their results, 8 at once", f"/jobs/{job}", at_once=8)
    bench.post("20,000 cached results", "/benchmark", largest | {"visits": 1, "fresh": False})


def _reports(bench: _Bench) -> None:
    def report(name: str, visit: dict[str, Any], items: int) -> None:
        request = {"target": bench.target, "max_items": items}
        lease = bench.http.post("/agent/leases", json=request).json()
        outcomes = [{"item": item["id"], "visit": visit} for item in lease["items"]]
        bench.post(name, f"/agent/leases/{lease['token']}/report", {"outcomes": outcomes})

    texts = SPACE.texts(SPACE.sample_encoded(201, 1))
    profiled = {"space": SPACE.name, "archs": texts[1:], "visits": 3, "per_op": True}
    bench.post("201 archs per op", "/benchmark", profiled | {"archs": texts})
    bench.post("200 archs per op", "/benchmark", profiled)
    kernel = {"kernel": "Conv", "nodes": ["a", "b"], "shape": [1, 8, 8, 8], "ms": 0.1}
    report("a report of 256 x 10,000 samples", {"samples_ms": [1.2345] * MAX_SAMPLES}, 256)
    report("a report of 256 x 10,000 bad samples", {"samples_ms": [-1.5] * MAX_SAMPLES}, 256)
    report("a report of 50,000 kernels", {"samples_ms": [1], "kernels": [kernel] * MAX_KERNELS}, 1)
    report("a report of 2 x 50,000", {"samples_ms": [1], "kernels": [kernel] * MAX_KERNELS}, 2)
    _cancel_all(bench)
    job = bench.http.post("/benchmark", json=profiled).json()["id"]
    visit = {"samples_ms": [1], "kernels": [kernel] * 190}
    bench.case("profile 200 archs", lambda: _work_until_done(bench, job, visit))


def _work_until_done(bench: _Bench, job: str, visit: dict[str, Any]) -> httpx.Response:
    """Reports the same visit for each of a job's items, and returns the finished job."""
    request = {"target": bench.target, "job": job, "max_items": 256}
    while True:
        response = bench.http.post("/agent/leases", json=request).raise_for_status()
        if not response.content:
            return bench.http.get(f"/jobs/{job}")
        lease = response.json()
        outcomes = [{"item": item["id"], "visit": visit} for item in lease["items"]]
        path = f"/agent/leases/{lease['token']}/report"
        bench.http.post(path, json={"outcomes": outcomes}).raise_for_status()


def _cancel_all(bench: _Bench) -> None:
    for job in bench.http.get("/jobs").json():
        if job["status"] in ("queued", "running"):
            bench.http.delete(f"/jobs/{job['id']}")


def _wide_space(resolutions: int) -> dict[str, Any]:
    """Returns a description with about 14,600 distinct blocks at each resolution."""
    choices = {"width": list(range(8, 8 + 60)), "kernel": [1, 3, 5, 7]}
    layer = {"block": "conv", "out": {"choice": "width"}, "kernel": {"choice": "kernel"}}
    sizes = list(range(16, 16 + resolutions))
    return {"name": "wide", "resolutions": sizes, "choices": choices, "layers": [layer, layer]}


def _deep_space() -> dict[str, Any]:
    """Returns a description whose nets have 512 blocks of 256 steps each."""
    steps = [{"op": "conv", "out": 8, "kernel": "$kernel"}] * 256
    layer = {"block": "long", "kernel": {"choice": "kernel"}, "repeat": 512}
    parts = {"choices": {"kernel": [1, 3]}, "blocks": {"long": steps}, "layers": [layer]}
    return {"name": "deep", "resolutions": [16]} | parts


def _spaces(bench: _Bench) -> None:
    dry_run = {"dry_run": True}
    bench.post("dry run of 58,000 blocks", "/tables", dry_run | {"space": _wide_space(4)})
    bench.post("the same, 4 at once", "/tables", dry_run | {"space": "wide"}, at_once=4)
    bench.post("dry run of 73,000 blocks", "/tables", dry_run | {"space": _wide_space(5)})
    bench.post("plan a build of 58,000 blocks", "/tables?wait=40", {"space": "wide"})
    bench.post("its first lease", "/agent/leases", {"target": bench.target, "max_items": 256})
    _cancel_all(bench)
    deep = get_space(_deep_space())
    archs = deep.texts(deep.sample_encoded(60, 0))
    bench.post("60 nets of 131,000 ops", "/benchmark", {"space": _deep_space(), "archs": archs})
    lease = {"target": bench.target, "max_items": 32}
    bench.post("their leases, 4 at once", "/agent/leases", lease, at_once=4)
    _cancel_all(bench)
    bench.get("list the spaces, 20 at once", "/spaces", at_once=20)


def _tables(bench: _Bench) -> None:
    layout = lay_out(get_space(_wide_space(4)))
    rows = len(layout.recipes)
    uncertainty = RowUncertainty(np.full(rows, 0.01), np.full((rows, 41), 0.00123))
    heading = Heading(source=Source(kind="fit"), target=TARGET)
    table = Table.new(heading, BlockRows.of(layout, np.ones(rows), uncertainty))
    content = table_bytes(table)
    upload = bench.request("PUT", "/tables", content.ljust(MAX_BODY_BYTES))
    bench.case(f"store a table of {len(content) >> 20} MB, 3 at once", *[upload] * 3)
    too_long = bench.request("PUT", "/tables", content.ljust(MAX_BODY_BYTES + 1))
    bench.case("a table of 32 MB and 1 byte", too_long)
    lists = bench.request("PUT", "/tables", b"[" + b"[]," * 11_000_000 + b"[]]")
    bench.case("11 million lists as a table", lists)
    arch = str(table.space.largest())
    bench.get("48 first lookups in it", "/latency", at_once=48, space="wide", arch=arch)
    bench.get("export it, 8 at once", f"/tables/{table.id}", at_once=8)
    bench.get("export it as CSV", f"/tables/{table.id}", format="csv")
    bench.get("list the tables, 40 at once", "/tables", at_once=40)

    small = exact_table(SPACE)
    for number in range(30):  # These are more than the server keeps parsed.
        copy = bench.http.put(f"/tables?device=d{number}", content=table_bytes(small)).json()
        bench.http.get("/latency", params={"table": copy["id"], "arch": str(SPACE.largest())})
    bench.get("export a usual one, 40 at once", f"/tables/{copy['id']}", at_once=40, format="ofa")
    files = {name: text.decode() for name, text in export_files(small, "ofa").items()}
    bench.post("import it", "/tables/import?device=d0", {"space": SPACE.name, "files": files})
    filler = "".join(f"row{number}:\n  mean: 1.5\n" for number in range(1_200_000))
    padded = {"space": SPACE.name, "files": {"224_lookup_table.yaml": filler}}
    bench.post("import 30 MB of YAML", "/tables/import", padded)


def _model_of_size(size: int) -> Iterator[bytes]:
    """Yields an ONNX file of about this size: a small model, and one large unused tensor."""
    small = models.residual().SerializeToString()
    count = size - len(small)
    tensor = onnx.TensorProto(name="padding", dims=[count], data_type=onnx.TensorProto.UINT8)
    start = tensor.SerializeToString() + field_header(_ONNX_RAW_DATA, count)
    start = field_header(_ONNX_INITIALIZER, len(start) + count) + start
    yield small + field_header(_ONNX_GRAPH, len(start) + count) + start
    for offset in range(0, count, 2**20):
        yield bytes(min(2**20, count - offset))


def _models(bench: _Bench, folder: Path) -> None:
    largest = bench.request("PUT", "/models", lambda: _model_of_size(MAX_MODEL_BYTES - 100))
    model_id = bench.case("store a model of 1 GB", largest).json()["id"]

    def download() -> httpx.Response:
        with bench.http.stream("GET", f"/agent/models/{model_id}") as response:
            for _ in response.iter_raw():
                pass
        return response

    bench.case("download it, 4 at once", *[download] * 4)
    cover = {"space": "ops", "cover": [{"model": model_id}], "dry_run": True}
    bench.post("plan to cover it", "/tables", cover)
    bench.case("delete it", bench.request("DELETE", f"/models/{model_id}"))
    too_large = bench.request("PUT", "/models", lambda: _model_of_size(MAX_MODEL_BYTES + 100))
    bench.case("a model of just over 1 GB", too_large)
    with (folder / "model.onnx").open("w+b") as file:
        file.writelines(_model_of_size(MAX_MODEL_BYTES - 200))
        bench.case("a form of 1 GB", bench.request("POST", "/benchmark", files={"model": file}))
    _cancel_all(bench)


def _written_models(bench: _Bench) -> None:
    def request(model_format: str, features: int) -> dict[str, Any]:
        layer = {"block": "conv", "out": {"choice": "out"}, "kernel": 1}
        parts = {"channels": 4000, "choices": {"out": [features]}, "layers": [layer]}
        network = get_space({"resolutions": 16} | parts).largest().network()
        return {"format": model_format, "network": network.describe()}

    bench.post("write 80 million weights, 3 at once", "/agent/model", request("onnx", 19_900), 3)
    bench.post("the same as TFLite", "/agent/model", request("tflite", 19_900))
    bench.post("write 81 million", "/agent/model", request("onnx", 20_200))


def limits(folder: Path, only: list[str]) -> bool:
    """Runs all groups of cases, or those named, and says whether the server kept to its bounds."""
    groups: dict[str, Callable[[_Bench], None]] = {
        "tables": _tables,  # This comes first, so that the other cases meet full caches.
        "bodies": _json_bodies,
        "lookups": _lookups,
        "benchmarks": _benchmarks,
        "reports": _reports,
        "spaces": _spaces,
        "models": lambda bench: _models(bench, folder),
        "written": _written_models,
    }
    arguments = ["serve", "--port", 0, "--db", folder / "lab.db"]
    with started(*arguments, stderr=subprocess.DEVNULL) as server:
        process = psutil.Process(server.pid)
        process.rlimit(psutil.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
        bench = _Bench(server.stdout.readline().strip(), process)
        bench.http.put("/tables", content=table_bytes(exact_table(SPACE, target=TARGET)))
        for name in only or groups:
            first_row = len(bench.rows)
            groups[name](bench)
            show(bench.rows[first_row:])
    return all(row["within"] == "yes" for row in bench.rows)
