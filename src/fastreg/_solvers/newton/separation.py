"""Complete and quasi-complete separation: a direction in which the likelihood has no maximum.

Along it, each row's predictor is stationary or diverges toward the bound of y's range at which the
row lies. Newton's steps converge to such a direction, and keep changing some predictor by about 1.
Conversely, if a Newton step changes every predictor by less than 1, the maximum exists.

An extreme outlier in a column produces the same steps, because it dominates that column's curvature
until its weight underflows. The two cases differ in the stationary rows: under separation the
column is constant in them, or other columns cancel it.

For K classes, the same holds for each row's margins: the log-odds of its class against each other.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._objective.losses.base import Loss
from fastreg._runtime.types import Array
from fastreg._solvers.newton.predictor import LinearPredictor, compute_column_magnitudes
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.newton.summaries import summarize_columns

MIN_DIVERGENT_CHANGE = 0.5
MAX_FINAL_CHANGE = 1e-3
"""Of any row's predictor in the last step. The error after that step is about its square."""

_NEGLIGIBLE_RATIO = 1e-7
_SATURATED_PREDICTOR = 300.0  # the working weight is below 1e-130
_UNRESOLVED_MARGIN = 30.0  # the working weight is lost in a Hessian that has no QR form
_STATIONARY_CHANGE = 1e-5
_MAX_OUTLIER_VARIANCE_RATIO = 1e-6  # of a column's stationary rows to all its rows
_OUTLIER_STEP = 1e-4  # root mean square change of the stationary rows' predictors


@dataclass
class PredictorChanges:
    """A step's largest change of any row's predictor, and of one that separation excludes."""

    largest: float
    largest_inward: float

    def __add__(self, other: PredictorChanges) -> PredictorChanges:
        return PredictorChanges(
            max(self.largest, other.largest), max(self.largest_inward, other.largest_inward)
        )

    @property
    def is_divergent(self) -> bool:
        return self.largest >= max(MIN_DIVERGENT_CHANGE, self.largest_inward / _NEGLIGIBLE_RATIO)


def measure_changes(
    loss: Loss, point: LinearPredictor, step: LinearPredictor, data: Dataset
) -> PredictorChanges:
    changes = _compute_margin_changes(loss, point, step, data)
    if (largest := (sizes := np.abs(changes)).max()) < _STATIONARY_CHANGE:
        return PredictorChanges(largest, 0.0)
    is_inward = ~loss.is_toward_bound(data.y[:, 0], changes)
    if largest >= MAX_FINAL_CHANGE:  # else the pass is unnecessary
        distances = _measure_saturation(loss, point, changes, data)
        sizes[distances > _SATURATED_PREDICTOR] = 0
        if loss.n_outputs > 1:
            is_inward &= distances < _UNRESOLVED_MARGIN
    return PredictorChanges(sizes.max(), (sizes * is_inward).max())


@dataclass
class Separation:
    columns: Array
    """Those whose coefficients diverge, in decreasing order of their part in the step."""
    has_intercept: bool
    contrasts: Array | None = None
    """As ``SolverResult.divergent_contrasts``."""


def classify_direction(
    state: SolverState, point: LinearPredictor, step: LinearPredictor
) -> Separation | dict[int, LinearPredictor]:
    """Classify a divergent step as separation, or as due to outliers.

    For outliers, return a trial step for each column that has them. It is short for the other
    rows, and long enough to saturate the outliers. Its origin is the mean of the other rows, since
    the outliers may be the majority.
    """
    summarize = partial(_summarize_row_subsets, state.loss, point, step)
    unsaturated, stationary = state.source.map_reduce(summarize)
    origin = stationary.mean * state.fit_intercept if stationary.total_weight else step.origin
    mean_squares = unsaturated.variance + (unsaturated.mean - origin) ** 2
    if state.n_outputs > 1:  # only differences between the classes have an effect
        step = LinearPredictor(
            step.origin, step.intercept - step.intercept[0], step.coef - step.coef[:, :1]
        )
    magnitudes = compute_column_magnitudes(step.coef)
    effects = magnitudes * np.sqrt(mean_squares)
    min_effect = 10 * _NEGLIGIBLE_RATIO * max(effects.max(), 1)
    columns = np.argsort(-effects, kind="stable")[: np.count_nonzero(effects > min_effect)]
    squares = stationary.variance + (stationary.mean - origin) ** 2
    has_outlier = mark_outlier_columns(stationary.mean, squares, mean_squares)
    trials = {}
    for column in columns[has_outlier[columns]].tolist():
        trial = trials[column] = LinearPredictor(origin, 0.0, np.zeros(step.coef.shape))
        direction = step.coef[column] / magnitudes[column]
        if state.n_outputs > 1:
            direction -= direction.mean()
        trial.coef[column] = direction * _OUTLIER_STEP / squares[column] ** 0.5
    if trials:
        return trials
    coef, intercept = step.get_matrices()
    terms = step.origin[columns] * coef[columns].T
    has_intercept = np.abs(intercept - terms.sum(1)) > 1e-5 * (1 + np.abs(terms).sum(1))
    contrasts = np.column_stack(
        [has_intercept, np.abs(coef.T) * np.sqrt(mean_squares) > min_effect]
    )
    return Separation(columns, bool(has_intercept.any()), contrasts)


def mark_outlier_columns(mean: Array, squares: Array, all_squares: Array) -> Array:
    """From the stationary rows' mean and mean squares, and the mean squares of all the rows."""
    varies = squares > (1e-14 * mean) ** 2
    return varies & (squares < _MAX_OUTLIER_VARIANCE_RATIO * all_squares)


def _compute_margin_changes(
    loss: Loss, point: LinearPredictor, step: LinearPredictor, data: Dataset
) -> Array:
    changes = loss.compute_margins(data.y[:, 0], step.predict(data.X))
    if loss.scales_margins:
        changes *= loss.compute_margin_slopes(point.predict_with_offset(data))
    return changes


def _measure_saturation(loss: Loss, point: LinearPredictor, changes: Array, data: Dataset) -> Array:
    """How far each margin is toward its bound, both before and after ``changes``."""
    eta = point.predict_with_offset(data)
    margins = loss.compute_margins(data.y[:, 0], eta)
    if loss.scales_margins and not loss.is_restricted:  # a finite bound saturates nothing
        margins = margins * loss.compute_margin_slopes(eta)
    distances = np.minimum(np.abs(margins), np.sign(margins) * (margins + changes))
    return distances * loss.is_toward_bound(data.y[:, 0], margins)


def _summarize_row_subsets(
    loss: Loss, point: LinearPredictor, step: LinearPredictor, data: Dataset
) -> Array:
    """The ``ColumnSummary`` of the unsaturated rows, and that of the stationary ones."""
    changes = _compute_margin_changes(loss, point, step, data)
    is_saturated = _measure_saturation(loss, point, changes, data) > _SATURATED_PREDICTOR
    is_stationary = is_saturated | (np.abs(changes) < _STATIONARY_CHANGE)
    if loss.n_outputs > 1:  # the margin of a row's class against itself is always 0
        is_saturated = is_saturated.sum(axis=1) == loss.n_outputs - 1
        is_stationary = is_stationary.all(axis=1)
    weights = ~is_saturated * (1.0 if data.weights is None else data.weights)
    subsets = weights, weights * is_stationary
    return np.array([summarize_columns(replace(data, weights=subset)) for subset in subsets])
