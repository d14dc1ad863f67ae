"""A kernel table's error on models that it has never seen, by family, beside a line through MACs.

    python -m benchmarks.kernels --zoo FOLDER     on what `benchmarks.zoo` exported
    python -m benchmarks.kernels --runtime tflite on archs of our own spaces, as .tflite files

The build starts from an empty database. The models are measured afterwards, in shuffled passes.
Drift is estimated from the table's reference nets alone, which are visited in between.
"""

import argparse
import hashlib
import random
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.common import run_latlab, seconds, show
from device_agents.measurer import Measurer
from device_agents.settings import Settings
from latency_tables import KernelTable, LatlabError, get_space, load_table, read_model
from latency_tables.kernels.features import MACS
from latency_tables.lowering.model_file import model_bytes
from latency_tables.protocol.messages import Item, Upload
from latency_tables.spaces.builtin_spaces import space_names

_MODELS_PER_REFERENCE = 3


def own_models(folder: Path, model_format: str, each: int) -> None:
    for name in (*space_names(), Path(__file__).parents[1] / "examples/denoiser.yaml"):
        space = get_space(name)
        (family := folder / space.name).mkdir(parents=True)
        for at, arch in enumerate(space.sample(each)):
            (family / f"{at}.{model_format}").write_bytes(model_bytes(arch.network(), model_format))


def measure(table: KernelTable, files: list[Path], visits: int) -> dict[Path, np.ndarray]:
    """For each file and visit: its milliseconds, and the same with the drift taken out."""
    by_id = {hashlib.sha256(bytes(file)).hexdigest(): file for file in files}
    references, paces, found = table.document["references"], [], defaultdict(list)
    with closing(Measurer(Settings(runtime=table.target["runtime"]))) as measurer:
        measurer.download = lambda model_id, path: path.symlink_to(by_id[model_id].resolve())

        def visit(**what: object) -> tuple[float, float]:
            outcome = measurer.measure(Item(id=0, **what))
            assert outcome.visit, outcome.error
            return time.monotonic(), outcome.visit.latency_ms

        order = [model for _ in range(visits) for model in random.sample(list(by_id), len(by_id))]
        for at, model_id in enumerate(order):
            found[by_id[model_id]].append(visit(model=Upload(id=model_id, shapes={})))
            if at % _MODELS_PER_REFERENCE == 0:
                net = references[len(paces) % len(references)]
                when, ms = visit(network=net["network"])
                paces.append((when, ms / net["latency_ms"]))
    times, ratios = np.array(paces).T
    pace = ndimage.median_filter(ratios, 3 * len(references), mode="mirror")
    print(f"the pace ran from {pace.min():.3f} to {pace.max():.3f} of the build's\n")
    return {
        file: np.array([(ms, ms / np.interp(when, times, pace)) for when, ms in each])
        for file, each in found.items()
    }


def scores(name: str, predicted: np.ndarray, truth: np.ndarray, by_macs: np.ndarray) -> dict:
    raw, corrected = np.abs(predicted / truth.T - 1)
    macs = np.abs(by_macs / truth[:, 1] - 1)
    return {
        "family": name,
        "models": len(predicted),
        "mean %": 100 * np.nanmean(corrected),
        "within 5%": 100 * np.mean(corrected <= 0.05),
        "within 10%": 100 * np.mean(corrected <= 0.1),
        "raw mean %": 100 * np.nanmean(raw),
        "raw within 5%": 100 * np.mean(raw <= 0.05),
        "raw within 10%": 100 * np.mean(raw <= 0.1),
        "MACs mean %": 100 * macs.mean(),
        "MACs within 10%": 100 * np.mean(macs <= 0.1),
    }


def judge(table: KernelTable, files: list[Path], visits: dict[Path, np.ndarray]) -> None:
    """A model that the table refuses counts as a miss."""
    said, macs = np.full((len(files), 3), np.nan), np.zeros(len(files))
    for at, file in enumerate(files):
        macs[at] = table.pricer.kernels(graph := read_model(file))[1].features[:, MACS].sum()
        try:
            found = table.predict(graph)
            said[at] = found.latency_ms, found.low_ms, found.high_ms
        except LatlabError as error:
            print(file.name, error)
    truth = np.array([np.median(visits[file], axis=0) for file in files])
    families, by_macs = np.array([file.parent.name for file in files]), np.zeros(len(files))
    for name in set(families):  # the line is fitted to the other families' true latencies
        rest = families != name
        line = np.polyfit(macs[rest], truth[rest, 1], 1, w=1 / truth[rest, 1])
        by_macs[~rest] = np.polyval(line, macs[~rest])
    groups = {name: families == name for name in sorted(set(families))} | {"all": families != ""}
    show([scores(name, said[at, 0], truth[at], by_macs[at]) for name, at in groups.items()])
    halves = [[np.median(visits[file][half::2, 1]) for file in files] for half in (0, 1)]
    print(f"split-half noise {100 * np.mean(np.abs(np.divide(*halves) - 1)):.1f}%")
    covered = np.mean((said[:, 1] <= truth[:, 0]) & (truth[:, 0] <= said[:, 2]))
    print(f"intervals of +{100 * np.nanmean(said[:, 2] / said[:, 0] - 1):.0f}% cover {covered:.0%}")
    misses = said[:, 0] / truth[:, 1] - 1
    print(
        "the worst:",
        *(f"{files[at].name} {misses[at]:+.1%}" for at in np.argsort(-abs(misses))[:6]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--zoo", type=Path)
    parser.add_argument("--runtime", default="onnxruntime")
    parser.add_argument("--visits", type=int, default=7)
    parser.add_argument("--seconds")
    parser.add_argument("--keep", type=Path, help="a folder to leave the tables and database in")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        home, dial = given.keep or Path(scratch), ["--seconds", given.seconds] * bool(given.seconds)
        home.mkdir(exist_ok=True)
        ran = run_latlab(
            "build", "ops", "-o", home / "ops.json", "--runtime", given.runtime, *dial, home=home
        )
        table = load_table(home / "ops.json")
        print(
            f"built in {ran.seconds:.0f} s and {ran.peak_mb:.0f} MB on {table.target['hardware']}"
        )
        print(table.document["source"], table.error, sep="\n")
        if not (zoo := given.zoo):
            own_models(zoo := Path(scratch) / "own", table.format, 20)

        covered = {}
        for other in sorted(zoo.glob("transformers/*-cover.onnx")):
            (path := home / f"{other.stem}.json").write_bytes((home / "ops.json").read_bytes())
            took = run_latlab("build", "ops", "--cover", other, "-o", path, home=home).seconds
            covered[other.with_stem(other.stem.replace("cover", "test"))] = load_table(path), took
        files = [
            f for f in sorted(zoo.glob(f"*/*.{table.format}")) if f.parent.name != "transformers"
        ]
        visits = measure(table, [*files, *covered], given.visits)
        judge(table, files, visits)

        rows = []
        for file, (wider, took) in covered.items():
            raw, corrected = 100 * (wider(file) / np.median(visits[file], axis=0) - 1)
            added = len(wider.document["rows"]) - len(table.document["rows"])
            rows.append({"model": file.stem, "cover s": took, "kinds added": added})
            rows[-1] |= {"error %": corrected, "raw error %": raw}
        if rows:
            show(rows)
        for file in sorted(zoo.glob("resnet/tv-resnet50*"))[:1]:
            content = file.read_bytes()
            ms = 1000 * seconds(lambda content=content: table.predict(content))
            print(f"{file.name}: {ms:.1f} ms from its bytes")


if __name__ == "__main__":
    main()
