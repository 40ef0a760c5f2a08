"""Logistic regression as a classifier."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin, clone

from fastreg._estimators.absorbed_glm import AbsorbingGLM
from fastreg._estimators.classifier import LabelEstimator
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.glm_base import GLM_RULES
from fastreg._estimators.glm_path import compute_glm_path
from fastreg._estimators.lazy import wrap_prediction
from fastreg._estimators.multinomial_report import MultinomialReport
from fastreg._estimators.parameters import NONE, POSITIVE, Rule, create_choice_rule
from fastreg._inference.influence import Influence
from fastreg._io.classes import (
    ClassTotals,
    apply_classes,
    create_class_source,
    encode_target,
    find_class_indices,
)
from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels, to_python_values
from fastreg._io.source import DataSource, MemorySource
from fastreg._kernels.glm import write_class_probabilities
from fastreg._model_selection.folds import Folds, check_fold_classes
from fastreg._model_selection.scores import Scores
from fastreg._objective.losses import FAMILIES
from fastreg._objective.losses.base import Family
from fastreg._objective.losses.multinomial import Multinomial, compute_log_probabilities
from fastreg._reporting.path import Path
from fastreg._runtime.threads import parallel_ranges, use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.newton.multinomial.passes import compute_probabilities
from fastreg._solvers.newton.passes import LOSS_ROW_WORK


class LogisticRegression(ClassifierMixin, AbsorbingGLM, MultinomialReport, LabelEstimator):
    """Logistic regression: the binomial :class:`GLM` for two labels, and multinomial for more.

    Minimizes Σ w·log-loss + alpha·l1_ratio·‖coef‖₁ + alpha·(1 − l1_ratio)·‖coef‖² / 2.

    Parameters
    ----------
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    alpha : float
        The strength of the penalty, as in scikit-learn: :class:`GLM`'s ``alpha`` times Σw. 0
        removes it, and gives the model standard errors and a ``summary``.
    C : float, optional
        1 / ``alpha``, as an alternative to it. ``np.inf`` removes the penalty.
    l1_ratio : float
        0 for a ridge penalty, 1 for the lasso.
    fit_intercept : bool
        Whether the model has an intercept. It is never penalized.
    class_weight : dict or "balanced", optional
        Multiplies the weights of each label's rows. "balanced" gives every class the same total.
    standardize : bool
        Whether to penalize the coefficients of standardized columns, so that units do not matter.
        ``coef_`` is in the columns' own units either way.
    penalty_factor : array of shape (n_features,), optional
        Multiplies each column's penalty. 0 leaves a column unpenalized.
    feature_groups : "terms", int, list or dict, optional
        Groups of columns that the L1 term selects together, as the group lasso: a label for each
        column, lists of names or indices, or a group size. "terms" makes a group of each term or
        categorical column.
    positive : bool
        Whether coefficients must be 0 or more, for two classes. There are then no standard errors.
    cov_type : {"classical", "HC0", "HC1", "HC2", "HC3", "cluster", "newey-west", "driscoll-kraay"}
        As in :class:`GLM`, for a fit without a penalty. "HC2" and "HC3" need two classes.
    max_lag : int, optional
        The largest lag of "newey-west" and "driscoll-kraay". The default is ⌊T^¼⌋ for T periods.
    weight_type : {"precision", "frequency"}
        Whether ``sample_weight`` only multiplies a row's log-likelihood, or counts identical rows.
    tol : float
        The fit ends with a step that typically moves the log-odds by less than this.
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
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    coef_ : ndarray of shape (1, n_coefficients) or (n_classes, n_coefficients)
        The coefficients, labeled by ``coef_names_``. For two classes they give the log-odds of the
        second. For more, the difference of two rows gives the log-odds of their classes.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercept, or intercepts that sum to zero.
    deviance_, null_deviance_, separated_ : as in :class:`GLM`
        The deviance is twice the total log-loss.
    fixed_effects_, n_singletons_, n_separated_ : as in :class:`GLM`
        Terms after the formula's "|" need two classes and no penalty.
    n_iter_ : ndarray of shape (1,)
        The Newton steps taken on all the rows.
    """

    _rules: ClassVar[dict[str, Rule]] = GLM_RULES | {
        "C": NONE
        | POSITIVE
        | Rule("np.inf", lambda value: isinstance(value, float) and value == math.inf),
        "class_weight": NONE
        | create_choice_rule("balanced")
        | Rule(
            "a dict of weights above 0",
            lambda value: isinstance(value, Mapping) and all(map(POSITIVE.accepts, value.values())),
        ),
    }
    _shared_parameters: ClassVar[tuple[str, ...]] = ("alpha", "C", "l1_ratio")
    _is_per_weight = False

    def __init__(
        self,
        *,
        formula: str | None = None,
        alpha: float = 1.0,
        C: float | None = None,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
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
        self.formula = formula
        self.alpha = alpha
        self.C = C
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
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

    def _get_family(self) -> Family:
        return FAMILIES["binomial"]

    def _get_fitted_family(self) -> Family:
        """For any number of classes: the link, the dispersion and the tests are the binomial's."""
        self._check_is_fitted()
        return self._get_family()

    def _compute_strength(self, total_weight: float) -> float:
        return float(self.alpha) if self.C is None else 1 / float(self.C)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.C is not None and self.alpha != 1:
            raise ValueError(
                f"Set either alpha or C, but not both; got alpha={self.alpha!r} and C={self.C!r}. "
                "alpha is 1 / C: pass C=None to use alpha."
            )
        if self.class_weight is not None and self.weight_type == "frequency":
            raise ValueError(
                "class_weight must be None with weight_type='frequency', whose weights count rows."
            )

    def _get_unpenalized_setting(self) -> str:
        if self.C is not None:
            return "C=np.inf"
        return "alpha=0 or C=np.inf" if self.alpha == 1 else "alpha=0"

    def _read_fitted_classes(self, X: Any, y: Any, sample_weight: Any) -> Dataset:
        """Rows for a fitted model, with y as indices into ``classes_``."""
        return apply_classes(self.classes_, None, self._read_scoring_data(X, y, sample_weight))

    def _create_loss(self, n_classes: int) -> Family | Multinomial:
        if n_classes == 2:
            return self._get_family()
        if self.positive:
            raise ValueError(
                f"positive=True needs two classes, but y has {n_classes:,}. Adding a constant to "
                "every class's coefficient leaves the probabilities unchanged, so signs constrain "
                "nothing."
            )
        if self.cov_type in ("HC2", "HC3"):
            raise ValueError(
                f"cov_type={self.cov_type!r} needs leverages, and so two classes, but y has "
                f"{n_classes:,}. Use cov_type='HC1'."
            )
        return Multinomial(n_classes)

    def _select_loss(self, data: Dataset) -> Family | Multinomial:
        return self._create_loss(len(data.input_labels["y"].levels))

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
            Labels of any type, with two or more distinct values.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's weight. They are not normalized, so they scale against ``alpha``.
        clusters : array or frame of shape (n_samples,) or (n_samples, n_ways), or names, optional
            Each row's label, for ``cov_type="cluster"``. Several columns give multi-way clusters.
        time : array of shape (n_samples,) or str, optional
            Each row's period, as a number or a date, for "newey-west" and "driscoll-kraay".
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
            each of which may be None. A batch need not have every class. Every Newton step reads
            them all, so they cannot be a generator.
        """
        return self._fit_source(self._create_batch_source(batches))

    def _fit_source(self, source: DataSource) -> Self:
        source.require_multiple_passes(type(self).__name__)
        with use_threads(self.n_jobs):
            classes, rows = self._encode_classes(source)
            schema, fitted = self._fit_loss(self._create_loss(len(classes)), rows)
        for name, ndim in (("coef_", 2), ("intercept_", 1), ("n_iter_", 1)):
            fitted[name] = np.array(fitted[name], copy=None, ndmin=ndim)
        return self._set_fitted(schema, source.n_dropped, fitted | {"classes_": classes})

    def _encode_classes(self, source: DataSource) -> tuple[Array, DataSource]:
        """The labels, and the rows with y as indices into them and with ``class_weight``."""
        totals = source.map_reduce(ClassTotals.from_rows)
        classes = totals.get_classes()
        class_weights = self._compute_class_weights(classes, totals.weights)
        return classes, create_class_source(source, classes, class_weights)

    @use_snapshot
    def compute_path(
        self,
        X: Any,
        y: Any = None,
        alphas: Any = 100,
        *,
        eps: float | None = None,
        sample_weight: Any = None,
    ) -> Path:
        """The fits for a decreasing sequence of penalties. The estimator is not changed.

        The path predicts the probability of the second of two sorted labels. For more, it has an
        axis for the classes, and predicts the probability of each.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,), or str
            Labels of any type, with two or more distinct values.
            A str names a column of X. Omit y if ``formula`` has a response.
        alphas : int or array
            The values of ``alpha``, or how many to take from the data.
        eps : float, optional
            The smallest of those over the largest: see :meth:`GLM.compute_path`.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's weight.
        """
        model = clone(self).set_params(alpha=1.0, C=None)  # so that no reference level is dropped
        source = MemorySource(model._read_training_data(X, y, sample_weight))
        with use_threads(self.n_jobs):
            classes, rows = model._encode_classes(source)
            assert rows.dataset is not None
            loss = model._create_loss(len(classes))
            return compute_glm_path(model, loss, rows.dataset, alphas, eps)

    def _compute_class_weights(self, classes: Array, totals: Array) -> Array | None:
        """``totals`` are the classes' sums of ``sample_weight``."""
        if self.class_weight is None:
            return None
        if self.class_weight == "balanced":
            return totals.mean() / totals
        labels, weights = to_python_values(classes), self.class_weight
        if (unknown := weights.keys() - labels) and not weights.keys() >= set(labels):
            raise ValueError(
                f"class_weight has the label {unknown.pop()!r}, but y's classes are {labels}."
            )
        return np.array([weights.get(label, 1) for label in labels], np.float64)

    def _score_folds(
        self, data: Dataset, folds: Folds, candidates: list[Self], *options: Any
    ) -> Scores | None:
        classes = ClassTotals.from_rows(data).get_classes()
        data = apply_classes(classes, None, data)
        labels = Labels(data.y[:, 0].astype(np.intp), classes)
        has_all_classes = len(classes) == 2 or check_fold_classes(folds, labels)
        if self.class_weight is not None or not has_all_classes:
            return None
        return super()._score_folds(data, folds, candidates, *options)

    @wrap_prediction
    def decision_function(self, X: Any) -> Array:
        """The log-odds of the second of two classes, or else a column of logits for each class.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A frame's columns are matched by name.
        """
        design = self._read_features(X)
        with use_threads(self.n_jobs):
            logits = self._compute_linear_predictor(design)
            self._check_input_rows(design, logits)
            self._add_effects(X, design, logits)
        return logits if logits.shape[1] > 1 else logits[:, 0]

    @wrap_prediction
    def predict(self, X: Any) -> Array:
        """The most probable label of each row, or NaN if its probabilities are NaN.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A frame's columns are matched by name.
        """
        logits = self.decision_function(X)
        labels = self.classes_.take(logits > 0 if logits.ndim == 1 else logits.argmax(axis=1))
        first_logits = logits.reshape(len(logits), -1)[:, 0]
        may_be_nan = self.missing == "drop" or self._absorbed is not None
        if may_be_nan and (is_missing := np.isnan(first_logits)).any():
            is_numeric = labels.dtype.kind in "iuf"
            is_exact = is_numeric and all(float(label) == label for label in self.classes_.tolist())
            labels = labels.astype(np.float64 if is_exact else object)
            labels[is_missing] = np.nan
        return labels

    @wrap_prediction
    def predict_proba(self, X: Any) -> Array:
        """Each row's probabilities of the classes, in the order of ``classes_``.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A frame's columns are matched by name.
        """
        with use_threads(self.n_jobs):
            return _compute_class_probabilities(self.decision_function(X), as_logs=False)

    @wrap_prediction
    def predict_log_proba(self, X: Any) -> Array:
        """The logarithms of ``predict_proba``, accurate however small those are.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A frame's columns are matched by name.
        """
        with use_threads(self.n_jobs):
            return _compute_class_probabilities(self.decision_function(X), as_logs=True)

    @use_snapshot
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy: the fraction of the rows whose label is predicted.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to predict.
        y : array of shape (n_samples,), or str
            Their true labels.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Their weights.
        """
        data = self._read_fitted_classes(X, y, sample_weight)
        with use_threads(self.n_jobs):
            logits = self._compute_linear_predictor(data.X)
        if not (np.isfinite(logits).all() and np.isfinite(data.y).all()):
            data.raise_non_finite()
        if (effects := self._get_scored_effects(data)) is not None:
            logits += effects
        predicted = logits.argmax(axis=1) if logits.shape[1] > 1 else logits[:, 0] > 0
        is_correct = predicted == data.y[:, 0]
        if data.weights is None:
            return int(np.count_nonzero(is_correct)) / len(is_correct)
        return float(np.average(is_correct, weights=data.weights))

    @use_snapshot
    def influence(self, X: Any, y: Any = None, sample_weight: Any = None) -> Influence:
        """Leverages, residuals and Cook's distances of training rows: see :meth:`GLM.influence`.

        They are not defined for more than two classes.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows that the model was fitted on.
        y : array of shape (n_samples,), or str
            Their labels.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Their weights, if the fit had any.
        """
        self._require_two_classes("influence", "Fit each pair of classes, or one against the rest.")
        data = self._read_fitted_classes(X, y, sample_weight)
        if self.class_weight is not None:
            weights = self._compute_class_weights(
                self.classes_, ClassTotals.from_rows(data).weights
            )
            data = apply_classes(self.classes_, weights, data)
        return self._compute_row_influence(data)

    def _compute_row_losses(self, X: Any, y: Any, offset: Any = None) -> Array:
        codes, labels = encode_target(y, type(self).__name__)
        indices = find_class_indices(codes.ravel(), labels.levels, self.classes_)
        is_missing, loss = np.isnan(indices), self._create_loss(len(self.classes_))
        losses = loss.compute_loss(np.where(is_missing, 0.0, indices), self.decision_function(X))
        return np.where(is_missing, np.nan, 2 * losses)


def _compute_class_probabilities(logits: Array, as_logs: bool) -> Array:
    """A column of probabilities, or of their logarithms, for each class."""
    if logits.ndim > 1:
        return (compute_log_probabilities if as_logs else compute_probabilities)(logits)
    out = np.empty((len(logits), 2))
    write = partial(write_class_probabilities, np.ascontiguousarray(logits), as_logs, out)
    parallel_ranges(write, len(out), LOSS_ROW_WORK)
    return out
