"""Two-stage least squares, from the triangular factor of the moments of all columns.

The factor is rotated so that its rows are orthonormal directions: first those of the exogenous
columns, then those that the instruments add, then those that the endogenous columns add. To
project a column on the instruments is then to drop its last rows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from fastreg._io.schema import Schema
from fastreg._moments.moments import Moments
from fastreg._moments.triangular import compute_r_factor
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import limit_blas_threads
from fastreg._runtime.types import Array
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.direct import solve_direct
from fastreg._solvers.quadratic.rank import find_dependence, is_clearly_independent
from fastreg._solvers.result import SolverOptions, SolverResult

_MIN_CORRELATION = 1e-9  # the moments' errors can give orthogonal columns a smaller one
_MAX_LISTED_NAMES = 8


class ColumnRoles(NamedTuple):
    """Design column indices. X holds the three roles in this order."""

    exogenous: Array
    endogenous: Array
    instruments: Array

    @staticmethod
    def from_schema(schema: Schema) -> ColumnRoles:
        return ColumnRoles(*map(schema.get_role_columns, ("exogenous", "endogenous", "instrument")))

    @property
    def second_stage(self) -> Array:
        return np.append(self.exogenous, self.endogenous)

    @property
    def first_stage(self) -> Array:
        return np.append(self.exogenous, self.instruments)


@dataclass
class OrderedFactor:
    """[X y] in an orthonormal basis that is extended by one set of columns at a time."""

    coordinates: Array
    """A column for each of [X y], with the same cross-products."""
    basis: Array
    """Independent columns. ``coordinates[:, basis]`` is upper triangular."""
    rounding: Array
    """A bound on the norm of each column's rounding error."""

    @property
    def r_factor(self) -> Array:
        return np.asfortranarray(self.coordinates[: len(self.basis), self.basis])

    def find_independent(self, columns: Array) -> Array:
        """A largest subset of ``columns`` that is independent together with the basis."""
        if not len(columns):
            return columns
        explained, residuals = np.split(self.coordinates[:, columns], [len(self.basis)])
        # A residual also has the rounding errors of the columns that were subtracted from it.
        coef = solve_triangular(self.r_factor, explained, check_finite=False)
        rounding = self.rounding[columns] + self.rounding[self.basis] @ np.abs(coef)
        r_factor = compute_r_factor(residuals)
        if is_clearly_independent(r_factor, rounding):
            return columns
        return np.sort(columns[find_dependence(r_factor, rounding).basis])

    def extend_basis(self, columns: Array) -> int:
        """Add those of ``columns`` that are independent, and return their count."""
        rank, added = len(self.basis), self.find_independent(columns)
        self.basis = np.append(self.basis, added)
        order = np.append(added, np.delete(np.arange(len(self.coordinates)), self.basis))
        self.coordinates[rank:, order] = compute_r_factor(self.coordinates[rank:, order])
        return len(added)


@dataclass
class Stage:
    """The fit of one stage."""

    result: SolverResult
    """In the second stage, the factor is that of the projected columns, but not the deviance."""
    columns: Array
    targets: Array
    """These two are indices in [X y]."""
    residual_map: Array
    """Maps centered [X y] to the residuals, with a column for each of the stage's targets."""


@dataclass
class TwoStageResult:
    roles: ColumnRoles
    moments: Moments
    """Of [X y]. Without an intercept they are about zero, and their mean is zero."""
    factor: OrderedFactor
    instrument_rows: slice
    """The directions of ``factor`` that the instruments add to the exogenous columns."""
    independent_endogenous: Array
    first_stages: list[Stage]
    """One for each endogenous column."""
    second_stage: Stage

    @property
    def first_stage_residual_map(self) -> Array:
        return np.hstack([stage.residual_map for stage in self.first_stages])


