"""B-spline bases, as one polynomial for each interval between knots."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fastreg._design.basis.base import Basis
from fastreg._design.expression import Node, Program
from fastreg._kernels.expression import ExpressionRows
from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array


@dataclass(frozen=True, eq=False)
class PiecewisePolynomial:
    """Functions of one variable. Piece i covers the x that have i breaks at or below them."""

    breaks: Array
    origins: Array
    """One for each piece."""
    coefficients: Array
    """Of ascending powers of x − origin: pieces × powers, with an axis of functions before them
    if there are several."""

    def differentiate(self) -> PiecewisePolynomial:
        powers = np.arange(self.coefficients.shape[-1])
        return replace(self, coefficients=np.roll(self.coefficients * powers, -1, axis=-1))

    def split(self) -> list[PiecewisePolynomial]:
        """Each function alone. They share ``breaks``."""
        return [replace(self, coefficients=function) for function in self.coefficients]

    def create_nodes(self, x: Node) -> list[Node]:
        return [Node("piecewise", (x,), function) for function in self.split()]


def create_b_splines(
    knots: Array, degree: int, extrapolates_linearly: bool = False
) -> PiecewisePolynomial:
    """The ``len(knots) − degree − 1`` B-splines on a full, sorted knot vector.

    Outside the range where they sum to 1, they continue as polynomials, or as straight lines.
    """
    from scipy.interpolate import BSpline

    size = len(knots) - degree - 1
    splines, breaks = BSpline(knots, np.eye(size), degree), np.unique(knots[degree : size + 1])
    origins = np.append(breaks[0], breaks)
    terms = [splines(origins, power).T / math.factorial(power) for power in range(degree + 1)]
    coefficients = np.stack(terms, axis=-1)
    if extrapolates_linearly:
        coefficients[:, [0, -1], 2:] = 0
    return PiecewisePolynomial(breaks, origins, coefficients)


def create_clamped_splines(knots: Array, degree: int) -> PiecewisePolynomial:
    """R's ``bs``, without an intercept. The first and last of ``knots`` are the boundary."""
    splines = create_b_splines(np.pad(knots, degree, "edge"), degree)
    return replace(splines, coefficients=splines.coefficients[1:])


def create_natural_splines(knots: Array) -> PiecewisePolynomial:
    """R's ``ns``: the cubic ``bs`` whose second derivative is zero from the boundary outward."""
    splines = create_clamped_splines(knots, 3)
    null_space = np.linalg.qr(splines.coefficients[:, [0, -1], 2], "complete").Q[:, 2:]
    coefficients = np.tensordot(null_space, splines.coefficients, (0, 0))
    coefficients[:, [0, -1], 2:] = 0
    return replace(splines, coefficients=coefficients)


@dataclass(frozen=True, eq=False)
class SplineExpansion(Basis):
    """``create_clamped_splines`` of each column."""

    knots: Array
    """A row for each column."""
    degree: int

    @property
    def size(self) -> int:
        return len(self.knots) * (self.knots.shape[1] - 2 + self.degree)

    @cached_property
    def _program(self) -> Program:
        splines = (create_clamped_splines(knots, self.degree) for knots in self.knots)
        nodes = (x.create_nodes(Node("input", (), index)) for index, x in enumerate(splines))
        return Program([node for column in nodes for node in column])

    @property
    def row_work(self) -> float:
        return self._program.row_work

    def create_rows(self, source: Rows) -> Rows:
        program = self._program
        if source.n_columns != len(program.inputs):
            raise ValueError(f"X has {source.n_columns} columns, but {len(self.knots)} have knots.")
        return ExpressionRows(source, program.steps, program.constants, program.outputs)

    def get_names(self, inputs: list[str]) -> list[str]:
        numbers = range(1, self.size // len(self.knots) + 1)
        return [f"bs({name})[{number}]" for name in inputs for number in numbers]

    def check_same_span(self, other: Self) -> None:
        if self.degree != other.degree or not np.array_equal(self.knots, other.knots):
            raise ValueError("The spline bases have different knots or degrees.")
