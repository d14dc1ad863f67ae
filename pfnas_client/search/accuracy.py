"""An accuracy source that is open, and the check that it still gives the scores it once gave."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from pfnas_client.results_folder import file_sha256
from pfnas_client.search.triplets import ScoreNets

SAME_SCORE = 1e-5
"""Scores within this share of each other are equal. A predictor's fp32 rounding is less."""

_MAX_REPEATS = 4
_FAR_BEYOND_NOISE = 20  # This is a multiple of the range of the repeated scores.


@dataclass(frozen=True)
class Fingerprint:
    """Hashes of what a source's scores depend on. A search stores this beside its scores."""

    parts: dict[str, str]
    """The hash of each module, variable or data set, by the words that a message uses for it."""
    files: dict[str, str] = field(default_factory=dict)
    """The hash of each file that a user's function has read, by its path."""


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

    def change_since(
        self, earlier: Fingerprint | None, nets: Encoded, scores: Floats
    ) -> str | None:
        """Says how the source has changed since it gave these scores, or returns None.

        Files from the first release have no fingerprint, so their nets are scored again.
        """
        if earlier is None:
            return self._change_in_scores(nets, scores)
        return self._change_in_hashes(earlier)

    def _change_in_hashes(self, earlier: Fingerprint) -> str | None:
        # A new part needs no check: some old part had to change in order to refer to it.
        for label, old_hash in reversed(earlier.parts.items()):
            if self._parts.get(label) != old_hash:
                return f"there is a change in {label}"
        for path, old_hash in earlier.files.items():
            if file_sha256(Path(path)) != old_hash:
                return f"there is a change in the file {path}"
        return None

    def _change_in_scores(self, nets: Encoded, scores: Floats) -> str | None:
        """Scores the best of the nets again, and says so if noise cannot explain the result.

        One evaluation settles it for a source that repeats itself exactly and has not changed.
        """
        if not len(nets):
            return None
        best = int(scores.argmax())
        old, repeats = float(scores[best]), list[float]()
        for _ in range(_MAX_REPEATS):
            repeats.append(self._score_afresh(nets[[best]]))
            if np.isclose(repeats[-1], old, rtol=SAME_SCORE, atol=0):
                return None
        if abs(np.mean(repeats) - old) <= _FAR_BEYOND_NOISE * np.ptp(repeats):
            return None
        arch = self.space.texts(nets[[best]])[0]
        return f"{arch} scored {old:.6g} then, and scores {repeats[-1]:.6g} now"

    def _score_afresh(self, net: Encoded) -> float:
        """Returns the score of one net, without using any score that was remembered."""
        return float(self(net)[0])
