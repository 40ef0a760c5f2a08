"""A report as a LaTeX fragment that needs no package."""

import re
import unicodedata
from collections.abc import Iterable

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

_GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma "
    "sigma tau upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_MATH_COMMANDS = dict(zip("αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK_NAMES.split(), strict=True))
_MATH_COMMANDS |= {"≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty", "~": "sim"}
_REPLACEMENTS = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    **{character: rf"\ensuremath{{\{name}}}" for character, name in _MATH_COMMANDS.items()},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "−": r"\ensuremath{-}",
}
# Braces prevent the ligatures -- and ,, and stop the previous row's \\ from reading [ or *.
_BRACED_CHARACTERS = re.compile(r"^[\[*]|-(?=-)|,(?=,)")
_LAST_LATIN_CHARACTER = "\xff"
_CHARACTER_COMMAND = r"\fastregchar"
# pdfLaTeX stops at a character that no loaded font encoding declares. This prints its code point.
_CHARACTER_DEFINITION = (
    rf"\providecommand{{{_CHARACTER_COMMAND}}}[2]{{\ifdefined\Umathchar#1\else"
    r"\ifcsname u8:\detokenize{#1}\endcsname#1\else[U+#2]\fi\fi}"
)
_RULE = r"\noalign{\smallskip}\hline\noalign{\smallskip}"
_EXPONENT = re.compile(r"e\+?(-?)0*(\d+)")


def render_latex(blocks: Iterable[Block]) -> str:
    body = "\n\\par\\medskip\n".join(filter(None, map(_render_block, blocks))) + "\n\\par\n"
    return f"{_CHARACTER_DEFINITION}\n{body}" if _CHARACTER_COMMAND in body else body


def _escape(text: str) -> str:
    characters = unicodedata.normalize("NFC", make_printable(text))
    escaped = "".join(map(_escape_character, characters))
    return _BRACED_CHARACTERS.sub(r"{\g<0>{}}", escaped)


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS or character <= _LAST_LATIN_CHARACTER:
        return _REPLACEMENTS.get(character, character)
    return f"{_CHARACTER_COMMAND}{{{character}}}{{{ord(character):04X}}}"


def _render_block(block: Block) -> str:
    match block:
        case Heading(text):
            return text and rf"\noindent\textbf{{{_escape(text)}}}"
        case Fields(values):
            return _render_lines(f"{_escape(label)}: {_escape(x)}" for label, x in values.items())
        case Notes(lines):
            return f"{{\\footnotesize\n{_render_lines(map(_escape, lines))}\\par}}" if lines else ""
        case Grid():
            return _render_grid(block)


def _render_lines(lines: Iterable[str]) -> str:
    return "\\par\n".join(rf"\noindent {line}" for line in lines)


def _render_grid(grid: Grid) -> str:
    lines = [rf"\noindent\begin{{tabular}}{{l{'r' * (grid.column_count - 1)}}}", _RULE]
    if grid.header:
        lines += [_render_row(grid.header), _RULE]
    for group in grid.groups:
        lines += [*map(_render_row, group), _RULE]
    return "\n".join([*lines, r"\end{tabular}"])


def _render_row(row: Row) -> str:
    return " & ".join(map(_render_cell, row)) + r" \\"


def _render_cell(cell: Cell) -> str:
    if not isinstance(cell, Number):
        return _escape(cell)
    text = _EXPONENT.sub(r"\\times10^{\1\2}", cell.text).replace(",", "{,}")
    text = text.replace("nan", r"\mathrm{nan}").replace("inf", r"\infty").replace("<", "{<}")
    suffix = f"^{{{cell.suffix}}}" if cell.suffix.startswith("*") else cell.suffix
    return rf"${text}$\rlap{{${suffix}$}}" if suffix else f"${text}$"
