"""Learning a formula's levels and parameters, in passes that add one summary for each batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial, reduce
from operator import add
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._design.expression import Program
from fastreg._io.categorical import Encoding, validate_categorical_column
from fastreg._io.formula.expressions import Expression, count_quantile_knots
from fastreg._io.formula.graph import Parameters, count_columns, count_parameters, create_columns
from fastreg._io.formula.inputs import get_label_source
from fastreg._io.formula.parser import Formula, parse_formula
from fastreg._io.formula.schema import FormulaSchema, choose_codings, create_feature, get_label
from fastreg._io.formula.statistics import Histogram, LevelWeights, Quadrature, RankSearch
from fastreg._io.formula.variables import Variables
from fastreg._io.schema import CategoricalFeature, Schema
from fastreg._io.text_levels import validate_text_levels
from fastreg._runtime.threads import parallel_map, partition_range, raise_if_cancelled
from fastreg._runtime.types import Array

_CHUNK_ROWS = 2**14
_QUANTILE_CHUNK_ROWS = 2**17  # each merge of histograms costs as much as their bins
_SUMMARY_WORK = 200  # for each row


@dataclass
class KnotSearch:
    """A spline's boundary, and the order statistics on either side of each quantile."""

    bounds: tuple[float, float]
    fractions: Array
    ranks: RankSearch


@dataclass
class LearningState:
    """What earlier passes found. A transform waits for those in its argument."""

    has_levels: bool = False
    parameters: dict[Expression, Parameters] = field(default_factory=dict)
    searches: dict[Expression, KnotSearch] = field(default_factory=dict)

    def is_ready(self, call: Expression) -> bool:
        pending = [x for x in call.walk() if x.is_stateful and x not in self.parameters]
        return pending == [call]


@dataclass
class TrainingRows:
    """The rows of some variables that a formula learns from."""

    formula: Formula
    variables: Variables
    rows: Array | None
    """None for all."""
    weights: Array | None
    """One for each of ``rows``."""
    targets: Schema
    """A schema that describes y."""
    logicals: frozenset[Expression] = frozenset()
    """See ``find_logical_factors``."""


@dataclass(frozen=True)
class FormulaSummary:
    formula: Formula
    targets: Schema
    n_rows: int
    statistics: dict[Expression, Any]
    """``LevelWeights`` by factor, and a ``Quadrature`` or a ``Histogram`` by transform."""
    logicals: frozenset[Expression]

    def __add__(self, other: FormulaSummary) -> FormulaSummary:
        left, right = self.statistics, other.statistics
        merged = left | right | {key: left[key] + right[key] for key in left if key in right}
        first = self if self.n_rows else other
        n_rows, logicals = self.n_rows + other.n_rows, self.logicals | other.logicals
        return replace(first, n_rows=n_rows, statistics=merged, logicals=logicals)


def summarize_rows(data: TrainingRows, state: LearningState) -> FormulaSummary:
    """The statistics that the next step of learning needs."""
    formula, variables, statistics = data.formula, data.variables, {}
    for factor in formula.factors if variables.labels and not state.has_levels else ():
        is_numeric = factor.operator == "variable" and factor.value in variables.numbers
        if factor.operator == "C" or (factor.operator == "variable" and not is_numeric):
            labels = variables.labels[get_label_source(factor)]
            statistics[factor] = LevelWeights.from_labels(labels, data.rows, data.weights)
    counts = data.weights if variables.has_frequency_weights else None
    for call in filter(state.is_ready, formula.transforms):
        program = Program(create_columns(call.arguments[0], state.parameters))
        design = variables.create_expression_design(program, data.rows)
        summarize = partial(_summarize_values, call, state.searches.get(call))
        chunk_rows = _QUANTILE_CHUNK_ROWS if call.operator in ("bs", "ns") else _CHUNK_ROWS
        statistics[call] = _sum_chunks(summarize, design, counts, chunk_rows)
    n_rows = variables.n_rows if data.rows is None else len(data.rows)
    return FormulaSummary(formula, data.targets, n_rows, statistics, data.logicals)


def _sum_chunks(
    summarize: Callable[..., Any], column: Design, weights: Array | None, chunk_rows: int
) -> Any:
    """Non-finite values are skipped: the fit then reports them, with their term and row."""
    rows, shift = column.rows, np.zeros(1)

    def summarize_chunk(start: int, stop: int) -> Any:
        raise_if_cancelled()
        stop = min(stop, start + chunk_rows)
        values = rows.read(start, stop, shift)[:, 0]
        is_finite = np.isfinite(values)
        kept = slice(None) if is_finite.all() else is_finite
        return summarize(values[kept], None if weights is None else weights[start:stop][kept])

    def sum_partition(partition: tuple[int, int]) -> Any:
        starts = range(*partition, chunk_rows) or [0]
        return reduce(add, (summarize_chunk(start, partition[1]) for start in starts))

    return reduce(add, parallel_map(sum_partition, partition_range(rows.n_rows, _SUMMARY_WORK)))


