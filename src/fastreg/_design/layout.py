"""Conversions of a design to the memory layout that a solver traverses many times."""

from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._design.dense import DenseDesign
from fastreg._design.sparse import SparseDesign
from fastreg._design.subsets import RowSubsetDesign
from fastreg._kernels.rows import Rows
from fastreg._kernels.staging import RUN_ROWS, allocate_aligned, get_staged_width, stage_rows
from fastreg._runtime.memory import fits_in_memory
from fastreg._runtime.threads import get_thread_count, parallel_map
from fastreg._runtime.types import Array

_MAX_COPIED_VALUES = 2**27


def materialize(design: Design) -> Design:
    """One array in place of views and frame columns. A sparse design is returned as it is."""
    if design.access != "blocks":
        return design
    return DenseDesign(design.to_dense(), design.precision)


def to_column_major(design: Design) -> Design:
    """A design whose columns are cheap to select: sparse storage becomes one CSC matrix."""
    if design.access != "rows":
        return design
    matrix = design.to_matrix()
    converted = SparseDesign(matrix.tocsc(), design.precision)
    if matrix.format == "csr":
        converted.csr = matrix  # for passes by rows
    return converted


def get_sparse_rows(design: Design) -> Any:
    """A sparse design's CSR matrix if that needs no conversion, or None."""
    is_ready = isinstance(design, SparseDesign) and (
        design.access == "rows" or "csr" in vars(design)
    )
    return design.csr if is_ready else None  # type: ignore[attr-defined]


def get_contiguous_rows(design: Design) -> tuple[Rows, Array | None] | None:
    """The rows of a row-major array, and the design's row index if it is a subset; or None."""
    source, index = design, None
    if isinstance(design, RowSubsetDesign):
        source, index = design.source, design.index
    if isinstance(source, DenseDesign) and source.array[:1].flags.c_contiguous:
        return source.rows, index
    return None


def make_row_major(design: Design) -> Design:
    """A dense design with contiguous rows: a copy, unless that would be large or no faster."""
    n, p = design.shape
    # Reading a float32 array twice costs no more than reading its float64 copy once.
    is_float32 = isinstance(design, DenseDesign) and design.array.itemsize == 4
    if is_float32 or design.access != "blocks" or get_contiguous_rows(design):
        return design
    if n * p > _MAX_COPIED_VALUES or not fits_in_memory(2 * n * p):
        return design
    rows, runs, count = design.rows, np.arange(-(-n // RUN_ROWS)), get_thread_count()
    width = get_staged_width(rows)
    buffer = allocate_aligned(len(runs) * RUN_ROWS * width).reshape(-1, width)
    parallel_map(lambda part: stage_rows(rows, runs, 0, n, part, count, buffer), range(count))
    return DenseDesign(buffer[:n, :p], design.precision)
