"""Least squares over rolling, expanding or exponentially weighted windows."""

from typing import Any, ClassVar, Self

import numpy as np

from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.multi_fit import MultiFitEstimator
from fastreg._estimators.parameters import NONE, POSITIVE, Rule, create_integer_rule
from fastreg._io.alignment import check_row_alignment
from fastreg._io.dataset import Dataset, raise_first_non_finite
from fastreg._io.frame_format import OutputColumn
from fastreg._io.keys import read_group_keys
from fastreg._io.row_keys import RowKeys, create_row_keys
from fastreg._io.times import Duration, Times, parse_duration, read_times
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.multi_fit.rolling import fit_windows
from fastreg._solvers.multi_fit.windows import create_windows

_MAX_COLUMNS = 500  # eight windows are solved at once, which Ctrl-C cannot interrupt
_DURATION = Rule(
    "a positive duration (a timedelta, or a string such as '30d', '1h30m', '6mo' or '10i')",
    lambda value: parse_duration(value) is not None,
)


def _exclude_timedelta(rule: Rule) -> Rule:
    """A NumPy timedelta is an integer type."""
    return Rule(rule.description, lambda x: not isinstance(x, np.timedelta64) and rule.accepts(x))


class RollingRegression(MultiFitEstimator):
    """A least-squares fit for each row, to a window of rows that ends at it.

    Each window has the accuracy and the rank rule of :class:`LinearRegression` on its rows, and the
    work does not depend on its length. Results are in the order of the input's rows. With a
    two-dimensional y, each has an axis of length n_targets after the first.

    Parameters
    ----------
    window : int, timedelta, str or None
        A number of rows, a duration, or None for all rows so far. A duration d covers the times in
        (t - d, t]. As a string it is like "30d", "1h30m" or "6mo", or "10i" for a numeric time.
    min_periods : int, optional
        A window with fewer usable rows gives NaN. By default, ``window`` if that is a number of
        rows, and otherwise the number of coefficients with the intercept.
    halflife : float, timedelta or str, optional
        The number of rows, or the duration, after which a row's weight has halved.
    alpha : float
        A ridge penalty on each window's coefficients, as in :class:`Ridge`. If it is positive,
        standard errors are NaN.
    fit_intercept : bool
        Whether each window has an intercept.
    formula : str, optional
        The response and terms, such as ``"y ~ x + log(size)"``, for a frame.
    missing : {"raise", "drop"}
        What to do with missing values. A dropped row keeps its slot in a window, but is not
        counted. A missing target drops its row for that target alone.
    n_jobs : int, optional
        The number of threads. By default, that of BLAS.

    Attributes
    ----------
    coef_, stderr_ : ndarray of shape (n_samples, n_features)
        Each window's coefficients, and their classical standard errors. A coefficient that the
        window does not determine is NaN.
    intercept_, intercept_stderr_, r2_, residual_scale_ : ndarray of shape (n_samples,)
        Each window's intercept, its standard error, R² and residual standard deviation.
    n_samples_ : ndarray of shape (n_samples,)
        The number of usable rows in each window.
    one_step_predictions_ : ndarray of shape (n_samples,)
        Each row's prediction by the last window of its group that ends strictly earlier.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "window": NONE | _exclude_timedelta(create_integer_rule(1)) | _DURATION,
        "min_periods": NONE | _exclude_timedelta(create_integer_rule(1)),
        "halflife": NONE | _exclude_timedelta(POSITIVE) | _DURATION,
    }
    _fit_noun = "window"
    _missing_targets = "never"  # such a row still has a one-step prediction

    _row_keys: RowKeys
    _predictions: Array
    _effective_counts: Array | None

    def __init__(
        self,
        window: Any,
        *,
        min_periods: int | None = None,
        halflife: Any = None,
        alpha: float = 0.0,
        fit_intercept: bool = True,
        formula: str | None = None,
        missing: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self.window = window
        self.min_periods = min_periods
        self.halflife = halflife
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.formula = formula
        self.missing = missing
        self.n_jobs = n_jobs

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
    ) -> Self:
        """Fit the window that ends at each row.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors. Without ``time``, the rows of each group are in order.
        y : array of shape (n_samples,) or (n_samples, n_targets), or str or list of str
            The targets, or their column names in X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Precision weights. A row of zero weight is dropped.
        groups : array of shape (n_samples,), frame, str or list, optional
            One or more columns of labels, or their names. No window crosses a group.
        time : array of shape (n_samples,) or str, optional
            Dates, timedeltas or numbers that order the rows. A duration requires it.
        """
        self._check_parameters()
        window, halflife = self._read_lengths(time is not None)
        time_name = time if isinstance(time, str) else getattr(time, "name", None)
        X, arguments = self._resolve_columns(
            X, None, y=y, sample_weight=sample_weight, groups=groups, time=time
        )
        time = arguments.pop("time")
        data = self._read_training_data(X, **arguments)
        row_count = data.n_input_rows or data.n_rows
        self._check_output_size(row_count, data)
        if data.X.shape[1] > _MAX_COLUMNS:
            raise ValueError(
                f"X has {data.X.shape[1]:,} columns after encoding, but the limit of "
                f"RollingRegression is {_MAX_COLUMNS}. Is a key among the predictors?"
            )
        indexes = check_row_alignment(data.input_indexes, time=time)
        times = None if time is None else read_times(time, row_count, type(self).__name__)
        dropped_count = self._count_dropped_rows(data, times)
        has_intercept = self._has_intercept
        min_count = window if isinstance(window, int) else max(data.X.shape[1] + has_intercept, 1)
        with use_threads(self.n_jobs):
            codes, keys = read_group_keys(data, all_input_rows=True)
            windows = create_windows(
                row_count, codes, times, window, halflife, self.min_periods or min_count
            )
            result = fit_windows(data, windows, self.alpha, has_intercept, self.missing == "drop")
        index = next(iter(indexes.values()), None) if data.frame_library == "pandas" else None
        fitted = self._describe_fits(result.fits, result.undetermined_count, data.frame_library)
        fitted |= {
            "_row_keys": create_row_keys(keys, codes, time, time_name, index),
            "_predictions": result.predictions,
            "_effective_counts": result.effective_counts,
        }
        return self._set_fitted(data.schema, dropped_count, fitted)

    def _read_lengths(
        self, has_time: bool
    ) -> tuple[int | Duration | None, float | Duration | None]:
        """``window`` and ``halflife``, each as a number of rows or a duration."""
        window, halflife = parse_duration(self.window), parse_duration(self.halflife)
        if (window or halflife) and not has_time:
            name = "window" if window else "halflife"
            raise ValueError(
                f"{name}={getattr(self, name)!r} is a duration, so fit needs time: a column name, "
                "an array, or X.index."
            )
        length = None if window or self.window is None else int(self.window)
        if length and (self.min_periods or 0) > length:
            raise ValueError(f"min_periods={self.min_periods} exceeds window={length}.")
        return window or length, halflife or (self.halflife and float(self.halflife))

    def _count_dropped_rows(self, data: Dataset, times: Times | None) -> int:
        """With those that ``data`` holds but no fit uses. Raises for a time that is missing."""
        rows = np.empty(0, np.intp) if times is None else times.missing_rows
        if data.row_numbers is not None and rows.size:
            rows = np.flatnonzero(np.isin(data.row_numbers, rows))
        if self.missing != "drop":
            entries = rows, rows, np.full(len(rows), np.nan)
            raise_first_non_finite("time", entries, row_numbers=data.row_numbers)
            return 0
        candidates = np.flatnonzero(np.isnan(data.y[:, 0]))
        rows = np.union1d(rows, candidates[np.isnan(data.y[candidates]).all(axis=1)])
        if len(rows) == data.n_rows:
            raise ValueError("Every row has a missing value in X, y or time, so none is left.")
        return data.n_dropped + len(rows)

    @property
    @use_snapshot
    def one_step_predictions_(self) -> Array:
        """Each row's prediction from strictly earlier rows: NaN where they do not determine it."""
        self._check_is_fitted()
        return self._predictions[0] if self._schema.flat_target else self._predictions.T

    def _get_frame_keys(self) -> dict[str, OutputColumn]:
        return self._row_keys.get_output_columns()

    def _get_frame_index(self) -> Any:
        return self._row_keys.create_index()

    def _get_frame_extras(self) -> dict[str, Array]:
        return {"one_step_prediction": self._predictions.T}
