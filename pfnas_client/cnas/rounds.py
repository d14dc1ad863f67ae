"""Runs a CNAS search: rounds of proposing and evaluating nets, saved as they go."""

import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from latency_tables.base.outputs import require_replaceable
from latency_tables.errors import InputError, MeasurementError, listing
from latency_tables.spaces.choices import Encoded
from pfnas_client.cnas.evaluation import Evaluate, evaluate_here, ray_cluster
from pfnas_client.cnas.history import Evaluation, History, scored_nets
from pfnas_client.cnas.limits import Limits
from pfnas_client.cnas.proposals import NETS_PER_ROUND, propose
from pfnas_client.cnas.released import released_key
from pfnas_client.cnas.saved_search import (
    SAVED_SEARCH,
    VERSION,
    SavedSearch,
    read_saved_search,
    write_saved_search,
)
from pfnas_client.progress import ReportProgress, ignore_progress
from pfnas_client.results_folder import Receipt
from pfnas_client.search.accuracy import OldScores
from pfnas_client.search.settings import SearchSettings, settings_change, space_settings, table_hash
from pfnas_client.search.sources import AccuracySource, SourceOptions, open_accuracy

METHODS = ("feasible", "paper")
DEFAULT_EVALUATIONS, MAX_EVALUATIONS = 340, 10_000

_SAVE_EVERY_S = 0.5  # Otherwise cheap evaluations would spend most of their time on saving.


def search(
    limits: Limits,
    accuracy: AccuracySource,
    *,
    evaluations: int = DEFAULT_EVALUATIONS,
    method: str = "feasible",
    seed: int = 0,
    checkpoint: str | PathLike[str] | None = None,
    force: bool = False,
    options: SourceOptions | None = None,
    ray_address: str | None = None,
    progress: ReportProgress = ignore_progress,
) -> History:
    """Evaluates nets until there are `evaluations` of them, or until no new net is left.

    With a `checkpoint` file it saves its scores, and goes on from those that the file holds. If
    they are of another search it raises an InputError or, with `force`, starts again.
    """
    run = Search(limits, accuracy, evaluations, method, seed, options, ray_address)
    if checkpoint:
        run.keep_in(Path(checkpoint), force)
    return run.finish(progress)


