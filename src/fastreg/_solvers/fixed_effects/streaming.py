"""One absorbed term in batches or Dask partitions, from sums that merge in a single pass.

A batch gives its levels' means, and the R factor of its deviations from them. To merge batches,
the same term is absorbed from their means, as weighted rows: the deviations of those rows are
exactly what the batches' factors lack.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastreg._design.dense import DenseDesign
from fastreg._io.cluster_columns import get_cluster_names
from fastreg._io.dataset import Dataset
from fastreg._io.fixed_effect import FixedEffect
from fastreg._io.formula.parser import get_absorbed_key
from fastreg._io.formula.schema import FormulaSchema
from fastreg._io.labels import Labels, concatenate_labels, validate_labels
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource
from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._moments.moments import Moments
from fastreg._moments.triangular import compute_r_factor, update_qr
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.absorption import Absorption, raise_only_singletons
from fastreg._solvers.fixed_effects.columns import absorb_columns
from fastreg._solvers.fixed_effects.design import AbsorbedDesign
from fastreg._solvers.fixed_effects.solver import EffectsSolver
from fastreg._solvers.fixed_effects.structure import allocate_table
from fastreg._solvers.fixed_effects.terms import combine_labels, create_structure
from fastreg._solvers.quadratic.rank import compute_rounding_norms


@dataclass
class _Levels:
    """The distinct levels of some rows. Each array has an entry for each level."""

    labels: dict[str, Labels]
    """Of the term's variables, and of the cluster columns in which the term is nested."""
    origin: Array
    means: Array
    """Of [X y] − origin."""
    weights: Array
    row_counts: Array


def _split_columns(values: Array) -> list[Array]:
    """A view of the columns that each panel of a table holds."""
    return [values[:, j : j + PANEL_WIDTH] for j in range(0, values.shape[1], PANEL_WIDTH)]


def _absorb_rows(
    variables: tuple[str, ...], data: Dataset, labels: dict[str, Labels], row_counts: Array | None
) -> tuple[_Levels, Array]:
    """The rows' levels, and the R factor of their deviations from the levels' means."""
    term = combine_labels(variables, {x: labels[get_absorbed_key(x)] for x in variables})
    structure = create_structure([term])
    solver = EffectsSolver(structure, data.weights)
    columns, count = absorb_columns(data, solver), term.level_count
    representatives = np.empty(count, np.intp)
    representatives[term.codes] = np.arange(data.n_rows)
    level_labels = {}
    for key, column in labels.items():
        codes = column.codes[representatives]
        if np.array_equal(codes[term.codes], column.codes):
            level_labels[key] = replace(column, codes=codes)
    means = np.empty((count, len(columns.origin)))
    for panel, part in zip(columns.effects, _split_columns(means), strict=True):
        part[:] = panel[:, : part.shape[1]]
    counts = np.bincount(term.codes, row_counts)
    levels = _Levels(level_labels, columns.origin, means, solver.schur.level_weights, counts)
    return levels, columns.moments.root(False)


