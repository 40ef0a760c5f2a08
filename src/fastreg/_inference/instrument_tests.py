"""The diagnostic tests of two-stage least squares, as Wald tests on the ordered factor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular

from fastreg._inference.hypothesis_tests import (
    SINGULAR_RTOL,
    compute_f_pvalues,
    compute_wald_statistic,
)
from fastreg._inference.inference import Inference
from fastreg._inference.sandwich import compute_correction
from fastreg._inference.whitening import Whitening
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array
from fastreg._solvers.two_stage import Stage, TwoStageResult


@dataclass(frozen=True, eq=False)
class InstrumentTests:
    """Statistics under the model's covariance. NaN marks one that is not defined."""

    instrument_rank: int
    overidentification_df: int
    wu_hausman_df: int
    first_stage_f: Array
    first_stage_pvalues: Array
    conditional_f: Array
    """Sanderson and Windmeijer's, on ``overidentification_df`` + 1 degrees of freedom."""
    classical_conditional_f: Array
    partial_r2: Array
    """These five have an entry for each endogenous column, and the next two for each target."""
    overidentification: Array
    """Sargan's statistic, or Hansen's J."""
    wu_hausman: Array


@dataclass
class Hypothesis:
    """That a combination of [X y] has no component along some directions of the ordered factor."""

    directions: Array
    """Orthonormal columns."""
    estimate: Array
    """That component."""
    residual_map: Array
    """The vector that maps centered [X y] to the residuals that give the variance."""
    residual_squares: float
    meat: Array = None  # type: ignore[assignment]
    """The products of those residuals' scores, for a robust covariance."""

    def compute_wald(self, df_resid: float, correction: float) -> float:
        """χ², with ``correction`` as the small-sample factor of a robust covariance."""
        if not (len(self.estimate) and df_resid > 0):
            return np.nan
        dispersion = np.float64(self.residual_squares / df_resid)
        if self.meat is None:
            with np.errstate(divide="ignore", invalid="ignore"):
                return float(np.square(self.estimate).sum() / dispersion)
        rank = len(self.directions)
        covariance = matmul(self.directions.T, matmul(self.meat[:rank, :rank], self.directions))
        min_variance = SINGULAR_RTOL * dispersion
        return compute_wald_statistic(self.estimate, correction * covariance, min_variance)

    def compute_f(self, df_resid: float, correction: float = 1.0) -> float:
        return self.compute_wald(df_resid, correction) / max(len(self.estimate), 1)


