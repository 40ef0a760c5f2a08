"""The joint sampling distribution of a multinomial model's coefficients.

It is the ``Inference`` of one target without an intercept, whose columns are the K·q coordinates
of a Newton step from the estimate. Sandwich covariances and Wald tests then apply unchanged.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastreg._design.kronecker import KroneckerDesign
from fastreg._inference.autocorrelation import number_rows
from fastreg._inference.constraints import Constraints
from fastreg._inference.covariance import CoefficientCovariance, compute_scaled_norms
from fastreg._inference.inference import Inference
from fastreg._inference.sandwich import finish_covariance, sum_scores
from fastreg._inference.wald import WaldTester
from fastreg._inference.whitening import Whitening
from fastreg._io.dataset import Dataset
from fastreg._io.source import DataSource, MemorySource, TransformedSource
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.newton.multinomial.cholesky_step import factor_hessian
from fastreg._solvers.newton.multinomial.passes import compute_probabilities, transform_design
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.result import SolverResult


@dataclass(eq=False, kw_only=True)
class MultinomialInference(Inference):
    design_whitening: Whitening
    """Of X with its sample weights."""
    step_origin: Array
    step_transform: Array | None
    """The q columns of each class are [x − step_origin, 1], times this if it is not None."""
    contrasts: Array
    """(K − 1) × (1 + p): [intercept, coef] less those of class 0, and NaN where that diverges."""

    @staticmethod
    def from_fit(state: SolverState, result: SolverResult) -> MultinomialInference:
        """The state's last expansion is a Hessian, at most one negligible step from ``result``."""
        assert state.basis is not None
        assert state.warm_start is not None
        assert result.deviance is not None
        expansion, point = state.warm_start.expansion, LinearPredictor.from_result(result)
        assert expansion is not None
        assert expansion.hessian is not None
        factor, summary = factor_hessian(state, expansion, ElasticNetPenalty()), state.summary
        squares = np.einsum("kjkj->kj", expansion.hessian).flatten()
        columns = (
            np.zeros(len(squares)),
            np.zeros(len(squares)),
            squares,
            np.full(len(squares), EPS),
        )
        design = Inference.from_result(
            state.basis.factorization, state.design_moments, state.fit_intercept
        )
        coef = np.vstack([point.evaluate_at(0.0), point.coef]).T
        if result.divergent_contrasts is not None:
            coef[result.divergent_contrasts] = np.nan
        return MultinomialInference(
            Whitening(False, summary.total_weight, *columns, factor.free, factor.r_factor, None),
            np.zeros((len(squares), 1)),
            np.zeros(1),
            result.deviance,
            summary.n_samples,
            summary.n_samples - design.whitening.n_parameters * (state.n_outputs - 1),
            0.0,
            summary.is_weighted,
            has_known_scale=True,
            design_whitening=design.whitening,
            step_origin=point.origin,
            step_transform=expansion.transform,
            contrasts=coef[1:] - coef[0],
        )

    @property
    def column_whitening(self) -> Whitening:
        return self.design_whitening

    @property
    def model_df(self) -> int:
        return len(self.contrasts) * len(self.design_whitening.basis_columns)

    @property
    def f_value(self) -> Array:
        slopes = Constraints(np.arange(1, self.contrasts.shape[1]))
        statistics, df = ContrastTester(self).test_constraints(slopes)
        return statistics / (df or np.nan)

    def map_to_classes(self, matrix: Array) -> Array:
        """From a row for each coordinate, a K × (1 + p) array of rows for [intercept, coef]."""
        n_classes = len(self.contrasts) + 1
        rows = matrix.reshape(n_classes, len(matrix) // n_classes, -1)
        if self.step_transform is not None:
            rows = np.array([matmul(self.step_transform, part) for part in rows])
        intercept = rows[:, -1] - np.einsum("j,kjm->km", self.step_origin, rows[:, :-1])
        return np.concatenate([intercept[:, None], rows[:, :-1]], axis=1)

    def compute_violations(self) -> Array:
        """The part of each of [intercept, coef] in each dependence of X: 0 if it is rounding."""
        whitening = self.design_whitening
        if whitening.null_space is None:
            return np.empty((self.contrasts.shape[1], 0))
        violations, factor = (
            np.vstack([part[-1] - np.einsum("j,jk", whitening.shift, part[:-1]), part[:-1]])
            for part in (whitening.compute_constraint_matrix(), whitening.matrix)
        )
        return violations * (np.abs(violations) > compute_scaled_norms(factor)[:, None])


class ClassCovariance(CoefficientCovariance):
    """Of the contrasts with class 0, or else of the K coefficients that sum to zero."""

    inference: MultinomialInference

    def __init__(self, inference: MultinomialInference, aliased: Array, as_contrasts: bool) -> None:
        self.inference, self._as_contrasts = inference, as_contrasts
        self.aliased = np.append(inference.compute_violations()[0].any(), aliased)

    def map_to_coefficients(self, matrix: Array) -> Array:
        rows = self.inference.map_to_classes(matrix[:-1])
        rows = rows[1:] - rows[0] if self._as_contrasts else rows - rows.mean(axis=0)
        return rows.reshape(len(rows) * len(self.aliased), -1)

    def compute_factors(self) -> Array:
        """Those of all classes have the same last axis, so they also give the cross-covariances."""
        inference = self.inference
        factors = self.map_to_coefficients(inference.compute_covariance_factor(0))
        if inference.unidentified_directions is not None:
            stderr = compute_scaled_norms(factors)[:, None]
            factors[inference.find_unidentified(stderr, self._compute_norms)[:, 0]] = np.nan
        if not factors.size:  # the model has no parameters
            factors = np.zeros((len(factors), 1))
        factors = factors.reshape(-1, len(self.aliased), factors.shape[1])
        factors[:, self.aliased] = np.nan
        return factors


class ContrastTester(WaldTester):
    """Tests that each constraint holds in all K − 1 contrasts."""

    def __init__(self, inference: MultinomialInference) -> None:
        self.inference, self.coef = inference, inference.contrasts.reshape(1, -1)
        self._count, self._width = inference.contrasts.shape
        rows = inference.map_to_classes(inference.whitening.matrix[:-1])
        self._factor = (rows[1:] - rows[0]).reshape(self.coef.size, -1)
        self._null_space = np.kron(np.eye(self._count), inference.compute_violations())

    def test_constraints(self, constraints: Constraints) -> tuple[Array, int]:
        starts = self._width * np.arange(self._count)
        joint = Constraints(np.add.outer(starts, constraints.columns).ravel())
        if constraints.matrix is not None and constraints.values is not None:
            matrix = np.kron(np.eye(self._count), constraints.matrix)
            joint = Constraints(joint.columns, matrix, np.tile(constraints.values, self._count))
        return super().test_constraints(joint)


def add_class_covariance(
    inference: MultinomialInference,
    cov_type: str,
    source: DataSource,
    point: LinearPredictor,
    max_lag: int | None,
) -> Inference:
    """``add_robust_covariance``, where a row's score is w·(e_y − p) ⊗ z."""
    if not inference.whitening.n_parameters:
        return inference
    arguments = point, inference.step_origin, inference.step_transform
    as_scores, as_class_rows = (partial(f, *arguments) for f in (_to_scores, _to_class_rows))
    data = source.dataset
    scores = TransformedSource(source, as_scores) if data is None else MemorySource(as_scores(data))
    products = sum_scores(inference, cov_type, scores, _read_scores, max_lag)
    if data is not None and cov_type == "driscoll-kraay" and "time" not in data.extras:
        source = MemorySource(number_rows(data))
    class_rows = TransformedSource(source, as_class_rows)
    return finish_covariance(inference, products, class_rows, _read_scores)


def _read_scores(data: Dataset) -> tuple[Array, Array | None]:
    """A ``Scorer`` for the two datasets below, whose y is the working residual."""
    return data.y * (1 if data.weights is None else data.weights[:, None]), data.weights


def _to_scores(
    point: LinearPredictor, origin: Array, transform: Array | None, data: Dataset
) -> Dataset:
    """Rows (e_y − p) ⊗ z, with residuals of 1."""
    residuals = -compute_probabilities(point.predict(data.X))
    residuals[np.arange(data.n_rows), data.y[:, 0].astype(np.intp)] += 1
    design = KroneckerDesign(residuals, *transform_design(data.X, origin, transform))
    return replace(data, X=design, y=np.ones((data.n_rows, 1)))


def _to_class_rows(
    point: LinearPredictor, origin: Array, transform: Array | None, data: Dataset
) -> Dataset:
    """K rows (e_k − p) ⊗ z of weight w·p_k for each row: their Gram matrix is the Hessian."""
    probabilities = compute_probabilities(point.predict(data.X))
    classes, rows = np.indices(probabilities.shape[::-1]).reshape(2, -1)
    repeated, factors = data.take(rows), -probabilities[rows]
    factors[np.arange(len(rows)), classes] += 1
    own = np.maximum(probabilities[rows, classes], 1e-150)
    return replace(
        repeated,
        X=KroneckerDesign(factors, *transform_design(repeated.X, origin, transform)),
        y=((repeated.y[:, 0] == classes) / own - 1)[:, None],
        weights=own if repeated.weights is None else own * repeated.weights,
    )
