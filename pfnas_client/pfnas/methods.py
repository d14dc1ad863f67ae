"""PFNAS from start to end, and the searches it is compared with."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import ROUND_CEILING, Context
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError, listing
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table
from pfnas_client.pfnas import training
from pfnas_client.pfnas.controller import Controller
from pfnas_client.pfnas.evaluator import Evaluator
from pfnas_client.pfnas.frontier import BUDGET_KEYS, Frontier
from pfnas_client.search.accuracy import Accuracy, Score, Source, open_accuracy
from pfnas_client.search.costs import Cost
from pfnas_client.search.evolution import Triplets, evolve, scored

METHODS = ("refined", "paper", "multi-objective", "random", "evolution")
MIN_SAMPLES, MAX_SAMPLES, MAX_BUDGETS = 20, 1_000_000, 64
STEPS = 900
_EXPONENT = -0.07  # MnasNet's
_MIN_ANCHORS = 9

Progress = Callable[[float, str], None]


def search(
    table: Table | Space,
    accuracy: Source | Accuracy,
    budgets: Iterable[float] | None = None,
    *,
    budget_in: str = "latency",
    resolutions: Iterable[int] | None = None,
    method: str = "refined",
    per_budget: bool = False,
    samples: int = 16_000,
    triplets: Triplets | None = None,
    steps: int = STEPS,
    seed: int = 0,
    progress: Progress = lambda share, note: None,
) -> Frontier:
    """A space does in place of a table for budgets in `macs` or `memory`.

    `triplets` are measured nets to learn from, in place of `samples` random ones.
    """
    if not isinstance(table, Table | Space):
        raise InputError("a kernel table needs a space to search: pass table.on(space)")
    space = (table.space if isinstance(table, Table) else table).at(resolutions)
    cost = Cost(space, table if isinstance(table, Table) else None, budget_in)
    wanted = list(map(float, () if budgets is None else budgets))
    check_settings(cost, wanted, method, per_budget, samples)
    source = accuracy if isinstance(accuracy, Accuracy) else open_accuracy(accuracy, space)
    rng = np.random.default_rng(seed)

    # The products are small, and threads that wait for one another stall on a busy machine.
    with torch.random.fork_rng(devices=[]), threadpool_limits(1, "blas"), _threads(1) as usual:
        torch.manual_seed(seed)
        if not source.cheap:  # it may well train a net
            source = Accuracy(space, _threads(usual)(source), cheap=False)
        if triplets is None:
            triplets = _gathered(cost, source, samples, rng, progress)
        triplets = triplets.take(np.isin(triplets.nets[:, -1], space.resolutions))
        if not len(triplets.cost):
            raise InputError(f"no measured net is at {listing(space.resolutions)} px")
        wanted = wanted or _spread(triplets.cost, float(cost(cost.ends)[0]))
        known = scored(cost.ends, cost, source).plus(triplets._replace(cost=cost(triplets.nets)))
        known = known.take(np.isfinite(known.cost))
        frontier = Frontier(cost, wanted, method, known.front(), seed)
        frontier.accuracy, frontier.random_sample = source, triplets

        anchors = sorted(set(wanted))
        groups = [[anchor] for anchor in anchors] if per_budget else [anchors]
        for number, group in enumerate(groups if method not in ("random", "evolution") else []):
            tick = partial(_tick, progress, number, len(groups))
            if method == "refined":
                known = _train_ours(frontier, group, known, source, steps, rng, tick)
            else:
                _train_theirs(frontier, group, triplets, source, steps, rng, tick)
        if method in ("refined", "evolution"):
            progress(0.85, "evolving the best nets")
            frontier.known = _refined(known, cost, source, wanted, max(4, steps // 6), rng)
    return frontier


@contextmanager
def _threads(count: int) -> Iterator[int]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield before
    finally:
        torch.set_num_threads(before)


def check_settings(
    cost: Cost, budgets: list[float], method: str, per_budget: bool, samples: int
) -> None:
    if cost.kind not in BUDGET_KEYS:
        raise InputError(f"a budget is in {listing(BUDGET_KEYS)}, not in {cost.kind}")
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}; there are {listing(METHODS)}")
    if per_budget and method not in ("paper", "multi-objective"):
        raise InputError("one search per budget goes with the method paper or multi-objective")
    if not MIN_SAMPLES <= samples <= MAX_SAMPLES or len(budgets) > MAX_BUDGETS:
        raise InputError(
            f"give {MIN_SAMPLES} to {MAX_SAMPLES:,} samples, and up to {MAX_BUDGETS} budgets"
        )
    cost.require_reachable(budgets)


def _tick(progress: Progress, number: int, count: int, share: float) -> None:
    progress(0.1 + 0.75 * (number + share) / count, "training the controller")


def _gathered(
    cost: Cost, source: Accuracy, count: int, rng: np.random.Generator, progress: Progress
) -> Triplets:
    nets, scores = cost.sample(count, rng), []
    for at, part in enumerate(np.array_split(nets, min(count, 100))):
        progress(at / 1000, "scoring random nets")
        scores.append(source(part))
    return Triplets(nets, cost(nets), np.concatenate(scores))


def _spread(costs: Floats, cheapest: float) -> list[float]:
    """Five round budgets over the sampled range."""
    spread = np.linspace(np.quantile(costs, 0.02), np.quantile(costs, 0.98), 5)
    upwards = Context(prec=3, rounding=ROUND_CEILING)
    return [float(upwards.create_decimal(max(budget, cheapest))) for budget in spread.tolist()]


def _quick(source: Accuracy, space: Space, known: Triplets) -> Score:
    if source.cheap:
        return source
    from pfnas_client.search.surrogate import Surrogate

    return Surrogate(space, known.nets, known.accuracy)


def _train_ours(
    frontier: Frontier, budgets: list[float], known: Triplets, source: Accuracy, steps: int,
    rng: np.random.Generator, tick: training.Tick,
) -> Triplets:  # fmt: skip
    cost = frontier.cost
    # Few budgets, far apart, get embeddings between them as well.
    parts = -(-(_MIN_ANCHORS - 1) // max(len(budgets) - 1, 1))
    positions = np.arange((len(budgets) - 1) * parts + 1) / parts
    anchors = np.interp(positions, range(len(budgets)), budgets).tolist()
    controller, evaluator = (
        Controller(cost.space, anchors, direct=True),
        Evaluator(cost.space, anchors, knows_cost=True),
    )
    frontier.controllers.append(controller)
    return training.train_with_feedback(
        controller, evaluator, known, cost, source, steps, rng, tick
    )


def _train_theirs(
    frontier: Frontier, anchors: list[float], triplets: Triplets, source: Accuracy, steps: int,
    rng: np.random.Generator, tick: training.Tick,
) -> None:  # fmt: skip
    cost = frontier.cost
    if frontier.method == "paper":
        evaluator = Evaluator(cost.space, anchors, knows_cost=False)
        evaluator.fit(triplets, steps, rng)

        def reward(nets: Encoded, budgets: Floats) -> Tensor:
            return evaluator.forward(nets, cost(nets), budgets)

        entropy = 1.0
    else:
        score = _quick(source, cost.space, triplets)

        def reward(nets: Encoded, budgets: Floats) -> Tensor:
            return torch.from_numpy(score(nets) * (cost(nets) / budgets) ** _EXPONENT).float()

        entropy = 0.03 * float(triplets.accuracy.std())
    controller = Controller(cost.space, anchors, direct=False)
    training.train_plainly(controller, reward, entropy, steps * 2 // 3, rng, tick)
    frontier.controllers.append(controller)


def _refined(
    known: Triplets, cost: Cost, source: Accuracy, budgets: list[float], generations: int,
    rng: np.random.Generator,
) -> Triplets:  # fmt: skip
    """A costly source scores only what evolution finds on its stand-in, over a few rounds."""
    if source.cheap:
        return evolve(known, cost, source, budgets, generations, rng)
    allowance = max(10, len(known.cost) // 16)
    for _ in range(4):
        score = _quick(source, cost.space, known)
        start = known._replace(accuracy=score(known.nets))
        found = evolve(start, cost, score, budgets, generations // 4, rng)
        at_budgets = np.searchsorted(found.cost, budgets, "right") - 1
        chosen = np.append(at_budgets, rng.permutation(len(found.cost))[:allowance])
        known = known.plus(scored(found.nets[chosen], cost, source))
    return known.front()
