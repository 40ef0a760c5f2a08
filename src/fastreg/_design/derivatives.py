"""Symbolic derivatives of expression graphs."""

import math
from collections.abc import Hashable

from fastreg._design.expression import Node, sort_nodes, to_node

_ZERO, _ONE = to_node(0), to_node(1)
STEP_OPERATORS = ("less", "less_equal", "equal", "not_equal", "and", "or", "floor_divide")


class Differentiator:
    """Maps a node to its derivative in the input ``key``. That of a step function is zero."""

    def __init__(self, key: Hashable) -> None:
        self._key = key
        self._derivatives: dict[Node, Node] = {}

    def __call__(self, output: Node) -> Node:
        for node in sort_nodes([output]):
            if node not in self._derivatives:
                self._derivatives[node] = self._differentiate(node)
        return self._derivatives[output]

    def _differentiate(self, node: Node) -> Node:
        if node.operator == "input":
            return _ONE if node.value == self._key else _ZERO
        total = _ZERO
        for index, argument in enumerate(node.arguments):
            # Zero terms are skipped, since their other factor may be infinite.
            inner = self._derivatives[argument]
            if inner is not _ZERO and node.operator not in STEP_OPERATORS:
                term = _create_partial_derivative(node, index) * inner
                total = term if total is _ZERO else total + term
        return total


def _create_partial_derivative(node: Node, index: int) -> Node:
    """The derivative of ``node`` in its argument number ``index``."""
    a, b = node.arguments[0], node.arguments[-1]
    match node.operator, index:
        case ("add", _) | ("subtract" | "modulo", 0):
            return _ONE
        case "subtract", 1:
            return to_node(-1)
        case "modulo", 1:
            return Node("floor_divide", (a, b)) * -1
        case "multiply", _:
            return node.arguments[1 - index]
        case "divide", _:
            return node / b * -1 if index else _ONE / b
        case "power", _:
            return node * Node("log", (a,)) if index else b * Node("power", (a, b - 1))
        case "log" | "log2" | "log10", _:
            return to_node(getattr(math, node.operator)(math.e)) / a
        case "log1p", _:
            return _ONE / (a + 1)
        case "exp", _:
            return node
        case "sqrt", _:
            return to_node(0.5) / node
        case "abs", _:
            return Node("less", (_ZERO, a)) - Node("less", (a, _ZERO))
        case "sin", _:
            return Node("cos", (a,))
        case "cos", _:
            return Node("sin", (a,)) * -1
        case "piecewise", _:
            return Node("piecewise", (a,), node.value.differentiate())
    raise NotImplementedError(f"The operator {node.operator!r} has no derivative.")
