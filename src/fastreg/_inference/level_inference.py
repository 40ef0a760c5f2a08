"""Standard errors and tests of a fit with an eliminated term, in time linear in its levels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import orth

from fastreg._design.base import Design
from fastreg._inference.constraints import Constraints
from fastreg._inference.covariance import CoefficientCovariance
from fastreg._inference.hypothesis_tests import SINGULAR_RTOL
from fastreg._inference.inference import MAX_UNIDENTIFIED_FRACTION, Inference
from fastreg._inference.level_meat import LevelMeat
from fastreg._inference.level_whitening import LevelWhitening, WhitenedRows
from fastreg._inference.wald import WaldTester
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.path import compute_level_segments
from fastreg._solvers.elimination.solver import solve_eliminated
from fastreg._solvers.method_selection import MAX_GRAM_COLUMNS
from fastreg._solvers.result import SolverResult

_MIN_SINGULAR_VALUE = 1e-7  # of unit columns that count as independent in a test
_GLM_NULL_VARIANCE_RATIO = 1e-9  # a GLM's scores sum to zero only as far as it has converged


def create_inference(result: SolverResult, moments: Moments, fit_intercept: bool) -> Inference:
    """``Inference.from_result``, for the result of any solver."""
    inference = Inference.from_result(result, moments, fit_intercept)
    if not isinstance(moments, LevelMoments) or len(inference.whitening.r_factor) == result.rank:
        return inference
    whitening = LevelWhitening(
        **vars(inference.whitening),
        start=moments.start,
        level_weights=moments.level_weights,
        level_means=moments.level_means[:, : moments.other_count],
    )
    inference.whitening = whitening
    return LevelInference(**vars(inference))


def create_level_posterior(
    result: SolverResult, moments: LevelMoments, alpha: float, fit_intercept: bool
) -> Inference:
    """For intervals of a ridge fit, with its effective degrees of freedom."""
    inference, penalty = create_inference(result, moments, fit_intercept), ElasticNetPenalty(alpha)
    assert isinstance(inference, LevelInference)
    _, reduced = solve_eliminated(moments, penalty, fit_intercept)
    whitening, weights = inference.whitening, moments.level_weights[:-1] + alpha
    whitening.level_weights = np.append(weights, reduced.moments.total_weight)
    whitening.level_shrinkage = np.append(alpha / weights, 1)
    center = reduced.center[: moments.other_count]
    whitening.level_means = np.vstack([whitening.level_means[:-1], center])
    (fit,) = compute_level_segments(moments, penalty, fit_intercept, np.ones(1))
    return replace(inference, df_resid=float(moments.n_samples - fit_intercept - fit.df[0]))


@dataclass(eq=False)
class LevelInference(Inference):
    """``meat`` is the block of the coordinates outside the term."""

    whitening: LevelWhitening
    level_meats: tuple[LevelMeat, ...] = ()
    """The rest of each target's robust covariance."""

    @property
    def omits_levels(self) -> bool:
        """Whether the levels' autocorrelated scores were too many to sum."""
        return any(np.isnan(meat.data).any() for meat in self.level_meats)

    @cached_property
    def is_unidentified_level(self) -> Array:
        """Levels × targets: whether the scores are zero, as in a single cluster or row."""
        ratio = SINGULAR_RTOL if self.is_least_squares else _GLM_NULL_VARIANCE_RATIO
        variances = np.column_stack([meat.diagonal for meat in self.level_meats])
        is_null = ~(np.abs(variances) >= ratio * self.dispersion * ~self.is_exact_fit)
        return is_null & (self.whitening.level_scales > 0)[:, None]

    def compute_row_variances(self, chunks: Iterable[WhitenedRows]) -> Array:
        """With a column for each target, and NaN where a robust covariance has no estimate."""
        return np.vstack([np.empty((0, self.n_targets)), *map(self._compute_variances, chunks)])

    def _compute_variances(self, rows: WhitenedRows) -> Array:
        unscaled = rows.compute_squared_norms()[:, None]
        if self.meat is None or not self.df_resid:
            return unscaled * (self.dispersion if self.meat is None else self.dispersion * np.nan)
        pairs = zip(self.level_meats, self.meat, strict=True)
        variances = np.column_stack([x.compute_variances(within, rows) for x, within in pairs])
        unidentified = rows.levels.power(2) @ self.is_unidentified_level
        if self.unidentified_directions is not None:
            for target in range(self.n_targets):
                projections = rows.multiply(self.get_unidentified_directions(target))
                unidentified[:, target] += np.square(projections).sum(axis=1)
        min_variance = SINGULAR_RTOL * self.dispersion * ~self.is_exact_fit * unscaled
        variances = np.maximum(variances, 0)
        variances[unidentified > MAX_UNIDENTIFIED_FRACTION * unscaled] = np.nan
        variances[variances < min_variance] = np.nan
        return variances

    def project_meat(self, target: int, vectors: Array) -> Array:
        assert self.meat is not None
        return self.level_meats[target].project(self.meat[target], vectors)

    def compute_variances(self, design: Design) -> Array:
        variances = self.compute_row_variances(self.whitening.iter_design_rows(design))
        variances[~self.whitening.is_estimable(design)] = np.nan
        return variances

    def compute_combination_stderr(self, combinations: Array) -> tuple[Array, Array]:
        whitening, constants = self.whitening, combinations[:, -1:]
        matrix = np.hstack([constants, combinations[:, :-1] + constants * whitening.shift])
        rows = list(whitening.iter_combination_rows(sparse.csr_array(matrix)))
        violations = np.where(matrix[:, 1:][:, whitening.is_empty_level].any(axis=1), np.inf, 0)
        if whitening.null_space is not None:
            constraints = matmul(combinations, whitening.compute_constraint_matrix())
            norms = np.concatenate([x.compute_squared_norms() for x in rows])
            violations += np.sqrt(np.square(constraints).sum(axis=1) / np.where(norms, norms, 1))
        return np.sqrt(self.compute_row_variances(rows)), violations

    def restrict(self, levels: Array) -> Inference:
        """The dense inference of ``LevelWhitening.restrict``."""
        whitening = self.whitening.restrict(levels)
        if self.meat is None:
            return self.to_plain(whitening=whitening)
        rank, levels = self.meat.shape[1], levels[self.whitening.level_scales[levels] > 0]
        indefinite = self.indefinite_meat

        def restrict_meat(blocks: Array) -> Array:
            pairs = zip(self.level_meats, blocks, strict=True)
            return np.nan_to_num([meat.restrict(within, levels) for meat, within in pairs])

        is_unidentified = self.is_unidentified_level[levels].all(axis=1)
        directions = np.eye(rank + len(levels))[:, rank:][:, is_unidentified]
        if self.unidentified_directions is not None:
            others = self.unidentified_directions[np.r_[:rank, rank + levels]]
            directions = np.hstack([directions, others])
        return self.to_plain(
            whitening=whitening,
            meat=restrict_meat(self.meat),
            indefinite_meat=None if indefinite is None else restrict_meat(indefinite),
            unidentified_directions=directions,
        )

    def to_dense(self) -> Inference:
        """With all levels, reflected so that the last coordinate is the constant."""
        whitening = self.whitening
        dense = self.restrict(np.arange(len(whitening.level_weights)))
        if not whitening.has_intercept:
            return dense
        weights = whitening.level_weights[whitening.level_scales > 0]
        normal = np.pad(np.sqrt(weights / weights.sum()), (len(whitening.r_factor), 0))
        normal[-1] += 1

        def reflect(matrix: Array) -> Array:
            products = np.einsum("...j,j", matrix, normal) / normal[-1]
            return products[..., None] * normal - matrix

        dense.whitening.matrix = reflect(dense.whitening.matrix)
        for name in ("meat", "indefinite_meat"):
            if (meat := getattr(dense, name)) is not None:
                setattr(dense, name, reflect(reflect(meat).swapaxes(1, 2)))
        if dense.unidentified_directions is not None:
            dense.unidentified_directions = reflect(dense.unidentified_directions.T).T
        return dense

    def test_term(self, free_columns: Array) -> tuple[Array, int]:
        """Each target's χ², and its df, for all of [intercept, coef] but some columns being zero.

        Those are outside the term. χ² is the squared distance from the fit to their span.
        """
        whitening = self.whitening
        columns = free_columns[free_columns > 0] - 1
        coef = np.zeros((len(whitening.origin), len(columns) + 1))
        coef[columns, np.arange(len(columns))] = 1
        has_constant = whitening.has_intercept and 0 in free_columns
        constants = np.append(whitening.shift[columns] * (not has_constant), has_constant)
        free = whitening.whiten_coefficients(coef, constants)
        norms = np.linalg.norm(free, axis=0)
        basis = _find_basis(free[:, norms > 0] / norms[norms > 0])
        df = whitening.n_parameters - basis.shape[1]
        fitted = whitening.whiten_coefficients(self.coef, self.shifted_intercept)
        effects = _remove_span(fitted, basis)
        statistics = self.to_plain(meat=None).compute_wald_statistics(effects)
        if self.meat is not None:
            for target in np.flatnonzero(~np.isnan(statistics)).tolist():
                statistics[target] = self._compute_robust_distance(target, effects, basis)
        return statistics if df else statistics * np.nan, df

    def _compute_robust_distance(self, target: int, effects: Array, basis: Array) -> float:
        assert self.meat is not None
        if self.is_floored or self.is_unidentified_level[:, target].any():
            return np.nan
        within, levels = self.meat[target], np.flatnonzero(self.whitening.level_scales)
        rows = np.r_[: len(within), len(within) + levels]
        vectors = np.column_stack([basis[rows], effects[rows, target]])
        if (scaled := self.level_meats[target].decorrelate(within, levels, vectors)) is None:
            return np.nan
        return float(np.square(_remove_span(scaled[:, -1:], _find_basis(scaled[:, :-1]))).sum())

    @cached_property
    def f_value(self) -> Array:
        if not self.df_resid:
            return np.full(self.n_targets, np.nan)
        return self.test_term(np.zeros(1, np.intp))[0] / self.model_df


