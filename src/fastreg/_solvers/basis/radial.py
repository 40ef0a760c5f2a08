"""Ridge regression on Gaussian RBFs, which overlap and so are seldom well conditioned.

The general solver would make further passes over the rows, for QR or for iterative refinement.
A penalized RBF fit does not need those digits, and accepts cross-products at a lower limit.
"""

import numpy as np
from scipy.linalg.blas import dtrsm

from fastreg._io.dataset import Dataset
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.cholesky import CholeskyFactor, try_cholesky
from fastreg._moments.factorization import factorize_moments
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import limit_blas_threads
from fastreg._solvers.elimination.accumulation import summarize_rows
from fastreg._solvers.elimination.term import find_eliminated_term
from fastreg._solvers.quadratic.cholesky import create_full_rank_result
from fastreg._solvers.quadratic.rank import add_product_rounding
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions, SolverResult

# It leaves eleven digits in the predictions, and six in the coefficients and interval widths.
_MIN_RCOND = 1e-10
_MIN_ALPHA_PER_ROW = 1e-20  # below it, a constant function would fit its own rounding error


def _try_penalized_cholesky(
    moments: Moments, alpha: float, centered: bool = True
) -> CholeskyFactor | None:
    """Of [X y], so that it is accepted only if the RSS keeps its digits too."""
    l2 = np.append(np.full(moments.n_columns, alpha), np.zeros(moments.n_targets))
    return try_cholesky(moments.gram(centered), l2, _MIN_RCOND)


def compute_rbf_moments(data: Dataset, alpha: float, min_alpha: float | None = None) -> Moments:
    """The moments of expanded rows: factored, unless cross-products suffice for a penalized fit.

    They are tested at the penalty ``min_alpha``. Without it, the test is left to the solver.
    """
    if not alpha or data.n_rows < 2 or find_eliminated_term(data.X):
        return summarize_rows(data)
    moments = accumulate_moments(data)
    if min_alpha is None or _try_penalized_cholesky(moments, min_alpha):
        return moments
    return factorize_moments(moments, data)


def solve_rbf_ridge(
    moments: Moments, penalty: ElasticNetPenalty, options: SolverOptions, data: Dataset | None
) -> SolverResult:
    """``solve_quadratic``, unless the cross-products are accurate enough as they are."""
    p, centered, factor = moments.n_columns, options.fit_intercept, None
    if not moments.is_factored and penalty.strength > _MIN_ALPHA_PER_ROW * moments.total_weight:
        factor = _try_penalized_cholesky(moments, penalty.strength, centered)
    if factor is None:
        moments = factorize_moments(moments, data) if data else add_product_rounding(moments)
        return solve_quadratic(moments, penalty, options, data)
    r_factor = np.asfortranarray(factor.r_factor[:p, :p])
    with limit_blas_threads(p * p * moments.n_targets):
        coef = dtrsm(1.0, r_factor, factor.r_factor[:p, p:])
    result = create_full_rank_result(coef, None, "cholesky", r_factor)
    result.intercept = centered * (moments.mean[p:] - np.einsum("j,jk", moments.mean[:p], coef))
    result.moments = moments
    return result
