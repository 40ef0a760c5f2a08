"""Starting points for Newton's method."""

import math
from collections.abc import Callable

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.source import MemorySource
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._solvers.method_selection import SUBSAMPLE_PERIOD, SUBSAMPLE_RUN, prefers_subsample
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import OVERFLOW_MESSAGE, Iterate, SolverState
from fastreg._solvers.result import SolverOptions, SolverResult

type Minimizer = Callable[[SolverState, ElasticNetPenalty, SolverOptions], SolverResult]

_SUBSAMPLE_OPTIONS = SolverOptions(tol=1e-2, max_iter=10)


def take_subsample(data: Dataset) -> Dataset:
    starts = np.arange(0, data.n_rows - SUBSAMPLE_RUN, SUBSAMPLE_PERIOD)
    return data.take(np.add.outer(starts, np.arange(SUBSAMPLE_RUN)).ravel())


def warm_start_from_subsample(
    state: SolverState, penalty: ElasticNetPenalty, minimize: Minimizer
) -> Iterate | None:
    """A fit to a subsample of the rows, which replaces the first few passes."""
    data = state.source.dataset
    if data is None or state.uses_rows or not prefers_subsample(data.X):
        return None
    sample = take_subsample(data)
    fraction = sample.total_weight / data.total_weight
    try:
        sample_state = SolverState(state.loss, state.fit_intercept, MemorySource(sample))
        sample_state.needs_inverse_hessian = state.n_outputs > 1
        sample_penalty = penalty.with_strength(fraction * penalty.strength)
        result = minimize(sample_state, sample_penalty, _SUBSAMPLE_OPTIONS)
    except ValueError:  # the pass over all the rows reports the first invalid one
        return None
    if not result.converged or result.separated_columns is not None:
        return None
    if "mean_squares" in vars(sample_state):
        state.sample_mean_squares = sample_state.mean_squares  # saves a pass over all the rows
    assert sample_state.warm_start is not None
    start = Iterate(LinearPredictor.from_result(result))
    if (inverse := sample_state.warm_start.inverse_hessian) is not None:
        start.inverse_hessian = inverse.scale(fraction)
    return start


def expand_start(state: SolverState, point: LinearPredictor) -> tuple[LinearPredictor, Expansion]:
    """The expansion at ``point``, or at the null model if that has the smaller deviance."""
    if point is not state.null_point:
        expansion = state.expand(point)
        if state.convert_to_deviance(expansion.loss) <= state.null_point_deviance:
            return point, expansion
    expansion = state.expand(state.null_point)
    if math.isinf(expansion.loss):
        raise ValueError(OVERFLOW_MESSAGE)
    return state.null_point, expansion
