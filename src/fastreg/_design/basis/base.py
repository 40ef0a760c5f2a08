"""The contract of a basis, and the design that expands its source's columns as they are read."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Self

import numpy as np

from fastreg._design.base import Design
from fastreg._design.subsets import BlockDesign
from fastreg._kernels.rows import Rows
from fastreg._runtime.types import EPS, Array, RowIndexer


class Basis(ABC):
    """Functions of a row's numeric columns."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of functions."""

    @property
    @abstractmethod
    def row_work(self) -> float:
        """The work of evaluating them all on one row, in the thread pool's units."""

    @abstractmethod
    def create_rows(self, source: Rows) -> Rows:
        """The functions' values on the rows of ``source``."""

    @abstractmethod
    def get_names(self, inputs: list[str]) -> list[str]:
        """Each function's name, from those of the numeric columns."""

    @abstractmethod
    def check_same_span(self, other: Self) -> None:
        """Raise ValueError unless the two bases span the same functions."""

    def compute_precision(self, input_precision: Array) -> float | Array:
        """The relative rounding error of the functions' values."""
        return 8 * EPS

    def merge(self, fraction: float, other: Self) -> Self:
        """The basis for the rows of both, of whose total weight this one has ``fraction``."""
        return self


class BasisDesign(BlockDesign):
    def __init__(self, source: Design, basis: Basis) -> None:
        self.source, self.basis = source, basis
        self.shape = (source.shape[0], basis.size)
        self.precision = basis.compute_precision(np.full(source.shape[1], source.precision))

    @cached_property
    def rows(self) -> Rows:
        return self.basis.create_rows(self.source.rows)

    @property
    def row_work(self) -> float:
        return self.source.row_work + self.basis.row_work

    def take(self, indexer: RowIndexer) -> Design:
        return BasisDesign(self.source.take(indexer), self.basis)
