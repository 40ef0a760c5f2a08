"""The lasso and the elastic net."""

from contextlib import AbstractContextManager
from numbers import Integral
from operator import length_hint
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.feature_groups import read_penalty
from fastreg._estimators.linear_model import (
    PenalizedModel,
    get_coefficient_attributes,
    warn_if_aliased,
)
from fastreg._estimators.parameters import (
    NON_NEGATIVE,
    NONE,
    OPEN_FRACTION,
    Rule,
    check_grid_size,
    create_integer_rule,
    create_list_rule,
)
from fastreg._estimators.streaming import MomentsEstimator
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.lasso import ElasticNetFolds
from fastreg._model_selection.scores import Scores
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._reporting.path import Path, create_path
from fastreg._runtime.progress import Advance, show_progress
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.path import compute_path
from fastreg._solvers.path_result import PathResult
from fastreg._solvers.quadratic.coordinate_descent.path import ElasticNetPathSolver
from fastreg._solvers.result import SolverOptions

L1_RULES = {"tol": NON_NEGATIVE, "max_iter": create_integer_rule(1)}
EPS_RULE = NONE | OPEN_FRACTION


def read_solver_settings(
    estimator: Any, schema: Schema, l1_ratio: float
) -> tuple[ElasticNetPenalty, SolverOptions]:
    """The penalty at unit strength, and the options."""
    penalty = read_penalty(estimator, schema, 1.0, l1_ratio)
    return penalty, SolverOptions(estimator._has_intercept, "cd", estimator.tol, estimator.max_iter)


def read_alphas(alphas: Any) -> int | Array:
    """The number of alphas, or the alphas in decreasing order."""
    check_grid_size("alphas", int(alphas) if isinstance(alphas, Integral) else length_hint(alphas))
    (create_integer_rule(1) | create_list_rule(NON_NEGATIVE)).check("alphas", alphas)
    return int(alphas) if isinstance(alphas, Integral) else -np.sort(-np.asarray(alphas, float))


