"""Regularization paths of the elastic net for any loss, and their default grid of alphas.

The grid starts where the first column becomes active. A column in much smaller units is suppressed
for many decades more, so the grid is lengthened while such a column is significant.
"""

from abc import ABC, abstractmethod

import numpy as np

from fastreg._objective.penalties.elastic_net import MIN_L1_RATIO, ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.path_result import PathResult

MAX_EXTENSIONS = 30
_MIN_GAIN_RATIO = 10  # between what the penalty costs a suppressed column and any other


class PathSolver(ABC):
    """A loss on one dataset. Gradients, curvatures and deviances are per unit of weight."""

    penalty: ElasticNetPenalty
    """With its scales resolved. Its strength is ignored: a fit has strength alpha·Σ w."""
    n_rows: int

    @abstractmethod
    def solve_path(self, alphas: Array) -> PathResult:
        """Fit the decreasing ``alphas``, each warm-started from the one before."""

    @abstractmethod
    def compute_null_gradient(self) -> Array:
        """Of shape (p, K), at the fit whose penalized coefficients are zero."""

    @abstractmethod
    def get_curvatures(self) -> Array:
        """An estimate of the Hessian's diagonal, of shape (p,). It is 0 for a constant column."""

    @abstractmethod
    def evaluate_last_fit(self, path: PathResult, target: int) -> tuple[Array, float]:
        """The gradient and the deviance at the end of the path that was solved last."""


def compute_path(solver: PathSolver, alphas: int | Array, eps: float | None = None) -> PathResult:
    """Fit ``alphas``, or that many of the grid that ends at ``eps`` times its start."""
    if not isinstance(alphas, int):
        return solver.solve_path(alphas)
    path = solver.solve_path(compute_alpha_grid(solver, alphas, eps))
    for _ in range(MAX_EXTENSIONS if eps is None and alphas > 1 else 0):
        targets = range(path.coefs.shape[2])
        alpha = min(_find_activation_alpha(solver, path, target) for target in targets)
        if alpha == np.inf:
            break
        path = solver.solve_path(np.geomspace(path.alphas[0], alpha / 100, alphas))
    return path


def compute_alpha_grid(solver: PathSolver, count: int, eps: float | None = None) -> Array:
    """Geometric alphas from the least at which every penalized coefficient is zero."""
    gradient, penalty = solver.compute_null_gradient(), solver.penalty
    if eps is None:
        eps = 1e-2 if len(gradient) > solver.n_rows else 1e-3
        eps *= 1 if penalty.l1_ratio else MIN_L1_RATIO
    return (penalty.compute_alpha_max(gradient) or 1.0) * eps ** np.linspace(0, 1, count)


def compute_gains(gradient: Array, curvatures: Array, positive: bool = False) -> Array:
    """The decrease in deviance from an unpenalized update of each coefficient alone."""
    gradient = np.minimum(gradient, 0) if positive else gradient
    return np.divide(gradient**2, curvatures, np.zeros(len(gradient)), where=curvatures > 0)


def _find_activation_alpha(solver: PathSolver, path: PathResult, target: int) -> float:
    """The alpha that activates the significant columns which the last fit suppresses, or inf.

    The L1 term suppresses a column by zeroing it, and the L2 term by exceeding its curvature.
    """
    coef, alpha, curvatures = path.coefs[-1, :, target], path.alphas[-1], solver.get_curvatures()
    penalty, p = solver.penalty.with_strength(alpha), len(coef)
    ridge = penalty.get_quadratic_term(p)
    is_shrunk = (ridge > curvatures) & (curvatures > 0)
    is_suppressed = is_shrunk | penalty.find_suppressed_columns(coef, curvatures)
    # By the KKT conditions, the penalty's subgradient bounds the gradient of the loss.
    max_gains = compute_gains(penalty.get_l1_term(p) + ridge * np.abs(coef), curvatures)
    min_gain = _MIN_GAIN_RATIO * max_gains[~is_suppressed].max(initial=0)
    if not (max_gains > min_gain).any():  # columns in similar units need no pass over X
        return np.inf
    gradient, deviance = solver.evaluate_last_fit(path, target)
    min_gain = max(min_gain, deviance * (10 + 2 * np.log(p)) / max(solver.n_rows, 50))
    is_significant = compute_gains(gradient, curvatures, penalty.positive) > min_gain
    alphas = penalty.compute_entry_strengths(gradient)
    alphas[is_shrunk] = np.minimum(
        alphas[is_shrunk], alpha * curvatures[is_shrunk] / ridge[is_shrunk]
    )
    return float(alphas[is_suppressed & is_significant & (alphas > 0)].min(initial=np.inf))
