"""Write docs/benchmarks.md and the README's chart from the saved results."""

import os
from importlib.metadata import distributions
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from pytest_benchmark.plugin import get_cpu_info

from benchmarks.configuration import read_configuration
from benchmarks.external import get_external_versions
from benchmarks.r_peer import R_PACKAGES, get_r_version
from benchmarks.results import NUMPY, Result, format_number, format_seconds, select_chart_rows
from benchmarks.timing import BUDGET_SECONDS, MIN_CALL_COUNT, ROUND_COUNT

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
CHART_NAME = "speedups.svg"
_PEER_NAMES = "statsmodels fastlowess fastloess scikit-misc dask"
_ACRONYMS = {"cv", "gam", "glm", "loess", "sgd"}
_COMPARISON_COLUMNS = ["Against", "Time", "Ratio", "Target", "Notes"]

_INTRODUCTION = f"""\
# Benchmarks

`make bench` measures every case, and `make bench-page` writes this page and its chart. A ratio is
the other implementation's time over fastreg's, so more than 1 means that fastreg is faster. The
chart has every case with a target against another library, and every case that one of them wins.

![Speed-ups over the fastest other library]({CHART_NAME})

## Method

Each case runs fastreg, a baseline in pure NumPy and the installed peers on the same data. Each
has an untimed warm-up call. They then alternate for {ROUND_COUNT} rounds, with a pause for BLAS
threads to sleep, and the minimum call time counts. A baseline or peer stops early once it has made
{MIN_CALL_COUNT} timed calls and used {BUDGET_SECONDS:g} s.

A peer runs with the fastest setting known to us that neither overwrites nor skips validating the
input. Where that depends on the machine, several settings are listed and the fastest counts. The
NumPy baselines validate nothing, which is why they win on tiny data.

- † marks a different algorithm: the ratio compares methods as well as implementations.
- ‡ marks a peer whose output is not checked. Every other peer and NumPy baseline is checked
  against fastreg's output.

The cases are in [benchmarks/](../benchmarks), and [development.md](development.md#benchmarks)
tells how to run some of them or add one.
"""

# These topics locate regressions and are not users' tasks, so the chart and the losses omit them.
_INTERNAL_TOPICS = {
    "hot_loops": "Single-threaded calls that each spend most of their time in one loop.\n\n",
    "kernels": "Private kernels, called directly. The chart and the losses omit them.\n\n",
}


def _format_machine() -> str:
    installed = {package.name.lower(): package.version for package in distributions()}
    peers = [f"{name} {installed[name]}" for name in _PEER_NAMES.split() if name in installed]
    external = [f"{name} {version}" for name, version in get_external_versions().items()]
    r_peers = [f"{name} {version}" for name in R_PACKAGES if (version := get_r_version(name))]
    return (
        f"## Machine\n\n{get_cpu_info()['brand_raw']}, {os.cpu_count()} cores.\n"
        f"Peers: {', '.join(peers)}.\n"
        f"Peers in a Python 3.14 process: {', '.join(external) or 'none'}.\n"
        f"Peers in R: {', '.join(r_peers) or 'none'}.\n\n"
        f"```text\n{read_configuration()}```\n"
    )


def _format_table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _format_comparison(result: Result, name: str) -> list[str]:
    seconds, speedup = format_seconds(result.baselines[name]), result.get_speedup(name)
    target, notes = result.format_target(name), result.format_notes(name)
    return [name, seconds, f"{format_number(speedup)}×", target, notes]


def _format_losses(results: list[Result]) -> str:
    rows = [
        [result.title, format_seconds(result.seconds), *_format_comparison(result, name)]
        for result in results
        for name in result.baselines
        if (result.get_speedup(name) < 1 and name in (NUMPY, *result.peers))
        or result.get_speedup(name) < (result.get_target(name) or 0)
    ]
    table = _format_table(["Task", "fastreg", *_COMPARISON_COLUMNS], rows)
    return "## Losses and missed targets\n\n" + (table if rows else "None.\n")


def _format_topic(topic: str, results: list[Result]) -> str:
    rows = []
    for result in results:
        cells = [result.title, format_seconds(result.seconds), result.format_throughput()]
        for name in sorted(result.baselines, key=result.get_speedup):
            rows.append(cells + _format_comparison(result, name))
            cells = ["", "", ""]
        if not result.baselines:
            rows.append(cells + [""] * len(_COMPARISON_COLUMNS))
    first, *others = (word.upper() if word in _ACRONYMS else word for word in topic.split("_"))
    heading = " ".join([first[0].upper() + first[1:], *others])
    introduction = _INTERNAL_TOPICS.get(topic, "")
    table = _format_table(["Task", "fastreg", "Throughput", *_COMPARISON_COLUMNS], rows)
    return f"## {heading}\n\n{introduction}{table}"


def _draw_chart(results: list[Result]) -> None:
    rows = select_chart_rows(results)
    titles, _, speedups = zip(*rows, strict=True)
    colors = ["#2166ac" if speedup >= 1 else "#b2182b" for speedup in speedups]
    figure = Figure(figsize=(10, 0.9 + 0.19 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.hlines(range(len(rows)), 1, speedups, colors=colors, linewidth=7)
    axes.axvline(1, color="black", linewidth=0.6)
    for index, (_, peer, speedup) in enumerate(rows):
        label = f"{format_number(speedup)}× {peer}"
        axes.text(1.06 * max(speedup, 1), index, label, va="center", fontsize=8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,g}×")
    axes.set_xlim(min(1, 0.9 * min(speedups)), 8 * max(speedups))
    axes.set_ylim(len(rows) - 0.3, -0.7)
    axes.set_yticks(range(len(rows)), titles, fontsize=8)
    axes.set_xlabel(
        "Speed-up over the fastest other library (log scale)\n"
        "red: fastreg is slower    † different algorithm    ‡ output not checked"
    )
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastreg"}):
        figure.savefig(DOCS_DIRECTORY / CHART_NAME, metadata={"Date": None})


def write_page(topics: dict[str, list[Result]]) -> None:
    names = sorted(topics, key=lambda name: (name != "least_squares", name in _INTERNAL_TOPICS))
    public_results = [
        result for name in names if name not in _INTERNAL_TOPICS for result in topics[name]
    ]
    sections = [
        _INTRODUCTION,
        _format_machine(),
        _format_losses(public_results),
        *(_format_topic(name, topics[name]) for name in names),
    ]
    _draw_chart(public_results)
    (DOCS_DIRECTORY / "benchmarks.md").write_text("\n".join(sections), encoding="utf-8")
