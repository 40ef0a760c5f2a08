"""The covariance of a quantile fit: H⁻¹·J·H⁻¹, where H = Σ w·density·u·uᵀ over whitened rows u.

``density`` is that of a row's y at the fitted quantile, and J is the covariance of the scores.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import special
from scipy.linalg import eigh, orth

from fastreg._inference.identification import is_nearly_singular
from fastreg._inference.inference import Inference
from fastreg._inference.sandwich import add_robust_covariance
from fastreg._io.dataset import Dataset
from fastreg._io.source import MemorySource
from fastreg._kernels.quantile import compute_quotients
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import READ_COST, call_lapack, parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.quantile.problem import RESIDUAL_RTOL, Solution
from fastreg._solvers.quantile.solver import QuantileSolver

_ZERO_MARGIN = 1e3  # over the solver's tolerance for a residual
_KERNEL_SUPPORT = 3.0  # in bandwidths
_NULL_EIGENVALUE_RATIO = 1e-10
_MAX_NULL_FRACTION = 1e-8  # of a row's leverage
_IQR_PER_DEVIATION = 1.34


@dataclass(eq=False)
class QuantileInference(Inference):
    """Each quantile is a target, and ``deviance`` is its check loss."""

    direction_counts: tuple[int, ...] = ()
    """How many consecutive columns of ``unidentified_directions`` belong to each quantile."""

    @property
    def is_least_squares(self) -> bool:
        return False

    @property
    def dispersion(self) -> Array:
        """Zero, because ``meat`` has its own scale, and no variance is negligible beside it."""
        return np.zeros(self.n_targets)

    def get_unidentified_directions(self, target: int) -> Array:
        assert self.unidentified_directions is not None
        start = sum(self.direction_counts[:target])
        return self.unidentified_directions[:, start : start + self.direction_counts[target]]


def compute_bandwidth(quantile: float, n_samples: int) -> float:
    """Hall and Sheather's, for 95% intervals, halved until quantile ± it is a quantile."""
    z = float(special.ndtri(quantile))
    ratio = 1.5 * math.exp(-z * z) / (2 * math.pi) / (2 * z * z + 1)
    bandwidth = float(special.ndtri(0.975) ** 2 * ratio / n_samples) ** (1 / 3)
    while bandwidth >= min(quantile, 1 - quantile):
        bandwidth /= 2
    return bandwidth


