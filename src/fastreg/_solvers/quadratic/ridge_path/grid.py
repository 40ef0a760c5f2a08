"""The default grid of ridge alphas, which does not depend on the units of the data."""

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._moments.triangular import invert_triangular
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import single_threaded_blas
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.elimination.path import compress_levels
from fastreg._solvers.quadratic.direct import solve_direct
from fastreg._solvers.quadratic.ridge_path.spectral import resolve_unit_penalty
from fastreg._solvers.quadratic.tridiagonal import ShiftedInverses, TridiagonalForm
from fastreg._solvers.result import SolverOptions

_MIN_EIGENVALUE = 1e-10  # of a correlation matrix; only QR resolves one below this
_NEGLIGIBLE_SLOPE = 3e-3  # of log error by log alpha: about the fraction that remains to gain
_SLOPE_NOISE = 1e-8
_MIN_ERROR_CHANGE = 1e-9  # relative: rounding decides the order of closer errors
_GRID_EXTENSION = 1e-3


def is_tall(
    row_count: int, column_count: int, penalty: ElasticNetPenalty, options: SolverOptions
) -> bool:
    """Whether the rows are too many to fit exactly, or the dual form does not apply."""
    if penalty.positive:
        return column_count <= row_count
    return column_count < row_count - options.fit_intercept


def compute_gram_grid(
    moments: Moments,
    penalty: ElasticNetPenalty,
    options: SolverOptions,
    count: int,
    data: Dataset | None = None,
) -> Array:
    """Decreasing alphas, from a fit that is almost constant to one that is almost least squares."""
    p, centered = moments.n_columns, options.fit_intercept
    squares = moments.squares + (not centered) * moments.total_weight * moments.mean**2
    l2 = resolve_unit_penalty(moments, penalty).get_quadratic_term(p)
    if not is_tall(moments.n_samples, p, penalty, options):
        return compute_scale_grid(squares[:p], l2, count)
    norms = np.sqrt(np.where(squares > 0, squares, 1))
    if isinstance(moments, LevelMoments):
        moments, norms, data = *compress_levels(moments, norms, centered), None
    smallest = _estimate_smallest_ratio(moments, norms, centered, data)
    return compute_scale_grid(squares[:p], l2, count, smallest)


def _estimate_smallest_ratio(
    moments: Moments, norms: Array, centered: bool, data: Dataset | None
) -> float:
    """The ratio of a penalty to its column's squares below which the fit is least squares."""
    p, gram, min_eigenvalue, r_squared = moments.n_columns, moments.gram(centered), 1.0, 0.0
    if (varies := np.flatnonzero(gram.diagonal()[:p])).size:
        correlations = gram[varies] / norms[varies, None] / norms
        form = TridiagonalForm.from_matrix(np.asfortranarray(correlations[:, varies]))
        values = form.compute_eigenvalues()
        resolved = values[values > _MIN_EIGENVALUE]
        min_eigenvalue = resolved.min(initial=1)
        inverse = ShiftedInverses(form, np.array([_MIN_EIGENVALUE]), np.ones(1))
        with single_threaded_blas:
            r_squared = inverse.compute_quadratic_forms(correlations[:, p:].T @ form.vectors).max()
        # Each categorical column's indicators account for one exact dependence.
        if len(values) - len(resolved) > len(moments.schema.categoricals):
            result = solve_direct(moments, ElasticNetPenalty(), SolverOptions(centered), data)
            if result.r_factor is not None and len(result.r_factor) > len(resolved):
                min_eigenvalue = (
                    1 / np.square(invert_triangular(result.r_factor / norms[result.basis])).sum()
                )
    # The less noise there is, the smaller the penalty whose bias starts to show.
    return 1e-4 * min_eigenvalue * max(1 - r_squared, 1e-10) ** 0.5


def compute_scale_grid(squares: Array, l2: Array, count: int, smallest: float = 1e-3) -> Array:
    """From 100 times the columns' total size down to a fraction of the smallest column's."""
    is_penalized = (squares > 0) & (l2 > 0)
    sizes = squares[is_penalized] / l2[is_penalized] if is_penalized.any() else np.ones(1)
    return np.geomspace(100 * sizes.sum(), smallest * sizes.min(), count)


def extend_grid(alphas: Array, errors: Array) -> Array | None:
    """A longer grid, if any row of targets × alphas ``errors`` is still decreasing at its end."""
    if any(_is_still_decreasing(alphas, row) for row in errors):
        return np.geomspace(alphas[0], alphas[-1] * _GRID_EXTENSION, len(alphas))
    return None


def shorten_grid(alphas: Array, errors: Array) -> Array | None:
    """A shorter grid, if a minimum is among final ``errors`` that differ by rounding alone."""
    differs = np.abs(errors - errors[:, -1:]) > _MIN_ERROR_CHANGE * errors[:, -1:]
    last = np.flatnonzero(differs.any(axis=0)).max(initial=0)
    if 0 < last < min(errors.argmin(axis=1).max(), len(alphas) - 2):
        return np.geomspace(alphas[0], alphas[last], len(alphas))
    return None


def _is_still_decreasing(alphas: Array, errors: Array) -> bool:
    """Whether a penalty below the last of decreasing ``alphas`` may have a lower held-out error.

    Near a limit the decrease slows down. Where it speeds up, further directions are being fitted.
    """
    if len(alphas) < 3 or not errors[-3:].min() > EPS * errors.max():
        return False
    previous_slope, slope = np.diff(np.log(errors[-3:])) / np.diff(np.log(alphas[-3:]))
    return bool(slope > _NEGLIGIBLE_SLOPE or slope > max(previous_slope, _SLOPE_NOISE))
