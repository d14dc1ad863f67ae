"""`fit` on every column of HELP's measurements, beside an additive fit and a five-term fit.

    python -m benchmarks.help_grid [--draws 20]

It fits rows drawn from the first 4,000 and tests on the rest. The 10-row figure is the median over
the draws. There is only one way to draw 4,000.
"""

import argparse

import numpy as np
from scipy import optimize, stats

from benchmarks.common import data_folder, show
from latency_tables import get_space
from latency_tables.exchange.records import read_records
from latency_tables.fitting.from_measurements import fit_table
from latency_tables.fitting.judging import mean_error
from latency_tables.fitting.regression import Observations, fit_rows
from latency_tables.fitting.row_features import RowFeatures
from latency_tables.spaces.layout import lay_out

TRAIN = 4000


def grid(name: str, file: str, draws: int) -> list[dict]:
    records = read_records(data_folder() / "help" / file, get_space(name))
    space = get_space(name).at(set(records.nets[:, -1].tolist()))
    traits = RowFeatures(lay_out(space))
    usage, test = traits.usage(records.nets), records.nets[TRAIN:]
    terms = usage @ traits.terms[:, :6]
    terms /= terms.mean(axis=0)
    rows = []
    for column in [c for c in records.columns if c not in ("idx", "r", *space.choices.fields)]:
        ms = records.milliseconds(column)
        visits = Observations(usage, ms, np.ones(len(ms)), np.zeros(len(ms), np.intp))

        def judged(predicted: np.ndarray, truth: np.ndarray = ms[TRAIN:]) -> tuple[float, float]:
            return stats.spearmanr(predicted, truth)[0], mean_error(predicted, truth)

        def cell(pair) -> str:
            return f"{pair[0]:.4f} / {pair[1]:.2f}"

        # The same fit as `fit_table`'s, without its cross-validation.
        tens = [
            np.sort(np.random.default_rng(s).choice(TRAIN, 10, replace=False)) for s in range(draws)
        ]
        few = np.median(
            [judged(usage[TRAIN:] @ fit_rows(traits, visits[ten]).row_ms) for ten in tens], 0
        )
        table = fit_table(space, records.nets[:TRAIN], ms[:TRAIN])
        low, high = table.bounds(test)
        relative = usage[:TRAIN].multiply(1 / ms[:TRAIN, None]).tocsr()
        gram = (relative.T @ relative).toarray()
        additive = np.linalg.solve(
            gram + 1e-9 * gram.max() * np.eye(len(gram)), relative.sum(axis=0)
        )
        five = optimize.nnls(terms[:TRAIN] / ms[:TRAIN, None], np.ones(TRAIN))[0]
        rows.append({
            name: column,
            "10 rows": cell(few),
            "4,000 rows": cell(judged(table.predict_many(test))),
            "additive": cell(judged(usage[TRAIN:] @ additive)),
            "five terms": cell(judged(terms[TRAIN:] @ five)),
            "covered %": round(100 * np.mean((low <= ms[TRAIN:]) & (ms[TRAIN:] <= high)), 1),
        })  # fmt: skip
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20)
    count = parser.parse_args().draws
    print("Each cell is Spearman's rho / mean error in percent.\n")
    show(grid("ofa-mbv3-w1.2", "ofa_latency.csv", count))
    show(grid("fbnet-cifar100", "fbnet_latency.csv", count))
