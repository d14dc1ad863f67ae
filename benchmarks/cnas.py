"""CNAS's default method beside the paper's settings.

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
from benchmarks.pfnas import note10, predictor
from latency_tables import get_space
from latency_tables.exchange.records import read_records
from latency_tables.fitting.judging import kendall_tau
from pfnas_client import cnas
from pfnas_client.search.sources import SourceOptions, open_accuracy
from pfnas_client.training import run
from pfnas_client.training.checkpoints import read_checkpoint


def hypervolume(seeds: int) -> None:
    table = note10()
    limits = cnas.Limits(table.space, params=6e6, latency=[(table, 30)])
    # Fixed before any search: the worst score and Φ among random feasible nets.
    sample = limits.sample(np.random.default_rng(0))
    worst = open_accuracy(predictor(), table.space)(sample).min()
    volume = HV(ref_point=np.array([-worst, 1.1 * limits.phi(sample).max()]))

    def after(outcome: cnas.History, count: int) -> float:
        nets, accuracy = (each[:count] for each in outcome.scored())
        return float(volume(np.column_stack([-accuracy, limits.phi(nets)])[limits.feasible(nets)]))

    rows = []
    for seed in range(seeds):
        theirs = cnas.search(limits, predictor(), method="paper", seed=seed)
        ours = cnas.search(limits, predictor(), evaluations=170, seed=seed)
        goal = after(theirs, 340)
        rows.append({
            "seed": seed,
            "paper's settings, 340": goal,
            "default, 170": after(ours, 170),
            "evaluations to match": next((n for n in range(1, 171) if after(ours, n) >= goal), 999),
            "slowest round s": max(each.seconds for each in ours.rounds + theirs.rounds),
        })  # fmt: skip
    show(
        [
            *rows,
            {name: float(np.median([row[name] for row in rows])) for name in rows[0]}
            | {"seed": "median"},
        ]
    )


def feasible() -> None:
    """Accuracy is a surrogate of the authors' own 340 evaluations."""
    space, source = get_space("cnas-tinyml"), data_folder() / "cnas/tinyml.jsonl"
    limits, rows = cnas.Limits(space, 2.2e6, 7e6, 0.3e6), []
    runs = {"the authors' run": read_records(source, space).nets}
    slowest = {}
    for method in cnas.METHODS:
        outcome = cnas.search(limits, str(source), method=method)
        runs[method], slowest[method] = (
            outcome.scored()[0],
            max(r.seconds for r in outcome.rounds),
        )
    for name, nets in runs.items():
        distinct = len(set(space.texts(nets[limits.feasible(nets)])))
        rows.append(
            {
                "run": name,
                "evaluated": len(nets),
                "distinct feasible": distinct,
                "slowest round s": slowest.get(name, ""),
            }
        )
    show(rows)


def ranking(path: Path, epochs: float, provider: str) -> None:
    net, saved = read_checkpoint(path, get_space("cnas-small"))
    space, archs = net.space, net.space.sample(10, seed=0)
    shared = open_accuracy(f"supernet:{path}", space, SourceOptions(provider=provider))(
        space.encode(archs)
    )
    alone = []
    for arch in archs:
        with tempfile.TemporaryDirectory() as folder:
            result = run.train(
                space, Path(saved["data"]), Path(folder), arch, run.Schedule(epochs), provider
            )
        alone.append(result["accuracy"])
    show(
        [
            {"arch": str(a), "in the supernet": s, "alone": t}
            for a, s, t in zip(archs, shared.tolist(), alone, strict=True)
        ]
    )
    show([{"Kendall's tau": kendall_tau(shared, np.array(alone))}])


if __name__ == "__main__":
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
