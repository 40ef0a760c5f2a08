"""Mergeable summaries of one column, from which a formula learns levels, polynomials and knots."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dstev

from fastreg._io.labels import Labels, factorize_column, to_python_values
from fastreg._io.schema import Category
from fastreg._io.text_levels import is_blank
from fastreg._kernels.categorical import sum_by_label
from fastreg._kernels.expression import compute_jacobi_matrix
from fastreg._runtime.types import EPS, Array

MAX_BIN_COUNT = 2**16
_MAX_UNCOMPRESSED_VALUES = 1_000
_RANK_TOLERANCE = 1e-8  # a polynomial this much smaller than x is rounding error
_SIGN_BIT = np.uint64(2**63)


@dataclass(frozen=True)
class LevelWeights:
    """The total weight of each level of a categorical column."""

    weights: dict[Category, float]
    is_declared: bool

    @staticmethod
    def from_labels(labels: Labels, rows: Array | None, weights: Array | None) -> LevelWeights:
        levels = to_python_values(labels.levels)
        codes = labels.codes if rows is None else labels.codes[rows]
        totals = sum_by_label(codes, weights, len(levels))[1:].tolist()
        pairs = {x: total for x, total in zip(levels, totals, strict=True) if not is_blank(x)}
        return LevelWeights(pairs, labels.is_declared)

    def __add__(self, other: LevelWeights) -> LevelWeights:
        merged = self.weights | {x: w + self.weights.get(x, 0) for x, w in other.weights.items()}
        if (
            list(merged) != list(self.weights)
            and self._has_sorted_levels()
            and other._has_sorted_levels()
        ):
            merged = {level: merged[level] for level in _sort_levels(list(merged))}
        return LevelWeights(merged, self.is_declared or other.is_declared)

    def _has_sorted_levels(self) -> bool:
        return not self.is_declared or list(self.weights) == _sort_levels(list(self.weights))


def _sort_levels(levels: list[Category]) -> list[Category]:
    codes = factorize_column(np.fromiter(levels, object, len(levels)), "levels").codes
    return [levels[index] for index in np.argsort(codes)]


@dataclass(frozen=True)
class Quadrature:
    """Weighted values. Gaussian quadrature reduces them to ``size``, with the same moments up to
    degree 2·size − 1, so that it keeps the orthogonal polynomials below degree ``size``."""

    values: Array
    weights: Array | None
    size: int

    @property
    def total_weight(self) -> float:
        return float(len(self.values) if self.weights is None else self.weights.sum())

    def compute_recurrence(self) -> tuple[Array, Array]:
        """The Jacobi matrix's diagonal and subdiagonal: shorter if too few values are distinct."""
        origin, total = self.values[0], self.total_weight
        if self.weights is None:
            vector = np.full(len(self.values), total**-0.5)
        else:
            vector = np.sqrt(self.weights / total)
        alphas, betas = compute_jacobi_matrix(
            self.values - origin, vector, self.size, 4 * EPS * abs(origin), _RANK_TOLERANCE
        )
        spread = 0 if len(betas) else np.ptp(self.values)  # an overflow ends the recurrence
        if spread > 1e150 or 0 < spread < 1e-150:
            raise ValueError("X has values whose squares overflow or underflow. Rescale them.")
        return alphas + origin, betas

    def compress(self) -> Quadrature:
        if len(self.values) <= _MAX_UNCOMPRESSED_VALUES:
            return self
        alphas, betas = self.compute_recurrence()
        nodes, vectors, _ = dstev(alphas, betas if len(betas) else [0])
        return Quadrature(nodes, self.total_weight * vectors[0] ** 2, self.size)

    def __add__(self, other: Quadrature) -> Quadrature:
        parts = self.compress(), other.compress()
        weights = [np.ones(len(x.values)) if x.weights is None else x.weights for x in parts]
        values = np.concatenate([x.values for x in parts])
        return Quadrature(values, np.concatenate(weights), self.size)


class RankSearch(NamedTuple):
    """Order statistics, each known to be at a rank within the values whose keys have a prefix."""

    prefixes: Array
    ranks: Array
    shift: int
    """The number of low bits that the prefixes lack. At 0 the search is complete."""

    @property
    def values(self) -> Array:
        keys = self.prefixes
        return np.where(keys >= _SIGN_BIT, keys - _SIGN_BIT, ~keys).view(np.float64)


@dataclass(frozen=True)
class Histogram:
    """The range of some values, and the weight of each leading bit pattern among them.

    Exact quantiles in bounded memory are a radix selection: the first pass locates each in a bin,
    and later passes count only those bins, with more bits.
    """

    low: float
    high: float
    keys: Array
    """Sorted. Each is a value's bits, in an encoding that preserves order, less ``shift`` bits."""
    weights: Array
    shift: int

    @staticmethod
    def from_values(values: Array, weights: Array | None, search: RankSearch | None) -> Histogram:
        """Counts only the values that ``search`` has not excluded."""
        bits = (values + 0.0).view(np.uint64)  # adding 0.0 turns -0.0 into 0.0
        keys = np.where(bits < _SIGN_BIT, bits + _SIGN_BIT, ~bits)
        if search is not None:
            is_counted = np.isin(keys >> search.shift, search.prefixes)
            keys, weights = keys[is_counted], None if weights is None else weights[is_counted]
        if weights is None:
            keys, weights = np.sort(keys), np.ones(len(keys))
        else:
            order = np.argsort(keys)
            keys, weights = keys[order], weights[order]
        low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
        return _create_histogram(float(low), float(high), keys, weights, 0)

    def __add__(self, other: Histogram) -> Histogram:
        shift = max(self.shift, other.shift)
        keys = np.concatenate([x.keys >> (shift - x.shift) for x in (self, other)])
        order, weights = np.argsort(keys, stable=True), np.append(self.weights, other.weights)
        low, high = min(self.low, other.low), max(self.high, other.high)
        return _create_histogram(low, high, keys[order], weights[order], shift)

    def refine(self, search: RankSearch) -> RankSearch:
        totals = np.append(0, np.cumsum(self.weights))
        starts = np.searchsorted(self.keys >> (search.shift - self.shift), search.prefixes)
        ranks = totals[starts] + search.ranks
        bins = np.minimum(np.searchsorted(totals, ranks, "right"), len(self.keys)) - 1
        return RankSearch(self.keys[bins], ranks - totals[bins], self.shift)


def _create_histogram(
    low: float, high: float, keys: Array, weights: Array, shift: int
) -> Histogram:
    """From sorted keys, which lose as few bits as leave ``MAX_BIN_COUNT`` distinct."""
    if not len(keys):
        return Histogram(low, high, keys, weights, shift)
    differences, lost_bits = keys[1:] ^ keys[:-1], 0
    if len(keys) > MAX_BIN_COUNT:
        lost_bits = int(np.partition(differences, -MAX_BIN_COUNT)[-MAX_BIN_COUNT]).bit_length()
    starts = np.append(0, 1 + np.flatnonzero(differences >> lost_bits))
    keys, weights = keys[starts] >> lost_bits, np.add.reduceat(weights, starts)
    return Histogram(low, high, keys, weights, shift + lost_bits)
