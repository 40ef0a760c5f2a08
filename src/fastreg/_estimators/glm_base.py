"""What GLM and LogisticRegression share: fitting, paths and folds."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning

from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.feature_groups import read_penalty
from fastreg._estimators.glm_family import describe_family
from fastreg._estimators.glm_report import GLMSummary
from fastreg._estimators.inference import CONSTRAINED, PENALIZED
from fastreg._estimators.linear_model import LinearModel, format_column_names, warn_if_aliased
from fastreg._estimators.marginal_effects import MarginalEffectsMixin
from fastreg._estimators.parameters import (
    POSITIVE,
    Rule,
    create_integer_rule,
)
from fastreg._estimators.robust_covariance import COVARIANCE_RULES, RobustEstimator
from fastreg._inference.frequency_weights import sum_repeated_constants
from fastreg._inference.inference import Inference
from fastreg._inference.influence import Influence
from fastreg._inference.level_inference import create_inference
from fastreg._inference.multinomial import MultinomialInference, add_class_covariance
from fastreg._inference.nesting import compute_fingerprints
from fastreg._io.dataset import Dataset
from fastreg._io.offsets import has_formula_offset
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource, MemorySource
from fastreg._model_selection.fold_batches import MemoryFolds
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.glm import PathSettings, score_penalties
from fastreg._model_selection.scores import Scores
from fastreg._model_selection.scoring import PredictionScorer
from fastreg._objective.losses.base import Family, FisherScoring, Loss
from fastreg._objective.losses.multinomial import Multinomial
from fastreg._objective.objective import Objective
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.newton.passes import compute_deviance, compute_working_values
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.solver import compute_null_deviance, minimize_objective
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.newton.steps import compute_center
from fastreg._solvers.newton.summaries import check_target_domain
from fastreg._solvers.result import SolverOptions, SolverResult

GLM_RULES: dict[str, Rule] = COVARIANCE_RULES | {
    "tol": POSITIVE,
    "max_iter": create_integer_rule(1),
}

_BOUNDARY_MESSAGE = (
    "The likelihood is largest where some fitted means are at an end of their range, as this link "
    "allows, so standard errors and tests are not valid. Use link='auto', or drop a column."
)


class SeparationWarning(ConvergenceWarning):
    """Some rows can be predicted perfectly, so the likelihood has no maximum."""


class GeneralizedLinearModel(MarginalEffectsMixin, GLMSummary, RobustEstimator):
    _loss_name: ClassVar[str] = "Mean deviance"
    _is_per_weight: ClassVar[bool] = True
    """Whether ``_compute_strength`` is proportional to the total weight, or else constant."""

    l1_ratio: float
    fit_intercept: bool
    standardize: bool
    penalty_factor: Any
    feature_groups: Any
    positive: bool
    tol: float
    max_iter: int
    deviance_: float
    null_deviance_: float
    separated_: Array
    _family_name: str
    _log_likelihood: float | None
    _intercept_diverges: bool

    coef_names_ = LinearModel.coef_names_
    _compute_linear_predictor: Callable[..., Array] = LinearModel._predict_design

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.feature_groups is not None and not np.any(self._get_l1_ratios()):
            warn(
                "feature_groups has no effect with l1_ratio=0, which is the ridge penalty. For the "
                "group lasso, set l1_ratio to 1.",
                UserWarning,
            )

    def _get_l1_ratios(self) -> Any:
        return self.l1_ratio

    def _get_family(self) -> Family:
        raise NotImplementedError

    def _compute_strength(self, total_weight: float) -> float:
        """The multiple of the penalty that is added to half the deviance."""
        raise NotImplementedError

    def _get_fitted_family(self) -> Family:
        raise NotImplementedError

    def _get_reference_levels(self) -> str:
        return "none" if self._compute_strength(1.0) else "all" if self._has_intercept else "later"

    def _select_loss(self, data: Dataset) -> Family | Multinomial:
        """The loss for these rows, and for subsets of them."""
        return self._get_family()

    def _create_state(self, source: DataSource, loss: Loss | None = None) -> SolverState:
        return SolverState(loss or self._get_family(), self._has_intercept, source)

    def _create_objective(self, state: SolverState) -> Objective:
        if self.feature_groups is not None and state.n_outputs > 1:
            raise ValueError(
                f"feature_groups needs two classes, but y has {state.n_outputs}. Pass "
                "feature_groups=None, or fit each class with sklearn's OneVsRestClassifier."
            )
        strength = self._compute_strength(state.summary.total_weight)
        penalty = read_penalty(self, state.summary.schema, strength, float(self.l1_ratio))
        return Objective(state.loss, penalty, state.fit_intercept)

    def _create_options(self) -> SolverOptions:
        return SolverOptions(self._has_intercept, tol=self.tol, max_iter=self.max_iter)

    def _create_training_state(self, loss: Loss, source: DataSource) -> SolverState:
        """For a source that allows several passes."""
        state = self._create_state(source, loss)
        if source.drop_absent_levels(state.summary.schema):
            state = self._create_state(source, loss)
        self._count_repeated_rows(state)
        return state

    def _fit_loss(self, family: Family | Multinomial, source: DataSource) -> tuple[Schema, Fitted]:
        state = self._create_training_state(family, source)
        return state.summary.schema, self._fit_objective(family, state)

    def _count_repeated_rows(self, state: SolverState) -> None:
        """Frequency weights of a fraction y are not its trials, which changes the likelihood."""
        summary, is_frequency = state.summary, self.weight_type == "frequency"
        if is_frequency and self._get_family().is_binary and summary.saturated_loss:
            compute_constant = partial(sum_repeated_constants, state.loss)
            summary.log_likelihood_constant = state.source.map_reduce(compute_constant)

    def _fit_objective(self, family: Family | Multinomial, state: SolverState) -> Fitted:
        objective = self._create_objective(state)
        result = minimize_objective(objective, state.source, self._create_options(), state)
        family = state.loss if isinstance(state.loss, Family) else family  # with the estimate of θ
        return self._create_attributes(family, state, objective, result)

    def _create_attributes(
        self,
        family: Family | Multinomial,
        state: SolverState,
        objective: Objective,
        result: SolverResult,
    ) -> Fitted:
        summary = state.summary
        self._warn_about_fit(result, summary.schema)
        point = LinearPredictor.from_result(result)
        if result.deviance is None:
            deviance = state.source.map_reduce(partial(compute_deviance, family, point))
        else:
            deviance = float(result.deviance[0])
        separated = np.zeros(len(point.coef), bool)
        if result.separated_columns is not None:
            separated[result.separated_columns] = True
        return {
            "coef_": point.coef.T.copy(),
            "intercept_": point.evaluate_at(0.0),
            "deviance_": deviance,
            "null_deviance_": compute_null_deviance(state),
            "n_iter_": result.n_iter,
            "rank_": result.rank,
            "aliased_": result.aliased,
            "separated_": separated,
            **describe_family(family),
            "_n_samples": summary.n_samples,
            "_has_offset": not (summary.offset_sum is None or has_formula_offset(summary.schema)),
            "_intercept_diverges": result.is_intercept_separated,
            "_log_likelihood": family.compute_log_likelihood(
                deviance, summary.total_weight, float(summary.log_likelihood_constant)
            ),
            "_inference": _explain_missing_inference(state, objective.penalty, result)
            or self._infer(family, state, result),
        }

    def _infer(
        self, family: Family | Multinomial, state: SolverState, result: SolverResult
    ) -> Inference:
        """The sampling distribution of the coefficients, with the covariance of ``cov_type``."""
        source, summary = state.source, state.summary
        if isinstance(family, Multinomial):
            inference: Inference = MultinomialInference.from_fit(state, result)
        else:
            inference = _create_inference(family, state.fit_intercept, result, summary.is_weighted)
        if not family.is_quadratic:
            inference.log_weight_sum = summary.log_weight_sum  # not that of the working weights
            inference.column_fingerprints = compute_fingerprints(source, summary.correlations)
        inference = self._apply_weight_type(inference, summary.total_weight)
        if result.n_absorbed:
            inference = inference.add_absorbed_parameters(result.n_absorbed)
        if self.cov_type == "classical":
            return inference
        if isinstance(inference, MultinomialInference):
            point = LinearPredictor.from_result(result)
            return add_class_covariance(inference, self.cov_type, source, point, self.max_lag)
        assert isinstance(family, Family)
        scorer = partial(_compute_scores, FisherScoring(family), get_linear_predictor(inference))
        return self._add_covariance(inference, source, scorer, result.n_nested)

    def _warn_about_fit(self, result: SolverResult, schema: Schema) -> None:
        warn_if_aliased(result.aliased, schema)
        if result.separated_columns is not None:
            warn(_describe_separation(result.separated_columns, schema), SeparationWarning)
        if result.is_at_boundary:
            warn(_BOUNDARY_MESSAGE, ConvergenceWarning)
        if not result.converged:
            remedy = "max_iter or the penalty" if result.n_iter >= self.max_iter else "the penalty"
            warn(
                f"{type(self).__name__} stopped after {result.n_iter:,} iterations without "
                f"converging. Raise {remedy}.",
                ConvergenceWarning,
            )

    def _create_scorer(self, scoring: Any, classes: Array | None) -> PredictionScorer | None:
        """``classes`` are a classifier's labels."""
        is_binary = self._get_family().is_binary
        return None if scoring is None else PredictionScorer(scoring, is_binary, classes)

    def _score_folds(
        self,
        data: Dataset,
        folds: Folds,
        candidates: list[Self],
        training: bool,
        scoring: str | None = None,
        verbose: bool = False,
    ) -> Scores | None:
        """The folds are fitted along the path of the candidates' penalties."""
        if len({candidate._get_reference_levels() for candidate in candidates}) > 1:
            return None
        state = self._create_state(MemorySource(data), self._select_loss(data))
        data.check_finite()
        classes = data.input_labels["y"].levels if is_classifier(self) else None
        scorer = self._create_scorer(scoring, classes)
        scores, failures = score_penalties(
            MemoryFolds(data, folds),
            [candidate._create_objective(state) for candidate in candidates],
            np.array([candidate._compute_strength(1.0) for candidate in candidates]),
            PathSettings(self._create_options(), self._is_per_weight, scorer, verbose=verbose),
            training,
        )
        if failures:
            self._warn_about_fit(failures[0], data.schema)
        return scores

    def _mark_divergent(self) -> Array:
        """A mask of each row of [intercept_, coef_]."""
        mask = np.append(self._intercept_diverges, self.separated_)
        return np.broadcast_to(mask, (np.size(self.intercept_), len(mask)))

    def _compute_covariance_factors(self) -> Array:
        factors = super()._compute_covariance_factors()
        factors[self._mark_divergent()] = np.nan
        return factors

    def _compute_stderr(self) -> Array:
        return np.where(self._mark_divergent(), np.nan, super()._compute_stderr())

    def _compute_table(self, level: float = 0.95) -> dict[str, Array]:
        table = super()._compute_table(level)
        table["coef"][self._mark_divergent()] = np.nan
        return table

    def _is_separated(self) -> bool:
        return bool(self._intercept_diverges or self.separated_.any())

    def _compute_loglik(self) -> Array:
        if self._log_likelihood is None:
            return super()._compute_loglik()
        return np.array([self._log_likelihood])

    @property
    @use_snapshot
    def r2_(self) -> float:
        """The fraction of ``null_deviance_`` that the fit explains."""
        self._check_is_fitted()
        is_defined = 0 < self.null_deviance_ < np.inf
        return 1 - self.deviance_ / self.null_deviance_ if is_defined else np.nan

    def _compute_row_influence(self, data: Dataset) -> Influence:
        inference, family = self._get_inference(), self._get_fitted_family()
        check_target_domain(family, data)
        point = get_linear_predictor(inference)

        def compute_residuals(chunk: Dataset) -> tuple[Array | None, Array, Array, Array]:
            y, eta = chunk.y[:, 0], point.predict_with_offset(chunk)
            if not np.isfinite(eta).all():
                chunk.raise_non_finite()
            _, pearson, weights = compute_working_values(FisherScoring(family), point, chunk)
            pearson *= np.sqrt(weights)
            residuals = y - family.link.compute_mean(eta)
            losses = family.compute_loss(y, eta) * (1 if chunk.weights is None else chunk.weights)
            signed = np.copysign(np.sqrt(2 * losses), residuals)
            return weights, residuals[:, None], pearson[:, None], signed[:, None]

        return self._compute_influence(data, data.n_input_rows or data.n_rows, compute_residuals)