class Hypotheses:
    """All that a fit tests. Iteration gives each once."""

    def __init__(self, result: TwoStageResult) -> None:
        self._result, self._factor = result, result.factor
        self._first_residual_map = result.first_stage_residual_map
        endogenous, independent = result.roles.endogenous, result.independent_endogenous
        self.first_stage = [self._create_relevance(j, independent[:0]) for j in endogenous]
        aliased = result.second_stage.result.aliased
        assert aliased is not None
        self.conditional = {
            index: self._create_relevance(j, independent[independent != j])
            if len(independent) > 1
            else self.first_stage[index]
            for index, j in enumerate(endogenous)
            if j in independent and not aliased[j]
        }
        self.overidentification, self.wu_hausman = self._create_specification_tests()

    def __iter__(self) -> Iterator[Hypothesis]:
        yield from (*self.overidentification, *self.wu_hausman, *self.first_stage)
        if len(self._result.independent_endogenous) > 1:
            yield from self.conditional.values()

    def _create(self, directions: Array, tested: Array, residual_map: Array) -> Hypothesis:
        """``directions`` has no rows for the exogenous columns, and may lack the last ones."""
        start, coordinates = self._result.instrument_rows.start, self._factor.coordinates
        padded = np.zeros((len(self._factor.basis), directions.shape[1]))
        padded[start : start + len(directions)] = directions
        squares = float(np.square(coordinates @ residual_map).sum())
        return Hypothesis(padded, tested[: len(padded)] @ padded, residual_map, squares)

    def _create_relevance(self, column: int, others: Array) -> Hypothesis:
        """That the instruments explain nothing of ``column`` but what they do of ``others``."""
        coordinates, rows = self._factor.coordinates, self._result.instrument_rows
        rotation, r_factor = np.linalg.qr(coordinates[rows, others], "complete")
        count, first = len(others), self._result.roles.endogenous[0]
        explained = coordinates[rows, column] @ rotation[:, :count]
        coef = solve_triangular(r_factor[:count], explained, check_finite=False)
        maps = self._first_residual_map
        residual_map = maps[:, column - first] - maps[:, others - first] @ coef
        return self._create(rotation[:, count:], coordinates[:, column], residual_map)

    def _create_specification_tests(self) -> tuple[list[Hypothesis], list[Hypothesis]]:
        """That the residuals are orthogonal to the instruments, and to the first stages' errors."""
        factor, rows = self._factor, self._result.instrument_rows
        rank, count = len(factor.basis), rows.stop - rows.start
        endogenous = factor.coordinates[rows.start : rank, self._result.independent_endogenous]
        excess = _find_complement(endogenous[:count])
        padded = np.vstack([excess, np.zeros((rank - rows.stop, excess.shape[1]))])
        controls = _find_complement(np.hstack([endogenous, padded]))

        structural_map = self._result.second_stage.residual_map
        structural = factor.coordinates @ structural_map
        explained = structural[:rank].copy()
        explained[: rows.stop] = 0
        controlled_map = structural_map.copy()
        controlled_map[factor.basis] -= solve_triangular(
            factor.r_factor, explained, check_finite=False
        )
        return (
            [self._create(excess, *x) for x in zip(structural.T, structural_map.T, strict=True)],
            [self._create(controls, *x) for x in zip(structural.T, controlled_map.T, strict=True)],
        )

    def compute_tests(
        self, second: Inference, firsts: list[Inference], nested_parameter_count: int
    ) -> InstrumentTests:
        def compute_f(hypothesis: Hypothesis, df_resid: float) -> float:
            inference = replace(second, df_resid=df_resid)
            correction = compute_correction(inference, nested_parameter_count)
            return hypothesis.compute_f(df_resid, correction)

        first_f = np.array([self._compute_first_stage_f(*x) for x in enumerate(firsts)])
        conditional_f, classical_f, partial_r2 = np.full((3, len(firsts)), np.nan)
        for index, hypothesis in self.conditional.items():
            df_resid, first = firsts[index].df_resid, self.first_stage[index]
            classical_f[index] = replace(hypothesis, meat=None).compute_f(df_resid)  # type: ignore[arg-type]
            is_same = hypothesis is first or np.isnan(first_f[index])
            conditional_f[index] = first_f[index] if is_same else compute_f(hypothesis, df_resid)
            explained = np.square(first.estimate).sum()
            partial_r2[index] = explained / (explained + first.residual_squares)

        excess_count = len(self.overidentification[0].estimate)
        control_count = len(self.wu_hausman[0].estimate)
        # Residuals lose a degree of freedom to each absorbed level, unless clusters nest it.
        row_count = second.n_samples - max(second.n_absorbed - nested_parameter_count - 1, 0)
        chi_squared, wu_hausman = np.full((2, second.n_targets), np.nan)
        for k in np.flatnonzero(~second.is_exact_fit):
            wu_hausman[k] = compute_f(self.wu_hausman[k], second.df_resid - control_count)
            if excess_count <= (second.cluster_df or excess_count):  # else J is the cluster count
                correction = second.n_samples / row_count
                chi_squared[k] = self.overidentification[k].compute_wald(row_count, correction)
        return InstrumentTests(
            len(self.first_stage[0].estimate),
            excess_count,
            control_count,
            first_f,
            compute_f_pvalues(first_f, len(self.first_stage[0].estimate), firsts[0].df_tests),
            conditional_f,
            classical_f,
            partial_r2,
            chi_squared,
            wu_hausman,
        )

    def _compute_first_stage_f(self, index: int, inference: Inference) -> float:
        """From the first stage's own covariance, which may be floored or singular."""
        hypothesis = self.first_stage[index]
        if inference.is_exact_fit[0]:
            is_explained = np.linalg.norm(hypothesis.estimate) > inference.residual_rounding[0]
            return np.inf if is_explained and inference.df_resid > 0 else np.nan
        if inference.meat is None or not (count := len(hypothesis.estimate)):
            return hypothesis.compute_f(inference.df_resid)
        whitening, stage = inference.whitening, self._result.first_stages[index]
        slopes = matmul(compute_rotation(self._result, whitening, stage).T, hypothesis.directions)
        basis = np.vstack([slopes, np.zeros((int(whitening.has_intercept), count))])
        (chi_squared,) = inference.compute_wald_statistics(hypothesis.estimate[:, None], basis)
        return float(chi_squared) / count


def compute_rotation(result: TwoStageResult, whitening: Whitening, stage: Stage) -> Array:
    """A stage's whitened coordinates, less the intercept's, as directions of the ordered factor."""
    factor, stop, rank = result.factor, result.instrument_rows.stop, len(whitening.basis_columns)
    rotation = np.zeros((len(factor.basis), rank))
    projection = factor.coordinates[:stop, stage.columns]
    rotation[:stop] = matmul(projection, whitening.matrix[:-1, :rank])
    return rotation


def _find_complement(columns: Array) -> Array:
    """An orthonormal basis of the directions orthogonal to some independent columns."""
    return np.linalg.qr(columns, "complete")[0][:, columns.shape[1] :]
