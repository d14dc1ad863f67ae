"""Measures CNAS's default method beside the paper's settings.

python -m benchmarks.cnas hypervolume [--seeds 5]
python -m benchmarks.cnas feasible
python -m benchmarks.cnas ranking SUPERNET [--epochs 5] [--train-on cpu]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from pymoo.indicators.hv import HV

from benchmarks.common import data_folder, show
from benchmarks.pfnas import medians, note10, predictor
from latency_tables import get_space
from latency_tables.exchange.records import read_records
from latency_tables.fitting.judging import kendall_tau
from latency_tables.spaces.choices import Encoded
from pfnas_client import cnas
from pfnas_client.search.sources import SourceOptions, open_accuracy
from pfnas_client.training import run
from pfnas_client.training.checkpoints import read_checkpoint

PAPERS_EVALUATIONS, OUR_EVALUATIONS = 340, 170


def slowest_round_s(*histories: cnas.History) -> float:
    """Returns the longest time that choosing one round's nets took."""
    return max(each.seconds for history in histories for each in history.rounds)


def hypervolume(seeds: int) -> None:
    """Prints the volume under each method's front, and how soon ours matches the paper's."""
    table = note10()
    limits = cnas.Limits(table.space, params=6e6, latency=[(table, 30)])
    # The reference point is fixed before any search, from random feasible nets.
    sample = limits.sample(np.random.default_rng(0))
    worst = open_accuracy(predictor(), table.space)(sample).min()
    indicator = HV(ref_point=np.array([-worst, 1.1 * limits.phi(sample).max()]))

    def volume(history: cnas.History, evaluations: int) -> float:
        nets, accuracy = (column[:evaluations] for column in history.scored())
        objectives = np.column_stack([-accuracy, limits.phi(nets)])
        return float(indicator(objectives[limits.feasible(nets)]))

    rows = []
    for seed in range(seeds):
        theirs = cnas.search(limits, predictor(), method="paper", seed=seed)
        ours = cnas.search(limits, predictor(), evaluations=OUR_EVALUATIONS, seed=seed)
        goal = volume(theirs, PAPERS_EVALUATIONS)
        matching = (count for count in range(1, OUR_EVALUATIONS + 1) if volume(ours, count) >= goal)
        row = {
            "seed": seed,
            f"paper's settings, {PAPERS_EVALUATIONS}": goal,
            f"default, {OUR_EVALUATIONS}": volume(ours, OUR_EVALUATIONS),
            "evaluations to match": next(matching, np.inf),
            "slowest round s": slowest_round_s(ours, theirs),
        }
        rows.append(row)
    show([*rows, medians(rows) | {"seed": "median"}])


def feasible() -> None:
    """Prints how many feasible nets each method tries, on a fit to the authors' own evaluations."""
    space, source = get_space("cnas-tinyml"), data_folder() / "cnas/tinyml.jsonl"
    limits = cnas.Limits(space, params=2.2e6, macs=7e6, activations=0.3e6)

    def row(name: str, nets: Encoded, slowest_s: float | str) -> dict[str, object]:
        return {
            "run": name,
            "evaluated": len(nets),
            "distinct feasible": len(space.distinct(nets[limits.feasible(nets)])),
            "slowest round s": slowest_s,
        }

    rows = [row("the authors' run", read_records(source, space).nets, "")]
    for method in cnas.METHODS:
        history = cnas.search(limits, str(source), method=method)
        nets, _ = history.scored()
        rows.append(row(method, nets, slowest_round_s(history)))
    show(rows)


def ranking(path: Path, epochs: float, provider: str) -> None:
    """Prints how well a supernet ranks ten nets, against training each of them alone."""
    checkpoint = read_checkpoint(path, get_space("cnas-small"))
    space, data = checkpoint.net.space, Path(checkpoint.run.data)
    archs = space.sample(10, seed=0)
    source = open_accuracy(f"supernet:{path}", space, SourceOptions(provider=provider))
    shared, rows = source(space.encode(archs)), []
    for arch, score in zip(archs, shared.tolist(), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            result = run.train(space, data, Path(folder), arch, run.Schedule(epochs), provider)
        rows.append({"arch": str(arch), "in the supernet": score, "alone": result["accuracy"]})
    show(rows)
    show([{"Kendall's tau": kendall_tau(shared, np.array([row["alone"] for row in rows]))}])


def main() -> None:
    """Runs the benchmark that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["hypervolume", "feasible", "ranking"])
    parser.add_argument("supernet", nargs="?", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=float, default=5)
    parser.add_argument("--train-on", default="cpu")
    given = parser.parse_args()
    if given.what == "ranking":
        ranking(given.supernet, given.epochs, given.train_on)
    elif given.what == "feasible":
        feasible()
    else:
        hypervolume(given.seeds)


if __name__ == "__main__":
    main()
