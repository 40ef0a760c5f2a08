"""A report as plain text for a fixed-width font."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

from fastreg._reporting.blocks import (
    Block,
    Cell,
    Fields,
    Grid,
    Heading,
    Notes,
    Number,
    make_printable,
)

_LINE_WIDTH = 100
_INTEGER_PART = re.compile(r"[(<-]*(?:[\d,]+|nan|inf)")


def render_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map(_render_block, blocks)))


def _render_block(block: Block) -> str:
    match block:
        case Heading(text):
            return make_printable(text)
        case Fields(values):
            width = max(map(len, values), default=0) + 2
            return "\n".join(
                textwrap.fill(
                    make_printable(text),
                    _LINE_WIDTH,
                    initial_indent=f"{label}:".ljust(width),
                    subsequent_indent=" " * width,
                    break_long_words=False,
                    break_on_hyphens=False,
                )
                for label, text in values.items()
            )
        case Notes(lines, hint):
            return "\n".join(map(make_printable, filter(None, [*lines, hint])))
        case Grid():
            return _render_grid(block)


def _render_grid(grid: Grid) -> str:
    rows = [grid.header, *grid.rows] if grid.header else grid.rows
    labels, *columns = map(_align_decimal_points, zip(*rows, strict=True))
    padded = [pad_cells(labels, is_left_aligned=True), *map(pad_cells, columns)]
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    if len(grid.groups) > 1:
        rule, end = "-" * max(map(measure_width, lines)), len(lines)
        for group in reversed(grid.groups):
            end -= len(group)
            lines.insert(end, rule)
    return "\n".join(lines)


def _align_decimal_points(cells: Sequence[Cell]) -> list[str]:
    """Pad numbers on the right, so that aligning the cells right aligns their decimal points."""
    tail_widths = {
        index: len(cell.text) - match.end() + len(cell.suffix)
        for index, cell in enumerate(cells)
        if isinstance(cell, Number) and (match := _INTEGER_PART.match(cell.text))
        if not match[0].endswith(("nan", "inf"))
    }
    width = max(tail_widths.values(), default=0)
    return [
        "".join(cell) + " " * (width - tail_widths.get(index, width))
        if isinstance(cell, Number)
        else make_printable(cell)
        for index, cell in enumerate(cells)
    ]


def pad_cells(cells: Sequence[str], is_left_aligned: bool = False) -> list[str]:
    """Pad a column's cells to one width."""
    widths = list(map(measure_width, cells))
    column_width = max(widths)
    paddings = (" " * (column_width - width) for width in widths)
    return [
        cell + padding if is_left_aligned else padding + cell
        for cell, padding in zip(cells, paddings, strict=True)
    ]


def measure_width(text: str) -> int:
    """The terminal columns that ``text`` occupies: two for a CJK character, none for an accent."""
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
        if not unicodedata.combining(character)
    )
