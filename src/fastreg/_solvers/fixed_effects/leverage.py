"""The rows' leverages in the regression on the fixed effects alone."""

import numpy as np

from fastreg._design.dense import DenseDesign
from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.design import AbsorbedDesign
from fastreg._solvers.fixed_effects.solver import EffectsSolver
from fastreg._solvers.fixed_effects.structure import allocate_table

MAX_SECONDARY_LEVELS = 2_000
"""The time is proportional to the rows times these levels, and to their cube."""
_BLOCK_ROWS = 8_192


def compute_effect_leverage(solver: EffectsSolver) -> Array:
    """Each row's leverage over its weight.

    That is 1 / its primary level's weight, plus the squared norm of its row of M·D·F, where F·Fᵀ
    inverts the Schur complement.
    """
    structure, schur = solver.structure, solver.schur
    if schur.size > MAX_SECONDARY_LEVELS:
        raise ValueError(
            "HC2, HC3 and influence need each row's leverage, which is computed for at most "
            f"{MAX_SECONDARY_LEVELS:,} levels beside the largest absorbed term's; got "
            f"{schur.size:,}. For standard errors, use cov_type='HC1' or 'cluster'."
        )
    leverage = schur.inverse_weights[structure.codes[structure.primary]]
    if not schur.size:
        return leverage
    factor, table = schur.inverse_factor, allocate_table(1, structure.level_count)
    zeros = np.zeros(PANEL_WIDTH)
    source = DenseDesign(np.broadcast_to(zeros, (structure.n_rows, PANEL_WIDTH)))
    design = AbsorbedDesign(source, zeros, zeros + 1, structure.codes, structure.split_table(table))
    rows = design.rows

    def add_squares(start: int, stop: int) -> None:
        for first in range(start, stop, _BLOCK_ROWS):
            block = rows.read(first, min(first + _BLOCK_ROWS, stop), zeros)
            leverage[first : first + len(block)] += np.einsum("ij,ij->i", block, block)

    for first in range(0, factor.shape[1], PANEL_WIDTH):
        columns = factor[:, first : first + PANEL_WIDTH]
        table.fill(0)
        table[0, structure.primary_count :, : columns.shape[1]] = columns
        schur.substitute(table[0])
        parallel_ranges(add_squares, structure.n_rows, 2 * design.row_work)
    return leverage
