"""Weighted cross-products of the training rows in whitened coordinates."""

from collections.abc import Callable, Iterator

import numpy as np

from fastreg._design.base import Design
from fastreg._design.cross_products import compute_cross_products
from fastreg._design.dense import DenseDesign
from fastreg._design.reduction import sum_partial_results
from fastreg._inference.whitening import Whitening
from fastreg._io.chunks import get_chunk_row_count, map_chunks
from fastreg._io.dataset import Dataset
from fastreg._io.source import DataSource
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array

type Scorer = Callable[[Dataset], tuple[Array, Array | None]]
"""Gives some rows' weighted residuals (n × k), and the weights that they had in the factor."""


class WhitenedProducts:
    """Running sums Σ weight·u·uᵀ, for ``count`` vectors of weights.

    If the design is well conditioned, the sums are whitened instead of the rows.
    """

    def __init__(self, whitening: Whitening, count: int) -> None:
        self.whitening = whitening
        width = len(whitening.matrix) if whitening.is_well_conditioned else whitening.n_parameters
        self.sums = np.zeros((count, width, width))

    def add(self, design: Design, weights: Array) -> None:
        for total, row_weights in zip(self.sums, weights, strict=True):
            if self.whitening.is_well_conditioned:
                total += compute_cross_products(design, self.whitening.shift, row_weights)
            else:
                total += _sum_whitened_rows(self.whitening, design, row_weights)

    @staticmethod
    def whiten(whitening: Whitening, sums: Array) -> Array:
        """The symmetric matrices in whitened coordinates, from a total of ``sums``."""
        sums, matrix = mirror_upper_triangle(sums), whitening.matrix
        if whitening.is_well_conditioned:
            return np.array([matmul(matrix.T, matmul(total, matrix)) for total in sums])
        return sums


def sum_whitened_products(
    whitening: Whitening,
    source: DataSource,
    compute_weights: Callable[[Dataset], Array],
    count: int,
    stride: int = 1,
) -> Array:
    """Σ weight·u·uᵀ over every ``stride``-th row, for ``count`` weight vectors, in one pass."""

    def sum_chunks(chunks: Iterator[Dataset]) -> Array:
        products = WhitenedProducts(whitening, count)
        for chunk in chunks:
            products.add(chunk.X, compute_weights(chunk))
        return products.sums

    def sum_batch(data: Dataset) -> Array:
        sample = data if stride == 1 else data.take(np.arange(0, data.n_rows, stride))
        return sum_partial_results(map_chunks(sum_chunks, sample))

    return WhitenedProducts.whiten(whitening, source.map_reduce(sum_batch))


def _sum_whitened_rows(whitening: Whitening, design: Design, weights: Array) -> Array:
    """The upper triangle of Σ weight·u·uᵀ."""
    matrix, size = whitening.matrix, whitening.n_parameters
    total, step = np.zeros((size, size)), get_chunk_row_count(size)
    for first in range(0, len(weights), step):
        rows = slice(first, first + step)
        whitened = design.take(rows).dot(matrix[:-1], whitening.shift, matrix[-1])
        products = compute_cross_products(DenseDesign(whitened), np.zeros(size), weights[rows])
        total += products[:-1, :-1]
    return total


def mirror_upper_triangle(upper: Array | list[Array]) -> Array:
    return np.triu(upper) + np.triu(upper, 1).swapaxes(-1, -2)
