"""Quantile regression."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.intervals import check_interval_options, compute_interval_bounds
from fastreg._estimators.lazy import wrap_prediction
from fastreg._estimators.linear_model import LinearModel, warn_if_aliased
from fastreg._estimators.marginal_effects import MarginalEffectsMixin
from fastreg._estimators.missing_inference import MissingMember
from fastreg._estimators.parameters import (
    NONE,
    OPEN_FRACTION,
    Rule,
    create_choice_rule,
    create_list_rule,
)
from fastreg._estimators.reports import add_row_count, create_untested_summary, describe_model
from fastreg._inference.inference import Inference
from fastreg._inference.quantile import CovarianceEstimator, combine_quantiles
from fastreg._io.arrays import read_numbers
from fastreg._io.dataset import Dataset
from fastreg._io.reader import read_series
from fastreg._moments.accumulation import accumulate_moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._reporting.covariance_notes import explain_negative_eigenvalues
from fastreg._reporting.fit_report import FitReport
from fastreg._reporting.hypothesis_test import HypothesisTest, create_hypothesis_test
from fastreg._reporting.quantile_plot import QUANTILE_FACT
from fastreg._reporting.summary import Summary
from fastreg._runtime.progress import show_progress
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.quadratic.direct import solve_direct
from fastreg._solvers.quantile.loss import compute_check_losses, compute_null_losses
from fastreg._solvers.quantile.solver import QuantileSolver, compute_null_space_step
from fastreg._solvers.result import SolverOptions

_MAX_QUANTILES = 1000
_NO_COVARIANCE = "it was fitted with cov_type=None. Refit with cov_type='nid'"
_NO_COEFFICIENTS = "every column of X is zero, and it has no intercept"


class QuantileRegression(MarginalEffectsMixin, LinearModel):
    """A linear model of a quantile of y: the exact minimizer of Σ w·ρ(y − intercept − x·coef).

    ρ is the check loss, r·quantile for r ≥ 0 and r·(quantile − 1) otherwise. There is no penalty.

    Parameters
    ----------
    quantile : float or list of float
        Between 0 and 1. A list of up to 1,000 gives a row of ``coef_`` and a column of
        predictions for each.
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    fit_intercept : bool
        Whether the model has an intercept.
    cov_type : {"nid", "ker", "cluster"} or None
        The covariance behind standard errors, tests and intervals. "nid" and "ker" are those of
        R's ``summary.rq``: they estimate each row's density from two more fits, or by a kernel.
        "cluster" is "ker" with errors that correlate within ``fit``'s ``clusters``. None computes
        no standard errors, and is two to three times as fast.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.
    verbose : bool
        Whether to show a progress bar over quantiles.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,) or (n_quantiles, n_coefficients)
        The coefficients, labeled by ``coef_names_``.
    intercept_ : float or ndarray of shape (n_quantiles,)
        The intercept.
    quantiles_ : ndarray of shape (n_quantiles,)
        The quantiles that were fitted.
    loss_ : float or ndarray of shape (n_quantiles,)
        The minimum of Σ w·ρ.
    pseudo_r2_ : float or ndarray of shape (n_quantiles,)
        The fraction of the best constant's loss that the fit removes (Koenker and Machado).
    rank_ : int
        The rank of the design, without its intercept.
    aliased_ : ndarray of bool
        Marks the columns that are constant or linearly dependent.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "quantile": OPEN_FRACTION | create_list_rule(OPEN_FRACTION),
        "cov_type": create_choice_rule("nid", "ker", "cluster") | NONE,
    }
    _cheapest_cov_type: ClassVar[None] = None
    quantiles_: Array
    loss_: Any
    pseudo_r2_: Any

    def __init__(
        self,
        quantile: Any = 0.5,
        *,
        formula: str | None = None,
        fit_intercept: bool = True,
        cov_type: str | None = "nid",
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.quantile = quantile
        self.formula = formula
        self.fit_intercept = fit_intercept
        self.cov_type = cov_type
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _get_reference_levels(self) -> str:
        return self._get_unpenalized_reference_levels()

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if isinstance(self.quantile, float):
            return
        if (count := np.size(self.quantile)) > _MAX_QUANTILES:
            raise ValueError(f"quantile has {count:,} entries; the limit is {_MAX_QUANTILES:,}.")
        if len(np.unique(self.quantile)) < count:
            raise ValueError(f"quantile must not repeat an entry, but is {self.quantile!r}.")

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, clusters: Any = None
    ) -> Self:
        """Fit the model to rows in memory.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,), or str
            The target. A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Multiplies each row's loss. Zero drops the row. Standard errors count each row once.
        clusters : array or frame of shape (n_samples,) or (n_samples, n_ways), or names, optional
            Each row's label, for ``cov_type="cluster"``. Several columns give multi-way clusters.
        """
        extras = {} if clusters is None else {"clusters": clusters}
        data = self._read_training_data(X, y, sample_weight, **extras)
        if extras and self.cov_type != "cluster":
            raise ValueError(f"clusters needs cov_type='cluster', not {self.cov_type!r}.")
        if self.cov_type == "cluster" and not extras:
            raise ValueError("cov_type='cluster' needs each row's label: pass clusters to fit.")
        with use_threads(self.n_jobs):
            fitted = self._fit_dataset(data)
        return self._set_fitted(data.schema, data.n_dropped, fitted)

    fit_batches = partial_fit = MissingMember(
        "fit_batches or partial_fit",
        "its exact solution needs all the rows in memory. Concatenate the batches, and call fit",
    )
    residual_scale_ = MissingMember("residual_scale_", "it has no scale parameter. See loss_")

    def _fit_dataset(self, data: Dataset) -> Fitted:
        quantiles, has_intercept = np.array(self.quantile, float, ndmin=1), self._has_intercept
        options = SolverOptions(has_intercept)
        result = solve_direct(accumulate_moments(data), ElasticNetPenalty(), options, data)
        warn_if_aliased(result.aliased, data.schema)
        assert result.moments is not None
        least_squares = Inference.from_result(result, result.moments, has_intercept)
        whitening, cov_type = least_squares.whitening, self.cov_type
        start = (
            whitening.matrix
            @ np.append(least_squares.effects, least_squares.target_mean * data.total_weight**0.5)[
                : whitening.n_parameters
            ]
        )
        solver = QuantileSolver(
            data, whitening.shift, whitening.matrix, whitening.max_inflation, start
        )
        covariance = None
        if cov_type is not None and whitening.n_parameters:
            covariance = CovarianceEstimator(cov_type, least_squares, data, solver)
        table, losses = np.empty((len(start), len(quantiles))), np.empty(len(quantiles))
        parts = [least_squares] * len(quantiles)
        with show_progress(self.verbose, "Quantiles", len(quantiles), "quantile") as advance:
            for index in np.argsort(np.abs(quantiles - 0.5)).tolist():
                solution = solver.solve(quantile := float(quantiles[index]))
                table[:, index] = solver.get_coefficients(solution)
                losses[index] = solver.compute_loss(solution)
                if covariance is not None:
                    parts[index] = covariance.estimate(quantile, solution)
                advance(1)
        if not solver.converged:
            warn(
                "QuantileRegression could not verify the optimality conditions, because of "
                "rounding errors. Rescale extreme values of X or sample_weight.",
                ConvergenceWarning,
            )
        coef, shifted_intercept = table[:-1], table[-1]
        if result.null_space is not None:
            step = compute_null_space_step(coef, result, has_intercept)
            coef, shifted_intercept = coef + step, shifted_intercept - whitening.shifted_mean @ step
        inference: Inference | str = _NO_COVARIANCE if cov_type is None else _NO_COEFFICIENTS
        if covariance is not None:
            inference = combine_quantiles(parts, coef, shifted_intercept, losses)
        null_losses = compute_null_losses(data.y[:, 0], data.weights, quantiles)
        by_quantile = {
            "coef_": coef.T.copy(),
            "intercept_": shifted_intercept - whitening.shift @ coef,
            "loss_": losses,
            "pseudo_r2_": 1 - losses / np.where(null_losses > 0, null_losses, np.nan),
        }
        is_list = np.ndim(self.quantile) > 0
        return {name: x if is_list else x[0] for name, x in by_quantile.items()} | {
            "quantiles_": quantiles,
            "rank_": result.rank,
            "aliased_": result.aliased,
            "_inference": inference,
            "_n_samples": data.n_rows,
        }

    @use_snapshot
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """D²: the fraction of the best constant's check loss that the model removes.

        It is averaged over the quantiles.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to predict.
        y : array of shape (n_samples,), or str
            Their true values. A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Their weights.
        """
        data = self._read_scoring_data(X, y, sample_weight)
        targets, predicted = self._predict_targets(data)
        row_losses = compute_check_losses(targets - predicted, self.quantiles_)
        losses = np.average(row_losses, 0, data.weights) * data.total_weight
        null_losses = compute_null_losses(targets[:, 0], data.weights, self.quantiles_)
        ratios = np.divide(losses, null_losses, out=np.sign(losses), where=null_losses > 0)
        return float(1 - ratios.mean())

    @property
    def _loss_name(self) -> str:
        """It names the quantiles, since losses at different ones cannot be compared."""
        return f"Mean check loss at {', '.join(f'{x:g}' for x in np.ravel(self.quantile))}"

    def _compute_row_losses(self, X: Any, y: Any, offset: Any = None) -> Array:
        targets = read_numbers(read_series(y, "y"), "y")[0].reshape(-1, 1)
        residuals = targets - self.predict(X).reshape(len(targets), -1)
        return compute_check_losses(residuals, self.quantiles_).mean(axis=1)

    @wrap_prediction
    def predict_interval(self, X: Any, *, level: float = 0.95, kind: str = "confidence") -> Array:
        """Intervals for the fitted quantiles: the shape of ``predict(X)``, then lower and upper.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to predict.
        level : float
            The coverage.
        kind : {"confidence"}
            For the range of a new observation, fit a pair of quantiles and call ``predict``.
        """
        inference = self._get_inference()
        check_interval_options(level, kind)
        if kind == "prediction":
            raise ValueError(
                "QuantileRegression has only kind='confidence'. For a prediction interval, fit "
                f"quantile=[{(1 - level) / 2:g}, {(1 + level) / 2:g}] and call predict."
            )
        predicted, design = self.predict(X), self._read_features(X)
        with use_threads(self.n_jobs):
            centers, variances = (
                predicted.reshape(len(predicted), -1),
                inference.compute_variances(design),
            )
            noise = np.broadcast_to(0.0, len(predicted))
            bounds = compute_interval_bounds(inference, level, centers, variances, noise)
        return bounds.reshape(*predicted.shape, 2)

    def _compute_loglik(self) -> Array:
        """That of an asymmetric Laplace error whose scale is inversely proportional to w."""
        inference, quantiles = self._get_inference(), self.quantiles_
        n = inference.n_samples
        with np.errstate(divide="ignore"):
            log_scales = np.log(inference.deviance / n / (quantiles * (1 - quantiles)))
        return inference.log_weight_sum - n * (1 + log_scales)

    def _compute_criterion(self, parameter_cost: float) -> Array:
        """As in R's quantreg, the scale does not count as a parameter."""
        return super()._compute_criterion(parameter_cost) - parameter_cost

    def _squeeze_targets(self, values: Array) -> Any:
        return values if self.coef_.ndim == 2 else values[0]

    def _get_target_names(self) -> list[str]:
        return [f"quantile {quantile:g}" for quantile in self.quantiles_]

    def _create_test(self, title: str, chi2: Array, df: int, notes: list[str]) -> HypothesisTest:
        names, df_resid = self._get_target_names(), self._get_inference().df_tests
        return create_hypothesis_test(title, names, chi2, df, df_resid, notes, self.coef_.ndim == 1)

    def _get_title(self) -> str:
        return "Quantile regression"

    def _add_goodness_of_fit(self, report: FitReport) -> None:
        report.target_names = ()
        report.headings = self._get_target_names()
        statistics = {
            QUANTILE_FACT: self.quantiles_,
            "Check loss": np.atleast_1d(self.loss_),
            "Pseudo R-squared": np.atleast_1d(self.pseudo_r2_),
        }
        report.statistics |= statistics
        report.compared += statistics

    def _explain_covariance(self, coef_names: Sequence[str]) -> list[str]:
        covariance = self._create_covariance()
        notes = explain_negative_eigenvalues(covariance, coef_names)
        if not np.isnan(covariance.compute_factors()[:, ~covariance.aliased]).any():
            return notes
        cov_type = covariance.inference.cov_type
        return [
            *notes,
            "Some standard errors are nan: too few rows near the fit measure the density of y "
            "there, as with tied y, an exact fit, a rare level or an extreme quantile."
            + " A coefficient that a single cluster determines has none either."
            * (cov_type == "cluster"),
        ]

    def _summarize_without_tests(self) -> Summary | None:
        self._check_is_fitted()
        if not isinstance(self._inference, str):
            return None
        report = describe_model(self, self._get_title())
        add_row_count(self, report)
        self._add_goodness_of_fit(report)
        report.notes.append(f"The model has no standard errors: {self._inference}.")
        return create_untested_summary(self, report)
