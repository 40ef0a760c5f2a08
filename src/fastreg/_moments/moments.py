"""Moments: the sufficient statistics of a linear model, merged by Chan's pairwise update."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg.blas import dgemm

from fastreg._io.categorical import Encoding
from fastreg._io.column_arguments import resolve_columns
from fastreg._io.dataset import Dataset
from fastreg._io.reader import Reader
from fastreg._io.schema import CategoricalFeature, Schema
from fastreg._moments.deflation import factor_scatter
from fastreg._moments.scatter import compute_scatter
from fastreg._moments.triangular import compute_pivoted_cholesky, compute_r_factor, update_qr
from fastreg._runtime.threads import limit_blas_threads
from fastreg._runtime.types import EPS, Array


@dataclass(eq=False, repr=False)
class Moments:
    """The total weight, means and centered cross-products of ``[X y]``.

    Make them with :meth:`from_data`, merge them with ``+`` or ``sum``, and fit a model to them
    with its ``fit_moments``. Their size depends on the columns alone.

    Attributes
    ----------
    n_samples : int
        The number of rows with positive weight.
    total_weight : float
        The sum of their weights.
    mean : ndarray
        The weighted mean of each column of ``[X y]``.
    cov : ndarray
        Their weighted covariance matrix, with divisor ``total_weight``.
    """

    n_samples: int
    total_weight: float
    origin: Array
    offset: Array
    """The mean is origin + offset. Separately, they keep digits that their sum would lose."""
    products: Array
    """The centered cross-products, or an upper triangular R with RᵀR equal to them."""
    is_factored: bool
    precision: Array
    """The relative rounding of each column's stored values."""
    n_targets: int
    schema: Schema
    log_weight_sum: float = 0.0
    is_weighted: bool = False
    n_dropped: int = 0

    @staticmethod
    def from_data(
        X: Any, y: Any = None, sample_weight: Any = None, *, missing: str = "raise"
    ) -> Moments:
        """Summarize rows, without copying them.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A categorical column has an indicator for each declared level but the first, which
            ``fit_moments`` puts back where a model needs it.
        y : array of shape (n_samples,) or (n_samples, n_targets), optional
            The targets. Like ``sample_weight``, they may be named as a column of X.
        sample_weight : array of shape (n_samples,), optional
            A row of zero weight is dropped.
        missing : {"raise", "drop"}
            What to do with rows that have missing values.
        """
        if missing not in ("raise", "drop"):
            raise ValueError(f"missing must be 'raise' or 'drop', not {missing!r}.")
        reader = Reader("Moments", missing, Encoding("all", is_batch=True))
        X, arguments = resolve_columns(X, {"y": y, "sample_weight": sample_weight}, None, True)
        return compute_factored_moments(reader.read_dataset(X, **arguments))

    @property
    def n_columns(self) -> int:
        """The columns of X, after any encoding."""
        return len(self.origin) - self.n_targets

    @cached_property
    def mean(self) -> Array:
        return self.origin + self.offset

    @property
    def cov(self) -> Array:
        return self.scatter / self.total_weight

    @cached_property
    def scatter(self) -> Array:
        """The centered cross-products."""
        if not self.is_factored:
            return self.products
        with limit_blas_threads(len(self.origin) ** 3):
            return dgemm(1.0, self.products, self.products, trans_a=True).T

    @cached_property
    def triangle(self) -> Array:
        """R with RᵀR = scatter. It is as accurate as QR only if ``is_factored``."""
        if self.is_factored:
            return self.products
        return compute_r_factor(compute_pivoted_cholesky(self.products, len(self.origin) * EPS)[0])

    @cached_property
    def squares(self) -> Array:
        """The diagonal of ``scatter``."""
        if self.is_factored:
            return np.einsum("ij,ij->j", self.products, self.products)
        return self.products.diagonal()

    def gram(self, centred: bool) -> Array:
        """The cross-products about the mean, or about zero."""
        if centred:
            return self.scatter
        return self.scatter + self.total_weight * np.outer(self.mean, self.mean)

    def root(self, centred: bool) -> Array:
        """An upper triangular R with RᵀR = ``gram(centred)``."""
        if centred:
            return self.triangle
        return update_qr(self.triangle, np.sqrt(self.total_weight) * self.mean[None])

    def select(self, columns: Array, targets: Array | None = None) -> Moments:
        """The moments of some columns of X, with some of the targets or all."""
        # Indexing a range resolves masks and negative indices, and checks the bounds.
        columns = np.arange(self.n_columns)[columns]
        targets = np.arange(self.n_targets)[slice(None) if targets is None else targets]
        kept = np.concatenate([columns, self.n_columns + targets])
        products = self.products[:, kept]
        return replace(
            self,
            origin=self.origin[kept],
            offset=self.offset[kept],
            products=compute_r_factor(products) if self.is_factored else products[kept],
            precision=self.precision[kept],
            n_targets=len(targets),
        )

    def select_design(self, schema: Schema, columns: Array) -> Moments:
        """The moments of some columns of X, which ``schema`` describes."""
        return replace(self.select(columns), schema=schema)

    def encoded(self, factors: tuple[CategoricalFeature, ...]) -> Moments:
        """With the indicators of ``factors``, which have all the levels that these rows have."""
        moments = self
        for position, (own, requested) in enumerate(
            zip(self.schema.categoricals, factors, strict=True)
        ):
            if own.drops_first and own.levels[0] in requested.encoded_levels:
                moments = moments._insert_reference_level(position)
        schema = moments.schema
        input_indices = schema.input_indices
        is_kept, relabeled = np.ones(len(input_indices), bool), []
        for own, requested in zip(schema.categoricals, factors, strict=True):
            levels, fractions = set(requested.encoded_levels), own.level_fractions
            is_kept[input_indices == own.column] = [x in levels for x in own.encoded_levels]
            relabeled.append(
                replace(requested, fractions=tuple(fractions[x] for x in requested.levels))
            )
        if not is_kept.all():
            moments = moments.select(np.flatnonzero(is_kept))
        return replace(moments, schema=replace(schema, categoricals=tuple(relabeled)))

    def _insert_reference_level(self, position: int) -> Moments:
        """Insert the indicator of a factor's reference level, which is 1 minus the others."""
        factors = list(self.schema.categoricals)
        factors[position] = replace(factors[position], drops_first=False)
        others = np.flatnonzero(self.schema.input_indices == factors[position].column)
        index, r_factor = others[0], self.triangle
        first = -r_factor[:, others].sum(axis=1)
        return replace(
            self,
            origin=np.insert(self.origin, index, 1 - self.origin[others].sum()),
            offset=np.insert(self.offset, index, -self.offset[others].sum()),
            products=compute_r_factor(np.insert(r_factor, index, first, axis=1)),
            is_factored=True,
            precision=np.insert(self.precision, index, EPS),
            schema=replace(self.schema, categoricals=tuple(factors)),
        )

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        n_dropped = self.n_dropped + other.n_dropped
        # Updating the mean that has more weight keeps the offset small.
        larger, smaller = (
            (self, other) if self.total_weight >= other.total_weight else (other, self)
        )
        if not smaller.n_samples:
            return replace(larger, n_dropped=n_dropped)
        self._check_same_columns(other)
        total = larger.total_weight + smaller.total_weight
        fraction = smaller.total_weight / total
        delta = (smaller.origin - larger.origin) + (smaller.offset - larger.offset)
        between = delta * (larger.total_weight * fraction) ** 0.5
        is_factored = larger.is_factored or smaller.is_factored
        if is_factored:
            rows = np.concatenate([smaller.triangle, between[None]])
            products = update_qr(larger.triangle, rows)
        else:
            products = np.outer(between, between)
            products += larger.products
            products += smaller.products
        offset = larger.offset + fraction * delta
        origin = larger.origin + offset
        return Moments(
            self.n_samples + other.n_samples,
            total,
            origin,
            offset - (origin - larger.origin),
            products,
            is_factored,
            np.maximum(self.precision, other.precision),
            self.n_targets,
            self.schema.merge(self.total_weight / total, other.schema),
            self.log_weight_sum + other.log_weight_sum,
            self.is_weighted or other.is_weighted,
            n_dropped,
        )

    def __radd__(self, other: object) -> Moments:
        """Lets ``sum`` start from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def _check_same_columns(self, other: Moments) -> None:
        if self.schema is not other.schema and self.schema.is_labeled and other.schema.is_labeled:
            for column, other_column in zip(
                self.schema.column_descriptions, other.schema.column_descriptions, strict=False
            ):
                if column != other_column:
                    raise ValueError(
                        f"Moments cannot merge: one has {column} where the other has "
                        f"{other_column}. Give every part the same columns in order, with the "
                        "same declared levels."
                    )
        targets, others = self.schema.target_names, other.schema.target_names
        if targets and others and targets != others:
            raise ValueError(f"Moments of the targets {targets} cannot merge with {others}.")
        if (self.n_columns, self.n_targets) != (other.n_columns, other.n_targets):
            raise ValueError(
                f"Moments of {self.n_columns} columns and {self.n_targets} targets cannot merge "
                f"with moments of {other.n_columns} and {other.n_targets}."
            )

    def __repr__(self) -> str:
        return (
            f"Moments(n_samples={self.n_samples}, n_columns={self.n_columns}, "
            f"n_targets={self.n_targets})"
        )


def create_moments(
    data: Dataset, origin: Array, offset: Array, products: Array, is_factored: bool
) -> Moments:
    _, total_weight, log_weight_sum = data.weight_summary
    return Moments(
        data.n_rows,
        total_weight,
        origin,
        offset,
        products,
        is_factored,
        np.full(len(origin), data.joined.precision),
        data.y.shape[1],
        data.schema,
        log_weight_sum,
        data.weights is not None,
        data.n_dropped,
    )


def create_empty_moments(data: Dataset) -> Moments:
    """The moments of none of the dataset's rows."""
    m = data.joined.shape[1]
    empty = data.take(slice(0)) if data.n_rows else data
    return create_moments(empty, np.zeros(m), np.zeros(m), np.zeros((m, m)), is_factored=True)


def compute_factored_moments(data: Dataset) -> Moments:
    """The moments of any number of rows, as accurate as QR: a fit to them needs no data."""
    if not data.n_rows:
        return create_empty_moments(data)
    return create_moments(data, *factor_scatter(compute_scatter(data), data))
