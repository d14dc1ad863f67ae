"""Measures PFNAS on OFA's Note10 table with OFA's predictor, beside OFA's own evolution.

python -m benchmarks.pfnas scores [--seeds 5]
python -m benchmarks.pfnas table2            the paper's ablation
python -m benchmarks.pfnas promise TABLE     winners measured twice on this machine
"""

import argparse
import contextlib
import io
import random
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import data_folder, seconds, show
from latency_tables import Table, get_space, load_table
from latency_tables.exchange.peers import import_path
from pfnas_client import pfnas
from pfnas_client.embedded import local_device
from tests.support import ofa_package

TRAINED_BUDGETS = [20, 27.5, 35, 42.5, 50]
UNSEEN_BUDGETS = [23, 25, 30, 33, 40, 46]
BEST_KNOWN_SCORES = {20: 80.78, 30: 82.94, 40: 84.21, 50: 84.90}


def note10() -> Table:
    """Returns OFA's published table for the Galaxy Note10."""
    space = get_space("ofa-mbv3-w1.2")
    return import_path(space, data_folder() / "note10", space.resolutions)


def predictor_file() -> Path:
    """Returns the path of OFA's published accuracy predictor."""
    return data_folder() / "ofa-accuracy/acc_predictor.pth"


def predictor() -> str:
    """Returns that predictor as an accuracy source."""
    return f"ofa:{predictor_file()}"


def ofa_evolution(table: Table, budget: float) -> tuple[float, float]:
    """Returns the score and the seconds of OFA's search, with its defaults and its own reader."""
    accuracy = ofa_package.ofa("tutorial.accuracy_predictor").AccuracyPredictor(False, "cpu")
    accuracy.model.load_state_dict(torch.load(predictor_file(), "cpu", weights_only=True))
    reader = ofa_package.tutorial_reader(data_folder() / "note10", table.space.resolutions)
    finders = ofa_package.ofa("tutorial.evolution_finder")
    finder = finders.EvolutionFinder("note10", budget, reader, accuracy)
    random.seed(0)
    np.random.seed(0)
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        _, (score, *_) = finder.run_evolution_search()
    return 100 * score, time.perf_counter() - start


def figures_at(frontier: pfnas.Frontier, budget: float) -> dict[str, float]:
    """Returns the winners' scores at a budget, and how the controller's own samples use it."""
    ms = frontier.cost(frontier.sample_encoded(budget, 2000))
    return {
        "default": frontier.ask(budget)["accuracy"],
        "controller alone": frontier.ask(budget, refine=False)["accuracy"],
        "samples meeting it %": 100 * float(np.mean(ms <= budget)),
        "median sample's use %": 100 * float(np.median(ms)) / budget,
    }


def medians(rows: list[dict[str, float]]) -> dict[str, float]:
    """Returns the median of each column."""
    return {name: float(np.median([row[name] for row in rows])) for name in rows[0]}


def scores(seeds: int, with_peer: bool) -> None:
    """Prints the median over the seeds at each budget, and then the time that a search takes."""
    table, frontiers, timings = note10(), [], []
    for seed in range(seeds):
        start = time.perf_counter()
        frontiers.append(pfnas.search(table, predictor(), TRAINED_BUDGETS, seed=seed))
        search_s = time.perf_counter() - start
        ask_s = seconds(partial(frontiers[-1].ask, 37.3))
        timings.append({"search s": search_s, "new budget ms": 1000 * ask_s})
    rows = []
    for budget in sorted(TRAINED_BUDGETS + UNSEEN_BUDGETS):
        row = {"budget ms": budget, "trained": "yes" if budget in TRAINED_BUDGETS else ""}
        row |= medians([figures_at(frontier, budget) for frontier in frontiers])
        row["best known"] = BEST_KNOWN_SCORES.get(budget, "")
        if with_peer:
            row["OFA's evolution"], row["its s"] = ofa_evolution(table, budget)
        rows.append(row)
    show(rows)
    show([medians(timings)])


def table2() -> None:
    """Prints each baseline's scores, with the share of its samples that meet the budget."""
    table, rows = note10(), []
    learned = [(name, alone) for name in ("multi-objective", "paper") for alone in (True, False)]
    for method, per_budget in [*learned, ("random", False), ("evolution", False)]:
        start = time.perf_counter()
        frontier = pfnas.search(
            table, predictor(), TRAINED_BUDGETS, method=method, per_budget=per_budget
        )
        label = f"{method}, one search per budget" if per_budget else method
        row = {"method": label, "s": round(time.perf_counter() - start)}
        for budget in TRAINED_BUDGETS:
            cell = f"{frontier.ask(budget)['accuracy']:.2f}"
            if frontier.controllers:
                cell += f" ({figures_at(frontier, budget)['samples meeting it %']:.0f}%)"
            row[f"{budget} ms"] = cell
        rows.append(row)
    show(rows)


def promise(path: Path) -> None:
    """Verifies winners for 20 budgets, and prints how many meet them when measured once more."""
    table = load_table(path)
    frontier = pfnas.search(table, predictor())
    budgets = np.linspace(frontier.budgets[0], frontier.budgets[-1], 20).tolist()
    with local_device(runtime=table.target.runtime) as client:
        measure = partial(client.benchmark, table.space.name, visits=9, fresh=True)
        winners = [each for each in pfnas.verified(frontier, measure, budgets) if each["arch"]]
        again = measure([winner["arch"] for winner in winners])
    pairs = zip(winners, again, strict=True)
    shares = np.array([result["latency_ms"] / winner["budget_ms"] for winner, result in pairs])
    row = {
        "met again, of 20": int((shares <= 1).sum()),
        "median use %": 100 * float(np.median(shares)),
        "replaced": sum(winner["replaced"] > 0 for winner in winners),
    }
    show([row])


def main() -> None:
    """Runs the benchmark that the command line names."""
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
