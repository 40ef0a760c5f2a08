"""A separate least-squares or ridge fit for each group of rows."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from fastreg._design.base import Design
from fastreg._design.precision import mark_exact_columns
from fastreg._estimators.base import Fitted
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.grouped_report import compute_mean_coef, summarize_grouped_fit
from fastreg._estimators.multi_fit import MultiFitEstimator
from fastreg._estimators.streaming import BatchEstimator
from fastreg._io.alignment import check_row_alignment
from fastreg._io.batches import Batch
from fastreg._io.cluster_columns import is_column_list
from fastreg._io.column_arguments import get_column_labels
from fastreg._io.dask import Partitions
from fastreg._io.dask_guard import check_not_dask, is_dask
from fastreg._io.dataset import Dataset, raise_first_non_finite
from fastreg._io.fixed_effect import MISSING_INDEX, UNSEEN_INDEX
from fastreg._io.frame_format import OutputColumn
from fastreg._io.keys import (
    GroupKeys,
    create_group_keys,
    get_key_arguments,
    read_group_keys,
    split_key_columns,
)
from fastreg._io.labels import Labels, encode_labels
from fastreg._reporting.summary import Summary
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.multi_fit.grouped import (
    SolverSettings,
    UndeterminedFits,
    fit_groups,
    predict_groups,
    raise_non_finite,
    solve_all_moments,
)
from fastreg._solvers.multi_fit.grouped_stream import GroupMoments, summarize_groups
from fastreg._solvers.multi_fit.result import FitArrays

MAX_COLUMNS = 1_000
"""One fit's factorization cannot be interrupted, and for more columns it takes many seconds."""