@dataclass
class _WithinSummary:
    """All that a fit needs of some rows. Its size is proportional to their levels."""

    variables: tuple[str, ...]
    schema: Schema
    r_factor: Array
    """Of each row's deviation from the mean of its level within its part."""
    parts: list[_Levels]
    """A level may recur. Parts are merged once they exceed the first, which amortizes the cost."""
    precision: Array
    n_targets: int
    total_weight: float
    log_weight_sum: float
    is_weighted: bool

    @staticmethod
    def from_batch(variables: tuple[str, ...], data: Dataset) -> _WithinSummary:
        keys = [*map(get_absorbed_key, variables), *get_cluster_names(data)]
        levels, r_factor = _absorb_rows(
            variables, data, {x: data.get_labels(x) for x in keys}, None
        )
        return _WithinSummary(
            variables,
            data.schema,
            r_factor,
            [levels],
            np.full(len(r_factor), data.joined.precision),
            data.y.shape[1],
            *data.weight_summary[1:],
            data.weights is not None,
        )

    def __add__(self, other: _WithinSummary) -> _WithinSummary:
        if self.n_targets != other.n_targets:
            raise ValueError(f"y has {self.n_targets} and then {other.n_targets} targets.")
        total_weight = self.total_weight + other.total_weight
        combined = replace(
            self,
            schema=self.schema.merge(self.total_weight / total_weight, other.schema),
            r_factor=update_qr(self.r_factor, other.r_factor),
            parts=self.parts + other.parts,
            precision=np.maximum(self.precision, other.precision),
            total_weight=total_weight,
            log_weight_sum=self.log_weight_sum + other.log_weight_sum,
            is_weighted=self.is_weighted or other.is_weighted,
        )
        first, *others = (len(part.weights) for part in combined.parts)
        return combined.merge_parts() if sum(others) >= first else combined

    def merge_parts(self) -> _WithinSummary:
        parts, origin = self.parts, self.parts[0].origin
        if len(parts) == 1:
            return self
        labels = {
            key: concatenate_labels([part.labels[key] for part in parts], key)
            for key in parts[0].labels
            if all(key in part.labels for part in parts)
        }
        weights = np.concatenate([part.weights for part in parts])
        means, start = np.empty((len(weights), len(origin))), 0
        for part in parts:
            rows = slice(start, start := start + len(part.means))
            np.add(part.means, part.origin - origin, out=means[rows])
        row_counts = np.concatenate([part.row_counts for part in parts])
        data = Dataset(DenseDesign(means), means[:, :0], weights, Schema(len(origin)))
        levels, r_factor = _absorb_rows(self.variables, data, labels, row_counts)
        levels.means += levels.origin
        levels.origin = origin
        return replace(self, r_factor=update_qr(self.r_factor, r_factor), parts=[levels])


def absorb_stream(
    source: DataSource, terms: Sequence[tuple[str, ...]], *, has_frequency_weights: bool = False
) -> Absorption:
    """``absorb_dataset`` in one pass, for one term."""
    if len(terms) > 1:
        names = [":".join(variables) for variables in terms]
        example = ":".join(f"C({name})" for name in terms[-1])
        raise ValueError(
            f"Batches and Dask can absorb one term, but formula has {len(terms)}: "
            f"{', '.join(map(repr, names))}. Several need each row's levels in memory, to find "
            "singletons and to iterate. Keep the term with most levels after the |, and write the "
            f"others before it, as in + {example}; or pass the rows to fit in memory."
        )
    (variables,) = terms
    summary = source.map_reduce(partial(_WithinSummary.from_batch, variables)).merge_parts()
    (levels,), schema = summary.parts, summary.schema
    r_factor, precision = summary.r_factor, summary.precision
    if source.drop_absent_levels(schema):
        assert isinstance(schema, FormulaSchema)
        schema, columns = schema.drop_absent_levels()
        kept = np.append(columns, np.arange(-summary.n_targets, 0))
        r_factor, precision = r_factor[:, kept], precision[kept]
        levels = replace(levels, origin=levels.origin[kept], means=levels.means[:, kept])

    keys = list(map(get_absorbed_key, variables))
    labels = [_validate_merged_labels(levels.labels[key], key) for key in keys]
    level_labels = tuple(column.levels[column.codes] for column in labels)
    is_singleton = levels.row_counts == 1
    if has_frequency_weights:
        is_singleton &= levels.weights == 1
    if is_singleton.all():
        raise_only_singletons(len(is_singleton), {":".join(variables): len(is_singleton)})
    weights = np.where(is_singleton, 0, levels.weights)
    total_weight, level_count = float(weights.sum()), int(np.count_nonzero(weights))
    mean = np.einsum("i,ij", weights, levels.means) / total_weight
    deviations = levels.means - mean
    between = np.einsum("i,ij,ij->j", weights, deviations, deviations)
    del deviations

    # The rule of absorb_columns for a column that the effects explain.
    norms = np.linalg.norm(r_factor, axis=0)
    terms_norms = norms + np.sqrt(between + total_weight * mean**2)
    uncentered_norms = terms_norms + np.abs(levels.origin) * total_weight**0.5
    errors = compute_rounding_norms(terms_norms, uncentered_norms, precision)
    mask = norms > errors
    moments = Moments(
        int(levels.row_counts[~is_singleton].sum()),
        total_weight,
        np.zeros(len(mask)),
        np.zeros(len(mask)),
        compute_r_factor(r_factor * mask),
        True,
        np.divide(errors, norms, out=np.ones(len(mask)), where=mask),
        summary.n_targets,
        schema,
        summary.log_weight_sum - float(np.log(levels.weights[is_singleton]).sum()),
        summary.is_weighted,
        source.n_dropped,
    )

    def estimate_effects(combination: Array) -> tuple[FixedEffect, ...]:
        constant = levels.origin @ combination
        estimates = matmul(levels.means, combination) + constant
        return (FixedEffect(variables, level_labels, estimates, mean @ combination + constant),)

    effect = FixedEffect(variables, level_labels, np.empty((len(weights), 0)), mean)
    parts = _split_columns(levels.means)
    table = allocate_table(len(parts), len(weights))
    for panel, part in zip(table, parts, strict=True):
        panel[:, : part.shape[1]] = part
    demeaner = _Demeaner(effect, table, levels.origin, mask.astype(float), weights)
    return Absorption(
        _AbsorbedSource(source, demeaner),
        moments,
        norms**2 + between,
        {effect.name: level_count},
        level_count,
        (level_count - 1) * (len(levels.labels) > len(keys)),
        len(weights) - level_count,
        estimate_effects,
    )


