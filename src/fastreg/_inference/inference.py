"""The state of a fit's inference: its R factor, dispersion and any robust covariance."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._inference.hypothesis_tests import (
    SINGULAR_RTOL,
    compute_f_pvalues,
    compute_wald_statistic,
)
from fastreg._inference.whitening import Whitening
from fastreg._io.dataset import Dataset
from fastreg._moments.moments import Moments
from fastreg._moments.triangular import compute_pivoted_cholesky, factor_gram
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.result import SolverResult

MAX_UNIDENTIFIED_FRACTION = 1e-8  # of a classical variance
_NULL_VARIANCE_RATIO = 1e-6  # to the dispersion
_EXACT_FIT_ROUNDING = 8 * EPS


def compute_scaled_norms(vectors: Array) -> Array:
    """Norms along the last axis, even where the squares would overflow or underflow."""
    largest = np.abs(vectors).max(axis=-1, initial=np.finfo(np.float64).tiny)
    return largest * np.linalg.norm(vectors / largest[..., None], axis=-1)


@dataclass(eq=False)
class Inference:
    """The sampling distribution of a fit's coefficients, with a column or entry per target."""

    whitening: Whitening
    coef: Array
    target_mean: Array
    """The linear predictor at the columns' mean."""
    deviance: Array
    """For least squares, the residual sum of squares."""
    n_samples: int
    df_resid: float
    log_weight_sum: float
    is_weighted: bool
    has_known_scale: bool = False
    """Whether the dispersion is 1 by assumption, so that tests are normal instead of t."""
    cov_type: str = "classical"
    meat: Array | None = None
    """Each target's robust covariance, in whitened coordinates."""
    n_clusters: int | None = None
    """The smallest of ``cluster_counts``."""
    cluster_df: int | None = None
    """The degrees of freedom of t, where they count clusters or periods instead of rows."""
    unidentified_directions: Array | None = None
    """Orthonormal columns that span the whitened directions whose variance ``meat`` cannot
    estimate. None if it is not singular."""
    pearson_dispersion: float | None = None
    """The dispersion of a GLM family that estimates it. Least squares uses ``deviance``."""
    cluster_names: tuple[str, ...] = ()
    cluster_counts: tuple[int, ...] = ()
    """These two have an entry for each cluster column. A name may be empty."""
    indefinite_meat: Array | None = None
    """A multi-way ``meat`` before its negative eigenvalues were set to zero, if it had any."""
    max_lag: int | None = None
    n_periods: int | None = None
    has_frequency_weights: bool = False
    """Whether weights count rows. ``n_samples`` is then their sum, and ``is_weighted`` false."""
    n_absorbed: int = 0
    """The parameters of fixed effects, which are not in ``whitening``."""
    total_squares: Array | None = None
    """The denominator of R², where it is not the explained squares plus ``deviance``."""
    column_fingerprints: Array | None = None
    """For a GLM: each column's absolute correlation with y, then the total weight, y's mean and
    standard deviation, and the weighted sums of the offset and of its magnitude."""

    @staticmethod
    def from_result(result: SolverResult, moments: Moments, fit_intercept: bool) -> Inference:
        """Every fit calls this, so it only collects existing arrays."""
        p, basis, factor = moments.n_columns, result.basis, result.r_factor
        assert basis is not None
        assert factor is not None
        assert result.deviance is not None
        columns = moments.origin[:p], moments.offset[:p], moments.squares[:p], moments.precision[:p]
        return Inference(
            Whitening(
                fit_intercept, moments.total_weight, *columns, basis, factor, result.null_space
            ),
            result.coef,
            moments.mean[p:] if result.target_mean is None else result.target_mean,
            result.deviance,
            moments.n_samples,
            moments.n_samples - len(basis) - fit_intercept,
            moments.log_weight_sum,
            moments.is_weighted,
        )

    def to_plain(self, **changes: Any) -> Inference:
        """A subclass's fit as an ``Inference``, such as for another ``whitening``."""
        plain = Inference(**{x.name: getattr(self, x.name) for x in fields(Inference)} | changes)
        plain.residual_rounding = self.residual_rounding
        return plain

    def add_absorbed_parameters(self, count: int) -> Inference:
        """The inference with ``count`` fewer residual degrees of freedom."""
        df_resid, dispersion = max(self.df_resid - count, 0), self.pearson_dispersion
        if dispersion is not None:
            dispersion *= self.df_resid / (df_resid or np.nan)
        return replace(self, df_resid=df_resid, n_absorbed=count, pearson_dispersion=dispersion)

    @property
    def n_targets(self) -> int:
        return self.coef.shape[1]

    @property
    def column_whitening(self) -> Whitening:
        """That of X's own columns, where ``whitening`` may be of several classes' coefficients."""
        return self.whitening

    @property
    def model_df(self) -> int:
        """The number of slopes that the data determine."""
        return len(self.whitening.basis_columns)

    @property
    def is_least_squares(self) -> bool:
        return not self.has_known_scale and self.pearson_dispersion is None

    @property
    def is_floored(self) -> bool:
        return self.indefinite_meat is not None

    @property
    def df_tests(self) -> float:
        """The degrees of freedom of t."""
        return self.cluster_df or (np.inf if self.has_known_scale else self.df_resid)

    @property
    def leverage_tolerance(self) -> float:
        """The largest error in a leverage. A GLM's factor predates its last Newton step."""
        rounding = 100 * EPS * self.whitening.max_inflation**0.5
        return min(max(1e-9 if self.is_least_squares else 1e-5, rounding), 1e-3)

    @cached_property
    def residual_rounding(self) -> Array:
        """The norm of the residuals that rounding errors in y and X·coef can cause."""
        whitening = self.whitening
        terms = np.einsum("j,jk", whitening.uncentered_norms, np.abs(self.coef))
        constant = np.abs(self.target_mean) * whitening.total_weight**0.5
        return _EXACT_FIT_ROUNDING * (terms + constant)

    @property
    def is_exact_fit(self) -> Array:
        """Marks the targets of a least-squares fit whose residuals are only rounding errors."""
        return (self.deviance <= self.residual_rounding**2) & self.is_least_squares

    @property
    def dispersion(self) -> Array:
        if self.has_known_scale:
            return np.ones(self.n_targets)
        if self.pearson_dispersion is not None:
            return np.array([self.pearson_dispersion])
        return self.deviance / (self.df_resid if self.df_resid > 0 else np.nan)

    def compute_residuals(self, data: Dataset) -> Array:
        predicted = data.X.dot(self.coef, self.whitening.shift, self.shifted_intercept)
        return np.subtract(data.y, predicted, out=predicted)

    @property
    def shifted_intercept(self) -> Array:
        """The linear predictor at the shift. At a distant origin it would lose precision."""
        whitening = self.whitening
        return whitening.has_intercept * (
            self.target_mean - np.einsum("j,jk", whitening.shifted_mean, self.coef)
        )

    def compute_covariance_factor(self, target: int) -> Array:
        """The matrix that maps [x − shift, 1] to a vector whose norm is x's standard error."""
        if self.meat is None or not self.df_resid:
            scale = self.dispersion[target] ** 0.5 if self.meat is None else np.nan
            return self.whitening.matrix * scale
        meat = self.meat[target].copy()
        np.fill_diagonal(meat, np.maximum(meat.diagonal(), 0))  # a zero variance may round below 0
        return matmul(self.whitening.matrix, compute_pivoted_cholesky(meat, 0)[0].T)

    def find_unidentified(self, stderr: Array, compute_norms: Callable[[Array], Array]) -> Array:
        """Marks the robust standard errors, in a column for each target, that are not identified.

        Their estimates depend on an unidentified direction, or only on rows whose scores are zero.
        ``compute_norms`` gives each estimate's norm under a matrix like ``whitening.matrix``.
        """
        matrix = self.whitening.matrix
        unscaled = compute_norms(matrix)[:, None]
        scale = np.sqrt(SINGULAR_RTOL * self.dispersion) * ~self.is_exact_fit
        is_unidentified = stderr < scale * unscaled
        for target in range(self.n_targets):
            if (directions := self.get_unidentified_directions(target)).size:
                projected = compute_norms(matmul(matrix, directions))
                is_unidentified[:, target] |= (
                    projected > MAX_UNIDENTIFIED_FRACTION**0.5 * unscaled[:, 0]
                )
        return is_unidentified

    def get_unidentified_directions(self, target: int) -> Array:
        """The part of ``unidentified_directions`` in which this target's scores are zero."""
        directions = self.unidentified_directions
        assert directions is not None
        assert self.meat is not None
        if self.n_targets == 1 or self.is_exact_fit[target]:
            return directions
        variances, vectors = np.linalg.eigh(self.project_meat(target, directions))
        return directions @ vectors[:, variances < _NULL_VARIANCE_RATIO * self.dispersion[target]]

    def project_meat(self, target: int, vectors: Array) -> Array:
        assert self.meat is not None
        return vectors.T @ self.meat[target] @ vectors

    def compute_variances(self, design: Design) -> Array:
        """The variance of each row's linear predictor: NaN where it is not identified."""
        whitening = self.whitening
        if self.meat is None:
            variances = whitening.leverage_form(design)[:, None] * self.dispersion
        else:
            factors = map(self.compute_covariance_factor, range(self.n_targets))
            variances = np.column_stack([whitening.create_form(x)(design) for x in factors])
        if self.unidentified_directions is not None:
            is_unidentified = self.find_unidentified(
                np.sqrt(variances), lambda matrix: np.sqrt(whitening.create_form(matrix)(design))
            )
            variances[is_unidentified] = np.nan
        if whitening.null_space is not None:
            variances[~whitening.is_estimable(design)] = np.nan
        return variances

    def compute_combination_stderr(self, combinations: Array) -> tuple[Array, Array]:
        """For rows that multiply [x − shift, 1]: each target's standard errors, and how far each
        row is from being estimable, in units of what rounding could explain.
        """

        def compute_norms(matrix: Array) -> Array:
            return compute_scaled_norms(matmul(combinations, matrix))

        factors = map(self.compute_covariance_factor, range(self.n_targets))
        stderr, whitening = np.column_stack(list(map(compute_norms, factors))), self.whitening
        if self.unidentified_directions is not None:
            stderr[self.find_unidentified(stderr, compute_norms)] = np.nan
        violations = np.zeros(len(combinations))
        if whitening.null_space is not None:
            norms = compute_norms(whitening.matrix)
            violations = compute_norms(whitening.compute_constraint_matrix())
            violations /= np.where(norms, norms, EPS**2)
        return stderr, violations

    @cached_property
    def effects(self) -> Array:
        """The slopes in whitened coordinates. Their squares add up to the explained variation."""
        return self.whitening.whiten_slopes(self.coef)

    @property
    def _explained_squares(self) -> Array:
        """NaN for a target that is constant to within rounding, and so has no variation."""
        explained = np.square(self.effects).sum(axis=0)
        is_constant = self.is_exact_fit & (np.sqrt(explained) <= self.residual_rounding)
        return np.where(is_constant, np.nan, explained)

    @property
    def r2(self) -> Array:
        if self.total_squares is not None:
            return 1 - self.deviance / np.where(self.total_squares > 0, self.total_squares, np.nan)
        explained = self._explained_squares
        return explained / (explained + self.deviance)

    @property
    def adjusted_r2(self) -> Array:
        df_total = self.n_samples - self.column_whitening.has_intercept
        return 1 - (1 - self.r2) * df_total / (self.df_resid or np.nan)

    @property
    def f_value(self) -> Array:
        """The Wald statistic for all slopes being zero, divided by their number."""
        rank = len(self.effects)
        if not (rank and self.df_resid):
            return np.full(self.n_targets, np.nan)
        return self.compute_wald_statistics(self.effects) / rank

    def compute_wald_statistics(self, effects: Array, basis: Array | None = None) -> Array:
        """Each target's χ² for ``effects``: whitened estimates along the orthonormal columns of
        ``basis``, or by default along the axes of the slopes.
        """

        def project(matrix: Array) -> Array:
            return matrix[: len(effects)] if basis is None else matmul(basis.T, matrix)

        squares = np.square(effects).sum(axis=0)
        squares[self.is_exact_fit & (np.sqrt(squares) <= self.residual_rounding)] = np.nan  # 0 / 0
        dispersion = self.dispersion
        if self.meat is None:
            with np.errstate(divide="ignore", invalid="ignore"):
                return squares / dispersion
        statistics = np.full(self.n_targets, np.nan)
        for target in np.flatnonzero(~np.isnan(squares)).tolist() if self.df_resid else ():
            min_variance = 0.0
            if self.unidentified_directions is not None:
                unidentified = project(self.get_unidentified_directions(target))
                if np.square(unidentified).sum() > MAX_UNIDENTIFIED_FRACTION:
                    continue
                min_variance = SINGULAR_RTOL * dispersion[target]
            test = partial(compute_wald_statistic, effects[:, target], min_variance=min_variance)
            # The floor leaves an arbitrarily small variance where the estimate was negative. A
            # joint test would find that direction, and divide by it.
            indefinite = self.indefinite_meat if len(effects) > 1 else None
            if indefinite is None or not np.isnan(test(project(project(indefinite[target]).T))):
                statistics[target] = test(project(project(self.meat[target]).T))
        return statistics

    @property
    def f_p_value(self) -> Array:
        return compute_f_pvalues(self.f_value, self.model_df, self.df_tests)

    @property
    def gaussian_loglik(self) -> Array:
        n = self.n_samples
        with np.errstate(divide="ignore"):
            log_variance = np.log(self.deviance * (self.df_resid > 0) / n)
        return (self.log_weight_sum - n * (np.log(2 * np.pi) + 1 + log_variance)) / 2


@dataclass(eq=False)
class DeferredInference:
    """A full-rank solution that was found by iterating. Only its inference needs the factor."""

    result: SolverResult
    moments: Moments
    fit_intercept: bool

    def factorize(self) -> Inference:
        p = self.moments.n_columns
        factor, _ = factor_gram(self.moments.gram(self.fit_intercept)[:p, :p])
        result = replace(self.result, basis=np.arange(p), r_factor=factor)
        return Inference.from_result(result, self.moments, self.fit_intercept)
