"""PFNAS on OFA's Note10 table with OFA's predictor, beside OFA's own evolution.

python -m benchmarks.pfnas scores [--seeds 5]
python -m benchmarks.pfnas table2            the paper's ablation
python -m benchmarks.pfnas promise TABLE     winners measured twice on this machine
"""

import argparse
import contextlib
import io
import random
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import data_folder, seconds, show
from latency_tables import Table, get_space, load_table
from latency_tables.exchange.peers import import_path
from pfnas_client import pfnas
from pfnas_client.embedded import local_device
from tests.support import ofa_package

TRAINED = [20, 27.5, 35, 42.5, 50]
UNSEEN = [23, 25, 30, 33, 40, 46]
BEST_KNOWN = {20: 80.78, 30: 82.94, 40: 84.21, 50: 84.90}


def note10() -> Table:
    space = get_space("ofa-mbv3-w1.2")
    return import_path(space, data_folder() / "note10", space.resolutions)


def predictor() -> str:
    return f"ofa:{data_folder()}/ofa-accuracy/acc_predictor.pth"


def ofa_evolution(table: Table, budget: float) -> tuple[float, float]:
    """Its score and its seconds, with its default settings and its own table reader."""
    accuracy = ofa_package.ofa("tutorial.accuracy_predictor").AccuracyPredictor(False, "cpu")
    accuracy.model.load_state_dict(torch.load(predictor()[4:], "cpu", weights_only=True))
    reader = ofa_package.tutorial_reader(data_folder() / "note10", table.space.resolutions)
    finder = ofa_package.ofa("tutorial.evolution_finder").EvolutionFinder(
        "note10", budget, reader, accuracy
    )
    random.seed(0)
    np.random.seed(0)
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        score = finder.run_evolution_search()[1][0]
    return 100 * score, time.perf_counter() - start


def samples_of(frontier: pfnas.Frontier, budget: float) -> tuple[float, float]:
    """In percent: how many meet the budget, and how much of it the median one uses."""
    ms = frontier.cost(frontier.sample_encoded(budget, 2000))
    return 100 * float(np.mean(ms <= budget)), 100 * float(np.median(ms)) / budget


def scores(seeds: int, with_peer: bool) -> None:
    table, budgets, runs, times = note10(), sorted(TRAINED + UNSEEN), [], []
    for seed in range(seeds):
        start = time.perf_counter()
        frontier = pfnas.search(table, predictor(), TRAINED, seed=seed)
        times.append((time.perf_counter() - start, seconds(lambda f=frontier: f.ask(37.3))))
        runs.append(
            [
                [
                    frontier.ask(b)["accuracy"],
                    frontier.ask(b, refine=False)["accuracy"],
                    *samples_of(frontier, b),
                ]
                for b in budgets
            ]
        )
    names, rows = (
        ("default", "controller alone", "samples meeting it %", "median sample's use %"),
        [],
    )
    for budget, medians in zip(budgets, np.median(runs, axis=0).tolist(), strict=True):
        row = {"budget ms": budget, "trained": "yes" * (budget in TRAINED)}
        row |= dict(zip(names, medians, strict=True)) | {"best known": BEST_KNOWN.get(budget, "")}
        if with_peer:
            row["OFA's evolution"], row["its s"] = ofa_evolution(table, budget)
        rows.append(row)
    show(rows)
    search_s, ask_s = np.median(times, axis=0).tolist()
    show([{"search s": search_s, "new budget ms": 1000 * ask_s}])


def table2() -> None:
    table, rows = note10(), []
    ablation = [(m, alone) for m in ("multi-objective", "paper") for alone in (True, False)]
    for method, per_budget in [*ablation, ("random", False), ("evolution", False)]:
        start = time.perf_counter()
        frontier = pfnas.search(table, predictor(), TRAINED, method=method, per_budget=per_budget)
        row = {
            "method": method + ", one search per budget" * per_budget,
            "s": round(time.perf_counter() - start),
        }
        for budget in TRAINED:
            meeting = f" ({samples_of(frontier, budget)[0]:.0f}%)" if frontier.controllers else ""
            row[f"{budget} ms"] = f"{frontier.ask(budget)['accuracy']:.2f}{meeting}"
        rows.append(row)
    show(rows)


def promise(path: Path) -> None:
    table = load_table(path)
    frontier = pfnas.search(table, predictor())
    budgets = np.linspace(frontier.budgets[0], frontier.budgets[-1], 20).tolist()
    with local_device(runtime=table.target["runtime"]) as client:

        def measure(archs: list[str]) -> list[dict]:
            return client.benchmark(table.space.name, archs, visits=9, fresh=True)

        winners = pfnas.verified(frontier, measure, budgets)
        again = np.array([r["latency_ms"] for r in measure([w["arch"] for w in winners])]) / budgets
    replaced = sum(winner["replaced"] > 0 for winner in winners)
    show(
        [
            {
                "met again, of 20": int((again <= 1).sum()),
                "median use %": 100 * float(np.median(again)),
                "replaced": replaced,
            }
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scores", "table2", "promise"])
    parser.add_argument("table", nargs="?", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--no-peer", action="store_true")
    given = parser.parse_args()
    if given.what == "scores":
        scores(given.seeds, not given.no_peer)
    elif given.what == "table2":
        table2()
    else:
        promise(given.table)


if __name__ == "__main__":
    main()
