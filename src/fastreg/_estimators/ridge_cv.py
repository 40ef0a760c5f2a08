"""Ridge regression that chooses its penalty by cross-validation."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fastreg._estimators.base import Fitted
from fastreg._estimators.cross_validated import CrossValidated
from fastreg._estimators.grid_edges import warn_if_best_at_grid_edge
from fastreg._estimators.linear_model import check_result, get_coefficient_attributes
from fastreg._estimators.parameters import BOOLEAN, Rule, read_penalty_factor
from fastreg._estimators.ridge import ALPHAS, read_ridge_alphas
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._model_selection.fold_moments import FoldMoments, compute_batch_fold_moments
from fastreg._model_selection.folds import make_folds
from fastreg._model_selection.ridge import RidgeFolds, has_closed_form, score_fold_moments
from fastreg._model_selection.scores import Scores
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._reporting.path import create_path
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.term import find_path_term
from fastreg._solvers.quadratic.ridge_path.grid import (
    compute_gram_grid,
    extend_grid,
    is_tall,
    shorten_grid,
)
from fastreg._solvers.quadratic.ridge_path.segments import PathSegment, join_segments
from fastreg._solvers.quadratic.ridge_path.solver import RidgePathSolver, compute_moment_segments
from fastreg._solvers.quadratic.ridge_path.spectral import resolve_unit_penalty
from fastreg._solvers.result import SolverOptions

_DEFAULT_FOLDS = 10
_MAX_GRID_EXTENSIONS = 6
_MAX_REFITTED_ROWS = 200
_MAX_REFITTED_VALUES = 100_000

type _Evaluation = tuple[list[PathSegment], list[Scores]]


class RidgeCV(CrossValidated):
    """:class:`Ridge`, with the penalty that predicts held-out rows best.

    Parameters
    ----------
    alphas : int or list of float
        The penalties to try, which may include 0, or how many to take from the data. Those go down
        until the held-out error stops falling. A best value at the edge of a list warns.
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    cv : None, int, "loo", splitter, (train, test) pairs, or array of fold labels
        The folds. None is leave-one-out, which has a closed form. With ``standardize``, or a
        sparse X with over 4,096 rows and columns, it has none, and None is 10 folds unless X is
        small: at most 200 rows and 100,000 values. From batches or Dask, None is 10 folds.
    rule : {"min", "1se"}
        Choose the least error, or the largest penalty within one standard error of it.
    fit_intercept : bool
        Whether the model has an intercept.
    standardize : bool
        Whether to penalize the coefficients of standardized columns. Each fold has its own scales.
    penalty_factor : array of shape (n_features,) or dict, optional
        Multiplies each column's penalty. 0 leaves a column unpenalized.
        With a ``formula``, it has an entry for each term, or maps some terms to their factors.
    alpha_per_target : bool
        Whether each of several targets chooses its own penalty.
    shuffle : bool
        Whether a number of folds assigns the rows at random, or in consecutive blocks.
    random_state : int, Generator, RandomState or None
        The seed of that shuffle.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.
    verbose : bool
        Whether to show a progress bar over batches, and over folds or left-out rows.

    Attributes
    ----------
    alpha_ : float, or ndarray of shape (n_targets,) with ``alpha_per_target``
        The chosen penalty.
    alphas_ : ndarray
        The penalties that were tried, in the order of ``cv_`` and ``path_``.
    coef_ : ndarray of shape (n_coefficients,) or (n_targets, n_coefficients)
        The coefficients, labeled by ``coef_names_``.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    cv_ : CVResult, or one for each target with ``alpha_per_target``
        Each penalty's held-out error.
    best_score_ : float, or ndarray of shape (n_targets,) with ``alpha_per_target``
        Minus the held-out error at ``alpha_``.
    path_ : Path
        The fit to all the rows at each penalty.
    """

    _rules: ClassVar[dict[str, Rule]] = {"alphas": ALPHAS, "alpha_per_target": BOOLEAN}
    _is_multi_output = True

    def __init__(
        self,
        alphas: Any = 100,
        *,
        formula: str | None = None,
        cv: Any = None,
        rule: str = "min",
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        alpha_per_target: bool = False,
        shuffle: bool = True,
        random_state: Any = 0,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.alphas = alphas
        self.formula = formula
        self.cv = cv
        self.rule = rule
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.alpha_per_target = alpha_per_target
        self.shuffle = shuffle
        self.random_state = random_state
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _fit_dataset(self, data: Dataset) -> Fitted:
        solver = RidgePathSolver(data, *self._create_problem(data.schema))
        cv = self._select_default_cv(solver) if self.cv is None else self.cv
        folds = make_folds(cv, data, self.shuffle, self.random_state)
        validation = RidgeFolds(solver, folds, self.verbose)

        def evaluate(alphas: Array) -> _Evaluation:
            segments = validation.compute_segments(alphas)
            return segments, validation.compute_scores(alphas, segments, self.alpha_per_target)

        fitted = self._search_grid(solver.compute_grid, evaluate, solver.is_tall, data.schema)
        fitted["path_"].scales = solver.compute_scales()
        return fitted

    def _summarize(self, data: Dataset, first_row: int) -> FoldMoments:
        cv = _DEFAULT_FOLDS if self.cv is None else self.cv  # leave-one-out needs the rows again
        return compute_batch_fold_moments(
            data, first_row, cv, self.shuffle, self.random_state, find_path_term
        )

    def _fit_summary(self, summary: FoldMoments) -> Fitted:
        total, (penalty, options) = summary.total, self._create_problem(summary.schema)

        def evaluate(alphas: Array) -> _Evaluation:
            scores = score_fold_moments(
                summary, penalty, options, alphas, self.alpha_per_target, self.verbose
            )
            return compute_moment_segments(total, penalty, options, alphas), scores

        ends_at_least_squares = is_tall(total.n_samples, total.n_columns, penalty, options)
        grid = partial(compute_gram_grid, total, penalty, options)
        fitted = self._search_grid(grid, evaluate, ends_at_least_squares, summary.schema)
        fitted["path_"].scales = resolve_unit_penalty(total, penalty).scales
        return fitted

    def _search_grid(
        self,
        grid: Callable[[int], Array],
        evaluate: Callable[[Array], _Evaluation],
        ends_at_least_squares: bool,
        schema: Schema,
    ) -> Fitted:
        """A default grid ends where the error reaches its limit, or else at least squares."""
        alphas = read_ridge_alphas(self.alphas, grid)
        segments, scores = evaluate(alphas)
        if not (ends_at_least_squares or np.ndim(self.alphas)):
            for adjust, max_count in ((extend_grid, _MAX_GRID_EXTENSIONS), (shorten_grid, 1)):
                for _ in range(max_count):
                    if (adjusted := adjust(alphas, np.array([s.mean for s in scores]))) is None:
                        break
                    alphas, (segments, scores) = adjusted, evaluate(adjusted)
        return self._select_alpha(alphas, segments, scores, schema)

    def _create_problem(self, schema: Schema) -> tuple[ElasticNetPenalty, SolverOptions]:
        factors = read_penalty_factor(self.penalty_factor, schema)
        penalty = ElasticNetPenalty(1.0, 0.0, factors, self.standardize)
        return penalty, SolverOptions(self._has_intercept)

    @staticmethod
    def _select_default_cv(solver: RidgePathSolver) -> int | str:
        n, p = solver.data.X.shape
        is_small = n <= _MAX_REFITTED_ROWS and n * p <= _MAX_REFITTED_VALUES
        return (
            "loo" if has_closed_form(solver) or is_small or n < _DEFAULT_FOLDS else _DEFAULT_FOLDS
        )

    def _select_alpha(
        self, alphas: Array, segments: list[PathSegment], scores: list[Scores], schema: Schema
    ) -> Fitted:
        params = [{"alpha": alpha} for alpha in alphas.tolist()]
        results = [part.create_result(params, -alphas) for part in scores]
        if np.ndim(self.alphas):
            for result in results:
                warn_if_best_at_grid_edge(result, ["alpha"])
        chosen = np.array([result.index(self.rule) for result in results])
        errors = np.array([result.mean[i] for result, i in zip(results, chosen, strict=True)])
        for segment in segments:
            if segment.result is not None and not set(chosen).isdisjoint(segment.indices):
                check_result(segment.result, schema)
        path = join_segments(segments, alphas)
        targets = np.arange(path.intercepts.shape[1])
        is_per_target = self.alpha_per_target and not schema.flat_target
        return get_coefficient_attributes(
            path.coefs[chosen, :, targets].T, path.intercepts[chosen, targets], schema
        ) | {
            "alpha_": alphas[chosen] if is_per_target else float(alphas[chosen[0]]),
            "alphas_": alphas,
            "best_score_": -errors if is_per_target else -float(errors[0]),
            "cv_": results if is_per_target else results[0],
            "path_": create_path(path, schema, self.missing, self.unknown),
        }
