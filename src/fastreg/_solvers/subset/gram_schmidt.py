"""Gram-Schmidt QR on the rows, for data whose moments would cost more than the search.

X is neither copied nor made dense. One pass over X gives a new basis vector's products with every
column. A pass is memory-bound, so it also precomputes the products of the best few candidates.
"""

import numpy as np
from scipy.linalg.blas import dtrsm

from fastreg._design.layout import to_column_major
from fastreg._io.dataset import Dataset
from fastreg._kernels.subset_qr import HouseholderQR
from fastreg._runtime.matmul import matmul
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import raise_if_cancelled
from fastreg._runtime.types import Array

_CANCELLATION_RATIO = 1e-7  # a sum of squares that falls by this factor is recomputed
_CANDIDATE = -1
_MAX_LOOKAHEAD = 12  # vectors whose products cost little more than reading X does
_MIN_NORM_RATIO = 0.1  # a residual whose norm falls by this factor has its products recomputed


class GramSchmidtQR:
    """Has the methods of ``HouseholderQR``, on the columns of √w·([X y] − origin) / scale."""

    n_reflections = 0

    def __init__(
        self, data: Dataset, origin: Array, scale: Array, rounding: Array, starts: Array
    ) -> None:
        self._design, self._origin, self._scale = to_column_major(data.X), origin, scale
        self._rounding, self._starts = rounding, starts
        self._sqrt_weights = 1.0 if data.weights is None else np.sqrt(data.weights)
        z = (data.y[:, 0] - origin[-1]) * self._sqrt_weights / scale[-1]
        widths = np.diff(starts)
        self._categorical_groups = np.flatnonzero(widths > 1).tolist()
        self._group_of = np.repeat(np.arange(len(widths)), widths)
        self._is_single = widths[self._group_of] == 1
        self._entry_rank = np.where(rounding < 1, _CANDIDATE, 0)
        self._q, self._r = np.empty((0, data.n_rows)), np.empty((0, 0))
        self._basis: list[int] = []
        # At each rank: y's residual; each column's unexplained sum of squares, its product with
        # that residual, and the sum of squares below which those have lost accuracy.
        self._residuals = [z]
        ones = np.ones(len(rounding))
        self._loadings: list[Array] = []  # each basis vector's products with the columns
        # For some candidates: the rank at the last pass, and their residuals' norms and products.
        self._lookahead: dict[int, tuple[int, float, Array]] = {}
        self._lookahead_count = _MAX_LOOKAHEAD if data.X.access == "blocks" else 1
        self._sums = [
            np.array([ones, self._multiply_columns(z[None])[0], _CANCELLATION_RATIO * ones])
        ]

    @property
    def rank(self) -> int:
        return len(self._basis)

    @property
    def basis(self) -> Array:
        return np.array(self._basis, np.intp)

    def truncate(self, rank: int) -> None:
        del self._basis[rank:], self._residuals[rank + 1 :], self._sums[rank + 1 :]
        del self._loadings[rank:]
        self._lookahead = {j: entry for j, entry in self._lookahead.items() if entry[0] <= rank}
        self._entry_rank[self._entry_rank > rank] = _CANDIDATE

    def add_group(self, group: int) -> None:
        for j in range(*self._starts[group : group + 2]):
            if self._entry_rank[j] != _CANDIDATE:
                continue
            k = self._entry_rank[j] = self.rank
            (projection,), (residual,), (threshold,) = self._orthogonalize(np.array([j]))
            norm = np.sqrt(np.square(residual).sum())
            if norm <= threshold:
                continue
            self._ensure_capacity()
            loadings = self._compute_loadings(j, projection, residual, norm) / norm
            self._loadings.append(loadings)
            q = self._q[k] = residual / norm
            self._r[:k, k], self._r[k, k] = projection, norm
            self._basis.append(j)
            self._entry_rank[j] = k + 1
            effect = np.einsum("i,i", q, self._residuals[k])
            self._residuals.append(self._residuals[k] - effect * q)
            self._sums.append(self._sums[k].copy())
            self._sums[-1][0] -= loadings * loadings
            self._sums[-1][1] -= effect * loadings

    def find_best_group(
        self,
        rss: float,
        sign: int,
        log_penalty: float,
        additive_penalty: float,
        max_added_rank: int,
        is_allowed: Array | None = None,
    ) -> int:
        """Only for ``sign`` 1."""
        groups, gains = self._categorical_groups, self._compute_gains()
        if is_allowed is not None:
            groups = [group for group in groups if is_allowed[group]]
            gains[~is_allowed[self._group_of]] = -1
        trials = [(group, *self._evaluate_group(group)) for group in groups]
        candidates = [
            (group, gain, int(is_independent.sum())) for group, gain, is_independent in trials
        ]
        if gains.max() >= 0:
            candidates.append((int(self._group_of[gains.argmax()]), gains.max(), 1))
        scores = [
            (max(0, rss - gain) * np.exp(log_penalty * added) + additive_penalty * added, group)
            for group, gain, added in candidates
            if 0 < added <= max_added_rank
        ]
        return min(scores)[1] if scores else -1

    def find_independent_columns(self) -> Array:
        is_independent = self._find_candidates()
        for group in self._categorical_groups:
            is_independent[slice(*self._starts[group : group + 2])] = self._evaluate_group(group)[1]
        return is_independent

    def get_rss(self) -> float:
        return float(np.square(self._residuals[-1]).sum())

    def get_r_factor(self, first: int) -> Array:
        k = self.rank
        effects = np.einsum("ki,i", self._q[first:k], self._residuals[first])
        return np.column_stack([self._r[first:k, first:k], effects])

    def _multiply_columns(self, vectors: Array) -> Array:
        raise_if_cancelled()
        values = np.multiply(vectors, self._sqrt_weights, order="C")
        design, origin = self._design, self._origin[:-1]
        if design.access == "blocks":  # transposed_dot packs for BLAS, which is slow for a wide X
            products = design.reduce_columns(
                lambda sums, *rows: sums.compute_products(values, *rows), len(values), origin
            )
        else:
            products = design.transposed_dot(values.T, origin).T
        return np.divide(products, self._scale[:-1], order="C")

    def _compute_loadings(
        self, column: int, projection: Array, residual: Array, norm: float
    ) -> Array:
        """The products of a column's residual with all the columns."""
        rank, cached_norm, products = self._lookahead.pop(column, (0, np.inf, residual))
        if norm >= _MIN_NORM_RATIO * cached_norm:
            for weight, loadings in zip(projection[rank:], self._loadings[rank:], strict=True):
                products -= weight * loadings
            return products
        if self._lookahead_count == 1:
            return self._multiply_columns(residual[None])[0]
        # Unused candidates, as among correlated columns, reduce the next lookahead.
        if self._lookahead:
            self._lookahead_count = min(
                _MAX_LOOKAHEAD, max(3, 3 * (self._lookahead_count - len(self._lookahead)))
            )
        gains = self._compute_gains()
        count = min(self._lookahead_count - 1, len(gains) - 1)
        best = np.argpartition(-gains, count)[:count]
        best = best[gains[best] > 0]
        residuals = self._orthogonalize(best)[1] if best.size else np.empty((0, len(residual)))
        products, *others = self._multiply_columns(np.vstack([residual, residuals]))
        norms = np.linalg.norm(residuals, axis=1)
        self._lookahead = {j: (self.rank, norms[i], others[i]) for i, j in enumerate(best.tolist())}
        return products

    def _compute_gains(self) -> Array:
        """What each one-column group would explain, or -1 if it cannot be added."""
        is_candidate = self._find_candidates()
        squares, products, _ = self._sums[-1]
        return np.divide(products**2, squares, np.full(len(squares), -1.0), where=is_candidate)

    def _orthogonalize(self, columns: Array) -> tuple[Array, Array, Array]:
        """A row for each column: its projection, its residual and that residual's rounding."""
        rows, q = self._design.select_columns(columns).rows, self._q[: self.rank]
        residuals = rows.read(0, rows.n_rows, self._origin[columns]).T
        residuals *= self._sqrt_weights / self._scale[columns, None]
        projections = np.zeros((len(columns), self.rank))
        for _ in range(2):  # reorthogonalization removes the first pass's rounding error
            part = matmul(q, residuals.T).T
            residuals -= matmul(part, q)
            projections += part
        coefs = dtrsm(1.0, self._r[: len(q), : len(q)], projections.T) if len(q) else projections.T
        inherited = np.einsum("k,kj", self._rounding[self._basis], np.abs(coefs))
        return projections, residuals, self._rounding[columns] + inherited

    def _find_candidates(self) -> Array:
        """A mask of the one-column groups that can be added. Recomputes inaccurate sums."""
        squares, products, floors = self._sums[-1]
        is_candidate = self._is_single & (self._entry_rank == _CANDIDATE)
        stale = np.flatnonzero(is_candidate & (squares < floors))
        step = 1 + 1_000_000 // self._design.shape[0]
        for first in range(0, len(stale), step):
            raise_if_cancelled()
            columns = stale[first : first + step]
            _, residuals, threshold = self._orthogonalize(columns)
            squares[columns] = np.square(residuals).sum(axis=1)
            products[columns] = np.einsum("ji,i", residuals, self._residuals[-1])
            floors[columns] = _CANCELLATION_RATIO * squares[columns]
            dependent = columns[squares[columns] <= threshold**2]
            self._entry_rank[dependent], is_candidate[dependent] = self.rank, False
        return is_candidate

    def _evaluate_group(self, group: int) -> tuple[float, Array]:
        """What the group would explain, and which of its columns would add to the rank."""
        columns = np.arange(*self._starts[group : group + 2])
        is_independent = np.zeros(len(columns), bool)
        if (self._entry_rank[columns] != _CANDIDATE).all():
            return 0.0, is_independent
        _, residuals, threshold = self._orthogonalize(columns)
        matrix, starts = np.vstack([residuals, self._residuals[-1]]).T, np.array([0, len(columns)])
        trial = HouseholderQR(matrix, 1.0, threshold, starts, raise_if_cancelled)
        trial.add_group(0)
        is_independent[trial.basis] = True
        return trial.compute_explained(0), is_independent

    def _ensure_capacity(self) -> None:
        if self.rank < len(self._q):
            return
        (n, p), growth = self._design.shape, max(16, self.rank)
        operation = f"A search to {self.rank + growth:,} of {p:,} columns"
        require_memory((self.rank + growth) * (2 * n + 5 * p), operation, "Set max_features.")
        self._q, self._r = np.pad(self._q, ((0, growth), (0, 0))), np.pad(self._r, (0, growth))
