"""The examples in the manual run and print what it shows, and its link targets exist."""

import re
from decimal import Decimal
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tools.update_examples import BLOCKS, run_examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = re.compile(r"(-?\d[\d,]*\.\d+(?:e[-+]\d+)?)")


def read_page(page):
    return page.read_text(encoding="utf-8")


def assert_same_output(actual, expected):
    """The same words, and the same decimal numbers to within one unit in the last digit."""
    actual, expected = (NUMBER.split(" ".join(text.split())) for text in (actual, expected))
    hint = "Run tools/update_examples.py on this page, and check its prose."
    assert actual[::2] == expected[::2], hint
    for texts in zip(actual[1::2], expected[1::2], strict=True):
        first, second = (Decimal(text.replace(",", "")) for text in texts)
        assert abs(first - second) <= Decimal(1).scaleb(second.as_tuple().exponent), hint


@pytest.mark.parametrize("stale", ["x 1.236 n 12", "x 1.234 n 13", "z 1.234 n 12", "x 1.234"])
def test_stale_output_is_detected(stale):
    assert_same_output("x  1.234\nn 12", "x 1.235 n 12")
    with pytest.raises(AssertionError):
        assert_same_output("x  1.234\nn 12", stale)


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCKS.search(read_page(page))], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    for example, output in run_examples(page):
        if example["output"] is not None:
            assert_same_output(output, example["output"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    prose = re.sub(r"`+[^`]*`+", "", read_page(page))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
