"""The parts of a report, independent of the output format. Their strings are not yet escaped."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

_MAX_LISTED_NAMES = 10


class Number(NamedTuple):
    """A formatted number. Its suffix, stars or a closing parenthesis, is right of the alignment."""

    text: str
    suffix: str = ""


type Cell = str | Number
type Row = Sequence[Cell]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Fields:
    """Labeled lines of text."""

    values: dict[str, str]


@dataclass(frozen=True)
class Grid:
    """A table whose first column labels the rows. Horizontal rules separate its groups of rows."""

    header: Row
    """Empty for a table without a header."""
    groups: Sequence[Sequence[Row]]

    @property
    def rows(self) -> list[Row]:
        return list(chain.from_iterable(self.groups))

    @property
    def column_count(self) -> int:
        return len(self.header or self.groups[0][0])

    @property
    def has_suffixes(self) -> bool:
        return any(isinstance(cell, Number) and cell.suffix for row in self.rows for cell in row)


@dataclass(frozen=True)
class Notes:
    lines: Sequence[str]
    hint: str = ""
    """A last line about the Python interface, which LaTeX and Markdown omit."""


type Block = Heading | Fields | Grid | Notes


def make_printable(text: str) -> str:
    """Quote text that has control characters or outer spaces, as Python does."""
    return text if text.isprintable() and text == text.strip() else repr(text)


def join_names(names: list[str]) -> str:
    if len(names) <= _MAX_LISTED_NAMES:
        return ", ".join(names)
    return f"{', '.join(names[:_MAX_LISTED_NAMES])} and {len(names) - _MAX_LISTED_NAMES:,} more"
