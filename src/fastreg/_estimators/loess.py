"""Local regression: LOESS and LOWESS."""

from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import stdtrit

from fastreg._design.base import Design
from fastreg._estimators.base import Regressor
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.intervals import check_interval_options, compute_noise_variances
from fastreg._estimators.lazy import wrap_prediction
from fastreg._estimators.missing_inference import InferenceError, explain_missing_inference
from fastreg._estimators.parameters import (
    BOOLEAN,
    NONE,
    POSITIVE,
    Rule,
    create_choice_rule,
    create_integer_rule,
)
from fastreg._estimators.reports import describe_model
from fastreg._inference.loess import (
    LoessStatistics,
    compute_leave_one_out_residuals,
    compute_lookup_df,
    compute_statistics,
)
from fastreg._io.alignment import check_row_alignment
from fastreg._io.dataset import Dataset
from fastreg._io.dates import DateReader, read_dates
from fastreg._io.formula.parser import Formula
from fastreg._io.reader import Reader, read_vector, require_rows
from fastreg._kernels.loess.array_ops import has_nan
from fastreg._kernels.loess.local_fit import KERNELS
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.scores import Scores, score_splits
from fastreg._reporting.summary import Summary
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.loess.model import LoessModel, fit_and_predict, fit_loess
from fastreg._solvers.loess.neighbors import LocalFitOptions
from fastreg._solvers.loess.training_data import TrainingData, create_training_data

_FRACTION = Rule("above 0 and at most 1", lambda value: POSITIVE.accepts(value) and value <= 1)
_LOWESS_READER = Reader("lowess")
_get_date_reader = lru_cache(DateReader)


