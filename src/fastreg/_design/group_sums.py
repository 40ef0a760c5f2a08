"""Sums of the rows of a design by group."""

import numpy as np
from scipy import sparse

from fastreg._design.base import Design
from fastreg._design.composite import split_sparse
from fastreg._kernels.score_sums import add_group_sums
from fastreg._runtime.types import Array


def add_by_group(design: Design, shift: Array, scale: Array, groups: Array, sums: Array) -> None:
    """Add scale[i]·[row i − shift, 1] to sums[groups[i]], for every row."""
    add_by_groups(design, shift, scale[None].copy(), [(groups, sums[None])])


def add_by_groups(
    design: Design, shift: Array, scales: Array, tables: list[tuple[Array, Array]]
) -> None:
    """``add_by_group`` for each row of ``scales`` and each (groups, sums), reading X once.

    The rows of ``sums`` may be padded to whole vectors.
    """
    if not tables:
        return
    is_sparse, rows, matrix = split_sparse(design, shift)
    if matrix is None:
        add_group_sums(rows, shift, scales, tables)
        return
    entries = sparse.coo_array(matrix)
    for groups, sums in tables:
        packed = np.zeros((*sums.shape[:2], rows.n_columns + 1))
        add_group_sums(rows, shift[~is_sparse], scales, [(groups, packed)])
        sums[..., np.flatnonzero(np.append(~is_sparse, True))] += packed
        indices = groups[entries.row] * sums.shape[2] + np.flatnonzero(is_sparse)[entries.col]
        for total, scale in zip(sums, scales, strict=True):
            np.add.at(total.reshape(-1), indices, scale[entries.row] * entries.data)
