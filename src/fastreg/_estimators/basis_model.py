"""Linear models on a basis that is expanded block by block, and never stored."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from fastreg._design.base import Design
from fastreg._design.basis.base import Basis
from fastreg._estimators.base import Fitted
from fastreg._estimators.basis_parameters import BasisMixin
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.inference import PENALIZED
from fastreg._estimators.least_squares_inference import LeastSquaresInference
from fastreg._estimators.linear_model import LinearModel, get_result_attributes
from fastreg._estimators.reports import describe_model, describe_penalty
from fastreg._estimators.streaming import MomentsEstimator
from fastreg._inference.inference import Inference
from fastreg._inference.level_inference import create_inference, create_level_posterior
from fastreg._io.basis import expand_design, expand_schema
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._model_selection.linear_scores import compute_squared_errors
from fastreg._moments.basis import BasisMoments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._moments.scatter import GRAM_COPIES
from fastreg._moments.triangular import invert_triangular
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._reporting.summary import Summary
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array
from fastreg._solvers.basis.polynomial import prepend_intercept
from fastreg._solvers.result import SolverOptions, SolverResult


class BasisModel(LeastSquaresInference, LinearModel, MomentsEstimator, BasisMixin):
    """Predictions use ``_basis_coef``, the intercept and coefficients in ``_basis``."""

    _uses_first_row = False

    alpha: float
    _basis_coef: Array
    _posterior: Inference | None

    def _attach_basis(self, moments: Moments) -> BasisMoments:
        """Pair moments of the matching transformer's output with their basis."""
        raise NotImplementedError

    def _get_title(self) -> str:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors. Each level of a categorical column adds a constant.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's precision. A row of zero weight is dropped.
        """
        return self._fit_source(self._create_source(X, y, sample_weight))

    def fit_moments(self, moments: Any) -> Self:
        """Fit to the rows that some moments summarize.

        Parameters
        ----------
        moments : Moments
            The ``moments_`` of models with this basis, or a sum of such. Or ``Moments.from_data``
            of what the matching transformer gives for numeric columns.
        """
        return super().fit_moments(moments)

    def _read_moments(self, moments: Any) -> BasisMoments:
        if isinstance(moments, BasisMoments):
            return moments
        return self._attach_basis(super()._read_moments(moments))

    @property
    @use_snapshot
    def coef_names_(self) -> Array:
        """The name of each coefficient: a basis function's, or ``column[level]`` for a category."""
        self._check_is_fitted()
        return self._get_expanded_names(self._schema)

    @use_snapshot
    def summary(self, level: float = 0.95) -> Summary:
        """The statistics of the fit and, unless it is penalized, its coefficients' tests.

        Parameters
        ----------
        level : float
            The coverage of the coefficients' intervals.
        """
        inference = self._get_interval_inference()
        if self._posterior is None:
            return super().summary(level)
        report = describe_model(self, self._get_title())
        report.statistics |= {
            "Observations": inference.n_samples,
            "Basis functions": self._basis.size,
            "Effective df": inference.n_samples - inference.df_resid,
            "Residual df": inference.df_resid,
            "Residual scale": np.sqrt(inference.dispersion),
        }
        report.header["Penalty"] = describe_penalty(self)
        report.compared += ["Observations", "Residual scale", "Effective df"]
        report.notes.insert(0, "Penalized coefficients are biased, and not tested.")
        return report.create_summary()

    def _get_coefficient_schema(self) -> Schema:
        return expand_schema(self._schema, self._basis)

    def _get_interval_inference(self) -> Inference:
        self._check_is_fitted()
        return self._posterior or self._get_inference()

    def _require_memory(self, size: int, description: str, remedy: str) -> None:
        require_memory((GRAM_COPIES + 2) * size * size, description, remedy)

    def _get_reference_levels(self) -> str:
        return "none" if self.alpha else self._get_unpenalized_reference_levels()

    def _create_problem(self) -> tuple[ElasticNetPenalty, SolverOptions]:
        return ElasticNetPenalty(float(self.alpha)), SolverOptions(bool(self.fit_intercept))

    def _shares_encoding(self, data: Dataset, candidates: list[Self]) -> bool:
        """With and without a penalty, categories are encoded differently."""
        return not data.schema.categoricals or len({bool(model.alpha) for model in candidates}) == 1

    def _transform_design(self, design: Design) -> Design:
        return expand_design(design, self._schema, self._basis)

    def _predict_design(self, design: Design) -> Array:
        expanded = expand_design(design, self._schema, self._basis)
        predicted = expanded.dot(self._basis_coef[1:], constant=self._basis_coef[0])
        return predicted[:, 0] if self._schema.flat_target else predicted

    def _get_attributes(
        self, schema: Schema, basis: Basis, result: SolverResult, reported: SolverResult
    ) -> Fitted:
        """``result`` is in ``basis``. The public attributes are those of ``reported``."""
        fitted = get_result_attributes(reported, expand_schema(schema, basis))
        fitted.update(rank_=result.rank, aliased_=reported.aliased, _posterior=None)
        moments, fit_intercept = result.moments, bool(self.fit_intercept)
        if moments is None:
            fitted["_inference"] = "it has more terms than rows. Use fewer basis functions"
        elif self.alpha:
            fitted["_inference"] = PENALIZED
            fitted["_posterior"] = _compute_posterior(
                result, moments, float(self.alpha), fit_intercept
            )
        else:
            fitted["_inference"] = create_inference(result, moments, fit_intercept)
        return fitted | {"_basis": basis, "_basis_coef": prepend_intercept(result)}


def _compute_posterior(
    result: SolverResult, moments: Moments, alpha: float, fit_intercept: bool
) -> Inference:
    """The penalty read as a Gaussian prior, whose intervals allow for the bias (Wahba, 1983)."""
    (errors,) = compute_squared_errors(moments, result.coef[None], result.intercept[None])
    result = replace(result, deviance=moments.total_weight * errors)
    if isinstance(moments, LevelMoments):
        return create_level_posterior(result, moments, alpha, fit_intercept)
    assert result.r_factor is not None
    inverse = invert_triangular(result.r_factor)
    shrinkage = alpha * np.einsum("ij,ij", inverse, inverse)
    inference = Inference.from_result(result, moments, fit_intercept)
    return replace(inference, df_resid=float(inference.df_resid + shrinkage))
