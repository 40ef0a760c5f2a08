"""Polynomial least squares and ridge, each in its best conditioned basis."""

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from fastreg._design.basis.polynomial import (
    MAX_MONOMIAL_DEGREE,
    MAX_SQUARABLE_DIGITS,
    PolynomialExpansion,
)
from fastreg._design.sparse import SparseDesign
from fastreg._io.basis import (
    expand_dataset,
    expand_schema,
    has_sparse_inputs,
    split_numeric_and_categorical,
)
from fastreg._io.dataset import Dataset
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.basis import BasisMoments, convert_moments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.elimination.accumulation import summarize_rows
from fastreg._solvers.method_selection import MAX_SPARSE_TERM_DENSITY
from fastreg._solvers.quadratic.dual import solve_dual_ridge
from fastreg._solvers.quadratic.rank import (
    add_product_rounding,
    find_dependence,
    is_clearly_independent,
)
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions, SolverResult

_CANCELLATION_TOLERANCE = 1e-7
_MAX_UNCHECKED_DEGREE = 10  # its powers are far from overflow, so no pass checks them
_SPARSE_BLOCK_VALUES = 2e7  # that are expanded at once


def select_solver_basis(
    basis: PolynomialExpansion, fit_intercept: bool, is_penalized: bool = False
) -> PolynomialExpansion:
    """A penalty is on monomials, and only uncentered ones can leave out the constant."""
    if not fit_intercept:
        scale = np.where(basis.scale > 0, basis.scale, 1.0)
        return replace(basis, center=np.zeros(len(scale)), scale=scale, legendre=False)
    return replace(basis, legendre=not is_penalized) if basis.legendre == is_penalized else basis


def compute_polynomial_moments(
    data: Dataset, basis: PolynomialExpansion, allows_monomials: bool = False
) -> BasisMoments:
    """Moments in the Legendre ``basis``, or in its monomials, which save a ridge a conversion."""
    moments = None
    if basis.order <= MAX_MONOMIAL_DEGREE and data.n_rows > 1:
        basis = select_solver_basis(basis, True, allows_monomials)
        moments = _compute_sparse_moments(data, basis)
    moments = moments or summarize_rows(expand_dataset(data, basis))
    return BasisMoments(basis, moments, data.schema)


def _compute_sparse_moments(data: Dataset, basis: PolynomialExpansion) -> Moments | None:
    """Powers about 0 stay sparse, and lose no digits while each column's mean is near 0."""
    if not has_sparse_inputs(data):
        return None
    data = replace(data, X=SparseDesign(data.X.to_matrix().tocsr(), data.X.precision))
    sizes = basis.count_sparse_terms(data.X.to_matrix())
    is_sparse = np.square(sizes).mean() < (MAX_SPARSE_TERM_DENSITY * basis.size) ** 2
    if not is_sparse or (np.abs(basis.center) > basis.scale).any():
        return None
    powers = select_solver_basis(basis, fit_intercept=False)
    schema, precision = expand_schema(data.schema, basis), expand_dataset(data, basis).X.precision
    step = max(1, int(_SPARSE_BLOCK_VALUES / (1 + sizes.mean())))

    # Sparse terms are often empty, so factoring them would cost far more than a penalized fit.
    accumulate = compute_factored_moments if basis.legendre else accumulate_moments

    def accumulate_block(start: int) -> Moments:
        rows = data if step >= data.n_rows else data.take(slice(start, start + step))
        terms = SparseDesign(powers.expand_csr(rows.X.to_matrix()), precision)
        return accumulate(replace(rows, X=terms, schema=schema))

    moments = reduce(add, map(accumulate_block, range(0, data.n_rows, step)))
    return replace(convert_moments(moments, powers, basis), n_dropped=data.n_dropped)


def check_finite_powers(
    data: Dataset, basis: PolynomialExpansion, solved: PolynomialExpansion
) -> None:
    """Raise ValueError if either basis would overflow on the outermost rows."""
    if basis.order <= _MAX_UNCHECKED_DEGREE:
        return
    numeric, _ = split_numeric_and_categorical(data.X, data.schema)
    if any(b.exceeds_digits(numeric, MAX_SQUARABLE_DIGITS) for b in (basis, solved)):
        raise ValueError(
            f"degree={basis.degree} is too high for this X: the powers of its outermost rows "
            "overflow, in any units. Use a lower degree."
        )


def has_raw_coefficients(solved: PolynomialExpansion, coef: Array) -> bool:
    """Whether float64 can hold ``coef``, the raw monomials', which scale as scale^(−power)."""
    digits = solved.order * np.log10(solved.scale.max(initial=1))
    max_digits = 2 * MAX_SQUARABLE_DIGITS
    return bool(digits < max_digits and np.abs(coef).max() < 10.0**max_digits)


