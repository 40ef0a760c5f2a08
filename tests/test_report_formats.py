"""Numbers and users' names in text, HTML, LaTeX and Markdown."""

import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fastreg as fr
from fastreg._reporting.formats.text import measure_width

ESCAPED_NAMES = [
    # name, LaTeX, Markdown
    ("<script>", r"\textless{}script\textgreater{}", "&lt;script&gt;"),
    ("a_b", r"a\_b", r"a\_b"),
    ("50%", r"50\%", "50%"),
    ("a|b", r"a\textbar{}b", r"a\|b"),
    ("$x$", r"\$x\$", r"\$x\$"),
    ("*", "{*{}}", r"\*"),
    (r"\input{a}", r"\textbackslash{}input\{a\}", r"\\input\{a}"),
    ("[a](b)", "{[{}}a](b)", r"[a]\(b)"),
    ("R&D #1", r"R\&D \#1", r"R&amp;D \#1"),
    ("x^2", r"x\textasciicircum{}2", r"x\^2"),
    ("[^1]", r"{[{}}\textasciicircum{}1]", r"\[\^1]"),
    ("a--b", "a{-{}}-b", r"a\--b"),
    ("a\nb", r"\textquotesingle{}a\textbackslash{}nb\textquotesingle{}", r"'a\\nb'"),
    ("größe", "größe", "größe"),
    ("β", r"\ensuremath{\beta}", "β"),
    ("北", r"\fastregchar{北}{5317}", "北"),
    ("http://a.b", "http://a.b", r"http\://a.b"),
]
NAMES = [name for name, _, _ in ESCAPED_NAMES]


class HTMLContents(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def format_cells(**columns):
    row_count = len(next(iter(columns.values())))
    table = fr.Table("", list("abcdefgh"[:row_count]), columns)
    return [line.split()[1:] for line in str(table).splitlines()[1:]]


@pytest.mark.parametrize(("name", "latex", "markdown"), ESCAPED_NAMES)
def test_name_is_escaped_in_every_position(name, latex, markdown):
    table = fr.Table(name, [name], {name: [name]}, [name])
    assert table.to_latex().count(latex) == 5
    assert table.to_markdown().count(markdown) == 5
    assert (
        HTMLContents(table.to_html()).texts.count(name if name.isprintable() else repr(name)) == 5
    )


def test_names_do_not_change_the_structure_of_reports(rng):
    X = pd.DataFrame(rng.normal(size=(60, len(NAMES))), columns=NAMES)
    X["<i>"] = np.resize(["<b>&", "z|z"], 60)
    model = fr.LinearRegression().fit(X, pd.Series(rng.normal(size=60), name="<u>|&"))
    for report in model.summary(), fr.compare_models({"<s>|&": model, "[%": model}):
        assert not HTMLContents(report.to_html()).tags & {"script", "i", "b", "u", "s"}
        assert report.to_html().isascii()
        for tabular in re.findall(r"\{tabular\}\{(\w+)\}(.*?)\\end", report.to_latex(), re.DOTALL):
            rows = [line for line in tabular[1].splitlines() if line.endswith(r"\\")]
            assert {len(re.findall(r"(?<!\\)&", row)) for row in rows} == {len(tabular[0]) - 1}
        tables = [x for x in report.to_markdown().split("\n\n") if x.startswith("|")]
        assert tables
        for table in tables:
            assert len({len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}) == 1


def test_latex_defines_its_character_command_only_if_used():
    assert "providecommand" in fr.Table("", ["北"], {"a": [1]}).to_latex()
    assert "providecommand" not in fr.Table("", ["é"], {"a": [1]}).to_latex()


def test_latex_typesets_numbers_as_mathematics():
    latex = fr.Table(
        "", "abc", {"a": [-1.5e-9, 12345, np.inf], "pvalue": [0.0, 1.0, np.nan]}
    ).to_latex()
    assert r"a & $-1.50\times10^{-9}$ & ${<}0.0001$ \\" in latex
    assert r"b & $12{,}345$ & $1.0000$ \\" in latex
    assert r"c & $\infty$ & $\mathrm{nan}$ \\" in latex


@pytest.mark.parametrize("note", ["1. a", "- a", "+ a", "2) a"])
def test_markdown_note_does_not_start_a_list(note):
    escaped = fr.Table("", ["a"], {"b": [1]}, [note]).to_markdown().splitlines()[-1]
    assert re.match(r"\d*\\", escaped)
    assert escaped.replace("\\", "") == note


def test_text_aligns_wide_characters():
    assert [measure_width(text) for text in ("北京", "e\u0301", "ab")] == [4, 1, 2]
    lines = str(fr.Table("", ["北京", "abcd"], {"n": [1, 2]})).splitlines()
    assert lines[1:] == ["北京  1", "abcd  2"]


def test_estimates_errors_and_bounds_share_decimals():
    cells = format_cells(coef=[12.5, -0.25], stderr=[1.0, 0.0123], lower=[10.0, -0.3])
    assert cells == [["12.5000", "1.0000", "10.0000"], ["-0.2500", "0.0123", "-0.3000"]]


def test_small_and_large_values_keep_their_digits():
    cells = format_cells(coef=[1.234e-9, 1e6, 3e200, -0.0])
    assert cells == [["1.23e-09"], ["1000000.00"], ["3.00e+200"], ["0.00"]]


def test_decimal_points_align_and_values_are_accurate(rng):
    for _ in range(50):
        values = rng.normal(size=6) * 10.0 ** rng.integers(-12, 12, 6)
        lines = str(fr.Table("", "abcdef", {"coef": values})).splitlines()[1:]
        assert len({line.index(".") for line in lines}) == 1
        assert [float(line.split()[1]) for line in lines] == pytest.approx(values, rel=5e-3, abs=0)


def test_columns_are_formatted_by_name():
    cells = format_cells(df=[1.0, 2000.0], F=[3.14159, 12.0], pvalue=[0.05, 1e-9])
    assert cells == [["1", "3.14", "0.0500"], ["2,000", "12.00", "<0.0001"]]


def test_blank_cell_is_nan_in_arrays_and_frames():
    table = fr.Table("", ["a", "b"], {"F": [None, 2.0]}, index_name="model")
    assert str(table).splitlines()[1] == "a"
    assert_array_equal(table["F"], [np.nan, 2])
    assert table.to_frame().index.name == "model"
    assert_array_equal(table.to_frame()["F"], [np.nan, 2])
