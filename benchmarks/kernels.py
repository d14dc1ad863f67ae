"""A kernel table's error on models that it has never seen, by family, beside a line through MACs.

    python -m benchmarks.kernels --zoo FOLDER     on what `benchmarks.zoo` exported
    python -m benchmarks.kernels --runtime tflite on archs of our own spaces, as .tflite files

The build starts from an empty database. The models are measured afterwards, in shuffled passes.
Drift is estimated from the table's reference nets alone, which are visited in between.
"""

import argparse
import hashlib
import random
import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from benchmarks.common import run_latlab, seconds, show
from device_agents.measurer import Measurer
from device_agents.settings import Settings
from latency_tables import KernelTable, LatlabError, get_space, load_table, read_model
from latency_tables.base.arrays import Floats
from latency_tables.lowering.model_file import model_bytes
from latency_tables.protocol.messages import Item, ModelItem, NetworkItem, Upload
from latency_tables.spaces.builtin_spaces import space_names

_MODELS_PER_REFERENCE = 3
_PASSES_IN_A_PACE = 3  # The pace is a running median over this many passes of the reference nets.
_WORST_NAMED = 6


class Timings(NamedTuple):
    """Milliseconds as they were measured, and the same with the drift taken out."""

    raw_ms: Floats
    corrected_ms: Floats


class Covered(NamedTuple):
    """A table that has covered a small model, and the time that this took."""

    table: KernelTable
    seconds: float


def write_own_models(folder: Path, model_format: str, each: int) -> None:
    """Writes random archs of our own spaces as model files, with a folder for each space."""
    for name in (*space_names(), Path(__file__).parents[1] / "examples/denoiser.yaml"):
        space = get_space(name)
        family = folder / space.name
        family.mkdir(parents=True)
        for number, arch in enumerate(space.sample(each)):
            content = model_bytes(arch.network(), model_format)
            (family / f"{number}.{model_format}").write_bytes(content)


def build_table(home: Path, runtime: str, budget: str | None) -> KernelTable:
    """Builds `ops.json` in a home, and prints what the build took and what it reports."""
    options = ["--runtime", runtime, "--seconds", budget] if budget else ["--runtime", runtime]
    ran = run_latlab("build", "ops", "-o", home / "ops.json", *options, home=home)
    table = load_table(home / "ops.json")
    print(f"built in {ran.seconds:.0f} s and {ran.peak_mb:.0f} MB on {table.target.hardware}")
    print(table.source, table.error, sep="\n")
    return table


def cover_transformers(zoo: Path, home: Path) -> dict[Path, Covered]:
    """Covers each small transformer in a copy of the table. The keys are their larger twins."""
    covered = {}
    for small in sorted(zoo.glob("transformers/*-cover.onnx")):
        path = shutil.copy(home / "ops.json", home / f"{small.stem}.json")
        ran = run_latlab("build", "ops", "--cover", small, "-o", path, home=home)
        large = small.with_stem(small.stem.replace("cover", "test"))
        covered[large] = Covered(load_table(path), ran.seconds)
    return covered


def measure(table: KernelTable, files: list[Path], visits: int) -> dict[Path, Timings]:
    """Visits each file several times, in shuffled passes with reference nets in between."""
    files_by_id = {hashlib.sha256(bytes(file)).hexdigest(): file.resolve() for file in files}
    ids = list(files_by_id)
    order = [model_id for _ in range(visits) for model_id in random.sample(ids, len(ids))]
    references, paces, timed = table.heading.references, [], defaultdict(list)

    def download(model_id: str, path: Path) -> None:
        path.unlink(missing_ok=True)
        path.symlink_to(files_by_id[model_id])

    with closing(Measurer(Settings(runtime=table.target.runtime))) as measurer:
        measurer.download = download
        for number, model_id in enumerate(order):
            ms = visit(measurer, ModelItem(id=0, model=Upload(id=model_id, shapes={})))
            timed[model_id].append((time.monotonic(), ms))
            if number % _MODELS_PER_REFERENCE == 0:
                net = references[len(paces) % len(references)]
                ms = visit(measurer, NetworkItem(id=0, network=net.network))
                paces.append((time.monotonic(), ms / net.latency_ms))

    pace_times, ratios = np.transpose(paces)
    pace = ndimage.median_filter(ratios, _PASSES_IN_A_PACE * len(references), mode="mirror")
    print(f"the pace ran from {pace.min():.3f} to {pace.max():.3f} of the build's\n")
    timings = {}
    for file, model_id in zip(files, ids, strict=True):
        times, ms = np.transpose(timed[model_id])
        timings[file] = Timings(ms, ms / np.interp(times, pace_times, pace))
    return timings


def visit(measurer: Measurer, item: Item) -> float:
    """Returns the milliseconds of one visit."""
    outcome = measurer.measure(item)
    assert outcome.visit, outcome.error
    return outcome.visit.latency_ms


