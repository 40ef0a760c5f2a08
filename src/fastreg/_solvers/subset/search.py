"""The driver of a subset search: its size limit, its criterion (AIC, BIC or Cp) and its path."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._moments.moments import Moments
from fastreg._moments.scatter import GRAM_COPIES
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import limit_blas_threads
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.accumulation import compute_level_moments
from fastreg._solvers.elimination.term import find_eliminated_term
from fastreg._solvers.method_selection import prefers_row_search
from fastreg._solvers.subset.incremental_fit import (
    IncrementalFit,
    InformationCriterion,
    ScaledColumns,
    Subsets,
)
from fastreg._solvers.subset.methods import SubsetSearch

_MIN_RESIDUAL_DF = 20  # with fewer in the full model, BIC can select most noise columns
_MAX_STEPS_NO_CHANGE = 20  # steps past the best extended BIC
_LONG_PASS_WORK = 1e10  # multiply-adds: half a second


@dataclass
class SubsetPath:
    """The best subset of each size that a search found, from the smallest, and its fit.

    Attributes
    ----------
    sizes : ndarray of shape (n_subsets,)
        The number of input columns in each subset.
    supports : ndarray of bool, of shape (n_subsets, n_features)
        Masks of those columns.
    coefs : ndarray of shape (n_subsets, n_coefficients)
        The least-squares coefficients, which are 0 outside the subset.
    intercepts : ndarray of shape (n_subsets,)
        The intercepts.
    rss : ndarray of shape (n_subsets,)
        The weighted residual sums of squares.
    df : ndarray of shape (n_subsets,)
        The number of independent coefficients, with the intercept.
    scores : ndarray of shape (n_subsets,)
        The criterion. Lower is better.
    """

    sizes: Array
    supports: Array
    coefs: Array
    intercepts: Array
    rss: Array
    df: Array
    scores: Array


@dataclass(frozen=True)
class SubsetProblem:
    method: str
    criterion: str
    """Under "cv", subsets of one size are compared by AIC, which estimates the same error."""
    keep: tuple[int, ...] = ()
    max_size: int | None = None
    fit_intercept: bool = True

    @property
    def needs_moments(self) -> bool:
        return self.method in ("backward", "exhaustive") or self.criterion == "cp"


def prefers_rows(data: Dataset, problem: SubsetProblem, search_count: int = 1) -> bool:
    """Whether to give ``search_subsets`` the rows themselves, rather than their moments."""
    n, p = data.X.shape
    if n <= p or find_eliminated_term(data.X):
        return True
    if problem.max_size is None or problem.needs_moments or data.schema.has_grouped_columns:
        return False
    step_count = 2 + problem.max_size * (1 if problem.method == "forward" else 6)
    return prefers_row_search(data.X, step_count, search_count)


def search_subsets(source: Moments | Dataset, problem: SubsetProblem) -> SubsetPath:
    if isinstance(source, Dataset) and (term := find_eliminated_term(source.X)):
        source = compute_level_moments(source, term)
    if isinstance(source, Dataset) and problem.needs_moments:
        n, p = source.X.shape
        if n * source.X.row_work > _LONG_PASS_WORK:  # a short pass may find a more specific error
            operation = f"A {problem.method} search of {p:,} columns by {problem.criterion!r}"
            remedy = "Use method='forward' and criterion='bic'."
            require_memory(GRAM_COPIES * p * p, operation, remedy)
    columns = ScaledColumns(source, problem.fit_intercept)
    criterion = _SizeCriterion(columns, problem)
    fit = IncrementalFit(columns, uses_rows=not problem.needs_moments)
    with limit_blas_threads(min(columns.n_samples, len(columns.mean)) ** 3 / 6):
        return _create_path(fit, _find_subsets(fit, problem, criterion), criterion)


class _SizeCriterion:
    def __init__(self, columns: ScaledColumns, problem: SubsetProblem) -> None:
        self.columns, self.name = columns, problem.criterion
        n, p = columns.n_samples, int((columns.compute_rounding(columns.precision)[:-1] < 1).sum())
        p += int(columns.omitted_df.sum())
        self.total_df = n - problem.fit_intercept
        residual_df = self.total_df - p
        self.is_wide = residual_df <= 0 < p
        if self.is_wide:
            _check_wide_problem(problem, n, p)
        self.extended_bic = math.log(n) + 2 * math.log(max(p, 1))
        self.penalty = 2.0
        if self.name == "bic":
            is_nearly_wide = residual_df < min(_MIN_RESIDUAL_DF, p / 2)
            self.penalty = self.extended_bic if is_nearly_wide else math.log(n)
        self.step_criterion = InformationCriterion(log_penalty=self.penalty / n)
        if self.name == "cp":
            full = IncrementalFit(columns, uses_rows=False)
            full.set_active(list(range(full.n_groups)))
            self.variance = full.rss / max(1, self.total_df - full.df)
            self.step_criterion = InformationCriterion(additive_penalty=2 * self.variance)

    def is_saturated(self, rank: Any) -> Any:
        """Whether the rank is so near the row count that even the extended BIC selects noise."""
        return 3 * rank >= self.total_df

    def compute_scores(self, rss: Array, df: Array) -> Array:
        """As R defines them. ``rss`` is relative to the sum of squares of y."""
        columns, n = self.columns, self.columns.n_samples
        with np.errstate(divide="ignore"):
            if self.name == "cp":
                scaled_rss = np.divide(rss, self.variance, np.zeros(len(rss)), where=rss > 0)
                return scaled_rss - n + 2 * df
            log_variance = np.log(rss / n) + 2 * math.log(columns.scale[-1])
        deviance = n * (math.log(2 * math.pi) + 1 + log_variance) - columns.log_weight_sum
        is_valid = df < n
        if self.is_wide and self.name == "bic":
            is_valid[2:] &= ~self.is_saturated(df[1:-1] - columns.is_centered)
        return np.where(is_valid, deviance + self.penalty * (df + 1), np.inf)


def _check_wide_problem(problem: SubsetProblem, n: int, p: int) -> None:
    """Raise ValueError for settings that are undefined when the columns can interpolate any y."""
    if problem.method == "backward":
        setting, remedy = "Backward search", "Use method='forward' or 'stepwise'."
    elif problem.criterion == "cp":
        setting, remedy = "Cp", "Use criterion='bic' or 'cv'."
    elif problem.max_size is None and problem.method == "exhaustive":
        setting, remedy = "An exhaustive search of every size", "Set max_features or n_features."
    elif problem.max_size is None and problem.criterion == "aic":
        setting, remedy = "AIC", "Use criterion='bic' or 'cv', or set n_features."
    else:
        return
    raise ValueError(
        f"{setting} needs more rows than coefficients, but there are {n:,} sample(s) for "
        f"{p + problem.fit_intercept:,} coefficients. {remedy}"
    )


def _find_subsets(
    fit: IncrementalFit, problem: SubsetProblem, criterion: _SizeCriterion
) -> Subsets:
    keep = list(problem.keep)
    max_size = fit.n_groups if problem.max_size is None else problem.max_size
    stops_early = criterion.is_wide and problem.max_size is None
    search = SubsetSearch(fit, keep, criterion.step_criterion, criterion.total_df - stops_early)
    if problem.method == "backward":
        subsets = search.search_backward()
    elif problem.method == "exhaustive":
        subsets = search.search_exhaustive(max_size)
    elif stops_early:
        subsets = _search_forward_until_stall(search, criterion)
        search_size = len(subsets[-1])
    else:
        # A small subset may be reachable only by removal from a larger one.
        search_size = 2 * max_size + 5 if problem.method == "stepwise" else max_size
        subsets = list(search.search_forward(search_size))
    if problem.method == "stepwise":
        subsets = search.search_stepwise(subsets, search_size)
    return subsets[: max_size - len(keep) + 1]


def _search_forward_until_stall(search: SubsetSearch, criterion: _SizeCriterion) -> Subsets:
    """Stop well past the best extended BIC, and well before the fit interpolates the rows."""
    fit = search.fit
    extended_bic = InformationCriterion(criterion.extended_bic / criterion.columns.n_samples)
    subsets, best_score, best_step = [], np.inf, 0
    for step, groups in enumerate(search.search_forward(fit.n_groups)):
        subsets.append(groups)
        if (score := extended_bic.compute_score(fit.rss, fit.df)) < best_score:
            best_score, best_step = score, step
        is_stalled = step >= best_step + max(best_step, _MAX_STEPS_NO_CHANGE)
        if is_stalled or (step and criterion.is_saturated(fit.df)):
            break
    return subsets


def _create_path(fit: IncrementalFit, subsets: Subsets, criterion: _SizeCriterion) -> SubsetPath:
    columns, count = fit.columns, len(subsets)
    supports = np.zeros((count, fit.n_groups), bool)
    for support, groups in zip(supports, subsets, strict=True):
        support[groups] = True
    coefs, rss, df = fit.solve_subsets(subsets)
    df += columns.is_centered
    if columns.reduced_term is not None:
        df += supports @ columns.omitted_df
    rss[rss <= fit.compute_rss_floor(coefs)] = 0  # exact fits then tie, and the smallest is chosen
    scores = criterion.compute_scores(rss, df)
    coefs *= columns.scale[-1] / columns.scale[:-1]
    origin = columns.mean * columns.is_centered
    intercepts = origin[-1] - np.einsum("kj,j", coefs, origin[:-1])
    if columns.reduced_term is not None:
        coefs = columns.reduced_term.expand_coefs(coefs)
    sizes = supports.sum(axis=1)
    return SubsetPath(sizes, supports, coefs, intercepts, rss * columns.scale[-1] ** 2, df, scores)
