"""Generalized linear models."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin, clone

from fastreg._design.base import Design
from fastreg._estimators.absorbed_glm import AbsorbingGLM
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.fixed_effects import check_not_absorbed
from fastreg._estimators.glm_base import GLM_RULES
from fastreg._estimators.glm_family import DEFAULT_POWER, FAMILY_RULES
from fastreg._estimators.glm_path import compute_glm_path
from fastreg._estimators.intervals import (
    check_interval_options,
    compute_interval_bounds,
    compute_noise_variances,
)
from fastreg._estimators.lazy import wrap_prediction
from fastreg._estimators.mean_prediction import MeanPredictor
from fastreg._estimators.parameters import Rule
from fastreg._estimators.robust_covariance import RobustEstimator
from fastreg._inference.glm_intervals import compute_prediction_bounds, convert_to_means
from fastreg._inference.influence import Influence
from fastreg._io.alignment import check_row_alignment
from fastreg._io.binary_target import get_source_classes
from fastreg._io.offsets import add_formula_offset, read_offset
from fastreg._io.source import DataSource, MemorySource
from fastreg._reporting.path import Path
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.solver import compute_null_deviance
from fastreg._solvers.newton.state import SolverState

_SEPARATED_VARIANCE = 100.0  # of the linear predictor: a 95% interval of ±20


class GLM(RegressorMixin, MeanPredictor, AbsorbingGLM):
    """A generalized linear model, fitted by Newton's method.

    Minimizes deviance / (2·Σw) + alpha·l1_ratio·‖coef‖₁ + alpha·(1 − l1_ratio)·‖coef‖² / 2.
    Without a penalty it has the inference of :class:`LinearRegression`.

    Parameters
    ----------
    family : str
        The likelihood: "gaussian", "binomial", "poisson", "gamma", "inverse_gaussian", "tweedie",
        "negative_binomial", "quasipoisson" or "quasibinomial". A binomial y is one of two labels,
        or the fraction of successes in ``sample_weight`` trials.
    link : {"auto", "identity", "log", "logit", "probit", "cloglog", "inverse", "sqrt"}
        The function of the mean that is linear in X. "auto" is the identity for the Gaussian
        family, the logit for the binomial ones, and the log for all others.
    power : float
        The Tweedie variance is proportional to mean ** power. It is 0, or 1 or more.
    theta : float or "auto"
        The negative binomial variance is mean + mean ** 2 / theta. "auto" estimates it.
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    alpha : float
        The strength of the penalty. The intercept is never penalized.
    l1_ratio : float
        0 for a ridge penalty, 1 for the lasso.
    fit_intercept : bool
        Whether the model has an intercept.
    standardize : bool
        Whether to penalize the coefficients of standardized columns, so that units do not matter.
        ``coef_`` is in the columns' own units either way.
    penalty_factor : array of shape (n_features,) or dict, optional
        Multiplies each column's penalty. 0 leaves a column unpenalized.
        With a ``formula``, it has an entry for each term, or maps some terms to their factors.
    feature_groups : "terms", int, list or dict, optional
        Groups of columns that the L1 term selects together, as the group lasso: a label for each
        column, lists of names or indices, or a group size. "terms" makes a group of each term or
        categorical column.
    positive : bool
        Whether coefficients must be 0 or more. The model then has no standard errors.
    cov_type : {"classical", "HC0", "HC1", "HC2", "HC3", "cluster", "newey-west", "driscoll-kraay"}
        As in :class:`LinearRegression`. The robust types also allow for overdispersion.
    max_lag : int, optional
        The largest lag of "newey-west" and "driscoll-kraay". The default is ⌊T^¼⌋ for T periods.
    weight_type : {"precision", "frequency"}
        Whether ``sample_weight`` divides a row's variance, or counts identical rows.
    tol : float
        The fit ends with a step that typically moves the linear predictor by less than this.
    max_iter : int
        The maximum number of Newton steps.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The coefficients of the linear predictor, labeled by ``coef_names_``.
    intercept_ : float
        Its intercept.
    deviance_, null_deviance_ : float
        The deviance of the fit, and of the model with only the intercept and offset.
    dispersion_ : float
        Without a penalty, Pearson's estimate. It is 1 for the binomial, Poisson and negative
        binomial families.
    theta_, theta_stderr_ : float
        For the negative binomial family. θ is infinite if y is not overdispersed. Its standard
        error is then NaN, as it is for a given θ.
    classes_ : ndarray of shape (2,)
        Only if a binomial y has two labels, other than 0 and 1. The mean is the probability of the
        second.
    separated_ : ndarray of bool
        Marks the coefficients that have no finite estimate.
    aliased_ : ndarray of bool
        Without a penalty, marks the columns that are constant or linearly dependent.
    fixed_effects_ : dict
        For each term after the formula's "|", the pair of its ``levels`` and their ``estimates``.
    n_singletons_, n_separated_ : int
        The rows that such a fit leaves out: the only ones of a level, and those that it predicts
        perfectly.
    n_iter_ : int
        The Newton steps taken on all the rows.
    """

    _rules: ClassVar[dict[str, Rule]] = GLM_RULES | FAMILY_RULES
    _batch_extras = ("offset", *RobustEstimator._batch_extras)
    _shared_parameters = ("alpha", "l1_ratio")

    def __init__(
        self,
        family: str = "gaussian",
        *,
        link: str = "auto",
        power: float = DEFAULT_POWER,
        theta: float | str = "auto",
        formula: str | None = None,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        feature_groups: Any = None,
        positive: bool = False,
        cov_type: str = "classical",
        max_lag: int | None = None,
        weight_type: str = "precision",
        tol: float = 1e-8,
        max_iter: int = 100,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self.family = family
        self.link = link
        self.power = power
        self.theta = theta
        self.formula = formula
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.feature_groups = feature_groups
        self.positive = positive
        self.cov_type = cov_type
        self.max_lag = max_lag
        self.weight_type = weight_type
        self.tol = tol
        self.max_iter = max_iter
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs

    @property
    @use_snapshot
    def dispersion_(self) -> float:
        """The factor of the variance function in the variance of a row with weight 1."""
        if self._get_fitted_family().has_known_dispersion:
            return 1.0
        return float(self._get_inference().dispersion[0])

    def _compute_strength(self, total_weight: float) -> float:
        return float(self.alpha * total_weight)

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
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
            The target.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Multiplies each row's deviance. A row of zero weight is dropped.
        offset : float, array of shape (n_samples,) or str, optional
            A known term of the linear predictor, such as the logarithm of an exposure.
        clusters : array or frame of shape (n_samples,) or (n_samples, n_ways), or names, optional
            Each row's label, for ``cov_type="cluster"``. Several columns give multi-way clusters.
        time : array of shape (n_samples,) or str, optional
            Each row's period, as a number or a date, for "newey-west" and "driscoll-kraay". By
            default, its position among the rows of its group.
        groups : array of shape (n_samples,) or str, optional
            Each row's unit in a panel, for the same two.
        """
        extras = {"offset": offset, "clusters": clusters, "time": time, "groups": groups}
        return self._fit_source(self._create_source(X, y, sample_weight, **extras))

    def fit_batches(self, batches: Iterable[Any]) -> Self:
        """Fit to all the rows of some batches, holding one batch at a time.

        Parameters
        ----------
        batches : iterable of tuples
            (X, y), followed by as many of sample_weight, offset, clusters, time and groups as are
            needed, each of which may be None. Every Newton step reads them all, so they cannot be
            a generator.
        """
        return self._fit_source(self._create_batch_source(batches))

    def _fit_source(self, source: DataSource) -> Self:
        source.require_multiple_passes(type(self).__name__)
        with use_threads(self.n_jobs):
            schema, fitted = self._fit_loss(self._get_family(), source)
        if (classes := get_source_classes(source)) is not None:
            fitted["classes_"] = classes
        return self._set_fitted(schema, source.n_dropped, fitted)

    @use_snapshot
    def compute_path(
        self,
        X: Any,
        y: Any = None,
        alphas: Any = 100,
        *,
        eps: float | None = None,
        sample_weight: Any = None,
        offset: Any = None,
    ) -> Path:
        """The fits for a decreasing sequence of penalties. The estimator is not changed.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,), or str
            The target.
            A str names a column of X. Omit y if ``formula`` has a response.
        alphas : int or array
            The penalties, or how many to space evenly in their logarithm. Those start where every
            penalized coefficient is zero, or nearly so for a ridge penalty.
        eps : float, optional
            The smallest of those over the largest: by default 1e-3, or 1e-2 if X is wide. A ridge
            path runs a thousand times as far. A default path is longer if some columns are in
            units so small that the penalty would still suppress them.
        sample_weight : array of shape (n_samples,) or str, optional
            Multiplies each row's deviance.
        offset : float, array of shape (n_samples,) or str, optional
            A known term of the linear predictor.
        """
        model = clone(self).set_params(alpha=1.0)  # so that no reference level is dropped
        data = model._read_training_data(X, y, sample_weight, offset=offset)
        with use_threads(self.n_jobs):
            return compute_glm_path(model, self._get_family(), data, alphas, eps)

    def _compute_eta(self, X: Any, design: Design, offset: Any) -> Array:
        offset = read_offset(offset, self._has_offset, design.shape[0], self.missing)
        with use_threads(self.n_jobs):
            eta = self._compute_linear_predictor(design)
            self._check_input_rows(design, eta)
            add_formula_offset(eta, X, self._schema, self.missing)
            self._add_effects(X, design, eta)
        return eta if offset is None else np.add(eta, offset, out=eta)

    @wrap_prediction
    def predict_interval(
        self,
        X: Any,
        *,
        level: float = 0.95,
        kind: str = "prediction",
        sample_weight: Any = None,
        offset: Any = None,
    ) -> Array:
        """The lower and upper ends of an interval for each row, as an array of shape (n, 2).

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to predict.
        level : float
            The coverage.
        kind : {"prediction", "confidence"}
            "confidence" is for the mean: the linear predictor's interval, through the inverse
            link. "prediction" is for a new observation: quantiles of the family's distribution,
            widened for the uncertainty of the mean. Quasi families have none.
        sample_weight : float, array of shape (n_samples,) or str, optional
            The new observations' precisions, trials or exposures. A weighted model needs them for
            a prediction interval.
        offset : float, array of shape (n_samples,) or str, optional
            Required if the model was fitted with one.
        """
        inference, family = self._get_inference(), self._get_fitted_family()
        check_not_absorbed(inference, "predict_interval")
        check_interval_options(level, kind)
        self._check_interval_kind(kind)
        check_row_alignment(X=X, sample_weight=sample_weight, offset=offset)
        design = self._read_features(X)
        noise = compute_noise_variances(inference.is_weighted, kind, sample_weight, design.shape[0])
        eta = self._compute_eta(X, design, offset)[:, None]
        family.predict_mean(eta)  # only the end of an interval may be infinite
        with use_threads(self.n_jobs):
            variances = inference.compute_variances(design)
            if inference.meat is not None and self._is_separated():
                # Separated rows have no residuals, so a sandwich would give them a small variance.
                classical = inference.whitening.leverage_form(design)
                variances[classical > _SEPARATED_VARIANCE] = np.nan
            if kind == "prediction" and not family.is_quadratic:
                rows = eta[:, 0], variances[:, 0], noise
                return compute_prediction_bounds(family, inference, level, *rows)
            bounds = compute_interval_bounds(inference, level, eta, variances, noise)
        return convert_to_means(family, eta[:, 0], bounds[:, 0])

    @use_snapshot
    def influence(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> Influence:
        """Leverages, residuals and Cook's distances of training rows, without refitting.

        The standardized and studentized residuals are of the deviance. Whatever involves leaving
        out a row is a one-step approximation, unless the model is least squares.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows that the model was fitted on, or some of them.
        y : array of shape (n_samples,), or str
            Their targets.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Their weights, if the fit had any.
        offset : float, array of shape (n_samples,) or str, optional
            Their offsets, if the fit had any.
        """
        data = self._read_with_offset(X, y, sample_weight, offset)
        return self._compute_row_influence(data)

    @use_snapshot
    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """D²: the fraction of the null deviance (intercept and offset) that the model explains.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to predict.
        y : array of shape (n_samples,), or str
            Their true values.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Their weights.
        offset : float, array of shape (n_samples,) or str, optional
            Required if the model was fitted with one.
        """
        data = self._read_with_offset(X, y, sample_weight, offset)
        family = self._get_fitted_family()
        with use_threads(self.n_jobs):
            null_deviance = compute_null_deviance(SolverState(family, True, MemorySource(data)))
            coef = np.asarray(self.coef_, np.float64)
            point = LinearPredictor(np.zeros(len(coef)), float(self.intercept_), coef)
            deviance = self._compute_scored_deviance(point, data)
        return 1 - deviance / null_deviance if null_deviance else float(deviance == 0)