def predict(table: KernelTable, files: list[Path]) -> Floats:
    """Returns rows of the files' prices, low ends, high ends and MACs. A refusal gives NaN."""
    figures = np.full((len(files), 4), np.nan)
    for row, file in zip(figures, files, strict=True):
        graph = read_model(file)
        row[3] = table.pricer.kernels(graph)[1]["macs"].sum()
        try:
            found = table.predict(graph)
            row[:3] = found.latency_ms, found.low_ms, found.high_ms
        except LatlabError as error:
            print(file.name, error)
    return figures.T


def macs_line_ms(macs: Floats, true_ms: Floats, families: np.ndarray) -> Floats:
    """Prices each family by a line through MACs that is fitted to all the other families."""
    ms = np.zeros(len(macs))
    for family in set(families):
        others = families != family
        line = np.polyfit(macs[others], true_ms[others], 1, w=1 / true_ms[others])
        ms[~others] = np.polyval(line, macs[~others])
    return ms


def scores(predicted_ms: Floats, truth: Timings, by_macs_ms: Floats) -> dict[str, float]:
    """Returns one row of the report. A model that the table refuses is within no margin."""
    raw = np.abs(predicted_ms / truth.raw_ms - 1)
    corrected = np.abs(predicted_ms / truth.corrected_ms - 1)
    by_macs = np.abs(by_macs_ms / truth.corrected_ms - 1)
    return {
        "models": len(predicted_ms),
        "mean %": 100 * np.nanmean(corrected),
        "within 5%": 100 * np.mean(corrected <= 0.05),
        "within 10%": 100 * np.mean(corrected <= 0.1),
        "raw mean %": 100 * np.nanmean(raw),
        "raw within 5%": 100 * np.mean(raw <= 0.05),
        "raw within 10%": 100 * np.mean(raw <= 0.1),
        "MACs mean %": 100 * by_macs.mean(),
        "MACs within 10%": 100 * np.mean(by_macs <= 0.1),
    }


def report_errors(table: KernelTable, files: list[Path], timings: dict[Path, Timings]) -> None:
    """Prints the table's errors by family, the noise, the intervals' coverage and the worst."""
    predicted_ms, low_ms, high_ms, macs = predict(table, files)
    raw_ms = np.median([timings[file].raw_ms for file in files], axis=1)
    repeats_ms = np.array([timings[file].corrected_ms for file in files])
    corrected_ms = np.median(repeats_ms, axis=1)
    families = np.array([file.parent.name for file in files])
    by_macs_ms = macs_line_ms(macs, corrected_ms, families)

    groups = {family: families == family for family in sorted(set(families))}
    rows = []
    for family, members in (groups | {"all": slice(None)}).items():
        truth = Timings(raw_ms[members], corrected_ms[members])
        rows.append({"family": family} | scores(predicted_ms[members], truth, by_macs_ms[members]))
    show(rows)

    even_ms, odd_ms = (np.median(repeats_ms[:, start::2], axis=1) for start in (0, 1))
    print(f"split-half noise {100 * np.mean(np.abs(even_ms / odd_ms - 1)):.1f}%")
    coverage = np.mean((low_ms <= raw_ms) & (raw_ms <= high_ms))
    print(f"intervals of +{np.nanmean(high_ms / predicted_ms - 1):.0%} cover {coverage:.0%}")
    misses = predicted_ms / corrected_ms - 1
    worst = np.argsort(-np.abs(misses))[:_WORST_NAMED]
    print("the worst:", *(f"{files[index].name} {misses[index]:+.1%}" for index in worst))


def report_covered(
    base: KernelTable, covered: dict[Path, Covered], timings: dict[Path, Timings]
) -> None:
    """Prints the error on each large transformer of the table that covered its small twin."""
    rows = []
    for file, (table, took_s) in covered.items():
        ms = table(file)
        rows.append(
            {
                "model": file.stem,
                "cover s": took_s,
                "kinds added": len(table.body.rows) - len(base.body.rows),
                "error %": 100 * (ms / np.median(timings[file].corrected_ms) - 1),
                "raw error %": 100 * (ms / np.median(timings[file].raw_ms) - 1),
            }
        )
    show(rows)


def report_speed(table: KernelTable, file: Path) -> None:
    """Prints how long it takes to price a model."""
    content = file.read_bytes()
    print(f"{file.name}: {1000 * seconds(lambda: table.predict(content)):.1f} ms from its bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--zoo", type=Path)
    parser.add_argument("--runtime", default="onnxruntime")
    parser.add_argument("--visits", type=int, default=7)
    parser.add_argument("--seconds")
    parser.add_argument("--keep", type=Path, help="a folder to leave the tables and database in")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        home = given.keep or Path(scratch)
        home.mkdir(exist_ok=True)
        table = build_table(home, given.runtime, given.seconds)
        zoo = given.zoo or Path(scratch) / "own"
        if not given.zoo:
            write_own_models(zoo, table.format, each=20)

        covered = cover_transformers(zoo, home)
        models = sorted(zoo.glob(f"*/*.{table.format}"))
        files = [file for file in models if file.parent.name != "transformers"]
        timings = measure(table, [*files, *covered], given.visits)
        report_errors(table, files, timings)
        if covered:
            report_covered(table, covered, timings)
        resnet = min(zoo.glob("resnet/tv-resnet50*"), default=None)
        if resnet:
            report_speed(table, resnet)


if __name__ == "__main__":
    main()
