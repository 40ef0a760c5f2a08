"""Ridge paths: dispatch to the Gram matrix, the dual form, or the Lanczos method."""

from functools import cached_property

import numpy as np

from fastreg._design.dense import DenseDesign
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.columns import ColumnMoments, compute_column_moments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.matmul import matmul
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import parallel_map
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.elimination.accumulation import compute_level_moments
from fastreg._solvers.elimination.term import find_path_term
from fastreg._solvers.method_selection import (
    MAX_SEPARATE_ALPHAS,
    compute_lanczos_stall_limit,
    is_decomposable,
)
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.direct import solve_direct
from fastreg._solvers.quadratic.rank import find_dependence
from fastreg._solvers.quadratic.ridge_path.dual import compute_dual_segment
from fastreg._solvers.quadratic.ridge_path.grid import (
    compute_gram_grid,
    compute_scale_grid,
    is_tall,
)
from fastreg._solvers.quadratic.ridge_path.lanczos import compute_lanczos_segments
from fastreg._solvers.quadratic.ridge_path.segments import PathSegment, join_segments
from fastreg._solvers.quadratic.ridge_path.spectral import (
    compute_gram_segments,
    resolve_unit_penalty,
)
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions


class RidgePathSolver:
    """Solves for any strengths of ``penalty``, and caches the statistics of ``data``."""

    def __init__(self, data: Dataset, penalty: ElasticNetPenalty, options: SolverOptions) -> None:
        self.data, self.penalty, self.options = data, penalty.with_strength(1.0), options
        is_eliminable = self.is_tall_with(data.n_rows) and not penalty.positive
        self.eliminated_term = find_path_term(data.X) if is_eliminable else None
        self.is_decomposable = bool(self.eliminated_term) or is_decomposable(data.X)
        self.is_tall = self.is_decomposable and self.is_tall_with(data.n_rows)

    def is_tall_with(self, n_rows: int) -> bool:
        return is_tall(n_rows, self.data.X.shape[1], self.penalty, self.options)

    @cached_property
    def moments(self) -> Moments:
        if self.eliminated_term:
            return compute_level_moments(self.data, self.eliminated_term)
        return accumulate_moments(self.data)

    @cached_property
    def columns(self) -> ColumnMoments:
        return compute_column_moments(self.data)

    @cached_property
    def _unit_l2(self) -> Array:
        mean, variance = self.columns.mean, self.columns.variance
        return self.penalty.resolve_scales(mean, variance).get_quadratic_term(len(mean))

    def compute_scales(self) -> Array | None:
        """The standard deviations by which the penalty standardizes, if it does."""
        if not self.penalty.standardize:
            return None
        if self.is_tall:
            return resolve_unit_penalty(self.moments, self.penalty).scales
        return self.penalty.resolve_scales(self.columns.mean, self.columns.variance).scales

    def compute_grid(self, count: int) -> Array:
        if self.is_tall:
            return compute_gram_grid(self.moments, self.penalty, self.options, count, self.data)
        squares = self.columns.get_squares(self.options.fit_intercept)
        return compute_scale_grid(squares, self._unit_l2, count)

    def compute_segments(self, alphas: Array, with_leverages: bool = False) -> list[PathSegment]:
        data, penalty, options = self.data, self.penalty, self.options
        size = data.X.shape[1] * data.y.shape[1]
        task = f"A path of {len(alphas):,} × {size:,} coefficients"
        require_memory(3 * len(alphas) * size, task, "Use fewer alphas.")
        segments = [] if self.is_decomposable else self._iterate(alphas)
        if not segments and self.is_tall_with(data.n_rows):
            return compute_gram_segments(
                self.moments, penalty, options, alphas, data, with_leverages
            )
        if not segments and alphas.any() and penalty and not penalty.positive:
            centered = options.fit_intercept
            segments = [compute_dual_segment(data, self.columns, penalty, centered, alphas)]
        solved = [index for segment in segments for index in segment.indices]
        pending = np.delete(np.arange(len(alphas)), solved).tolist()
        return segments + parallel_map(lambda index: self._solve_alpha(alphas, index), pending)

    def _iterate(self, alphas: Array) -> list[PathSegment]:
        """Solve the smallest alpha alone, which measures the cost of one; then the rest together.

        Empty if that alpha needed a direct method, since one decomposition then solves all.
        """
        first = self._solve_alpha(alphas, int(alphas.argmin()))
        assert first.result is not None
        if first.result.solver != "cg":
            return []
        if self.penalty.positive:
            return [first]
        others = np.where(np.arange(len(alphas)) == first.indices, 0, alphas)  # zeros are skipped
        stall_limit = compute_lanczos_stall_limit(first.result.n_iter)
        segments = compute_lanczos_segments(
            self.data, self.columns, self._unit_l2, self.options, others, stall_limit
        )
        return [first, *segments]

    def _solve_alpha(self, alphas: Array, index: int) -> PathSegment:
        penalty = self.penalty.with_strength(float(alphas[index]))
        result = solve_quadratic(self.data, penalty, self.options)
        rank = None if penalty or penalty.positive else result.rank
        return PathSegment.from_result(index, result, np.nan if rank is None else float(rank))


