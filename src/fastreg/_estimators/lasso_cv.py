"""The lasso and the elastic net, with penalties chosen by cross-validation."""

from typing import Any, ClassVar

import numpy as np

from fastreg._estimators.base import Fitted
from fastreg._estimators.cross_validated import CrossValidated
from fastreg._estimators.grid_edges import warn_if_best_at_grid_edge
from fastreg._estimators.lasso import (
    EPS_RULE,
    L1_RULES,
    read_alphas,
    read_solver_settings,
    warn_if_unconverged,
)
from fastreg._estimators.parameters import (
    FRACTION,
    Rule,
    check_grid_size,
    create_list_rule,
)
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._model_selection.fold_moments import FoldMoments
from fastreg._model_selection.folds import Folds, make_folds
from fastreg._model_selection.lasso import ElasticNetFolds
from fastreg._reporting.path import create_path
from fastreg._solvers.path import compute_alpha_grid


class _L1CrossValidated(CrossValidated):
    _rules: ClassVar[dict[str, Rule]] = L1_RULES | {
        "l1_ratio": FRACTION | create_list_rule(FRACTION),
        "eps": EPS_RULE,
    }

    l1_ratio: Any
    alphas: Any
    eps: float | None
    rule: str

    def _fit_dataset(self, data: Dataset) -> Fitted:
        folds = make_folds(self.cv, data, self.shuffle, self.random_state)
        return self._select_penalty((data, folds), data.schema)

    def _fit_summary(self, summary: FoldMoments) -> Fitted:
        return self._select_penalty(summary, summary.schema)

    def _select_penalty(
        self, source: tuple[Dataset, Folds] | FoldMoments, schema: Schema
    ) -> Fitted:
        alphas = read_alphas(self.alphas)
        ratios = np.ravel(self.l1_ratio).astype(np.float64).tolist()
        is_count = isinstance(alphas, int)
        count = alphas if isinstance(alphas, int) else len(alphas)
        check_grid_size("alphas × l1_ratio", count * len(ratios))
        settings = read_solver_settings(self, schema, ratios[0])
        validation = ElasticNetFolds(source, *settings, count * len(ratios), self.verbose)
        grids = np.empty((len(ratios), count))
        for grid, ratio in zip(grids, ratios, strict=True):
            validation.solver.set_l1_ratio(ratio)
            eps = self.eps or 1e-3
            grid[:] = compute_alpha_grid(validation.solver, count, eps) if is_count else alphas
        is_default_grid = is_count and self.eps is None
        grids, scores, path = validation.search_grids(ratios, grids, is_default_grid)
        count = grids.shape[1]

        has_ratio = "l1_ratio" in vars(self)
        params = [
            {"alpha": alpha} | ({"l1_ratio": ratio} if has_ratio else {})
            for ratio, grid in zip(ratios, grids.tolist(), strict=True)
            for alpha in grid
        ]
        result = scores.create_path_result(params, grids)
        best_ratio = result.best_index // count
        chosen, grid = result.index(self.rule) % count, grids[best_ratio]

        warn_if_unconverged([*validation.unconverged, path][0], self.tol)
        # No penalty above one that selects nothing can do better.
        is_null = result.best_index % count == 0 and (is_count or not path.coefs[0].any())
        names = ["l1_ratio"] if is_default_grid or is_null else ["alpha", "l1_ratio"]
        warn_if_best_at_grid_edge(result, names)
        shape = grids.shape if len(ratios) > 1 else (count,)
        return ({"l1_ratio_": ratios[best_ratio]} if has_ratio else {}) | {
            "alpha_": float(grid[chosen]),
            "alphas_": grids.reshape(shape) if is_count else grid,
            "coef_": path.coefs[chosen, :, 0].copy(),
            "intercept_": path.intercepts[chosen, 0],
            "dual_gap_": float(path.dual_gaps[chosen, 0]),
            "n_iter_": int(path.n_iter[chosen, 0]),
            "cv_": result,
            "mse_path_": np.reshape(scores.fold_errors, (*shape, -1)),  # type: ignore[arg-type]
            "path_": create_path(
                path, schema, self.missing, self.unknown, validation.solver.penalty.scales
            ),
        }


