"""Fits the cost of each kernel family, in the form that `costs` describes.

With y = ms + OFFSET_MS for each kernel, a family is fitted in two steps:

1. The linear terms minimise  sum of (linear(x) / y - 1)²,  with no negative coefficient.
2. The trees are boosted on  log(y / linear(x)),  with more weight on kernels that are a larger
   share of their net.
"""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from latency_tables.base.arrays import Floats
from latency_tables.kernels.boosting import boost
from latency_tables.kernels.costs import OFFSET_MS, WORK_HEADROOM, CostModel, FamilyCost
from latency_tables.kernels.features import LINEAR_TERMS, KernelFeatures, columns_of
from latency_tables.kernels.trees import Trees

_LEAST_KERNELS = 8  # A family with fewer is rare, and is normally left for --cover to add.
_LEAST_KERNELS_FOR_TREES = 60
_ROUGH_KERNELS, _ROUGH_EFFORT = 4000, 0.15
# A term is left out unless this quantile of its amounts reaches the least amount. A term that was
# never large would take over the cost of the call, and then multiply it for a larger kernel.
_LARGE_QUANTILE, _LEAST_LARGE_AMOUNT = 0.95, 256
_MOST_WEIGHED_SHARE = 0.1
_TERM_DIGITS = 5

# A visit is usual if its miss lies between these quantiles. They are lopsided because a
# disturbance can only slow a net down.
_USUAL_QUANTILES = (0.07, 0.72)
_MOST_DELAY_IN_NOISES = 4

# A kernel has a price up to these multiples of the largest that was measured in its family.
_HEADROOM = {
    "work": WORK_HEADROOM,
    "batch": 1,
    "kernel height": 1.5,
    "kernel width": 1.5,
    "stride": 2,
    "dilation": 2,
}
_COVERED_WORK_HEADROOM = 8  # Another size of a covered model is often this much larger again.
_COVERED_SD = 0.25  # This is a guess at the error of scaling a few kernels by their work.
_MOST_CALL_SHARE = 0.95