@explain_missing_inference(
    "it has no global coefficients. Use predict_interval(X, kind='confidence') for the "
    "uncertainty of the fit, and local_coef(X) for its slopes"
)
class Loess(Regressor):
    """Local regression: a weighted least-squares polynomial around each query.

    Parameters
    ----------
    span : float
        The fraction of the rows in each neighborhood. Above 1, the radius is the largest distance
        times ``sqrt(span)``.
    degree : {0, 1, 2}
        Of the local polynomial. 0 is kernel regression, and 2 includes cross terms.
    formula : str, optional
        The predictors in R's notation, such as "y ~ log(a) + b", for an X that is a frame.
    kernel : {"tricube", "epanechnikov", "gaussian"}
        How weight falls with distance. The Gaussian's standard deviation is the radius.
    bandwidth : float, optional
        A fixed radius, which replaces ``span``. It is in the units of one predictor (days, for
        dates), and in the scaled units of several.
    robust_iter : int
        The number of robustness iterations, for outliers. 3 is R's ``family="symmetric"``.
    normalize : bool
        Whether to divide several predictors by their trimmed standard deviations.
    surface : {"auto", "direct"}
        "direct" solves at every query. "auto" does too, except with several predictors and many
        rows, where it interpolates within ``tol``.
    tol : float
        The error allowed in an interpolated fit, as a fraction of the standard deviation of y.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.

    Attributes
    ----------
    fitted_values_ : ndarray of shape (n_samples,)
        The fit at each row of the training X, rows of zero weight included.
    approximation_error_ : float
        The largest error that checks found in an interpolated fit, as a fraction of the standard
        deviation of y. 0 for an exact fit.
    df_ : float
        The degrees of freedom of the fit: the sum of its leverages. Computed on first use.
    df_resid_ : float
        The residual degrees of freedom. Computed on first use.
    residual_scale_ : float
        The estimated standard deviation of a row of weight 1. Computed on first use.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "span": POSITIVE,
        "degree": Rule(
            "0, 1 or 2", lambda value: create_integer_rule(0).accepts(value) and value <= 2
        ),
        "kernel": create_choice_rule(*KERNELS),
        "bandwidth": NONE | POSITIVE,
        "robust_iter": create_integer_rule(0),
        "normalize": BOOLEAN,
        "surface": create_choice_rule("auto", "direct"),
        "tol": POSITIVE,
    }
    _shared_parameters = ("span", "degree", "kernel", "bandwidth", "robust_iter", "surface", "tol")
    _requires_terms = True

    fitted_values_: Array
    approximation_error_: float
    _model: LoessModel

    def __init__(
        self,
        span: float = 0.75,
        degree: int = 2,
        *,
        formula: str | None = None,
        kernel: str = "tricube",
        bandwidth: float | None = None,
        robust_iter: int = 0,
        normalize: bool = True,
        surface: str = "auto",
        tol: float = 1e-3,
        missing: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self.span = span
        self.degree = degree
        self.formula = formula
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.robust_iter = robust_iter
        self.normalize = normalize
        self.surface = surface
        self.tol = tol
        self.missing = missing
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model, which keeps a copy of the rows.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The predictors, which must be numbers or dates. Dates are measured in days.
        y : array of shape (n_samples,), or str
            The target.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's precision. A row of zero weight is in no neighborhood.
        """
        X, arguments = self._resolve_columns(X, None, y=y, sample_weight=sample_weight)
        data = self._read_training_data(X, **arguments)
        with use_threads(self.n_jobs):
            model, _ = fit_loess(self._create_training_data(data), *self._get_fit_settings())
            fitted = _compute_fitted_values(model, X, data)
        state = {"fitted_values_": fitted, "approximation_error_": model.error, "_model": model}
        return self._set_fitted(data.schema, data.n_dropped, state)

    @wrap_prediction
    def predict(self, X: Any) -> Array:
        """The local fit at each row, inside the training data or not.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The queries.
        """
        design = self._read_features(X)
        with use_threads(self.n_jobs):
            predicted = self._predict_design(design)
            if has_nan(predicted):
                self._find_incomplete_rows(design)
        return predicted

    @use_snapshot
    def local_coef(self, X: Any) -> Array:
        """Each row's local intercept, which is its prediction, then its slope in each predictor.

        The slope in a column of dates is per day.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The queries.

        Returns
        -------
        ndarray of shape (n_samples, 1 + n_features)
        """
        return self._apply_to_complete_rows(X, lambda rows: self._model.compute_local_coef(rows))

    @wrap_prediction
    def predict_interval(
        self, X: Any, *, level: float = 0.95, kind: str = "prediction", sample_weight: Any = None
    ) -> Array:
        """The lower and upper limit of an interval at each row. It does not allow for bias.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The queries.
        level : float
            The probability that the interval covers.
        kind : {"prediction", "confidence"}
            For a new observation, or for the mean.
        sample_weight : float, array of shape (n_samples,) or str, optional
            The weights of the new observations. A weighted model's prediction interval needs them.

        Returns
        -------
        ndarray of shape (n_samples, 2)
        """
        check_interval_options(level, kind)
        check_row_alignment(X=X, sample_weight=sample_weight)
        n_rows, is_weighted = self._read_features(X).shape[0], self._model.training.is_weighted
        noise = compute_noise_variances(is_weighted, kind, sample_weight, n_rows)
        if self.df_resid_ == 0:
            raise InferenceError(
                "The fit passes through every point, which leaves no residuals to measure its "
                "error by. Use a larger span or bandwidth, or a lower degree."
            )
        fit, variance = self._apply_to_complete_rows(X, self._model.predict_with_variance).T
        margin = np.sqrt(variance + noise)
        margin *= self.residual_scale_ * stdtrit(self._lookup_df_, 0.5 + 0.5 * level)
        return np.column_stack([fit - margin, fit + margin])

    @property
    @use_snapshot
    def df_(self) -> float:
        return self._statistics_.trace

    @property
    @use_snapshot
    def df_resid_(self) -> float:
        return self._statistics_.residual_df

    @property
    @use_snapshot
    def residual_scale_(self) -> float:
        return self._statistics_.residual_scale

    @use_snapshot
    def summary(self) -> Summary:
        """The settings and statistics of the fit, as text or a notebook table."""
        statistics, model = self._statistics_, self._model
        options = model.options
        report = describe_model(self, "Local regression")
        entries = report.statistics
        entries["Observations"] = len(model.fitted)
        if self.n_dropped_:
            entries["Dropped rows"] = self.n_dropped_
        radius_parameter = "span" if options.bandwidth is None else "bandwidth"
        entries |= {
            radius_parameter.title(): getattr(options, radius_parameter),
            "Degree": options.degree,
            "Kernel": options.kernel,
            "Robust": model.robustness is not None,
            "Degrees of freedom": statistics.trace,
            "Equivalent parameters": statistics.squared_norm,
            "Residual degrees of freedom": statistics.residual_df,
            "Residual scale": statistics.residual_scale,
        }
        if model.mesh is not None:
            entries["Approximation error"] = model.error
        report.compared += ["Observations", "Residual scale"]
        return report.create_summary()

    # These names end in an underscore so that the next fit clears them.
    @cached_property
    def _statistics_(self) -> LoessStatistics:
        self._check_is_fitted()
        with use_threads(self.n_jobs):
            return compute_statistics(self._model)

    @cached_property
    def _lookup_df_(self) -> float:
        with use_threads(self.n_jobs):
            return compute_lookup_df(self._model, self._statistics_)

    def _get_training_reader(self, is_batch: bool = False) -> Reader:
        return _get_date_reader(type(self).__name__, self.missing, formula=self.formula)

    def _get_prediction_reader(self) -> Reader:
        self._check_is_fitted()
        return _get_date_reader(type(self).__name__, self.missing)

    def _check_formula(self, formula: Formula) -> None:
        super()._check_formula(formula)
        if any(len(term) > 1 for term in formula.terms):
            raise ValueError(
                f"formula={formula.text!r} has an interaction, but Loess lets all its predictors "
                "interact. Write a + b, or I(a * b) for their product as a predictor."
            )

    def _create_training_data(self, data: Dataset) -> TrainingData:
        if data.schema.categoricals:
            name = data.schema.input_names[data.schema.categoricals[0].column]
            raise ValueError(
                f"Loess measures distances between rows, but column {name!r} is categorical. "
                "Fit each level by itself, or give the levels numbers."
            )
        return create_training_data(data, self.normalize)

    def _get_fit_settings(self) -> tuple[LocalFitOptions, int, float | None]:
        bandwidth = None if self.bandwidth is None else float(self.bandwidth)
        options = LocalFitOptions(float(self.span), bandwidth, int(self.degree), self.kernel)
        return options, self.robust_iter, float(self.tol) if self.surface == "auto" else None

    def _predict_design(self, design: Design) -> Array:
        return _predict_finite(self._model, design)

    def _score_folds(
        self, data: Dataset, folds: Folds, candidates: list[Self], training: bool
    ) -> Scores:
        """Candidates share the sorted rows. With cv="loo", each needs only one fit."""
        settings = [candidate._get_fit_settings() for candidate in candidates]
        if folds.allows_approximation:
            rows = self._create_training_data(data)
            held_out, residuals = zip(
                *(compute_leave_one_out_residuals(rows, *s) for s in settings), strict=True
            )
            train_error = np.average(np.square(residuals), 1, data.weights) if training else None
            return Scores.from_folds(np.square(held_out), data.weights, train_error)

        def compute_errors(train: Dataset, test: Dataset) -> Array:
            rows, X = self._create_training_data(train), test.X.to_dense()
            residuals = [test.y[:, 0] - fit_and_predict(rows, *s, X) for s in settings]
            return np.average(np.square(residuals), 1, test.weights)

        data.check_finite()
        return score_splits(data, folds, compute_errors, training)


