"""Records what a release stores, and the answers that it gives, as fixtures for later releases.

Run it with the release installed: `python tests/released/record.py tests/released/VERSION.tar.xz`.
It uses only the `latlab` command and the documented Python interface.
"""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import numpy as np
import onnx
from onnx import numpy_helper, parser
from PIL import Image

from latency_tables import get_space, load_table
from pfnas_client import Client

LATLAB = [sys.executable, "-m", "pfnas_client"]
OWN_SPACE = """\
resolutions: [16, 24]
choices: {depth: [1, 2, 3], kernel: [1, 3, 5]}
blocks:
  residual:
    - {op: conv, out: $in, kernel: $kernel, act: relu}
    - {op: add, with: input}
layers:
  - {name: stem, block: conv, out: 16, kernel: 3, act: relu}
  - {name: body, block: residual, depth: {choice: depth}, kernel: {choice: kernel}}
  - {name: classifier, block: classifier, classes: 3}
"""
# The stride is a choice and the layer repeats, which later releases read differently.
STRIDED_SPACE = """\
resolutions: [32]
choices: {stride: [1, 2], kernel: [1, 3, 5]}
layers:
  - {name: body, block: conv, out: 16, repeat: 3, stride: {choice: stride, index: 0},
     kernel: {choice: kernel}}
"""
MODULE_SPACE = """\
from torch import nn

def dense(shape, width):
    return nn.Sequential(nn.Linear(shape[-1], width), nn.GELU(), nn.LayerNorm(width))

layer = {"block": dense, "width": {"choice": "width"}, "repeat": 2}
SPACE = {"input": [20, 32], "choices": {"width": [16, 32, 64]}, "layers": [layer]}
"""
SCORE = "def of(arch):\n    return sum(arch['d']) + sum(arch['e']) / 10 + arch['r'][0] / 100\n"
WAVE = """<ir_version: 8, opset_import: ["" : 17]>
wave (float[1,16,24,24] x) => (float[1,16,24,24] y) {
    mixed = Conv<pads = [1,1,1,1]>(x, w)
    y = Sin(mixed)
}"""


def latlab(line, *more):
    print("latlab", line, file=sys.stderr)
    command = [*LATLAB, *line.split(), *map(str, more), "--json"]
    return json.loads(subprocess.check_output(command))


@contextmanager
def started(line):
    process = subprocess.Popen([*LATLAB, *line.split()], stdout=subprocess.PIPE, text=True)
    try:
        yield process.stdout.readline().strip()
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


def write_inputs():
    Path("own.yaml").write_text(OWN_SPACE)
    Path("strided.yaml").write_text(STRIDED_SPACE)
    Path("modules.py").write_text(MODULE_SPACE)
    Path("score.py").write_text(SCORE)
    wave = parser.parse_model(WAVE)
    weights = np.full((16, 16, 3, 3), 0.01, np.float32)
    wave.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(wave, "wave.onnx")
    arch = get_space("own.yaml").largest()
    latlab(f"model own.yaml {arch} -o int8.tflite --precision int8")
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path("images", name).mkdir(parents=True)
        for number in range(20):
            pixels = rng.integers(0, 160, (8, 8, 3), dtype=np.uint8)
            pixels[..., channel] += 90
            Image.fromarray(pixels).save(f"images/{name}/{number}.png")


def record_tables():
    latlab("build cnas-small -o blocks.json --seconds 3")
    latlab("build own.yaml -o own.json --seconds 1")
    latlab("build strided.yaml -o strided.json --seconds 1")
    latlab("build modules.py -o modules.json --seconds 1")
    latlab("build own.yaml+relu=gelu+gelu=tanh -o swapped.json --seconds 1 --fresh")
    blocks = load_table("blocks.json")
    rows = [f"{arch};{blocks(arch)}\n" for arch in blocks.space.sample(40, seed=0)]
    Path("measured.csv").write_text("arch;ms\n" + "".join(rows))
    latlab("fit cnas-small measured.csv --column ms -o fitted.json")
    latlab("build ops -o ops-onnx.json --seconds 8 --cover wave.onnx")
    latlab("build ops -o ops-tflite.json --seconds 1 --cover int8.tflite")
    latlab("export ops-onnx.json --space own.yaml --format json -o derived.json")

    answers = {}
    for name in ("blocks", "own", "strided", "modules", "swapped", "fitted", "derived"):
        archs = load_table(f"{name}.json").space.sample(8, seed=1)
        answers[f"predict {name}.json --per-op"] = list(map(str, archs))
        answers[f"count {name}.json"] = list(map(str, archs))
    own_archs = list(map(str, get_space("own.yaml").sample(4, seed=1)))
    for table, model in (("ops-onnx.json", "wave.onnx"), ("ops-tflite.json", "int8.tflite")):
        answers[f"predict {table}"] = [model]
        answers[f"predict {table} --space own.yaml"] = own_archs
    return [
        {"command": [*line.split(), *more], "answer": latlab(line, *more)}
        for line, more in answers.items()
    ]