def _find_basis(vectors: Array) -> Array:
    if not vectors.size:
        return vectors
    work = 4 * vectors.size * vectors.shape[1]
    return call_lapack(work, lambda: orth(vectors, _MIN_SINGULAR_VALUE))


def _remove_span(vectors: Array, basis: Array) -> Array:
    return vectors - matmul(basis, matmul(basis.T, vectors))


class LevelCovariance(CoefficientCovariance):
    """Only ``compute_factors`` forms a matrix over the levels."""

    inference: LevelInference

    def _iter_rows(self) -> Iterable[WhitenedRows]:
        mapping = np.ones((1, 1)) if self.mapping is None else self.mapping
        identity = sparse.eye_array(len(self.aliased) - len(mapping))
        rows = sparse.block_diag([mapping, identity], format="csr")
        return self.inference.whitening.iter_combination_rows(rows)

    def compute_unscaled_stderr(self) -> Array:
        return np.sqrt(np.concatenate([x.compute_squared_norms() for x in self._iter_rows()]))

    def compute_stderr(self) -> Array:
        variances = self.inference.compute_row_variances(self._iter_rows())
        return np.where(self.aliased, np.nan, np.sqrt(variances.T))

    def to_dense(self) -> CoefficientCovariance:
        return CoefficientCovariance(self.inference.to_dense(), self.mapping, self.aliased[1:])

    def compute_factors(self) -> Array:
        factors = self.to_dense().compute_factors()
        factors[np.isnan(self.compute_stderr())] = np.nan
        return factors


