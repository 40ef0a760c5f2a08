"""The plot of coefficients against the quantile at which they were fitted."""

import math
from collections.abc import Sequence

import numpy as np
lazy from matplotlib.axes import Axes

from fastreg._reporting.drawing import (
    GUIDE_STYLE,
    PLAIN_TEXT,
    add_legend,
    resolve_axes,
    shorten_label,
)
from fastreg._reporting.summary import Section
from fastreg._runtime.types import Array

QUANTILE_FACT = "Quantile"
"""The key in ``Section.facts`` of a quantile fit."""

_MAX_PANELS = 24
_MAX_CURVES = 10  # the colors in matplotlib's cycle
_PANEL_SIZE = (3.0, 2.3)  # in inches


def has_several_quantiles(sections: Sequence[Section]) -> bool:
    return len(sections) > 1 and QUANTILE_FACT in sections[0].facts


def plot_quantile_curves(
    models: dict[str, Sequence[Section]], names: list[str], level: float, ax: Axes | None
) -> Axes:
    """A panel for each coefficient in ``names``, or all of them in ``ax``. Returns the first."""
    series: list[tuple[str, Sequence[Section]]] = []
    for label, sections in models.items():
        if QUANTILE_FACT in sections[0].facts:
            series.append((label, sorted(sections, key=lambda x: x.facts[QUANTILE_FACT])))
        else:
            series += [(": ".join(filter(None, [label, x.heading])), [x]) for x in sections]
    if not 0 < len(series) <= _MAX_CURVES:
        raise ValueError(f"models has {len(series):,} models or targets; pass 1 to {_MAX_CURVES}.")
    max_count = _MAX_PANELS if ax is None else _MAX_CURVES // len(series)
    if not 0 < len(names) <= max_count:
        raise ValueError(
            f"There are {len(names):,} coefficients to draw. Select 1 to {max_count} with terms."
        )
    is_shared = ax is not None and len(names) > 1
    panels = _create_panels(len(names)) if ax is None else [ax] * len(names)
    entries = {}
    for name_index, (name, panel) in enumerate(zip(names, panels, strict=True)):
        for index, (label, sections) in enumerate(series):
            if name in sections[0].row_names:
                color_index = index + is_shared * name_index * len(series)
                line = _draw_curve(panel, sections, name, f"C{color_index}")
                entries[color_index] = line, ": ".join(filter(None, [label, name * is_shared]))
        if not is_shared:
            panel.set_title(shorten_label(name), fontsize="medium", **PLAIN_TEXT)
    for panel in dict.fromkeys(panels):
        limits = panel.get_ylim()  # a distant zero would flatten the curve
        panel.axhline(0, zorder=1, **GUIDE_STYLE)
        panel.set(xlim=(0, 1), ylim=limits, xlabel="Quantile")
    has_intervals = any("lower" in sections[0].columns for _, sections in series)
    y_label = "Coefficient" + f" with {100 * level:g}% interval" * has_intervals
    if len(set(panels)) > 1:
        panels[0].figure.supylabel(y_label, fontsize="medium")
    else:
        panels[0].set_ylabel(y_label)
    if any(label for _, label in entries.values()):
        add_legend(panels[0], [entries[index] for index in sorted(entries)])
    return panels[0]


def _create_panels(count: int) -> list[Axes]:
    first = resolve_axes(None)
    if count == 1:
        return [first]
    column_count = min(math.ceil(count**0.5), 4) if count > 3 else count
    row_count, figure = math.ceil(count / column_count), first.get_figure(root=True)
    assert figure is not None
    figure.clear()
    figure.set_size_inches(_PANEL_SIZE[0] * column_count, _PANEL_SIZE[1] * row_count + 0.4)
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def _draw_curve(ax: Axes, sections: Sequence[Section], name: str, color: str) -> object:
    """A model without quantiles is a horizontal line. Returns the line."""
    first = sections[0]
    row = list(first.row_names).index(name)
    is_aliased = first.aliased is not None and first.aliased[row]
    has_quantiles = QUANTILE_FACT in first.facts
    x = [section.facts[QUANTILE_FACT] for section in sections] if has_quantiles else [0, 1]

    def get_values(column: str) -> Array:
        values = [np.nan if is_aliased else section.columns[column][row] for section in sections]
        return np.broadcast_to(values, len(x))

    style = "o-" if has_quantiles else "--"
    (line,) = ax.plot(x, get_values(first.estimate_name), style, color=color, ms=3, zorder=3)
    if "lower" in first.columns:
        lower, upper = get_values("lower"), get_values("upper")
        ax.fill_between(x, lower, upper, color=color, alpha=0.2, linewidth=0)
        is_known = np.pad(np.isfinite(lower), 1)
        is_isolated = ~(is_known[:-2] | is_known[2:])  # a band needs two adjacent quantiles
        ax.vlines(np.array(x)[is_isolated], lower[is_isolated], upper[is_isolated], color=color)
    if is_aliased:
        ax.text(0.5, 0.9, "not determined", ha="center", color=color, transform=ax.transAxes)
    return line
