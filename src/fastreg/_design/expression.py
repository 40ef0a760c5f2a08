"""Columns that are elementwise functions of other columns, computed as they are read."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._design.subsets import BlockDesign
from fastreg._kernels.expression import OPERATORS, ExpressionRows
from fastreg._kernels.rows import Rows
from fastreg._runtime.threads import READ_COST
from fastreg._runtime.types import Array, RowIndexer

_OPCODES = {name: opcode for opcode, name in enumerate(OPERATORS)}
_ARITHMETIC = ("constant", "add", "subtract", "multiply")
_ARITHMETIC_WORK, _FUNCTION_WORK = 4, 100


@dataclass(frozen=True, eq=False)
class Node:
    """One operation in a graph. Nodes compare by identity, and a shared one is computed once."""

    operator: str
    """"input", or one of the kernel's ``OPERATORS``."""
    arguments: tuple[Node, ...] = ()
    value: Any = None
    """An input's key, a constant, or the ``PiecewisePolynomial`` of "piecewise"."""

    def __add__(self, other: Node | float) -> Node:
        return Node("add", (self, to_node(other)))

    def __sub__(self, other: Node | float) -> Node:
        return Node("subtract", (self, to_node(other)))

    def __mul__(self, other: Node | float) -> Node:
        return Node("multiply", (self, to_node(other)))

    def __truediv__(self, other: Node | float) -> Node:
        return Node("divide", (self, to_node(other)))


def to_node(value: Node | float) -> Node:
    return value if isinstance(value, Node) else Node("constant", (), float(value))


def sort_nodes(outputs: Sequence[Node]) -> Iterator[Node]:
    """Each node of the graph once, after its arguments."""
    visited: set[Node] = set()
    stack = list(reversed(outputs))
    while stack:
        if pending := [x for x in stack[-1].arguments if x not in visited]:
            stack += pending
        elif (node := stack.pop()) not in visited:
            visited.add(node)
            yield node


class Program:
    """A graph as the steps of ``ExpressionRows``. ``inputs`` has the key of each source column."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        nodes = list(sort_nodes(outputs))
        self.inputs = tuple(dict.fromkeys(x.value for x in nodes if x.operator == "input"))
        registers: dict[Hashable, int] = {key: index for index, key in enumerate(self.inputs)}
        steps: list[tuple[int, ...]] = []
        constants: list[float] = []

        def add_step(key: Hashable, operator: str, a: int, b: int, data: Any, size: int) -> None:
            registers[key] = len(self.inputs) + len(steps)
            steps.append((_OPCODES[operator], a, b, len(constants), size))
            constants.extend(data)

        for node in nodes:
            a, b, *_ = [registers[x] for x in node.arguments] * 2 or (0, 0)
            if node.operator == "input":
                registers[node] = registers[node.value]
            elif node.operator == "piecewise":
                breaks = node.value.breaks
                if (key := (a, id(breaks))) not in registers:
                    add_step(key, "interval", a, a, breaks.tolist(), len(breaks))
                table = np.column_stack([node.value.origins, node.value.coefficients])
                add_step(node, "piecewise", a, registers[key], table.flat, table.shape[1])
            else:
                add_step(node, node.operator, a, b, [] if node.arguments else [node.value], 0)
        self.steps = np.array(steps, np.intp).reshape(-1, 5)
        self.constants = np.array(constants, np.float64)
        self.outputs = np.array([registers[node] for node in outputs], np.intp)
        self.row_work = sum(
            _ARITHMETIC_WORK if OPERATORS[step[0]] in _ARITHMETIC else _FUNCTION_WORK
            for step in steps
        )


class ExpressionDesign(BlockDesign):
    """The outputs of a program. ``source`` has a column for each of its inputs."""

    def __init__(self, source: Design, program: Program) -> None:
        self.source, self.program = source, program
        self.shape = (source.shape[0], len(program.outputs))

    @property
    def rows(self) -> Rows:
        program = self.program
        return ExpressionRows(self.source.rows, program.steps, program.constants, program.outputs)

    @property
    def row_work(self) -> float:
        return self.source.row_work + self.program.row_work + READ_COST * self.shape[1]

    def take(self, indexer: RowIndexer) -> Design:
        return ExpressionDesign(self.source.take(indexer), self.program)

    def find_non_finite(self) -> tuple[Array, Array, Array]:
        """NaN stands for a missing input. Any other failure, such as log(−1), is infinity."""
        rows, columns, _ = super().find_non_finite()
        is_missing = np.isnan(self.source.take(rows).to_dense()).any(axis=1) if rows.size else rows
        return rows, columns, np.where(is_missing, np.nan, np.inf)