class GroupedRegression(RegressorMixin, MultiFitEstimator, BatchEstimator):
    """A separate least-squares or ridge regression for each group of rows, in one call.

    Each fit has the accuracy and the rank rule of ``LinearRegression`` on the group's rows. A
    coefficient that they do not determine is NaN, and one warning counts such fits.

    Parameters
    ----------
    alpha : float
        The penalty of ``Ridge``, in each group. Above 0, the standard errors are NaN.
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b", for an X that is a frame. Levels,
        knots and scales are learned from all groups together.
    fit_intercept : bool
        Whether each group has an intercept.
    missing : {"raise", "drop"}
        What to do with rows that have missing values. A row in which only some targets are
        missing is dropped for those targets alone.
    unknown : {"raise", "mean"}
        What to predict for a group, or a level of a categorical column, that ``fit`` did not see.
        For a group, "mean" uses the mean of the groups' coefficients.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.
    verbose : bool
        Whether to show a progress bar over batches.

    Attributes
    ----------
    groups_ : ndarray of shape (n_groups,)
        The sorted keys. For several key columns, a structured array with a field for each.
    coef_, stderr_ : ndarray of shape (n_groups, p) or (n_groups, n_targets, p)
        The coefficients, labeled by ``coef_names_``, and their classical standard errors.
    intercept_, intercept_stderr_ : ndarray of shape (n_groups,) or (n_groups, n_targets)
        The intercepts and their standard errors.
    r2_, residual_scale_, n_samples_ : ndarray of shape (n_groups,) or (n_groups, n_targets)
        Each fit's R², residual standard deviation and row count.
    n_dropped_ : int
        The number of rows that missing values removed from every fit.
    """

    _fit_noun = "group"
    _batch_extras = ("groups",)
    _uses_first_row = False
    _keys: GroupKeys
    _undetermined: UndeterminedFits

    def __init__(
        self,
        *,
        alpha: float = 0.0,
        formula: str | None = None,
        fit_intercept: bool = True,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.alpha = alpha
        self.formula = formula
        self.fit_intercept = fit_intercept
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit each group. The rows may be in any order.

        Parameters
        ----------
        X : array, sparse matrix, frame or Dask collection of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,) or (n_samples, n_targets), str or list of str
            The targets. A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            A row of zero weight is dropped.
        groups : array of shape (n_samples,), frame, str, or list of columns or of str
            Each row's key, in one column or several. It is required.
        """
        if groups is None:
            raise ValueError(
                "groups is required: pass each row's key, or the names of the key columns, as "
                "fit(X, y, groups=...). For one fit to all rows, use LinearRegression."
            )
        _check_dask_groups(X, groups)
        return self._fit_source(self._create_source(X, y, sample_weight, groups=groups))

    def fit_batches(self, batches: Iterable[Any]) -> Self:
        """Fit to all the rows of some batches, holding one batch at a time.

        Parameters
        ----------
        batches : iterable of (X, y, sample_weight, groups)
            The arguments of ``fit``, of which ``sample_weight`` may be None. A group may have rows
            in any batches.
        """
        return super().fit_batches(batches)

    def _unpack_batch(self, batch: Batch) -> tuple[Any, Any, Any, dict[str, Any]]:
        if not (isinstance(batch, tuple | list) and len(batch) == 4 and batch[3] is not None):
            raise TypeError(
                "a batch must be (X, y, sample_weight, groups). sample_weight may be None."
            )
        return super()._unpack_batch(batch)

    def _read_precision(self, design: Design) -> Array:
        if (column_count := design.shape[1]) > MAX_COLUMNS:
            raise ValueError(
                f"X has {column_count:,} columns after encoding, but the limit of "
                f"GroupedRegression is {MAX_COLUMNS:,}. Fit LinearRegression to each group."
            )
        if design.shape[0] and column_count:  # a group may be deficient where all rows are not
            mark_exact_columns(design, is_deficient=True)
        return np.full(column_count, design.precision)

    def _fit_dataset(self, data: Dataset) -> Fitted:
        settings = SolverSettings(self._read_precision(data.X), self.alpha, self._has_intercept)
        codes, keys = read_group_keys(data)
        assert codes is not None
        assert keys is not None
        self._check_output_size(len(keys), data)
        results = fit_groups(data, codes, len(keys), settings, self.missing == "drop")
        return self._describe_groups(keys, *results, data.frame_library)

    def _summarize(self, data: Dataset, first_row: int) -> GroupMoments:
        return summarize_groups(data, self._read_precision(data.X), self.missing == "drop")

    def _fit_summary(self, summary: GroupMoments) -> Fitted:
        table = summary.merge_tables()
        keys = create_group_keys(table.keys, summary.column_types)
        settings = SolverSettings(summary.precision, self.alpha, self._has_intercept)
        results = solve_all_moments(table.moments, table.row_counts.T.copy(), settings)
        return self._describe_groups(keys, *results, summary.frame_library)

    def _describe_groups(
        self, keys: GroupKeys, fits: FitArrays, undetermined: UndeterminedFits, library: str
    ) -> Fitted:
        fitted = self._describe_fits(fits, len(undetermined.indices), library)
        return fitted | {"_keys": keys, "_undetermined": undetermined}

    def _get_frame_keys(self) -> dict[str, OutputColumn]:
        return self._keys.get_output_columns()

    @property
    @use_snapshot
    def groups_(self) -> Array:
        """The key of each row of ``coef_``."""
        self._check_is_fitted()
        return self._keys.to_numpy()

    @cached_property
    def _mean_coef_(self) -> Array:
        """The trailing underscore makes the next fit delete it."""
        return compute_mean_coef(self._fits)

    def _get_default_groups(self, X: Any, groups: Any) -> Any:
        """``groups``, or the names of the key columns if X has them."""
        self._check_is_fitted()
        if groups is not None:
            return groups
        if not set(names := self._keys.names) <= set(get_column_labels(X) or ()):
            raise ValueError(
                f"groups is required, unless X is a frame with the key columns {list(names)}; "
                "got groups=None."
            )
        return list(names) if names[1:] else names[0]

    @use_snapshot
    def predict(self, X: Any, groups: Any = None) -> Any:
        """Each row's prediction by its group's fit: NaN if that fit does not determine it.

        Parameters
        ----------
        X : array, sparse matrix, frame or Dask collection of shape (n_samples, n_features)
            The rows to predict. A Dask collection gives a lazy array.
        groups : array of shape (n_samples,), frame, str, or list of columns or of str, optional
            Each row's key. By default, the columns of X with the names of the keys in ``fit``.
        """
        groups = self._get_default_groups(X, groups)
        _check_dask_groups(X, groups)
        X, arguments = self._resolve_columns(X, self._schema, groups=groups)
        if is_dask(X):
            return self._predict_lazily(Partitions(X, arguments, self.n_jobs))
        check_not_dask(type(self).__name__, **arguments)
        columns = split_key_columns(arguments["groups"])
        check_row_alignment(X=X, **columns)
        design = self._read_features(X)
        labels = {name: encode_labels(x, name, validate=False) for name, x in columns.items()}
        for name, column in labels.items():
            if len(column.codes) != design.shape[0]:
                raise ValueError(
                    f"X has {design.shape[0]} rows, but {name} has {len(column.codes)}."
                )
            if self.missing != "drop" and (rows := np.flatnonzero(column.missing)).size:
                raise_first_non_finite(name, (rows, rows, np.full(len(rows), np.nan)))
        predictions = self._predict_groups(design, labels)
        return predictions[:, 0] if self._schema.flat_target else predictions

    def _predict_lazily(self, partitions: Partitions) -> Any:
        model = copy.copy(self)  # set_params must not change the result
        example = np.empty((0, *self.intercept_.shape[1:]))
        return partitions.stack(
            lambda _, batch: model.predict(*batch) if batch[0].shape[0] else example, example
        )

    def _predict_groups(self, design: Design, labels: dict[str, Labels]) -> Array:
        with use_threads(self.n_jobs):
            is_used = None
            if self.missing == "drop":  # an unseen key is no error in an incomplete row
                is_used = np.ones(design.shape[0], bool)
                is_used[self._find_incomplete_rows(design)] = False
            groups = self._keys.find_groups(labels, self.unknown, is_used)
            if is_used is not None:
                groups[~is_used] = MISSING_INDEX
            predictions = predict_groups(design, groups, self._fits, self._undetermined)
            if self.unknown == "mean" and (unseen := np.flatnonzero(groups == UNSEEN_INDEX)).size:
                mean = self._mean_coef_
                predictions[unseen] = design.take(unseen).dot(mean[1:], None, mean[0])
            is_suspect = self._undetermined.indices.size or not np.isfinite(predictions).all()
            if is_used is None and is_suspect:
                self._find_incomplete_rows(design)
        return predictions

    @use_snapshot
    def score(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> float:
        """R² of the predictions for all groups together, averaged over the targets.

        It is NaN if the fits do not determine some prediction.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to predict.
        y : array of shape (n_samples,) or (n_samples, n_targets), str or list of str
            Their true values. A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Their weights.
        groups : array of shape (n_samples,), frame, str, or list of columns or of str, optional
            As in ``predict``.
        """
        groups = self._get_default_groups(X, groups)
        data = self._read_scoring_data(X, y, sample_weight, groups=groups)
        is_present = ~np.isnan(data.y)
        if np.isinf(data.y).any() or not (self.missing == "drop" or is_present.all()):
            raise_non_finite(data, self.missing == "drop")
        labels = {name: data.get_labels(name) for name in get_key_arguments(data)}
        predictions = self._predict_groups(data.X, labels)
        if predictions.shape != data.y.shape:
            raise ValueError(
                f"y has {data.y.shape[1]} target(s), but the model has {predictions.shape[1]}."
            )
        if np.isnan(predictions[is_present]).any():
            return np.nan
        weights = np.ones(data.n_rows) if data.weights is None else data.weights
        scores = [
            r2_score(actual[rows], predicted[rows], sample_weight=weights[rows])
            for actual, predicted, rows in zip(data.y.T, predictions.T, is_present.T, strict=True)
            if rows.any()
        ]
        return float(np.mean(scores))

    @use_snapshot
    def summary(
        self, level: float = 0.95, *, cov_type: str = "fama-macbeth", max_lag: int | None = None
    ) -> Summary:
        """The mean of the groups' coefficients, with errors from their spread across groups.

        Parameters
        ----------
        level : float
            The intervals' coverage.
        cov_type : {"fama-macbeth", "newey-west"}
            "fama-macbeth" treats the groups as independent. "newey-west" allows autocorrelation
            between groups, whose one key column must hold times.
        max_lag : int, optional
            The largest lag of "newey-west", in groups. By default ⌊T^¼⌋ for T groups.
        """
        return summarize_grouped_fit(self._restore_fit_parameters(), level, cov_type, max_lag)

    def _requires_groups(self) -> bool:
        return True

    def get_metadata_routing(self) -> Any:
        """The metadata that each method requests, for scikit-learn's routing."""
        requests = super().get_metadata_routing()
        for method in (requests.predict, requests.score):
            if method.requests["groups"] is None:
                method.add_request(param="groups", alias=True)
        return requests


def _check_dask_groups(X: Any, groups: Any) -> None:
    if is_column_list(groups) and is_dask(X):
        raise TypeError(
            "groups is a list of columns, which a Dask X cannot partition. Pass them as one frame "
            "or matrix, or pass their names."
        )
