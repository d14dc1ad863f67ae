"""Bayesian linear regression on sparse designs: the algebra, with nothing of latency in it."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import linalg, optimize

from latency_tables.base.arrays import Floats
from latency_tables.fitting.traits import Matrix

_DOUBT = 1.5  # how far, in natural logs, a scale is expected to lie from its usual value


def likeliest_scales(
    families: list[Floats], known: Floats, noise: Floats, y: Floats, usual: Floats, start: Floats
) -> Floats:
    """The size of each family of features, and last of the noise, that best explains `y`.

    The features in `known` already have their right size.
    """
    grams = np.array([features @ features.T for features in families] + [np.diag(noise**2)])
    flat, base = grams.reshape(len(grams), -1), known @ known.T

    def cost(logs: Floats) -> tuple[float, Floats]:
        variances = np.exp(2 * logs)
        factor = linalg.cholesky(base + (variances @ flat).reshape(base.shape), check_finite=False)
        upper = linalg.lapack.dpotri(factor)[0]
        alpha = linalg.cho_solve((factor, False), y, check_finite=False)
        # Every Gram matrix is symmetric, so one triangle of the inverse can stand for both.
        slope = 2 * upper - np.diag(np.diag(upper)) - np.outer(alpha, alpha)
        offset = (logs - np.log(usual)) / _DOUBT
        value = y @ alpha / 2 + np.log(np.diag(factor)).sum() + offset @ offset / 2
        return value, variances * (flat @ slope.ravel()) + offset / _DOUBT

    limits = [(np.log(1e-4), np.log(3.0))] * len(usual)
    options = {"maxiter": 25, "ftol": 1e-4}
    found = optimize.minimize(cost, np.log(start), jac=True, bounds=limits, options=options)  # type: ignore[call-overload]
    scales: Floats = np.exp(found.x)
    return scales


class Prior:
    """A normal distribution around zero, with covariance root rootᵀ."""

    def __init__(self, root: Matrix) -> None:
        self.root = root

    @cached_property
    def _precision(self) -> Floats:
        """Its upper triangle only."""
        covariance = self.root @ self.root.T.toarray(order="C")
        covariance[np.diag_indices_from(covariance)] *= 1 + 1e-9
        precision: Floats = linalg.lapack.dpotri(linalg.cholesky(covariance, check_finite=False))[0]
        return precision

    def gain(self, design: Matrix) -> Callable[[Floats], Floats]:
        """From observations with unit noise to the posterior mean. Works on the smaller side."""
        if design.shape[0] <= design.shape[1]:
            reach = self.root @ (design @ self.root).T.toarray(order="C")
            factor = linalg.cho_factor(design @ reach + np.eye(design.shape[0]), check_finite=False)
            return lambda y: reach @ linalg.cho_solve(factor, y, check_finite=False)
        precision = self._precision + (design.T @ design).toarray(order="F")
        factor = linalg.cho_factor(precision, overwrite_a=True, check_finite=False)
        return lambda y: linalg.cho_solve(factor, design.T @ y, check_finite=False)
