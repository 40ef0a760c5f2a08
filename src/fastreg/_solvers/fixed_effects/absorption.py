"""Least squares with fixed effects, as least squares on residuals (Frisch-Waugh-Lovell)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NoReturn

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.fixed_effect import FixedEffect
from fastreg._io.labels import validate_labels
from fastreg._io.source import DataSource, MemorySource
from fastreg._moments.moments import Moments
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.columns import absorb_columns
from fastreg._solvers.fixed_effects.estimates import (
    create_fixed_effects,
    estimate_effects,
    restore_singletons,
)
from fastreg._solvers.fixed_effects.leverage import compute_effect_leverage
from fastreg._solvers.fixed_effects.runs import RunFit, RunProjection, project_runs
from fastreg._solvers.fixed_effects.solver import EffectsSolver
from fastreg._solvers.fixed_effects.terms import (
    create_structure,
    drop_rows,
    find_singletons,
    read_absorbed_terms,
)


@dataclass
class Absorption:
    """The columns of [X y] less their fitted effects, in the rows that are not singletons."""

    source: DataSource
    moments: Moments
    """As accurate as QR, and to be fitted without an intercept. An explained column is zero."""
    total_squares: Array
    """Each column's sum of squares about its mean, before absorption."""
    level_counts: dict[str, int]
    parameter_count: int
    nested_parameter_count: int
    """The parameters of the terms that are nested in clusters."""
    n_singletons: int
    estimate_effects: Callable[[Array], tuple[FixedEffect, ...]]
    """The effects of [X y] @ combination, for a matrix with a column for each target."""
    n_iter: int = 0
    converged: bool = True
    compute_leverage: Callable[[], Array] | None = None
    """Each row's leverage in the regression on the effects alone, over its weight."""


class RunSource(DataSource):
    """The residuals of ``project_runs``. Their rows are computed only if some pass reads them."""

    def __init__(self, data: Dataset, projection: RunProjection, cluster_names: Sequence[str]):
        self._data, self._projection, self.n_dropped = data, projection, data.n_dropped
        self.clusters = {x: validate_labels(data.get_labels(x), x) for x in cluster_names}
        """None, or one column whose labels are the primary levels."""
        self._last_scores = np.empty(0), np.empty(0)

    @cached_property
    def _residuals(self) -> Dataset:
        return absorb_columns(self._data, self._projection.solver).data

    def map_reduce[Result](self, function: Callable[[Dataset], Result]) -> Result:
        return function(self._residuals)

    def fit_levels(self, combination: Array) -> RunFit:
        fit = self._projection.fit_levels(combination, has_scores=bool(self.clusters))
        self._last_scores = combination, fit.score_products
        return fit

    def sum_score_products(self, combination: Array) -> Array:
        """It takes no pass if ``fit_levels`` last had the same combination."""
        last_combination, products = self._last_scores
        if np.array_equal(combination, last_combination):
            return products
        return self.fit_levels(combination).score_products


def raise_only_singletons(row_count: int, level_counts: dict[str, int]) -> NoReturn:
    counts = ", ".join(f"{count:,} in {name!r}" for name, count in level_counts.items())
    raise ValueError(
        f"The fixed effects fit all {row_count:,} rows exactly: each row is a singleton, the only "
        f"remaining row of some level. Absorb terms with fewer levels; got {counts}."
    )


def absorb_dataset(
    data: Dataset,
    variables: Sequence[tuple[str, ...]],
    *,
    cluster_names: Sequence[str] = (),
    has_frequency_weights: bool = False,
    max_iter: int = 10_000,
    needs_rows: bool = True,
) -> Absorption:
    """``variables`` has those of each absorbed term. ``cluster_names`` are keys of the extras.

    Unless the caller ``needs_rows``, the result's source may be a ``RunSource``.
    """
    terms = all_terms = read_absorbed_terms(data, variables)
    structure = create_structure(terms)
    singletons = find_singletons(structure, data.weights if has_frequency_weights else None)
    if singletons.rows.size:
        if len(singletons.rows) == data.n_rows:
            raise_only_singletons(data.n_rows, {term.name: term.level_count for term in terms})
        dropped = data.take(singletons.rows)
        if not np.isfinite(dropped.joined.dot(np.zeros((dropped.joined.shape[1], 1)))).all():
            data.check_finite()
        del structure
        data, terms, kept_levels = drop_rows(data, terms, singletons.rows)
        structure = create_structure(terms)
    solver = EffectsSolver(structure, data.weights, max_iter)
    clusters = [data.extras[name] for name in cluster_names]
    projection = None
    if not needs_rows and (not clusters or structure.is_clustered_by_primary(clusters)):
        projection = project_runs(data, solver)
    if projection is None:
        solver.n_iter = 0  # a discarded attempt does not count against max_iter
    columns = projection or absorb_columns(data, solver)
    source: DataSource
    if isinstance(columns, RunProjection):
        source = RunSource(data, columns, cluster_names)
    else:
        source = MemorySource(columns.data)

    def estimate_all_effects(combination: Array) -> tuple[FixedEffect, ...]:
        if isinstance(columns, RunProjection):
            assert isinstance(source, RunSource)
            estimates, null_values, _ = source.fit_levels(combination)
            effects = create_fixed_effects(terms, solver, estimates, null_values)
        else:
            effects = estimate_effects(terms, solver, columns, combination)
        if not singletons.rows.size:
            return effects
        remainders = dropped.joined.dot(combination)
        return restore_singletons(effects, all_terms, kept_levels, singletons, remainders)

    return Absorption(
        source,
        columns.moments,
        columns.total_squares,
        {term.name: term.level_count for term in terms},
        structure.parameter_count,
        structure.count_nested_parameters(clusters),
        len(singletons.rows),
        estimate_all_effects,
        solver.n_iter,
        columns.converged,
        partial(compute_effect_leverage, solver),
    )
