"""Which columns a formula's factors read, and whether as numbers or as labels."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fastreg._io.formula.expressions import Expression, create_variable


@dataclass
class Inputs:
    """The columns that some factors read."""

    numeric: dict[str, bool]
    """For each, whether it is only a factor by itself, and so may turn out to be categorical."""
    labeled: list[Expression]
    """The keys of ``Variables.labels``."""
    compared: list[tuple[str, str]]
    """Each that is compared with text, and that text."""


def find_inputs(factors: Iterable[Expression], categoricals: Collection[Expression] = ()) -> Inputs:
    """``categoricals`` are the factors other than ``C()`` that are known to be categorical."""
    inputs = Inputs({}, [], [])
    for factor in factors:
        if factor.operator == "C" or factor in categoricals:
            inputs.labeled.append(factor := get_label_source(factor))
        elif factor.operator == "variable":
            inputs.numeric.setdefault(factor.value, True)
        for name, text in () if factor.operator == "variable" else _iter_inputs(factor):
            if text is not None:
                inputs.compared.append((name, text))
                inputs.labeled.append(create_variable(name))
            else:
                inputs.numeric[name] = False
    return inputs


def get_label_source(factor: Expression) -> Expression:
    """The key in ``Variables.labels`` of a categorical factor."""
    return factor.arguments[0] if factor.operator == "C" else factor


def _iter_inputs(expression: Expression) -> Iterable[tuple[str, str | None]]:
    """The name of each variable, and any text that it is compared with."""
    if expression.operator in ("variable", "is_level"):
        yield expression.variables[0], expression.value if expression.arguments else None
    else:
        for argument in expression.arguments:
            yield from _iter_inputs(argument)
