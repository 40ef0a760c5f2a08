"""Univariate feature selection."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression

from fastreg._design.layout import to_column_major
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.missing_inference import explain_missing_inference
from fastreg._estimators.parameters import Rule, create_choice_rule, create_integer_rule
from fastreg._estimators.selector import Selector, compute_ranks
from fastreg._estimators.selector_reports import summarize_filter_selector
from fastreg._inference.univariate import UnivariateFits, analyze_class_variance, fit_univariate
from fastreg._inference.univariate_terms import find_joint_terms, retest_terms
from fastreg._io.alignment import check_row_alignment
from fastreg._io.categorical import validate_categorical_column
from fastreg._io.dask_guard import check_not_dask
from fastreg._io.dataset import Dataset
from fastreg._io.frames import wrap_feature_frame
from fastreg._io.labels import encode_labels
from fastreg._io.schema import Schema
from fastreg._model_selection.folds import resolve_seed
from fastreg._reporting.summary import Summary
from fastreg._runtime.threads import parallel_map, use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.subset.marginality import find_marginality

_NEIGHBOR_COUNT = 3


@explain_missing_inference(
    "it only scores columns, in scores_ and pvalues_. Fit LinearRegression or GLM to transform(X)",
    fitted_attributes=("pvalues_",),
)
class FilterSelector(Selector):
    """Choose the k columns that are each most strongly related to y.

    A categorical column is scored whole, by one-way analysis of variance. A text or categorical y
    holds class labels, across which each column gets an analysis of variance. With a ``formula``,
    the features are its terms. An interaction is tested given the terms that it contains, and is
    chosen only together with them.

    Parameters
    ----------
    k : int or "all"
        How many columns to choose. If X has fewer, all are chosen.
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    method : {"f", "correlation", "mutual_info"}
        "f" ranks by the F test's p-value, and "correlation" by the size of Pearson's r. They differ
        only for categorical columns. "mutual_info" also finds nonlinear relations, with
        scikit-learn's estimate, which is far slower and takes no weights.
    random_state : int, Generator, RandomState or None
        Seeds the jitter with which "mutual_info" breaks ties.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        How ``transform`` encodes a level that ``fit`` did not see, if there is a ``formula``.
    n_jobs : int, optional
        The number of threads. By default, the thread limit of BLAS.

    Attributes
    ----------
    support_ : ndarray of bool, of shape (n_features_in_,)
        A mask of the chosen columns.
    ranking_ : ndarray of shape (n_features_in_,)
        Each column's rank, from 1 for the strongest. Constant columns come last.
    scores_ : ndarray of shape (n_features_in_,)
        The F statistic, the correlation with its sign, or the mutual information in nats.
    pvalues_ : ndarray of shape (n_features_in_,) or None
        Of the F test, not adjusted for the number of columns. None for "mutual_info".
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "k": create_integer_rule(0) | create_choice_rule("all"),
        "method": create_choice_rule("f", "correlation", "mutual_info"),
    }
    _encodes_target = True

    def __init__(
        self,
        k: int | str = 10,
        *,
        formula: str | None = None,
        method: str = "f",
        random_state: Any = 0,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self.k = k
        self.formula = formula
        self.method = method
        self.random_state = random_state
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Score and rank the columns.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The columns to choose from.
        y : array of shape (n_samples,), or str
            The target: numbers, or class labels as text or with a categorical dtype.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's precision. A row of zero weight is dropped.
        """
        X, arguments = self._resolve_columns(X, None, y=y, sample_weight=sample_weight)
        y, sample_weight = arguments.values()
        check_not_dask(type(self).__name__, y=y)
        if (codes := _read_class_codes(y)) is not None:
            check_row_alignment(X=X, y=y, sample_weight=sample_weight)
        has_classes = codes is not None
        data = self._read_training_data(X, codes if has_classes else y, sample_weight)
        with use_threads(self.n_jobs):
            fits, pvalues = (analyze_class_variance if has_classes else fit_univariate)(data), None
            if self.formula is not None:
                retest_terms(data, fits, has_classes)
            if self.method == "mutual_info":
                seed = resolve_seed(self.random_state)
                scores = strength = _compute_mutual_information(data, fits, seed, has_classes)
            else:
                pvalues, strength = fits.p_values, np.abs(fits.correlation)
                scores = fits.f_values if self.method == "f" else fits.correlation
                if self.method == "f" and (data.schema.categoricals or self.formula is not None):
                    strength = -fits.compute_log_p_values(pvalues)
        ranking = compute_ranks(np.where(fits.df > 0, -strength, 1.0))
        count = len(ranking) if self.k == "all" else int(self.k)
        support = _select_by_rank(ranking, count, data.schema)
        fitted = {"support_": support, "ranking_": ranking, "scores_": scores, "pvalues_": pvalues}
        return self._set_fitted(data.schema, data.n_dropped, fitted)

    @use_snapshot
    def summary(self) -> Summary:
        """The columns in order of rank, with their scores."""
        return summarize_filter_selector(self)


def _select_by_rank(ranking: Array, count: int, schema: Schema) -> Array:
    """A mask of the best terms. One is skipped if it and its margins would exceed ``count``."""
    if (marginality := find_marginality(schema)) is None:
        return ranking <= count
    selected: set[int] = set()
    for term in np.argsort(ranking).tolist():
        added = {term, *marginality.get_margins(term).tolist()} - selected
        if len(selected) + len(added) <= count:
            selected |= added
    return np.isin(np.arange(len(ranking)), list(selected))


def _read_class_codes(y: Any) -> Array | None:
    """Codes in y's shape, with NaN for a missing label. None unless y is text or categorical."""
    frame = None if type(y) is np.ndarray else wrap_feature_frame(y, None)
    if frame is not None:
        if frame.shape[1] != 1:
            return None
        series = frame.get_column(frame.columns[0])
        if series.dtype.is_numeric():
            return None
        column = series.to_native()
    else:
        array = np.asanyarray(y)
        if array.dtype.kind not in "OSTU" or array.shape[1:] not in ((), (1,)) or not array.ndim:
            return None
        column = (np.asarray(y, object) if isinstance(y, list | tuple) else array).ravel()
    labels = encode_labels(column, "y")
    if not labels.is_declared:
        levels = labels.levels.tolist()
        if not any(isinstance(level, str | bytes) for level in levels):
            return None
        validate_categorical_column("y", levels, len(labels.codes), labels)
    codes = np.where(labels.missing, np.nan, labels.codes)
    return codes[:, None] if len(getattr(y, "shape", ())) == 2 else codes


def _compute_mutual_information(
    data: Dataset, fits: UnivariateFits, seed: int, has_classes: bool
) -> Array:
    if data.weights is not None and np.ptp(data.weights):
        raise ValueError("method='mutual_info' cannot weight rows, except by 0 to drop them.")
    if data.n_rows <= _NEIGHBOR_COUNT:
        raise ValueError(
            f"method='mutual_info' requires more than {_NEIGHBOR_COUNT} rows, but X has "
            f"{data.n_rows} sample(s)."
        )
    design, schema = to_column_major(data.X), data.schema
    for term in find_joint_terms(schema):
        if not schema.is_categorical[term]:
            raise ValueError(
                f"method='mutual_info' scores one column or one factor at a time, but the term "
                f"{schema.input_names[term]!r} has several columns. Use method='f'."
            )
    input_indices, is_categorical = schema.input_indices, schema.is_categorical.tolist()
    # scikit-learn's jitter grows with a column's distance from zero, so the median is subtracted.
    y = data.y[:, 0] - (0 if has_classes else np.median(data.y))
    estimate = mutual_info_classif if has_classes else mutual_info_regression

    def score_column(column: int) -> float:
        if not (fits.df[column] and y.any()):
            return 0.0
        part = design.select_columns(np.flatnonzero(input_indices == column))
        x = part.dot(np.arange(1.0, part.shape[1] + 1)[:, None])  # indicators become codes
        x = x if is_categorical[column] else x - np.median(x)
        return estimate(
            x,
            y,
            discrete_features=is_categorical[column],
            n_neighbors=_NEIGHBOR_COUNT,
            random_state=seed % 2**32,
        )[0]

    return np.array(parallel_map(score_column, range(schema.n_features)))
