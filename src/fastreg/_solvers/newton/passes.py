"""Passes over rows that evaluate a loss, its gradient, or its quadratic (IRLS) expansion.

A loss with a kernel is fused with the products of X. Any other is evaluated by its NumPy methods,
between a pass for the predictors and a pass for the products.
"""

import math
from dataclasses import replace

import numpy as np

from fastreg._design.layout import get_contiguous_rows, get_sparse_rows
from fastreg._design.reduction import sum_partial_results
from fastreg._io.dataset import Dataset
from fastreg._kernels.glm import LossKernel
from fastreg._kernels.moments import Accumulator, center_cross_products, choose_shift
from fastreg._kernels.sparse import add_sparse_gradient
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.moments import compute_factored_moments, create_moments
from fastreg._moments.scatter import GRAM_COPIES, check_underflow
from fastreg._objective.losses.base import Loss, compute_weighted_sum
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import iter_chunks, parallel_map, parallel_ranges, partition_range
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.accumulation import compute_level_moments
from fastreg._solvers.elimination.term import find_eliminated_term
from fastreg._solvers.newton.expansion import MAX_LOSS, Expansion
from fastreg._solvers.newton.multinomial.passes import compute_class_gradients
from fastreg._solvers.newton.predictor import LinearPredictor

LOSS_ROW_WORK = 150
"""Of a loss on one row, in the thread pool's units."""

_CACHED_ROWS = 16_384  # NumPy's temporaries for this many rows stay in the cache
_MIN_RETAINED_FRACTION = 1e-3  # of a sum of squares, after centering
_SMALL_SQUARES = 1e-200


def _create_kernel(loss: Loss, data: Dataset) -> LossKernel | None:
    return loss.create_kernel(data.weights, data.extras.get("offset"))


def split_range(start: int, stop: int) -> list[slice]:
    return [slice(i, min(i + _CACHED_ROWS, stop)) for i in range(start, stop, _CACHED_ROWS)]


def compute_deviance(loss: Loss, point: LinearPredictor, data: Dataset) -> float:
    y, eta, weights = data.y[:, 0], point.predict_with_offset(data), data.weights
    if not math.isfinite(np.einsum("i->", eta.ravel())):
        data.raise_non_finite()

    def sum_range(start: int, stop: int) -> float:
        total = 0.0
        for rows in split_range(start, stop):
            losses = loss.compute_loss(y[rows], eta[rows])
            total += compute_weighted_sum(losses, None if weights is None else weights[rows])
        return total

    return 2 * sum(parallel_ranges(sum_range, len(y), LOSS_ROW_WORK))


def compute_working_values(
    loss: Loss, point: LinearPredictor, data: Dataset
) -> tuple[Expansion, Array, Array]:
    """An expansion with only its totals, and each row's working residual and working weight."""
    values, weights, y = point.predict(data.X), np.empty(data.n_rows), data.y[:, 0]
    offset = data.extras.get("offset")

    def evaluate_range(start: int, stop: int) -> tuple[float, float]:
        if (kernel := _create_kernel(loss, data)) is not None:
            kernel.write_working_values(y, values, weights, start, stop)
            return kernel.loss, kernel.min_weight
        total = 0.0
        with np.errstate(all="ignore"):  # an overflow shows in the total
            for rows in split_range(start, stop):
                eta = values[rows] if offset is None else values[rows] + offset[rows]
                sample_weights = None if data.weights is None else data.weights[rows]
                total += compute_weighted_sum(loss.compute_loss(y[rows], eta), sample_weights)
                gradient, hessian = loss.compute_gradient_hessian(y[rows], eta)
                values[rows] = -gradient / hessian
                weights[rows] = hessian if sample_weights is None else hessian * sample_weights
        return total, weights[start:stop].min(initial=math.inf)

    totals, minima = zip(*parallel_ranges(evaluate_range, len(y), LOSS_ROW_WORK), strict=True)
    return Expansion(sum(totals), min(minima)), values, weights


def expand_as_rows(loss: Loss, point: LinearPredictor, data: Dataset) -> Expansion:
    expansion, residuals, weights = compute_working_values(loss, point, data)
    if not abs(expansion.loss) < MAX_LOSS:
        data.check_finite()
        return Expansion(math.inf)
    expansion.rows = replace(data, y=residuals[:, None], weights=weights)
    return expansion


