"""The cross-validated error of one estimator."""

from typing import Any

from fastreg._estimators.parameters import SCORING, SHARED_RULES
from fastreg._model_selection.engine import CVOptions, score_candidates
from fastreg._model_selection.refits import Inputs, get_loss_name
from fastreg._reporting.cv_result import CVResult


def cross_val_error(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    cv: Any = 10,
    scoring: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    offset: Any = None,
    shuffle: bool = True,
    random_state: Any = 0,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> CVResult:
    """The mean squared error, or deviance, of an estimator on rows that it was not fitted to.

    The result equals that of refitting in every fold. Most of this library's models compute it at
    about the cost of one fit.

    Parameters
    ----------
    estimator : estimator
        Any scikit-learn estimator or pipeline. It is not changed.
    X : array, sparse matrix or frame of shape (n_samples, n_features)
        The predictors.
    y : array of shape (n_samples,) or (n_samples, n_targets), or str
        The targets. Errors are averaged over several.
        A str names a column of X. Omit y if ``formula`` has a response.
    cv : int, "loo", splitter, (train, test) pairs, or array of fold labels
        The folds. A number of folds is stratified for a classifier.
    scoring : str or callable, optional
        A scikit-learn scorer, such as "roc_auc". The error is then minus its score.
    sample_weight : array of shape (n_samples,) or str, optional
        Weights for both fitting and scoring. A row of zero weight is dropped before folding.
    groups : array of shape (n_samples,) or str, optional
        Rows with the same label are held out together. A splitter receives them.
    offset : array of shape (n_samples,) or str, optional
        For a model that takes one.
    shuffle : bool
        Whether a number of folds assigns rows at random, or splits them into contiguous blocks.
    random_state : int, Generator, RandomState or None
        The seed of that shuffle.
    n_jobs : int, optional
        The number of threads for a shortcut, or of joblib workers for refits.
    verbose : bool
        Whether to show a progress bar.

    Returns
    -------
    CVResult
        With one candidate, so the error is ``mean[0]`` and its standard error ``se[0]``.
    """
    options = CVOptions(cv, shuffle, random_state, False, n_jobs, verbose, scoring)
    check_cv_options(options)
    scores = score_candidates(estimator, [{}], Inputs(X, y, sample_weight, groups, offset), options)
    return scores.create_result([{}], [0], get_loss_name(estimator, scoring))


def check_cv_options(options: CVOptions) -> None:
    SCORING.check("scoring", options.scoring)
    for name in ("shuffle", "n_jobs", "verbose"):
        SHARED_RULES[name].check(name, getattr(options, name))