def _summarize_values(
    call: Expression, search: KnotSearch | None, values: Array, weights: Array | None
) -> Quadrature | Histogram:
    if call.operator not in ("bs", "ns"):
        return Quadrature(values, weights, count_columns(call) + 1).compress()
    if not count_quantile_knots(call):
        values, weights = np.array([values.min(), values.max()]) if len(values) else values, None
        return Histogram.from_values(values, None, None)
    low, high = _get_bounds(call, -np.inf, np.inf)
    is_inside = (low <= values) & (values <= high)
    weights = None if weights is None else weights[is_inside]
    return Histogram.from_values(values[is_inside], weights, search.ranks if search else None)


def _get_bounds(call: Expression, low: float, high: float) -> tuple[float, float]:
    lower, upper = call.options["lower_bound"], call.options["upper_bound"]
    return low if lower is None else float(lower), high if upper is None else float(upper)


def learn_schema(
    run_pass: Callable[[LearningState], FormulaSummary], encoding: Encoding, is_complete: bool
) -> FormulaSchema:
    """``is_complete`` is False if later rows may have a declared level that these lack."""
    summary = run_pass(state := LearningState())
    formula, targets = summary.formula, summary.targets
    features = tuple(
        _learn_levels(summary, index, encoding, is_complete)
        for index, factor in enumerate(formula.factors if summary.statistics else ())
        if isinstance(summary.statistics.get(factor), LevelWeights)
    )
    features = _add_logical_features(formula, features, summary.logicals, encoding)
    responses = tuple(response.text for response in formula.responses)
    fields = {
        "flat_target": targets.flat_target,
        "date_columns": targets.date_columns,
        "target_names": responses if len(responses) > 1 else targets.target_names,
        "response_name": responses[0] if len(responses) == 1 else targets.response_name,
    }
    if not (features or formula.transforms):
        return _get_fixed_schema(formula.text, formula.dot_columns, **fields)
    parameters = learn_parameters(run_pass, state, summary)
    return _create_schema(formula, features, parameters, encoding, fields)


@lru_cache(32)
def _get_fixed_schema(text: str, dot_columns: tuple[str, ...], **fields: Any) -> FormulaSchema:
    """For a formula that learns nothing. Laying out its terms costs as much as a small fit."""
    return _create_schema(parse_formula(text, dot_columns), (), (), Encoding(), fields)


def _create_schema(
    formula: Formula,
    features: tuple[CategoricalFeature, ...],
    parameters: tuple[Parameters, ...],
    encoding: Encoding,
    fields: dict[str, Any],
) -> FormulaSchema:
    return FormulaSchema(
        text=formula.text,
        dot_columns=formula.dot_columns,
        features=features,
        parameters=parameters,
        codings=choose_codings(formula, features, encoding),
        **fields,
    )


def _add_logical_features(
    formula: Formula,
    features: tuple[CategoricalFeature, ...],
    logicals: frozenset[Expression],
    encoding: Encoding,
) -> tuple[CategoricalFeature, ...]:
    """A true-or-false factor is categorical in R. That matters only if a term needs both levels."""
    if not logicals:
        return features
    if encoding.reference_levels == "none":  # a penalized model spans what least squares does
        encoding = Encoding("all")
    candidates = {
        factor: CategoricalFeature(index, (False, True), (0.5, 0.5), False)
        for index, factor in enumerate(formula.factors)
        if factor in logicals
    }
    needed = {
        factor
        for coding in choose_codings(formula, [*features, *candidates.values()], encoding)
        for factor, is_contrast in zip(formula.terms[coding.term], coding.contrasts, strict=True)
        if not is_contrast
    }
    return *features, *(feature for x, feature in candidates.items() if x in needed)


