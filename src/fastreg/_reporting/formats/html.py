"""A report as an HTML fragment. Styles are inline, since notebooks remove style sheets."""

from collections.abc import Iterable
from html import escape

from fastreg._reporting.blocks import (
    Block,
    Cell,
    Fields,
    Grid,
    Heading,
    Notes,
    Number,
    Row,
    make_printable,
)

_TABLE_STYLE = (
    "border-collapse: collapse; margin: 0.8em 0; border-top: 2px solid; border-bottom: 2px solid; "
    "text-align: right; white-space: pre; font-variant-numeric: tabular-nums"
)
_LABEL_STYLE = "text-align: left; font-weight: normal"
_SUFFIX_STYLE = "display: inline-block; width: 3ch; text-align: left"


def render_html(blocks: Iterable[Block]) -> str:
    # The classes stop notebooks from reading dollar signs in names as mathematics.
    body = "\n".join(filter(None, map(_render_block, blocks)))
    return f'<div class="tex2jax_ignore mathjax_ignore">\n{body}\n</div>'


def _escape(text: str) -> str:
    """ASCII only, so that the fragment does not depend on the encoding that a page declares."""
    return escape(make_printable(text)).encode("ascii", "xmlcharrefreplace").decode()


def _render_block(block: Block) -> str:
    match block:
        case Heading(text):
            return text and f"<p><strong>{_escape(text)}</strong></p>"
        case Fields(values):
            lines = [f"{_escape(label)}: {_escape(text)}" for label, text in values.items()]
            return f"<p>{'<br>'.join(lines)}</p>" if lines else ""
        case Notes(notes, hint):
            text = "<br>".join(map(_escape, filter(None, [*notes, hint])))
            return text and f"<p><small>{text}</small></p>"
        case Grid():
            return _render_grid(block)


def _render_grid(grid: Grid) -> str:
    has_suffixes = grid.has_suffixes
    parts = [f'<table cellpadding="3" style="{_TABLE_STYLE}">']
    if grid.header:
        label = _render_cell(grid.header[0], False)
        names = (_render_cell(cell, has_suffixes) for cell in grid.header[1:])
        cells = "".join(f'<th scope="col" style="padding-left: 1.2em">{x}</th>' for x in names)
        parts.append(f'<thead><tr><th style="text-align: left">{label}</th>{cells}</tr></thead>')
    for group in grid.groups:
        parts.append('<tbody style="border-top: 1px solid">')
        parts += [_render_row(row, has_suffixes) for row in group]
        parts.append("</tbody>")
    return "\n".join([*parts, "</table>"])


def _render_row(row: Row, has_suffixes: bool) -> str:
    label = f'<th scope="row" style="{_LABEL_STYLE}">{_render_cell(row[0], False)}</th>'
    cells = (
        f'<td style="padding-left: 1.2em">{_render_cell(x, has_suffixes)}</td>' for x in row[1:]
    )
    return f"<tr>{label}{''.join(cells)}</tr>"


def _render_cell(cell: Cell, has_suffixes: bool) -> str:
    text, suffix = cell if isinstance(cell, Number) else (cell, "")
    if has_suffixes and text:
        return f'{_escape(text)}<span style="{_SUFFIX_STYLE}">{suffix}</span>'
    return _escape(text)