class CovarianceEstimator:
    """``least_squares`` is the inference whose whitening ``solver`` uses."""

    def __init__(
        self, cov_type: str, least_squares: Inference, data: Dataset, solver: QuantileSolver
    ) -> None:
        self.cov_type, self.least_squares, self.data = cov_type, least_squares, data
        self.solver, self.problem = solver, solver.problem

    def estimate(self, quantile: float, solution: Solution) -> Inference:
        """The covariance at one quantile, in ``meat`` and the fields that describe it."""
        is_nid = self.cov_type == "nid"
        estimate_densities = self._compute_quotients if is_nid else self._compute_kernel_densities
        densities, informative_rows = estimate_densities(quantile, solution)
        null_space = self._find_null_space(informative_rows)
        if null_space.size:
            whitening, compute_norms = self._whitening, self.problem.compute_squared_norms
            leverages = compute_norms(whitening)
            in_null_space = compute_norms(matmul(whitening, null_space))
            densities[in_null_space > _MAX_NULL_FRACTION * leverages] = 0
        hessian = self._sum_products(densities)
        hessian += (hessian.diagonal().max() or 1) * matmul(null_space, null_space.T)
        inverse = call_lapack(len(hessian) ** 3, lambda: np.linalg.inv(hessian))
        scores = self._estimate_score_covariance(quantile, solution)
        scores.meat, scores.indefinite_meat = (
            None if meat is None else matmul(inverse, matmul(meat[0], inverse))[None]
            for meat in (scores.meat, scores.indefinite_meat)
        )
        if scores.unidentified_directions is not None and scores.unidentified_directions.size:
            null_space = orth(np.hstack([null_space, scores.unidentified_directions]), 1e-3)
        scores.unidentified_directions = null_space
        return scores

    @property
    def _whitening(self) -> Array:
        return self.problem.coordinates.whitening

    def _sum_products(self, factors: Array, rows: Array | None = None) -> Array:
        gram = self.problem.compute_gram(factors, rows)
        return matmul(self._whitening.T, matmul(gram, self._whitening))

    def _compute_quotients(self, quantile: float, solution: Solution) -> tuple[Array, Array]:
        """Hendricks and Koenker's densities, and the rows near the two fits that give them."""
        bandwidth = compute_bandwidth(quantile, self.data.n_rows)
        lower, upper = (self.solver.solve(quantile + x, solution) for x in (-bandwidth, bandwidth))
        problem, n = self.problem, self.data.n_rows
        densities, is_near = np.empty(n), np.empty(n, bool)
        tolerance = _ZERO_MARGIN * RESIDUAL_RTOL, problem.coordinates.estimate_magnitude(upper.coef)
        inputs = lower.residuals, upper.residuals, problem.y, *tolerance, 2 * bandwidth
        kernel = partial(compute_quotients, *inputs, densities, is_near.view(np.uint8))
        parallel_ranges(kernel, n, 4 * READ_COST)
        return densities, np.flatnonzero(is_near)

    def _compute_kernel_densities(self, quantile: float, solution: Solution) -> tuple[Array, Array]:
        """Powell's densities, and the rows within the kernel that are not fitted exactly."""
        problem, bandwidth = self.problem, compute_bandwidth(quantile, self.data.n_rows)
        residuals = problem.apply_weights(solution.residuals)
        first, third = np.quantile(residuals, [0.25, 0.75])
        deviation = float(residuals.std(ddof=1)) if len(residuals) > 1 else 0.0
        width = special.ndtri(quantile + bandwidth) - special.ndtri(quantile - bandwidth)
        width *= min(deviation, (third - first) / _IQR_PER_DEVIATION)
        if not width:
            return np.zeros(len(residuals)), np.empty(0, np.intp)
        distances = np.minimum(np.abs(residuals) / width, 40)
        rows = np.flatnonzero(distances < _KERNEL_SUPPORT)
        tolerances = _ZERO_MARGIN * problem.compute_tolerances(solution.coef, rows)
        densities = np.exp(-0.5 * distances**2) / (width * math.sqrt(2 * math.pi))
        return problem.apply_weights(densities), rows[np.abs(solution.residuals[rows]) > tolerances]

    def _find_null_space(self, rows: Array) -> Array:
        """An orthonormal basis of the whitened directions in which these rows are all zero.

        No data measure the density there, as for a level with few rows or where y has ties.
        """
        products = self._sum_products(np.ones(len(rows)), rows)
        if not is_nearly_singular(products, 0):
            return np.empty((len(products), 0))
        eigenvalues, vectors = call_lapack(4 * len(products) ** 3, lambda: eigh(products))
        return vectors[:, eigenvalues <= _NULL_EIGENVALUE_RATIO * eigenvalues[-1]]

    @cached_property
    def _squared_weight_products(self) -> Array:
        if self.problem.is_weighted:
            return self._sum_products(self.problem.weights)
        return np.eye(self.problem.shape[1])

    def _estimate_score_covariance(self, quantile: float, solution: Solution) -> Inference:
        variance = quantile * (1 - quantile)
        if self.cov_type != "cluster":
            meat = variance * self._squared_weight_products[None]
            return replace(self.least_squares, cov_type=self.cov_type, meat=meat)
        dispersion = variance * self.data.total_weight / self.data.n_rows
        inference = replace(self.least_squares, pearson_dispersion=dispersion)
        scores = replace(self.data, y=self.problem.apply_weights(solution.duals)[:, None])
        return add_robust_covariance(inference, "cluster", MemorySource(scores), _get_scores)


def _get_scores(data: Dataset) -> tuple[Array, Array | None]:
    return data.y.copy(), data.weights


def combine_quantiles(
    parts: list[Inference], coef: Array, shifted_intercept: Array, losses: Array
) -> QuantileInference:
    """From each quantile's ``CovarianceEstimator.estimate``, and a column of ``coef`` for each."""
    first = parts[0]
    directions = [np.asarray(part.unidentified_directions) for part in parts]
    meats = [np.asarray(part.meat) for part in parts]
    indefinite = [
        meat if part.indefinite_meat is None else part.indefinite_meat
        for part, meat in zip(parts, meats, strict=True)
    ]
    counts = tuple(x.shape[1] for x in directions)
    changes = {
        "coef": coef,
        "target_mean": shifted_intercept + first.whitening.shifted_mean @ coef,
        "deviance": losses,
        "pearson_dispersion": None,
        "meat": np.concatenate(meats),
        "indefinite_meat": np.concatenate(indefinite) if any(x.is_floored for x in parts) else None,
        "unidentified_directions": np.hstack(directions) if any(counts) else None,
        "direction_counts": counts,
    }
    return QuantileInference(
        **{name: getattr(first, name) for name in first.__match_args__} | changes
    )
