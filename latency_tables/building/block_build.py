"""Plans the build of a block table.

A pilot of a few blocks and nets shows what a visit costs. Then every block is timed alone. The
rest of the time goes to rounds of whole nets: nets to fit to, reference nets, and held-out nets.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from latency_tables.base.arrays import Flags, Floats
from latency_tables.building import selection
from latency_tables.building.block_fit import WHOLE_NET_ROLES, BlockFit
from latency_tables.building.build import Round, shuffled
from latency_tables.building.visit_log import VisitCost, VisitLog
from latency_tables.building.work import BlockSubject, Role, Work
from latency_tables.errors import InputError
from latency_tables.fitting.row_features import RowFeatures
from latency_tables.network.graph import Counts
from latency_tables.protocol.target import Target
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.counting import count_many
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table

DEFAULT_SECONDS = 52.0  # With starting up and the last fit, this stays under a minute.
_LEAST_DEFAULT_SECONDS = 15.0
_DEFAULT_NETS = 160  # With no time given, a slow device gets long enough for this many.
# Where a visit costs as much as this many runs, the runtime spends it compiling. Such a device is
# quick but gets few nets in the usual time, so it has up to twice as long to visit an ample number.
_RUNS_IN_A_COMPILING_VISIT, _AMPLE_NETS = 25, 400
_LEAST_VISITS = 60  # The pilot and the least validation come to about this many.

_PILOT_BLOCKS, _PILOT_NETS = 24, 4
# These are shares of the build's time.
_LONE_SHARE, _SECOND_LONE_PASS_SHARE, _TEST_SHARE = 0.35, 0.25, 0.14
_LEAST_SPACE_SIZE, _NETS_DRAWN = 8, 4000
_LEAST_FIT_NETS, _MOST_FIT_NETS = 12, 20_000
_TEST_VISITS, _LEAST_TEST_NETS, _MOST_TEST_NETS = 3, 8, 100
_REFERENCE_NETS, _VISITS_PER_REFERENCE = 6, 16
_NETS_WORTH_A_FIT = 50
_SETTLED_SD = 0.001  # Once a typical net is known this well, more time would not help.
_OUTLIER_WEIGHT = 0.3
_CANDIDATES, _MOST_PICKS = 600, 150


class BuildEffort(NamedTuple):
    """What a build will take."""

    seconds: float
    """The device's time, unless the visits below take longer."""
    lone_visits: int
    net_visits: int
    ample_net_visits: int
    """The visits that a runtime which compiles each net is given extra time for."""

    def seconds_at(self, lone: VisitCost, net: VisitCost) -> float:
        """Returns the device's time, given what a visit to a lone block and to a net costs."""
        lone_s = self.lone_visits * lone.visit_s
        seconds = max(self.seconds, lone_s + self.net_visits * net.visit_s)
        if net.visit_s < _RUNS_IN_A_COMPILING_VISIT * net.run_s:
            return seconds
        return max(seconds, min(lone_s + self.ample_net_visits * net.visit_s, 2 * self.seconds))


def least_effort(seconds: float | None, new_rows: int, rows: int) -> BuildEffort:
    """Returns the time that a build aims for, and the visits that it makes however slow they are.

    The default is shorter where an earlier build has timed most of the rows.
    """
    if seconds:
        lone_visits = min(new_rows, _PILOT_BLOCKS)
        return BuildEffort(seconds, lone_visits, _LEAST_VISITS - _PILOT_BLOCKS, ample_net_visits=0)
    usual = 1.5 * DEFAULT_SECONDS * new_rows / rows
    usual = min(max(usual, _LEAST_DEFAULT_SECONDS), DEFAULT_SECONDS)
    share = usual / DEFAULT_SECONDS
    return BuildEffort(usual, new_rows, round(_DEFAULT_NETS * share), round(_AMPLE_NETS * share))


def require_variety(space: Space) -> None:
    """Refuses a space that has too few nets to both fit a table and test it."""
    count = len(space.distinct(space.sample_encoded(_NETS_DRAWN, 0)))
    if count < _LEAST_SPACE_SIZE:
        raise InputError(
            f"{space.name} has only {count} nets, and a table takes {_LEAST_SPACE_SIZE} to fit and "
            "to test; measure them all with `latlab bench`"
        )


