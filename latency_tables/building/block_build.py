"""Decides each round of a build from the timings so far, so that a build can stop and resume."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from latency_tables.base.arrays import Floats
from latency_tables.building import selection
from latency_tables.building.evidence import BORROWED, Evidence, Role, Timing
from latency_tables.errors import InputError, MeasurementError
from latency_tables.fitting.model import Fit
from latency_tables.fitting.traits import Traits
from latency_tables.network.blocks import Recipe
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table

DEFAULT_SECONDS = 52.0  # with starting up and the last fit, under a minute
_LEAST_SECONDS = 15.0
_DRAWN, _MIN_ARCHS = 4000, 8
_DEFAULT_NETS = 160  # with no time given, a slow device gets long enough for these
_PILOT_BLOCKS, _PILOT_NETS = 24, 4
_LONE_SHARE, _SECOND_PASS_SHARE, _TEST_SHARE = 0.35, 0.25, 0.14
_MIN_NETS, _MAX_NETS = 12, 20_000
_TEST_VISITS, _MIN_TEST_NETS, _MAX_TEST_NETS = 3, 8, 100
_REFERENCES, _REFERENCE_EVERY = 6, 16
_SETTLED = 0.001  # once a typical net is known this well, more time would not help
_CANDIDATES, _MAX_PICKS = 600, 150


class Work(NamedTuple):
    role: Role
    label: str
    recipe: Recipe | dict[str, Any] | None = None  # a lone block, or whatever is not an arch


class Round(NamedTuple):
    work: list[Work]  # empty once the build has all it needs
    budget_s: float | None


class Planner:
    def __init__(self, space: Space, seconds: float | None, seed: int) -> None:
        self._space, self._seconds, self._seed = space, seconds, seed
        self._traits = Traits(lay_out(space))
        self._lone: tuple[int, Floats | None] = (0, None)

    def table(self, timings: list[Timing], target: dict[str, Any] | None) -> Table:
        evidence = Evidence(self._traits, timings)
        return evidence.table(self._lone_ms(evidence), target)

    def next_round(self, timings: list[Timing]) -> Round:
        evidence = Evidence(self._traits, timings)
        own = [timing for timing in timings if timing.role not in BORROWED]
        rng = np.random.default_rng([self._seed, len(own)])
        earlier = {timing.label for timing in timings if timing.role == "earlier"}
        blocks = [work for work in self._blocks() if work.label not in earlier]
        usual_s = usual_seconds(len(blocks), len(self._traits.layout.recipes))
        if not own:
            nets = self._nets("fit", self._space.sample_encoded(_PILOT_NETS, rng))
            return Round(blocks[:_PILOT_BLOCKS] + nets, self._seconds or usual_s)
        require_mostly_working(own)

        block_s = mean_cost([t for t in own if t.role == "lone"])
        net_s = mean_cost([t for t in own if t.role != "lone"])
        least_s = len(blocks) * block_s + _DEFAULT_NETS * net_s * usual_s / DEFAULT_SECONDS
        budget_s = self._seconds or max(usual_s, least_s)
        if len(own) == min(len(blocks), _PILOT_BLOCKS) + _PILOT_NETS:
            affordable = int(_LONE_SHARE * budget_s / block_s) if self._seconds else None
            work = blocks[_PILOT_BLOCKS:affordable]
            if 2 * len(blocks) * block_s <= _SECOND_PASS_SHARE * budget_s:
                work += _shuffled(blocks, rng)
            if work:
                return Round(work, budget_s)
        budget_s = max(budget_s - evidence.overhead_s, budget_s / 2)
        return Round(self._net_round(evidence, budget_s, net_s, rng), budget_s)

    def _net_round(
        self, evidence: Evidence, budget_s: float, net_s: float, rng: np.random.Generator
    ) -> list[Work]:
        left_s = budget_s - sum(timing.cost_s for timing in evidence.timings)
        fresh = evidence.of("fit", "reference")
        # Rounds shrink, so that the last one ends near the budget whatever the pace does.
        share = (
            1.0 if left_s < max(0.08 * budget_s, 12 * net_s) else 0.5 if len(fresh) > 50 else 0.3
        )
        count = int(share * left_s / net_s) if left_s > 0.02 * budget_s else 0
        count = min(count, 4 * len(fresh) + 200, _MAX_NETS - len(fresh))
        fit = None
        if len(fresh) >= 50 and count >= 50 and left_s > 0.2 * budget_s:
            fit = evidence.fit(self._lone_ms(evidence))
            typical = self._traits.typical
            if np.mean((typical @ fit.draws).std(axis=1) / (typical @ fit.row_ms)) < _SETTLED:
                count = 0
        if not count:
            share = 1.0

        drawn = self._usable(evidence, self._space.sample_encoded(_DRAWN, self._seed))
        reserved = self._space.distinct(drawn)
        # In a small space, most nets must be left to fit to.
        marks = min(_REFERENCES, max(len(reserved) // 4, 1))
        held = reserved[marks:][: max(len(reserved) // 4, 2)]
        test = self._tests(evidence, held, _TEST_SHARE * budget_s / net_s, share)
        # Earlier sittings are levelled against the latest, which so needs nets of its own.
        recent = evidence.sitting(fresh) == evidence.sitting(evidence.timings[-1:])[0]
        count = max(count - len(test), _MIN_NETS - int(recent.sum()), 0)
        references = np.resize(reserved[:marks], (-(-count // _REFERENCE_EVERY), reserved.shape[1]))
        work = self._nets("reference", references) + self._again(evidence, fit)[: count // 5]
        work += self._nets("fit", self._new_nets(evidence, fit, count - len(work), rng))
        return _shuffled(work + test, rng)

    def _tests(self, evidence: Evidence, nets: Encoded, visits: float, share: float) -> list[Work]:
        """This round's share of the visits still owed to held-out nets, a pass at a time."""
        count = int(np.clip(visits / _TEST_VISITS, _MIN_TEST_NETS, _MAX_TEST_NETS))
        asked = Counter(timing.label for timing in evidence.timings if timing.role == "test")
        if asked.total() > len(asked):  # the set is closed once a second pass has begun
            count = len(asked)
        passes = _TEST_VISITS if visits >= _TEST_VISITS * _MIN_TEST_NETS else 2
        tests = self._nets("test", nets[:count])
        owed = [work for visit in range(passes) for work in tests if asked[work.label] <= visit]
        return owed[: int(np.ceil(share * len(owed)))]

    def _again(self, evidence: Evidence, fit: Fit | None) -> list[Work]:
        """Nets whose only visit was disturbed, and some that tie old results to this sitting."""
        asked = Counter(timing.label for timing in evidence.timings)
        weights = evidence.visits.trust if fit is None else fit.weight
        doubtful = [t for t, weight in zip(evidence.nets, weights, strict=True) if weight < 0.3]
        labels = [t.label for t in doubtful + evidence.of("reused")[-3:] if asked[t.label] == 1]
        return self._nets("fit", self._space.encode(list(dict.fromkeys(labels))))

    def _new_nets(
        self, evidence: Evidence, fit: Fit | None, count: int, rng: np.random.Generator
    ) -> Encoded:
        if count <= 0:
            return self._space.sample_encoded(0)
        pool = np.vstack([selection.varied(self._space, count + _CANDIDATES, rng),
                          self._space.sample_encoded(count + _CANDIDATES, rng)])  # fmt: skip
        pool = self._usable(evidence, rng.permutation(pool))
        if fit is None:
            edges = self._space.encode([self._space.smallest(), self._space.largest()])
            edges = edges[: 2 * (count > 40)]
            return np.vstack([edges[self._whole(evidence, edges)], pool])[:count]
        candidates, others = pool[:_CANDIDATES], pool[_CANDIDATES:]
        # Loading a net costs by its weights, and running it by its latency.
        drivers = np.column_stack([fit.row_ms, self._traits.params / 1e6, self._traits.first])
        paid = np.array([timing.role != "reused" for timing in evidence.nets])
        costs = np.array([timing.cost_s for timing in evidence.nets])
        rates = optimize.nnls((evidence.visits.usage @ drivers)[paid], costs[paid])[0]
        cost_s = self._traits.usage(candidates) @ drivers @ rates + 1e-3
        picks = min(count * 2 // 3, _MAX_PICKS)
        picked = selection.most_telling(self._traits, fit, candidates, cost_s, picks)
        return np.vstack([candidates[picked], others])[:count]

    def _whole(self, evidence: Evidence, nets: Encoded) -> Any:
        return self._traits.usage(nets) @ evidence.broken == 0

    def _usable(self, evidence: Evidence, nets: Encoded) -> Encoded:
        usable: Encoded = nets[self._whole(evidence, nets)]
        if len(usable) < _REFERENCES + _MIN_TEST_NETS:
            raise _failure("nearly every net holds a block that fails", evidence.timings)
        return usable

    def _lone_ms(self, evidence: Evidence) -> Floats | None:
        if (count := len(evidence.of("lone", "earlier"))) != self._lone[0]:
            self._lone = count, evidence.fit_lone()
        return self._lone[1]

    def _blocks(self) -> list[Work]:
        layout = self._traits.layout
        keys = layout.keys
        order = np.random.default_rng(self._seed).permutation(len(keys))
        return [Work("lone", keys[row], layout.recipes[row]) for row in order]

    def _nets(self, role: Role, nets: Encoded) -> list[Work]:
        return [Work(role, text) for text in self._space.texts(nets)]


def usual_seconds(new_rows: int, rows: int) -> float:
    """Less where earlier builds have timed most blocks, since their nets are reused too."""
    return float(np.clip(1.5 * DEFAULT_SECONDS * new_rows / rows, _LEAST_SECONDS, DEFAULT_SECONDS))


def require_variety(space: Space) -> None:
    if (count := len(space.distinct(space.sample_encoded(_DRAWN, 0)))) < _MIN_ARCHS:
        raise InputError(
            f"{space.name} has only {count} nets, and a table takes {_MIN_ARCHS} to fit and to "
            "test; measure them all with `latlab bench`"
        )


def _shuffled(work: list[Work], rng: np.random.Generator) -> list[Work]:
    return [work[at] for at in rng.permutation(len(work))]


def mean_cost(timings: list[Timing]) -> float:
    """The recent cost of a visit. One that hung says nothing of the next."""
    costs = [timing.cost_s for timing in timings if timing.ms] or [t.cost_s for t in timings] or [0]
    return max(float(np.mean(costs[-300:])), 1e-4)


def require_mostly_working(timings: list[Timing]) -> None:
    for roles, least in (({"lone", "profile"}, 1), ({"fit", "reference"}, 12), ({"test"}, 8)):
        tried = [timing for timing in timings if timing.role in roles]
        failed = sum(not timing.ms for timing in tried)
        if len(tried) >= least and 2 * failed > len(tried):
            raise _failure(f"{failed} of {len(tried)} visits failed", tried)


def _failure(cause: str, timings: list[Timing]) -> MeasurementError:
    first = next((timing.error for timing in timings if timing.error), "")
    return MeasurementError(f"{cause}. The first failure: {first}")