class LassoCV(_L1CrossValidated):
    """:class:`Lasso`, with the penalty that predicts held-out rows best.

    Parameters
    ----------
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    alphas : int or list of float
        The penalties to try, or how many to take from the data. They are put in decreasing order.
    eps : float, optional
        The smallest penalty taken from the data, as a fraction of the least that selects nothing.
        By default 0.001, and the grid is extended while a smaller penalty may lower the error.
    cv : int, "loo", splitter, (train, test) pairs, or array of fold labels
        The folds.
    rule : {"min", "1se"}
        Choose the least error, or the largest penalty within one standard error of it.
    fit_intercept : bool
        Whether the model has an intercept.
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
        Whether coefficients must be 0 or more.
    tol, max_iter : float, int
        As in :class:`Lasso`.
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
    alpha_ : float
        The chosen penalty.
    alphas_ : ndarray of shape (n_alphas,)
        The penalties that were tried.
    coef_ : ndarray of shape (n_coefficients,)
        The coefficients, labeled by ``coef_names_``.
    intercept_ : float
        The intercept.
    dual_gap_, n_iter_ : float, int
        Of the fit at ``alpha_``, as in :class:`Lasso`.
    cv_ : CVResult
        Each penalty's held-out error.
    mse_path_ : ndarray of shape (n_alphas, n_folds)
        Its error in each fold.
    path_ : Path
        The fit to all the rows at each penalty.
    """

    l1_ratio = 1.0

    def __init__(
        self,
        *,
        formula: str | None = None,
        alphas: Any = 100,
        eps: float | None = None,
        cv: Any = 5,
        rule: str = "min",
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        feature_groups: Any = None,
        positive: bool = False,
        tol: float = 1e-6,
        max_iter: int = 10_000,
        shuffle: bool = True,
        random_state: Any = 0,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.formula = formula
        self.alphas = alphas
        self.eps = eps
        self.cv = cv
        self.rule = rule
        self.fit_intercept = fit_intercept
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


class ElasticNetCV(_L1CrossValidated):
    """:class:`ElasticNet`, with the penalty and the mix that predict held-out rows best.

    Parameters
    ----------
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    l1_ratio : float or list of float
        The L1 fraction of the penalty, or the fractions to try. The one with the least error is
        chosen, and ``rule`` then chooses among its penalties.
    alphas : int or list of float
        The penalties to try, or how many to take from the data. They are put in decreasing order.
    eps : float, optional
        The smallest penalty taken from the data, as a fraction of the least that selects nothing.
        By default 0.001, and the grid is extended while a smaller penalty may lower the error.
    cv : int, "loo", splitter, (train, test) pairs, or array of fold labels
        The folds.
    rule : {"min", "1se"}
        Choose the least error, or the largest penalty within one standard error of it.
    fit_intercept : bool
        Whether the model has an intercept.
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
        Whether coefficients must be 0 or more.
    tol, max_iter : float, int
        As in :class:`Lasso`.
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
    alpha_, l1_ratio_ : float
        The chosen penalty and mix.
    alphas_ : ndarray of shape (n_alphas,) or (n_ratios, n_alphas)
        The penalties that were tried: a row for each ratio only if they are taken from the data.
    coef_ : ndarray of shape (n_coefficients,)
        The coefficients, labeled by ``coef_names_``.
    intercept_ : float
        The intercept.
    dual_gap_, n_iter_ : float, int
        Of the fit at ``alpha_``, as in :class:`Lasso`.
    cv_ : CVResult
        The held-out error of each ratio's penalties in turn.
    mse_path_ : ndarray of shape (n_alphas, n_folds) or (n_ratios, n_alphas, n_folds)
        Their errors in each fold.
    path_ : Path
        The fit to all the rows at each penalty, with ``l1_ratio_``.
    """

    def __init__(
        self,
        *,
        formula: str | None = None,
        l1_ratio: Any = 0.5,
        alphas: Any = 100,
        eps: float | None = None,
        cv: Any = 5,
        rule: str = "min",
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        feature_groups: Any = None,
        positive: bool = False,
        tol: float = 1e-6,
        max_iter: int = 10_000,
        shuffle: bool = True,
        random_state: Any = 0,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.formula = formula
        self.l1_ratio = l1_ratio
        self.alphas = alphas
        self.eps = eps
        self.cv = cv
        self.rule = rule
        self.fit_intercept = fit_intercept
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