def get_linear_predictor(inference: Inference) -> LinearPredictor:
    return LinearPredictor(
        inference.whitening.shift, float(inference.shifted_intercept[0]), inference.coef[:, 0]
    )


def _explain_missing_inference(
    state: SolverState, penalty: ElasticNetPenalty, result: SolverResult
) -> str | None:
    if penalty.positive:
        return CONSTRAINED
    if penalty:
        return PENALIZED
    if state.basis is None and (result.moments is None or result.r_factor is None):
        return "X has too many columns for its solver to factor. Use fewer columns"
    return None if result.converged else "it did not converge. Increase max_iter"


def _compute_scores(
    loss: FisherScoring, point: LinearPredictor, data: Dataset
) -> tuple[Array, Array | None]:
    """A ``Scorer`` for robust covariances."""
    _, residuals, weights = compute_working_values(loss, point, data)
    return (residuals * weights)[:, None], weights


def _create_inference(
    family: Family, fit_intercept: bool, result: SolverResult, is_weighted: bool
) -> Inference:
    moments = result.moments
    assert moments is not None
    inference = create_inference(result, moments, fit_intercept)
    if not family.is_quadratic:
        point = LinearPredictor.from_result(result)
        center = compute_center(moments, point)
        inference.target_mean = point.intercept + np.einsum("j,j", center, point.coef)[None]
        inference.is_weighted, inference.has_known_scale = is_weighted, family.has_known_dispersion
        # The weighted squares of the working residuals are Pearson's statistic.
        squares = moments.squares[-1] + moments.total_weight * moments.mean[-1] ** 2
        inference.pearson_dispersion = float(squares) / (inference.df_resid or np.nan)
    return inference


def _describe_separation(columns: Array, schema: Schema) -> str:
    if not columns.size:
        return "Separation: y is always at the end of its range, so the intercept is infinite."
    listed = format_column_names(columns, schema, "separated_", max_count=8)
    return (
        f"Separation: some rows are predicted perfectly by {listed}, so those coefficients are "
        "infinite. They are returned where the fit stopped improving, without standard errors. "
        "For finite estimates, add a penalty or drop a column."
    )