def compute_negative_gradient(
    loss: Loss, point: LinearPredictor, data: Dataset
) -> tuple[float, Array]:
    """The loss, and its negative gradient in [coef, intercept]. X must be finite."""
    if loss.n_outputs > 1:
        return compute_class_gradients(point, data)
    (n, p), y, origin = data.X.shape, data.y[:, 0], point.origin
    storage, matrix = get_contiguous_rows(data.X), get_sparse_rows(data.X)
    # Subtracting an origin after a sparse product could cancel.
    can_fuse = storage is not None or (matrix is not None and not origin.any())
    if not can_fuse or _create_kernel(loss, data) is None:
        expansion, scores, weights = compute_working_values(loss, point, data)
        if not math.isfinite(expansion.loss):
            return math.inf, np.zeros(p + 1)
        scores *= weights
        products = data.X.transposed_dot(scores[:, None], origin)
        return expansion.loss, np.append(products, scores.sum())

    def sum_range(start: int, stop: int) -> tuple[float, Array]:
        kernel, out = _create_kernel(loss, data), np.zeros(p + 1)
        assert kernel is not None
        arguments = point.coef, point.intercept, out, start, stop
        if storage is None:
            add_sparse_gradient(kernel, matrix.data, matrix.indices, matrix.indptr, y, *arguments)
        else:
            kernel.add_negative_gradient(storage[0], storage[1], y, origin, *arguments)
        return kernel.loss, out

    work = data.X.row_work + LOSS_ROW_WORK
    losses, gradients = zip(*parallel_ranges(sum_range, n, work), strict=True)
    total = sum(losses)
    return total if abs(total) < MAX_LOSS else math.inf, sum_partial_results(gradients)


def expand_as_moments(
    loss: Loss, point: LinearPredictor, factored: bool, data: Dataset
) -> Expansion:
    """``factored`` moments are as accurate as QR, and cost more."""
    can_fuse = not factored and data.X.access == "blocks"
    if can_fuse and (expansion := _expand_in_fused_pass(loss, point, data)):
        return expansion
    expansion = expand_as_rows(loss, point, data)
    if expansion.rows is None:
        return expansion
    moments = (compute_factored_moments if factored else accumulate_moments)(expansion.rows)
    return Expansion(expansion.loss, expansion.min_weight, moments)


def expand_by_level(loss: Loss, point: LinearPredictor, factored: bool, data: Dataset) -> Expansion:
    """``expand_as_moments``, without a dense matrix over the levels of a large term."""
    if (term := find_eliminated_term(data.X)) is None:
        return expand_as_moments(loss, point, factored, data)
    expansion = expand_as_rows(loss, point, data)
    if expansion.rows is None:
        return expansion
    return Expansion(
        expansion.loss, expansion.min_weight, compute_level_moments(expansion.rows, term)
    )


def _expand_in_fused_pass(loss: Loss, point: LinearPredictor, data: Dataset) -> Expansion | None:
    """None if the loss has no kernel, or if the sums cancel, overflow or are not finite."""
    if (kernel := _create_kernel(loss, data)) is None:
        return None
    m, rows = data.joined.shape[1], data.joined.rows
    require_memory(GRAM_COPIES * m * m, f"The Gram matrix of {m:,} columns", "Use fewer columns.")
    shift, magnitudes = choose_shift(rows, data.weights)
    shift[-1] = 0
    with np.errstate(invalid="ignore"):
        intercept = point.evaluate_at(shift[:-1])
    total, min_weight, sums = sum_fused_products(loss, point.coef, intercept, shift, data, kernel)
    if not abs(total) < MAX_LOSS:
        return None
    retained_fraction, min_squares = center_cross_products(sums)
    if not retained_fraction >= _MIN_RETAINED_FRACTION:
        return None
    if min_squares < _SMALL_SQUARES:
        check_underflow(data, sums.diagonal()[: m - 1], magnitudes[:-1])
    moments = create_moments(data, shift, sums[m, :m].copy(), sums[:m, :m], is_factored=False)
    moments.total_weight = float(sums[m, m])
    return Expansion(total, min_weight, moments)


def sum_fused_products(
    loss: Loss,
    coef: Array,
    intercept: float,
    shift: Array,
    data: Dataset,
    first_kernel: LossKernel | None = None,
) -> tuple[float, float, Array]:
    """The loss, the least working weight, and the upper triangle of the weighted products.

    Those are of [x − shift, working residual, 1]. ``shift`` ends with a zero for y.
    """
    (n, m), rows = data.joined.shape, data.joined.rows
    work = data.joined.row_work + LOSS_ROW_WORK + m * m / 2

    def sum_range(bounds: tuple[int, int]) -> tuple[float, float, Array]:
        kernel = _create_kernel(loss, data) if bounds[0] or first_kernel is None else first_kernel
        accumulator = Accumulator(rows, shift)
        assert kernel is not None
        for chunk in iter_chunks(*bounds, work, 512):
            kernel.add_products(accumulator, coef, intercept, *chunk)
        return kernel.loss, kernel.min_weight, accumulator.products

    losses, minima, products = zip(*parallel_map(sum_range, partition_range(n, work)), strict=True)
    return sum(losses), min(minima), sum_partial_results(products)
