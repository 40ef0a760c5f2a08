"""Transformers that expand X in a polynomial, radial or spline basis."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import TransformerMixin

from fastreg._design.base import Design
from fastreg._design.basis.base import Basis
from fastreg._design.basis.splines import SplineExpansion
from fastreg._estimators.base import Fitted
from fastreg._estimators.basis_parameters import (
    BasisMixin,
    PolynomialMixin,
    RBFMixin,
    get_rbf_attributes,
)
from fastreg._estimators.concurrency import snapshot_transformer_methods
from fastreg._estimators.parameters import Rule, create_integer_rule
from fastreg._io.basis import expand_design, has_sparse_inputs, split_numeric_and_categorical
from fastreg._io.dataset import Dataset
from fastreg._io.formula.expressions import MAX_DEGREE, MAX_SPLINE_COLUMNS, parse_expression
from fastreg._io.formula.learning import learn_column_knots
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array

_MAX_DIGITS = 308  # of a float64


@snapshot_transformer_methods
class BasisTransformer(TransformerMixin, BasisMixin):
    _requires_target = False

    def _fit_basis(self, data: Dataset) -> tuple[Basis, Fitted]:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the basis.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : ignored
            Present for pipelines.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's weight in whatever is learned. A row of zero weight is dropped.
        """
        if isinstance(y, str):  # the target's column is not a predictor
            X, _ = self._resolve_columns(X, None, y=y)
        data = self._read_training_data(X, None, sample_weight)
        with use_threads(self.n_jobs):
            basis, fitted = self._fit_basis(data)
        return self._set_fitted(data.schema, data.n_dropped, fitted | {"_basis": basis})

    def transform(self, X: Any) -> Array:
        """A dense matrix of the basis functions, then an indicator for each level of a category.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A frame's columns are matched by name.
        """
        return self._apply_to_complete_rows(X, self._expand_design)

    def _expand_design(self, design: Design) -> Array:
        return expand_design(design, self._schema, self._basis).to_dense()

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The name of each column that ``transform`` gives.

        Parameters
        ----------
        input_features : list of str, optional
            The names of the columns of X, for an X that had none.
        """
        self._check_is_fitted()
        schema = self._schema
        if input_features is not None:
            names = tuple(map(str, input_features))
            if schema.names not in (None, names):
                raise ValueError("input_features is not equal to feature_names_in_.")
            if len(names) != schema.n_features:
                raise ValueError(
                    f"input_features should have length equal to the number of features, "
                    f"{schema.n_features}, not {len(names)}."
                )
            schema = replace(schema, names=names)
        return self._get_expanded_names(schema)


@snapshot_transformer_methods
class PolynomialBasis(PolynomialMixin, BasisTransformer):
    """The powers and products of the columns, up to a degree, without a constant.

    Raw powers can be nearly dependent. :class:`PolynomialRegression` avoids them, and never forms
    the matrix.

    Parameters
    ----------
    degree : int
        The highest total power of a term.
    interactions : bool or "only"
        Whether there are products of different columns. With "only" there are no powers.
    missing : {"raise", "drop"}
        What to do with rows that have missing values. With "drop" they transform to NaN: in a
        sparse X, only the terms that they are part of do.
    unknown : {"raise", "mean"}
        How to encode a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.

    Attributes
    ----------
    powers_ : ndarray of shape (n_terms, n_numeric_features)
        The power of each numeric column in each term.
    """

    def __init__(
        self,
        degree: int = 2,
        *,
        interactions: bool | str = True,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self.degree = degree
        self.interactions = interactions
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs

    def _fit_basis(self, data: Dataset) -> tuple[Basis, Fitted]:
        split_numeric_and_categorical(data.X, data.schema)
        basis = self._create_raw_basis(data.schema, checks_memory=not has_sparse_inputs(data))
        data.check_finite()
        return basis, {}

    def transform(self, X: Any) -> Any:
        """The terms, then an indicator for each level of a category.

        A sparse X gives a CSR matrix, and any other a dense one. Terms that overflow are an error.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A frame's columns are matched by name.
        """
        if not sparse.issparse(X):
            return super().transform(X)
        design = self._read_features(X)
        with use_threads(self.n_jobs):
            self._find_incomplete_rows(design)
            matrix = design.to_matrix().tocsr()
            expanded = self._basis.expand_csr(matrix)
        self._check_overflow(matrix.data, expanded.data)
        return sparse.csr_matrix(expanded) if sparse.isspmatrix(X) else expanded

    def _expand_design(self, design: Design) -> Array:
        expanded = super()._expand_design(design)
        self._check_overflow(expanded[:, : len(self._basis.center)], expanded)
        return expanded

    def _check_overflow(self, inputs: Array, terms: Array) -> None:
        """The terms are scanned only if the largest input could make one overflow."""
        largest = max(
            np.fmax.reduce(inputs, None, initial=1), -np.fmin.reduce(inputs, None, initial=0)
        )
        if self._basis.order * math.log10(largest) > _MAX_DIGITS and np.isinf(terms).any():
            raise ValueError(
                f"X has values as large as {largest:.3g}, whose terms of degree "
                f"{self._basis.order} overflow. Rescale X, or use a lower degree."
            )


class RBFBasis(RBFMixin, BasisTransformer):
    """Gaussian basis functions, exp(−‖x − center‖² / (2·width²)).

    Parameters
    ----------
    centers : int or array of shape (n_centers, n_numeric_features)
        The centers, in the units of X, or how many to place by k-means.
    width : "auto", float or array of shape (n_centers,)
        Each function's standard deviation, in scaled units if the columns are scaled. "auto"
        follows the distances between neighboring centers.
    normalize : bool
        Whether to divide each column by its standard deviation, if there are several.
    scales : array of shape (n_numeric_features,), optional
        What to divide the columns by instead.
    missing : {"raise", "drop"}
        What to do with rows that have missing values. With "drop" they transform to NaN.
    unknown : {"raise", "mean"}
        How to encode a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.

    Attributes
    ----------
    centers_ : ndarray of shape (n_centers, n_numeric_features)
        The centers. No more are placed than there are distinct rows.
    widths_ : ndarray of shape (n_centers,)
        The width of each.
    scales_ : ndarray of shape (n_numeric_features,)
        What each column is divided by.
    """

    def __init__(
        self,
        centers: Any = 20,
        width: Any = "auto",
        *,
        normalize: bool = True,
        scales: Any = None,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self.centers = centers
        self.width = width
        self.normalize = normalize
        self.scales = scales
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs

    def _fit_basis(self, data: Dataset) -> tuple[Basis, Fitted]:
        basis = self._fit_rbf_basis(data)
        return basis, get_rbf_attributes(basis)


class SplineBasis(BasisTransformer):
    """The B-splines of each column, without a constant: ``bs(x, df, degree=degree)`` in a formula.

    The knots are at quantiles. Beyond the fitted range, each spline continues as a polynomial.

    Parameters
    ----------
    df : int
        The number of splines for each column, which is ``degree`` plus the interior knots.
    degree : int
        That of the polynomial pieces.
    missing : {"raise", "drop"}
        What to do with rows that have missing values. With "drop" they transform to NaN.
    unknown : {"raise", "mean"}
        How to encode a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.

    Attributes
    ----------
    knots_ : ndarray of shape (n_numeric_features, df - degree + 2)
        Each column's minimum, interior knots and maximum. They are equally spaced in a column
        whose quantiles all equal its minimum or maximum.
    """

    _rules: ClassVar[dict[str, Rule]] = dict.fromkeys(("df", "degree"), create_integer_rule(1))

    def __init__(
        self,
        df: int = 5,
        *,
        degree: int = 3,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self.df = df
        self.degree = degree
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs

    def _fit_basis(self, data: Dataset) -> tuple[Basis, Fitted]:
        if not self.degree <= self.df <= MAX_SPLINE_COLUMNS or self.degree > MAX_DEGREE:
            raise ValueError(
                f"degree must be at most {MAX_DEGREE}, and df from degree to "
                f"{MAX_SPLINE_COLUMNS:,}; got degree={self.degree} and df={self.df}."
            )
        numeric, _ = split_numeric_and_categorical(data.X, data.schema)
        data.check_finite()
        call = parse_expression(f"bs(x, df={self.df}, degree={self.degree})")
        columns = map(numeric.select_columns, np.arange(numeric.shape[1])[:, None])
        knots = np.array([learn_column_knots(call, column) for column in columns])
        for row in knots:
            if not (row[0] < row[1] and row[-2] < row[-1]):
                row[:] = row[0] + np.linspace(0, row[-1] - row[0] or abs(row[0]) or 1, len(row))
        return SplineExpansion(knots, int(self.degree)), {"knots_": knots}
