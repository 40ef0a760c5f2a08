"""A table of results with named rows and columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._reporting.blocks import Block, Cell, Grid, Heading, Notes
from fastreg._reporting.document import Document
from fastreg._reporting.number_format import format_columns
from fastreg._runtime.types import Array


@dataclass(frozen=True, eq=False, repr=False)
class Table(Document):
    """A table of results. It prints as text, and ``table[name]`` is a column as an array.

    Attributes
    ----------
    title : str
        What the table shows.
    index : sequence of str
        The name of each row.
    columns : dict
        Each column's values, by name. None is a blank cell.
    notes : sequence of str
        Caveats on the values.
    index_name : str
        What the rows are.
    """

    title: str
    index: Sequence[str]
    columns: Mapping[str, Any]
    notes: Sequence[str] = ()
    index_name: str = "term"

    def __getitem__(self, name: str) -> Array:
        """A blank cell is NaN."""
        values = self.columns[name]
        if isinstance(values, np.ndarray) and values.dtype != object:
            return values
        return np.array([np.nan if value is None else value for value in values])

    def to_frame(self) -> Any:
        """The table as a pandas frame."""
        import pandas as pd  # not a dependency of anything else

        index = pd.Index(list(self.index), name=self.index_name)
        return pd.DataFrame({name: self[name] for name in self.columns}, index=index)

    def _create_blocks(self) -> list[Block]:
        grid = Grid(["", *self.columns], [format_rows(self.index, self.columns)])
        return [Heading(self.title), grid, Notes(self.notes)]


def format_rows(names: Iterable[str], columns: Mapping[str, Any]) -> list[list[Cell]]:
    return [list(row) for row in zip(map(str, names), *format_columns(columns), strict=True)]
