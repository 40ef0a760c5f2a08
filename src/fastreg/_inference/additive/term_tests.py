"""Approximate tests of an additive model's terms: for no effect, and for too few splines."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from fastreg._design.additive.design import AdditiveDesign
from fastreg._inference.additive.posterior import AdditivePosterior
from fastreg._inference.hypothesis_tests import SINGULAR_RTOL, compute_f_pvalues
from fastreg._io.additive import AdditiveTerm
from fastreg._objective.losses.base import Family
from fastreg._runtime.threads import limit_blas_threads
from fastreg._runtime.types import Array
from fastreg._solvers.additive.passes import RowSample

_MIN_RANK_FRACTION = 0.05
_MIN_BIN_ROWS = 4
_MIN_RELATIVE_VARIANCE = 1e-26  # below it, the residuals are rounding errors


class TermTest(NamedTuple):
    df: float
    statistic: float
    """F, which is χ² over ``df`` if the dispersion is known."""
    pvalue: float


def compute_term_test(posterior: AdditivePosterior, term: AdditiveTerm) -> TermTest:
    """The test that a smooth or a random effect is zero."""
    compute = _compute_wald_form if (term.penalties == 0).all(axis=0).any() else _compute_ridge_form
    with limit_blas_threads(term.size**2 * len(posterior.coef)), np.errstate(all="ignore"):
        df, form = compute(posterior, term)
        statistic = np.float64(form) / df / posterior.dispersion[0] if df else np.float64(np.nan)
    return TermTest(
        df, float(statistic), float(compute_f_pvalues(statistic, df, posterior.df_tests))
    )


def _compute_wald_form(posterior: AdditivePosterior, term: AdditiveTerm) -> tuple[float, float]:
    """Wald's statistic for the term's fitted values, by a pseudoinverse of their covariance.

    Its rank is tr(2F − F²) for the influence matrix F, rounded up.
    """
    span, inverse, gram = term.coefficients, posterior.unscaled_covariance[:-1, :-1], posterior.gram
    squared_trace = np.einsum("ij,ji", inverse[span] @ gram, inverse @ gram[:, span])
    rank = max(math.ceil(2 * posterior.get_edf(term) - squared_trace - _MIN_RANK_FRACTION), 1)
    squares, vectors = np.linalg.eigh(gram[span, span])
    root = vectors * np.sqrt(np.maximum(squares, 0))
    variances, directions = np.linalg.eigh(root.T @ inverse[span, span] @ root)
    kept = np.flatnonzero(variances > SINGULAR_RTOL * max(variances[-1], 1))[-rank:]
    estimates = posterior.coef[span] @ root @ directions[:, kept]
    return len(kept), float((np.square(estimates) / variances[kept]).sum())


def _compute_ridge_form(posterior: AdditivePosterior, term: AdditiveTerm) -> tuple[float, float]:
    """For a term that its penalty can remove: Wald's statistic by its full posterior covariance.

    If the term is zero, that is a sum of χ² variables, each weighted by its direction's effective
    degrees of freedom. It is scaled to one χ² of the same mean and variance (Satterthwaite).
    """
    span = term.coefficients
    scales = np.sqrt(posterior.smoothing @ posterior.basis.penalties[:, span])
    shrinkage = posterior.unscaled_covariance[span, span] * scales * scales[:, None]
    influence, estimates = np.eye(term.size) - shrinkage, scales * posterior.coef[span]
    mean, half_variance = np.trace(influence), np.square(influence).sum()
    if not mean > SINGULAR_RTOL:
        return 0, 0.0
    value = estimates @ np.linalg.solve(shrinkage, estimates)
    return float(mean**2 / half_variance), float(value * mean / half_variance)


def compute_basis_pvalues(posterior: AdditivePosterior, family: Family, sample: RowSample) -> Array:
    """For each smooth, a score test of the residuals' means in bins finer than its knots.

    It is NaN for a random effect, and where there are too few rows or distinct values.
    """
    terms, inputs = posterior.basis.smooth_terms, sample.inputs
    design = AdditiveDesign(inputs, posterior.basis.layout)
    y, sample_weights, offset = sample.values
    eta = posterior.predict(design) + offset
    gradient, _, expected = family.compute_derivatives(y, eta)
    pvalues = np.full(len(terms), np.nan)
    with np.errstate(all="ignore"):
        scores, weights = gradient * sample_weights, expected * sample_weights
        variances = weights * np.mean(scores * (scores / weights))
    if not variances.sum() > _MIN_RELATIVE_VARIANCE * np.square(weights * eta).sum():
        return pvalues
    for index, term in enumerate(terms):
        if not term.margins or term.group is None:
            continue
        (rows, columns), multiplier = term.read_covariates(inputs), term.group.multiplier
        factor = 1.0 if multiplier is None else inputs.read_column(multiplier)
        used_df = (1 + posterior.get_edf(term)) / sample.stride
        pvalues[index] = _compute_binned_pvalue(
            _assign_cells(term, columns),
            scores[rows] * factor,
            variances[rows] * factor**2,
            used_df,
        )
    return pvalues


def _assign_cells(term: AdditiveTerm, columns: list[Array]) -> Array:
    """Each row's cell in a grid of quantiles."""
    cells = np.zeros(row_count := len(columns[0]), np.intp)
    max_count = int((row_count / _MIN_BIN_ROWS) ** (1 / len(columns)))
    for margin, values in zip(term.margins, columns, strict=True):
        count = max(min(margin.spline_count * (2 if columns[1:] else 3), max_count), 1)
        edges = np.sort(values)[np.arange(1, count) * row_count // count]
        cells = cells * count + edges.searchsorted(values, "right")
    return cells


def _compute_binned_pvalue(cells: Array, scores: Array, variances: Array, used_df: float) -> float:
    """The larger of two variance estimates keeps it valid for unequal variances and rare events."""
    totals = np.maximum(np.bincount(cells, variances), np.bincount(cells, np.square(scores)))
    is_occupied = totals > 0
    if (df := np.count_nonzero(is_occupied) - used_df) < 1:
        return math.nan
    sums = np.bincount(cells, scores)[is_occupied]
    return float(special.chdtrc(df, (np.square(sums) / totals[is_occupied]).sum()))
