"""Ridge regression."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from fastreg._estimators.base import Fitted
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.linear_model import PenalizedModel, check_result, get_result_attributes
from fastreg._estimators.parameters import (
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    Rule,
    check_grid_size,
    create_choice_rule,
    create_integer_rule,
    create_list_rule,
    read_penalty_factor,
)
from fastreg._estimators.streaming import MomentsEstimator
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.ridge import score_ridge
from fastreg._model_selection.scores import Scores
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._reporting.path import Path, create_path
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.quadratic.rank import add_product_rounding
from fastreg._solvers.quadratic.ridge_path.segments import join_segments
from fastreg._solvers.quadratic.ridge_path.solver import RidgePathSolver
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import DEFAULT_TOL, SolverOptions

ALPHAS = create_integer_rule(1) | create_list_rule(NON_NEGATIVE)


class Ridge(PenalizedModel, MomentsEstimator):
    """Ridge regression: minimizes Σ w·(y − intercept − x·coef)² + alpha·‖coef‖².

    Parameters
    ----------
    alpha : float, or one for each target
        The strength of the penalty. The intercept is never penalized.
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    fit_intercept : bool
        Whether the model has an intercept.
    standardize : bool
        Whether to penalize the coefficients of standardized columns, so that units do not matter.
        ``coef_`` is in the columns' own units either way.
    penalty_factor : array of shape (n_features,) or dict, optional
        Multiplies each column's penalty. 0 leaves a column unpenalized.
        With a ``formula``, it has an entry for each term, or maps some terms to their factors.
    positive : bool
        Whether coefficients must be 0 or more.
    solver : {"auto", "cholesky", "qr", "cg"}
        As in :class:`LinearRegression`.
    tol : float
        Conjugate gradients stop when a bound on the relative error of the scaled coefficients is
        below this. Direct methods ignore it.
    max_iter : int, optional
        The maximum number of iterations of conjugate gradients, by default 20,000. A direct method
        then takes over, unless both this and ``solver="cg"`` are given, which warns instead.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.
    verbose : bool
        Whether to show a progress bar over batches.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,) or (n_targets, n_coefficients)
        The coefficients, labeled by ``coef_names_``.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    solver_ : str
        The method that was used.
    n_iter_ : int
        The number of iterations. It is 1 for a direct method.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "alpha": NON_NEGATIVE | create_list_rule(NON_NEGATIVE),
        "solver": create_choice_rule("auto", "cholesky", "qr", "cg"),
        "tol": POSITIVE,
        "max_iter": NONE | create_integer_rule(1),
    }
    _shared_parameters = ("alpha",)

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        formula: str | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        positive: bool = False,
        solver: str = "auto",
        tol: float = DEFAULT_TOL,
        max_iter: int | None = None,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.alpha = alpha
        self.formula = formula
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.positive = positive
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,) or (n_samples, n_targets), or str
            The targets.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's weight. They are not normalized, so their scale matters against ``alpha``.
        """
        return self._fit_source(self._create_source(X, y, sample_weight))

    def _fit_dataset(self, data: Dataset) -> Fitted:
        return self._solve(data, data.y.shape[1])

    @use_snapshot
    def compute_path(
        self, X: Any, y: Any = None, alphas: Any = 100, *, sample_weight: Any = None
    ) -> Path:
        """Fit at many penalties from one decomposition. This model is left as it is.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,) or (n_samples, n_targets), or str
            The targets.
            A str names a column of X. Omit y if ``formula`` has a response.
        alphas : int or list of float
            The penalties, or how many to take from the data. Those go down from a fit that is
            almost flat to one that is almost least squares.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's weight.

        Returns
        -------
        Path
            Its ``df`` is the trace of the hat matrix, not counting the intercept.
        """
        ALPHAS.check("alphas", alphas)
        data = clone(self).set_params(alpha=1.0)._read_training_data(X, y, sample_weight)
        with use_threads(self.n_jobs):
            solver = RidgePathSolver(data, *self._create_problem(data.schema))
            strengths = read_ridge_alphas(alphas, solver.compute_grid)
            segments, scales = solver.compute_segments(strengths), solver.compute_scales()
        for segment in segments:
            if segment.result is not None:
                check_result(segment.result, data.schema)
        path = join_segments(segments, strengths)
        return create_path(path, data.schema, self.missing, self.unknown, scales)

    def _score_folds(
        self, data: Dataset, folds: Folds, candidates: list[Self], training: bool
    ) -> Scores | None:
        alphas = [candidate.alpha for candidate in candidates]
        if any(map(np.ndim, alphas)):
            return None
        return score_ridge(data, folds, *self._create_problem(data.schema), alphas, training)

    def _fit_summary(self, summary: Moments) -> Fitted:
        return self._solve(add_product_rounding(summary), summary.n_targets)

    def _create_problem(
        self, schema: Schema, alpha: float = 1.0
    ) -> tuple[ElasticNetPenalty, SolverOptions]:
        factors = read_penalty_factor(self.penalty_factor, schema)
        penalty = ElasticNetPenalty(alpha, 0.0, factors, self.standardize, self.positive)
        return penalty, SolverOptions(self._has_intercept, self.solver, self.tol, self.max_iter)

    def _solve(self, source: Dataset | Moments, n_targets: int) -> Fitted:
        alphas = np.ravel(self.alpha).tolist()
        if len(alphas) not in (1, n_targets):
            raise ValueError(f"alpha has {len(alphas)} entries, but y has {n_targets} targets.")
        penalty, options = self._create_problem(source.schema, float(min(alphas)))
        result = solve_quadratic(source, penalty, options)
        for alpha in sorted(set(alphas))[1:]:
            targets = np.flatnonzero(np.equal(alphas, alpha))
            subset = _select_targets(result.moments or source, targets)
            other = solve_quadratic(subset, penalty.with_strength(alpha), options)
            result.coef[:, targets], result.intercept[targets] = other.coef, other.intercept
        return get_result_attributes(result, source.schema) | {"moments_": result.moments}

    def _get_reference_levels(self) -> str:
        is_penalized = np.count_nonzero(self.alpha) > 0
        return "none" if is_penalized else self._get_unpenalized_reference_levels()


def _select_targets(source: Dataset | Moments, targets: Array) -> Dataset | Moments:
    if isinstance(source, Dataset):
        return replace(source, y=source.y[:, targets])
    return source.select(np.arange(source.n_columns), targets)


def read_ridge_alphas(alphas: Any, grid: Callable[[int], Array]) -> Array:
    check_grid_size("alphas", len(alphas) if np.ndim(alphas) else alphas)
    return np.array(alphas, dtype=np.float64) if np.ndim(alphas) else grid(alphas)
