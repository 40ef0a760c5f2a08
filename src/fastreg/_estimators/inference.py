"""The members that report on an unpenalized fit. Each is computed on access."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._estimators.base import Fitted
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.hypothesis_tests import HypothesisTests
from fastreg._estimators.missing_inference import InferenceError
from fastreg._estimators.parameters import OPEN_FRACTION
from fastreg._inference.covariance import CoefficientCovariance
from fastreg._inference.hypothesis_tests import compute_critical_value, compute_t_pvalues
from fastreg._inference.inference import DeferredInference, Inference, compute_scaled_norms
from fastreg._inference.influence import Influence, compute_influence
from fastreg._inference.level_inference import LevelCovariance, LevelInference, create_inference
from fastreg._inference.partial_inference import PartialCovariance, PartialInference
from fastreg._io.chunks import map_chunks
from fastreg._io.dataset import Dataset
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.result import SolverOptions, SolverResult

PENALIZED = "its coefficients are shrunk by a penalty, so they are biased"
CONSTRAINED = (
    "positive=True constrains its coefficients, so they are not normally distributed. "
    "Refit with positive=False"
)


def create_inference_attributes(
    result: SolverResult, penalty: ElasticNetPenalty, options: SolverOptions
) -> Fitted:
    """The state that the members here read: an ``Inference``, or the reason why there is none."""
    inference: Inference | DeferredInference | str
    moments, fit_intercept = result.moments or result.design_moments, bool(options.fit_intercept)
    if penalty.positive:
        inference = CONSTRAINED
    elif penalty.strength and result.deviance is None:
        inference = PENALIZED
    elif moments is not None and result.solver == "cg":
        inference = DeferredInference(result, moments, fit_intercept)
    elif moments is None or result.r_factor is None or result.deviance is None:
        inference = (
            f"its solver, {result.solver}, does not factor the design. Refit with solver='qr', "
            "on more rows than columns"
        )
    else:
        inference = create_inference(result, moments, fit_intercept)
    return {"_inference": inference, "rank_": result.rank, "aliased_": result.aliased}


class CoefficientInference(HypothesisTests):
    """The inference members common to least squares and generalized linear models."""

    coef_: Array
    intercept_: Any
    coef_names_: Any
    aliased_: Array
    _inference: Inference | DeferredInference | str

    def _get_coefficient_map(self) -> Array | None:
        """The matrix from [intercept, coef] as solved to as reported, if they differ."""
        return None

    def _compute_loglik(self) -> Array:
        return self._get_inference().gaussian_loglik

    def _get_inference(self) -> Inference:
        self._check_is_fitted()
        if isinstance(self._inference, DeferredInference):
            self._inference = self._inference.factorize()
        if isinstance(self._inference, str):
            reason = self._inference
            if reason == PENALIZED:
                reason += f". Refit with {self._get_unpenalized_setting()}"
            raise InferenceError(
                f"This {type(self).__name__} has no standard errors, tests or intervals: {reason}."
            )
        return self._inference

    def _get_unpenalized_setting(self) -> str:
        """The parameter and value that remove the penalty."""
        return "alpha=0"

    def _get_interval_inference(self) -> Inference:
        """A model may have intervals for its predictions, and none for its coefficients."""
        return self._get_inference()

    def _squeeze_targets(self, values: Array) -> Any:
        """Drop the leading axis of targets, where ``coef_`` or y has none."""
        if values.ndim == 1:
            return float(values[0]) if self._schema.flat_target else values
        return values if self.coef_.ndim == 2 else values[0]

    def _create_covariance(self) -> CoefficientCovariance:
        inference = self._get_inference()
        if isinstance(inference, PartialInference):
            return PartialCovariance(inference, self.aliased_)
        kind = LevelCovariance if isinstance(inference, LevelInference) else CoefficientCovariance
        return kind(inference, self._get_coefficient_map(), self.aliased_)

    def _compute_covariance_factors(self) -> Array:
        return self._create_covariance().compute_factors()

    def _compute_stderr(self) -> Array:
        inference = self._get_inference()
        if isinstance(inference, LevelInference | PartialInference):
            return self._create_covariance().compute_stderr()
        if inference.meat is not None or inference.n_targets == 1:
            return compute_scaled_norms(self._compute_covariance_factors())
        # Classical covariances differ between targets only in scale.
        covariance = self._create_covariance()
        unscaled = np.where(covariance.aliased, np.nan, covariance.compute_unscaled_stderr())
        return np.outer(np.sqrt(inference.dispersion), unscaled)

    def _compute_table(self, level: float = 0.95) -> dict[str, Array]:
        """The summary's columns, each with a row for a target and the intercept first."""
        OPEN_FRACTION.check("level", level)
        inference, stderr = self._get_inference(), self._compute_stderr()
        coef = np.column_stack([np.atleast_1d(self.intercept_), np.atleast_2d(self.coef_)])
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = coef / stderr
        if (is_exact := inference.is_exact_fit).any():  # 0 / 0, to within rounding
            unscaled = self._create_covariance().compute_unscaled_stderr()
            is_zero = np.abs(coef) <= np.outer(inference.residual_rounding, unscaled)
            statistic[is_exact[:, None] & is_zero] = np.nan
        margin = compute_critical_value(level, inference.df_tests) * stderr
        return {
            "coef": coef,
            "stderr": stderr,
            "statistic": statistic,
            "pvalue": compute_t_pvalues(statistic, inference.df_tests),
            "lower": coef - margin,
            "upper": coef + margin,
        }

    @property
    @use_snapshot
    def stderr_(self) -> Array:
        """The standard error of each entry of ``coef_``: NaN where the data do not determine it."""
        return self._squeeze_targets(self._compute_stderr()[:, 1:])

    @property
    @use_snapshot
    def intercept_stderr_(self) -> Any:
        """The standard error of ``intercept_``."""
        return self._squeeze_targets(self._compute_stderr()[:, 0])

    @property
    @use_snapshot
    def tvalues_(self) -> Array:
        """``coef_ / stderr_``."""
        return self._squeeze_targets(self._compute_table()["statistic"][:, 1:])

    @property
    @use_snapshot
    def pvalues_(self) -> Array:
        """The two-sided p-value for each entry of ``coef_`` being zero."""
        return self._squeeze_targets(self._compute_table()["pvalue"][:, 1:])

    @property
    @use_snapshot
    def cov_(self) -> Array:
        """The covariance matrix of ``coef_``."""
        return self.covariance()

    @use_snapshot
    def covariance(self, *, intercept: bool = False) -> Array:
        """The covariance matrix of the coefficients, for each target.

        Parameters
        ----------
        intercept : bool
            Whether to add a first row and column for the intercept.
        """
        factors = self._compute_covariance_factors()[:, 0 if intercept else 1 :]
        return self._squeeze_targets(np.array([matmul(x, x.T) for x in factors]))

    @use_snapshot
    def conf_int(self, level: float = 0.95, *, intercept: bool = False) -> Array:
        """Confidence intervals: the shape of ``coef_``, with a last axis of lower and upper bounds.

        Parameters
        ----------
        level : float
            The coverage.
        intercept : bool
            Whether to add a first row for the intercept.
        """
        table = self._compute_table(level)
        bounds = np.stack([table["lower"], table["upper"]], axis=2)
        return self._squeeze_targets(bounds[:, 0 if intercept else 1 :])

    @property
    @use_snapshot
    def df_resid_(self) -> float:
        """The number of rows minus the number of identified coefficients."""
        return self._get_interval_inference().df_resid

    @property
    @use_snapshot
    def residual_scale_(self) -> Any:
        """The estimated standard deviation of the error of a row with weight 1."""
        return self._squeeze_targets(np.sqrt(self._get_interval_inference().dispersion))

    @property
    @use_snapshot
    def loglik_(self) -> Any:
        """The maximized log-likelihood."""
        return self._squeeze_targets(self._compute_loglik())

    @property
    @use_snapshot
    def aic_(self) -> Any:
        """Akaike's criterion. An estimated scale counts as a parameter."""
        return self._squeeze_targets(self._compute_criterion(2))

    @property
    @use_snapshot
    def bic_(self) -> Any:
        """Schwarz's criterion. An estimated scale counts as a parameter."""
        n_samples = self._get_inference().n_samples
        return self._squeeze_targets(self._compute_criterion(math.log(n_samples)))

    def _compute_criterion(self, parameter_cost: float) -> Array:
        inference = self._get_inference()
        n_parameters = inference.whitening.n_parameters + inference.n_absorbed
        n_parameters += not inference.has_known_scale
        return parameter_cost * n_parameters - 2 * self._compute_loglik()

    def _check_input_rows(self, design: Design, predicted: Array) -> None:
        """Raise for whatever in X made a prediction not finite, unless such rows give NaN."""
        if not (math.isfinite(predicted.min()) and math.isfinite(predicted.max())):
            self._find_incomplete_rows(design)

    def _compute_influence(
        self,
        data: Dataset,
        n_input_rows: int,
        compute_residuals: Callable[[Dataset], tuple[Array | None, Array, Array, Array]],
    ) -> Influence:
        """``compute_residuals`` gives the last four arguments of ``compute_influence``."""
        inference = self._get_interval_inference()
        if inference.is_weighted and data.weights is None:
            raise ValueError(
                "This model was fitted with weights, so influence needs sample_weight."
            )
        widths = [1] + 5 * [inference.n_targets]
        fields = [np.empty((n_input_rows, width)) for width in widths]
        if data.n_rows < n_input_rows:
            for field in fields:
                field.fill(np.nan)

        def fill_rows(chunk: Dataset) -> None:
            if inference.has_frequency_weights:  # the diagnostics are those of one copy of a row
                chunk = replace(chunk, weights=None)
            weights, *residuals = compute_residuals(chunk)
            if not np.isfinite(residuals[0]).all():
                chunk.raise_non_finite()
            rows = chunk.row_numbers
            assert rows is not None
            indexer = slice(rows[0], rows[-1] + 1) if data.n_rows == n_input_rows else rows
            values = compute_influence(inference, chunk.X, weights, *residuals)
            for field, part in zip(fields, values, strict=True):
                field[indexer] = part

        with use_threads(self.n_jobs):
            map_chunks(lambda chunks: list(map(fill_rows, chunks)), data)
        leverage, *others = fields
        is_flat = self._schema.flat_target
        return Influence(leverage[:, 0], *(field[:, 0] if is_flat else field for field in others))