def warn_if_unconverged(path: PathResult, tol: float) -> None:
    if path.converged.all():
        return
    worst = np.where(path.converged, -1, path.dual_gaps).argmax()
    alpha, count = path.alphas[worst // path.n_iter.shape[1]], np.count_nonzero(~path.converged)
    others = f" (and in {count - 1} other fits)" if count > 1 else ""
    warn(
        f"Coordinate descent did not converge at alpha={alpha:.4g}{others}: after "
        f"{path.n_iter.flat[worst]:,} iterations the duality gap is "
        f"{path.dual_gaps.flat[worst]:.3g}, and the coefficients do not meet tol={tol:g}. "
        "Raise max_iter, or use a larger alpha.",
        ConvergenceWarning,
    )


class ElasticNet(PenalizedModel, MomentsEstimator):
    """Linear regression with a mix of the lasso and ridge penalties.

    Minimizes Σ w·e² / (2·Σ w) + alpha·l1_ratio·‖coef‖₁ + alpha·(1 − l1_ratio)·‖coef‖² / 2.

    Parameters
    ----------
    alpha : float
        The strength of the penalty. The intercept is never penalized.
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    l1_ratio : float
        The L1 fraction of the penalty, from 0 (ridge) to 1 (lasso).
    fit_intercept : bool
        Whether the model has an intercept.
    standardize : bool
        Whether to penalize the coefficients of standardized columns, so that units do not matter.
        ``coef_`` is in the columns' own units either way.
    penalty_factor : array of shape (n_features,) or dict, optional
        Multiplies each column's penalty. 0 leaves a column unpenalized.
        With a ``formula``, it has an entry for each term, or maps some terms to their factors.
    feature_groups : "terms", int, list or dict, optional
        Groups of columns that the L1 term selects together, as the group lasso: a label for each
        column, lists of names or indices, or a group size. "terms" makes a group of each term or
        categorical column.
    positive : bool
        Whether coefficients must be 0 or more.
    tol : float
        The largest duality gap to accept, as a fraction of the variance of ``y``. The estimated
        relative error of every coefficient must also be below 100·tol.
    max_iter : int
        The maximum number of sweeps and Newton steps for one penalty.
    warm_start : bool
        Whether to start from the last fit's coefficients.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    verbose : bool
        Whether to show a progress bar.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,) or (n_targets, n_coefficients)
        The coefficients, labeled by ``coef_names_``.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    dual_gap_ : float or ndarray of shape (n_targets,)
        An upper bound on the objective's distance from its minimum.
    n_iter_ : int or ndarray of shape (n_targets,)
        The number of sweeps and Newton steps.
    """

    _rules: ClassVar[dict[str, Rule]] = L1_RULES
    _shared_parameters = ("alpha", "l1_ratio")

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        formula: str | None = None,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        feature_groups: Any = None,
        positive: bool = False,
        tol: float = 1e-6,
        max_iter: int = 10_000,
        warm_start: bool = False,
        missing: str = "raise",
        unknown: str = "raise",
        verbose: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.alpha = alpha
        self.formula = formula
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.feature_groups = feature_groups
        self.positive = positive
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.missing = missing
        self.unknown = unknown
        self.verbose = verbose
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,) or (n_samples, n_targets), or str
            The targets. Each is fitted by itself.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's weight. Only their ratios matter.
        """
        return self._fit_source(self._create_source(X, y, sample_weight))

    def _fit_dataset(self, data: Dataset) -> Fitted:
        return self._fit_summary(data)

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
        """Fit at many penalties, with this model's other parameters. The model is not changed.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,) or (n_samples, n_targets), or str
            The targets.
            A str names a column of X. Omit y if ``formula`` has a response.
        alphas : int or array
            The penalties; or how many, evenly spaced in the logarithm from the least at which
            every penalized coefficient is zero.
        eps : float, optional
            The ratio of that grid's smallest penalty to its largest. By default 0.001, or 0.01
            if there are more columns than rows; smaller for ``l1_ratio=0``, or if the penalty
            would suppress a significant column in small units.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's weight.
        """
        alphas = read_alphas(alphas)
        EPS_RULE.check("eps", eps)
        # A path has penalized fits whatever this model's alpha is, so no category is dropped.
        model = type(self)(**self.get_params() | {"alpha": 1.0})
        data = model._read_training_data(X, y, sample_weight)
        count = alphas if isinstance(alphas, int) else len(alphas)
        with use_threads(self.n_jobs):
            solver = self._create_solver(data, count)
            with self._show_progress(solver.n_targets * count) as solver.report_progress:
                path = compute_path(solver, alphas, eps)
        self._warn_about_path(path, data.schema)
        return create_path(path, data.schema, self.missing, self.unknown, solver.penalty.scales)

    def _score_folds(
        self, data: Dataset, folds: Folds, candidates: list[Self], training: bool
    ) -> Scores:
        settings = read_solver_settings(self, data.schema, self.l1_ratio)
        validation = ElasticNetFolds((data, folds), *settings, len(candidates), self.verbose)
        pairs = [(candidate.l1_ratio, candidate.alpha) for candidate in candidates]
        scores = validation.score_candidates(pairs, training)
        for path in validation.unconverged[:1]:
            warn_if_unconverged(path, self.tol)
        return scores

    @property
    @use_snapshot
    def sparse_coef_(self) -> sparse.csr_array:
        """``coef_`` as a sparse matrix, with a row for each target."""
        return sparse.csr_array(np.atleast_2d(self.coef_))

    def _fit_summary(self, summary: Moments | Dataset) -> Fitted:
        schema, solver = summary.schema, self._create_solver(summary, 1)
        start = np.atleast_2d(self.coef_).T if self.warm_start and hasattr(self, "coef_") else None
        shape = solver.n_columns, solver.n_targets
        if start is not None and not (start.shape == shape and np.isfinite(start).all()):
            start = None
        with self._show_progress(solver.n_targets) as solver.report_progress:
            path = solver.solve_path(np.array([self.alpha], float), start)
        self._warn_about_path(path, schema)
        gaps, n_iter = path.dual_gaps[0], path.n_iter[0]
        return get_coefficient_attributes(path.coefs[0], path.intercepts[0], schema) | {
            "dual_gap_": gaps.item() if schema.flat_target else gaps,
            "n_iter_": n_iter.item() if schema.flat_target else n_iter,
            "moments_": solver.moments,
        }

    def _create_solver(self, source: Moments | Dataset, n_alphas: int) -> ElasticNetPathSolver:
        settings = read_solver_settings(self, source.schema, self.l1_ratio)
        return ElasticNetPathSolver(source, *settings, n_alphas)

    def _warn_about_path(self, path: PathResult, schema: Schema) -> None:
        warn_if_aliased(path.aliased, schema)
        warn_if_unconverged(path, self.tol)

    def _show_progress(self, fit_count: int) -> AbstractContextManager[Advance]:
        return show_progress(self.verbose, type(self).__name__, fit_count, "fit")

    def _get_reference_levels(self) -> str:
        return "none" if self.alpha else self._get_unpenalized_reference_levels()


class Lasso(ElasticNet):
    """The lasso: minimizes Σ w·e² / (2·Σ w) + alpha·‖coef‖₁, which makes coefficients zero.

    Parameters
    ----------
    alpha : float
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
    feature_groups : "terms", int, list or dict, optional
        Groups of columns that the L1 term selects together, as the group lasso: a label for each
        column, lists of names or indices, or a group size. "terms" makes a group of each term or
        categorical column.
    positive : bool
        Whether coefficients must be 0 or more.
    tol : float
        The largest duality gap to accept, as a fraction of the variance of ``y``. The estimated
        relative error of every coefficient must also be below 100·tol.
    max_iter : int
        The maximum number of sweeps and Newton steps for one penalty.
    warm_start : bool
        Whether to start from the last fit's coefficients.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    verbose : bool
        Whether to show a progress bar.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,) or (n_targets, n_coefficients)
        The coefficients, labeled by ``coef_names_``.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    dual_gap_ : float or ndarray of shape (n_targets,)
        An upper bound on the objective's distance from its minimum.
    n_iter_ : int or ndarray of shape (n_targets,)
        The number of sweeps and Newton steps.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        formula: str | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        feature_groups: Any = None,
        positive: bool = False,
        tol: float = 1e-6,
        max_iter: int = 10_000,
        warm_start: bool = False,
        missing: str = "raise",
        unknown: str = "raise",
        verbose: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(
            alpha,
            formula=formula,
            l1_ratio=1.0,
            fit_intercept=fit_intercept,
            standardize=standardize,
            penalty_factor=penalty_factor,
            feature_groups=feature_groups,
            positive=positive,
            tol=tol,
            max_iter=max_iter,
            warm_start=warm_start,
            missing=missing,
            unknown=unknown,
            verbose=verbose,
            n_jobs=n_jobs,
        )
