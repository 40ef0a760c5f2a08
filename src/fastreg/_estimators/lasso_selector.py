"""Choosing the columns that a cross-validated lasso keeps."""

from typing import Any

import numpy as np

from fastreg._estimators.base import Fitted
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.lasso_cv import LassoCV
from fastreg._estimators.selector import Selector, compute_ranks
from fastreg._estimators.selector_reports import summarize_lasso_selector
from fastreg._io.schema import Schema
from fastreg._reporting.summary import Summary
from fastreg._runtime.types import Array
from fastreg._solvers.subset.marginality import add_margins


class LassoSelector(Selector, LassoCV):
    """Choose the columns that the lasso keeps, on standardized columns, by cross-validation.

    ``transform`` gives the chosen columns, and ``predict`` uses the lasso's fit. A categorical
    column is chosen if any of its levels is. With a ``formula``, the features are its terms, and
    the terms that a chosen interaction contains are chosen too.

    Parameters
    ----------
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    cv : int, "loo", splitter, (train, test) pairs, or array of fold labels
        The folds.
    rule : {"1se", "min"}
        Take the largest penalty within one standard error of the least error, or the least.
    alphas : int or list of float
        The penalties to try, or how many to take from the data.
    eps : float, optional
        The smallest penalty taken from the data, as a fraction of the least that selects nothing.
        By default 0.001, and the grid is extended while a smaller penalty may lower the error.
    penalty_factor : array of shape (n_features,) or dict, optional
        Multiplies each column's penalty. 0 forces a column in.
        With a ``formula``, it has an entry for each term, or maps some terms to their factors.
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
        Whether to show a progress bar over folds and batches.

    Attributes
    ----------
    support_ : ndarray of bool, of shape (n_features_in_,)
        Marks the chosen columns.
    ranking_ : ndarray of shape (n_features_in_,)
        Each column's position in the order of entry, from 1. Those that never enter come last.
    entry_alphas_ : ndarray of shape (n_features_in_,)
        The penalty at which each first enters, estimated between those of the path; else 0.
    alpha_, coef_, intercept_, cv_, path_
        As in :class:`LassoCV`.
    """

    fit_intercept = standardize = True
    positive = False
    feature_groups = None
    tol = 1e-6
    max_iter = 10_000

    def __init__(
        self,
        *,
        formula: str | None = None,
        cv: Any = 10,
        rule: str = "1se",
        alphas: Any = 100,
        eps: float | None = None,
        penalty_factor: Any = None,
        shuffle: bool = True,
        random_state: Any = 0,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.formula = formula
        self.cv = cv
        self.rule = rule
        self.alphas = alphas
        self.eps = eps
        self.penalty_factor = penalty_factor
        self.shuffle = shuffle
        self.random_state = random_state
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs
        self.verbose = verbose

    @use_snapshot
    def summary(self) -> Summary:
        """The chosen columns in order of entry, and the lasso's coefficients."""
        return summarize_lasso_selector(self)

    def _select_penalty(self, source: Any, schema: Schema) -> Fitted:
        fitted = super()._select_penalty(source, schema)
        path, input_indices = fitted["path_"], schema.input_indices
        entries = np.zeros(schema.n_features)
        np.maximum.at(entries, input_indices, _estimate_entry_alphas(path.alphas, path.coefs))
        support = np.bincount(input_indices[fitted["coef_"] != 0], minlength=schema.n_features) > 0
        return fitted | {
            "support_": add_margins(schema, support),
            "ranking_": compute_ranks(-entries),
            "entry_alphas_": entries,
        }


def _estimate_entry_alphas(alphas: Array, coefs: Array) -> Array:
    """Extrapolate each coefficient's first two nonzero values linearly to 0."""
    is_active, columns = coefs != 0, np.arange(coefs.shape[1])
    first = is_active.argmax(axis=0)
    second = np.minimum(first + 1, len(alphas) - 1)
    first_coef = coefs[first, columns]
    change = coefs[second, columns] - first_coef
    steps = np.divide(first_coef, change, np.zeros(len(change)), where=change != 0)
    crossing = alphas[first] + np.abs(steps) * (alphas[first] - alphas[second])
    upper_bound = np.append(np.inf, alphas)[first]
    return np.where(is_active.any(axis=0), np.minimum(crossing, upper_bound), 0.0)