def compute_moment_segments(
    moments: Moments, penalty: ElasticNetPenalty, options: SolverOptions, alphas: Array
) -> list[PathSegment]:
    """The path from moments whose rows are not available.

    The Gram matrix of wide rows is singular, and a small alpha makes its tridiagonalization
    inaccurate. Those rows take the dual form, as they would from a dataset.
    """
    p, centered = moments.n_columns, options.fit_intercept
    is_dual = moments.is_factored and not is_tall(moments.n_samples, p, penalty, options)
    is_dual &= not isinstance(moments, LevelMoments)
    unit_penalty = resolve_unit_penalty(moments, penalty)
    if not (is_dual and alphas.any() and unit_penalty and unit_penalty.is_smooth):
        return compute_gram_segments(moments, penalty, options, alphas)
    rows = _create_equivalent_rows(moments, centered)
    segment = compute_dual_segment(rows, compute_column_moments(rows), unit_penalty, False, alphas)
    mean = moments.mean * centered
    segment.intercepts = mean[p:] - np.einsum("j,cjt->ct", mean[:p], segment.coefs)
    segments: list[PathSegment] = [segment]
    for index in np.flatnonzero(alphas == 0):
        (unpenalized,) = compute_gram_segments(moments, penalty, options, np.zeros(1))
        unpenalized.indices = np.array([index])
        segments.append(unpenalized)
    return segments


def _create_equivalent_rows(moments: Moments, centered: bool) -> Dataset:
    """Linearly independent rows with the cross-products ``moments.gram(centered)`` in X."""
    p, r_factor = moments.n_columns, moments.root(centered)
    scales = ColumnScales.from_moments(moments, ElasticNetPenalty(), centered)
    norms = np.where(scales.norms > 0, scales.norms, 1)
    dependence = find_dependence(r_factor[:p, :p], 16 * EPS * norms)
    rank = np.clip(len(dependence.basis), 1, max(1, moments.n_samples - centered))
    rows = matmul(dependence.rotation[:, :rank].T, r_factor[:p])
    design = DenseDesign(rows[:, :p], scales.rounding / norms)
    return Dataset(design, rows[:, p:], None, Schema(p))


def compute_ridge_fits(
    moments: Moments, penalty: ElasticNetPenalty, options: SolverOptions, alphas: Array
) -> tuple[Array, Array]:
    """Alphas × columns × targets coefficients, and their intercepts."""
    if len(alphas) > MAX_SEPARATE_ALPHAS or isinstance(moments, LevelMoments):
        path = join_segments(compute_moment_segments(moments, penalty, options, alphas), alphas)
        return path.coefs, path.intercepts
    fits = [solve_direct(moments, penalty.with_strength(alpha), options) for alpha in alphas]
    return np.array([fit.coef for fit in fits]), np.array([fit.intercept for fit in fits])
