"""Fits the fusion rules, and each family's costs, to profiles of many nets."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import optimize
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction import DictVectorizer
from sklearn.tree import DecisionTreeClassifier

from latency_tables.base.arrays import Floats
from latency_tables.kernels.costs import MAX_DEPTH, OFFSET_MS, WORK_REACH, Cost
from latency_tables.kernels.facts import JOINS_NEXT, JOINS_PREVIOUS, Fate
from latency_tables.kernels.features import LIMITED, MACS, TERMS, WEIGHTS, WORK, Described
from latency_tables.kernels.fusion import Rule
from latency_tables.kernels.observing import Observed

MIN_KERNELS = 8  # of a family, for it to be priced without --cover
_ROUGH_KERNELS = 4000
_LEAST_TERM = 256
_TREE_KERNELS = 60
# How far past the largest measured a kernel may go, for each limited feature.
_REACH = np.array([WORK_REACH, 1, 1.5, 1.5, 2, 2])
_GUESSED_SD = 0.25


def learn_rules(observed: Iterable[Observed]) -> dict[str, Rule]:
    cases: dict[str, Counter[tuple[frozenset[str], Fate]]] = defaultdict(Counter)
    for kind, known, fate in (each for net in observed for each in net.fates):
        cases[kind][known, fate] += 1
    return {kind: _rule(kind, counts) for kind, counts in sorted(cases.items())}


def _rule(kind: str, cases: Counter[tuple[frozenset[str], Fate]]) -> Rule:
    fates = sorted({fate for _, fate in cases})
    columns = DictVectorizer(sparse=False, dtype=np.float32)
    matrix = columns.fit_transform([dict.fromkeys(known, 1) for known, _ in cases])
    fitted = DecisionTreeClassifier(
        criterion="entropy", max_depth=16, min_impurity_decrease=2e-4, random_state=0
    )
    tree = fitted.fit(matrix, [fates.index(fate) for _, fate in cases], list(cases.values())).tree_

    def guarded(fate: Fate) -> Rule:
        """A node that joins another costs nothing, so it may do so only where that was seen."""
        side = {JOINS_PREVIOUS: "after", JOINS_NEXT: "before"}.get(fate.kernel)
        seen = {fact for known, theirs in cases if theirs == fate for fact in known}
        beside = sorted(fact for fact in seen if re.fullmatch(rf"{side} [\w.]+", fact))
        found: Rule = list(Fate(kind) if side else fate)
        for fact in beside:
            found = [fact, list(fate), found]
        return found

    leaves = list(map(guarded, fates))

    def rule(at: int) -> Rule:
        if tree.children_left[at] < 0:
            return leaves[tree.value[at].argmax()]
        holds, fails = rule(tree.children_right[at]), rule(tree.children_left[at])
        return holds if holds == fails else [columns.feature_names_[tree.feature[at]], holds, fails]

    return rule(0)


class CostSamples:
    """The kernels of many profiled nets, with their shares of each net's undisturbed time."""

    def __init__(self, nets: list[Described], shares_ms: list[Floats]) -> None:
        families = np.concatenate([net.families for net in nets])
        self._features = np.vstack([net.features for net in nets])
        self._ms = np.concatenate(shares_ms)
        self._net_of = np.repeat(np.arange(len(nets)), list(map(len, shares_ms)))
        self._net_ms = np.bincount(self._net_of, np.nan_to_num(self._ms))
        usable = np.isfinite(self._ms + self._features.sum(axis=1))
        members = {
            str(name): np.flatnonzero(usable & (families == name)) for name in np.unique(families)
        }
        self._members = {name: at for name, at in members.items() if len(at) >= MIN_KERNELS}
        self._rough_ms = self._fit_roughly()
        self.log_misses: Floats = np.log(self._net_ms / np.bincount(self._net_of, self._rough_ms))
        """How much slower each net was than a rough fit says, which shows the device's pace."""

    def learn_costs(self, log_pace: Floats, noise: float) -> list[dict[str, Any]]:
        """Returns a row for each family, with the pace at each net's visit taken out.

        `noise` is how far two visits to one net differ, as a fraction.
        """
        # Latency is a median over visits, and delays are one-sided.
        misses = self.log_misses - log_pace
        usual = np.clip(misses, *np.quantile(misses, (0.07, 0.72)))
        delays = np.clip(misses - usual, -4 * noise, 4 * noise)
        ms = self._ms / np.exp(log_pace + delays)[self._net_of]
        weight = self._importance(self._rough_ms)
        return [
            family_row(name, self._features[at], ms[at], weight[at])
            for name, at in self._members.items()
        ]

    def _fit_roughly(self) -> Floats:
        rough_ms = np.nan_to_num(self._ms)
        weight = self._importance(rough_ms)
        for name, at in self._members.items():
            some = at[:: len(at) // _ROUGH_KERNELS + 1]
            row = family_row(name, self._features[some], self._ms[some], weight[some], effort=0.15)
            rough_ms[at] = Cost(row).ms(self._features[at])
        return rough_ms

    def _importance(self, kernel_ms: Floats) -> Floats:
        """Weighs each kernel's error by its share of its net, though more evenly than that."""
        share = (kernel_ms + OFFSET_MS) / self._net_ms[self._net_of]
        return np.asarray(np.minimum(share, 0.1) ** 0.5)


def family_row(
    name: str, features: Floats, ms: Floats, weight: Floats, effort: float = 1.0
) -> dict[str, Any]:
    columns, ms = features[:, TERMS], ms + OFFSET_MS
    # A term that was never large would take the cost of the call, and then multiply it.
    scale = np.where(np.quantile(columns, 0.95, axis=0) < _LEAST_TERM, np.inf, columns.max(axis=0))
    scale[0] = 1
    terms = optimize.nnls(columns / scale / ms[:, None], np.ones(len(ms)))[0] / scale
    terms[0] = max(terms[0], OFFSET_MS / 10)
    estimate = columns @ terms
    trees: dict[str, list[Any]] = {"roots": [], "feature": [], "value": [], "left": []}
    misses = np.log(ms / estimate)
    if len(ms) >= _TREE_KERNELS:
        rounds = int(effort * np.clip(2.5 * len(ms) ** 0.5, 40, 400))
        booster = HistGradientBoostingRegressor(
            max_iter=rounds, learning_rate=min(12 / rounds, 0.3), max_depth=MAX_DEPTH,
            max_leaf_nodes=int(np.clip(len(ms) ** 0.5 / 6, 6, 48)), min_samples_leaf=8,
            l2_regularization=1, max_features=0.5, early_stopping=False, random_state=0,
        )  # fmt: skip
        booster.fit(features, misses, weight / weight.mean())
        terms *= np.exp(booster._baseline_prediction.item())
        for (tree,) in booster._predictors:
            _append(trees, tree.nodes)
        misses -= booster.predict(features)
    return _row(name, features, terms, float(np.sqrt(np.average(misses**2, weights=ms))), trees)


def covered_row(name: str, features: Floats, ms: Floats, call_ms: float) -> dict[str, Any]:
    """From one model's few kernels: a cost for the call, and the rest in proportion to work."""
    call_ms, terms = max(min(call_ms, 0.95 * ms.min()), 0), np.zeros(TERMS.stop)
    rate = max((ms - call_ms).sum(), 1e-5) / max(features[:, WORK].sum(), 1)
    terms[0], terms[MACS : WEIGHTS + 1], ms = OFFSET_MS + call_ms, rate, ms + OFFSET_MS
    misses = np.log(ms / (features[:, TERMS] @ terms))
    sd = np.sqrt(np.average(misses**2, weights=ms) + _GUESSED_SD**2)
    row = _row(
        name, features, terms, float(sd), {"roots": [], "feature": [], "value": [], "left": []}
    )
    row["limits"][0] *= 8  # another size of the same family is often this much larger again
    return row | {"covered": True}


def _row(
    name: str, features: Floats, terms: Floats, sd: float, trees: dict[str, list[Any]]
) -> dict[str, Any]:
    largest = features[:, LIMITED].max(axis=0)
    return {
        "kernel": name,
        "measured": len(features),
        "sd": round(sd, 3),
        "limits": np.where(largest > 1, largest * _REACH, 1).tolist(),
        "terms": [float(f"{term:.5g}") for term in terms],
        "trees": trees,
    }


def _append(trees: dict[str, list[Any]], nodes: Any) -> None:
    """Breadth first, so that each pair of children lies side by side."""
    trees["roots"].append(start := len(trees["feature"]))
    order = [0]
    for at in order:
        node, is_leaf = nodes[at], nodes[at]["is_leaf"]
        trees["feature"].append(-1 if is_leaf else int(node["feature_idx"]))
        trees["left"].append(0 if is_leaf else start + len(order))
        value = round(float(node["value"]), 5) if is_leaf else float(f"{node['num_threshold']:.7g}")
        trees["value"].append(value)
        order += [] if is_leaf else [node["left"], node["right"]]
