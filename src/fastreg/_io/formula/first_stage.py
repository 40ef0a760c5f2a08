"""The schema of a first stage: an endogenous column on the exogenous terms and the instruments."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from fastreg._io.formula.expressions import BASES, Expression, create_variable
from fastreg._io.formula.parser import Formula, Product, parse_formula
from fastreg._io.formula.schema import FormulaSchema, build_formula_schema


@dataclass(frozen=True, kw_only=True)
class FirstStageSchema(FormulaSchema):
    """``text`` is the two-stage formula, to which the codings, levels and parameters refer."""

    endogenous_term: int
    """The index in ``Formula.terms`` of the term that the response is a column of."""

    @staticmethod
    def from_column(schema: FormulaSchema, column: int) -> FirstStageSchema:
        roles = schema.formula.roles
        values = {field.name: getattr(schema, field.name) for field in fields(schema) if field.init}
        values.update(
            flat_target=True,
            target_names=None,
            response_name=schema.get_design_name(column),
            codings=tuple(x for x in schema.codings if roles[x.term] != "endogenous"),
            endogenous_term=schema.codings[schema.input_indices[column]].term,
        )
        return FirstStageSchema(**values)

    @cached_property
    def formula(self) -> Formula:
        """It has no response if a formula cannot spell one, such as a level's indicator."""
        formula = parse_formula(self.text, self.dot_columns)
        term = formula.terms[self.endogenous_term]
        is_categorical = any(formula.factors[feature.column] in term for feature in self.features)
        is_learned = any(x.is_stateful or x.operator in BASES for x in term[0].walk())
        responses = () if len(term) > 1 or is_categorical or is_learned else term
        terms = [_format_term(formula.terms[coding.term]) for coding in self.codings]
        text = f"{_format_term(responses)} ~ {'0 + ' * (not formula.has_intercept)}"
        text = text.lstrip() + " + ".join(terms)
        if absorbed := [tuple(map(create_variable, names)) for names in formula.absorbed]:
            text += " | " + " + ".join(map(_format_term, absorbed))
        roles = ("exogenous",) * len(formula.roles)
        return replace(formula, text=text, responses=responses, roles=roles, offsets=())


def _format_term(term: Product) -> str:
    return ":".join(map(_format_factor, term))


def _format_factor(factor: Expression) -> str:
    needs_quotes = factor.operator == "variable" and not factor.value.isidentifier()
    return f"`{factor.value}`" if needs_quotes else factor.text


def build_first_stage_schema(endogenous_term: int, **values: Any) -> FirstStageSchema:
    """``build_formula_schema`` for a first stage."""
    if not 0 <= endogenous_term < len(build_formula_schema(**values).formula.terms):
        raise ValueError("its endogenous term is not in its formula")
    return FirstStageSchema(endogenous_term=endogenous_term, **values)
