"""A report as Markdown, with the pipe tables of GitHub, Jupyter and Pandoc."""

import re
from collections.abc import Iterable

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
from fastreg._reporting.formats.text import measure_width, pad_cells

# Brackets stay as they are, because some dialects read \[ as mathematics. Escaping what follows
# them prevents a link.
_SPECIAL_CHARACTERS = re.compile(
    r"""[\\`*_|$~^@{#]
    | (?<=\])[(:]
    | \[(?=\^)  # GitHub reads a footnote even if the caret is escaped
    | :(?=//) | (?<=www)\.  # automatic links
    | -(?=-)  # dashes
    """,
    re.VERBOSE,
)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?= |$)")


def render_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map(_render_block, blocks))) + "\n"


def _escape(text: str) -> str:
    return _SPECIAL_CHARACTERS.sub(r"\\\g<0>", make_printable(text)).translate(_ENTITIES)


def _render_block(block: Block) -> str:
    match block:
        case Heading(text):
            return text and f"**{_escape(text)}**"
        case Fields(values):
            return "\n".join(f"- {_escape(label)}: {_escape(x)}" for label, x in values.items())
        case Notes(lines):
            return "\n\n".join(_LIST_MARKER.sub(r"\1\\\2", _escape(line)) for line in lines)
        case Grid():
            return _render_grid(block)


def _render_grid(grid: Grid) -> str:
    header = grid.header or ["Statistic", "Value"]  # a pipe table requires a header
    columns = []
    for index, cells in enumerate(zip(header, *grid.rows, strict=True)):
        name, *values = pad_cells([*map(_render_cell, cells), "---"], is_left_aligned=not index)
        dashes = "-" * (measure_width(name) - 1)
        columns.append([name, f"{dashes}:" if index else f":{dashes}", *values[:-1]])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def _render_cell(cell: Cell) -> str:
    # "<0.0001" cannot start a tag.
    return cell.text + _escape(cell.suffix) if isinstance(cell, Number) else _escape(cell)
