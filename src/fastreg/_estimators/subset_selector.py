"""Choosing columns by searching their subsets."""

from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, Self

import numpy as np

from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.linear_model import LinearModel
from fastreg._estimators.missing_inference import explain_missing_inference
from fastreg._estimators.parameters import NONE, Rule, create_choice_rule, create_integer_rule
from fastreg._estimators.selector import Selector, compute_ranks, read_keep
from fastreg._estimators.selector_reports import summarize_subset_selector
from fastreg._estimators.streaming import BatchEstimator
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._model_selection.fold_moments import FoldMoments, compute_batch_fold_moments
from fastreg._model_selection.folds import Folds, get_fold_columns, make_folds
from fastreg._model_selection.scores import Scores
from fastreg._model_selection.subset_folds import (
    FoldRows,
    cross_validate_sizes,
    prepare_fold_data,
    score_fits,
)
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._reporting.summary import Summary
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.accumulation import summarize_rows
from fastreg._solvers.elimination.term import find_eliminated_term
from fastreg._solvers.subset.limits import check_subset_count
from fastreg._solvers.subset.marginality import find_marginality
from fastreg._solvers.subset.search import SubsetPath, SubsetProblem, prefers_rows, search_subsets


@explain_missing_inference(
    "selection biases its coefficients. Fit LinearRegression to transform(X), on other rows than "
    "those that chose the columns"
)
class SubsetSelector(Selector, LinearModel, BatchEstimator):
    """Choose the subset of the columns whose least-squares fit is best by a criterion.

    ``transform`` gives the chosen columns, and ``predict`` uses that fit. A categorical column
    enters or leaves whole, and counts as one feature. With a ``formula``, the features are its
    terms, and a subset that has an interaction has the terms that it contains.

    Parameters
    ----------
    method : {"forward", "backward", "stepwise", "exhaustive"}
        How to find a subset of each size. "stepwise" improves forward search's subsets by dropping
        and adding columns. "exhaustive" finds the optimal ones by branch and bound. It raises
        ValueError if there are over 2⁶⁴ subsets, or after 2·10¹² operations (3·10¹⁰ if there are
        over 64 candidate columns).
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    criterion : {"bic", "aic", "cp", "cv"}
        How to choose the size. "cv" repeats the whole search in each fold.
    n_features : int, optional
        Choose this many columns, those in ``keep`` included, whatever the criterion prefers.
    max_features : int, optional
        The largest size to consider.
    keep : list of int or str, or array of bool, optional
        Input columns that every subset has.
    cv : int, "loo", splitter, list of (train, test) or array of fold labels
        The folds, for ``criterion="cv"``.
    rule : {"min", "1se"}
        Take the size with the least held-out error, or the smallest within a standard error of it.
    shuffle : bool
        Whether an integer ``cv`` assigns rows to folds at random, or in consecutive blocks.
    random_state : int, optional
        The seed of that assignment.
    fit_intercept : bool
        Whether the models have an intercept.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, the thread limit of BLAS.
    verbose : bool
        Whether to show the progress of folds and batches.

    Attributes
    ----------
    support_ : ndarray of bool, of shape (n_features_in_,)
        A mask of the chosen columns.
    n_features_ : int
        Their number.
    ranking_ : ndarray of shape (n_features_in_,)
        Each column's rank, from 1: the chosen first, and then by the smallest subset that has it.
    coef_ : ndarray of shape (n_coefficients,)
        The least-squares coefficients, labeled by ``coef_names_``, with 0 for columns not chosen.
    intercept_ : float
        The intercept.
    path_ : SubsetPath
        The best subset of each size, with its fit and its criterion.
    cv_ : CVResult
        The held-out error of each size. Only for ``criterion="cv"``.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "method": create_choice_rule("forward", "backward", "stepwise", "exhaustive"),
        "criterion": create_choice_rule("aic", "bic", "cp", "cv"),
        "n_features": NONE | create_integer_rule(0),
        "max_features": NONE | create_integer_rule(0),
    }
    _shared_parameters = ("n_features", "criterion", "keep")

    def __init__(
        self,
        method: str = "forward",
        *,
        formula: str | None = None,
        criterion: str = "bic",
        n_features: int | None = None,
        max_features: int | None = None,
        keep: Any = None,
        cv: Any = 10,
        rule: str = "min",
        shuffle: bool = True,
        random_state: int | None = 0,
        fit_intercept: bool = True,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.formula = formula
        self.criterion = criterion
        self.n_features = n_features
        self.max_features = max_features
        self.keep = keep
        self.cv = cv
        self.rule = rule
        self.shuffle = shuffle
        self.random_state = random_state
        self.fit_intercept = fit_intercept
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Search the subsets, and choose one.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The columns to choose from.
        y : array of shape (n_samples,), or str
            The target.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's precision. A row of zero weight is dropped.
        groups : array of shape (n_samples,) or str, optional
            Labels of rows that must share a fold.
        """
        extras = get_fold_columns(self.cv, groups)
        if self.criterion != "cv":  # groups is unused, but its column is not a predictor
            X, extras = self._resolve_columns(X, None, groups=groups)[0], {}
        return self._fit_source(self._create_source(X, y, sample_weight, **extras))

    @use_snapshot
    def summary(self) -> Summary:
        """The chosen columns' coefficients, and the criterion for subsets of nearby sizes."""
        return summarize_subset_selector(self)

    def _fit_dataset(self, data: Dataset) -> Fitted:
        problem = self._create_problem(data.schema)
        if self.criterion == "cv":
            folds = make_folds(self.cv, data, self.shuffle, self.random_state)
            return self._run_search(prepare_fold_data(data, folds, problem), problem)
        source = data if prefers_rows(data, problem) else compute_factored_moments(data)
        return self._run_search(source, problem)

    def _summarize(self, data: Dataset, first_row: int) -> Moments | FoldMoments:
        if data.n_rows and not first_row:
            self._create_problem(data.schema)  # so that invalid parameters raise at the first batch
        if self.criterion != "cv":
            return summarize_rows(data)
        return compute_batch_fold_moments(
            data, first_row, self.cv, self.shuffle, self.random_state, find_eliminated_term
        )

    @property
    def _uses_first_row(self) -> bool:
        return self.criterion == "cv"

    def _fit_summary(self, summary: Moments | FoldMoments) -> Fitted:
        return self._run_search(summary, self._create_problem(summary.schema))

    def _get_reference_levels(self) -> str:
        return "all" if self._has_intercept else "none"

    def _create_problem(self, schema: Schema) -> SubsetProblem:
        keep, p = read_keep(self.keep, schema), schema.n_features
        if keep and (marginality := find_marginality(schema)):
            keep = tuple(np.flatnonzero(marginality.add_margins(list(keep))).tolist())
        n_features, max_features = self.n_features, self.max_features
        for name, size in (("n_features", n_features), ("max_features", max_features)):
            if size is not None and size < len(keep):
                raise ValueError(f"{name} is {size}, but keep has {len(keep)} columns.")
        if n_features is not None and n_features > p:
            raise ValueError(f"n_features is {n_features}, but X has {p} feature(s).")
        if n_features is not None and max_features is not None and n_features > max_features:
            raise ValueError(f"n_features is {n_features}, but max_features is {max_features}.")
        max_size = n_features if max_features is None else max_features
        if self.method == "exhaustive":
            check_subset_count(p, len(keep), max_size)
        return SubsetProblem(self.method, self.criterion, keep, max_size, self._has_intercept)

    def _run_search(
        self, source: Dataset | Moments | FoldMoments | FoldRows, problem: SubsetProblem
    ) -> Fitted:
        if isinstance(source, Dataset | Moments):
            path = search_subsets(source, problem)
            return self._get_attributes(path, self._choose_subset(path))
        path, result = cross_validate_sizes(source, problem, self.verbose)
        chosen = self._choose_subset(path, result.index(self.rule))
        return self._get_attributes(path, chosen) | {"cv_": result}

    def _choose_subset(self, path: SubsetPath, cv_index: int | None = None) -> int:
        """The index of the chosen subset in the path."""
        if self.n_features is not None:
            return min(self.n_features - int(path.sizes[0]), len(path.sizes) - 1)
        if cv_index is None:
            return int(path.scores.argmin())
        # Past an exact fit, held-out errors differ by rounding alone.
        return int(np.append(path.rss[:cv_index] == 0, True).argmax())

    def _get_attributes(self, path: SubsetPath, chosen: int) -> Fitted:
        support, size = path.supports[chosen], int(path.sizes[chosen])
        if self.n_features is not None and size < self.n_features:
            warn(
                f"n_features is {self.n_features}, but only {size} were chosen. The other columns "
                "are constant, or linear combinations of these."
            )
        entry_index = np.where(path.supports.any(axis=0), path.supports.argmax(axis=0), np.inf)
        return {
            "support_": support,
            "n_features_": size,
            "ranking_": compute_ranks(~support, entry_index),
            "coef_": path.coefs[chosen],
            "intercept_": path.intercepts[chosen],
            "path_": path,
        }

    def _score_folds(
        self, data: Dataset, folds: Folds, candidates: list[Self], training: bool
    ) -> Scores | None:
        if any(model.criterion == "cv" and model.n_features is None for model in candidates):
            return None
        problems = [model._create_problem(data.schema) for model in candidates]
        has_fixed_size = [model.n_features is not None for model in candidates]
        # The path to the largest size contains the smaller ones, except in a stepwise search.
        max_size = max((problem.max_size or 0 for problem in problems), default=0)
        problems = [
            replace(problem, max_size=max_size)
            if is_fixed and problem.method != "stepwise"
            else problem
            for problem, is_fixed in zip(problems, has_fixed_size, strict=True)
        ]

        def fit(rows: Moments | Dataset) -> tuple[Array, Array]:
            search = cache(partial(search_subsets, rows))
            paths = [search(problem) for problem in problems]
            choices = [
                (path, model._choose_subset(path))
                for path, model in zip(paths, candidates, strict=True)
            ]
            return (
                np.array([path.coefs[i] for path, i in choices]),
                np.array([path.intercepts[i] for path, i in choices]),
            )

        return score_fits(prepare_fold_data(data, folds, problems[-1]), fit, training)
