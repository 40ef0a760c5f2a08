"""The public path of a generalized linear or multinomial model."""

from dataclasses import replace
from functools import partial
from typing import Any

from fastreg._estimators.lasso import EPS_RULE, read_alphas
from fastreg._io.dataset import Dataset
from fastreg._io.offsets import has_formula_offset
from fastreg._io.source import MemorySource
from fastreg._objective.losses.base import Family, Loss
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._reporting.path import Path, create_path
from fastreg._runtime.types import Array
from fastreg._solvers.newton.batched.paths import SinglePathSolver
from fastreg._solvers.newton.multinomial.passes import compute_probabilities
from fastreg._solvers.newton.solver import resolve_penalty
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.path import compute_path
from fastreg._solvers.path_result import PathResult


def compute_glm_path(model: Any, loss: Loss, data: Dataset, alphas: Any, eps: float | None) -> Path:
    """``model`` has a penalty, of any strength. The path's alphas are in its units."""
    alphas = read_alphas(alphas)
    EPS_RULE.check("eps", eps)
    state = model._create_state(MemorySource(data), loss)
    unit = 1 if model._is_per_weight else state.summary.total_weight
    penalty = model._create_objective(state).penalty
    solver = SinglePathSolver(state, penalty, model._create_options())
    is_count = isinstance(alphas, int)
    result = compute_path(solver, alphas if is_count else alphas / unit, eps)
    result.alphas = result.alphas * unit if is_count else alphas
    if solver.first_failure is not None:
        model._warn_about_fit(solver.first_failure, data.schema)
    has_offset = "offset" in data.extras and not has_formula_offset(data.schema)
    return add_link(create_glm_path(model, state, penalty, result), model._get_family(), has_offset)


def create_glm_path(
    model: Any, state: SolverState, penalty: ElasticNetPenalty, result: PathResult
) -> Path:
    """Without its link, which a file cannot hold."""
    schema, scales = state.summary.schema, resolve_penalty(state, penalty).scales
    path = create_path(result, schema, model.missing, model.unknown, scales)
    if state.n_outputs > 1:
        assert result.df is not None
        path.coefs, path.intercepts = result.coefs.swapaxes(1, 2).copy(), result.intercepts
        path.df, path.dual_gaps = result.df, result.dual_gaps
    return path


def add_link(path: Path, family: Family, has_offset: bool) -> Path:
    """A copy that predicts means, or the probabilities of more than two classes."""
    if path.intercepts.ndim > 1:
        return replace(path, inverse_link=partial(_apply_softmax, path.intercepts.shape[1]))
    return replace(path, inverse_link=family.predict_mean, has_offset=has_offset)


def _apply_softmax(n_classes: int, eta: Array) -> Array:
    return compute_probabilities(eta.reshape(-1, n_classes)).reshape(eta.shape)
