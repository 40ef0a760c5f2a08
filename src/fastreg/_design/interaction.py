"""Products of indicator columns with each other and with numeric columns."""

from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from fastreg._design.base import Design
from fastreg._design.categorical import (
    MISSING,
    REFERENCE,
    UNSEEN,
    CategoricalDesign,
    multiply_rows,
)
from fastreg._design.sparse import SparseDesign
from fastreg._runtime.memory import require_memory

_CHUNK_ROWS = 2**15


def create_interaction(
    factors: list[CategoricalDesign], multipliers: list[Design], drops_first_cell: bool
) -> list[Design]:
    """An indicator for each cell, times each single-column multiplier if there are any.

    The first factor varies fastest, and the multiplier slowest.
    """
    if len(factors) > 1 and any(UNSEEN in factor.special_codes for factor in factors):
        # Such a row is spread over several cells, which no one code can express.
        matrix = reduce(_cross_matrices, [factor.csr for factor in factors])
        missing_rows = np.concatenate([factor.find_rows(MISSING) for factor in factors])
        matrix = matrix[:, int(drops_first_cell) :]
        entries = np.full(len(missing_rows), np.nan), (missing_rows, 0 * missing_rows)
        matrix = (matrix + sparse.csr_array(entries, shape=matrix.shape)).sorted_indices()
        return [
            SparseDesign(x) for x in [multiply_rows(matrix, x) for x in multipliers] or [matrix]
        ]
    cells = reduce(_cross_codes, factors)
    if drops_first_cell:
        cells = cells.select_columns(np.arange(1, cells.shape[1]))
    if not multipliers:
        return [cells]
    return [CategoricalDesign(cells.labels, cells.fractions, cells.table, x) for x in multipliers]


def _cross_codes(first: CategoricalDesign, second: CategoricalDesign) -> CategoricalDesign:
    (n, first_width), second_width = first.shape, second.shape[1]
    width = first_width * second_width
    codes = np.empty(n, np.min_scalar_type(-(width + 3)))
    for start in range(0, n, _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        a, b = first.read_codes(rows), second.read_codes(rows)
        cells = a + first_width * b
        cells[(a >= first_width) | (b >= second_width)] = width + REFERENCE
        cells[(a == first_width + MISSING) | (b == second_width + MISSING)] = width + MISSING
        codes[rows] = cells
    return CategoricalDesign(codes, np.outer(second.fractions, first.fractions).ravel())


def _cross_matrices(first: Any, second: Any) -> Any:
    """The Kronecker product of each row of two CSR matrices."""
    first_counts, second_counts = np.diff(first.indptr), np.diff(second.indptr)
    counts = first_counts.astype(np.intp) * second_counts
    description = "The mean encoding of an interaction's unseen levels"
    require_memory(8 * int(counts.sum()), description, "Declare the levels, or drop those rows.")
    indptr = np.append(0, np.cumsum(counts))
    rows = np.repeat(np.arange(len(counts)), counts)
    b, a = np.divmod(np.arange(len(rows)) - indptr[rows], first_counts[rows])
    a, b = a + first.indptr[rows], b + second.indptr[rows]
    indices = first.indices[a] + first.shape[1] * second.indices[b].astype(np.intp)
    shape = len(counts), first.shape[1] * second.shape[1]
    return sparse.csr_array((first.data[a] * second.data[b], indices, indptr), shape=shape)
