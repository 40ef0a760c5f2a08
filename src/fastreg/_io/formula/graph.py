"""A formula's numeric factors as graphs of elementwise operations, given what they have learned."""

import math
from collections.abc import Mapping
from functools import reduce
from itertools import accumulate
from operator import mul

import numpy as np

from fastreg._design.basis.splines import create_clamped_splines, create_natural_splines
from fastreg._design.expression import Node, to_node
from fastreg._io.formula.expressions import Expression, count_quantile_knots

type Parameters = tuple[float, ...]
"""For ``center`` the mean; for ``scale`` also the standard deviation; for a spline its knots,
boundary included; for ``poly`` the row count, then its Jacobi diagonal and subdiagonal."""

_MAX_MULTIPLIED_POWER = 8


def count_columns(factor: Expression) -> int:
    """The width of a numeric factor."""
    if factor.operator == "poly":
        return factor.options["degree"]
    if factor.operator in ("bs", "ns"):
        options = factor.options
        return count_quantile_knots(factor) + len(options["knots"]) + options.get("degree", 1)
    return 1


def count_parameters(call: Expression) -> int:
    if call.operator in ("bs", "ns"):
        return count_quantile_knots(call) + len(call.options["knots"]) + 2
    return {"center": 1, "scale": 2, "poly": 1 + 2 * count_columns(call)}[call.operator]


def create_columns(factor: Expression, parameters: Mapping[Expression, Parameters]) -> list[Node]:
    """A node for each column. An input's key is a variable's name, and None or the text to test."""
    operator = factor.operator
    if operator == "variable":
        return [Node("input", (), (factor.value, None))]
    if operator == "is_level":
        return [Node("input", (), (factor.arguments[0].value, factor.value))]
    if operator == "constant":
        return [to_node(factor.value)]
    arguments = tuple(create_columns(argument, parameters)[0] for argument in factor.arguments)
    x = arguments[0]
    match operator:
        case "offset":
            return [x]
        case "center":
            return [x - parameters[factor][0]]
        case "scale":
            return [(x - parameters[factor][0]) / parameters[factor][1]]
        case "poly" if factor.options["raw"]:
            return list(accumulate([x] * count_columns(factor), mul))
        case "poly":
            return _create_orthonormal_polynomials(x, parameters[factor])
        case "bs" | "ns":
            return _create_splines(x, factor, parameters.get(factor))
        case "power" if arguments[1].value in range(1, _MAX_MULTIPLIED_POWER + 1):
            return [reduce(mul, [x] * int(arguments[1].value))]
    return [Node(operator, arguments)]


def _create_orthonormal_polynomials(x: Node, parameters: Parameters) -> list[Node]:
    degree = len(parameters) // 2
    alphas, betas = parameters[1 : 1 + degree], parameters[1 + degree :]
    columns = [to_node(1 / math.sqrt(parameters[0]))]
    for k in range(degree):
        column = (x - alphas[k]) * columns[k]
        if k:
            column -= columns[k - 1] * betas[k - 1]
        columns.append(column * (1 / betas[k]))
    return columns[1:]


def _create_splines(x: Node, call: Expression, learned: Parameters | None) -> list[Node]:
    options = call.options
    knots = np.array(learned or (options["lower_bound"], *options["knots"], options["upper_bound"]))
    if not (knots[0] < knots[1] and knots[-2] < knots[-1]):
        raise ValueError(
            f"{call.text or call.operator} needs its knots {knots[1:-1].tolist()} strictly inside "
            f"its range, which is {knots[0]} to {knots[-1]}. Use fewer knots, or other bounds."
        )
    if call.operator == "bs":
        splines = create_clamped_splines(knots, options["degree"])
    else:
        splines = create_natural_splines(knots)
    return splines.create_nodes(x)
