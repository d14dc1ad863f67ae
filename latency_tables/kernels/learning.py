"""Fits the fusion rules, and each family's costs, to profiles of many nets."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import ndimage, optimize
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
_ROUGH_KERNELS, _PACE_VISITS = 4000, 41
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


def learn_costs(
    nets: list[Described], shares_ms: list[Floats], noise: float
) -> tuple[list[dict[str, Any]], Floats]:
    """From nets in the order of their visits. Also the device's pace at each of those.

    `noise` is how far two visits to one net differ, as a fraction.
    """
    families = np.concatenate([net.families for net in nets])
    features, ms = np.vstack([net.features for net in nets]), np.concatenate(shares_ms)
    net_of = np.repeat(np.arange(len(nets)), list(map(len, shares_ms)))
    usable = np.isfinite(ms + features.sum(axis=1))
    chosen = {
        str(name): np.flatnonzero(usable & (families == name)) for name in np.unique(families)
    }
    chosen = {name: rows for name, rows in chosen.items() if len(rows) >= MIN_KERNELS}

    totals = np.bincount(net_of, np.nan_to_num(ms))

    def importance(kernel_ms: Floats) -> Floats:
        """An error counts by its kernel's share of the net, though more evenly than that."""
        return np.asarray(np.minimum((kernel_ms + OFFSET_MS) / totals[net_of], 0.1) ** 0.5)

    # A rough fit shows how the pace wandered, which the real one then leaves out.
    weight = importance(rough := np.nan_to_num(ms))
    for name, at in chosen.items():
        some = at[:: len(at) // _ROUGH_KERNELS + 1]
        row = family_row(name, features[some], ms[some], weight[some], effort=0.15)
        rough[at] = Cost(row).ms(features[at])
    misses = np.log(totals / np.bincount(net_of, rough))
    wander = ndimage.median_filter(misses, min(_PACE_VISITS, len(misses)), mode="mirror")
    wander -= np.median(wander)
    # Latency is a median over visits, and delays are one-sided.
    misses -= wander
    delays = np.clip(
        misses - np.clip(misses, *np.quantile(misses, (0.07, 0.72))), -4 * noise, 4 * noise
    )
    ms /= np.exp(wander + delays)[net_of]
    weight = importance(rough)
    rows = [family_row(name, features[at], ms[at], weight[at]) for name, at in chosen.items()]
    return rows, np.exp(wander)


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
