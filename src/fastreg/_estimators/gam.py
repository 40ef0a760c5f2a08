"""Generalized additive models."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.exceptions import ConvergenceWarning

from fastreg._design.base import Design
from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.gam_report import GAMReport
from fastreg._estimators.glm_base import SeparationWarning
from fastreg._estimators.glm_family import DEFAULT_POWER, FAMILY_RULES, describe_family
from fastreg._estimators.intervals import (
    check_interval_options,
    compute_interval_bounds,
    compute_noise_variances,
)
from fastreg._estimators.lazy import wrap_prediction
from fastreg._estimators.linear_model import DependentColumnsWarning, LinearModel
from fastreg._estimators.mean_prediction import MeanPredictor
from fastreg._estimators.missing_inference import explain_missing_inference
from fastreg._estimators.parameters import (
    BOOLEAN,
    POSITIVE,
    Rule,
    create_choice_rule,
    create_integer_rule,
    create_list_rule,
)
from fastreg._inference.additive.posterior import AdditivePosterior
from fastreg._inference.additive.term_tests import compute_basis_pvalues
from fastreg._inference.glm_intervals import compute_prediction_bounds, convert_to_means
from fastreg._io.additive import AdditiveBasis, has_known_ranges
from fastreg._io.alignment import check_row_alignment
from fastreg._io.binary_target import get_source_classes
from fastreg._io.categorical import Encoding
from fastreg._io.dates import EpochDateReader
from fastreg._io.formula.expressions import MAX_SPLINE_COLUMNS
from fastreg._io.formula.smooths import MIN_SPLINE_COUNT
from fastreg._io.offsets import add_formula_offset, has_formula_offset, read_offset
from fastreg._io.reader import Reader
from fastreg._io.source import DataSource, MemorySource
from fastreg._objective.losses.base import Family, compute_weighted_sum
from fastreg._reporting.blocks import join_names
from fastreg._runtime.progress import show_progress
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.additive.passes import Survey, survey_rows
from fastreg._solvers.additive.solver import AdditiveResult, fit_additive_model
from fastreg._solvers.newton.solver import compute_null_deviance
from fastreg._solvers.newton.state import SolverState

_SPLINE_COUNT = Rule(
    f"an integer from {MIN_SPLINE_COUNT} to {MAX_SPLINE_COLUMNS:,}",
    lambda x: create_integer_rule(MIN_SPLINE_COUNT).accepts(x) and x <= MAX_SPLINE_COLUMNS,
)
_SMOOTHING_VALUE = Rule(
    "a number from 1e-100 to 1e100", lambda x: POSITIVE.accepts(x) and 1e-100 <= x <= 1e100
)


@lru_cache
def _create_reader(owner: str, missing: str, formula: str | None, **encoding: Any) -> Reader:
    return EpochDateReader(owner, missing, Encoding("all", **encoding), formula)


@explain_missing_inference(
    "its smooths are penalized. Use summary(), predict_interval or predict_terms"
)
class GAM(RegressorMixin, GAMReport, MeanPredictor):
    """A generalized additive model: a sum of smooth functions, with smoothness chosen by REML.

    Minimizes the deviance plus, for each smooth, λ times the sum of the squared second differences
    of its cubic B-splines' coefficients.

    Parameters
    ----------
    family : str
        The likelihood, as in :class:`GLM`.
    formula : str, optional
        Terms such as "y ~ s(a, k=20) + s(hour, bs='cp') + s(b, by=g) + te(u, v) + s(shop, bs='re')
        + g". Without one, each column of numbers or dates has a smooth, and each other column a
        coefficient for each level but the first.
    n_splines : int
        The number of basis functions of each ``s()`` that has no ``k``.
    smoothing : "auto", float or dict
        "auto" chooses each λ by REML, and a number fixes them all. A dict fixes those of the terms
        that it names, as in ``smoothing_``.
    link : {"auto", "identity", "log", "logit", "probit", "cloglog", "inverse", "sqrt"}
        The function of the mean that is additive, as in :class:`GLM`.
    power : float
        The Tweedie variance is proportional to mean ** power. It is 0, or 1 or more.
    theta : float or "auto"
        The negative binomial variance is mean + mean ** 2 / theta. "auto" estimates it.
    tol : float
        The fit ends when a step would typically move the linear predictor by less than this.
    max_iter : int
        The maximum number of Newton steps.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see. The mean of
        a random effect is 0.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.
    verbose : bool
        Whether to show progress bars.

    Attributes
    ----------
    deviance_, null_deviance_ : float
        The deviance of the fit, and of the model with only the intercept and offset.
    loglik_ : float
        The log-likelihood, without the penalty. It is NaN for a family that has none.
    theta_, theta_stderr_ : float
        For the negative binomial family, as in :class:`GLM`.
    classes_ : ndarray of shape (2,)
        Only if a binomial y has two labels, other than 0 and 1. The mean is the probability of the
        second.
    n_iter_ : int
        The Newton steps taken.
    """

    _rules: ClassVar[dict[str, Rule]] = FAMILY_RULES | {
        "n_splines": _SPLINE_COUNT,
        "smoothing": create_choice_rule("auto")
        | _SMOOTHING_VALUE
        | Rule("a dict", lambda value: isinstance(value, Mapping)),
        "tol": POSITIVE,
        "max_iter": create_integer_rule(1),
    }
    _batch_extras = ("offset",)
    _loss_name = "Mean deviance"
    _takes_smooths = True
    _check_predictions: Callable[..., None] = LinearModel._check_predictions

    def __init__(
        self,
        family: str = "gaussian",
        *,
        formula: str | None = None,
        n_splines: int = 10,
        smoothing: str | float | Mapping[str, Any] = "auto",
        link: str = "auto",
        power: float = DEFAULT_POWER,
        theta: float | str = "auto",
        tol: float = 1e-6,
        max_iter: int = 100,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.family = family
        self.formula = formula
        self.n_splines = n_splines
        self.smoothing = smoothing
        self.link = link
        self.power = power
        self.theta = theta
        self.tol = tol
        self.max_iter = max_iter
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _get_reference_levels(self) -> str:
        return "all"

    def _get_training_reader(self, is_batch: bool = False) -> Reader:
        return _create_reader(type(self).__name__, self.missing, self.formula, is_batch=is_batch)

    def _get_prediction_reader(self) -> Reader:
        self._check_is_fitted()
        return _create_reader(type(self).__name__, self.missing, None, unknown=self.unknown)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None) -> Self:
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
        """
        return self._fit_source(self._create_source(X, y, sample_weight, offset=offset))

    def fit_batches(self, batches: Iterable[Any]) -> Self:
        """Fit to all the rows of some batches, holding one batch at a time.

        Parameters
        ----------
        batches : iterable of tuples
            (X, y), followed by sample_weight and offset if they are needed. They can be a
            generator only for least squares with both bounds of every smooth in ``formula``.
        """
        return self._fit_source(self._create_batch_source(batches))

    def _fit_source(self, source: DataSource) -> Self:
        family = self._get_family()
        with use_threads(self.n_jobs):
            survey = self._survey_source(family, source)
            schema = survey.summary.schema
            basis = AdditiveBasis(schema, int(self.n_splines), survey.ranges)
            arguments = basis, family, source, survey, _read_smoothing(self.smoothing, basis)
            with show_progress(self.verbose, "Newton steps", self.max_iter, "step") as advance:
                result = fit_additive_model(*arguments, self.tol, self.max_iter, advance)
            self._warn_about_fit(basis, result)
            fitted = self._create_attributes(basis, survey, result)
        if (classes := get_source_classes(source)) is not None:
            fitted["classes_"] = classes
        return self._set_fitted(schema, source.n_dropped, fitted)

    def _survey_source(self, family: Family, source: DataSource) -> Survey:
        is_least_squares_stream = family.is_quadratic and source.dataset is None
        if is_least_squares_stream and has_known_ranges(self._get_formula(None)):
            return source.map_reduce(partial(survey_rows, family, int(self.n_splines)))
        source.require_multiple_passes(
            "A GAM without lower_bound and upper_bound in every smooth of its formula"
            if is_least_squares_stream
            else type(self).__name__
        )
        survey = source.map_reduce(survey_batch := partial(survey_rows, family, None))
        has_absent_levels = source.drop_absent_levels(survey.summary.schema)
        return source.map_reduce(survey_batch) if has_absent_levels else survey

    def _create_attributes(
        self, basis: AdditiveBasis, survey: Survey, result: AdditiveResult
    ) -> Fitted:
        family, summary = result.family, survey.summary
        posterior = AdditivePosterior(
            summary.schema,
            int(self.n_splines),
            survey.ranges,
            result.spline_means,
            result.column_origin,
            result.point.coef,
            float(result.point.intercept),
            result.smoothing,
            result.gram,
            result.covariance,
            result.aliased,
            result.pearson_statistic,
            summary.n_samples,
            family.has_known_dispersion,
            summary.is_weighted,
        )
        posterior.basis = basis
        return {
            "deviance_": result.deviance,
            "null_deviance_": result.null_deviance,
            "loglik_": result.log_likelihood,
            "n_iter_": result.n_iter,
            **describe_family(family),
            "_posterior": posterior,
            "_basis_pvalues": compute_basis_pvalues(posterior, family, result.sample),
            "_has_offset": not (summary.offset_sum is None or has_formula_offset(summary.schema)),
            "_is_separated": result.separated is not None,
        }

    def _warn_about_fit(self, basis: AdditiveBasis, result: AdditiveResult) -> None:
        if result.aliased.any() and (names := basis.list_dependent_terms(result.aliased)):
            warn(
                f"These terms are constant or linearly dependent, to within rounding: "
                f"{join_names(list(map(repr, names)))}. The data do not determine their "
                "coefficients, so the smallest that fit are returned.",
                DependentColumnsWarning,
            )
        if (separated := result.separated) is not None:
            names = [repr(x.name) for x in basis.terms if separated[x.coefficients].any()]
            warn(
                f"Separation: some rows are predicted perfectly by "
                f"{join_names(names) or 'the intercept'}, so the estimate is infinite. It is "
                "returned where the fit stopped improving. Drop the term, merge levels, or make "
                "a factor a random effect with bs='re'.",
                SeparationWarning,
            )
        elif not result.converged:
            warn(
                f"{type(self).__name__} stopped after {result.n_iter:,} iterations without "
                "converging. Raise max_iter, or set smoothing.",
                ConvergenceWarning,
            )

    def _compute_eta(self, X: Any, design: Design, offset: Any) -> Array:
        offset = read_offset(offset, self._has_offset, design.shape[0], self.missing)
        with use_threads(self.n_jobs):
            eta = self._posterior.predict(self._posterior.basis.create_design(design))
            self._check_predictions(design, eta)
            add_formula_offset(eta, X, self._schema, self.missing)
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
            The coverage, on average across the rows.
        kind : {"prediction", "confidence"}
            For a new observation or for the mean, as in :class:`GLM`.
        sample_weight : float, array of shape (n_samples,) or str, optional
            The new observations' precisions, trials or exposures. A weighted model needs them for
            a prediction interval.
        offset : float, array of shape (n_samples,) or str, optional
            Required if the model was fitted with one.
        """
        posterior, family = self._get_posterior(), self._get_fitted_family()
        check_interval_options(level, kind)
        self._check_interval_kind(kind)
        check_row_alignment(X=X, sample_weight=sample_weight, offset=offset)
        design = self._read_features(X)
        noise = compute_noise_variances(posterior.is_weighted, kind, sample_weight, design.shape[0])
        eta = self._compute_eta(X, design, offset)
        family.predict_mean(eta)  # only the end of an interval may be infinite
        with use_threads(self.n_jobs):
            variances = posterior.compute_variances(posterior.basis.create_design(design))
            if kind == "prediction" and not family.is_quadratic:
                return compute_prediction_bounds(family, posterior, level, eta, variances, noise)
            bounds = compute_interval_bounds(
                posterior, level, eta[:, None], variances[:, None], noise
            )
        return convert_to_means(family, eta, bounds[:, 0])

    @wrap_prediction
    def predict_terms(self, X: Any, *, stderr: bool = False) -> Array:
        """Each term's part of the linear predictor, with a column for each of ``term_names_``.

        The columns, ``intercept_`` and any offset add up to the linear predictor.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to predict.
        stderr : bool
            Whether to return the standard errors of those values instead.
        """
        BOOLEAN.check("stderr", stderr)
        posterior = self._get_posterior()
        compute = posterior.compute_variances if stderr else posterior.predict

        def compute_terms(design: Design) -> Array:
            expanded, terms = posterior.basis.create_design(design), posterior.basis.terms
            out = np.empty((design.shape[0], len(terms)), order="F")
            for column, term in zip(out.T, terms, strict=True):
                column[:] = compute(expanded, term)
            return np.sqrt(out, out=out) if stderr else out

        return self._apply_to_complete_rows(X, compute_terms)

    @use_snapshot
    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """D²: the fraction of the null deviance that the model explains. For least squares, R².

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
        family, posterior = self._get_fitted_family(), self._posterior
        with use_threads(self.n_jobs):
            data.check_finite()
            eta = posterior.predict(posterior.basis.create_design(data.X))
            losses = family.compute_loss(data.y[:, 0], eta + data.extras.get("offset", 0))
            null_deviance = compute_null_deviance(SolverState(family, True, MemorySource(data)))
        deviance = 2 * compute_weighted_sum(losses, data.weights)
        return 1 - deviance / null_deviance if null_deviance else float(deviance == 0)


def _read_smoothing(smoothing: Any, basis: AdditiveBasis) -> Array:
    """Each penalty's λ, or NaN where it is to be chosen."""
    values = np.full(len(basis.penalties), np.nan)
    if not isinstance(smoothing, Mapping):
        return values if isinstance(smoothing, str) else np.full(len(values), float(smoothing))
    rows_by_name = dict(
        zip([x.name for x in basis.smooth_terms], basis.penalty_slices, strict=True)
    )
    for name, value in smoothing.items():
        if (rows := rows_by_name.get(name)) is None:
            names = join_names(list(map(repr, rows_by_name)))
            raise ValueError(f"smoothing has the key {name!r}, but the smooth terms are {names}.")
        (_SMOOTHING_VALUE | create_list_rule(_SMOOTHING_VALUE)).check(f"smoothing[{name!r}]", value)
        if np.size(value) not in (1, count := len(values[rows])):
            raise ValueError(f"smoothing[{name!r}] has {len(value)} entries for {count} penalties.")
        values[rows] = value
    return values
