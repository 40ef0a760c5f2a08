"""Ordinary least squares."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.linalg import svdvals
from sklearn.exceptions import ConvergenceWarning

from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.inference import create_inference_attributes
from fastreg._estimators.instruments import InstrumentedEstimator
from fastreg._estimators.large_terms import create_partial_inference, get_absorbed_attributes
from fastreg._estimators.linear_model import LinearModel, get_result_attributes
from fastreg._estimators.marginal_effects import MarginalEffectsMixin
from fastreg._estimators.missing_inference import check_has_level_covariance
from fastreg._estimators.parameters import (
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    Rule,
    create_choice_rule,
    create_integer_rule,
)
from fastreg._estimators.robust_covariance import COVARIANCE_RULES
from fastreg._estimators.streaming import MomentsEstimator
from fastreg._inference.score_sums import LeastSquaresScorer
from fastreg._io.dataset import Dataset
from fastreg._io.formula.parser import Formula
from fastreg._io.source import DataSource, MemorySource
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.ridge import score_ridge
from fastreg._model_selection.scores import Scores
from fastreg._moments.moments import Moments
from fastreg._objective.links import Link
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.accumulation import summarize_rows
from fastreg._solvers.elimination.several_terms import AbsorbedTerms, LargeTerms, find_large_terms
from fastreg._solvers.quadratic.gradient_descent import (
    GradientDescentOptions,
    compute_newton_history,
    solve_gradient_descent,
)
from fastreg._solvers.quadratic.rank import add_product_rounding
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions, SolverResult

_DESCENT_SOLVERS = ("gd", "newton")
_DESCENT_RULES = {
    "learning_rate": create_choice_rule("auto") | POSITIVE,
    "max_iter": create_integer_rule(1),
    "tol": NONE | NON_NEGATIVE,
}


class LinearRegression(MarginalEffectsMixin, InstrumentedEstimator, MomentsEstimator):
    """Ordinary least squares: minimizes Σ w·(y − intercept − x·coef)².

    Parameters
    ----------
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    fit_intercept : bool
        Whether the model has an intercept.
    solver : {"auto", "cholesky", "qr", "cg", "gd", "newton"}
        "auto" and "cholesky" solve the normal equations, and read the data again only if those
        would lose digits. "qr" always factors the data by Householder QR. "cg" is conjugate
        gradients, which suit sparse X but give no standard errors. "gd" is batch gradient descent.
        "newton" is Newton's method, which converges in one step.
    cov_type : {"classical", "HC0", "HC1", "HC2", "HC3", "cluster", "newey-west", "driscoll-kraay"}
        The covariance behind standard errors, tests and intervals. The HC types allow each row's
        error its own variance, and "cluster" also lets errors correlate within ``fit``'s
        ``clusters``. "newey-west" lets them correlate over time, and "driscoll-kraay" also across
        a panel's units. All but "classical" cost ``fit`` a second pass over the rows.
    max_lag : int, optional
        The largest lag of those two. The default is ⌊T^¼⌋ for T periods.
    weight_type : {"precision", "frequency"}
        Whether ``sample_weight`` is the inverse of a row's variance, or counts identical rows.
    positive : bool
        Whether coefficients must be 0 or more.
    learning_rate : "auto" or float
        For "gd". A number is the textbook step on the raw columns, down the gradient of half the
        mean squared error. "auto" centers and scales the columns and finds each step's length.
    max_iter : int
        The maximum number of steps that "gd" takes, or of iterations for fixed effects.
    tol : float or None
        "gd" stops when its fitted values are within this fraction of y's standard deviation of the
        optimum's, and warns if they never are. None takes ``max_iter`` steps.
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
    rank_ : int
        The rank of the design, without its intercept.
    singular_ : ndarray of shape (min(n_samples, n_coefficients),)
        The singular values of the weighted design, centered if there is an intercept. They are
        computed on access from ``moments_``, so a fit that formed none lacks them.
    aliased_ : ndarray of bool
        Marks the columns that are constant or linearly dependent.
    solver_ : str
        The method that was used.
    n_iter_ : int
        The number of steps. It is 1 for a direct method.
    fixed_effects_ : dict
        For each absorbed term, the pair of its ``levels`` and their ``estimates``.
    within_r2_ : float or ndarray of shape (n_targets,)
        The R² of the variation that the absorbed terms leave.
    n_singletons_ : int
        The rows left out of the fit as the only remaining row of an absorbed level.
    first_stage_ : dict
        For each endogenous column of a formula's ``[d ~ z]``, its ``FirstStage``.
    loss_history_ : ndarray of shape (n_iter_,)
        Half the mean squared error after each step of "gd" or "newton", summed over the targets.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "solver": create_choice_rule("auto", "cholesky", "qr", "cg", "gd", "newton"),
        **COVARIANCE_RULES,
    }

    def __init__(
        self,
        *,
        formula: str | None = None,
        fit_intercept: bool = True,
        solver: str = "auto",
        cov_type: str = "classical",
        max_lag: int | None = None,
        weight_type: str = "precision",
        positive: bool = False,
        learning_rate: float | str = "auto",
        max_iter: int = 10_000,
        tol: float | None = 1e-10,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.formula = formula
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.cov_type = cov_type
        self.max_lag = max_lag
        self.weight_type = weight_type
        self.positive = positive
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.tol = tol
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs
        self.verbose = verbose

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
        y : array of shape (n_samples,) or (n_samples, n_targets), or str
            The targets. A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's precision or count: see ``weight_type``. A row of zero weight is dropped.
        clusters : array or frame of shape (n_samples,) or (n_samples, n_ways), or names, optional
            Each row's label, for ``cov_type="cluster"``. Several columns give multi-way clusters.
        time : array of shape (n_samples,) or str, optional
            Each row's period, as a number or a date, for "newey-west" and "driscoll-kraay". By
            default, its position among the rows of its group.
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
            each of which may be None. A robust ``cov_type`` reads them twice, so they cannot then
            be a generator.
        """
        return self._fit_source(self._create_batch_source(batches))

    def _fit_source(self, source: DataSource) -> Self:
        if self.formula is not None:
            if self._has_instruments:
                return self._fit_instrumented(source)
            if self._is_absorbing:
                return self._fit_absorbed(source)
        data = source.dataset
        is_automatic = self.solver == "auto" and not self.positive
        if data is not None and is_automatic and (terms := find_large_terms(data.X)):
            return self._fit_large_terms(data, terms)
        if self.cov_type == "classical":
            return super()._fit_source(source)
        source.require_multiple_passes(f"cov_type={self.cov_type!r}")
        with use_threads(self.n_jobs):
            if data is not None:
                schema, fitted = data.schema, self._fit_dataset(data)
            else:
                moments = source.map_reduce(summarize_rows)
                moments.n_dropped = source.n_dropped
                if source.drop_absent_levels(moments.schema):
                    moments = self._remove_absent_levels(moments)
                schema, fitted = moments.schema, self._fit_dataset(moments)
            self._add_robust_covariance(fitted, source)
        return self._set_fitted(schema, source.n_dropped, fitted)

    def _fit_absorbed(self, source: DataSource) -> Self:
        with use_threads(self.n_jobs):
            absorption = self._absorb(source)
            moments, absorbed = absorption.moments, absorption.source
            fitted = self._fit_dataset(moments, absorbed.dataset)
            coef = np.atleast_2d(fitted["coef_"]).T
            self._add_fixed_effects(fitted, absorption, np.vstack([-coef, np.eye(coef.shape[1])]))
            self._add_robust_covariance(fitted, absorbed, absorption.nested_parameter_count)
        return self._set_fitted(moments.schema, source.n_dropped, fitted)

    def _fit_large_terms(self, data: Dataset, terms: LargeTerms) -> Self:
        with use_threads(self.n_jobs):
            absorbed = AbsorbedTerms(data, terms, bool(self._has_intercept))
            fitted = get_absorbed_attributes(absorbed) or self._fit_dataset(data)
            if absorbed.is_valid and isinstance(fitted.get("_inference", ""), str):
                fitted["_inference"] = create_partial_inference(self, absorbed)
                fitted["aliased_"][terms.other_columns] |= absorbed.within.aliased
            else:
                self._add_robust_covariance(fitted, MemorySource(data))
        return self._set_fitted(data.schema, data.n_dropped, fitted | {"_n_samples": data.n_rows})

    def _get_mean_link(self) -> Link:
        link = super()._get_mean_link()
        check_has_level_covariance(self._get_inference(), "marginal_effects")
        return link

    def _add_robust_covariance(
        self, fitted: Fitted, source: DataSource, nested_parameter_count: int = 0
    ) -> None:
        if not isinstance(inference := fitted["_inference"], str):
            scorer = LeastSquaresScorer(inference)
            fitted["_inference"] = self._add_covariance(
                inference, source, scorer, nested_parameter_count
            )

    @property
    @use_snapshot
    def singular_(self) -> Array:
        """The singular values of the weighted design, in decreasing order."""
        self._check_is_fitted()
        if self.moments_ is None:
            raise AttributeError("singular_ needs moments_, which this fit did not form.")
        moments = self._remove_absent_levels(self.moments_)
        r_factor = moments.root(self._has_intercept)[:, : self.coef_.shape[-1]]
        return svdvals(r_factor)[: moments.n_samples]

    def _fit_summary(self, summary: Moments) -> Fitted:
        if self._is_absorbing:
            raise ValueError("fit_moments cannot absorb fixed effects. Use fit or fit_batches.")
        if self.cov_type != "classical":
            raise ValueError(
                f"cov_type={self.cov_type!r} reads the rows again once the coefficients are known, "
                "which partial_fit and fit_moments cannot. Use fit or fit_batches."
            )
        return self._fit_dataset(add_product_rounding(summary))

    def _fit_dataset(self, source: Dataset | Moments, rows: Dataset | None = None) -> Fitted:
        """``rows`` may give the rows of moments, for iterative refinement."""
        penalty, options = self._create_problem()
        if self.solver == "gd":
            result = self._run_gradient_descent(source)
        else:
            result = solve_quadratic(source, penalty, options, rows)
        fitted = get_result_attributes(result, source.schema)
        fitted |= create_inference_attributes(result, penalty, options)
        if self.weight_type == "frequency" and not isinstance(fitted["_inference"], str):
            fitted["_inference"] = self._apply_weight_type(
                fitted["_inference"], source.total_weight
            )
        fitted["moments_"] = result.moments
        if self.solver == "gd":
            fitted["loss_history_"] = result.loss_history
        elif self.solver == "newton":
            data = source if isinstance(source, Dataset) else None
            history = compute_newton_history(result, data)
            fitted.update(solver_="newton", n_iter_=1, loss_history_=history)
        return fitted

    def _run_gradient_descent(self, source: Dataset | Moments) -> SolverResult:
        """Warns with its own remedy if it does not converge."""
        rate = None if self.learning_rate == "auto" else float(self.learning_rate)
        options = GradientDescentOptions(
            fit_intercept=bool(self._has_intercept),
            max_iter=self.max_iter,
            tol=self.tol,
            learning_rate=rate,
        )
        result, is_worse_than_mean = solve_gradient_descent(source, options)
        if is_worse_than_mean or not result.converged:
            outcome = "fits worse than a constant" if is_worse_than_mean else "did not converge"
            remedy = "solver='auto'" if rate is None else "learning_rate='auto'"
            warn(
                f"Gradient descent {outcome} after {result.n_iter:,} steps. Raise max_iter, or "
                f"use {remedy}.",
                ConvergenceWarning,
            )
        return replace(result, converged=True)

    def _score_folds(
        self, data: Dataset, folds: Folds, candidates: list[Self], training: bool
    ) -> Scores | None:
        if self.solver == "gd" or self._is_absorbing or self._has_instruments:
            return None  # these are not least squares on the folds' moments
        return score_ridge(data, folds, *self._create_problem(), [0.0] * len(candidates), training)

    def _create_problem(self) -> tuple[ElasticNetPenalty, SolverOptions]:
        solver = "auto" if self.solver in _DESCENT_SOLVERS else self.solver
        options = SolverOptions(self._has_intercept, solver)
        is_plain = self.cov_type == "classical" and self.weight_type == "precision"
        options.defers_factor = is_plain and self.solver != "newton"
        return ElasticNetPenalty(positive=self.positive), options

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.solver == "gd":
            for name, rule in _DESCENT_RULES.items():
                rule.check(name, getattr(self, name))
        if self.positive and self.solver in _DESCENT_SOLVERS:
            raise ValueError(f"solver={self.solver!r} does not support positive=True. Use 'auto'.")

    def _check_formula(self, formula: Formula) -> None:
        super()._check_formula(formula)
        if formula.absorbed:
            _DESCENT_RULES["max_iter"].check("max_iter", self.max_iter)
            if self.solver in ("cg", *_DESCENT_SOLVERS):
                raise ValueError(
                    f"solver={self.solver!r} does not support fixed effects. Use 'auto'."
                )

    _get_reference_levels = LinearModel._get_unpenalized_reference_levels
