"""Robust regression by M-estimation."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.inference import create_inference_attributes
from fastreg._estimators.intervals import check_interval_options, compute_interval_bounds
from fastreg._estimators.lazy import wrap_prediction
from fastreg._estimators.linear_model import (
    LinearModel,
    check_result,
    get_coefficient_attributes,
)
from fastreg._estimators.marginal_effects import MarginalEffectsMixin
from fastreg._estimators.missing_inference import InferenceError
from fastreg._estimators.parameters import (
    POSITIVE,
    Rule,
    create_choice_rule,
    create_integer_rule,
)
from fastreg._estimators.robust_covariance import COVARIANCE_RULES, RobustEstimator
from fastreg._inference.inference import Inference
from fastreg._inference.m_estimation import apply_curvature, create_m_inference
from fastreg._inference.sandwich import add_robust_covariance
from fastreg._io.arrays import read_numbers
from fastreg._io.dataset import Dataset
from fastreg._io.reader import read_series
from fastreg._io.source import DataSource
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._objective.losses.bisquare import Bisquare
from fastreg._objective.losses.huber import Huber
from fastreg._objective.losses.robust import RobustLoss
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._reporting.fit_report import FitReport
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.term import select_uneliminated_solver
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions
from fastreg._solvers.robust.residuals import compute_scores
from fastreg._solvers.robust.solver import RobustFit, solve_robust

_LOSSES: dict[str, type[RobustLoss]] = {loss.name: loss for loss in (Huber, Bisquare)}
_EQUAL_WEIGHT_TOL = 1e-10
_EXACT_ROW_FACTOR = 1000  # a row of high leverage amplifies the rounding errors of an exact fit


class RobustRegression(MarginalEffectsMixin, LinearModel, RobustEstimator):
    """A linear model that outliers in y do not distort: the M-estimate of R's ``MASS::rlm``.

    Minimizes Σ w·ρ(residual / scale), where the scale is the median absolute residual over 0.6745.

    Parameters
    ----------
    loss : {"huber", "bisquare"}
        ρ. Huber's limits the influence of a large residual. Tukey's bisquare removes it, and starts
        from Huber's fit because it has local minima.
    threshold : float or "auto"
        The residual, in units of the scale, beyond which Huber's loss is linear and the bisquare
        constant. "auto" is 1.345 and 4.685, which are 95% efficient for normal errors.
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    fit_intercept : bool
        Whether the model has an intercept.
    cov_type : {"classical", "HC0", "HC1", "HC2", "HC3", "cluster", "newey-west", "driscoll-kraay"}
        As in :class:`LinearRegression`. "classical" is Huber's covariance, as in ``summary.rlm``,
        or "HC1" for unequal weights that are not frequencies.
    max_lag : int, optional
        The largest lag of "newey-west" and "driscoll-kraay". The default is ⌊T^¼⌋ for T periods.
    weight_type : {"precision", "frequency"}
        Whether the standard errors count each row once, or ``sample_weight`` times.
    tol : float
        The fit ends when the next step would move the fitted values by less than this many scales.
    max_iter : int
        The maximum number of steps for each loss.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The coefficients, labeled by ``coef_names_``.
    intercept_ : float
        The intercept.
    scale_ : float
        The robust standard deviation of the residuals: 0 if most rows are fitted exactly.
    threshold_ : float
        The threshold that was used.
    aliased_ : ndarray of bool
        Marks the columns that are constant or linearly dependent.
    n_iter_ : int
        The steps taken on all the rows, including the least-squares start.
    """

    _rules: ClassVar[dict[str, Rule]] = COVARIANCE_RULES | {
        "loss": create_choice_rule(*_LOSSES),
        "threshold": create_choice_rule("auto") | POSITIVE,
        "tol": POSITIVE,
        "max_iter": create_integer_rule(1),
    }
    _loss_name: ClassVar[str] = "Mean absolute error"
    """Of cross-validation. Squares would let held-out outliers select the model, and ρ depends on
    each fit's own scale."""
    scale_: float
    threshold_: float
    _robust_loss_name: str
    _rounding: float

    def __init__(
        self,
        loss: str = "huber",
        *,
        threshold: float | str = "auto",
        formula: str | None = None,
        fit_intercept: bool = True,
        cov_type: str = "classical",
        max_lag: int | None = None,
        weight_type: str = "precision",
        tol: float = 1e-7,
        max_iter: int = 200,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self.loss = loss
        self.threshold = threshold
        self.formula = formula
        self.fit_intercept = fit_intercept
        self.cov_type = cov_type
        self.max_lag = max_lag
        self.weight_type = weight_type
        self.tol = tol
        self.max_iter = max_iter
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs

    def _get_reference_levels(self) -> str:
        return self._get_unpenalized_reference_levels()

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        clusters: Any = None,
        time: Any = None,
        groups: Any = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,), or str
            The target. A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Multiplies each row's loss, and its count in the median. Zero drops the row.
        clusters : array or frame of shape (n_samples,) or (n_samples, n_ways), or names, optional
            Each row's label, for ``cov_type="cluster"``. Several columns give multi-way clusters.
        time : array of shape (n_samples,) or str, optional
            Each row's period, as a number or a date, for "newey-west" and "driscoll-kraay". By
            default, its position among the rows of its group.
        groups : array of shape (n_samples,) or str, optional
            Each row's unit in a panel, for the same two.
        """
        extras = {"clusters": clusters, "time": time, "groups": groups}
        return self._fit_source(self._create_source(X, y, sample_weight, **extras))

    def fit_batches(self, batches: Iterable[Any]) -> Self:
        """Fit to all the rows of some batches, holding one batch at a time.

        Parameters
        ----------
        batches : iterable of tuples
            (X, y), followed by as many of sample_weight, clusters, time and groups as are needed,
            each of which may be None. Every step reads them all, so they cannot be a generator.
        """
        return self._fit_source(self._create_batch_source(batches))

    def _fit_source(self, source: DataSource) -> Self:
        source.require_multiple_passes(type(self).__name__)
        loss_class = _LOSSES[self.loss]
        is_default = isinstance(self.threshold, str)
        loss = loss_class(loss_class.default_threshold if is_default else float(self.threshold))
        penalty, options = ElasticNetPenalty(), SolverOptions(self._has_intercept)
        with use_threads(self.n_jobs):
            rows: Dataset | Moments | None = source.dataset
            if rows is None:
                rows = source.map_reduce(compute_factored_moments)
                if source.drop_absent_levels(rows.schema):
                    rows = self._remove_absent_levels(rows)
            cov_type = self._select_cov_type(rows)
            if cov_type != "classical" and isinstance(rows, Dataset):
                options.solver = select_uneliminated_solver(rows.X)  # the bread is a dense matrix
            start = solve_quadratic(rows, penalty, options)
            check_result(start, rows.schema)
            fitted = create_inference_attributes(start, penalty, options)
            options.tol, options.max_iter = self.tol, self.max_iter
            fit = solve_robust(loss, source, start, options)
            if isinstance(inference := fitted["_inference"], Inference):
                fitted["_inference"] = self._infer(inference, loss, fit, cov_type)
            else:
                fitted["_inference"] = "X has too many columns to factor. Use fewer columns"
        if not fit.converged:
            warn(
                f"RobustRegression stopped after {fit.n_iter:,} iterations without converging. "
                "Raise max_iter.",
                ConvergenceWarning,
            )
        intercept = np.array([fit.point.evaluate_at(0.0)])
        fitted |= get_coefficient_attributes(fit.point.coef[:, None], intercept, rows.schema)
        fitted["_n_samples"] = rows.n_rows if isinstance(rows, Dataset) else rows.n_samples
        return self._set_fitted(rows.schema, source.n_dropped, fitted | _get_attributes(loss, fit))

    def _select_cov_type(self, rows: Dataset | Moments) -> str:
        """Huber's covariance is too small for unequal weights, unless they count rows."""
        if self.cov_type != "classical" or self.weight_type == "frequency":
            return self.cov_type
        if isinstance(rows, Dataset):
            count, log_sum = rows.n_rows, rows.weight_summary[2]
        else:
            count, log_sum = rows.n_samples, rows.log_weight_sum
        # The geometric mean equals the arithmetic one only for equal weights.
        is_equal = math.log(rows.total_weight / count) - log_sum / count < _EQUAL_WEIGHT_TOL
        return "classical" if is_equal else "HC1"

    def _infer(
        self, least_squares: Inference, loss: RobustLoss, fit: RobustFit, cov_type: str
    ) -> Inference | str:
        if not fit.converged:
            return "it did not converge. Increase max_iter"
        inference = self._apply_weight_type(least_squares, least_squares.whitening.total_weight)
        inference = create_m_inference(inference, loss, fit)
        if fit.is_exact and self.weight_type != "frequency":
            count = fit.residuals.map_reduce(partial(_count_exact_rows, fit.rounding))
            if count <= inference.whitening.n_parameters:  # any such rows can be fitted exactly
                inference.pearson_dispersion = math.nan
        if fit.is_exact or cov_type == "classical":
            return inference
        scorer = partial(compute_scores, loss, fit.scale)
        inference = add_robust_covariance(inference, cov_type, fit.residuals, scorer, self.max_lag)
        return apply_curvature(inference, loss, fit)

    @use_snapshot
    def robust_weights(self, X: Any, y: Any = None) -> Array:
        """Each row's weight in the fit, from 1 down to 0 for an outlier. NaN for a dropped row.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows, which need not be those that the model was fitted on.
        y : array of shape (n_samples,), or str
            Their targets. A str names a column of X. Omit y if ``formula`` has a response.
        """
        data = self._read_scoring_data(X, y)
        residuals = np.subtract(*self._predict_targets(data))[:, 0]
        weights = np.full(data.n_input_rows or data.n_rows, np.nan)
        rows = slice(None) if data.row_numbers is None else data.row_numbers
        if self.scale_:
            loss = _LOSSES[self._robust_loss_name](self.threshold_)
            weights[rows] = loss.compute_weights(residuals / self.scale_)
        else:
            weights[rows] = np.abs(residuals) <= _EXACT_ROW_FACTOR * self._rounding
        return weights

    def _compute_row_losses(self, X: Any, y: Any, offset: Any = None) -> Array:
        return np.abs(read_numbers(read_series(y, "y"), "y")[0].ravel() - self.predict(X))

    @wrap_prediction
    def predict_interval(self, X: Any, *, level: float = 0.95, kind: str = "prediction") -> Array:
        """The lower and upper ends of an interval for each row, as an array of shape (n, 2).

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to predict.
        level : float
            The coverage.
        kind : {"prediction", "confidence"}
            "confidence" is for the fitted value. "prediction" is for a new observation that is not
            an outlier, whose error is normal with standard deviation ``scale_``.
        """
        inference = self._get_inference()
        check_interval_options(level, kind)
        predicted, design = self.predict(X)[:, None], self._read_features(X)
        with use_threads(self.n_jobs):
            variances = inference.compute_variances(design)
            variances += (kind == "prediction") * self.scale_**2
            noise = np.broadcast_to(0.0, len(predicted))
            return compute_interval_bounds(inference, level, predicted, variances, noise)[:, 0]

    @property
    @use_snapshot
    def residual_scale_(self) -> float:
        """The same as ``scale_``."""
        self._check_is_fitted()
        return self.scale_

    def _compute_loglik(self) -> Array:
        raise InferenceError("RobustRegression has no likelihood, and so no AIC or BIC.")

    def _get_title(self) -> str:
        return "Robust regression"

    def _add_goodness_of_fit(self, report: FitReport) -> None:
        report.header["Loss"] = f"{self._robust_loss_name}, threshold {self.threshold_:g}"
        report.statistics["Residual scale"] = self.scale_
        report.compared.append("Residual scale")
        if not self.scale_:
            rows = "weight is in rows that" if self._get_inference().is_weighted else "rows"
            report.notes.append(
                f"At least half the {rows} are fitted exactly, so the scale is zero."
            )


def _count_exact_rows(rounding: float, residuals: Dataset) -> int:
    return int(np.count_nonzero(np.abs(residuals.y) <= _EXACT_ROW_FACTOR * rounding))


def _get_attributes(loss: RobustLoss, fit: RobustFit) -> Fitted:
    return {
        "scale_": 0.0 if fit.is_exact else fit.scale,
        "threshold_": loss.threshold,
        "n_iter_": 1 + fit.n_iter,
        "_robust_loss_name": loss.name,
        "_rounding": fit.rounding,
    }
