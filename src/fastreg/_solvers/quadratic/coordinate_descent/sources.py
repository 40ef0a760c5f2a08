"""For each storage of the data: the loss on a working set, and the gradient in all columns."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from fastreg._design.base import MIN_RETAINED_FRACTION
from fastreg._design.sparse import SparseDesign
from fastreg._io.dataset import Dataset
from fastreg._kernels.column_subset import copy_columns
from fastreg._kernels.coordinate_descent.loss import DenseLoss, GramLoss, Loss, SparseLoss
from fastreg._kernels.staging import allocate_aligned
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import (
    parallel_map,
    parallel_ranges,
    partition_range,
    raise_if_cancelled,
)
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import (
    MAX_LOOSE_SCREENING_ROWS,
    MIN_ROWS_PER_CACHED_GRAM_COLUMN,
)
from fastreg._solvers.quadratic.coordinate_descent.problem import TargetProblem

_CHUNK_VALUE_COUNT = 500_000
_MIN_CACHE_VALUE_COUNT = 4_000_000
_VALUES_PER_CACHE_LINE = 8
_GRAM_BLOCK_SIZE = 96  # columns whose products with as many others are one thread's task


def drop_zero_weight_rows(data: Dataset) -> Dataset:
    """Cross-validation holds out rows by setting their weights to zero."""
    if data.weights is None or data.weights.all():
        return data
    return data.take(np.flatnonzero(data.weights))


class LossSource(ABC):
    problem: TargetProblem
    max_batch_size = 1
    """See ``WorkingSetProblem``, as for ``screening_threshold``."""
    screening_threshold = 0.8

    @abstractmethod
    def create_loss(self, working: Array) -> Loss:
        """The loss on some columns, in increasing order."""

    @abstractmethod
    def compute_negative_gradients(self, coefs: Array, working: Array) -> Array:
        """In all columns, for each row of ``coefs`` on the columns of the last loss."""

    @abstractmethod
    def select_moments(self, columns: Array) -> Moments:
        """Of some columns and no target, factored if the rows are available."""

    def compute_negative_gradient(self, coef: Array) -> Array:
        """In all columns, at ``coef`` of shape (p,)."""
        support = np.flatnonzero(coef)
        if not support.size:
            return self.problem.covariance
        self.create_loss(support)
        return self.compute_negative_gradients(coef[None, support], support)[0]


def _create_gram_loss(moments: Moments, problem: TargetProblem, slots: Array, target: int) -> Loss:
    gram, p = moments.gram(problem.fit_intercept), moments.n_columns
    rhs = np.ascontiguousarray(gram[p + target, :p])
    return GramLoss(gram, rhs, 1 / moments.total_weight, slots)


def _pad_length(n_rows: int) -> int:
    """An odd number of cache lines, which spreads columns over all the cache's sets."""
    return (-(-n_rows // _VALUES_PER_CACHE_LINE) | 1) * _VALUES_PER_CACHE_LINE


class MomentSource(LossSource):
    """Uses the whole Gram matrix."""

    def __init__(self, moments: Moments, problem: TargetProblem) -> None:
        self.moments, self.problem, self.slots = moments, problem, np.arange(moments.n_columns)

    def create_loss(self, working: Array) -> Loss:
        return _create_gram_loss(self.moments, self.problem, self.slots, self.problem.target)

    def compute_negative_gradients(self, coefs: Array, working: Array) -> Array:
        return self.create_loss(working).compute_states(coefs, working) / self.moments.total_weight

    def select_moments(self, columns: Array) -> Moments:
        return self.moments.select(columns, np.arange(0))

    def create_factor_loss(self) -> Loss:
        """The loss on the rows of the moments' triangular factor."""
        r_factor = self.moments.root(self.problem.fit_intercept)
        columns = np.zeros((r_factor.shape[1], _pad_length(len(r_factor))))
        columns[:, : len(r_factor)] = r_factor.T / self.moments.total_weight**0.5
        return DenseLoss(columns, self.slots, columns[len(self.slots) + self.problem.target])


class LevelSource(MomentSource):
    """Forms the Gram matrix of only the working set."""

    moments: LevelMoments

    def create_loss(self, working: Array) -> Loss:
        slots = np.zeros_like(self.slots)
        slots[working] = np.arange(len(working))
        selected = self.moments.select(working)
        return _create_gram_loss(selected, self.problem, slots, self.problem.target)

    def compute_negative_gradient(self, coef: Array) -> Array:
        return self.compute_negative_gradients(coef[None], self.slots)[0]

    def compute_negative_gradients(self, coefs: Array, working: Array) -> Array:
        moments, p = self.moments, len(self.slots)
        combinations = np.zeros((len(moments.mean), len(coefs)))
        combinations[working], combinations[p + self.problem.target] = -coefs.T, 1
        gradients = moments.multiply_scatter(combinations)[:p].T / moments.total_weight
        if not self.problem.fit_intercept:
            gradients += np.outer(np.einsum("j,jk", moments.mean, combinations), moments.mean[:p])
        return np.ascontiguousarray(gradients)


class RowSource(LossSource):
    def __init__(self, data: Dataset, problem: TargetProblem) -> None:
        self.data, self.problem, self.origin = data, problem, problem.origin
        self.y, self.total_weight = data.y[:, problem.target], problem.columns.total_weight

    def select_moments(self, columns: Array) -> Moments:
        X, y = self.data.X.select_columns(columns), self.data.y[:, :0]
        return compute_factored_moments(drop_zero_weight_rows(replace(self.data, X=X, y=y)))

    def _normalize_weights(self) -> Array:
        weights = np.ones(self.data.n_rows) if self.data.weights is None else self.data.weights
        return weights / self.total_weight


class TallSource(RowSource):
    """Accumulates the Gram matrix of each working set from the rows, without a copy."""

    screening_threshold = 0.95

    def create_loss(self, working: Array) -> Loss:
        selected = replace(self.data, X=self.data.X.select_columns(working), y=self.y[:, None])
        slots = np.zeros(len(self.origin), np.intp)
        slots[working] = np.arange(len(working))
        moments = accumulate_moments(drop_zero_weight_rows(selected))
        return _create_gram_loss(moments, self.problem, slots, target=0)

    def compute_negative_gradients(self, coefs: Array, working: Array) -> Array:
        X, weights = self.data.X, self.data.weights
        is_used = coefs.any(axis=0) | (working == working[0])
        used, coef = working[is_used], coefs.T[is_used]
        chunk_size = max(1024, _CHUNK_VALUE_COUNT // X.shape[1])

        def sum_range(row_range: tuple[int, int]) -> Array:
            # A chunk is read twice, the second time from the cache.
            total = np.zeros((len(coefs), X.shape[1]))
            for start in range(*row_range, chunk_size):
                rows = slice(start, min(start + chunk_size, row_range[1]))
                chunk = X.take(rows)
                fitted = chunk.select_columns(used).dot(coef, self.origin[used]).T
                residuals = np.subtract(self.y[rows] - self.problem.y_origin, fitted, order="C")
                if weights is not None:
                    residuals *= weights[rows]
                total += chunk.transposed_dot(residuals.T, self.origin).T
            return total

        partial_sums = parallel_map(sum_range, partition_range(X.shape[0], X.row_work))
        return np.sum(partial_sums, axis=0) / self.total_weight


class WideSource(RowSource):
    """Caches centered, weighted working columns and, while they are few, their Gram matrix."""

    max_batch_size = 8

    def __init__(self, data: Dataset, problem: TargetProblem) -> None:
        super().__init__(data, problem)
        n, p = data.X.shape
        self.sqrt_weights = np.sqrt(self._normalize_weights())
        self.scaled_y = np.zeros(_pad_length(n))
        self.scaled_y[:n] = (self.y - problem.y_origin) * self.sqrt_weights
        self.cache = np.empty((0, len(self.scaled_y)))
        self.slots = np.full(p, -1, np.intp)
        self.n_slots = 0
        """The slots from this one on have never been assigned."""
        self.gram: Array | None = np.empty((0, 0))
        self.screening_threshold = 0.95 if n > MAX_LOOSE_SCREENING_ROWS else 0.8

    def create_loss(self, working: Array) -> Loss:
        is_cached = self.slots[working] >= 0
        cached, new = working[is_cached], working[~is_cached]
        if len(working) * MIN_ROWS_PER_CACHED_GRAM_COLUMN > self.data.n_rows:
            self.gram = None
        if new.size:
            self._assign_slots(cached, new)
            self._cache_columns(new)
        self.dense_loss = DenseLoss(self.cache, self.slots, self.scaled_y)
        if self.gram is None:
            return self.dense_loss
        if new.size:
            self.gram = self._extend_gram(self.gram, np.concatenate([cached, new]), len(cached))
        rhs = np.zeros(self.n_slots)
        rhs[self.slots[working]] = self.problem.covariance[working]
        return GramLoss(self.gram[: self.n_slots, : self.n_slots], rhs, 1, self.slots)

    def _assign_slots(self, cached: Array, new: Array) -> None:
        """Reuse the slots of evicted columns before unused ones."""
        occupied, slot_count = self.slots[cached], max(self.n_slots, len(cached) + len(new))
        if slot_count > len(self.cache):
            n, p = self.data.X.shape
            require_memory(
                2 * slot_count * n, f"A copy of {slot_count:,} columns", "Use a larger alpha."
            )
            # Pages that are never written take no memory.
            capacity = min(p, max(2 * slot_count, _MIN_CACHE_VALUE_COUNT // n))
            cache, self.cache = (
                self.cache,
                allocate_aligned(capacity * len(self.scaled_y)).reshape(capacity, -1),
            )
            self.cache[: self.n_slots] = cache[: self.n_slots]
        self.n_slots = slot_count
        self.slots[:] = -1
        self.slots[cached] = occupied
        self.slots[new] = np.delete(np.arange(slot_count), occupied)[: len(new)]

    def _cache_columns(self, new: Array) -> None:
        selected, slots = self.data.X.select_columns(new), self.slots[new]
        arrays = selected.rows, self.origin[new], self.sqrt_weights, slots, self.cache
        parallel_ranges(partial(copy_columns, *arrays), self.data.n_rows, selected.row_work)
        self.cache[slots, self.data.n_rows :] = 0

    def _extend_gram(self, gram: Array, columns: Array, cached_count: int) -> Array:
        """The matrix, or a larger one, with the products of the uncached columns."""
        count = len(columns)
        if self.n_slots > len(gram):
            old, gram = gram, np.zeros((_pad_length(self.n_slots * 5 // 4),) * 2)
            gram[: len(old), : len(old)] = old
        block_size = _GRAM_BLOCK_SIZE if count > 2 * _GRAM_BLOCK_SIZE else _GRAM_BLOCK_SIZE // 2
        blocks = [
            (start, min(start + block_size, count), first, min(first + block_size, count))
            for first in range(cached_count, count, block_size)
            for start in range(0, min(first + block_size, count), block_size)
        ]

        def fill_block(block: tuple[int, int, int, int]) -> None:
            raise_if_cancelled()
            self.dense_loss.fill_gram(columns, gram, *block)

        if len(partition_range(self.data.n_rows, (count**2 - cached_count**2) / 2)) > 1:
            parallel_map(fill_block, blocks)
        else:
            for block in blocks:
                fill_block(block)
        return gram

    def compute_negative_gradients(self, coefs: Array, working: Array) -> Array:
        residuals = self.dense_loss.compute_states(coefs, working)[:, : self.data.n_rows]
        return self.data.X.transposed_dot((residuals * self.sqrt_weights).T, self.origin).T


class SparseSource(RowSource):
    """Works on a CSC matrix in place, and centers it implicitly."""

    def __init__(self, data: Dataset, problem: TargetProblem) -> None:
        super().__init__(data, problem)
        self.matrix, self.row_weights = data.X.to_matrix(), self._normalize_weights()
        y, variance = self.y - problem.y_origin, problem.columns.variance
        if problem.fit_intercept:
            y -= (y * self.row_weights).sum()  # the rounding error of the mean
        self.weighted_y = y * self.row_weights
        # Implicit centering would cancel in a column far from zero. Such a column is dense anyway.
        is_off_center = (variance < MIN_RETAINED_FRACTION * self.origin**2) & problem.is_varying
        if is_off_center.any():
            shift = sparse.csc_array((self.origin * is_off_center)[None])
            self.matrix = self.matrix - sparse.csc_array(np.ones((data.n_rows, 1))) @ shift
            self.origin = self.origin.copy()
            self.origin[is_off_center] = self.row_weights @ self.matrix[:, is_off_center]

    def create_loss(self, working: Array) -> Loss:
        indptr = self.matrix.indptr
        size = float(np.mean(indptr[working + 1] - indptr[working]))
        self.loss = SparseLoss(self.matrix, self.origin, self.row_weights, self.weighted_y, size)
        return self.loss

    def compute_negative_gradients(self, coefs: Array, working: Array) -> Array:
        residuals = self.loss.compute_states(coefs, working)
        residuals += np.outer(np.einsum("kj,j", coefs, self.origin[working]), self.row_weights)
        return SparseDesign(self.matrix).transposed_dot(residuals.T, self.origin).T
