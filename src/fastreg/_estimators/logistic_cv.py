"""Logistic regression, with its penalty chosen by cross-validation."""

import math
from collections.abc import Iterable
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from fastreg._estimators.base import Fitted
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.glm_cv_base import CV_RULES, L1_RATIOS, CrossValidatedGLM, PenaltySearch
from fastreg._estimators.lasso import read_alphas
from fastreg._estimators.logistic import LogisticRegression
from fastreg._estimators.parameters import (
    BOOLEAN,
    NONE,
    Rule,
    create_integer_rule,
    create_list_rule,
)
from fastreg._model_selection.folds import get_fold_columns
from fastreg._model_selection.glm import sum_errors
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array
from fastreg._solvers.newton.batched.passes import create_predictor
from fastreg._solvers.newton.passes import compute_deviance

_DEFAULT_ALPHAS = 100


class LogisticRegressionCV(CrossValidatedGLM, LogisticRegression):
    """:class:`LogisticRegression`, with the penalty that predicts held-out rows best.

    Parameters
    ----------
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    alphas : int or list of float
        The values of ``alpha`` to try, or how many to take from the data. They are put in
        decreasing order. As in scikit-learn, a fold's penalty does not scale with its weight.
    Cs : int or list of float, optional
        The values of 1 / ``alpha``, or their number, as an alternative to ``alphas``.
    l1_ratios : list of float
        The mixes to try: 0 for a ridge penalty, 1 for the lasso. The one with the least error is
        chosen, and ``rule`` then chooses among its penalties.
    eps : float, optional
        The smallest penalty taken from the data, as a fraction of the largest. By default it is as
        in :meth:`GLM.compute_path`, and the grid is extended while a smaller penalty may lower the
        held-out deviance.
    cv : int, "loo", splitter, (train, test) pairs, or array of fold labels
        The folds. A number of folds is stratified, and None means 5.
    rule : {"min", "1se"}
        Choose the least error, or the largest penalty within one standard error of it.
    scoring : str or callable, optional
        A scikit-learn scorer, such as "roc_auc", in place of the deviance. A function
        ``scoring(model, X, y)`` may use X only as the argument of the model's predictions.
    refit : bool
        Whether to fit all the rows with the chosen penalty. Otherwise the coefficients and
        penalties that are best in each fold are averaged.
    fit_intercept : bool
        Whether the model has an intercept. It is never penalized.
    class_weight : dict or "balanced", optional
        Multiplies the weights of each label's rows, for both fitting and scoring.
    standardize : bool
        Whether to penalize the coefficients of standardized columns. Each fold has its own scales.
    penalty_factor : array of shape (n_features,) or dict, optional
        Multiplies each column's penalty. 0 leaves a column unpenalized.
        With a ``formula``, it has an entry for each term, or maps some terms to their factors.
    feature_groups : "terms", int, list or dict, optional
        Groups of columns that the L1 term selects together, as the group lasso: a label for each
        column, lists of names or indices, or a group size. "terms" makes a group of each term or
        categorical column.
    positive : bool
        Whether coefficients must be 0 or more, for two classes.
    tol : float
        The typical error of the linear predictor in the paths. The chosen model's is at most 1e-8.
    max_iter : int
        The maximum number of steps in each fit.
    shuffle : bool
        Whether an integer ``cv`` assigns rows to folds at random, or in contiguous blocks.
    random_state : int, Generator, RandomState or None
        The seed of that shuffle.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.
    verbose : bool
        Whether to show a progress bar over the fits.

    Attributes
    ----------
    alpha_, l1_ratio_ : float
        The chosen penalty and mix.
    alphas_, l1_ratios_ : ndarray of shape (n_alphas,), (n_ratios,)
        The values that were tried, in every combination.
    classes_, coef_, intercept_, deviance_, null_deviance_ : as in :class:`LogisticRegression`
        Of the chosen model.
    cv_ : CVResult
        The held-out error of each ratio's penalties in turn.
    scores_, n_iter_ : ndarray of shape (n_folds, n_ratios, n_alphas)
        Each fit's held-out score, by default minus the mean log-loss, and its number of steps.
    coefs_paths_ : ndarray of shape (n_folds, n_ratios, n_alphas, 1 or n_classes, n_parameters)
        Each fit's coefficients, followed by any intercept.
    """

    _rules: ClassVar[dict[str, Rule]] = (
        LogisticRegression._rules
        | CV_RULES
        | {
            "l1_ratios": L1_RATIOS,
            "refit": BOOLEAN,
            "Cs": NONE | create_integer_rule(1) | create_list_rule(LogisticRegression._rules["C"]),
        }
    )
    _batch_extras = ()
    _plain_class = LogisticRegression
    _keeps_fold_paths = True
    C = None

    def __init__(
        self,
        *,
        formula: str | None = None,
        alphas: Any = _DEFAULT_ALPHAS,
        Cs: Any = None,
        l1_ratios: Any = (0.0,),
        eps: float | None = None,
        cv: Any = 5,
        rule: str = "min",
        scoring: Any = None,
        refit: bool = True,
        fit_intercept: bool = True,
        class_weight: Any = None,
        standardize: bool = False,
        penalty_factor: Any = None,
        feature_groups: Any = None,
        positive: bool = False,
        tol: float = 1e-4,
        max_iter: int = 100,
        shuffle: bool = True,
        random_state: Any = 0,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.formula = formula
        self.alphas = alphas
        self.Cs = Cs
        self.l1_ratios = l1_ratios
        self.eps = eps
        self.cv = cv
        self.rule = rule
        self.scoring = scoring
        self.refit = refit
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.feature_groups = feature_groups
        self.positive = positive
        self.tol = tol
        self.max_iter = max_iter
        self.shuffle = shuffle
        self.random_state = random_state
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.Cs is not None and not np.array_equal(self.alphas, _DEFAULT_ALPHAS):
            raise ValueError("Set either alphas or Cs, but not both. alphas is 1 / Cs.")
        if not self.refit and self.rule != "min":
            raise ValueError(f"refit=False needs rule='min', not {self.rule!r}.")

    def _get_l1_ratios(self) -> Any:
        return self.l1_ratios

    def _get_alphas(self) -> int | Array:
        if self.Cs is None or isinstance(self.Cs, Integral):
            return read_alphas(self.Cs or self.alphas)
        return read_alphas(1 / np.asarray(self.Cs, np.float64))

    def fit(  # type: ignore[override]
        self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None
    ) -> Self:
        """Choose the penalty, and fit the model with it to all the rows.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,), or str
            Labels of any type, with two or more distinct values.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Weights for both fitting and scoring. A row of zero weight is dropped before folding.
        groups : array of shape (n_samples,) or str, optional
            Rows with the same label are held out together. A splitter receives them.
        """
        extras = get_fold_columns(self.cv, groups)
        return self._fit_source(self._create_source(X, y, sample_weight, **extras))

    def fit_batches(self, batches: Iterable[Any]) -> Self:
        """As ``fit`` to all the rows of some batches, holding one batch at a time.

        Parameters
        ----------
        batches : iterable of (X, y) or (X, y, sample_weight)
            A batch need not have every class. They are read several times for each penalty, and
            must come in the same order each time.
        """
        return super().fit_batches(batches)

    def _fit_chosen_penalty(self, search: PenaltySearch) -> Fitted:
        fitted, errors = super()._fit_chosen_penalty(search), search.result.fold_errors
        assert errors is not None
        shape = errors.shape[1], len(search.ratios), len(search.alphas)
        state = search.state
        size = state.n_columns + state.fit_intercept
        require_memory(
            math.prod(shape) * state.n_outputs * size, "coefs_paths_", "Use fewer alphas."
        )
        parameters, n_iter = np.empty((*shape, state.n_outputs, size)), np.empty(shape, int)
        for fold, row in np.ndindex(shape[:2]):
            fit = search.paths[row].fits[fold]
            path, fit.path = fit.path, None
            assert path is not None
            parameters[fold, row, ..., -1] = path.intercepts
            parameters[fold, row, ..., : state.n_columns] = path.coefs.swapaxes(1, 2)
            n_iter[fold, row] = path.n_iter[:, 0]
        scores = errors.T.reshape(shape) / (-2 if self.scoring is None else -1)
        fitted |= {"l1_ratios_": np.array(search.ratios), "n_iter_": n_iter}
        fitted |= {"scores_": scores, "coefs_paths_": parameters}
        return fitted if self.refit else fitted | _average_best_fits(search, scores, parameters)

    @property
    @use_snapshot
    def C_(self) -> float:
        """1 / ``alpha_``."""
        self._check_is_fitted()
        return 1 / self.alpha_ if self.alpha_ else math.inf

    @property
    @use_snapshot
    def Cs_(self) -> Array:
        """1 / ``alphas_``."""
        self._check_is_fitted()
        with np.errstate(divide="ignore"):
            return 1 / self.alphas_

    @use_snapshot
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The value of ``scoring``, or without one the accuracy.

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
        if (scorer := self._create_scorer(self.scoring, getattr(self, "classes_", None))) is None:
            return super().score(X, y, sample_weight)
        data = self._read_fitted_classes(X, y, sample_weight)
        data.check_finite()
        loss = self._create_loss(len(self.classes_))
        sums = sum_errors(self.coef_.T[None], self.intercept_[None], [loss], scorer, data)
        return -float(sums[1, 0]) / data.total_weight


def _average_best_fits(search: PenaltySearch, scores: Array, parameters: Array) -> Fitted:
    """scikit-learn's model for ``refit=False``."""
    state, fold_count = search.state, len(scores)
    columns, rows = np.divmod(
        scores.swapaxes(1, 2).reshape(fold_count, -1).argmax(axis=1), len(search.ratios)
    )
    mean = parameters[np.arange(fold_count), rows, columns].mean(axis=0)
    coef, intercept = mean[:, : state.n_columns], mean[:, -1] * state.fit_intercept
    point = create_predictor(np.zeros(state.n_columns), np.column_stack([coef, intercept]))
    deviance = state.source.map_reduce(partial(compute_deviance, state.loss, point))
    return {
        "coef_": coef.copy(),
        "intercept_": intercept,
        "alpha_": float(search.alphas[columns].mean()),
        "l1_ratio_": float(np.take(search.ratios, rows).mean()),
        "deviance_": deviance,
        "_log_likelihood": -deviance / 2,
    }
