"""Passes over rows that evaluate the multinomial loss, its gradient and its Hessian."""

import math
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from fastreg._design.base import Design
from fastreg._design.cross_products import compute_cross_products
from fastreg._design.dense import DenseDesign
from fastreg._design.reduction import parallel_sum, sum_partial_results
from fastreg._io.dataset import Dataset
from fastreg._kernels import multinomial as kernel
from fastreg._kernels.rows import DenseRows
from fastreg._moments.scatter import GRAM_COPIES
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import CLASS_WORK, estimate_gradient_row_work
from fastreg._solvers.newton.expansion import MAX_LOSS, Expansion
from fastreg._solvers.newton.predictor import LinearPredictor

_CHUNK_VALUES = 2**23  # of the probabilities, or the transformed columns, held at once


def compute_scores(
    point: LinearPredictor, data: Dataset, probabilities: Array | None = None
) -> tuple[float, Array]:
    """The loss, and the n × K scores w·(e_y − p). Fills ``probabilities`` if it is given."""
    _require_class_arrays(point, data)
    values = point.predict(data.X)
    write = partial(kernel.write_scores, data.y[:, 0], data.weights, values, probabilities)
    return sum(parallel_ranges(write, len(values), CLASS_WORK * values.shape[1])), values


def compute_probabilities(eta: Array) -> Array:
    """The softmax of each row of ``eta``, which is overwritten."""
    write = partial(kernel.write_scores, np.broadcast_to(0.0, len(eta)), None, eta, eta)
    parallel_ranges(write, len(eta), CLASS_WORK * eta.shape[1])
    return eta


def compute_class_gradients(
    point: LinearPredictor, data: Dataset, probabilities: Array | None = None
) -> tuple[float, Array]:
    """The loss, or infinity, and its negative gradient in [coef; intercept]."""
    design, n_classes = data.X, len(point.intercept)
    if design.access == "blocks":
        rows = design.rows, data.y[:, 0], data.weights
        sum_range = partial(
            kernel.sum_loss_gradient,
            *rows,
            point.origin,
            point.coef,
            point.intercept,
            probabilities,
        )
        work = estimate_gradient_row_work(design, n_classes)
        losses, gradients = zip(*parallel_ranges(sum_range, data.n_rows, work), strict=True)
        loss, gradient = sum(losses), sum_partial_results(gradients)
    else:
        loss, scores = compute_scores(point, data, probabilities)
        gradient = multiply_transposed(design, point.origin, scores)
    return loss if loss < MAX_LOSS else math.inf, gradient


def multiply_transposed(design: Design, origin: Array | None, values: Array) -> Array:
    """[X − origin, 1]ᵀ·values."""
    with np.errstate(invalid="ignore"):
        return np.vstack([design.transposed_dot(values, origin), np.einsum("ik->k", values)])


def multiply_hessian(rows: Dataset, origin: Array, vector: Array) -> Array:
    """The Hessian's product with a [coef; intercept]. ``rows.y`` holds the probabilities."""
    values = LinearPredictor(origin, vector[-1], vector[:-1]).predict(rows.X)
    multiply = partial(kernel.multiply_row_hessians, rows.y, rows.weights, values)
    parallel_ranges(multiply, len(values), CLASS_WORK * values.shape[1])
    return multiply_transposed(rows.X, origin, values)


def _require_class_arrays(point: LinearPredictor, data: Dataset) -> None:
    n_classes = len(point.intercept)
    description = f"Holding the probabilities of {n_classes:,} classes in {data.n_rows:,} rows"
    require_memory(3 * data.n_rows * n_classes, description, "Use fewer classes or rows.")


def expand_as_probabilities(point: LinearPredictor, data: Dataset) -> Expansion:
    _require_class_arrays(point, data)
    probabilities = np.empty((data.n_rows, len(point.intercept)))
    loss, gradient = compute_class_gradients(point, data, probabilities)
    if math.isinf(loss):
        data.check_finite()
        return Expansion(math.inf)
    return Expansion(loss, rows=replace(data, y=probabilities), negative_gradient=gradient)


def expand_as_hessian(point: LinearPredictor, transform: Array | None, data: Dataset) -> Expansion:
    """In the columns [x − origin, 1], or in those times ``transform``."""
    n_classes = len(point.intercept)
    width = len(point.origin) + 1 if transform is None else transform.shape[1]
    require_memory(
        GRAM_COPIES * (n_classes * width) ** 2,
        f"The Hessian of {n_classes:,} classes and {width:,} columns",
        "Use fewer classes or columns.",
    )
    step = max(1, _CHUNK_VALUES // (n_classes + (transform is not None) * width))
    total = None
    for first in range(0, data.n_rows, step):
        chunk = data if data.n_rows <= step else data.take(slice(first, first + step))
        probabilities = np.empty((chunk.n_rows, n_classes))
        design, shift = transform_design(chunk.X, point.origin, transform)
        if transform is None:
            loss, gradient = compute_class_gradients(point, chunk, probabilities)
        else:
            loss, scores = compute_scores(point, chunk, probabilities)
            gradient = multiply_transposed(design, None, scores)
        if not loss < MAX_LOSS:
            data.check_finite()
            return Expansion(math.inf)
        sums = _sum_pair_products(design, shift, probabilities, chunk.weights)
        if not math.isfinite(np.einsum("ij->", sums)):
            data.raise_non_finite()
        hessian = kernel.assemble_hessian(sums, n_classes, width)
        part = Expansion(loss, hessian=hessian, negative_gradient=gradient, transform=transform)
        total = part if total is None else total + part
    assert total is not None
    return total


def transform_design(
    design: Design, origin: Array, transform: Array | None
) -> tuple[Design, Array]:
    """[X − origin, 1]·transform without its last column of ones, as a design and its shift."""
    if transform is None:
        return design, origin
    columns = design.dot(transform[:-1, :-1], origin, np.ascontiguousarray(transform[-1, :-1]))
    return DenseDesign(columns), np.zeros(columns.shape[1])


def _sum_pair_products(
    design: Design, shift: Array, probabilities: Array, weights: Array | None
) -> Array:
    (n, p), n_classes = design.shape, probabilities.shape[1]
    sums = kernel.allocate_pair_sums(n_classes, p)
    if design.access == "blocks":
        add = partial(
            kernel.add_pair_products, design.rows, shift, DenseRows(probabilities), weights
        )
        return parallel_sum(add, sums.shape, n, design.row_work + sums.size)
    factors = np.ascontiguousarray(probabilities.T) * (1 if weights is None else np.sqrt(weights))
    upper = np.triu(np.ones((p + 1, p + 1), bool))
    for out, (first, second) in zip(sums, combinations(factors, 2), strict=False):
        products = compute_cross_products(design, shift, first * second)[upper]
        out[: len(products)] = products
    return sums