class Search:
    """The steps of `search`, for a caller that has work to do between them."""

    def __init__(
        self,
        limits: Limits,
        source: AccuracySource,
        evaluations: int,
        method: str,
        seed: int,
        options: SourceOptions | None,
        ray_address: str | None,
    ) -> None:
        if method not in METHODS:
            raise InputError(f"unknown method {method!r}; there are {listing(METHODS)}")
        if not 1 <= evaluations <= MAX_EVALUATIONS:
            raise InputError(f"give 1 to {MAX_EVALUATIONS:,} evaluations, not {evaluations}")
        self._source, self._options = source, options or SourceOptions()
        self._total, self._method, self._seed = evaluations, method, seed
        self._ray_address = ray_address
        # It is opened here even for a cluster, so that a bad source fails at once.
        self.accuracy = open_accuracy(source, limits.space, self._options)
        self.history = History(limits)
        self.receipts: list[Receipt] = []
        """These are saved with the scores."""
        self._settings = _describe_settings(limits, method, seed)
        self._path: Path | None = None
        self._force, self._saved_at = False, -np.inf

    def keep_in(self, path: Path, force: bool) -> None:
        """Names the file that the search is saved to, and takes over the scores that it holds."""
        saved = read_saved_search(path)
        require_replaceable(path, SAVED_SEARCH, force=force, inputs=self.accuracy.inputs)
        self._path, self._force = path, force
        if saved is None:
            return
        self.receipts = saved.receipts
        change = self._change_since(saved)
        if change is None:
            self.history = History(
                self.history.limits, saved.evaluations, saved.rounds, saved.pending
            )
        elif not force:
            raise InputError(
                f"the scores in {path} are of another search: {change}. Go back to how things "
                "were, choose another -o, or add --force to start again"
            )

    def finish(self, progress: ReportProgress) -> History:
        """Runs the rounds that are left, and saves the scores however that ends."""
        try:
            with self._evaluator() as evaluate:
                self._run_rounds(evaluate, progress)
        finally:
            self.save(finished=True)
        return self.history

    def save(self, finished: bool) -> None:
        """Writes the file, if there is one. A search that has no score yet leaves nothing."""
        history = self.history
        if self._path is None or history.failures == len(history.evaluations):
            return
        saved = SavedSearch(
            version=VERSION,
            settings=self._settings,
            fingerprint=self.accuracy.fingerprint(finished),
            receipts=self.receipts,
            pending=history.pending,
            rounds=history.rounds,
            evaluations=history.evaluations,
        )
        write_saved_search(self._path, saved, force=self._force)
        self._saved_at = time.monotonic()

    def _change_since(self, saved: SavedSearch) -> str | None:
        """Says why the saved scores do not belong to this search, or returns None if they do."""
        limits = self.history.limits
        if saved.version == 1:
            key = released_key(limits, self._source, self._options, self._method, self._seed)
            if key != saved.key:
                return "it has other settings, another space or another accuracy source"
        elif saved.settings != self._settings:
            return settings_change(saved.settings, self._settings)
        nets, scores = scored_nets(limits.space, saved.evaluations)
        rescore = self._score_on_cluster if self._ray_address else None
        return self.accuracy.change_since(OldScores(nets, scores, saved.fingerprint), rescore)

    def _score_on_cluster(self, net: Encoded) -> float:
        with self._evaluator() as evaluate:
            (evaluation,) = evaluate(self.accuracy.space.texts(net))
        if evaluation.accuracy is None:
            raise InputError(evaluation.error)
        return evaluation.accuracy

    def _evaluator(self) -> AbstractContextManager[Evaluate]:
        if self._ray_address is None:
            return nullcontext(partial(evaluate_here, self.accuracy))
        return ray_cluster(self._ray_address, self._source, self.accuracy.space, self._options)

    def _run_rounds(self, evaluate: Evaluate, progress: ReportProgress) -> None:
        history = self.history
        while len(history.evaluations) < self._total:
            if not history.pending:
                self._propose()
            if not history.pending:
                return
            for evaluation in evaluate(history.pending[: self._total - len(history.evaluations)]):
                self._record(evaluation)
                done, failures = len(history.evaluations), history.failures
                remark = f", {failures} failed" if failures else ""
                progress(done / self._total, f"{done} nets evaluated{remark}")

    def _propose(self) -> None:
        history = self.history
        # Each round has a seed of its own, so that a resumed search makes the same choices.
        rng = np.random.default_rng([self._seed, len(history.evaluations)])
        with threadpool_limits(1, "blas"):
            archs, record = propose(history, self._method, self._total, rng)
        if archs:
            history.pending = archs
            history.rounds.append(record)

    def _record(self, evaluation: Evaluation) -> None:
        """Adds the evaluation of the first pending arch. It stops a search in which all fail."""
        history = self.history
        history.evaluations.append(replace(evaluation, round=len(history.rounds) - 1))
        history.pending = history.pending[1:]
        done = len(history.evaluations)
        has_tried_enough = done >= min(NETS_PER_ROUND, self._total) or not history.pending
        if has_tried_enough and history.failures == done:
            raise MeasurementError(f"the first {done} nets all failed: {evaluation.error}")
        if time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            self.save(finished=False)


def _describe_settings(limits: Limits, method: str, seed: int) -> SearchSettings:
    constraints = limits.constraints
    return space_settings(limits.space) | {
        "the limits": listing(f"{each.cost.kind} {float(each.limit)}" for each in constraints),
        "the weights": listing(each.weight for each in constraints),
        "the tables": listing(map(table_hash, limits.tables)),
        "the method": method,
        "the seed": str(seed),
    }
