"""The inference members of least squares: R², the F test, intervals and influence."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.fixed_effects import check_not_absorbed
from fastreg._estimators.inference import CONSTRAINED, CoefficientInference
from fastreg._estimators.intervals import (
    check_interval_options,
    compute_interval_bounds,
    compute_noise_variances,
)
from fastreg._estimators.lazy import wrap_prediction
from fastreg._estimators.missing_inference import check_has_level_covariance
from fastreg._estimators.reports import (
    create_untested_summary,
    describe_model,
    describe_penalized_fit,
)
from fastreg._inference.influence import Influence
from fastreg._io.alignment import check_row_alignment
from fastreg._io.dataset import Dataset
from fastreg._io.offsets import add_formula_offset
from fastreg._reporting.fit_report import FitReport
from fastreg._reporting.summary import Summary
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array


class LeastSquaresInference(CoefficientInference):
    """Inference from the Gaussian likelihood, in which weights are precisions."""

    _predict_design: Callable[[Design], Array]
    _check_predictions: Callable[[Design, Array], None]

    def _transform_design(self, design: Design) -> Design:
        """The columns that were solved on, from those of the input."""
        return design

    @property
    @use_snapshot
    def r2_(self) -> Any:
        """The fraction of y's variation that the fit explains: uncentered without an intercept."""
        r2, *_ = self._compute_r2().values()
        return self._squeeze_targets(r2)

    @property
    @use_snapshot
    def adjusted_r2_(self) -> Any:
        """``r2_``, corrected for the number of coefficients."""
        _, adjusted_r2, *_ = self._compute_r2().values()
        return self._squeeze_targets(adjusted_r2)

    @property
    @use_snapshot
    def fvalue_(self) -> Any:
        """The F statistic for all of ``coef_`` being zero."""
        return self._squeeze_targets(self._get_inference().f_value)

    @property
    @use_snapshot
    def f_pvalue_(self) -> Any:
        """The p-value of ``fvalue_``."""
        return self._squeeze_targets(self._get_inference().f_p_value)

    def _get_title(self) -> str:
        return "Weighted least squares" if self._get_inference().is_weighted else "Least squares"

    def _summarize_without_tests(self) -> Summary | None:
        self._check_is_fitted()
        if self._inference != CONSTRAINED:
            return None
        report = describe_model(self, "Non-negative least squares")
        describe_penalized_fit(self, report, "refit with positive=False")
        return create_untested_summary(self, report)

    def _compute_r2(self) -> dict[str, Array]:
        """R², the adjusted R² and any others, by their labels in the summary."""
        inference = self._get_inference()
        suffix = "" if inference.column_whitening.has_intercept else " (uncentred)"
        return {
            f"R-squared{suffix}": inference.r2,
            f"Adjusted R-squared{suffix}": inference.adjusted_r2,
        }

    def _add_goodness_of_fit(self, report: FitReport) -> None:
        inference, r2 = self._get_inference(), self._compute_r2()
        report.statistics |= {
            "Model df": inference.model_df,
            "Residual scale": np.sqrt(inference.dispersion),
            **r2,
            "F": inference.f_value,
            "F p-value": inference.f_p_value,
        }
        report.compared += [*r2, "Residual scale"]

    @wrap_prediction
    def predict_interval(
        self, X: Any, *, level: float = 0.95, kind: str = "prediction", sample_weight: Any = None
    ) -> Array:
        """Intervals: the shape of ``predict(X)``, with a last axis of lower and upper bounds.

        They are NaN for a row whose prediction depends on how aliased columns divide their effect.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to predict.
        level : float
            The coverage.
        kind : {"prediction", "confidence"}
            Whether the interval is for a new observation or for the mean.
        sample_weight : float, array of shape (n_samples,) or str, optional
            The new observations' precisions. A weighted model needs them for a prediction interval.
        """
        inference = self._get_interval_inference()
        check_has_level_covariance(inference, "predict_interval")
        check_not_absorbed(inference, "predict_interval")
        check_interval_options(level, kind)
        check_row_alignment(X=X, sample_weight=sample_weight)
        design = self._read_features(X)
        n = design.shape[0]
        noise = compute_noise_variances(inference.is_weighted, kind, sample_weight, n)
        with use_threads(self.n_jobs):
            predicted = self._predict_design(design)
            self._check_predictions(design, predicted)
            add_formula_offset(predicted, X, self._schema, self.missing)
            variances = inference.compute_variances(self._transform_design(design))
            bounds = compute_interval_bounds(
                inference, level, predicted.reshape(n, -1), variances, noise
            )
        return bounds.reshape(*predicted.shape, 2)

    @use_snapshot
    def influence(self, X: Any, y: Any = None, sample_weight: Any = None) -> Influence:
        """Leverages, residuals and Cook's distances of training rows, without refitting.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows that the model was fitted on, or some of them. Fixed effects need all.
        y : array of shape (n_samples,) or (n_samples, n_targets), or str
            Their targets. A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Their weights, if the fit had any.
        """
        inference = self._get_interval_inference()
        check_has_level_covariance(inference, "influence")
        data = self._read_scoring_data(X, y, sample_weight)
        if data.y.shape[1] != inference.n_targets:
            raise ValueError(
                f"y has {data.y.shape[1]} targets, but the model has {inference.n_targets}."
            )

        def compute_residuals(chunk: Dataset) -> tuple[Array | None, Array, Array, Array]:
            residuals, weights = inference.compute_residuals(chunk), chunk.weights
            scaled = residuals if weights is None else residuals * np.sqrt(weights)[:, None]
            return weights, residuals, scaled, scaled

        if (fitted := self._transform_design(data.X)) is not data.X:
            data.check_finite()  # while messages can still name the input's columns
            data = replace(data, X=fitted)
        return self._compute_influence(data, data.n_input_rows or data.n_rows, compute_residuals)
