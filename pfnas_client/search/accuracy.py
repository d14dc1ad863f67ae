"""An accuracy source that is open, and the check that it still gives the scores it once gave."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from pfnas_client.results_folder import file_sha256
from pfnas_client.search.triplets import ScoreNets

Rescore = Callable[[Encoded], float]
"""Scores an array of one net anew, or raises an InputError."""

_SAME_SCORE = 1e-5  # Scores within this share are equal. A predictor's fp32 rounding is less.
_MAX_REPEATS = 4
_FAR_BEYOND_NOISE = 20  # This is a multiple of the range of the repeated scores.


@dataclass(frozen=True)
class Fingerprint:
    """Hashes of what a source's scores depend on. A search stores this beside its scores."""

    parts: dict[str, str]
    """The hash of each module, variable or data set, by the words that a message uses for it."""
    files: dict[str, str] = field(default_factory=dict)
    """The hash of each file that a user's function has read, by its path."""


class OldScores(NamedTuple):
    """Scores that a search has stored."""

    nets: Encoded
    scores: Floats
    fingerprint: Fingerprint | None = None
    """The files of the first release have none."""


class Accuracy:
    """Gives the accuracy of encoded nets, and raises an InputError for one that is not finite.

    A `cheap` source may be asked about a million nets. The `parts` are those of a `Fingerprint`,
    and the `inputs` are the files that the source was made from.
    """

    def __init__(
        self,
        space: Space,
        score: ScoreNets,
        *,
        cheap: bool,
        parts: dict[str, str] | None = None,
        inputs: tuple[Path, ...] = (),
    ) -> None:
        self.space, self.cheap, self.inputs = space, cheap, inputs
        self._score, self._parts = score, parts or {}

    def __call__(self, nets: Encoded) -> Floats:
        scores = self._score(nets) if len(nets) else np.empty(0)
        is_finite = np.isfinite(scores)
        if not is_finite.all():
            first = int(is_finite.argmin())
            arch = self.space.texts(nets[[first]])[0]
            raise InputError(f"the accuracy of {arch} is {scores[first]}")
        return scores

    def fingerprint(self, finished: bool = False) -> Fingerprint:
        """Returns what the scores so far depend on. Pass `finished` when no more will be asked."""
        return Fingerprint(self._parts)

    def change_since(self, old: OldScores, rescore: Rescore | None = None) -> str | None:
        """Says how the source has changed since it gave the old scores, or returns None.

        Where it has to score a net again, it uses `rescore`, or else `score_afresh`.
        """
        if old.fingerprint is None:
            return self._change_in_scores(old, rescore)
        return self._change_in_hashes(old.fingerprint)

    def score_afresh(self, net: Encoded) -> float:
        """Returns the score of an array of one net, without using any that was remembered."""
        return float(self(net)[0])

    def _change_in_hashes(self, earlier: Fingerprint) -> str | None:
        # A new part needs no check: some old part had to change in order to refer to it.
        for label, old_hash in reversed(earlier.parts.items()):
            if self._parts.get(label) != old_hash:
                return f"there is a change in {label}"
        for path, old_hash in earlier.files.items():
            if file_sha256(Path(path)) != old_hash:
                return f"there is a change in the file {path}"
        return None

    def _change_in_scores(self, old: OldScores, rescore: Rescore | None) -> str | None:
        """Scores the best of the old nets again, and says so if noise cannot explain the result.

        One evaluation settles it for a source that repeats itself exactly and has not changed.
        """
        if not len(old.nets):
            return None
        net, old_score = old.nets[[old.scores.argmax()]], float(old.scores.max())
        repeats = []
        for _ in range(_MAX_REPEATS):
            try:
                repeats.append((rescore or self.score_afresh)(net))
            except InputError as error:
                return f"a net that had a score now has none ({error})"
            if np.isclose(repeats[-1], old_score, rtol=_SAME_SCORE, atol=0):
                return None
        if abs(np.mean(repeats) - old_score) <= _FAR_BEYOND_NOISE * np.ptp(repeats):
            return None
        arch = self.space.texts(net)[0]
        return f"{arch} scored {old_score:.6g} then, and scores {repeats[-1]:.6g} now"
