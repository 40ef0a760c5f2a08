"""The calls of ``s`` and ``te`` in a formula. Their inputs become terms, which a GAM expands."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from fastreg._io.formula.expressions import MAX_SPLINE_COLUMNS, Expression, is_finite_number

MIN_SPLINE_COUNT = 4
_TENSOR_SPLINE_COUNT = 5
_MAX_MARGINS = 3


@dataclass(frozen=True)
class MarginCall:
    """A covariate of a smooth, and its options."""

    term: int
    """The index of the covariate in ``Formula.terms``."""
    spline_count: int | None = None
    """None selects the estimator's ``n_splines``."""
    is_cyclic: bool = False
    lower_bound: float | None = None
    upper_bound: float | None = None


@dataclass(frozen=True)
class SmoothCall:
    name: str
    margins: tuple[MarginCall, ...]
    """Empty for a random effect."""
    by: int | None = None
    """The index in ``Formula.terms`` of the factor or the column that multiplies the smooth."""
    grouping: int | None = None
    """That of a random effect's factor."""


def read_smooth_calls(
    calls: list[Expression], first_term: int
) -> tuple[tuple[SmoothCall, ...], list[tuple[Expression, ...]]]:
    """The smooths, and a term for each distinct input. Those are numbered from ``first_term``."""
    index_by_input: dict[tuple[Expression, ...], int] = {}

    def add_input(factor: Expression) -> int:
        return index_by_input.setdefault((factor,), first_term + len(index_by_input))

    smooths = []
    for call in calls:
        options, inputs = call.options, list(call.arguments)
        by = add_input(inputs.pop()) if options.pop("by") else None
        name = f"{call.operator}({', '.join(x.text for x in inputs)})"
        try:
            _validate_inputs(call.operator, inputs, options)
            if options["bs"] == "re":
                smooths.append(SmoothCall(name, (), by, add_input(_to_categorical(inputs[0]))))
                continue
            if call.operator == "te" and options["k"] is None:
                options["k"] = _TENSOR_SPLINE_COUNT
            columns = [_broadcast_option(key, x, len(inputs)) for key, x in options.items()]
            margins = map(_create_margin, map(add_input, inputs), *columns, strict=True)
            smooths.append(SmoothCall(name, tuple(margins), by))
        except ValueError as error:
            raise ValueError(f"formula has the invalid smooth {call.text!r}: {error}.") from None
    counts = Counter((smooth.name, smooth.by) for smooth in smooths)
    named = (
        replace(smooth, name=call.text) if counts[smooth.name, smooth.by] > 1 else smooth
        for smooth, call in zip(smooths, calls, strict=True)
    )
    return tuple(named), list(index_by_input)


def _validate_inputs(function: str, inputs: list[Expression], options: dict[str, Any]) -> None:
    if function == "s" and len(inputs) > 1:
        raise ValueError("s() takes one covariate and options by name. For a surface, use te(x, z)")
    if function == "te" and not 2 <= len(set(inputs)) == len(inputs) <= _MAX_MARGINS:
        raise ValueError(f"te() takes from 2 to {_MAX_MARGINS} different covariates")
    if options["bs"] == "re":
        if function == "te" or any(x is not None for key, x in options.items() if key != "bs"):
            raise ValueError("bs='re' is only for s(), without k or bounds")
        if any(x.is_stateful for x in inputs[0].walk()):
            raise ValueError("bs='re' cannot hold center() or scale()")


def _to_categorical(factor: Expression) -> Expression:
    if factor.operator == "C":
        return factor
    return Expression("C", (factor,), (("reference", None),), factor.text)


def _broadcast_option(key: str, value: Any, count: int) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,) * count
    if len(values) != count:
        raise ValueError(f"{key} has {len(values)} entries for {count} covariates")
    return values


def _create_margin(term: int, k: Any, basis: Any, lower: Any, upper: Any) -> MarginCall:
    if k is not None and not (type(k) is int and MIN_SPLINE_COUNT <= k <= MAX_SPLINE_COLUMNS):
        raise ValueError(
            f"k must be an integer from {MIN_SPLINE_COUNT} to {MAX_SPLINE_COLUMNS:,}, not {k!r}"
        )
    if basis not in ("ps", "cp"):
        raise ValueError(
            f"bs must be 'ps' (P-spline), 'cp' (cyclic) or, in s(), 're' (random effect), not "
            f"{basis!r}"
        )
    bounds = [x for x in (lower, upper) if x is not None]
    if not all(map(is_finite_number, bounds)) or (len(bounds) == 2 and lower >= upper):
        raise ValueError("lower_bound and upper_bound must be numbers, in increasing order")
    return MarginCall(term, k, basis == "cp", lower, upper)
