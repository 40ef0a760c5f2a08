"""Polynomial and radial basis regression."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from fastreg._design.base import Design
from fastreg._design.basis.polynomial import MAX_SQUARABLE_DIGITS, PolynomialExpansion
from fastreg._design.basis.radial import RBFExpansion
from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.basis_model import BasisModel
from fastreg._estimators.basis_parameters import (
    PolynomialMixin,
    RBFMixin,
    compute_input_statistics,
    get_rbf_attributes,
)
from fastreg._estimators.missing_inference import InferenceError
from fastreg._io.basis import (
    expand_dataset,
    expand_schema,
    get_numeric_columns,
    split_numeric_and_categorical,
)
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.linear_scores import compute_squared_errors
from fastreg._model_selection.polynomial import score_polynomials
from fastreg._model_selection.ridge import score_ridge
from fastreg._model_selection.scores import Scores, score_splits
from fastreg._moments.basis import BasisMoments, convert_moments, standardize_basis
from fastreg._moments.moments import Moments
from fastreg._runtime.types import Array
from fastreg._solvers.basis.polynomial import (
    check_finite_powers,
    compute_polynomial_moments,
    find_aliased_monomials,
    has_raw_coefficients,
    prepend_intercept,
    select_solver_basis,
    solve_polynomial,
    solve_wide_polynomial,
)
from fastreg._solvers.basis.radial import compute_rbf_moments, solve_rbf_ridge
from fastreg._solvers.method_selection import prefers_dual_polynomial
from fastreg._solvers.quadratic.ridge_path.solver import compute_ridge_fits
from fastreg._solvers.result import SolverResult

_COEF_RANGE_MESSAGE = (
    "In the units of X, the coefficients of these powers are too large or too small for float64. "
    "Predictions are unaffected. For coef_ and its tests, rescale X or use a lower degree."
)


class PolynomialRegression(PolynomialMixin, BasisModel):
    """Least squares or ridge on the powers and products of the columns.

    It works in Legendre polynomials, which stay accurate at high degrees and far origins, and
    reports the coefficients of the ordinary monomials.

    Parameters
    ----------
    degree : int
        The highest total power of a term.
    alpha : float
        The ridge penalty on the coefficients of the monomials of the standardized columns.
    interactions : bool or "only"
        Whether there are products of different columns. With "only" there are no powers.
    fit_intercept : bool
        Whether there is a constant term. Without one, columns are scaled but not centered.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,) or (n_targets, n_coefficients)
        The coefficients of the raw monomials, labeled by ``coef_names_``.
    intercept_ : float or ndarray of shape (n_targets,)
        The constant term.
    powers_ : ndarray of shape (n_terms, n_numeric_features)
        The power of each numeric column in each term.
    aliased_ : ndarray of bool
        Marks the coefficients that the data do not determine.
    """

    _shared_parameters = ("degree", "alpha")

    def __init__(
        self,
        degree: int = 2,
        *,
        alpha: float = 0.0,
        interactions: bool | str = True,
        fit_intercept: bool = True,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self.degree = degree
        self.alpha = alpha
        self.interactions = interactions
        self.fit_intercept = fit_intercept
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs

    def _get_title(self) -> str:
        return f"Polynomial regression of degree {self._basis.degree}"

    def _get_coefficient_map(self) -> Array:
        if not has_raw_coefficients(self._basis, np.append(self.intercept_, self.coef_)):
            raise InferenceError(_COEF_RANGE_MESSAGE)
        return self._basis.compute_change_matrix(self._basis.to_raw(), self._basis.size)

    def _transform_design(self, design: Design) -> Design:
        numeric, _ = split_numeric_and_categorical(design, self._schema)
        if self._basis.exceeds_digits(numeric, MAX_SQUARABLE_DIGITS):
            self._find_incomplete_rows(design)
            raise ValueError(
                "X has a row so far from the training rows that its variance overflows."
            )
        return super()._transform_design(design)

    def _fit_legendre_basis(self, data: Dataset, is_wide: bool = False) -> PolynomialExpansion:
        raw = self._create_raw_basis(data.schema, checks_memory=not is_wide)
        center, scale = compute_input_statistics(data)
        basis = replace(raw, center=center, scale=scale, legendre=True)
        solved = select_solver_basis(basis, self.fit_intercept, bool(self.alpha))
        check_finite_powers(data, basis, solved)
        return basis

    def _is_wide(self, data: Dataset) -> bool:
        size = self._count_terms(len(get_numeric_columns(data.schema)))
        return prefers_dual_polynomial(data.n_rows, size)

    def _summarize(self, data: Dataset, first_row: int) -> BasisMoments:
        return compute_polynomial_moments(data, self._fit_legendre_basis(data))

    def _fit_dataset(self, data: Dataset) -> Fitted:
        basis = self._fit_legendre_basis(data, is_wide := self._is_wide(data))
        if is_wide:
            result, solved = solve_wide_polynomial(data, basis, *self._create_problem())
            return self._get_monomial_attributes(data.schema, result, solved) | {"moments_": None}
        is_centered_ridge = bool(self.fit_intercept and self.alpha)
        return self._fit_summary(compute_polynomial_moments(data, basis, is_centered_ridge), data)

    def _fit_summary(self, summary: BasisMoments, data: Dataset | None = None) -> Fitted:
        basis = summary.basis
        if not isinstance(basis, PolynomialExpansion):
            raise TypeError("These moments are not of a polynomial basis.")
        self._create_raw_basis(summary.schema).check_same_span(basis)
        result, solved = solve_polynomial(summary.moments, basis, *self._create_problem(), data)
        if solved is basis and result.moments and not summary.moments.is_factored:
            summary = replace(summary, moments=result.moments)  # the solver may have factored them
        return self._get_monomial_attributes(summary.schema, result, solved) | {"moments_": summary}

    def _get_monomial_attributes(
        self, schema: Schema, result: SolverResult, solved: PolynomialExpansion
    ) -> Fitted:
        coef = solved.convert_coef(solved.to_raw(), prepend_intercept(result))
        reported = replace(result, intercept=coef[0], coef=coef[1:])
        if has_raw_coefficients(solved, coef):
            reported.aliased = find_aliased_monomials(result, solved)
        else:
            warn(_COEF_RANGE_MESSAGE)
        return self._get_attributes(schema, solved, result, reported)

    def _attach_basis(self, moments: Moments) -> BasisMoments:
        m, p = moments.n_columns, 1
        while self._count_terms(p) < m:
            p += 1
        if self._count_terms(p) != m or moments.schema.categoricals:
            raise ValueError(
                f"These moments have {m} columns, which no PolynomialBasis of degree "
                f"{self.degree} gives. Take the moments of its output, not of X."
            )
        names = moments.schema.names
        schema = Schema(p, names and names[:p], flat_target=moments.schema.flat_target)
        raw = self._create_raw_basis(schema)
        basis = standardize_basis(moments, raw)
        moments = replace(convert_moments(moments, raw, basis), schema=expand_schema(schema, basis))
        return BasisMoments(basis, moments, schema)

    def _score_folds(
        self, data: Dataset, folds: Folds, candidates: list[Self], training: bool
    ) -> Scores | None:
        highest = max(candidates, key=lambda model: model.degree)
        if highest._is_wide(data) or not self._shares_encoding(data, candidates):
            return None
        degrees = np.array([model.degree for model in candidates])
        alphas = np.array([model.alpha for model in candidates], dtype=np.float64)
        basis = highest._fit_legendre_basis(data)
        _, options = self._create_problem()
        return score_polynomials(data, folds, basis, options, degrees, alphas, training)


def _has_given_centers(model: RBFRegression) -> bool:
    if np.ndim(model.centers) == 0:
        raise AttributeError(_format_stream_error("centers"))
    return True


def _format_stream_error(parameter: str) -> str:
    return (
        f"RBFRegression sees a stream once, so it must be given its {parameter}. Fit an RBFBasis "
        "to a sample of the rows, and pass its centers_, widths_ and scales_."
    )


class RBFRegression(RBFMixin, BasisModel):
    """Ridge regression on Gaussian basis functions, exp(−‖x − center‖² / (2·width²)).

    Parameters
    ----------
    centers : int or array of shape (n_centers, n_numeric_features)
        The centers, in the units of X, or how many to place by k-means.
    width : "auto", float or array of shape (n_centers,)
        Each function's standard deviation, in scaled units if the columns are scaled. "auto"
        follows the distances between neighboring centers.
    alpha : float
        The ridge penalty on the coefficients.
    normalize : bool
        Whether to divide each column by its standard deviation, if there are several.
    scales : array of shape (n_numeric_features,), optional
        What to divide the columns by instead.
    fit_intercept : bool
        Whether the model has an intercept, which is its prediction far from every center.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,) or (n_targets, n_coefficients)
        The basis functions' coefficients, labeled by ``coef_names_``.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    centers_ : ndarray of shape (n_centers, n_numeric_features)
        The centers. No more are placed than there are distinct rows.
    widths_ : ndarray of shape (n_centers,)
        The width of each.
    scales_ : ndarray of shape (n_numeric_features,)
        What each column is divided by.
    """

    _shared_parameters = ("alpha",)

    def __init__(
        self,
        centers: Any = 20,
        width: Any = "auto",
        *,
        alpha: float = 0.001,
        normalize: bool = True,
        scales: Any = None,
        fit_intercept: bool = True,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self.centers = centers
        self.width = width
        self.alpha = alpha
        self.normalize = normalize
        self.scales = scales
        self.fit_intercept = fit_intercept
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs

    partial_fit = available_if(_has_given_centers)(BasisModel.partial_fit)

    def _get_title(self) -> str:
        return "Radial basis regression"

    def _create_stream_basis(self, schema: Schema) -> RBFExpansion:
        if parameter := self._find_learned_parameter(schema):
            raise ValueError(_format_stream_error(parameter))
        return self._create_given_basis(schema)

    def _summarize(self, data: Dataset, first_row: int) -> BasisMoments:
        basis = self._create_stream_basis(data.schema)
        data.check_finite()
        # Later batches will dilute the penalty, so a batch must be accurate without it.
        moments = compute_rbf_moments(expand_dataset(data, basis), self.alpha, min_alpha=0.0)
        return BasisMoments(basis, moments, data.schema)

    def _fit_dataset(self, data: Dataset) -> Fitted:
        basis = self._fit_rbf_basis(data)
        rows = expand_dataset(data, basis)
        moments = compute_rbf_moments(rows, self.alpha)
        return self._fit_summary(BasisMoments(basis, moments, data.schema), rows)

    def _fit_summary(self, summary: BasisMoments, rows: Dataset | None = None) -> Fitted:
        basis = summary.basis
        if not isinstance(basis, RBFExpansion):
            raise TypeError("These moments are not of a radial basis.")
        if rows is None and not self._find_learned_parameter(summary.schema):
            self._create_given_basis(summary.schema).check_same_span(basis)
        result = solve_rbf_ridge(summary.moments, *self._create_problem(), rows)
        fitted = self._get_attributes(summary.schema, basis, result, result)
        summary = replace(summary, moments=result.moments or summary.moments)
        return fitted | get_rbf_attributes(basis) | {"moments_": summary}

    def _attach_basis(self, moments: Moments) -> BasisMoments:
        p = np.shape(self.centers)[1] if np.ndim(self.centers) > 1 else 1
        schema = Schema(p, flat_target=moments.schema.flat_target)
        basis = self._create_stream_basis(schema)
        if moments.n_columns != basis.size:
            raise ValueError(
                f"These moments have {moments.n_columns} columns, but there are {basis.size} "
                "centers. Take the moments of an RBFBasis's output, not of X."
            )
        return BasisMoments(basis, replace(moments, schema=expand_schema(schema, basis)), schema)

    def _score_folds(
        self, data: Dataset, folds: Folds, candidates: list[Self], training: bool
    ) -> Scores | None:
        if not self._shares_encoding(data, candidates):
            return None
        data.check_finite()
        penalty, options = self._create_problem()
        alphas = np.array([model.alpha for model in candidates], dtype=np.float64)
        if not self._find_learned_parameter(data.schema):
            rows = expand_dataset(data, self._create_given_basis(data.schema))
            return score_ridge(rows, folds, penalty, options, alphas.tolist(), training)

        def compute_errors(train: Dataset, test: Dataset) -> Array:
            basis = self._fit_rbf_basis(train)
            rows = expand_dataset(train, basis)
            moments = compute_rbf_moments(rows, alphas.min(), alphas.min())
            coefs, intercepts = compute_ridge_fits(moments, penalty, options, alphas)
            held_out = expand_dataset(test, basis)
            return compute_squared_errors(held_out, coefs, intercepts, rows).mean(axis=1)

        return score_splits(data, folds, compute_errors, training)
