"""A fitted additive model: its coefficients, with the covariance (XᵀWX + S)⁻¹φ."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastreg._design.additive.design import AdditiveDesign, evaluate_splines
from fastreg._io.additive import AdditiveBasis, AdditiveTerm, CoefficientMap
from fastreg._io.formula.smooths import MIN_SPLINE_COUNT
from fastreg._io.schema import Schema
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import limit_blas_threads
from fastreg._runtime.types import Array


@dataclass(eq=False)
class AdditivePosterior:
    """The first three fields are the arguments of ``AdditiveBasis``."""

    schema: Schema
    spline_count: int
    ranges: Array
    spline_means: Array
    column_origin: Array
    coef: Array
    shifted_intercept: float
    """The predictor's constant when each column is less its ``column_origin``."""
    smoothing: Array
    gram: Array
    unscaled_covariance: Array
    """Of ``coef``, and then ``shifted_intercept``."""
    aliased: Array
    pearson_statistic: float
    n_samples: int
    has_known_scale: bool
    is_weighted: bool

    @cached_property
    def basis(self) -> AdditiveBasis:
        return AdditiveBasis(self.schema, self.spline_count, self.ranges)

    @cached_property
    def basis_map(self) -> CoefficientMap:
        return CoefficientMap(self.basis, self.spline_means)

    @cached_property
    def coefficient_edf(self) -> Array:
        """The diagonal of (XᵀWX + S)⁻¹XᵀWX."""
        return np.einsum("ij,ij->i", self.unscaled_covariance[:-1, :-1], self.gram)

    def get_edf(self, term: AdditiveTerm) -> float:
        return max(float(self.coefficient_edf[term.coefficients].sum()), 0.0)

    @cached_property
    def total_edf(self) -> float:
        return 1 + float(self.coefficient_edf.sum())

    @property
    def df_resid(self) -> float:
        df = self.n_samples - self.total_edf
        return df if df > 1e-6 else 0.0

    @property
    def df_tests(self) -> float:
        return math.inf if self.has_known_scale else self.df_resid

    @property
    def pearson_dispersion(self) -> float:
        return self.pearson_statistic / (self.df_resid or math.nan)

    @property
    def dispersion(self) -> Array:
        """With one entry, as for the one target of a linear model."""
        return np.array([1.0 if self.has_known_scale else self.pearson_dispersion])

    @cached_property
    def _origin(self) -> Array:
        return self.basis_map.reduce(self.column_origin)

    @property
    def intercept(self) -> float:
        return self.shifted_intercept - float(np.einsum("j,j", self._origin, self.coef))

    def compute_parametric_stderr(self) -> Array:
        """Of the intercept, and then the parametric coefficients. NaN marks an aliased one."""
        count, covariance = self.basis.parametric_count, self.unscaled_covariance
        contrast = np.append(-self._origin, 1)
        variances = np.append(
            np.einsum("i,ij,j", contrast, covariance, contrast), covariance.diagonal()[:count]
        )
        variances[1:][self.aliased[:count]] = np.nan
        return np.sqrt(self.dispersion * variances)

    @cached_property
    def _column_coef(self) -> Array:
        return self.basis_map.expand(self.coef)

    @cached_property
    def _column_covariance(self) -> Array:
        """As ``AdditiveDesign.compute_quadratic_forms`` takes it."""
        return self._expand_covariance(self.unscaled_covariance)

    def _expand_covariance(self, covariance: Array) -> Array:
        width = self.basis.layout.width
        matrix = np.zeros((width + 4, width + 4))
        with limit_blas_threads(width**2 * 10):
            half = self.basis_map.expand(covariance)
            matrix[:width, :width] = self.basis_map.expand(half[:, :-1].T)
        matrix[width, :width] = matrix[:width, width] = half[:, -1]
        matrix[width, width] = covariance[-1, -1]
        return matrix * self.dispersion

    def predict(self, design: AdditiveDesign, term: AdditiveTerm | None = None) -> Array:
        """The linear predictor without any offset, or one term of it."""
        if term is None:
            coef = self._fill_unseen(design, self._column_coef)
            return design.dot(
                coef[:, None], self.column_origin, np.array([self.shifted_intercept])
            )[:, 0]
        coef = np.zeros(len(self.coef))
        coef[term.coefficients] = self.coef[term.coefficients]
        return design.dot(self._fill_unseen(design, self.basis_map.expand(coef))[:, None])[:, 0]

    def compute_variances(self, design: AdditiveDesign, term: AdditiveTerm | None = None) -> Array:
        """Those of the results of ``predict``."""
        if term is None:
            matrix, origin = self._column_covariance, self.column_origin
        else:
            covariance, block = np.zeros(self.unscaled_covariance.shape), (term.coefficients,) * 2
            covariance[block] = self.unscaled_covariance[block]
            matrix, origin = self._expand_covariance(covariance), 0 * self.column_origin
        if design.inputs.unseen_fractions:
            matrix = self._fill_unseen(design, self._fill_unseen(design, matrix).T)
            for effect, variance in self.list_random_variances():
                if term is None or effect is term:
                    assert isinstance(effect.columns, slice)
                    matrix[effect.columns.stop, effect.columns.stop] = variance
        return design.compute_quadratic_forms(matrix, origin)

    def evaluate_smooth(self, term: AdditiveTerm, points: Array) -> tuple[Array, Array]:
        """A smooth's values and standard errors at points that have a column for each covariate."""
        span, block = term.coefficients, self.basis_map.create_block(term)
        values = matmul(evaluate_splines(term.margins, points), block)
        products = matmul(values, self.unscaled_covariance[span, span])
        variances = np.einsum("ij,ij->i", products, values) * self.dispersion
        return np.einsum("ij,j", values, self.coef[span]), np.sqrt(np.maximum(variances, 0))

    def list_random_variances(self) -> list[tuple[AdditiveTerm, float]]:
        """Each random effect, with the variance of its levels."""
        pairs = zip(self.basis.smooth_terms, self.basis.penalty_slices, strict=True)
        return [
            (term, float(self.dispersion[0] / self.smoothing[rows.start]))
            for term, rows in pairs
            if not term.margins
        ]

    def _fill_unseen(self, design: AdditiveDesign, values: Array) -> Array:
        """Give the rows of unseen levels the levels' mean. That of a random effect stays 0."""
        if not (fractions_by_start := dict(design.inputs.unseen_fractions)):
            return values
        values, layout = values.copy(), design.layout
        random_groups = [term.group for term in self.basis.smooth_terms if not term.margins]
        for group, span in zip(layout.groups, layout.spans, strict=True):
            fractions = fractions_by_start.get(group.factor.start) if group.factor else None
            if fractions is not None and group not in random_groups:
                levels = values[span].reshape(len(fractions) + 1, -1)
                levels[-1] = np.einsum("l,lj", fractions, levels[:-1])
        return values


def build_additive_posterior(**fields: Any) -> AdditivePosterior:
    """From a file's fields. Raises ValueError unless they agree with its schema."""
    posterior = AdditivePosterior(**fields)
    ranges, schema = posterior.ranges, posterior.schema
    if ranges.shape != (2, len(schema.input_indices)) or posterior.spline_count < MIN_SPLINE_COUNT:
        raise ValueError("its ranges or spline count do not match its columns")
    basis = posterior.basis
    expected = basis.layout.width, basis.coefficient_count, basis.coefficient_count + 1
    actual = len(posterior.spline_means), len(posterior.coef), len(posterior.unscaled_covariance)
    if actual != expected or len(posterior.smoothing) != len(basis.penalties):
        raise ValueError("its coefficients do not match its terms")
    return posterior
