"""Some terms of a fitted formula, as a formula of their own."""

from dataclasses import replace

from fastreg._io.categorical import Encoding
from fastreg._io.formula.expressions import Expression
from fastreg._io.formula.parser import parse_formula
from fastreg._io.formula.schema import FormulaSchema, choose_codings


def create_submodel_schema(
    schema: FormulaSchema, indices: list[int], has_intercept: bool
) -> FormulaSchema:
    """Some terms as least squares codes them, with the levels and knots of ``schema``."""
    original = schema.formula
    terms = [":".join(map(_format_factor, schema.layouts[index].factors)) for index in indices]
    terms = ["0"] * (not has_intercept) + terms + [x.text for x in original.offsets]
    response = " + ".join(map(_format_factor, original.responses))
    formula = parse_formula(f"{response} ~ {' + '.join(terms) or 1}".lstrip())
    features = tuple(
        replace(schema.feature_by_factor[factor], column=index)
        for index, factor in enumerate(formula.factors)
        if factor in schema.feature_by_factor
    )
    parameters = dict(zip(original.transforms, schema.parameters, strict=True))
    return replace(
        schema,
        text=formula.text,
        dot_columns=(),
        features=features,
        parameters=tuple(parameters[call] for call in formula.transforms),
        codings=choose_codings(formula, features, Encoding("all")),
    )


def _format_factor(factor: Expression) -> str:
    if factor.operator != "variable":
        return factor.text
    return factor.value if factor.value.isidentifier() else f"`{factor.value}`"
