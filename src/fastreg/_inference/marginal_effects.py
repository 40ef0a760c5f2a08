"""Average marginal effects, with the gradients that the delta method needs.

An effect is a row of numbers: its gradient in the coefficients of [x − shift, 1], then its value.
Each is a function of weighted sums over rows, so blocks and partitions are simply added.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._design.derivatives import STEP_OPERATORS, Differentiator
from fastreg._inference.inference import Inference
from fastreg._io.categorical import Encoding
from fastreg._io.dataset import Dataset
from fastreg._io.formula.reading import read_formula_design, read_formula_offset
from fastreg._io.formula.schema import FormulaSchema
from fastreg._io.frames import replace_variable, wrap_feature_frame
from fastreg._io.schema import Category, Schema, Term
from fastreg._objective.links import IdentityLink, Link
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array

OTHER_LEVEL = "any other text"

_JUMP_OPERATORS = (*STEP_OPERATORS, "modulo", "C")
_BLOCK_ROWS = 131_072
_MAX_BLOCK_VALUES = 1_000_000
_MAX_VIOLATION = 100  # an average has more rounding error than one row


@dataclass(frozen=True, eq=False)
class MeanFunction:
    """μ = link⁻¹((x − shift)·coef + intercept + offset), for rows that ``schema`` encodes."""

    schema: Schema
    encoding: Encoding
    link: Link
    shift: Array
    coef: Array
    intercept: float

    @property
    def is_linear(self) -> bool:
        return isinstance(self.link, IdentityLink)

    def compute_predictor(self, design: Design, offset: Any) -> Array:
        return design.dot(self.coef[:, None], self.shift)[:, 0] + (self.intercept + offset)

    def sum_rows(self, design: Design, values: Array) -> Array:
        """Σ value·[x − shift, 1, 0] for each column of ``values``, as rows."""
        sums = np.zeros((values.shape[1], len(self.coef) + 2))
        sums[:, :-2], sums[:, -2] = design.transposed_dot(values, self.shift).T, values.sum(axis=0)
        return sums


@dataclass(eq=False)
class _Block:
    """Rows of a dataset, and the input X that they were read from."""

    function: MeanFunction
    data: Dataset
    X: Any

    @cached_property
    def frame(self) -> Any:
        frame, rows = wrap_feature_frame(self.X, None), self.data.row_numbers
        assert frame is not None
        assert rows is not None
        first, last = int(rows[0]), int(rows[-1])
        return frame[
            slice(first, last + 1) if last - first == len(rows) - 1 else rows, :
        ].to_native()

    @cached_property
    def weights(self) -> Array:
        return np.ones(self.data.n_rows) if self.data.weights is None else self.data.weights

    @property
    def offset(self) -> Any:
        return self.data.extras.get("offset", 0.0)

    @cached_property
    def derivatives(self) -> tuple[Array, Array]:
        """Each row's weight times dμ/dη, and times d²μ/dη²."""
        link, eta = self.function.link, self.function.compute_predictor(self.data.X, self.offset)
        first, second = link.compute_mean_derivative(eta), link.compute_mean_second_derivative(eta)
        return self.weights * first, self.weights * second


@dataclass(frozen=True, eq=False)
class Variable:
    """A column of X that ``terms`` read. A categorical one has ``levels``, the reference first."""

    name: str
    terms: list[Term]
    levels: Sequence[Category]
    is_main_effect: bool
    """Whether the model reads it only as its own column, or as the indicators of its levels."""
    is_in_offset: bool
    has_steps: bool
    """Whether the mean may jump as it varies."""

    @property
    def effect_names(self) -> list[str]:
        return [f"{self.name}[{level}]" for level in self.levels[1:]] or [self.name]


def find_variables(schema: Schema, booleans: Collection[str]) -> dict[str, Variable]:
    """The variables that have effects, in order. ``booleans`` are those of that dtype."""
    terms_by_name: dict[str, list[Term]] = {}
    for term in schema.terms:
        for name in term.variables:
            terms_by_name.setdefault(name, []).append(term)
    in_offsets, in_steps = set(), set()
    if (formula := schema.formula) is not None:
        in_offsets = {name for offset in formula.offsets for name in offset.variables}
        nodes = (node for factor in formula.factors for node in factor.walk())
        in_steps = {name for x in nodes if x.operator in _JUMP_OPERATORS for name in x.variables}
        for name in formula.absorbed_variables:  # part of its effect is absorbed
            terms_by_name.pop(name, None)
    variables, fitted_levels = {}, schema.variable_levels
    for name, terms in terms_by_name.items():
        factors = [factor for term in terms for factor in term.factors]
        levels = fitted_levels.get(name, (False, True) if name in booleans else ())
        is_encoded = name in fitted_levels and any(x.levels == levels for x in factors)
        if name in fitted_levels and not is_encoded:  # the formula only compares it with texts
            levels = (OTHER_LEVEL, *levels)
        is_alone = len(factors) == 1 and name not in in_offsets
        is_main_effect = is_alone and (is_encoded or factors[0].name == name)
        has_steps = name in in_steps and not levels
        if len(levels) != 1:
            variables[name] = Variable(
                name, terms, levels, is_main_effect, name in in_offsets, has_steps
            )
    return variables


