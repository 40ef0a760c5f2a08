"""Wald tests of linear hypotheses. They work in whitened coordinates, so units do not matter."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import null_space, solve_triangular

from fastreg._inference.constraints import Constraints
from fastreg._inference.covariance import CoefficientCovariance
from fastreg._inference.inference import compute_scaled_norms
from fastreg._io.schema import Term
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import call_lapack, raise_if_cancelled
from fastreg._runtime.types import Array

_DEPENDENCE_RTOL = 1e-6  # float32 columns leave errors of 1e-7 in a null vector


class WaldTester:
    """``coef`` has [intercept, coef] for each target, with NaN where no estimate is finite."""

    def __init__(self, covariance: CoefficientCovariance, coef: Array) -> None:
        self.inference, self.coef = covariance.inference, coef
        whitening = self.inference.whitening
        self._factor = covariance.map_to_coefficients(whitening.matrix)
        self._null_space = np.empty((len(self._factor), 0))
        if whitening.null_space is not None:
            self._null_space = covariance.map_to_coefficients(whitening.compute_constraint_matrix())

    def test_constraints(self, constraints: Constraints) -> tuple[Array, int]:
        """Each target's χ² statistic, and the number of constraints that the data determine."""
        columns = constraints.columns
        parts = self._factor[columns], self._null_space[columns], self.coef[:, columns].T
        if constraints.matrix is not None and constraints.values is not None:
            parts = tuple(matmul(constraints.matrix, part) for part in parts)  # type: ignore[assignment]
            parts[2][:] -= constraints.values[:, None]
        rows, differences = _select_estimable(*parts)
        if not len(rows):
            return np.full(len(self.coef), np.nan), 0
        norms = compute_scaled_norms(rows)[:, None]
        basis, r_factor = call_lapack(
            2 * rows.size * len(rows), lambda: np.linalg.qr((rows / norms).T)
        )
        effects = solve_triangular(r_factor, differences / norms, trans="T", check_finite=False)
        return self.inference.compute_wald_statistics(effects, basis), len(rows)

    def test_terms(self, terms: Sequence[Term]) -> tuple[Array, Array]:
        """Type II: the statistics (terms × targets) and degrees of freedom of each term, after all
        the others except those that contain it.
        """
        statistics, df = np.empty((len(terms), len(self.coef))), np.empty(len(terms), int)
        interactions = [term for term in terms if len(term.factors) > 1]
        for index, term in enumerate(terms):
            raise_if_cancelled()
            containing = [j + 1 for x in interactions if x.contains(term) for j in x.columns]
            columns = np.array([*containing, *(j + 1 for j in term.columns)], np.intp)
            statistics[index], df[index] = self.test_constraints(Constraints(columns))
            known, known_df = self.test_constraints(Constraints(columns[: len(containing)]))
            if known_df:
                with np.errstate(invalid="ignore"):
                    statistics[index] = np.maximum(statistics[index] - known, 0)
                df[index] -= known_df
        statistics[df == 0] = np.nan
        return statistics, df


def _select_estimable(rows: Array, violations: Array, differences: Array) -> tuple[Array, Array]:
    """The combinations of the constraints that do not depend on the choice among equal fits.

    Only those restrict the fit. As in ``Whitening.is_estimable``, a violation up to the norm of its
    row is a rounding error.
    """
    violations = violations * (np.abs(violations) > compute_scaled_norms(rows)[:, None])
    if not (is_aliased := violations.any(axis=1)).any():
        return rows, differences
    violations = violations[is_aliased][:, violations.any(axis=0)]
    scales = np.abs(violations).max(axis=1)
    scaled = violations.T / scales
    scaled /= np.abs(scaled).max(axis=1, keepdims=True)
    combinations = null_space(scaled, _DEPENDENCE_RTOL).T / scales
    rows, differences = (
        np.vstack([part[~is_aliased], matmul(combinations, part[is_aliased])])
        for part in (rows, differences)
    )
    return rows, differences
