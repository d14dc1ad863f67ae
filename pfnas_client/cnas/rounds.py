"""The search: a first sample, then rounds of surrogate, NSGA-II and evaluation."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting
from threadpoolctl import threadpool_limits

from latency_tables.base.arrays import Floats
from latency_tables.base.disk import read_bytes, write_whole
from latency_tables.base.identifiers import digest
from latency_tables.errors import InputError, MeasurementError, listing
from latency_tables.spaces.choices import Encoded
from pfnas_client.cnas import proposals
from pfnas_client.cnas.evaluation import Evaluation, evaluator
from pfnas_client.cnas.limits import Limits
from pfnas_client.cnas.surrogates import best_surrogate
from pfnas_client.search.accuracy import Source, SourceOptions, fingerprint
from pfnas_client.search.features import one_hot

METHODS = ("feasible", "paper")
MAX_EVALUATIONS = 10_000
_SAVE_EVERY_S = 0.5  # cheap evaluations would spend their time on the checkpoint
_ROUND, _MIN_SCORED = 8, 6


@dataclass
class Outcome:
    limits: Limits
    evaluations: list[Evaluation] = field(default_factory=list)
    rounds: list[dict[str, Any]] = field(default_factory=list)

    def scored(self) -> tuple[Encoded, Floats]:
        good = [each for each in self.evaluations if "accuracy" in each]
        nets = self.limits.space.encode([each["arch"] for each in good])
        return nets, np.array([each["accuracy"] for each in good])

    def top(self, count: int) -> list[dict[str, Any]]:
        """Feasible nets only: front by front of accuracy against Φ, the most accurate first."""
        limits, (nets, accuracy) = self.limits, self.scored()
        fits = limits.feasible(nets)
        if not fits.any():
            raise MeasurementError(
                f"none of the {len(nets)} nets that were scored meets the limits"
            )
        nets, accuracy = nets[fits], accuracy[fits]
        phi = limits.phi(nets)
        ranks = NonDominatedSorting().do(np.column_stack([-accuracy, phi]), return_rank=True)[1]
        best = np.lexsort((-accuracy, ranks))[:count]
        results = []
        for at, arch in zip(best, limits.space.decode(nets[best]), strict=True):
            latencies = [table.predict(arch).result() for table in limits.tables]
            head = {"arch": str(arch), "accuracy": float(accuracy[at]), "phi": float(phi[at])}
            tail = {"latencies": latencies, "space": limits.space.name, "subnet": arch.to_dict()}
            results.append(
                head
                | (latencies[0] if latencies else {"latency_ms": None})
                | arch.counts._asdict()
                | tail
            )
        return results


def search(
    limits: Limits,
    accuracy: Source,
    *,
    evaluations: int = 340,
    method: str = "feasible",
    seed: int = 0,
    checkpoint: Path | None = None,
    options: SourceOptions | None = None,
    ray_address: str | None = None,
    progress: Callable[[float, str], None] = lambda share, note: None,
) -> Outcome:
    """It ends sooner if no new net is left. With a `checkpoint` file, it resumes."""
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}; there are {listing(METHODS)}")
    if not 1 <= evaluations <= MAX_EVALUATIONS:
        raise InputError(f"give 1 to {MAX_EVALUATIONS:,} evaluations, not {evaluations}")
    space, options, outcome = limits.space, options or SourceOptions(), Outcome(limits)
    figures = [(each.name, str(each.limit), each.weight) for each in limits.figures]
    source = fingerprint(accuracy)
    key = digest([space.key, space.resolutions, figures, source, options[:3], method, seed])
    pending, saved_at = _resume(outcome, checkpoint, key), -np.inf

    def save() -> None:
        nonlocal saved_at
        if checkpoint and any("accuracy" in each for each in outcome.evaluations):
            found = {"rounds": outcome.rounds, "evaluations": outcome.evaluations}
            write_whole(checkpoint, json.dumps({"key": key, "pending": pending} | found).encode())
            saved_at = time.monotonic()

    with evaluator(accuracy, space, options, ray_address) as evaluate, ExitStack() as ending:
        ending.callback(save)
        while (left := evaluations - len(outcome.evaluations)) > 0:
            if not pending:
                with threadpool_limits(1, "blas"):
                    pending = _propose(
                        outcome,
                        method,
                        evaluations,
                        np.random.default_rng([seed, len(outcome.evaluations)]),
                    )
            if not pending:
                break
            for evaluation in evaluate(pending[:left]):
                outcome.evaluations.append(evaluation | {"round": len(outcome.rounds) - 1})
                pending, done = pending[1:], len(outcome.evaluations)
                failed = sum("error" in each for each in outcome.evaluations)
                if failed == done and (done >= _ROUND or done == evaluations or not pending):
                    raise MeasurementError(
                        f"the first {done} nets all failed: {evaluation['error']}"
                    )
                if time.monotonic() - saved_at > _SAVE_EVERY_S:
                    save()
                progress(
                    done / evaluations,
                    f"{done} nets evaluated" + f", {failed} failed" * bool(failed),
                )
    return outcome


def _resume(outcome: Outcome, checkpoint: Path | None, key: str) -> list[str]:
    if checkpoint is None or not checkpoint.exists():
        return []
    content = read_bytes(checkpoint, 64 * 2**20)
    try:
        state = json.loads(content)
        outcome.evaluations, outcome.rounds, is_ours = (
            state["evaluations"],
            state["rounds"],
            state["key"] == key,
        )
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{checkpoint} is not a search's checkpoint") from None
    if not is_ours:
        raise InputError(
            f"{checkpoint} is of a search with other settings, or from before its accuracy source "
            "was edited; go back to those, or choose another -o"
        )
    return list(state["pending"])


def _propose(outcome: Outcome, method: str, total: int, rng: np.random.Generator) -> list[str]:
    limits, space, began = outcome.limits, outcome.limits.space, time.perf_counter()
    tried = {each["arch"] for each in outcome.evaluations}

    def new(nets: Encoded) -> Encoded:
        texts = space.texts(nets)
        first = {text: at for at, text in reversed(list(enumerate(texts))) if text not in tried}
        return nets[sorted(first.values())]

    nets, accuracy = outcome.scored()
    record: dict[str, Any] = {"surrogate": None, "kendall_tau": None}
    if len(nets) < _MIN_SCORED and method == "paper":
        ends = space.encode([space.smallest(), space.largest()])
        chosen = new(np.vstack([ends, space.sample_encoded(400, rng)]))[:100]
    elif len(nets) < _MIN_SCORED:
        pool = new(limits.sample(rng))
        chosen = np.vstack([pool[:1], pool[1:][np.argsort(-limits.phi(pool[1:]))[:1]], pool[1:]])
        chosen = new(chosen)[: max(_ROUND, min(24, total // 2))]
    else:
        sizes = np.log(limits.values(nets)[:, :3])
        centre, scale = sizes.mean(axis=0), sizes.std(axis=0) + 0.02

        def features(some: Encoded) -> Floats:
            return np.hstack(
                [one_hot(space, some), (np.log(limits.values(some)[:, :3]) - centre) / scale]
            )

        record["surrogate"], record["kendall_tau"], predict = best_surrogate(
            features(nets), accuracy
        )
        chosen = (_as_the_paper if method == "paper" else _among_feasible)(
            limits, lambda some: predict(features(some)), nets, accuracy, new, rng
        )
    if len(chosen):
        outcome.rounds.append(record | {"seconds": round(time.perf_counter() - began, 2)})
    return space.texts(chosen)


New = Callable[[Encoded], Encoded]  # keeps the nets not tried yet, once each


def _as_the_paper(
    limits: Limits,
    score: proposals.Score,
    nets: Encoded,
    accuracy: Floats,
    new: New,
    rng: np.random.Generator,
) -> Encoded:
    phi = limits.phi(nets)
    front = NonDominatedSorting().do(
        np.column_stack([-accuracy, phi]), only_non_dominated_front=True
    )
    last, seen = proposals.nsga2(
        limits, score, np.resize(nets[front], (max(40, len(front)), nets.shape[1])), 40, 20, rng
    )
    pool = new(last)
    if len(pool) < _ROUND:
        pool = new(np.vstack([last, seen[::-1]]))[:40]
    return pool[proposals.spread_out(limits.phi(pool), phi[front], _ROUND)]


def _among_feasible(
    limits: Limits,
    score: proposals.Score,
    nets: Encoded,
    accuracy: Floats,
    new: New,
    rng: np.random.Generator,
) -> Encoded:
    def within(some: Encoded) -> Floats:
        return np.where(limits.feasible(some), score(some), accuracy.min() - 1)

    start = np.resize(nets[::-1], (max(100, min(len(nets), 400)), nets.shape[1]))
    seen = proposals.nsga2(limits, within, start, 100, 50, rng)[1]
    pool = new(seen[limits.feasible(seen)])
    if len(pool) < _ROUND:
        pool = new(np.vstack([pool, limits.sample(rng)]))
    if not len(pool):
        return pool
    return pool[
        proposals.most_promising(limits.phi(pool), score(pool), limits.phi(nets), accuracy, _ROUND)
    ]