def solve_two_stage(moments: Moments, roles: ColumnRoles, fit_intercept: bool) -> TwoStageResult:
    """Raises ValueError unless the projection keeps the rank of the second stage's columns."""
    penalty, options = ElasticNetPenalty(), SolverOptions(fit_intercept)
    width = len(moments.origin)
    targets = np.arange(moments.n_columns, width)
    with limit_blas_threads(width**3):
        if not fit_intercept:  # so that no later step adds the means to a projected column
            zeros, root = np.zeros(width), moments.root(False)
            moments = replace(moments, origin=zeros, offset=zeros, products=root, is_factored=True)
        rounding = ColumnScales.from_moments(replace(moments, n_targets=0), penalty, True).rounding
        factor = OrderedFactor(np.array(moments.triangle), np.empty(0, np.intp), rounding)
        exogenous_rank = factor.extend_basis(roles.exogenous)
        independent = factor.find_independent(roles.endogenous)
        instrument_rank = factor.extend_basis(roles.instruments)
        factor.extend_basis(roles.endogenous)
        rows, coordinates = (
            slice(exogenous_rank, exogenous_rank + instrument_rank),
            factor.coordinates,
        )

        tolerances = rounding.copy()
        norms = np.linalg.norm(coordinates[exogenous_rank:, roles.endogenous], axis=0)
        tolerances[roles.endogenous] += _MIN_CORRELATION * norms
        projection, columns = coordinates[: rows.stop], roles.second_stage
        projected = _select_moments(moments, projection, columns, targets, tolerances)
        second = solve_direct(projected, penalty, options)
        assert second.rank is not None
        ranks = len(independent), instrument_rank, second.rank - exogenous_rank
        _check_identification(moments.schema, roles, *ranks)
        residual_map = _create_residual_map(width, columns, targets, second.coef)
        second.deviance = np.square(matmul(coordinates, residual_map)).sum(axis=0)
        second_stage = Stage(second, columns, targets, residual_map)

        columns = roles.first_stage
        selected = _select_moments(moments, coordinates, columns, roles.endogenous, rounding)
        first = solve_direct(selected, penalty, options)
    residual_map = _create_residual_map(width, columns, roles.endogenous, first.coef)
    first_stages = [
        Stage(
            _select_target(first, target),
            columns,
            roles.endogenous[[target]],
            residual_map[:, [target]],
        )
        for target in range(len(roles.endogenous))
    ]
    return TwoStageResult(roles, moments, factor, rows, independent, first_stages, second_stage)


def _create_residual_map(width: int, columns: Array, targets: Array, coef: Array) -> Array:
    matrix = np.zeros((width, len(targets)))
    matrix[columns] = -coef
    matrix[targets, np.arange(len(targets))] = 1
    return matrix


def _select_target(result: SolverResult, target: int) -> SolverResult:
    assert result.moments is not None
    assert result.deviance is not None
    return replace(
        result,
        coef=result.coef[:, [target]],
        intercept=result.intercept[[target]],
        deviance=result.deviance[[target]],
        target_mean=result.moments.mean[[len(result.coef) + target]],
    )


def _select_moments(
    moments: Moments, coordinates: Array, columns: Array, targets: Array, rounding: Array
) -> Moments:
    """The moments of some columns of ``coordinates``, with ``rounding`` as their precision."""
    kept = np.append(columns, targets)
    products, constant_norms = coordinates[:, kept], moments.total_weight**0.5 * moments.mean[kept]
    norms = np.hypot(np.linalg.norm(products, axis=0), constant_norms)
    return replace(
        moments,
        origin=moments.origin[kept],
        offset=moments.offset[kept],
        products=compute_r_factor(products),
        is_factored=True,
        precision=rounding[kept] / np.where(norms > 0, norms, np.inf),
        n_targets=len(targets),
    )


def _check_identification(
    schema: Schema,
    roles: ColumnRoles,
    endogenous_rank: int,
    instrument_rank: int,
    projected_rank: int,
) -> None:
    """The order and rank conditions. The ranks are those beyond the exogenous columns."""
    if len(roles.instruments) < len(roles.endogenous):
        cause = f"only {len(roles.instruments)} instrument column(s)"
    elif instrument_rank < endogenous_rank:
        cause = (
            f"the instruments ({list_column_names(schema, roles.instruments)}) have rank "
            f"{instrument_rank} once the exogenous columns and any fixed effects are removed"
        )
    elif projected_rank < endogenous_rank:
        cause = (
            f"their projections on the instruments have rank {projected_rank}: one of them, or a "
            "combination, is uncorrelated with every instrument"
        )
    else:
        return
    raise ValueError(
        f"Too few instruments: the model has {len(roles.endogenous)} endogenous column(s) "
        f"({list_column_names(schema, roles.endogenous)}), but {cause}. Add an instrument, or "
        "remove an endogenous term."
    )


def list_column_names(schema: Schema, columns: Array) -> str:
    names = [repr(schema.get_design_name(j)) for j in columns[:_MAX_LISTED_NAMES]]
    return ", ".join(names) + (", ..." if len(columns) > _MAX_LISTED_NAMES else "")
