"""Folds as moments: a fold's training moments are those of the other folds, merged."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.schema import CategoricalFeature, Schema
from fastreg._kernels.folds import generate_fold_labels
from fastreg._model_selection.folds import Folds, check_stream_folds, resolve_seed
from fastreg._model_selection.formula_folds import get_fold_schemas
from fastreg._model_selection.scores import map_folds
from fastreg._moments.accumulation import accumulate_group_moments, accumulate_moments
from fastreg._moments.cholesky import try_cholesky
from fastreg._moments.deflation import WELL_CONDITIONED
from fastreg._moments.factorization import factorize_moments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments, compute_factored_moments, create_moments
from fastreg._runtime.memory import fits_in_memory, require_memory
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.accumulation import summarize_rows
from fastreg._solvers.elimination.term import TermFinder, find_eliminated_term

_MIN_RCOND = WELL_CONDITIONED / 10
_MIN_REMAINING_FRACTION = 1 / 16  # subtracting a fold from the total may cancel at most four bits


@dataclass(eq=False)
class FoldMoments:
    """The moments of each fold's held-out rows. Those of batches merge with ``+``."""

    test_moments: list[Moments]
    train_moments: list[Moments] | None = None
    """None for a partition, where each fold trains on the others."""
    all_rows: Moments | None = None
    """Of all the rows. None for a partition, where that is the sum of the folds."""
    n_dropped: int = 0
    refine: Callable[[int, Moments], Moments] | None = None
    """Makes a fold's training moments accurate, if the rows are in memory."""

    def __len__(self) -> int:
        return len(self.test_moments)

    def __add__(self, other: FoldMoments) -> FoldMoments:
        test_moments = [a + b for a, b in zip(self.test_moments, other.test_moments, strict=True)]
        return FoldMoments(test_moments, n_dropped=self.n_dropped + other.n_dropped)

    def select_design(self, schema: Schema, columns: Array) -> FoldMoments:
        """``Moments.select_design`` of each fold of a partition."""
        test_moments = [test.select_design(schema, columns) for test in self.test_moments]
        return FoldMoments(test_moments, n_dropped=self.n_dropped)

    def encoded(self, factors: tuple[CategoricalFeature, ...]) -> FoldMoments:
        """``Moments.encoded`` of each fold of a partition."""
        test_moments = [test.encoded(factors) for test in self.test_moments]
        return FoldMoments(test_moments, n_dropped=self.n_dropped)

    @cached_property
    def total(self) -> Moments:
        total = self.all_rows or sum(self.test_moments[1:], self.test_moments[0])
        return replace(total, n_dropped=self.n_dropped)

    @property
    def n_samples(self) -> int:
        return sum(x.n_samples for x in ([self.all_rows] if self.all_rows else self.test_moments))

    @property
    def schema(self) -> Schema:
        return self.total.schema

    @property
    def weights(self) -> Array:
        return np.array([test.total_weight for test in self.test_moments])

    def get_test(self, fold: int) -> Moments:
        return self.test_moments[fold]

    def get_training(self, fold: int) -> Moments:
        if self.train_moments is not None:
            moments = self.train_moments[fold]
        else:
            difference = _subtract_moments(self.total, self.get_test(fold))
            moments = difference or self._sum_other_folds(fold)
        return self.refine(fold, moments) if self.refine else moments

    def _sum_other_folds(self, fold: int) -> Moments:
        prefix_sums, suffix_sums = self._running_sums
        if fold in (0, len(self) - 1):
            return prefix_sums[-1] if fold else suffix_sums[-1]
        return prefix_sums[fold - 1] + suffix_sums[len(self) - 2 - fold]

    @cached_property
    def _running_sums(self) -> tuple[list[Moments], list[Moments]]:
        return list(accumulate(self.test_moments[:-1])), list(accumulate(self.test_moments[:0:-1]))

    def refine_precision(
        self, data: Dataset, folds: Folds, penalty: Array | None = None
    ) -> FoldMoments:
        """These, or QR-accurate factors if a fit with this ridge penalty is ill-conditioned."""
        if isinstance(self.total, LevelMoments):
            return self
        if not is_well_conditioned(self.total, penalty):
            return self._factorize(data, folds)

        def refine_fold(fold: int, moments: Moments) -> Moments:
            """Columns may be nearly dependent without the held-out rows."""
            if is_well_conditioned(moments, penalty):
                return moments
            return factorize_moments(moments, data.take(folds.split(fold)[0]))

        refined = replace(self, refine=refine_fold)
        refined.total = self.total
        return refined

    def _factorize(self, data: Dataset, folds: Folds) -> FoldMoments:
        def factorize_side(side: int, by_fold: list[Moments]) -> list[Moments]:
            return map_folds(
                lambda k: _factorize_fold(by_fold[k], lambda: data.take(folds.split(k)[side])),
                len(self),
            )

        return FoldMoments(
            factorize_side(1, self.test_moments),
            self.train_moments and factorize_side(0, self.train_moments),
            self.all_rows and factorize_moments(self.all_rows, data),
            self.n_dropped,
        )


@dataclass(eq=False, kw_only=True)
class _RowMoments(FoldMoments):
    """Leave-one-out, where each row's moments are computed on demand."""

    data: Dataset

    def __len__(self) -> int:
        return self.data.n_rows

    @property
    def weights(self) -> Array:
        return np.ones(len(self)) if self.data.weights is None else self.data.weights

    def get_test(self, fold: int) -> Moments:
        row = self.data.take(slice(fold, fold + 1))
        values = row.joined.rows.read(0, 1, np.zeros(row.joined.shape[1]))[0]
        width = len(values)
        return create_moments(
            row, values, np.zeros(width), np.zeros((width, width)), is_factored=False
        )

    def _sum_other_folds(self, fold: int) -> Moments:
        compute = compute_factored_moments if self.total.is_factored else accumulate_moments
        return compute(self.data.take(np.delete(np.arange(len(self)), fold)))

    def _factorize(self, data: Dataset, folds: Folds) -> FoldMoments:
        return replace(self, all_rows=factorize_moments(self.total, data))


