"""A table's error on fresh nets, beside a sum of lone blocks and a line through MACs.

    python -m benchmarks.accuracy [--space SPACE] [--builds 3] [--busy] [--fit] [TARGET]

Each build starts from an empty database. The test nets are measured afterwards, in shuffled
passes, and play no part in any fit. Drift is estimated from each build's reference nets alone.
"""

import argparse
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.common import run_latlab, show
from latency_tables import Table, load_table
from latency_tables.fitting.from_measurements import fit_table
from latency_tables.fitting.judging import kendall_tau, mean_error
from latency_tables.spaces.counting import count_many

# Spins on the measuring core from the 20th to the 31st second: a fifth of a default build.
_BUSY = "import time; time.sleep(20); end = time.time() + 11\nwhile time.time() < end: pass"


def visits_by_net(home: Path, *roles: str) -> dict[str, list[float]]:
    query = "SELECT role, label, latency_ms FROM items JOIN measurements ON id = item_id"
    found = defaultdict(list)
    with closing(sqlite3.connect(home / "latlab.db")) as db:
        for role, label, ms in db.execute(f"{query} ORDER BY measured_at"):
            if role in roles:
                found[label].append(ms)
    return found


def winners(table: Table) -> list[str]:
    """Where a search goes: the most MACs that the table allows under each of six budgets."""
    space, rng = table.space, np.random.default_rng(0)
    start, found = space.sample_encoded(2000, 0), []
    for budget in np.quantile(table.predict_many(start), np.linspace(0.05, 0.95, 6)):
        nets = start
        for _ in range(25):
            fits = nets[table.predict_many(nets) <= budget]
            best = fits[np.argsort(-count_many(space, fits)[:, 1])[:20]]
            children = np.repeat(best, 20, axis=0)
            mutated = rng.random(children.shape) < 0.08
            nets = np.vstack([best, np.where(mutated, space.sample_encoded(400, rng), children)])
        found += space.texts(best[:1])
    return found


def baselines(table: Table, home: Path, nets: list[str]) -> dict[str, np.ndarray]:
    space, fitted = table.space, visits_by_net(home, "fit")
    lone = np.array([row.lone_ms for row in table.body.rows] + [0], dtype=float)
    ms = np.array([np.median(visits) for visits in fitted.values()])
    macs = [count_many(space, space.encode(archs))[:, 1] for archs in (list(fitted), nets)]
    return {
        "lone sum": lone[table.layout.rows_of(space.encode(nets))].sum(axis=1),
        "MACs fit": np.polyval(np.polyfit(macs[0], ms, 1, w=1 / ms), macs[1]),
    }


def judge(
    table: Table, home: Path, visits: dict[str, list[float]], nets: list[str], edges: list[str]
) -> dict[str, float]:
    truth, edge_truth = (np.array([np.median(visits[n]) for n in each]) for each in (nets, edges))
    references = table.heading.references
    drift = np.exp(np.mean([np.log(np.median(visits[r.arch]) / r.latency_ms) for r in references]))
    predicted, (low, high) = table.predict_many(nets), table.bounds(nets)
    # A disturbed visit is made again, so some nets have more visits than others.
    singles = [low[at] <= ms <= high[at] for at, net in enumerate(nets) for ms in visits[net]]
    at_edges = table.predict_many(edges) * drift
    return {
        "raw %": mean_error(predicted, truth),
        "drift %": 100 * float(drift - 1),
        "corrected %": mean_error(predicted * drift, truth),
        "within 5%": 100 * float(np.mean(abs(predicted * drift / truth - 1) <= 0.05)),
        "tau": kendall_tau(predicted, truth),
        "covered %": 100 * float(np.mean((low <= truth) & (truth <= high))),
        "single visits covered %": 100 * float(np.mean(singles)),
        "ends %": mean_error(at_edges[:2], edge_truth[:2]),
        "winners %": mean_error(at_edges[2:], edge_truth[2:]),
    } | {
        f"{name} %": mean_error(ms * drift, truth)
        for name, ms in baselines(table, home, nets).items()
    }


def from_200_rows(table: Table, home: Path, nets: list[str], truth: np.ndarray) -> None:
    """`latlab fit` on single visits to 200 nets, with no lone blocks to go on."""
    rows = list(visits_by_net(home, "fit").items())[:200]
    ms = np.array([visits[0] for _, visits in rows])
    fitted = fit_table(table.space, table.space.encode([arch for arch, _ in rows]), ms)
    low, high = fitted.bounds(nets)
    covered = 100 * float(np.mean((low <= truth) & (truth <= high)))
    show(
        [
            {
                "fit from rows": len(rows),
                "raw %": mean_error(fitted.predict_many(nets), truth),
                "covered %": covered,
            }
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--space", default="ofa-mbv3-w1.2")
    parser.add_argument("--builds", type=int, default=3)
    parser.add_argument("--nets", type=int, default=100)
    parser.add_argument("--visits", type=int, default=12)
    parser.add_argument("--seconds")
    parser.add_argument("--busy", action="store_true", help="disturb every second build")
    parser.add_argument("--fit", action="store_true", help="also fit a table to 200 of the visits")
    parser.add_argument("--keep", type=Path, help="a folder to leave the tables and databases in")
    given, target = parser.parse_known_args()
    if given.busy:
        target += ["--cores", "1"]

    with tempfile.TemporaryDirectory() as scratch:
        folder, rows, built = given.keep or Path(scratch), [], []
        for number in range(given.builds):
            home, busy = folder / f"build{number}", given.busy and number % 2
            home.mkdir(parents=True)
            spinner = subprocess.Popen([sys.executable, "-c", _BUSY]) if busy else None
            if spinner:
                os.sched_setaffinity(spinner.pid, {1})
            dial = ["--seconds", given.seconds] if given.seconds else []
            ran = run_latlab(
                "build", given.space, "-o", home / "table.json", *dial, *target, home=home
            )
            if spinner:
                spinner.wait()
            built.append((load_table(home / "table.json"), home))
            rows.append(
                {"build": "busy" if busy else number + 1, "s": ran.seconds, "MB": ran.peak_mb}
            )

        table = built[0][0]
        nets = table.space.texts(table.space.sample_encoded(given.nets))
        edges = [str(table.space.smallest()), str(table.space.largest()), *winners(table)]
        references = [net.arch for each, _ in built for net in each.heading.references]
        (folder / "nets.json").write_text(json.dumps(nets + edges + references))
        test = ["--file", folder / "nets.json", "--visits", given.visits]
        run_latlab("bench", given.space, *test, *target, home=folder / "test")
        visits = visits_by_net(folder / "test", "bench")

        for row, (each, home) in zip(rows, built, strict=True):
            row |= judge(each, home, visits, nets, edges) | {"verdict": each.error.verdict}
        if len(rows) > 1 and not given.busy:
            figures = [name for name in rows[0] if name not in ("build", "verdict")]
            rows.append(
                {"build": "median"} | {n: float(np.median([r[n] for r in rows])) for n in figures}
            )
        halves = [np.array([np.median(visits[net][half::2]) for net in nets]) for half in (0, 1)]
        print(given.space, *target, "on", table.target.hardware)
        print(f"truth: split-half noise {mean_error(*halves):.2f}%, tau {kendall_tau(*halves)}\n")
        show(rows)
        if given.fit:
            from_200_rows(*built[-1], nets, np.array([np.median(visits[net]) for net in nets]))


if __name__ == "__main__":
    main()
