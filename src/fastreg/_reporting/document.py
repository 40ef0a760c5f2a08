"""The output formats that every report has."""

from collections.abc import Iterable

from fastreg._reporting.blocks import Block
from fastreg._reporting.formats.html import render_html
from fastreg._reporting.formats.latex import render_latex
from fastreg._reporting.formats.markdown import render_markdown
from fastreg._reporting.formats.text import render_text


class Document:
    """A report that prints as text, and shows as tables in a notebook."""

    def _create_blocks(self) -> Iterable[Block]:
        raise NotImplementedError

    def to_html(self) -> str:
        """The report as an HTML fragment."""
        return render_html(self._create_blocks())

    def to_latex(self) -> str:
        """The report as a LaTeX fragment that needs no package."""
        return render_latex(self._create_blocks())

    def to_markdown(self) -> str:
        """The report as Markdown with pipe tables."""
        return render_markdown(self._create_blocks())

    def __repr__(self) -> str:
        return render_text(self._create_blocks())

    def _repr_html_(self) -> str:
        return self.to_html()