class BlockBuild:
    """Builds the table of one space. Without `seconds`, it chooses its own time."""

    def __init__(self, space: Space, target: Target, seconds: float | None, seed: int) -> None:
        self._space, self._target, self._seconds, self._seed = space, target, seconds, seed
        self._features = RowFeatures(lay_out(space))
        self._last_fit: BlockFit | None = None

    def table(self, log: VisitLog) -> Table:
        """Fits the rows to the log's visits, and returns the validated table."""
        return self._fit_of(log).table(self._target)

    def next_round(self, log: VisitLog) -> Round:
        """Plans the pilot, then the lone timings, and then whole nets until the build is done."""
        rng = np.random.default_rng([self._seed, len(log.own)])
        blocks = self._blocks_to_time(log)
        pilot_blocks = blocks[:_PILOT_BLOCKS]
        if not log.own:
            pilot_nets = self._visits("fit", self._space.sample_encoded(_PILOT_NETS, rng))
            return Round(pilot_blocks + pilot_nets, None)
        log.require_mostly_working()

        lone_cost, net_cost = log.recent_cost("lone"), log.recent_cost(*WHOLE_NET_ROLES)
        lone_s, net_s = lone_cost.visit_s, net_cost.visit_s
        effort = least_effort(self._seconds, len(blocks), len(self._features.layout.recipes))
        expected_s = effort.seconds_at(lone_cost, net_cost)
        budget_s = self._seconds or expected_s
        if len(log.own) == len(pilot_blocks) + _PILOT_NETS:
            lone_work = self._lone_round(blocks, budget_s, lone_s, rng)
            if lone_work:
                return Round(lone_work, expected_s)

        budget_s = max(budget_s - log.overhead_s, budget_s / 2)
        work = self._net_round(log, budget_s, net_s, rng)
        return Round(work, max(budget_s, log.spent_s + len(work) * net_s))

    def _blocks_to_time(self, log: VisitLog) -> list[Work]:
        """Returns a lone visit to each block that is not borrowed, always in the same order."""
        layout, borrowed = self._features.layout, log.times_tried("earlier")
        work = [
            Work("lone", key, BlockSubject.of(recipe))
            for key, recipe in zip(layout.keys, layout.recipes, strict=True)
        ]
        work = shuffled(work, np.random.default_rng(self._seed))
        return [visit for visit in work if visit.label not in borrowed]

    def _lone_round(
        self, blocks: list[Work], budget_s: float, lone_s: float, rng: np.random.Generator
    ) -> list[Work]:
        """Returns the blocks that the pilot left, and then all of them again if that is cheap."""
        affordable = int(_LONE_SHARE * budget_s / lone_s) if self._seconds else len(blocks)
        work = blocks[_PILOT_BLOCKS:affordable]
        if 2 * len(blocks) * lone_s <= _SECOND_LONE_PASS_SHARE * budget_s:
            work += shuffled(blocks, rng)
        return work

    def _net_round(
        self, log: VisitLog, budget_s: float, net_s: float, rng: np.random.Generator
    ) -> list[Work]:
        """Returns the next round of whole nets, which is empty once the build is complete."""
        fit, own_nets = self._fit_of(log), log.usable("fit", "reference")
        left_s = budget_s - log.spent_s
        share = _share_of_time_left(left_s, budget_s, net_s, len(own_nets))
        count = int(share * left_s / net_s) if left_s > 0.02 * budget_s else 0
        count = min(count, 4 * len(own_nets) + 200, _MOST_FIT_NETS - len(own_nets))
        # A fit takes time too, so it guides only the rounds that are large and early.
        is_guided = min(len(own_nets), count) >= _NETS_WORTH_A_FIT and left_s > 0.2 * budget_s
        if is_guided and fit.fit.relative_sd(self._features.typical_nets).mean() < _SETTLED_SD:
            count = 0

        references, held_out = self._reserved_nets(log, fit)
        test_visits = _TEST_SHARE * budget_s / net_s
        tests = self._test_visits(log, held_out, test_visits, share if count else 1.0)
        # Earlier sittings are levelled against the latest, so that one needs nets of its own.
        in_latest_sitting = int((log.sittings(own_nets) == 0).sum())
        count = max(count - len(tests), _LEAST_FIT_NETS - in_latest_sitting, 0)

        reference_visits = -(-count // _VISITS_PER_REFERENCE)
        work = self._visits("reference", references[np.arange(reference_visits) % len(references)])
        work += self._repeat_visits(log, fit, is_guided)[: count // 5]
        work += self._visits("fit", self._new_nets(fit, is_guided, count - len(work), rng))
        return shuffled(work + tests, rng)

    def _reserved_nets(self, log: VisitLog, fit: BlockFit) -> tuple[Encoded, Encoded]:
        """Returns the reference nets and the held-out nets, which the seed fixes for the build."""
        drawn = self._space.sample_encoded(_NETS_DRAWN, self._seed)
        drawn = drawn[self._can_run(fit, drawn)]
        if len(drawn) < _REFERENCE_NETS + _LEAST_TEST_NETS:
            raise log.failure("nearly every net fails")
        nets = self._space.distinct(drawn)
        quarter = len(nets) // 4  # In a small space, most nets must be left to fit to.
        references = min(_REFERENCE_NETS, max(quarter, 1))
        return nets[:references], nets[references:][: max(quarter, 2)]

    def _test_visits(self, log: VisitLog, nets: Encoded, visits: float, share: float) -> list[Work]:
        """Returns this round's share of the visits still owed to held-out nets, pass by pass."""
        tried, failed = log.times_tried("test"), log.failed_labels("test")
        count = int(np.clip(visits / _TEST_VISITS, _LEAST_TEST_NETS, _MOST_TEST_NETS))
        if tried.total() > len(tried):  # The set is closed once a second pass has begun.
            count = max(len(tried) - len(failed), _LEAST_TEST_NETS)
        passes = _TEST_VISITS if visits >= _TEST_VISITS * _LEAST_TEST_NETS else 2
        tests = self._visits("test", nets[:count])
        owed = [test for done in range(passes) for test in tests if tried[test.label] <= done]
        return owed[: int(np.ceil(share * len(owed)))]

    def _repeat_visits(self, log: VisitLog, fit: BlockFit, is_guided: bool) -> list[Work]:
        """Returns second visits to doubtful nets, and to some that tie old results to new ones."""
        if is_guided:
            is_doubtful = (fit.fit.weight < _OUTLIER_WEIGHT).tolist()
        else:
            is_doubtful = [visit.crowded for visit in fit.fitted]
        visits = [visit for visit, doubt in zip(fit.fitted, is_doubtful, strict=True) if doubt]
        tried = log.times_tried(*WHOLE_NET_ROLES, "reused")
        labels = [visit.label for visit in visits + log.usable("reused")[-3:]]
        return [Work("fit", label) for label in labels if tried[label] == 1]

    def _new_nets(
        self, fit: BlockFit, is_guided: bool, count: int, rng: np.random.Generator
    ) -> Encoded:
        """Returns nets to fit to. In a guided round, the most informative ones come first."""
        space = self._space
        if count <= 0:
            return space.sample_encoded(0)
        varied = selection.varied_nets(space, count + _CANDIDATES, rng)
        pool = rng.permutation(np.vstack([varied, space.sample_encoded(count + _CANDIDATES, rng)]))
        if not is_guided and count > 40:  # Searches live at the edges, so a large round has them.
            pool = np.vstack([space.encode([space.smallest(), space.largest()]), pool])
        pool = pool[self._can_run(fit, pool)]
        if not is_guided:
            return pool[:count]
        candidates, others = pool[:_CANDIDATES], pool[_CANDIDATES:]
        usage = self._features.usage(candidates)
        cost_s = usage @ self._visit_cost_per_row(fit) + 1e-3
        picks = selection.most_informative(fit.fit, usage, cost_s, min(count * 2 // 3, _MOST_PICKS))
        return np.vstack([candidates[picks], others])[:count]

    def _visit_cost_per_row(self, fit: BlockFit) -> Floats:
        """Learns what each row adds to the seconds of a visit, from the visits made so far.

        Running a net costs by its latency. Loading it costs by its weights and, on a runtime that
        compiles it, by its blocks. The rest is the same for every net.
        """
        features = self._features
        per_block = np.ones(len(features.params))
        drivers = [fit.fit.row_ms, features.params / 1e6, per_block, features.is_first]
        is_own = np.array([visit.role != "reused" for visit in fit.fitted])
        costs_s = np.array([visit.cost_s for visit in fit.fitted])
        design = fit.usage @ np.column_stack(drivers)
        rates = optimize.nnls(design[is_own], costs_s[is_own])[0]
        return np.asarray(np.column_stack(drivers) @ rates)

    def _can_run(self, fit: BlockFit, nets: Encoded) -> Flags:
        """Flags the nets that hold no broken block, and are no larger than nets that failed."""
        can_run = self._features.usage(nets) @ fit.broken_rows == 0
        for limit in fit.failures.size_limits:
            sizes = count_many(self._space, nets)[:, Counts._fields.index(limit.measure)]
            can_run &= sizes <= limit.largest
        return np.asarray(can_run)

    def _fit_of(self, log: VisitLog) -> BlockFit:
        """Returns the fit of a log. It takes over the last one's lone timings if they are equal."""
        fit, last = BlockFit(self._features, log), self._last_fit
        if last is not None and last.lone_visits == fit.lone_visits:
            fit.lone_ms = last.lone_ms
        self._last_fit = fit
        return fit

    def _visits(self, role: Role, nets: Encoded) -> list[Work]:
        return [Work(role, text) for text in self._space.texts(nets)]


def _share_of_time_left(left_s: float, budget_s: float, net_s: float, nets_done: int) -> float:
    """Returns the share of the time left that the next round may take.

    Rounds shrink, so that the last one ends near the budget whatever the pace does.
    """
    if left_s < max(0.08 * budget_s, _LEAST_FIT_NETS * net_s):
        return 1.0
    return 0.5 if nets_done > _NETS_WORTH_A_FIT else 0.3
