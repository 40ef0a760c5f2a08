"""Smoothing parameters of a penalized least-squares problem, by Newton's method on REML.

The penalties are diagonal. With S = Σ λⱼ·Dⱼ, H = G + S and the penalized deviance P, twice the
negative restricted log-likelihood is P/φ + log|H| − log|S|₊, up to a constant. Profiling out the
dispersion φ replaces P/φ by ν·log P, for ν residual degrees of freedom.
Derivatives are in ρ = log λ. No row is read.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dsyev

from fastreg._runtime.threads import raise_if_cancelled
from fastreg._runtime.types import Array
from fastreg._solvers.additive.hessian import DenseHessian, EliminatedHessian, LevelBlock

_MAX_STEPS, _MAX_HALVINGS = 200, 12
_GRADIENT_TOL = 1e-6
_GRADIENT_ROUNDING = 1e-10
_MAX_STEP = 5.0
_MIN_CURVATURE = 1e-7  # of the Hessian scaled to a unit diagonal
_DEVIANCE_ROUNDING = 1e-14
_SCAN_FRACTIONS = np.linspace(0.15, 0.85, 30)  # of the range of ρ
_MIN_SCAN_GAIN = 0.05


@dataclass
class WorkingModel:
    """The deviance at coef + δ as deviance − 2·scoreᵀδ + δᵀ·gram·δ, with the best intercept."""

    gram: Array
    score: Array
    deviance: float
    coef: Array
    penalties: Array
    """A row for each Dⱼ."""
    residual_df: float | None = None
    """To profile out the dispersion: the row count less the unpenalized coefficients."""
    dispersion: float = 1.0
    """Otherwise."""
    level_block: LevelBlock | None = None


class PenalizedSolution:
    """The minimizer of a working model for given smoothing parameters, and its REML criterion."""

    def __init__(self, model: WorkingModel, log_smoothing: Array) -> None:
        self.model, self.log_smoothing = model, log_smoothing
        self._weighted = np.exp(log_smoothing)[:, None] * model.penalties
        self.penalty = penalty = self._weighted.sum(axis=0)
        block = model.level_block
        self.hessian = (
            EliminatedHessian(block, penalty) if block else DenseHessian(model.gram, penalty)
        )
        rhs = model.score - penalty * model.coef
        self.change = self.hessian.solve(rhs)
        self.decrement = float(rhs @ self.change)
        self.coef = model.coef + self.change
        self.deviance = model.deviance + self.change @ (model.gram @ self.change - 2 * model.score)
        rounding = _DEVIANCE_ROUNDING * model.deviance
        self._total = self.deviance + penalty @ np.square(self.coef)
        self._positive_penalty = penalty + (penalty == 0)
        self._precision, fit = 1 / model.dispersion, self._total / model.dispersion
        if model.residual_df is not None:
            self._total = max(self._total, rounding, 1e-300)
            self._precision = model.residual_df / self._total
            fit = model.residual_df * math.log(self._total)
        self.criterion = fit + self.hessian.log_determinant - np.log(self._positive_penalty).sum()
        self.criterion_rounding = rounding * self._precision + 1e-9 + 1e-15 * abs(fit)

    def compute_derivatives(self) -> tuple[Array, Array]:
        """The gradient and the Hessian of ``criterion``."""
        weighted = self._weighted
        traces, squared_traces = self.hessian.compute_traces(weighted)
        fractions, products = weighted / self._positive_penalty, weighted * self.coef
        roughness = self._precision * (products @ self.coef)
        gradient = roughness + traces - fractions.sum(axis=1)
        hessian = fractions @ fractions.T - squared_traces
        hessian -= (2 * self._precision * products) @ self.hessian.solve(products.T)
        hessian.flat[:: len(gradient) + 1] += gradient
        if self.model.residual_df:
            hessian -= roughness[:, None] * (roughness / self.model.residual_df)
        return gradient, hessian

    def scan_criterion(self, index: int, log_ratios: Array) -> Array:
        """The change of ``criterion`` if each of ``log_ratios`` is added to ρ[index] alone.

        That is a low-rank update of H, so one eigendecomposition of the term's block serves all.
        """
        (columns,) = self._weighted[index].nonzero()
        roots = np.sqrt(weights := self._weighted[index, columns])
        selection = np.zeros((len(self.coef), len(columns)))
        selection[columns, np.arange(len(columns))] = roots
        values, vectors = np.linalg.eigh(roots[:, None] * self.hessian.solve(selection)[columns])
        ratios = np.exp(log_ratios)[:, None]
        values, fractions = values.clip(0, 1), weights / self.penalty[columns]
        factors = (1 - values) + ratios * values
        fit = ((ratios - 1) / factors) @ np.square((roots * self.coef[columns]) @ vectors)
        if (df := self.model.residual_df) is None:
            fit *= self._precision
        else:
            fit = df * np.log(np.maximum(1 + fit / self._total, _DEVIANCE_ROUNDING))
        return fit + np.log(factors / ((1 - fractions) + ratios * fractions)).sum(axis=1)


def optimize_smoothing(
    model: WorkingModel, start: Array, lower: Array, upper: Array, scanned: Sequence[int]
) -> tuple[PenalizedSolution, bool]:
    """The solution at a minimum of REML for bounded ρ, and whether that converged.

    A straight line and a rough curve can both be local minima, so the whole range of each ρ in
    ``scanned`` is searched for a lower one.
    """
    solution, converged = _run_newton(PenalizedSolution(model, start), lower, upper)
    for index in scanned:
        rho = solution.log_smoothing.copy()
        candidates = lower[index] + _SCAN_FRACTIONS * (upper[index] - lower[index])
        changes = solution.scan_criterion(index, candidates - rho[index])
        if changes.min() < -_MIN_SCAN_GAIN:
            rho[index] = candidates[changes.argmin()]
            if (trial := PenalizedSolution(model, rho)).criterion < solution.criterion:
                solution, converged = _run_newton(trial, lower, upper)
    return solution, converged


def _run_newton(
    solution: PenalizedSolution, lower: Array, upper: Array
) -> tuple[PenalizedSolution, bool]:
    if not (lower < upper).any():
        return solution, True
    model = solution.model
    for _ in range(_MAX_STEPS):
        raise_if_cancelled()
        rho = solution.log_smoothing
        if (
            step := _compute_step(*solution.compute_derivatives(), rho <= lower, rho >= upper)
        ) is None:
            return solution, True
        for _ in range(_MAX_HALVINGS):
            trial = PenalizedSolution(model, np.minimum(np.maximum(rho + step, lower), upper))
            if trial.criterion <= solution.criterion + solution.criterion_rounding:
                break
            step /= 3
        else:  # only rounding error remains
            return solution, True
        solution = trial
    return solution, solution.criterion_rounding > _GRADIENT_TOL


def _compute_step(
    gradient: Array, hessian: Array, is_at_lower: Array, is_at_upper: Array
) -> Array | None:
    """A descent direction from the Hessian's absolute eigenvalues, or None at a minimum."""
    magnitudes, curvatures = np.abs(gradient), hessian.diagonal()
    is_free = ~np.where(gradient > 0, is_at_lower, is_at_upper)
    # The criterion is flat as λ → ∞, but that is no minimum where it is concave.
    is_concave = (curvatures < 0) & (gradient > _GRADIENT_ROUNDING)
    is_unconverged = is_free & ((magnitudes > _GRADIENT_TOL) | is_concave)
    if not is_unconverged.any():
        return None
    (free,) = (is_unconverged | (is_free & (curvatures > 100 * _GRADIENT_TOL))).nonzero()
    scales = np.maximum(np.abs(curvatures), magnitudes / _MAX_STEP)[free] ** -0.5
    values, vectors, _ = dsyev(hessian[free][:, free] * scales * scales[:, None])
    rotated = (gradient[free] * scales) @ vectors / np.maximum(np.abs(values), _MIN_CURVATURE)
    step = np.zeros(len(gradient))
    step[free] = vectors @ rotated * -scales
    # There it is also about exp(−ρ), on which each Newton step would be only 1.
    step[(np.abs(gradient + curvatures) < magnitudes / 5) & (magnitudes < 0.5)] *= 4
    return step / max(1.0, np.abs(step).max() / _MAX_STEP)