class CostSamples:
    """The kernels of many profiled nets, with their shares of each net's undisturbed time.

    A rough fit is made at once. Its misses show the device's pace, which `learn_costs` takes out.
    """

    def __init__(self, nets: Sequence[KernelFeatures], shares_ms: Sequence[Floats]) -> None:
        self._features = KernelFeatures.joined(nets)
        self._ms = np.concatenate(shares_ms)
        self._net_of_kernel = np.repeat(np.arange(len(nets)), [len(net) for net in nets])
        self._net_ms = np.bincount(self._net_of_kernel, np.nan_to_num(self._ms))

        is_usable = self._features.has_shape & np.isfinite(self._ms)
        families = [members for _, members in sorted(self._features.by_family(is_usable).items())]
        self._common = [members for members in families if len(members) >= _LEAST_KERNELS]
        self._rare = [members for members in families if len(members) < _LEAST_KERNELS]

        self.fit_roughly(log_pace=np.zeros(len(nets)))

    @property
    def log_misses(self) -> Floats:
        """The logarithm of each net's latency over what the rough fit says of it."""
        return np.asarray(np.log(self._net_ms / np.bincount(self._net_of_kernel, self._rough_ms)))

    def fit_roughly(self, log_pace: Floats) -> None:
        """Makes a quick fit, with each net's pace taken out. Rare kernels keep their own time."""
        ms = self._ms / np.exp(log_pace)[self._net_of_kernel]
        self._rough_ms: Floats = np.nan_to_num(ms)
        weights = self._weights(np.nan_to_num(self._ms))
        for members in self._common:
            some = members[:: len(members) // _ROUGH_KERNELS + 1]
            cost = fit_family(self._features.take(some), ms[some], weights[some], _ROUGH_EFFORT)
            self._rough_ms[members] = CostModel(cost).ms(self._features.values[members])

    def steady_ms(self, log_pace: Floats, noise: float) -> Floats:
        """Returns each kernel's time without the device's pace, and without passing delays.

        `log_pace` has an entry for each net. `noise` is the fraction by which two visits to one
        net differ. A net was visited only once, but its latency is the median of many visits. So
        the unusual part of its miss is put down to that visit, as far as noise can explain it.
        """
        misses = self.log_misses - log_pace
        unusual = misses - np.clip(misses, *np.quantile(misses, _USUAL_QUANTILES))
        most_delay = _MOST_DELAY_IN_NOISES * noise
        delays = np.clip(unusual, -most_delay, most_delay)
        return np.asarray(self._ms / np.exp(log_pace + delays)[self._net_of_kernel])

    def learn_costs(self, ms: Floats) -> list[FamilyCost]:
        """Returns the cost of each family that is not rare, given the result of `steady_ms`."""
        weights = self._weights(self._rough_ms)
        return [
            fit_family(self._features.take(members), ms[members], weights[members])
            for members in self._common
        ]

    def guess_rare_costs(self, ms: Floats, call_ms: float) -> list[FamilyCost]:
        """Returns the costs of the families that `learn_costs` leaves out, as --cover would."""
        return [
            fit_few_kernels(self._features.take(members), ms[members], call_ms)
            for members in self._rare
        ]

    def _weights(self, kernel_ms: Floats) -> Floats:
        """Weighs each kernel by the square root of its share of its net, up to a cap."""
        share = (kernel_ms + OFFSET_MS) / self._net_ms[self._net_of_kernel]
        return np.asarray(np.minimum(share, _MOST_WEIGHED_SHARE) ** 0.5)


def fit_family(
    features: KernelFeatures, ms: Floats, weights: Floats, effort: float = 1.0
) -> FamilyCost:
    """Fits the cost of one family to its kernels. With few kernels, it has no trees."""
    offset_ms, amounts = ms + OFFSET_MS, features.values[:, columns_of(LINEAR_TERMS)]
    coefficients = _fit_linear_terms(amounts, offset_ms)
    log_misses, trees = np.log(offset_ms / (amounts @ coefficients)), Trees()
    if len(ms) >= _LEAST_KERNELS_FOR_TREES:
        boosted = boost(features.values, log_misses, weights, effort)
        coefficients *= np.exp(boosted.baseline)
        log_misses -= boosted.fitted
        trees = boosted.trees
    return FamilyCost(
        family=features.families[0],
        measured=len(ms),
        relative_sd=round(float(np.sqrt(np.average(log_misses**2, weights=offset_ms))), 3),
        limits=_limits(features),
        terms=_rounded_terms(dict(zip(LINEAR_TERMS, coefficients.tolist(), strict=True))),
        trees=trees,
    )


def fit_few_kernels(features: KernelFeatures, ms: Floats, call_ms: float) -> FamilyCost:
    """Fits a family of which only a few kernels were seen, as  ms = call + rate * work.

    The call costs `call_ms`, as it does for other families, unless a kernel took less than that.
    """
    call_ms = max(min(call_ms, _MOST_CALL_SHARE * ms.min()), 0)
    rate = max((ms - call_ms).sum(), 1e-5) / max(features["work"].sum(), 1)
    offset_ms = ms + OFFSET_MS
    log_misses = np.log(offset_ms / (OFFSET_MS + call_ms + rate * features["work"]))
    variance = np.average(log_misses**2, weights=offset_ms) + _COVERED_SD**2
    limits = _limits(features)
    limits["work"] *= _COVERED_WORK_HEADROOM
    return FamilyCost(
        family=features.families[0],
        measured=len(ms),
        relative_sd=round(float(np.sqrt(variance)), 3),
        limits=limits,
        terms=_rounded_terms({"calls": OFFSET_MS + call_ms, "work": rate}),
        covered=True,
    )


def _fit_linear_terms(amounts: Floats, offset_ms: Floats) -> Floats:
    """Returns a coefficient for each of LINEAR_TERMS, by non-negative least squares."""
    calls = LINEAR_TERMS.index("calls")
    is_large = np.quantile(amounts, _LARGE_QUANTILE, axis=0) >= _LEAST_LARGE_AMOUNT
    # Columns are scaled to at most one. An infinite scale leaves a term out.
    scales = np.where(is_large, amounts.max(axis=0), np.inf)
    scales[calls] = 1
    design = amounts / scales / offset_ms[:, None]
    coefficients: Floats = optimize.nnls(design, np.ones(len(offset_ms)))[0] / scales
    # This keeps the linear part positive for any kernel, so that it has a logarithm.
    coefficients[calls] = max(coefficients[calls], OFFSET_MS / 10)
    return coefficients


def _limits(features: KernelFeatures) -> dict[str, float]:
    """Returns a family's limits. A feature that was never above one, such as a stride, stays so."""
    largest = {name: float(features[name].max()) for name in _HEADROOM}
    return {name: size * _HEADROOM[name] if size > 1 else 1.0 for name, size in largest.items()}


def _rounded_terms(terms: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{ms:.{_TERM_DIGITS}g}") for name, ms in terms.items() if ms}