class LevelTester(WaldTester):
    """A test has the coordinates of only the levels that it names."""

    inference: LevelInference

    def __init__(self, covariance: LevelCovariance, coef: Array) -> None:
        self.inference, self.coef, self._aliased = covariance.inference, coef, covariance.aliased
        self._mapping = covariance.mapping

    def test_constraints(self, constraints: Constraints) -> tuple[Array, int]:
        span, columns = self.inference.whitening.level_columns, constraints.columns
        if not columns.size:
            return np.full(len(self.coef), np.nan), 0
        levels = columns[(span.start < columns) & (columns <= span.stop)] - span.start - 1
        count = span.stop - span.start
        is_mapped = self._mapping is not None and columns.min() < len(self._mapping)
        if constraints.matrix is None and len(levels) == count and not is_mapped:
            free_columns = np.delete(np.arange(len(self._aliased)), columns)
            statistics, df = self.inference.test_term(free_columns)
            is_divergent = np.isnan(self.coef[:, columns]).any(axis=1)
            if not (np.isnan(statistics).any() and self._may_be_singular_elsewhere()):
                return np.where(is_divergent, np.nan, statistics), df
        inference = self.inference.restrict(np.append(levels, count))
        covariance = CoefficientCovariance(inference, self._mapping, self._aliased[1:])
        return WaldTester(covariance, self.coef).test_constraints(constraints)

    def _may_be_singular_elsewhere(self) -> bool:
        """Whether a dense test may succeed, because it omits the directions that have no scores."""
        inference = self.inference
        if inference.unidentified_directions is None or len(self._aliased) > MAX_GRAM_COLUMNS:
            return False
        has_directions = inference.unidentified_directions.size > 0
        return has_directions and not inference.is_unidentified_level.any()
