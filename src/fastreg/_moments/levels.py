"""Moments whose size is linear in the levels of one categorical term.

The Gram matrix is an arrowhead: diagonal in the term's indicators, with a dense border. It is
stored as each level's weight and means of the other columns, and the R factor of the deviations
from those means, which is that of the diagonal block's Schur complement.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastreg._design.dense import DenseDesign
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._moments.scatter import GRAM_COPIES
from fastreg._moments.triangular import compute_r_factor, update_qr
from fastreg._runtime.matmul import matmul
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array

_COLUMN_FIELDS = ("origin", "offset", "precision")


@dataclass(eq=False, repr=False, kw_only=True)
class LevelMoments(Moments):
    """They have all the members of ``Moments``, and form the dense matrix only if one needs it."""

    products: Array = field(init=False)
    is_factored: bool = field(init=False, default=True)
    start: int
    """The term's first column."""
    level_weights: Array
    """Of each column of the term, and then of the reference level. Zero for one without rows."""
    level_means: Array
    """A row for each of those: the mean of ``other_columns``, less their ``origin``."""
    within: Array
    """The R factor of the rows of ``other_columns`` less their level's mean."""

    def __getattr__(self, name: str) -> Any:
        if name != "products":
            raise AttributeError(f"'Moments' object has no attribute {name!r}")
        self.products = self._compute_dense_factor()
        return self.products

    @property
    def level_columns(self) -> slice:
        return slice(self.start, self.start + len(self.level_weights) - 1)

    @cached_property
    def other_columns(self) -> Array:
        """The columns of [X y] outside the term."""
        return np.r_[: self.start, self.level_columns.stop : len(self.origin)]

    @property
    def other_count(self) -> int:
        """Of ``other_columns``, those in X."""
        return len(self.within) - self.n_targets

    @cached_property
    def squares(self) -> Array:
        weights, squares = self.level_weights, np.empty(len(self.origin))
        deviations = self.level_means - self.offset[self.other_columns]
        between = np.einsum("i,ij,ij->j", weights, deviations, deviations)
        squares[self.other_columns] = between + np.square(self.within).sum(axis=0)
        squares[self.level_columns] = weights[:-1] * (1 - weights[:-1] / weights.sum())
        return squares

    def update_means(self, other_origin: Array) -> LevelMoments:
        """Set ``origin`` and ``offset`` in place, from the levels and their means' origin."""
        fractions = self.level_weights / (self.level_weights.sum() or 1)
        self.origin = np.insert(other_origin, self.start, fractions[:-1])
        offset = np.einsum("i,ij", fractions, self.level_means)
        self.offset = np.insert(offset, self.start, np.zeros(len(fractions) - 1))
        return self

    def collapse_levels(self, weights: Array, level_values: Array | None = None) -> Moments:
        """The moments of ``other_columns``, in which the levels' means have these weights.

        ``level_values`` has a row for each level, whose columns are put first.
        """
        rows, others = np.flatnonzero(weights), self.other_columns
        values = np.empty((len(weights), 0)) if level_values is None else level_values
        means = np.hstack([values[rows], self.level_means[rows]])
        padding = values.shape[1], 0
        r_factor, offset = np.pad(self.within, padding), means[:1].sum(axis=0)
        if len(rows) > 1:
            design, schema = DenseDesign(means), Schema(len(offset))
            between = compute_factored_moments(Dataset(design, means[:, :0], weights[rows], schema))
            r_factor, offset = update_qr(r_factor, between.triangle), between.mean
        return Moments(
            self.n_samples,
            float(weights.sum()),
            np.pad(self.origin[others], padding),
            offset,
            r_factor,
            True,
            np.pad(self.precision[others], padding, "minimum"),
            self.n_targets,
            self.schema,
        )

    def _compute_dense_factor(self) -> Array:
        width, count = len(self.origin), len(self.level_weights)
        description = f"The Gram matrix of {width:,} columns"
        require_memory(GRAM_COPIES * width * width, description, "Use fewer columns or levels.")
        rows = np.zeros((count + len(self.within), width))
        rows[:count, self.level_columns] = np.eye(count, count - 1) - self.mean[self.level_columns]
        rows[:count, self.other_columns] = self.level_means - self.offset[self.other_columns]
        rows[:count] *= np.sqrt(self.level_weights)[:, None]
        rows[count:, self.other_columns] = self.within
        return compute_r_factor(rows)

    def to_dense(self) -> Moments:
        return Moments(**{x.name: getattr(self, x.name) for x in fields(Moments)})

    def select(self, columns: Array, targets: Array | None = None) -> Moments:
        columns, span = np.arange(self.n_columns)[columns], self.level_columns
        is_level = (span.start <= columns) & (columns < span.stop)
        levels = columns[is_level] - span.start
        dropped = np.delete(np.arange(len(self.level_weights)), levels)
        targets = np.arange(self.n_targets)[slice(None) if targets is None else targets]
        kept = np.concatenate([columns, self.n_columns + targets])
        others = self.other_columns.searchsorted(np.delete(kept, np.flatnonzero(is_level)))
        if not levels.size:
            count = len(others) - len(targets)
            return replace(
                self.collapse_levels(self.level_weights).select(others[:count], targets),
                log_weight_sum=self.log_weight_sum,
                is_weighted=self.is_weighted,
                n_dropped=self.n_dropped,
            )
        if np.count_nonzero(self.level_weights[dropped]) > 1 or (np.diff(columns) <= 0).any():
            return self.to_dense().select(columns, targets)
        levels = np.append(levels, dropped[self.level_weights[dropped].argmax()])
        return replace(
            self,
            **{name: getattr(self, name)[kept] for name in _COLUMN_FIELDS},
            n_targets=len(targets),
            start=int(is_level.argmax()),
            level_weights=self.level_weights[levels],
            level_means=self.level_means[np.ix_(levels, others)],
            within=compute_r_factor(self.within[:, others]),
        )

    def _insert_reference_level(self, position: int) -> Moments:
        return self.to_dense()._insert_reference_level(position)

    def add_predictor(self, coef: Array) -> LevelMoments:
        """With X @ coef added to the one target."""
        combination = np.append(np.delete(coef, self.level_columns), 1)
        origin, means, within = (
            np.array(part, order="K")
            for part in (self.origin[self.other_columns], self.level_means, self.within)
        )
        for part in origin, means, within:
            part[..., -1] = np.einsum("...j,j", part, combination)
        means[:-1, -1] += coef[self.level_columns]
        return replace(self, level_means=means, within=within).update_means(origin)

    def compute_combination_squares(self, combinations: Array) -> Array:
        """The centered sum of squares of each column of [X y] @ combinations."""
        effects, within = self._split_combinations(combinations)
        between = np.einsum("i,ij,ij->j", self.level_weights, effects, effects)
        return between + np.square(within).sum(axis=0)

    def multiply_scatter(self, combinations: Array) -> Array:
        """``scatter @ combinations``."""
        effects, within = self._split_combinations(combinations)
        sums = effects * self.level_weights[:, None]
        deviations = self.level_means - self.offset[self.other_columns]
        others = matmul(deviations.T, sums) + matmul(self.within.T, within)
        return np.insert(others, self.start, sums[:-1], axis=0)

    def _split_combinations(self, combinations: Array) -> tuple[Array, Array]:
        """Their centered means in each level, and their products with ``within``."""
        others, weights = combinations[self.other_columns], self.level_weights
        effects = matmul(self.level_means, others)
        effects[:-1] += combinations[self.level_columns]
        effects -= np.einsum("i,ij", weights, effects) / weights.sum()
        return effects, matmul(self.within, others)

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        if not (self.n_samples and other.n_samples):
            return super().__add__(other)
        if not isinstance(other, LevelMoments) or other.level_columns != self.level_columns:
            return self.to_dense() + other
        self._check_same_columns(other)
        # Chan's update, in each level that both have.
        origin, rows = self.origin[self.other_columns], np.flatnonzero(other.level_weights)
        weights, means = self.level_weights + other.level_weights, self.level_means.copy()
        fractions = (other.level_weights[rows] / weights[rows])[:, None]
        delta = other.level_means[rows] + (other.origin[self.other_columns] - origin) - means[rows]
        means[rows] += fractions * delta
        between = delta * np.sqrt(fractions * self.level_weights[rows, None])
        total_weight = self.total_weight + other.total_weight
        return replace(
            self,
            n_samples=self.n_samples + other.n_samples,
            total_weight=total_weight,
            precision=np.maximum(self.precision, other.precision),
            schema=self.schema.merge(self.total_weight / total_weight, other.schema),
            log_weight_sum=self.log_weight_sum + other.log_weight_sum,
            is_weighted=self.is_weighted or other.is_weighted,
            n_dropped=self.n_dropped + other.n_dropped,
            level_weights=weights,
            level_means=means,
            within=update_qr(self.within, other.within, between[fractions[:, 0] < 1]),
        ).update_means(origin)