def fold_moments_fit_in_memory(data: Dataset, folds: Folds, is_eliminated: bool = False) -> bool:
    """Whether there is memory for every fold's Gram matrix, or its ``LevelMoments``."""
    width, term = data.joined.shape[1], is_eliminated and find_eliminated_term(data.X)
    size = width * (width - (term.level_count if term else 0))
    return folds.is_leave_one_out or fits_in_memory(4 * len(folds) * size)


def compute_fold_moments(
    data: Dataset, folds: Folds, refine: bool = True, is_eliminated: bool = False
) -> FoldMoments:
    """Takes one pass for a partition. Without ``refine`` they are always cross-products.

    With ``is_eliminated`` they are ``LevelMoments`` instead, except for leave-one-out.
    """
    if folds.is_leave_one_out:
        moments: FoldMoments = _RowMoments([], all_rows=accumulate_moments(data), data=data)
    elif is_eliminated:
        moments = FoldMoments([summarize_rows(data.take(test)) for _, test in folds])
        if folds.labels is None:
            moments.train_moments = [summarize_rows(data.take(train)) for train, _ in folds]
            moments.all_rows = summarize_rows(data)
    elif folds.labels is not None:
        moments = FoldMoments(accumulate_group_moments(data, folds.labels, len(folds)))
    else:
        width = data.joined.shape[1]
        description = f"{2 * len(folds):,} Gram matrices of {width:,} columns"
        require_memory(2 * len(folds) * width * width, description, "Use fewer splits or columns.")
        all_rows = accumulate_moments(data)
        test_moments = [accumulate_moments(data.take(test)) for _, test in folds]
        train_moments = [
            (_is_complement(train, test, data.n_rows) and _subtract_moments(all_rows, held_out))
            or accumulate_moments(data.take(train))
            for (train, test), held_out in zip(folds, test_moments, strict=True)
        ]
        moments = FoldMoments(test_moments, train_moments, all_rows)
    moments.n_dropped = data.n_dropped
    return moments.refine_precision(data, folds) if refine else moments


def compute_batch_fold_moments(
    data: Dataset, first_row: int, cv: Any, shuffle: bool, random_state: Any, find_term: TermFinder
) -> FoldMoments:
    """A batch's part of the folds that ``make_folds`` would give all the rows at once.

    ``random_state`` must give every batch the same seed, as an integer does. ``find_term``
    selects the designs that the model fits from ``LevelMoments``.
    """
    check_stream_folds(cv, shuffle)
    labels = generate_fold_labels(first_row, data.n_rows, cv, resolve_seed(random_state))

    def take_fold(fold: int) -> Dataset:
        return data.take(np.flatnonzero(labels == fold))

    if find_term(data.X):
        parts = [summarize_rows(take_fold(fold)) for fold in range(cv)]
    else:
        parts = accumulate_group_moments(data, labels, cv)
        parts = [_factorize_fold(x, partial(take_fold, fold)) for fold, x in enumerate(parts)]
    pairs = zip(parts, get_fold_schemas(data, labels, cv), strict=True)
    return FoldMoments([replace(x, schema=schema) for x, schema in pairs], n_dropped=data.n_dropped)


def is_well_conditioned(moments: Moments, penalty: Array | None) -> bool:
    """Whether cross-products are enough for a ridge fit and for its residual sum of squares."""
    varying = np.flatnonzero(moments.squares)
    if not varying.size:
        return True
    if penalty is not None:
        penalty = np.append(penalty, np.zeros(moments.n_targets))[varying]
    gram = moments.scatter
    if len(varying) < len(gram):
        gram = gram[np.ix_(varying, varying)]
    return try_cholesky(gram, penalty, _MIN_RCOND) is not None


def _factorize_fold(moments: Moments, get_rows: Callable[[], Dataset]) -> Moments:
    if moments.is_factored:
        return moments
    if cholesky := try_cholesky(moments.products, None, _MIN_RCOND):
        return replace(moments, products=cholesky.r_factor, is_factored=True)
    return factorize_moments(moments, get_rows())


def _is_complement(train: Array, test: Array, n: int) -> bool:
    return len(train) + len(test) == n and np.bincount(np.append(train, test)).max() == 1


def _subtract_moments(total: Moments, part: Moments) -> Moments | None:
    """The moments of the rows outside ``part``, or None if subtraction would lose precision."""
    weight = total.total_weight - part.total_weight
    if total.is_factored or weight < _MIN_REMAINING_FRACTION * total.total_weight:
        return None
    ratio = part.total_weight / weight
    mean_difference = (total.origin - part.origin) + (total.offset - part.offset)
    correction = mean_difference * (total.total_weight * ratio) ** 0.5
    remaining_squares = total.squares - part.squares - correction**2
    if (remaining_squares < _MIN_REMAINING_FRACTION * total.squares).any():
        return None
    products = total.products - part.scatter
    products -= np.outer(correction, correction)
    return replace(
        total,
        n_samples=total.n_samples - part.n_samples,
        total_weight=weight,
        offset=total.offset + ratio * mean_difference,
        products=products,
        log_weight_sum=total.log_weight_sum - part.log_weight_sum,
    )
