"""Least squares on one subset of the input columns after another, each updated from the last.

A group is an input column or a formula's term: one design column, or several that stay together.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.blas import dtrsm

from fastreg._io.dataset import Dataset
from fastreg._kernels.subset_qr import HouseholderQR
from fastreg._moments.columns import compute_column_moments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._moments.triangular import invert_triangular
from fastreg._runtime.threads import iter_chunks, raise_if_cancelled
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import MIN_RANK_TEST_COLUMNS
from fastreg._solvers.quadratic.rank import compute_rounding_norms, is_clearly_independent
from fastreg._solvers.subset.gram_schmidt import GramSchmidtQR
from fastreg._solvers.subset.levels import reduce_term
from fastreg._solvers.subset.marginality import find_marginality

Subsets = list[list[int]]


class ScaledColumns:
    """[X y], weighted, and centered if there is an intercept."""

    def __init__(self, source: Moments | Dataset, centered: bool) -> None:
        self.group_of, self.reduced_term = source.schema.input_indices, None
        self.omitted_df = np.zeros(source.schema.n_features, np.intp)
        """For each group, the parameters that it has beyond the rank of its columns."""
        if isinstance(source, LevelMoments):
            source, term = reduce_term(source, centered)
            self.omitted_df[self.group_of[term.start]] = term.omitted_df
            self.group_of, self.reduced_term = np.delete(self.group_of, term.omitted_columns), term
        self.source, self.is_centered = source, centered
        if isinstance(source, Moments):
            self.mean, squares, self.precision = source.mean, source.squares, source.precision
            self.n_samples, self.log_weight_sum = source.n_samples, source.log_weight_sum
        else:
            column_moments = compute_column_moments(source)
            self.mean = np.append(column_moments.mean, column_moments.y_mean)
            variance = np.append(column_moments.variance, column_moments.y_variance)
            squares = variance * source.total_weight
            self.precision = np.broadcast_to(source.joined.precision, len(squares))
            self.n_samples, self.log_weight_sum = source.n_rows, source.weight_summary[2]
        self._uncentered_norms = np.hypot(np.sqrt(squares), source.total_weight**0.5 * self.mean)
        self._norms = np.sqrt(squares) if centered else self._uncentered_norms
        self.scale = np.where(self._norms > 0, self._norms, 1.0)

    def compute_rounding(self, precision: Array) -> Array:
        """Each column's rounding error, relative to its scale: 1 or more if constant."""
        errors = compute_rounding_norms(self._norms, self._uncentered_norms, precision)
        return np.where(self._norms > 0, errors / self.scale, 1.0)

    @cached_property
    def r_factor(self) -> Array:
        """R, such that RᵀR is the columns' Gram matrix."""
        source = self.source
        moments = source if isinstance(source, Moments) else compute_factored_moments(source)
        return moments.root(self.is_centered)

    @cached_property
    def are_clearly_independent(self) -> bool:
        rounding = self.compute_rounding(self.precision) * self.scale
        return is_clearly_independent(self.r_factor[:-1, :-1], rounding[:-1])


@dataclass(frozen=True)
class InformationCriterion:
    """The score rss·exp(log_penalty·df) + additive_penalty·df, monotone in AIC, BIC or Cp."""

    log_penalty: float = 0.0
    additive_penalty: float = 0.0

    def compute_score(self, rss: float, df: int) -> float:
        return float(rss * self.compute_multiplier(df) + self.additive_penalty * df)

    def compute_multiplier(self, df: Array | int) -> Array:
        return np.exp(np.minimum(self.log_penalty * df, 600))