class _Effects(ABC):
    def __init__(self, function: MeanFunction) -> None:
        self.function = function

    @abstractmethod
    def compute_sums(self, block: _Block) -> Array:
        """Weighted sums over the rows, in a matrix with the columns of an effect."""

    @abstractmethod
    def create_effects(self, means: Array) -> Array:
        """The effects, from those sums over the total weight."""


class _ColumnSlopes(_Effects):
    """The effect of a plain column is its coefficient times the mean of dμ/dη: one pass for all."""

    def __init__(self, function: MeanFunction, columns: list[int]) -> None:
        super().__init__(function)
        self.columns = columns

    def compute_sums(self, block: _Block) -> Array:
        if self.function.is_linear:
            return np.append(np.zeros(len(self.function.coef) + 1), block.weights.sum())[None]
        first, second = block.derivatives
        sums = self.function.sum_rows(block.data.X, second[:, None])
        sums[0, -1] = first.sum()
        return sums

    def create_effects(self, means: Array) -> Array:
        effects = np.outer(self.function.coef[self.columns], means)
        effects[np.arange(len(effects)), self.columns] += means[0, -1]
        return effects


class _IndicatorContrasts(_Effects):
    """Changing the level of a main effect adds a constant to η, so X is not encoded again."""

    def __init__(self, function: MeanFunction, variable: Variable) -> None:
        super().__init__(function)
        self.columns = np.array(variable.terms[0].columns, np.intp)
        self.first_encoded = len(variable.levels) - len(self.columns)
        self.level_coef = np.append(np.zeros(self.first_encoded), function.coef[self.columns])

    def compute_sums(self, block: _Block) -> Array:
        function, columns, link = self.function, self.columns, self.function.link
        sums = np.zeros((len(self.level_coef), len(function.coef) + 2))
        if function.is_linear:
            sums[:, -2] = block.weights.sum()
            return sums
        coef = function.coef.copy()
        coef[columns] = 0
        intercept = function.intercept - function.shift[columns] @ function.coef[columns]
        others = replace(function, coef=coef, intercept=intercept)
        step = max(1, _MAX_BLOCK_VALUES // block.data.n_rows)
        base = others.compute_predictor(block.data.X, block.offset)
        for start in range(0, len(sums), step):
            levels = slice(start, start + step)
            eta = self.level_coef[levels, None] + base
            derivatives = link.compute_mean_derivative(eta) * block.weights
            sums[levels] = function.sum_rows(block.data.X, derivatives.T)
            sums[levels, -1] = np.einsum("li,i", link.compute_mean(eta), block.weights)
        return sums

    def create_effects(self, means: Array) -> Array:
        means[:, self.columns] = -np.outer(means[:, -2], self.function.shift[self.columns])
        encoded = np.arange(self.first_encoded, len(means))
        means[encoded, self.columns] += means[encoded, -2]
        return means[1:] - means[0]


class _FormulaEffects(_Effects):
    def __init__(self, function: MeanFunction, variable: Variable) -> None:
        super().__init__(function)
        self.variable = variable

    def read_rows(self, frame: Any, **options: Any) -> tuple[Design, Any]:
        """The design, and the part of the offset that may depend on the variable."""
        schema = self.function.schema
        assert isinstance(schema, FormulaSchema)
        design = read_formula_design(schema, frame, self.function.encoding, **options)
        is_in_offset = self.variable.is_in_offset
        return design, read_formula_offset(schema, frame, **options) if is_in_offset else 0.0


class _FormulaSlope(_FormulaEffects):
    """The derivative of the mean through every term that reads a numeric variable."""

    def compute_sums(self, block: _Block) -> Array:
        function, (first, second) = self.function, block.derivatives
        design, offset = self.read_rows(
            block.frame, rewrite=Differentiator((self.variable.name, None))
        )
        slopes = design.dot(function.coef[:, None])[:, 0] + offset
        sums = np.zeros((1, len(function.coef) + 2))
        if not function.is_linear:
            sums = function.sum_rows(block.data.X, (second * slopes)[:, None])
        sums[0, :-2] += design.transposed_dot(first[:, None])[:, 0]
        sums[0, -1] = np.einsum("i,i", first, slopes)
        return sums

    def create_effects(self, means: Array) -> Array:
        return means


class _FormulaContrasts(_FormulaEffects):
    """The mean with every row at each level of a variable, less that at the reference."""

    def compute_sums(self, block: _Block) -> Array:
        function, link, sums = self.function, self.function.link, []
        other_offset = block.offset
        if self.variable.is_in_offset:
            other_offset = other_offset - self.read_rows(block.frame)[1]
        for level in self.variable.levels:
            frame = replace_variable(block.frame, function.schema, self.variable.name, level)
            design, offset = self.read_rows(frame)
            eta = function.compute_predictor(design, other_offset + offset)
            derivatives = link.compute_mean_derivative(eta) * block.weights
            sums.append(function.sum_rows(design, derivatives[:, None])[0])
            sums[-1][-1] = np.einsum("i,i", link.compute_mean(eta), block.weights)
        return np.array(sums)

    def create_effects(self, means: Array) -> Array:
        return means[1:] - means[0]


class MarginalEffects:
    """The effects of ``variables`` in a fit, one for each of their ``effect_names``."""

    def __init__(
        self,
        inference: Inference,
        link: Link,
        schema: Schema,
        encoding: Encoding,
        variables: Sequence[Variable],
    ) -> None:
        coef, intercept = inference.coef[:, 0], float(inference.shifted_intercept[0])
        function = MeanFunction(schema, encoding, link, inference.whitening.shift, coef, intercept)
        if function.is_linear:
            # The effects are then their gradients times any target's coefficients, plus what an
            # offset adds. Differences of means would lose digits to the mean of y.
            function = replace(function, coef=np.zeros(len(coef)), intercept=0.0)
        self._function, self._parts = function, list[_Effects]()
        plain = [x for x in variables if x.is_main_effect and not x.levels]
        if plain:
            self._parts.append(_ColumnSlopes(function, [x.terms[0].columns[0] for x in plain]))
        others = [x for x in variables if x.levels or not x.is_main_effect]
        for variable in others:
            if variable.is_main_effect:
                self._parts.append(_IndicatorContrasts(function, variable))
            else:
                kind = _FormulaContrasts if variable.levels else _FormulaSlope
                self._parts.append(kind(function, variable))
        rank_by_variable = {variable: rank for rank, variable in enumerate(variables)}
        ranks = [rank_by_variable[x] for x in plain + others for _ in x.effect_names]
        self._order = np.argsort(ranks, kind="stable")

    def compute_sums(self, data: Dataset, X: Any) -> tuple[Any, ...]:
        """The row count, the total weight and each part's sums, for the rows read from ``X``."""
        sums: list[Any] = [0.0] * len(self._parts)
        for start in range(0, data.n_rows, _BLOCK_ROWS):
            block = _Block(self._function, data.take(slice(start, start + _BLOCK_ROWS)), X)
            with np.errstate(invalid="ignore", over="ignore"):  # such effects are NaN
                for index, part in enumerate(self._parts):
                    sums[index] += part.compute_sums(block)
        return data.n_rows, data.total_weight if data.n_rows else 0.0, *sums

    def compute_estimates(self, inference: Inference, sums: Sequence[Any]) -> tuple[Array, Array]:
        """The effects and their standard errors, with a column for each target.

        An effect is NaN if the data do not determine it, or if its derivative is zero by
        construction or not finite.
        """
        _, total_weight, *parts = sums
        with np.errstate(invalid="ignore"):
            effects = np.vstack(
                [
                    x.create_effects(y / total_weight)
                    for x, y in zip(self._parts, parts, strict=True)
                ]
            )[self._order]
        is_defined = np.isfinite(effects).all(axis=1) & effects.any(axis=1)
        effects[~is_defined] = 0
        gradients, values = effects[:, :-1], effects[:, -1:]
        if self._function.is_linear:
            values = values + matmul(gradients[:, :-1], inference.coef)
        stderr, violations = inference.compute_combination_stderr(gradients)
        is_defined &= violations <= _MAX_VIOLATION
        values[~is_defined] = stderr[~is_defined] = np.nan
        return values, stderr
