"""The predictions and goodness of fit of least squares with fixed effects."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.fixed_effects import AbsorbingEstimator
from fastreg._estimators.least_squares_inference import LeastSquaresInference
from fastreg._estimators.linear_model import LinearModel
from fastreg._inference.absorbed_scores import sum_run_scores
from fastreg._inference.inference import Inference
from fastreg._inference.influence import Influence
from fastreg._inference.sandwich import finish_covariance
from fastreg._inference.whitened_products import Scorer
from fastreg._io.dataset import Dataset
from fastreg._io.source import DataSource
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.absorption import RunSource, absorb_dataset


def _create_residual_map(inference: Inference) -> Array:
    return np.vstack([-inference.coef, np.eye(inference.n_targets)])


class AbsorbingLeastSquares(AbsorbingEstimator, LeastSquaresInference, LinearModel):
    @property
    @use_snapshot
    def within_r2_(self) -> Any:
        """The fraction that the fit explains of the variation that the fixed effects leave."""
        self._get_absorbed_fit("within_r2_")
        return self._squeeze_targets(self._get_inference().r2)

    def _compute_r2(self) -> dict[str, Array]:
        if self._absorbed is None:
            return super()._compute_r2()
        inference, total = self._get_inference(), self._absorbed.total_squares
        unexplained = inference.deviance / np.where(total > 0, total, np.nan)
        df_ratio = (inference.n_samples - 1) / (inference.df_resid or np.nan)
        return {
            "R-squared": 1 - unexplained,
            "Adjusted R-squared": 1 - unexplained * df_ratio,
            "Within R-squared": inference.r2,
        }

    def _add_covariance(
        self,
        inference: Inference,
        source: DataSource,
        scorer: Scorer,
        nested_parameter_count: int = 0,
    ) -> Inference:
        if not (isinstance(source, RunSource) and source.clusters and len(inference.coef)):
            return super()._add_covariance(inference, source, scorer, nested_parameter_count)
        products = sum_run_scores(source, inference.whitening, _create_residual_map(inference))
        return finish_covariance(inference, products, source, scorer, nested_parameter_count)

    def _compute_influence(
        self, data: Dataset, n_input_rows: int, compute_residuals: Any
    ) -> Influence:
        """The model keeps no effects of X, so they are absorbed from the rows again."""
        if self._absorbed is None:
            return super()._compute_influence(data, n_input_rows, compute_residuals)
        inference, terms = self._get_inference(), [x.variables for x in self._absorbed.effects]
        is_frequency = inference.has_frequency_weights
        with use_threads(self.n_jobs):
            absorption = absorb_dataset(data, terms, has_frequency_weights=is_frequency)
            moments, absorbed = absorption.moments, absorption.source.dataset
            assert absorbed is not None
            assert absorption.compute_leverage is not None
            extras = absorbed.extras | {"effect_leverage": absorption.compute_leverage()}
        norms = np.linalg.norm(moments.root(False) @ _create_residual_map(inference), axis=0)
        count = moments.total_weight if is_frequency else moments.n_samples
        if count != inference.n_samples or not np.allclose(
            norms, np.sqrt(inference.deviance), 1e-6, inference.residual_rounding
        ):
            raise ValueError(
                "influence with fixed effects needs all the rows that the model was fitted on, "
                "with the same y and sample_weight, but these give other residuals."
            )

        def add_leverage(chunk: Dataset) -> Any:
            return *compute_residuals(chunk), chunk.extras["effect_leverage"]

        absorbed = replace(absorbed, extras=extras)
        return super()._compute_influence(absorbed, n_input_rows, add_leverage)

    def _add_formula_terms(self, X: Any, design: Design, predicted: Array) -> Array:
        predicted = super()._add_formula_terms(X, design, predicted)
        if (effects := self._read_effects(X, design)) is not None:
            predicted += effects.reshape(predicted.shape)
        return predicted

    def _predict_targets(self, data: Dataset) -> tuple[Array, Array]:
        targets, predicted = super()._predict_targets(data)
        effects = self._get_scored_effects(data) if data.n_rows else None
        return targets, predicted if effects is None else predicted + effects
