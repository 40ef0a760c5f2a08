"""The working-set method for L1 penalties, with the sequential strong rule for screening.

Each round selects columns, solves on them, and checks the KKT conditions of all the others in one
pass over X. A column's KKT ratio is the penalty at which it would become active, over the penalty
being fitted: a zero coefficient is optimal if that is at most 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import MIN_WORKING_SET_CAPACITY, WORKING_COLUMN_COST

_MAX_INEXACT_ROUNDS = 20


class WorkingSetProblem(ABC):
    """A loss and an L1 penalty whose strength takes a decreasing sequence of values."""

    coef: Array
    """The current iterate, of shape (p,)."""
    is_unpenalized: Array
    """Mask of the columns that are in every working set."""
    is_varying: Array
    """Mask of the columns that are not constant."""
    screening_threshold = 0.9
    """The KKT ratio above which a column joins the working set."""
    max_batch_size = 1
    """The number of strengths worth checking in one pass over X."""

    @abstractmethod
    def compute_entry_strengths(self, negative_gradients: Array) -> Array:
        """The strength at which each column would become active, along the last axis."""

    @abstractmethod
    def solve_restricted(self, working: Array, batch: Array, may_be_inexact: bool) -> bool:
        """Fit the strengths at the indices ``batch`` on some columns. Returns whether exactly."""

    @abstractmethod
    def compute_negative_gradients(self, working: Array, batch: Array) -> Array:
        """Of the loss in all columns, with a row for each of the fits just made."""

    @abstractmethod
    def count_final_fits(self, batch: Array, violators: Array, negative_gradients: Array) -> int:
        """How many leading exact fits need no further round.

        ``violators`` are the columns outside the working set whose KKT ratio exceeds 1 in any fit.
        """

    def discard_fits(self, working: Array, batch: Array) -> None:  # noqa: B027
        """Continue from the first of these fits, which are to be made again."""

    def expand_to_groups(self, mask: Array) -> Array:
        """A mask of the columns that must be in a working set with those of ``mask``."""
        return mask

    def get_capacity(self, support_size: int) -> int:
        """The number of columns that may join for one strength."""
        affordable_count = len(self.coef) // WORKING_COLUMN_COST
        return max(MIN_WORKING_SET_CAPACITY, affordable_count, 3 * support_size)


def solve_on_working_sets(
    problem: WorkingSetProblem, strengths: Array, negative_gradient: Array, max_size: int
) -> Iterator[int]:
    """Fit ``strengths`` in order, until a working set needs more than ``max_size`` columns.

    Yields the number of fits that each round completes. ``negative_gradient`` is that at
    ``problem.coef``, or an estimate of that at the first solution.
    """
    pending, batch_size, round_count = np.arange(len(strengths)), 1, 0
    working = np.flatnonzero(problem.coef)
    kkt_ratio = problem.compute_entry_strengths(negative_gradient) / strengths[0]
    while True:
        batch, round_count = pending[:batch_size], round_count + 1
        # If nearly all columns of the last working set are active, most violators will be too.
        is_large = len(working) >= MIN_WORKING_SET_CAPACITY
        is_saturated = is_large and np.count_nonzero(problem.coef) > 0.9 * len(working)
        working, will_change = _select_working_set(problem, kkt_ratio, working, len(batch))
        if len(working) > max_size or (
            is_saturated and np.count_nonzero(kkt_ratio > 1) > 1.3 * max_size
        ):
            return
        may_be_inexact = will_change and len(batch) == 1 and round_count <= _MAX_INEXACT_ROUNDS
        is_exact = problem.solve_restricted(working, batch, may_be_inexact)
        gradients = problem.compute_negative_gradients(working, batch)
        kkt_ratios = problem.compute_entry_strengths(gradients) / strengths[batch, None]
        is_violator = kkt_ratios.max(axis=0) > 1
        is_violator[working] = False
        violators = np.flatnonzero(is_violator)
        final_count = problem.count_final_fits(batch, violators, gradients) if is_exact else 0
        if final_count < len(batch):
            problem.discard_fits(working, batch[final_count:])
        yield final_count
        pending = pending[final_count:]
        if not pending.size:
            return
        kkt_ratio = kkt_ratios[min(final_count, len(batch) - 1) :].max(axis=0)
        if final_count:
            batch_size, round_count = min(problem.max_batch_size, 2 * batch_size), 0
            strength = strengths[pending[:batch_size][-1]]
            expected = _extrapolate_gradient(gradients, strengths[batch], strength)
            kkt_ratio = np.maximum(kkt_ratio, problem.compute_entry_strengths(expected) / strength)


def _extrapolate_gradient(gradients: Array, strengths: Array, next_strength: float) -> Array:
    """For least squares, the gradient is linear in the strength while the support is constant."""
    if len(strengths) == 1 or strengths[-1] == strengths[-2]:
        return gradients[-1]
    step = (next_strength - strengths[-1]) / (strengths[-1] - strengths[-2])
    return gradients[-1] + (gradients[-1] - gradients[-2]) * step


def _select_working_set(
    problem: WorkingSetProblem, kkt_ratio: Array, previous: Array, batch_size: int
) -> tuple[Array, bool]:
    """The next working set, and whether it has so many violators that it will change again."""
    is_working = problem.is_unpenalized | (problem.coef != 0)
    support_size, threshold = int(is_working.sum()), problem.screening_threshold
    capacity = problem.get_capacity(support_size) * (5 + batch_size) // 6
    is_working[previous[kkt_ratio[previous] > threshold]] = True
    candidates = np.flatnonzero((kkt_ratio > threshold) & ~is_working)
    will_change = np.count_nonzero(kkt_ratio[candidates] > 1) > max(support_size / 5, 30)
    if len(candidates) > capacity:
        candidates = candidates[np.argpartition(kkt_ratio[candidates], -capacity)[-capacity:]]
    is_working[candidates] = True
    if not is_working.any():
        is_working[problem.is_varying.argmax()] = True
    is_working |= problem.expand_to_groups(is_working)
    return np.flatnonzero(is_working), bool(will_change)