def _validate_merged_labels(labels: Labels, name: str) -> Labels:
    values = labels.levels.tolist() if labels.levels.dtype == object else ()
    texts = {x for x in values if isinstance(x, str)}
    if ambiguous := [x for x in values if not isinstance(x, str) and str(x) in texts]:
        raise ValueError(
            f"{name} has text in some batches and numbers in others, such as {ambiguous[0]!r} and "
            f"{str(ambiguous[0])!r}. Read it with one dtype in every batch."
        )
    return validate_labels(labels, name)


@dataclass
class _Demeaner:
    """Subtracts the final means from a batch, in later passes."""

    effect: FixedEffect
    """It only finds the levels of rows."""
    table: Array
    origin: Array
    mask: Array
    level_weights: Array
    """Zero for a singleton."""

    def apply[Result](self, function: Callable[[Dataset], Result], data: Dataset) -> Result | None:
        """``function`` of the batch's rows less their effects. None if all are singletons."""
        labels = {name: data.get_labels(get_absorbed_key(name)) for name in self.effect.variables}
        codes = self.effect.find_levels(labels, "raise")
        if not (weights := self.level_weights[codes]).all():
            if not (rows := np.flatnonzero(weights)).size:
                return None
            data, codes, weights = data.take(rows), codes[rows], weights[rows]
        p = data.X.shape[1]
        design = AbsorbedDesign(data.X, self.origin[:p], self.mask[:p], [codes], [self.table])
        panels, lanes = np.divmod(np.arange(p, len(self.origin)), PANEL_WIDTH)
        y = (data.y - self.origin[p:] - self.table[panels, codes[:, None], lanes]) * self.mask[p:]
        extras = data.extras | {"effect_leverage": 1 / weights}
        return function(replace(data, X=design, y=y, extras=extras))


class _AbsorbedSource(DataSource):
    def __init__(self, source: DataSource, demeaner: _Demeaner) -> None:
        self._source, self._demeaner, self.n_dropped = source, demeaner, source.n_dropped

    def map_reduce[Result](self, function: Callable[[Dataset], Result]) -> Result:
        result = self._source.map_reduce(partial(self._demeaner.apply, function))
        assert result is not None
        return result