def _learn_levels(
    summary: FormulaSummary, index: int, encoding: Encoding, is_complete: bool
) -> CategoricalFeature:
    factor = summary.formula.factors[index]
    levels, name = summary.statistics[factor], get_label(factor)
    total, keeps_all = sum(levels.weights.values()), levels.is_declared and not is_complete
    fractions = {x: w / (total or 1) for x, w in levels.weights.items() if w or keeps_all}
    if summary.n_rows and not fractions:
        raise ValueError(f"Column {name!r} has only missing values. Drop it.")
    if math.inf in fractions or -math.inf in fractions:
        raise ValueError(
            f"The factor {factor.text!r} of formula has an infinite or undefined level."
        )
    if not levels.is_declared and factor.operator == "C":
        validate_text_levels(list(fractions), f"Column {name!r}")
    elif not levels.is_declared:
        validate_categorical_column(name, list(fractions), summary.n_rows)
    return create_feature(summary.formula, index, fractions or {"(missing)": 0.0})


def learn_parameters(
    run_pass: Callable[[LearningState], FormulaSummary],
    state: LearningState,
    summary: FormulaSummary,
) -> tuple[Parameters, ...]:
    """Those of each transform, from the first pass's summary and as many more as they need."""
    transforms, state.has_levels = summary.formula.transforms, True
    while True:
        for call in list(filter(state.is_ready, transforms)):
            statistic = summary.statistics[call]
            if not len(statistic.values if isinstance(statistic, Quadrature) else statistic.keys):
                # With no usable row, any valid parameters let the fit report the cause.
                parameters = _create_placeholder_parameters(call, summary.n_rows)
            elif isinstance(statistic, Quadrature):
                parameters = _learn_polynomials(call, statistic)
            elif not (parameters := _learn_knots(call, statistic, state.searches)):
                continue
            state.parameters[call] = parameters
        if len(state.parameters) == len(transforms):
            return tuple(state.parameters[call] for call in transforms)
        summary = run_pass(state)


def learn_column_knots(call: Expression, column: Design) -> Parameters:
    """The knots of the spline ``call`` for a finite column in memory."""
    searches: dict[Expression, KnotSearch] = {}
    while True:
        summarize = partial(_summarize_values, call, searches.get(call))
        histogram = _sum_chunks(summarize, column, None, _QUANTILE_CHUNK_ROWS)
        if knots := _learn_knots(call, histogram, searches):
            return knots


def _create_placeholder_parameters(call: Expression, n_rows: int) -> Parameters:
    if n_rows and call.operator in ("bs", "ns") and _get_bounds(call, 0, 0) != (0, 0):
        raise ValueError(f"No finite value is within the bounds of {_describe_call(call)}.")
    return tuple(np.arange(1.0, 1 + count_parameters(call)).tolist())


def _describe_call(call: Expression) -> str:
    return call.text or f"{call.operator}() of {', '.join(map(repr, call.variables))}"


def _learn_polynomials(call: Expression, quadrature: Quadrature) -> Parameters:
    (alphas, betas), count = quadrature.compute_recurrence(), quadrature.total_weight
    if call.operator == "center":
        return (float(alphas[0]),)
    if len(alphas) < quadrature.size or count <= 1:
        raise ValueError(
            f"{_describe_call(call)} needs at least {quadrature.size} distinct values, but to "
            f"within rounding the rows that are fitted have {len(alphas)}."
        )
    if call.operator == "scale":
        return float(alphas[0]), float(betas[0]) * math.sqrt(count / (count - 1))
    return count, *alphas[:-1].tolist(), *betas.tolist()


def _learn_knots(
    call: Expression, histogram: Histogram, searches: dict[Expression, KnotSearch]
) -> Parameters:
    """R's knots, at quantiles of type 7; or none if that takes another pass."""
    bounds, count = _get_bounds(call, histogram.low, histogram.high), count_quantile_knots(call)
    if not count:
        return bounds[0], *call.options["knots"], bounds[1]
    if (search := searches.get(call)) is None:
        last_rank = max(0, histogram.weights.sum() - 1)
        fractions, below = np.modf(last_rank * np.arange(1, count + 1) / (count + 1))
        ranks = RankSearch(
            np.zeros(2 * count, np.uint64), np.append(below, np.ceil(below + fractions)), 64
        )
        search = searches[call] = KnotSearch(bounds, fractions, ranks)
    search.ranks = histogram.refine(search.ranks)
    if search.ranks.shift:
        return ()
    (low, high), (lower, upper) = search.bounds, np.split(search.ranks.values, 2)
    knots = lower + search.fractions * (upper - lower)
    # As in R, a knot that ties put on the boundary moves an eighth of the way to the next.
    if (above := knots[knots > low]).size:
        knots[knots == low] += (above[0] - low) / 8
    if (below := knots[knots < high]).size:
        knots[knots == high] -= (high - below[-1]) / 8
    return low, *knots.tolist(), high