def _predict_finite(model: LoessModel, design: Design) -> Array:
    """Predictions, and NaN for rows that are not finite."""
    X = design.to_dense()
    is_finite = np.isfinite(X)
    if 0 < np.count_nonzero(is_finite) == X.size:
        return model.predict(X)
    predicted, complete = np.full(len(X), np.nan), is_finite.all(axis=1)
    if complete.any():
        predicted[complete] = model.predict(X[complete])
    return predicted


def _compute_fitted_values(model: LoessModel, X: Any, data: Dataset) -> Array:
    """At every row of the X that ``data`` was read from, dropped rows too."""
    fitted = model.training.restore_row_order(model.fitted + model.training.y_center)
    if (kept := data.row_numbers) is None:
        return fitted
    design, _ = DateReader("Loess").read_features(X, data.schema)
    values, dropped = np.empty(design.shape[0]), np.ones(design.shape[0], bool)
    values[kept], dropped[kept] = fitted, False
    values[dropped] = _predict_finite(model, design.take(np.flatnonzero(dropped)))
    return values


def lowess(
    x: Any, y: Any, frac: float = 2 / 3, iterations: int = 3, *, weights: Any = None
) -> Array:
    """Cleveland's robust scatterplot smoother: exact local lines with tricube weights.

    Parameters
    ----------
    x, y : arrays of shape (n_samples,)
        The points, in any order. x may hold dates.
    frac : float
        The fraction of the points in each neighborhood, at most 1.
    iterations : int
        The number of robustness iterations, which downweight outliers.
    weights : array of shape (n_samples,), optional
        Each point's precision.

    Returns
    -------
    ndarray of shape (n_samples,)
        The fitted values, in the order of ``x``.
    """
    _FRACTION.check("frac", frac)
    Loess._rules["robust_iter"].check("iterations", iterations)
    if not (type(x) is type(y) is np.ndarray and x.dtype.kind == "f"):
        check_row_alignment(x=x, y=y, weights=weights)
        if dates := read_dates(x, "x"):
            x = dates.to_days(dates.describe_column(0).origin)
    X, y = _read_finite_vector(x, "x")[:, None], _read_finite_vector(y, "y")
    data = require_rows(_LOWESS_READER.read_dataset(X, y, weights))
    options = LocalFitOptions(float(frac), None, 1, "tricube")
    model, _ = fit_loess(create_training_data(data, normalize=False), options, iterations, None)
    return _compute_fitted_values(model, X, data)


def _read_finite_vector(values: Any, name: str) -> Array:
    vector = read_vector(values, name)
    is_finite = np.isfinite(vector)
    if np.count_nonzero(is_finite) < len(vector):
        row = is_finite.argmin()
        found = "infinity" if np.isinf(vector[row]) else "NaN or a missing value"
        raise ValueError(f"{name} contains {found} at row {row}.")
    return vector
