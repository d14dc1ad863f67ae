"""Bayesian linear regression on sparse designs: the algebra, with nothing of latency in it."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from scipy import linalg, optimize, sparse

from latency_tables.base.arrays import Floats

Matrix = sparse.csr_array

_LOG_SCALE_SD = 1.5  # A scale is expected to lie within about this many e-folds of its usual value.
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-4, 3.0
_DENSE_ELEMENTS = 2**22  # A sparse matrix is made dense in parts of at most this size.


def scale_lines(matrix: Matrix, factors: Floats) -> Matrix:
    """Returns the matrix with each line multiplied by its factor."""
    return Matrix(sparse.diags_array(factors) @ matrix)


def gram(features: Matrix) -> Floats:
    """Returns features · featuresᵀ, which is the covariance of observations of a random effect."""
    count, width = features.shape
    by_column = features.tocsc()
    step = max(_DENSE_ELEMENTS // count, 1)
    total = np.zeros((count, count))
    for start in range(0, width, step):
        part = by_column[:, start : start + step].toarray()
        total += part @ part.T
    return total


def likeliest_scales(
    grams: Sequence[Floats], fixed: Floats, observed: Floats, usual: Floats, start: Floats
) -> Floats:
    """Returns the scales that maximise the marginal likelihood, under a log-normal hyperprior.

    The observations are normal around zero, with covariance `fixed` + Σ scale² · gram. The
    hyperprior of each scale is centred on `usual`, and the search begins at `start`.
    """
    flattened = np.array(grams).reshape(len(grams), -1)

    def loss_and_gradient(log_scales: Floats) -> tuple[float, Floats]:
        """Returns the scales' negative log posterior, up to a constant, and its gradient."""
        variances = np.exp(2 * log_scales)
        covariance = fixed + (variances @ flattened).reshape(fixed.shape)
        factor = linalg.cholesky(covariance, check_finite=False)
        weights = linalg.cho_solve((factor, False), observed, check_finite=False)
        surprise = (log_scales - np.log(usual)) / _LOG_SCALE_SD
        loss = observed @ weights / 2 + np.log(np.diag(factor)).sum() + surprise @ surprise / 2
        # The gradient needs the trace of (inverse - weights weightsᵀ) · gram. Every Gram matrix
        # is symmetric, so twice the upper triangle of the inverse can stand for all of it.
        upper = linalg.lapack.dpotri(factor)[0]
        slope = 2 * upper - np.diag(np.diag(upper)) - np.outer(weights, weights)
        return loss, variances * (flattened @ slope.ravel()) + surprise / _LOG_SCALE_SD

    found = optimize.minimize(
        loss_and_gradient,
        np.log(start),
        jac=True,
        bounds=[(np.log(_SMALLEST_SCALE), np.log(_LARGEST_SCALE))] * len(usual),
        options={"maxiter": 25, "ftol": 1e-4},
    )
    scales: Floats = np.exp(found.x)
    return scales


class Prior:
    """A normal distribution of parameters around zero, with covariance root · rootᵀ."""

    def __init__(self, root: Matrix) -> None:
        self.root = root

    @cached_property
    def upper_precision(self) -> Floats:
        """The upper triangle of the covariance's inverse."""
        covariance = self.covariance_of(Matrix(sparse.eye_array(self.root.shape[0])))
        covariance[np.diag_indices_from(covariance)] *= 1 + 1e-9  # This keeps it invertible.
        factor = linalg.cholesky(covariance, check_finite=False)
        precision: Floats = linalg.lapack.dpotri(factor)[0]
        return precision

    def covariance_of(self, design: Matrix) -> Floats:
        """Returns the covariance of design · parameters, as a dense matrix."""
        count = design.shape[0]
        covariance = np.empty((count, count))
        step = max(_DENSE_ELEMENTS // max(self.root.shape), 1)
        for start in range(0, count, step):
            loadings = (design[start : start + step] @ self.root).T.toarray(order="C")
            covariance[:, start : start + step] = design @ (self.root @ loadings)
        return covariance


class Posterior:
    """What is known of the parameters after observing design · parameters with unit noise."""

    def __init__(self, prior: Prior, design: Matrix) -> None:
        self._prior, self._design = prior, design
        observations, parameters = design.shape
        # Both forms give the same mean. Each factorises a matrix as large as one of the two sides.
        self.mean = self._dual_form() if observations <= parameters else self._primal_form()
        """Takes the observed values, and returns the posterior mean of the parameters."""

    def draw_errors(self, count: int, rng: np.random.Generator) -> Floats:
        """Returns columns that are distributed as the error of the posterior mean is.

        Each is a draw from the prior, less what a fit to simulated observations of it recovers.
        """
        root = self._prior.root
        step = max(_DENSE_ELEMENTS // max(root.shape), 1)
        errors = []
        for start in range(0, count, step):
            width = min(step, count - start)
            truth = root @ rng.standard_normal((root.shape[1], width))
            observed = self._design @ truth + rng.standard_normal((self._design.shape[0], width))
            errors.append(truth - self.mean(observed))
        return np.hstack(errors)

    def _dual_form(self) -> Callable[[Floats], Floats]:
        """Returns the map from observations to the posterior mean, solved per observation."""
        root = self._prior.root
        covariance = self._prior.covariance_of(self._design)
        covariance[np.diag_indices_from(covariance)] += 1
        factor = linalg.cho_factor(covariance, overwrite_a=True, check_finite=False)

        def mean(observed: Floats) -> Floats:
            weights = linalg.cho_solve(factor, observed, check_finite=False)
            return np.asarray(root @ (root.T @ (self._design.T @ weights)))

        return mean

    def _primal_form(self) -> Callable[[Floats], Floats]:
        """Returns the map from observations to the posterior mean, solved per unknown."""
        design = self._design
        precision = self._prior.upper_precision + (design.T @ design).toarray(order="F")
        factor = linalg.cho_factor(precision, overwrite_a=True, check_finite=False)
        return lambda observed: linalg.cho_solve(factor, design.T @ observed, check_finite=False)
