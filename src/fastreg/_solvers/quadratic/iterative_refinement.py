"""Iterative refinement against the data, with residuals in twice the working precision."""

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._kernels.iterative_refinement import compute_correction, compute_residual_products
from fastreg._moments.moments import Moments
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import prefers_sparse_refinement
from fastreg._solvers.result import SolverResult

_MAX_STEPS = 5
# Each step shrinks the error by about the first step's relative size, so after a step this small
# the next would be below rounding.
_STEP_TOLERANCE = 1e-8


def refine_solution(
    result: SolverResult, moments: Moments, data: Dataset, l2: Array | None, centered: bool
) -> None:
    """Correct, in place, a solution whose coefficients outside its basis are zero."""
    basis, r_factor = result.basis, result.r_factor
    assert basis is not None
    assert r_factor is not None
    (n, m), p, rows = data.joined.shape, moments.n_columns, data.joined.rows
    origin, offset = (moments.origin, moments.offset) if centered else np.zeros((2, m))
    mean = origin + offset

    def compute_sums(combination: Array, constant: float) -> Array:
        if prefers_sparse_refinement(data.joined):
            return _compute_sparse_sums(data, combination, constant, mean)
        first, *rest = parallel_ranges(
            lambda start, stop: compute_residual_products(
                rows, data.weights, combination, constant, origin, offset, start, stop
            ),
            n,
            data.joined.row_work + 20 * m,
        )
        return sum(rest, first)

    for target in range(m - p):
        coef, previous_size = result.coef[:, target], np.inf
        combination = np.zeros(m)
        combination[p + target] = 1
        for _ in range(_MAX_STEPS):
            np.negative(coef, out=combination[:p])
            sums = compute_sums(combination, -result.intercept[target])
            step, decrease, size = compute_correction(r_factor, basis, sums, l2, coef)
            if not size < previous_size:
                break
            total, squares = sums[m:].tolist()
            mean_residual = total / moments.total_weight if centered else 0.0
            coef += step
            result.intercept[target] += mean_residual - mean[:p].dot(step)
            if result.deviance is not None:
                result.deviance[target] = max(squares - mean_residual * total - decrease, 0)
            if size <= _STEP_TOLERANCE:
                break
            previous_size = size


def _compute_sparse_sums(data: Dataset, combination: Array, constant: float, mean: Array) -> Array:
    """``compute_residual_products`` in working precision, at the cost of the non-zeros."""
    residuals = data.joined.dot(combination[:, None], constant=np.array([constant]))
    weighted = residuals if data.weights is None else residuals * data.weights[:, None]
    products = data.joined.transposed_dot(weighted, mean)[:, 0]
    return np.append(products, [weighted.sum(), np.einsum("ij,ij", weighted, residuals)])
