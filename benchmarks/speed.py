"""Lowering, lookups, fitting and start-up, each beside its peer where there is one.

python -m benchmarks.speed
"""

import io
import itertools
import json
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import LATLAB, seconds, show
from device_agents.runtimes import open_runtime
from device_agents.runtimes.base import Task
from device_agents.runtimes.onnx_runtime import ort
from device_agents.settings import Settings
from latency_tables import get_space, save_table
from latency_tables.fitting.from_measurements import fit_table
from latency_tables.formats import export_files
from tests.support import ofa_package, simulated

SPACE = get_space("ofa-mbv3-w1.2")


def loading() -> None:
    supernet, archs = ofa_package.supernet(SPACE.name), SPACE.sample(9, seed=1)
    onnx, tflite = (open_runtime(Settings(runtime=name)) for name in ("onnxruntime", "tflite"))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1

    def through_torch(arch) -> None:
        file, x = io.BytesIO(), torch.zeros(1, 3, arch.resolution, arch.resolution)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(ofa_package.subnet(supernet, arch), (x,), file, dynamo=False)
        ort.InferenceSession(file.getvalue(), options)

    def each(load) -> float:
        turns = itertools.cycle(archs)
        return 1000 * seconds(lambda: load(next(turns)), len(archs))

    ours, theirs = each(lambda a: onnx.session(Task(a.network()))), each(through_torch)
    show(
        [
            {
                "arch to": "an onnxruntime session",
                "ms": ours,
                "ofa and torch, ms": theirs,
                "ratio": theirs / ours,
            },
            {
                "arch to": "a TFLite interpreter",
                "ms": each(lambda a: tflite.interpreter(Task(a.network()))),
            },
        ]
    )


def lookups(folder: Path) -> None:
    table = simulated.build(SPACE, 10)
    save_table(table, folder / "table.json")
    for name, content in export_files(table, "ofa").items():
        (folder / name).write_bytes(content)
    reader = ofa_package.tutorial_reader(folder, SPACE.resolutions)
    archs, encoded = SPACE.sample(100_000, seed=2), SPACE.sample_encoded(2_000_000, 3)
    dicts, texts = [arch.to_dict() | {"wid": None} for arch in archs], list(map(str, archs))
    few = dicts[:2000]
    ours, theirs = np.median(
        [
            [
                seconds(lambda: [table.predict(d).latency_ms for d in few], 1),
                seconds(lambda: [reader.predict_efficiency(d) for d in few], 1),
            ]
            for _ in range(15)
        ],
        axis=0,
    ).tolist()
    show(
        [
            {
                "predict on a dict, µs": ours * 500,
                "OFA's reader, µs": theirs * 500,
                "ratio": theirs / ours,
            }
        ]
    )
    show(
        [
            {
                "predict_many on": name,
                "archs a second": round(
                    len(given) / seconds(lambda g=given: table.predict_many(g))
                ),
            }
            for name, given in (("encoded", encoded), ("dicts", dicts), ("text", texts))
        ]
    )

    noise = np.exp(np.random.default_rng(0).normal(0, 0.02, len(texts)))
    nets = SPACE.encode(archs)
    ms = table.predict_many(nets) * noise
    show(
        [
            {
                "rows fitted": count,
                "s": seconds(lambda n=count: fit_table(SPACE, nets[:n], ms[:n]), 1),
            }
            for count in (10, 1000, 10_000, 100_000)
        ]
    )

    rows = [{"arch": text, "ms": value} for text, value in zip(texts, ms.tolist(), strict=True)]
    (folder / "few.json").write_text(json.dumps(rows[:10_000]))
    (folder / "many.json").write_text(json.dumps(rows))
    commands = {
        "--help": ["--help"],
        "predict, one arch": ["predict", "table.json", texts[0]],
        "predict, 100,000 archs": ["predict", "table.json", "--file", "many.json", "--json"],
        "count, 100,000 archs": ["count", SPACE.name, "--file", "many.json", "--json"],
        "fit, 10,000 rows": ["fit", SPACE.name, "few.json", "--column", "ms", "-o", "fit.json"],
    }

    def run(words: list[str]) -> None:
        subprocess.run([*LATLAB, *words], cwd=folder, check=True, capture_output=True)

    show(
        [
            {"command": name, "s": seconds(lambda w=words: run(w), 3)}
            for name, words in commands.items()
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lookups(Path(scratch))
    loading()
