"""Gram matrices of a design: the cross-products of its columns, and those of its rows."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
from scipy import sparse

from fastreg._design.base import Design
from fastreg._design.categorical import CategoricalDesign
from fastreg._design.composite import hstack_csr, split_design
from fastreg._design.reduction import sum_partial_results
from fastreg._design.sparse import ENTRY_WORK, CompressedDesign
from fastreg._kernels.categorical import add_cross_tabulations
from fastreg._kernels.moments import Accumulator
from fastreg._kernels.rows import CenteredRows, DenseRows, Rows
from fastreg._kernels.sparse import add_cross_products
from fastreg._runtime.threads import (
    READ_COST,
    get_thread_count,
    iter_chunks,
    parallel_map,
    parallel_ranges,
    partition_range,
)
from fastreg._runtime.types import Array

_MAX_PRIVATE_VALUES = 2e7  # threads do not each get sums larger than this
_MAX_DENSITY = 0.25  # denser rows are multiplied faster in packed blocks, unless they are short
_MIN_PACKED_WORK = 500
_BAND_VALUES = 1_500_000


def compute_cross_products(design: Design, shift: Array, weights: Array | None) -> Array:
    """The upper triangle of Σ w·z·zᵀ over the rows z = [x − shift, 1]."""
    if design.access == "blocks" or (
        design.row_work > _MAX_DENSITY * ENTRY_WORK * len(shift) > _MIN_PACKED_WORK
    ):
        return _compute_packed_products(design.rows, shift, weights, design.row_work)
    is_sparse, rows, parts = split_design(design, shift)
    packed_shift = shift[~is_sparse]
    packed_products = _compute_packed_products(
        rows, packed_shift, weights, READ_COST * rows.n_columns
    )
    if not is_sparse.any():
        return packed_products
    packed_columns = np.flatnonzero(np.append(~is_sparse, True))
    sparse_columns = np.flatnonzero(is_sparse)
    sums, q = np.zeros((len(shift) + 1,) * 2), len(sparse_columns)
    # The extra row and column are scratch space. In place, they are overwritten below.
    is_contiguous = sparse_columns[-1] - sparse_columns[0] < q
    span = slice(sparse_columns[0], sparse_columns[-1] + 2)
    sparse_products = sums[span, span] if is_contiguous else np.zeros((q + 1, q + 1))
    add = partial(_select_sparse_kernel(parts), rows, packed_shift, weights)
    entry_count = sum(part.row_value_count for part in parts)
    mixed_products = _add_sparse_products(
        add, rows.n_rows, entry_count, len(packed_columns), sparse_products
    )
    if not is_contiguous:
        sums[np.ix_(sparse_columns, sparse_columns)] = sparse_products[:q, :q]
    sums[np.ix_(packed_columns, packed_columns)] = packed_products
    sums[np.ix_(sparse_columns, packed_columns)] = mixed_products
    sums[np.ix_(packed_columns, sparse_columns)] = mixed_products.T
    return sums


def _compute_packed_products(
    rows: Rows, shift: Array, weights: Array | None, row_work: float
) -> Array:
    n, m = rows.n_rows, rows.n_columns
    work = row_work + m * m / 2

    def sum_partition(partition: tuple[int, int]) -> Array:
        accumulator = Accumulator(rows, shift)
        for start, stop in iter_chunks(*partition, work, 384):  # whole blocks of any height
            accumulator.add(weights, start, stop)
        return accumulator.products

    # Where the sums are huge there is one copy, and BLAS's own threads divide the work.
    partitions = partition_range(n, work) if m * m <= _MAX_PRIVATE_VALUES else [(0, n)]
    return sum_partial_results(parallel_map(sum_partition, partitions))


def _select_sparse_kernel(parts: list[CompressedDesign]) -> Callable[..., None]:
    """Cross-tabulation if every part is the codes of known levels, and otherwise CSR products."""
    codes = [x.rows for x in parts if isinstance(x, CategoricalDesign) and x.has_only_known_levels]
    if len(codes) == len(parts):
        offsets = np.cumsum([0, *(part.shape[1] for part in parts)], dtype=np.intp)
        return partial(add_cross_tabulations, codes, offsets)
    matrix = hstack_csr(parts)
    return partial(add_cross_products, matrix.data, matrix.indices, matrix.indptr)


def _add_sparse_products(
    add: Callable[..., None], n: int, entry_count: float, width: int, sparse_products: Array
) -> Array:
    """Add to ``sparse_products``. Returns the products with the ``width`` packed columns.

    ``entry_count`` is the mean number of entries in each of the n rows.
    """
    q = len(sparse_products)
    mixed_products = np.zeros((q, width + -width % 8))  # rows of whole vectors
    work = 20 * entry_count * (entry_count + width) + 50

    def add_band(band: tuple[int, int]) -> None:
        for chunk in iter_chunks(0, n, work):
            add(sparse_products, mixed_products, *band, *chunk)

    def sum_partition(partition: tuple[int, int]) -> tuple[Array, Array]:
        sums = (
            (np.zeros((q, q)), np.zeros(mixed_products.shape))
            if partition[0]
            else (sparse_products, mixed_products)
        )
        for chunk in iter_chunks(*partition, work):
            add(*sums, 0, q, *chunk)
        return sums

    # Each band of the triangle costs another pass over the rows, but stays in the cache, and needs
    # no copy for each thread.
    n_bands = int(min(q * q / _BAND_VALUES, entry_count * entry_count / 100))
    if n_bands > 1 or q * q > min(5 * n * width, _MAX_PRIVATE_VALUES):
        n_bands += -n_bands % get_thread_count() if n_bands else len(partition_range(n, work))
        edges = q - (q * np.sqrt(np.linspace(1, 0, n_bands + 1))).astype(int)
        parallel_map(add_band, pairwise(edges))
    else:
        for sums in zip(*parallel_map(sum_partition, partition_range(n, work)), strict=True):
            sum_partial_results(sums)
    return mixed_products[:-1, :width]


def _compute_array_kernel(array: Array, origin: Array, weights: Array) -> Array:
    """``compute_row_kernel`` of an array, with no copy."""
    n, columns = len(array), CenteredRows(DenseRows(array.T), origin)
    return _compute_packed_products(columns, np.zeros(n), weights, READ_COST * n)[:n, :n]


def compute_row_kernel(design: Design, origin: Array, weights: Array) -> Array:
    """The upper triangle of (X − origin)·diag(weights)·(X − origin)ᵀ."""
    if design.access == "blocks":
        return _compute_array_kernel(design.to_dense(), origin, weights)
    matrix, n = design.to_matrix().tocsr(), design.shape[0]
    # A mostly non-zero column may be far from zero, and must be centered before any product.
    is_full = np.bincount(matrix.indices, minlength=len(origin)) > n / 2
    sparse_weights = weights * ~is_full
    scaled = (matrix @ sparse.diags_array(sparse_weights)).tocsr()
    transposed, kernel = matrix.T.tocsr(), np.empty((n, n))
    parallel_ranges(
        lambda start, stop: (scaled[start:stop] @ transposed).toarray(out=kernel[start:stop]),
        n,
        100 * (n + scaled.nnz**2 / n / len(origin)),
    )
    correction = scaled @ origin - np.einsum("j,j,j", origin, origin, sparse_weights) / 2
    kernel -= correction
    kernel -= correction[:, None]
    if is_full.any():
        full = matrix[:, is_full].toarray()
        kernel += _compute_array_kernel(full, origin[is_full], weights[is_full])
    return kernel
