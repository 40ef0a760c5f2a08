"""Shared plotting functions: axes, plain text, and scatter plots of any size.

matplotlib is optional, so it is imported only when something is drawn.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_rgba
lazy from matplotlib.ticker import FixedLocator

from fastreg._runtime.types import Array

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties that render a user's text literally, dollar signs included."""

GUIDE_STYLE: dict[str, Any] = {"color": "0.45", "linewidth": 0.9}

POINT_COLOR = "0.35"

_MAX_MARKERS = 5000
_GRID_SHAPE = (200, 150)
_MAX_LABEL_LENGTH = 30

_categories_by_axes: WeakKeyDictionary[Any, dict[str, int]] = WeakKeyDictionary()


def resolve_axes(ax: Axes | None, height: float | None = None) -> Axes:
    """``ax``, or the axes of a new figure, whose ``height`` is in inches."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install it: pip install matplotlib") from error
    size = None if height is None else (pyplot.rcParams["figure.figsize"][0], height)
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def label_axes(ax: Axes, x: str, y: str) -> Axes:
    ax.set_xlabel(x, **PLAIN_TEXT)
    ax.set_ylabel(y, **PLAIN_TEXT)
    return ax


def add_legend(ax: Axes, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """A legend of (artist, label). matplotlib would hide a label that starts with an underscore."""
    artists = [artist for artist, _ in entries]
    legend = ax.legend(artists, ["entry"] * len(entries), fontsize="small", **options)
    legend.get_title().set(fontsize="small", **PLAIN_TEXT)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, **PLAIN_TEXT)


def shorten_label(label: str) -> str:
    """Long names differ at either end, so the middle is elided."""
    half = _MAX_LABEL_LENGTH // 2
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: half - 1]}…{label[-half:]}"


def set_category_ticks(ax: Axes, categories: Sequence[str]) -> Array:
    """The x position of each category. One that an earlier plot put on ``ax`` keeps its own."""
    positions = _categories_by_axes.setdefault(ax, {})
    if not isinstance(ax.xaxis.get_major_locator(), FixedLocator):  # new or cleared axes
        positions.clear()
    for category in categories:
        positions.setdefault(category, len(positions))
    labels = list(map(shorten_label, positions))
    style: dict[str, Any] = {}
    if len(labels) * max(map(len, labels)) > 60:
        style = {"rotation": 90} if len(labels) > 20 else {"rotation": 30, "ha": "right"}
    size = "x-small" if len(labels) > 30 else None
    ax.set_xticks(range(len(labels)), labels, fontsize=size, **PLAIN_TEXT, **style)
    ax.update_datalim([(-0.4, 0), (len(labels) - 0.6, 0)], updatey=False)
    return np.array([positions[category] for category in categories], np.float64)


def draw_points(ax: Axes, x: Array, y: Array, color: Any = POINT_COLOR) -> None:
    """Finite points as markers or, if many, as a 2D histogram, which still shows each outlier."""
    if len(x) <= _MAX_MARKERS:
        size, opacity = (14, 0.7) if len(x) <= 500 else (6, 0.4)
        ax.scatter(x, y, s=size, alpha=opacity, color=color, linewidths=0)
        return
    scale = ax.xaxis.get_transform()
    column, x_edges = assign_bins(scale.transform(x), _GRID_SHAPE[0])
    row, y_edges = assign_bins(y, _GRID_SHAPE[1])
    counts = np.bincount(row * _GRID_SHAPE[0] + column, minlength=_GRID_SHAPE[0] * _GRID_SHAPE[1])
    mesh = ax.pcolormesh(
        scale.inverted().transform(x_edges),
        y_edges,
        np.ma.masked_equal(counts.reshape(_GRID_SHAPE[::-1]), 0),
        cmap=LinearSegmentedColormap.from_list(
            "counts",
            ["0.72", "0.15"]
            if color is POINT_COLOR
            else [to_rgba(color, 0.3), to_rgba(color, 0.7)],
        ),
        norm=LogNorm(1, max(int(counts.max()), 2)),
        rasterized=True,
    )
    # The mesh would otherwise touch the frame, which hides the most extreme points.
    mesh.sticky_edges.x.clear()
    mesh.sticky_edges.y.clear()


def assign_bins(values: Array, count: int) -> tuple[Array, Array]:
    """Each value's bin among ``count`` of equal width, and their edges."""
    low, high = float(values.min()), float(values.max())
    if low == high:
        low, high = low - max(0.5, abs(low) / 2), high + max(0.5, abs(high) / 2)
    bins = ((values - low) * (count / (high - low))).astype(np.intp)
    return np.minimum(bins, count - 1, out=bins), np.linspace(low, high, count + 1)


def is_geometric(values: Array) -> bool:
    """Whether sorted, distinct values are more evenly spread on a logarithmic axis."""
    positive = values[values > 0]
    if values[0] < 0 or len(positive) < 2 or positive[-1] < 20 * positive[0]:
        return False
    steps, log_steps = np.diff(positive), np.diff(np.log(positive))
    return bool(log_steps.max() / log_steps.sum() <= steps.max() / steps.sum())


def set_log_x_scale(ax: Axes, values: Array) -> None:
    """A logarithmic axis, with a short linear segment to show 0 if that is among the values."""
    if values.min() > 0:
        ax.set_xscale("log")
    elif values.max() > 0:
        smallest = 10 ** np.floor(np.log10(values[values > 0].min()))
        ax.set_xscale("symlog", linthresh=smallest, linscale=0.5)
