"""Detection of float32 and float16 columns that hold exact integers, and so have no rounding error.

The rank rule allows each column the rounding error of its dtype, which for ``[year, year**2]`` in
float32 exceeds the curvature. Columns are scanned only if a sample shows that the rank may change.
"""

import numpy as np

from fastreg._design.base import Design
from fastreg._design.composite import CompositeDesign
from fastreg._design.sparse import SparseDesign
from fastreg._design.subsets import RowSubsetDesign
from fastreg._kernels.qr import has_small_inverse
from fastreg._runtime.types import EPS, Array

_SAMPLE_SIZE = 64  # rows
_MIN_ROUNDING_ERROR = 2.0**-15  # a smaller absolute error does not change the rank of integers
_BLOCK_VALUES = 250_000


def mark_exact_columns(design: Design, *, is_deficient: bool = False) -> None:
    """Set ``design.precision`` to ``EPS`` for integer columns, where the rank depends on it.

    ``is_deficient`` says that it may, because of other columns than those of ``design``.
    """
    precision = design.precision
    if (precision if isinstance(precision, float) else precision.max()) == EPS:
        return
    if isinstance(design, SparseDesign):
        _mark_sparse_columns(design)
    elif isinstance(design, CompositeDesign) and design.access != "blocks":  # has indicators
        dense = CompositeDesign([x for x in design.parts if x.access == "blocks"])
        # A column may vary little within the indicators' levels, which no sample shows.
        mark_exact_columns(dense, is_deficient=is_deficient or _starts_with_large_integer(dense))
        design.precision = CompositeDesign(design.parts).precision
    elif design.shape[0]:
        _mark_dense_columns(design, is_deficient)


def _is_exact_integer(values: Array, precision: float | Array) -> Array:
    """From 1 / precision on, every float is an integer, so it may be a rounded value."""
    return (values == np.rint(values)) & (np.abs(values) * precision < 1)


def _is_large_integer(values: Array, precision: float | Array) -> Array:
    is_large = np.abs(values) * precision >= _MIN_ROUNDING_ERROR
    return is_large & _is_exact_integer(values, precision)


def _starts_with_large_integer(design: Design) -> bool:
    row = design.rows.read(0, min(1, design.shape[0]), np.zeros(design.shape[1]))
    return bool(_is_large_integer(row, design.precision).any())


def _mark_sparse_columns(design: SparseDesign) -> None:
    matrix, precision = design.matrix, float(np.max(design.precision))
    is_csr = matrix.format == "csr"
    if is_csr:
        sample = matrix.data[: matrix.indptr[min(_SAMPLE_SIZE, design.shape[0])]]
    else:
        sample = matrix.data[matrix.indptr[:-1][np.diff(matrix.indptr) > 0]]
    if _is_large_integer(sample, precision).any():
        entries = np.flatnonzero(~_is_exact_integer(matrix.data, precision))
        inexact = (
            matrix.indices[entries] if is_csr else matrix.indptr.searchsorted(entries, "right") - 1
        )
        is_exact = np.ones(design.shape[1], bool)
        is_exact[inexact] = False
        _set_exact(design, is_exact)


def _mark_dense_columns(design: Design, is_deficient: bool) -> None:
    (n, p), precision = design.shape, design.precision
    origin = np.zeros(p)
    if not (is_deficient or _starts_with_large_integer(design)):
        return
    sample = design.take(np.arange(0, n, -(-n // _SAMPLE_SIZE))).to_dense()
    is_exact = _is_exact_integer(sample, precision).all(axis=0)
    is_large = is_exact & _is_large_integer(sample, precision).any(axis=0)
    if not is_large.any():
        return
    if n > len(sample):
        columns = is_large | (is_exact & (sample != sample[0]).any(axis=0))
        precisions = np.broadcast_to(precision, p)[columns]
        if not is_deficient and _has_full_rank(sample[:, columns], precisions):
            return
        step = max(1, _BLOCK_VALUES // p)
        for start in range(0, n, step):
            block = design.rows.read(start, min(start + step, n), origin)
            is_exact &= _is_exact_integer(block, precision).all(axis=0)
    _set_exact(design, is_exact)


def _has_full_rank(sample: Array, precision: Array) -> bool:
    """Whether the columns are independent by a wide margin over the rounding of their dtype."""
    if sample.shape[1] >= len(sample):
        return False
    rounding = precision * np.linalg.norm(sample, axis=0)
    r_factor = np.linalg.qr(sample - sample.mean(axis=0, dtype=np.float64), mode="r")
    return has_small_inverse(np.asfortranarray(r_factor), rounding, 0.01)


def _set_exact(design: Design, is_exact: Array) -> None:
    design.precision = np.where(is_exact, EPS, design.precision)
    if isinstance(design, RowSubsetDesign):
        _set_exact(design.source, is_exact)
    elif isinstance(design, CompositeDesign):
        for part, span in zip(design.parts, design.spans, strict=True):
            _set_exact(part, is_exact[span])
