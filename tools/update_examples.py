"""Rewrite the ``output`` blocks of a page of the manual, and the pictures that its examples save.

Usage: python tools/update_examples.py docs/tutorial.md
"""

import io
import re
import shutil
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt

BLOCKS = re.compile(
    r"^```python\n(?P<code>.*?)^```(?:\n\n```output\n(?P<output>.*?)^```)?",
    re.MULTILINE | re.DOTALL,
)


def run_examples(page: Path) -> list[tuple[re.Match[str], str]]:
    """Each example of the page, with what it printed."""
    text, namespace, results = page.read_text("utf-8"), {"__name__": "__main__"}, []
    try:
        for example in BLOCKS.finditer(text):
            # Blank lines make a traceback point at the line of the page.
            padding = "\n" * text.count("\n", 0, example.start("code"))
            with redirect_stdout(io.StringIO()) as output:
                exec(compile(padding + example["code"], str(page), "exec"), namespace)
            results.append((example, output.getvalue()))
    finally:
        plt.close("all")
    return results


def update_page(page: Path) -> None:
    text = page.read_text("utf-8")
    with TemporaryDirectory() as directory, chdir(directory):
        results = run_examples(page)
        for picture in Path().glob("*.png"):
            if f"(images/{picture.name})" in text:
                shutil.copy(picture, page.parent / "images")
    for example, output in reversed(results):
        if example["output"] is not None:
            start, stop = example.span("output")
            text = text[:start] + re.sub(r" +\n", "\n", output) + text[stop:]
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    plt.switch_backend("agg")
    plt.rcParams["savefig.dpi"] = 80
    for path in sys.argv[1:]:
        update_page(Path(path).resolve())