class IncrementalFit:
    """The fit to the ``active`` groups. Columns and y are in units of their norms."""

    qr: HouseholderQR | GramSchmidtQR

    def __init__(self, columns: ScaledColumns, uses_rows: bool) -> None:
        self.columns, self._uses_rows = columns, uses_rows
        self.rounding = columns.compute_rounding(columns.precision)[:-1]
        schema = columns.source.schema
        self.group_of, self.n_groups = columns.group_of, schema.n_features
        self.marginality = find_marginality(schema)
        self._reset()

    def _reset(self) -> None:
        columns, scale = self.columns, self.columns.scale
        starts = np.searchsorted(self.group_of, np.arange(self.n_groups + 1))
        if self._uses_rows and isinstance(columns.source, Dataset):
            origin = columns.mean * columns.is_centered
            self.qr = GramSchmidtQR(columns.source, origin, scale, self.rounding, starts)
        else:
            is_full_rank = len(scale) > MIN_RANK_TEST_COLUMNS and columns.are_clearly_independent
            rounding = self.rounding * (not is_full_rank)
            self.qr = HouseholderQR(columns.r_factor, scale, rounding, starts, raise_if_cancelled)
        self.active: list[int] = []
        self._ranks = [0]  # after each number of active groups

    @property
    def rank(self) -> int:
        return self._ranks[-1]

    @property
    def df(self) -> int:
        """The rank of the whole design's active columns."""
        if self.columns.reduced_term is None:
            return self.rank
        return self.rank + int(self.columns.omitted_df[self.active].sum())

    @property
    def rss(self) -> float:
        return self.qr.get_rss()

    def add_group(self, group: int) -> None:
        self.qr.add_group(group)
        self.active.append(group)
        self._ranks.append(self.qr.rank)

    def set_active(self, groups: list[int]) -> None:
        """Make these groups active, refactoring only from the first difference."""
        prefix_length = len(self.active)
        if groups[:prefix_length] != self.active:
            pairs = enumerate(zip(groups, self.active, strict=False))
            prefix_length = next((i for i, (new, old) in pairs if new != old), len(groups))
            if self.qr.n_reflections > 2 * self.rank + 64:  # limits accumulated rounding
                self._reset()
                prefix_length = 0
            del self.active[prefix_length:], self._ranks[prefix_length + 1 :]
            self.qr.truncate(self.rank)
        for group in groups[prefix_length:]:
            self.add_group(group)

    def solve_subsets(self, subsets: Subsets) -> tuple[Array, Array, Array]:
        """The coefficients, residual sums of squares and ranks of subsets of increasing size."""
        stop = len(subsets)
        coefs = np.zeros((stop, len(self.group_of)))
        rss, ranks = np.empty(stop), np.empty(stop, int)
        while stop:
            # One factorization serves all subsets that are prefixes of the largest.
            start, groups = stop - 1, subsets[stop - 1]
            while start and subsets[start - 1] == groups[: len(subsets[start - 1])]:
                start -= 1
            self.set_active(groups)
            run, augmented = slice(start, stop), self.qr.get_r_factor(0)
            ranks[run] = [self._ranks[len(subset)] for subset in subsets[run]]
            is_included, effects = np.arange(self.rank) < ranks[run, None], augmented[:, -1]
            rss[run] = self.rss + np.einsum("kj,j", ~is_included, effects * effects)
            r_factor, basis = np.asfortranarray(augmented[:, :-1]), self.qr.basis
            count = len(is_included) if self.rank else 0
            for first, last in iter_chunks(0, count, self.rank**2 / 8):
                rhs = (is_included[first:last] * effects).T
                coefs[start + first : start + last, basis] = dtrsm(1.0, r_factor, rhs).T
            stop = start
        return coefs, rss, ranks

    def has_redundant_group(self, first: int) -> bool:
        """Whether a group, from this position on, did not increase the rank."""
        return len(set(self._ranks[first:])) < len(self._ranks) - first

    def add_best_group(self, criterion: InformationCriterion, max_rank: int) -> bool:
        """Add the group with the lowest score, if any raises the rank to at most max_rank."""
        penalties = criterion.log_penalty, criterion.additive_penalty
        is_allowed = self.marginality.find_addable(self.active) if self.marginality else None
        while True:
            rank = self.rank
            group = self.qr.find_best_group(self.rss, 1, *penalties, max_rank - self.df, is_allowed)
            if group >= 0 and self.columns.omitted_df[group]:
                group = self._compare_reduced_term(group, criterion, max_rank, is_allowed)
            if group < 0:
                return False
            self.add_group(group)
            if self.rank > rank:
                return True
            del self.active[-1], self._ranks[-1]  # dependent, so no longer a candidate

    def _compare_reduced_term(
        self, group: int, criterion: InformationCriterion, max_rank: int, is_allowed: Array | None
    ) -> int:
        """The reduced term, which is best without its omitted df, or the best other group."""
        active, penalties = list(self.active), (criterion.log_penalty, criterion.additive_penalty)
        others = np.ones(self.n_groups, bool) if is_allowed is None else is_allowed.copy()
        others[group] = False
        other = self.qr.find_best_group(self.rss, 1, *penalties, max_rank - self.df, others)
        scores = [(np.inf, -1)]
        for candidate in {group, other} - {-1}:
            self.add_group(candidate)
            if self.df <= max_rank:
                scores.append((criterion.compute_score(self.rss, self.df), candidate))
            self.set_active(active)
        return min(scores)[1]

    def order_removals(self, first: int, criterion: InformationCriterion, count: int) -> list[int]:
        """Active groups from index ``first``, in the order that backward elimination drops them.

        With [R z] the factor of their columns and y, dropping a column costs what adding it would
        gain in [R⁻ᵀ z]. So elimination is a forward search of that matrix for the least gain.
        """
        groups, low, high = self.active[first:], self._ranks[first], self.rank
        augmented = self.qr.get_r_factor(low)
        dual = np.column_stack([invert_triangular(augmented[:, :-1]).T, augmented[:, -1]])
        starts = np.subtract(self._ranks[first:], low)
        qr = HouseholderQR(dual, 1.0, np.zeros(high - low), starts, raise_if_cancelled)
        rss, dropped = self.rss, list[int]()
        for _ in range(count):
            previous_rank, is_allowed = qr.rank, None
            if self.marginality:
                is_allowed = self.marginality.find_removable(list({*groups} - {*dropped}))[groups]
            position = qr.find_best_group(
                rss, -1, criterion.log_penalty, criterion.additive_penalty, high, is_allowed
            )
            if position < 0:
                break
            qr.add_group(position)
            rss += qr.compute_explained(previous_rank)
            dropped.append(groups[position])
        return dropped

    def compute_rss_floor(self, coefs: Array) -> Array:
        """For each row of coefficients, the RSS that rounding error alone could cause."""
        rounding = self.columns.compute_rounding(np.array(EPS))
        return (rounding[-1] + np.einsum("kj,j", np.abs(coefs), rounding[:-1])) ** 2
