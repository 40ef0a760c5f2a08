"""Linear regression by stochastic gradient descent."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastreg._estimators.base import warn
from fastreg._estimators.concurrency import hold_update_lock, use_snapshot
from fastreg._estimators.linear_model import LinearModel
from fastreg._estimators.missing_inference import explain_missing_inference
from fastreg._estimators.parameters import (
    BOOLEAN,
    NON_NEGATIVE,
    NONE,
    OPEN_FRACTION,
    POSITIVE,
    Rule,
    create_choice_rule,
    create_integer_rule,
)
from fastreg._estimators.reports import create_untested_summary, describe_model
from fastreg._io.dataset import Dataset
from fastreg._io.reader import read_vector
from fastreg._io.schema import Schema
from fastreg._model_selection.folds import resolve_seed
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._reporting.summary import Summary
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.sgd.solver import create_initial_state, run_online_epoch, solve_sgd
from fastreg._solvers.sgd.state import SGDOptions, SGDResult, SGDState


@explain_missing_inference(
    "stochastic gradient descent does not factor the design. For standard errors, tests and "
    "intervals, fit LinearRegression, whose partial_fit and fit_batches take batches too"
)
class SGDRegressor(LinearModel):
    """Linear regression by stochastic gradient descent, on raw data and with no tuning.

    Minimizes Σ w·loss(residual) / Σ w + alpha·r·‖coef‖₁ + alpha·(1 − r)·‖coef‖²/2, where the
    squared loss is residual²/2 and r is 0 for "l2", 1 for "l1" and ``l1_ratio`` for "elasticnet".

    Parameters
    ----------
    loss : {"squared_error", "huber"}
        The Huber loss is quadratic up to ``epsilon`` and linear beyond, so it resists outliers.
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    penalty : {None, "l2", "l1", "elasticnet"}
        The penalty, on the coefficients in the columns' own units.
    alpha : float
        The strength of the penalty.
    l1_ratio : float
        The L1 fraction of the "elasticnet" penalty.
    fit_intercept : bool
        Whether the model has an intercept.
    epsilon : "auto" or float
        The threshold of the Huber loss. "auto" is 1.345 robust standard deviations of residuals.
    learning_rate : {"auto", "constant", "invscaling", "optimal", "adaptive"}
        "auto" takes centering, scaling and the step size from the data. The others are the textbook
        update on the raw columns, where step t has size eta0, eta0 / t^power_t,
        eta0 / (1 + eta0·alpha·(t − 1)), or eta0 divided by 5 whenever progress stops.
    eta0 : float
        The first step size, unless ``learning_rate`` is "auto".
    power_t : float
        The exponent of "invscaling".
    batch_size : int
        The number of rows whose gradients are averaged for one step.
    average : "auto", bool or int
        Whether ``coef_`` is the Polyak-Ruppert average of the iterates, or the step at which
        averaging starts. "auto" averages when ``learning_rate`` is "auto".
    max_iter : int
        The maximum number of epochs that ``fit`` runs.
    tol : float or None
        An epoch counts as progress if it lowers the objective by this fraction. A fit that is
        found to end more than 5·tol above the minimum warns. None runs ``max_iter`` epochs.
    n_iter_no_change : int
        The number of epochs in a row without progress that ends the fit.
    early_stopping : bool
        Whether to hold rows out, measure progress on them, and return the best epoch's fit.
    validation_fraction : float
        The fraction of the rows that is held out.
    shuffle : bool
        Whether each epoch visits the rows in a new random order.
    random_state : int, Generator, RandomState or None
        Seeds the order and the held-out rows.
    warm_start : bool
        Whether ``fit`` starts from the current coefficients.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads that read the data. The steps themselves take one.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The coefficients, labeled by ``coef_names_``.
    intercept_ : ndarray of shape (1,)
        The intercept.
    loss_history_ : ndarray of shape (n_iter_,)
        The objective after each epoch of the last call, on that call's rows.
    validation_loss_history_ : ndarray of shape (n_iter_,) or None
        The mean loss on the held-out rows after each epoch, with early stopping.
    epsilon_ : float
        The threshold of the Huber loss at the end. Infinite for the squared loss.
    n_iter_ : int
        The number of epochs of the last call.
    t_ : float
        One more than the number of steps so far.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "loss": create_choice_rule("squared_error", "huber"),
        "penalty": NONE | create_choice_rule("l2", "l1", "elasticnet"),
        "epsilon": create_choice_rule("auto") | POSITIVE,
        "learning_rate": create_choice_rule(
            "auto", "constant", "invscaling", "optimal", "adaptive"
        ),
        "eta0": POSITIVE,
        "power_t": NON_NEGATIVE,
        "batch_size": create_integer_rule(1),
        "average": create_choice_rule("auto") | BOOLEAN | create_integer_rule(0),
        "max_iter": create_integer_rule(1),
        "tol": NONE | NON_NEGATIVE,
        "n_iter_no_change": create_integer_rule(1),
        "early_stopping": BOOLEAN,
        "validation_fraction": OPEN_FRACTION,
        "random_state": NONE
        | create_integer_rule(0)
        | Rule("a Generator", lambda value: isinstance(value, np.random.Generator))
        | Rule("a RandomState", lambda value: isinstance(value, np.random.RandomState)),
    }
    _requires_terms = True
    _state: SGDState

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        formula: str | None = None,
        penalty: str | None = None,
        alpha: float = 1e-4,
        l1_ratio: float = 0.15,
        fit_intercept: bool = True,
        epsilon: float | str = "auto",
        learning_rate: str = "auto",
        eta0: float = 0.01,
        power_t: float = 0.25,
        batch_size: int = 1,
        average: bool | int | str = "auto",
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        n_iter_no_change: int = 5,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        shuffle: bool = True,
        random_state: Any = 0,
        warm_start: bool = False,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.loss = loss
        self.formula = formula
        self.penalty = penalty
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.epsilon = epsilon
        self.learning_rate = learning_rate
        self.eta0 = eta0
        self.power_t = power_t
        self.batch_size = batch_size
        self.average = average
        self.max_iter = max_iter
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.shuffle = shuffle
        self.random_state = random_state
        self.warm_start = warm_start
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
        coef_init: Any = None,
        intercept_init: Any = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,), or str
            The target.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Each row's weight. Only their ratios matter.
        coef_init : array of shape (n_coefficients,), optional
            The coefficients to start from.
        intercept_init : float, optional
            The intercept to start from.
        """
        data = self._read_training_data(X, y, sample_weight)
        if self.warm_start and self.__sklearn_is_fitted__() and coef_init is None:
            if data.schema.design_names != self._schema.design_names:
                raise ValueError("warm_start=True requires X to have the columns of the last fit.")
            coef_init = self.coef_
            intercept_init = self.intercept_ if intercept_init is None else intercept_init
        coef = _read_initial_values(coef_init, "coef_init", data.X.shape[1])
        intercept = _read_initial_values(intercept_init, "intercept_init", 1)
        options, generator = self._get_options(), self._create_generator(0)
        with use_threads(self.n_jobs):
            training, validation = self._split_validation(data, generator)
            start = create_initial_state(training, options, coef, intercept)
            result = solve_sgd(
                training, options, start, validation, generator if self.shuffle else None
            )
        return self._set_result(result, data.schema, data.n_dropped)

    @hold_update_lock
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Run one epoch on these rows, continuing from the last ``fit`` or ``partial_fit``.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The new rows.
        y : array of shape (n_samples,), or str
            Their targets.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Their weights, on the same scale as those of earlier calls.
        """
        self._check_partial_fit()
        if self.early_stopping:
            raise ValueError("partial_fit runs one epoch, so early_stopping must be False.")
        previous, schema = vars(self).get("_state"), vars(self).get("_schema")
        if schema is not None:
            self._check_same_formula(schema)
        reader = self._get_training_reader(is_batch=True)
        data = self._read_dataset(reader, X, y, sample_weight, schema)
        n_dropped = data.n_dropped + getattr(self, "n_dropped_", 0)
        if not data.n_rows:
            if previous:
                self.n_dropped_ = n_dropped
            return self
        n_steps = previous.n_steps if previous else 0
        generator = self._create_generator(n_steps) if self.shuffle and data.n_rows > 1 else None
        with use_threads(self.n_jobs):
            result = run_online_epoch(data, self._get_options(), previous, generator)
        schema = data.schema
        if previous:
            fraction = previous.moments.total_weight / result.state.moments.total_weight
            schema = self._schema.merge(fraction, schema)
        return self._set_result(result, schema, n_dropped)

    @use_snapshot
    def summary(self) -> Summary:
        """The coefficients by name, with the loss and the penalty."""
        report = describe_model(self, "Stochastic gradient descent")
        model = self._restore_fit_parameters()
        report.header["Loss"] = model.loss
        if model.penalty:
            report.header["Penalty"] = f"alpha={model.alpha:g}, l1_ratio={model._get_l1_ratio():g}"
        report.statistics["Nonzero coefficients"] = np.count_nonzero(self.coef_)
        report.compared += report.statistics
        report.statistics["Steps"] = self._state.n_steps
        report.notes.insert(0, "SGD gives no standard errors. For those, fit LinearRegression.")
        return create_untested_summary(self, report)

    def _get_l1_ratio(self) -> float:
        return {"l1": 1.0, "elasticnet": self.l1_ratio}.get(self.penalty or "", 0.0)

    def _get_reference_levels(self) -> str:
        return "none" if self.penalty and self.alpha else self._get_unpenalized_reference_levels()

    def _get_options(self) -> SGDOptions:
        alpha = self.alpha if self.penalty else 0.0
        if self.learning_rate == "optimal" and not alpha:
            raise ValueError("learning_rate='optimal' decays with alpha, so it requires a penalty.")
        epsilon = None if self.epsilon == "auto" else float(self.epsilon)
        average = self.learning_rate == "auto" if self.average == "auto" else self.average
        return SGDOptions(
            fit_intercept=self._has_intercept,
            tol=self.tol,
            max_iter=self.max_iter,
            penalty=ElasticNetPenalty(alpha, self._get_l1_ratio()),
            epsilon=epsilon if self.loss == "huber" else np.inf,
            schedule=self.learning_rate,
            eta0=self.eta0,
            power_t=self.power_t,
            batch_size=self.batch_size,
            average_start=int(average) or None,
            n_iter_no_change=self.n_iter_no_change,
            verbose=self.verbose,
        )

    def _create_generator(self, n_steps: int) -> np.random.Generator:
        """The seed and ``n_steps`` determine each call's order, so a model stores no generator."""
        return np.random.default_rng([resolve_seed(self.random_state), n_steps])

    def _split_validation(
        self, data: Dataset, generator: np.random.Generator
    ) -> tuple[Dataset, Dataset | None]:
        if not self.early_stopping:
            return data, None
        if data.n_rows < 2:
            raise ValueError("early_stopping requires at least 2 rows, but X has 1 sample.")
        data.check_finite()  # no sum over the held-out rows would report them
        count = min(max(1, round(self.validation_fraction * data.n_rows)), data.n_rows - 1)
        is_held_out = np.zeros(data.n_rows, bool)
        is_held_out[generator.choice(data.n_rows, count, replace=False)] = True
        return data.take(np.flatnonzero(~is_held_out)), data.take(np.flatnonzero(is_held_out))

    def _set_result(self, result: SGDResult, schema: Schema, n_dropped: int) -> Self:
        state, n_epochs = result.state, len(result.loss_history)
        remedy = "Use learning_rate='auto'."
        if self.learning_rate == "auto":
            remedy = "Raise max_iter, or use an exact solver: correlated columns make SGD slow."
        if result.is_worse_than_mean:
            baseline = "the mean of y" if self._has_intercept else "zero"
            warn(
                f"After {n_epochs:,} epoch(s), the coefficients fit worse than predicting "
                f"{baseline}. {remedy}",
                ConvergenceWarning,
            )
        elif result.relative_gap:
            warn(
                f"SGD did not converge in {n_epochs:,} epoch(s): its objective can be lowered by "
                f"{100 * result.relative_gap:.3g}% or more. {remedy}",
                ConvergenceWarning,
            )
        fitted = {
            "coef_": state.estimate.coef.copy(),
            "intercept_": np.array([state.estimate.intercept]),
            "loss_history_": result.loss_history,
            "validation_loss_history_": result.validation_history,
            "epsilon_": state.epsilon,
            "n_iter_": n_epochs,
            "t_": state.n_steps + 1.0,
            "_state": state,
        }
        return self._set_fitted(schema, n_dropped, fitted)


def _read_initial_values(values: Any, name: str, count: int) -> Array | None:
    if values is None:
        return None
    start = read_vector(values, name).copy()
    if len(start) != count or not np.isfinite(start).all():
        raise ValueError(f"{name} must be {count} finite number(s).")
    return start