def record_searches():
    quick = "--accuracy score:of --samples 200 --steps 10"
    budget = latlab(f"search pfnas blocks.json -o pfnas {quick}")[2]["budget_ms"]
    cnas = "search cnas cnas-small --accuracy score:of --max-macs 7M --evaluations 10 -o cnas"
    latlab("train own.yaml --data images -o supernet --epochs 12 --batch 8")
    arch = get_space("own.yaml").largest()
    inherit = f"train own.yaml --data images -o subnet --epochs 0 --from supernet --arch {arch}"
    lines = (f"search ask pfnas --budgets {budget}", cnas, inherit)
    answers = [{"command": line.split(), "answer": latlab(line)} for line in lines]
    shutil.rmtree("subnet")
    return answers


def record_lab():
    """Leaves finished jobs, and open ones of every kind, in the database of a lab."""
    tokens = {
        "client": latlab("token create me --db lab.db")["token"],
        "agent": latlab("token create box --device box --db lab.db")["token"],
        "revoked": latlab("token create gone --db lab.db")["token"],
    }
    latlab("token revoke gone --db lab.db")
    archs = list(map(str, get_space("own.yaml").sample(3, seed=2)))
    with started("serve --port 0 --db lab.db") as url:
        client = Client(url, tokens["client"])
        headers = {"Authorization": f"Bearer {tokens['client']}"}
        http = httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60)
        os.environ["LATLAB_TOKEN"] = tokens["agent"]
        with started(f"agent --server {url} --name box"):
            client.benchmark("own.yaml", archs)
            client.benchmark_model("wave.onnx", per_op=True, visits=2)
            client.build("own.yaml", seconds=1)
            client.upload("ops-onnx.json", "box")
            client.upload("fitted.json", "bench")
            halfway = http.post("/tables", json={"space": "cnas-small", "seconds": 6}).json()
            while client.job(halfway["id"])["done"] < 250:
                time.sleep(0.1)
        model = client.upload_model("wave.onnx")
        latlab("model own.yaml", archs[0], "-o", "int8.onnx", "--precision", "int8")
        covered = [{"model": client.upload_model("int8.onnx")}]
        for path, body in (
            ("/benchmark", {"model": model, "fresh": True, "per_op": True, "visits": 2}),
            ("/benchmark", {"space": "own", "archs": [*archs, "3:5,5,5@24", "no"], "visits": 3}),
            ("/tables", {"space": "ops", "cover": covered}),
            ("/tables", {"space": "ops", "seconds": 1}),
        ):
            http.post(path, json=body).raise_for_status()
        time.sleep(5)  # The builds plan their first round.
        paths = ["/tables", "/jobs", "/spaces/own", f"/models/{model}"]
        paths += [f"/jobs/{job['id']}" for job in http.get("/jobs").json()]
        paths += [f"/latency?device=box&space=own&arch={arch}" for arch in archs]
        answers = {path: http.get(path).raise_for_status().json() for path in paths}
    with closing(sqlite3.connect("lab.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return {"tokens": tokens, "answers": answers}


def without_owner(member):
    if "__pycache__" in member.name or member.name.endswith(".lock"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(archive):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        os.environ["LATLAB_HOME"] = home
        os.chdir(folder)
        write_inputs()
        recorded = {"commands": record_tables() + record_searches(), "lab": record_lab()}
        Path("answers.json").write_text(json.dumps(recorded, indent=1))
        with tarfile.open(archive, "w:xz") as packed:
            for path in sorted(Path().iterdir()):
                packed.add(path, filter=without_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