def solve_polynomial(
    source: Moments,
    basis: PolynomialExpansion,
    penalty: ElasticNetPenalty,
    options: SolverOptions,
    data: Dataset | None = None,
) -> tuple[SolverResult, PolynomialExpansion]:
    """The result, and the basis that it is in. ``source`` is in ``basis``; ``data`` is raw."""
    solved = select_solver_basis(basis, options.fit_intercept, bool(penalty))
    moments = convert_moments(source, basis, solved)
    if solved.legendre:
        moments = replace(moments, precision=compute_column_precision(moments, solved))
    elif not penalty:
        precision = _compute_converted_precision(moments, solved, source, basis)
        moments = replace(moments, precision=precision)
    if data is None and not source.is_factored:
        moments = add_product_rounding(moments)
    result = solve_quadratic(moments, penalty, options, data and expand_dataset(data, solved))
    if solved.legendre and result.null_space is not None and result.null_space.size:
        _minimize_norm(result, moments.mean)
    return result, solved


def solve_wide_polynomial(
    data: Dataset, basis: PolynomialExpansion, penalty: ElasticNetPenalty, options: SolverOptions
) -> tuple[SolverResult, PolynomialExpansion]:
    """For more terms than rows, where the expanded rows are smaller than their moments."""
    solved = select_solver_basis(basis, options.fit_intercept, bool(penalty))
    rows = expand_dataset(data, solved)
    # As in _minimize_norm, Legendre columns are not scaled.
    rank_tolerance = solved.legendre * max(1e-11, 16 * float(np.max(rows.X.precision)))
    return solve_dual_ridge(rows, penalty, options, rank_tolerance), solved


def _minimize_norm(result: SolverResult, mean: Array) -> None:
    """Replace the solution by the one of minimum norm.

    The columns are not scaled first, as they are for a linear model. One that is nearly zero on
    the rows, as a quadratic can on two values, would then get a huge coefficient.
    """
    null_space, coef, p = result.null_space, result.coef, len(result.coef)
    assert null_space is not None
    assert result.basis is not None
    # Each null vector is 1 in its own dependent column, so this clears those columns exactly.
    dependent = np.delete(np.arange(p), result.basis)
    coef = coef - matmul(null_space, matmul(null_space[dependent].T, coef[dependent]))
    work = 10 * null_space.size * min(null_space.shape)
    step = call_lapack(work, lambda: np.linalg.lstsq(null_space, coef, EPS)[0])
    result.coef = coef - matmul(null_space, step)
    result.intercept = mean[p:] - mean[:p].dot(result.coef)


def compute_column_precision(moments: Moments, basis: PolynomialExpansion) -> Array:
    """Each column's relative rounding, for the decision on rank.

    A recurrence's error is proportional to its operands, even where the result cancels. The
    rounding of the inputs themselves counts only where it hides a dependence among them: powers
    of float32 values are still exact powers.
    """
    p, m = len(basis.center), basis.size
    norms = np.sqrt(moments.squares[:m])
    offsets = np.abs(basis.center) / np.where(basis.scale > 0, basis.scale, np.inf)
    input_precision = moments.precision[:p] * (1 + offsets)
    inputs = moments.select(np.arange(p)) if isinstance(moments, LevelMoments) else moments
    triangle, rounding = inputs.triangle[:p, :p], (input_precision + 16 * EPS) * norms[:p]
    is_dependent = np.zeros(p, bool)
    if not is_clearly_independent(triangle, rounding):
        is_dependent = find_dependence(triangle, rounding).aliased
    sizes = _compute_rms(moments, m)
    errors = basis.terms.sum_powers(2 * EPS + input_precision * is_dependent) * np.maximum(sizes, 1)
    return np.append(errors / np.maximum(sizes, EPS**2), moments.precision[m:])


def _compute_converted_precision(
    moments: Moments, basis: PolynomialExpansion, source: Moments, source_basis: PolynomialExpansion
) -> Array:
    """Each column's relative rounding after a change of basis.

    A product of inputs that are never both non-zero comes out as rounding, not as zero.
    """
    m, precision = basis.size, moments.precision.copy()
    sizes = np.maximum(np.append(1, _compute_rms(source, m)), 1)
    operands = np.einsum("i,ij", sizes, np.abs(basis.compute_change_matrix(source_basis, m)))[1:]
    precision[:m] += 16 * EPS * operands / np.maximum(_compute_rms(moments, m), EPS**2)
    return precision


def _compute_rms(moments: Moments, count: int) -> Array:
    """The root mean squares of the leading columns."""
    return np.hypot(np.sqrt(moments.squares[:count] / moments.total_weight), moments.mean[:count])


def prepend_intercept(result: SolverResult) -> Array:
    """[intercept, coef], with a column for each target."""
    return np.ascontiguousarray(np.vstack([result.intercept, result.coef]))


def find_aliased_monomials(result: SolverResult, solved: PolynomialExpansion) -> Array | None:
    """Marks the raw coefficients that the data do not determine."""
    aliased, null_space = result.aliased, result.null_space
    if aliased is None or null_space is None or not aliased.any():
        return aliased
    varying = replace(solved, scale=np.where(solved.scale > 0, solved.scale, 1.0))
    m = solved.size  # indicators follow, and keep their coefficients
    change = varying.compute_change_matrix(solved.to_raw(), m)[1:, 1:][:, aliased[:m]]
    sizes = np.abs(null_space[aliased]).max(axis=0)
    directions = null_space[:m][aliased[:m]] / sizes
    tolerance = _CANCELLATION_TOLERANCE * np.abs(change).sum(axis=1)
    return np.append(np.abs(matmul(change, directions)).max(axis=1) > tolerance, aliased[m:])
