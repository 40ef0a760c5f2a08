"""The plot of a model's fitted curve over the data."""

import textwrap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import special
lazy from matplotlib.axes import Axes

from fastreg._io.reader import read_vector
from fastreg._objective.losses.base import Family
from fastreg._reporting.drawing import (
    POINT_COLOR,
    add_legend,
    draw_points,
    label_axes,
    resolve_axes,
    set_category_ticks,
    shorten_label,
)
from fastreg._reporting.plot_columns import PlotColumns
from fastreg._reporting.plot_data import (
    PlotData,
    create_generator,
    drop_none,
    find_finite_rows,
    unwrap_model,
)
from fastreg._reporting.plot_grid import PlotGrid
from fastreg._runtime.types import Array

_MAX_BINS = 30
_MAX_TITLE_WIDTH = 70
_JITTER_WIDTH = 0.25
_LEVEL_SHIFT = 0.12  # of a level's observed mean from its fitted one, in level spacings


def plot_fit(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    feature: int | str | None = None,
    at: Mapping[Any, Any] | None = None,
    move_derived: bool = True,
    level: float | None = 0.95,
    kind: str = "confidence",
    sample_weight: Any = None,
    offset: Any = None,
    label: str | None = None,
    color: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a model's curve, with its band, over the data.

    Every term that reads ``feature`` moves with it. The other columns are held at their medians or
    most frequent levels, and each point is the curve plus that row's residual. For a GLM or a
    classifier, each point is the mean of a bin of rows.

    Parameters
    ----------
    model : fitted estimator
        Anything with ``predict``. The band comes from ``predict_interval``, if it has that.
    X : array or frame of shape (n_samples, n_features)
        The rows to show.
    y : array of shape (n_samples,) or str, optional
        Their targets, or a column of X. By default, the response of the model's formula.
    feature : int or str, optional
        The position or name of the column on the x axis, which holds numbers, dates or up to 60
        categories. Needed if there are several numeric ones.
    at : dict, optional
        The values at which to hold other columns, by position or name.
    move_derived : bool
        Whether the columns of X that were computed from ``feature``, such as its square, move too.
    level : float or None
        The band's coverage, or None for no band.
    kind : {"confidence", "prediction"}
        Whether the band is for the mean or for a new observation.
    sample_weight : float, array of shape (n_samples,) or str, optional
        The rows' weights, if the fit had any. A prediction band is drawn at the median weight.
    offset : array of shape (n_samples,) or str, optional
        For a model that takes one. The curve is drawn at its median.
    label : str, optional
        The curve's name in the legend. By default, the model's class.
    color : matplotlib color, optional
        The curve's color. With ``color`` or ``label``, the points have the curve's color too.
    ax : matplotlib Axes, optional
        Where to draw. By default, a new figure. Earlier curves on it stay in the legend.
    """
    if kind not in ("confidence", "prediction"):
        raise ValueError(f"kind must be 'confidence' or 'prediction', not {kind!r}.")
    if level is not None and not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, or None, not {level!r}.")
    data = PlotData(model, X, y, sample_weight, offset)
    columns = PlotColumns(data.X, data.schema)
    column = columns.find_column(feature)
    is_adjusted = len(columns.used) > 1 or offset is not None
    fitted = [data.fitted] if is_adjusted or data.family is not None else []
    rows = np.flatnonzero(find_finite_rows(data.targets, columns.get_values(column), *fitted))
    held_offset = None if offset is None else np.nanmedian(read_vector(data.offset, "offset"))

    grid = PlotGrid(columns, column, rows)
    if move_derived:
        grid.move_derived_columns()
    grid.hold_at_median_effects(lambda X: data.predict_mean(X, held_offset))
    grid.hold_at(at or {})
    grid_rows = grid.create_rows(np.arange(len(grid.positions)))
    curve = data.predict_mean(grid_rows, held_offset)
    band = None if level is None else _compute_band(data, grid_rows, level, kind, held_offset)

    ax, origin = resolve_axes(ax), 0.0
    if column in columns.dates:
        ax.xaxis_date()
        origin = ax.xaxis.convert_units(np.datetime64(columns.dates[column].origin, "s"))
    x, positions = grid.x[rows], grid.positions + origin
    if grid.levels is not None:
        positions = set_category_ticks(ax, grid.levels)
    style = "-" if grid.levels is None else "D"
    (line,) = ax.plot(positions, curve, style, color=color, linewidth=1.8, ms=5, zorder=4)
    point_color = POINT_COLOR if color is None and label is None else line.get_color()
    entries: list[tuple[Any, str]] = []

    def convert_to_axis(values: Array) -> Array:
        return (
            values + origin if grid.levels is None else np.interp(values, grid.positions, positions)
        )

    if data.family is None:
        heights = data.targets[rows]
        if is_adjusted:
            heights = heights - data.fitted[rows] + np.interp(x, grid.positions, curve)
        jitter = 0.0 if grid.levels is None else create_generator(0).uniform(-1, 1, len(x))
        draw_points(ax, convert_to_axis(x) + _JITTER_WIDTH * jitter, heights, point_color)
    else:
        centers, means = _compute_binned_means(data, data.family, rows, grid, curve, level or 0.95)
        centers = convert_to_axis(centers) + (0 if grid.levels is None else _LEVEL_SHIFT)
        (points,) = ax.plot(centers, means[1], "o", color=point_color, ms=4, zorder=3)
        if level is not None:
            ax.vlines(centers, means[0], means[2], color=point_color, linewidth=0.8, zorder=3)
        entries.append((points, "Observed means"))
    if band is not None and level is not None:
        area: Any
        if grid.levels is None:
            area = ax.fill_between(positions, *band.T, color=line.get_color(), alpha=0.3, lw=0)
        else:
            area = ax.vlines(positions, *band.T, color=line.get_color(), alpha=0.5, lw=5)
        area.set_zorder(2)
        entries.insert(0, (area, f"{100 * level:g}% {kind} band"))
    name = type(data.final_model).__name__ if label is None else str(label)
    _extend_legend(ax, (line, name), entries, grid.describe_held_values())

    x_label, y_label = shorten_label(columns.names[column]), data.target_label
    terms = data.schema.terms if data.schema is not None and columns.has_formula else ()
    if any(x.role == "endogenous" and columns.names[column] in x.variables for x in terms):
        x_label += " (instrumented, so the points need not follow the curve)"
    elif grid.derived:
        derived = [shorten_label(columns.names[j]) for j in grid.derived[:3]]
        x_label += f" (with {', '.join(derived)}{', …' * (len(grid.derived) > 3)})"
    if offset is not None or len(columns.used) > 1 + len(grid.derived):
        y_label += ",\nadjusted for the other columns"
    return label_axes(ax, x_label, y_label)


def _compute_band(data: PlotData, rows: Any, level: float, kind: str, offset: Any) -> Array | None:
    model, rows = unwrap_model(data.model, rows)
    options = drop_none(offset=offset)
    if kind == "prediction" and (precisions := data.precisions) is not None:
        options["sample_weight"] = np.median(precisions[precisions > 0])
    with suppress(AttributeError):  # also raised by a fit without standard errors
        return model.predict_interval(rows, level=level, kind=kind, **options).reshape(-1, 2)
    return None


def _compute_binned_means(
    data: PlotData, family: Family, rows: Array, grid: PlotGrid, curve: Array, level: float
) -> tuple[Array, Array]:
    """Each bin's mean x, and three rows: its lower bound, observed mean and upper bound.

    On the link's scale, a value is as far from the curve as it is from the bin's fitted mean. It
    therefore stays within the range of y.
    """
    x, fitted = grid.x[rows], data.fitted[rows]
    weights = np.ones(len(rows)) if data.weights is None else data.weights[rows]
    bins = x.astype(np.intp) if grid.levels is not None else _assign_quantile_bins(x)
    totals = np.bincount(bins, weights)
    is_used = totals > 0
    centers, observed, expected, variances = (
        np.bincount(bins, weights * values)[is_used] / totals[is_used]
        for values in (x, data.targets[rows], fitted, family.compute_variance(fitted))
    )
    stderr = np.sqrt(data.estimate_dispersion() * variances / totals[is_used])
    bounds = observed + np.outer([-1, 0, 1], special.ndtri((1 + level) / 2) * stderr)
    link = np.vectorize(family.link.compute_predictor, otypes=[float])
    with np.errstate(divide="ignore", invalid="ignore"):
        shift = link(np.interp(centers, grid.positions, curve)) - link(expected)
        predictors = link(bounds.clip(family.min_target, family.max_target)) + np.nan_to_num(shift)
    return centers, family.link.compute_mean(predictors)


def _assign_quantile_bins(x: Array) -> Array:
    """Bins of about equal counts, or one for each value if there are few."""
    sample = np.sort(x[:: 1 + len(x) // 10_000])
    if len(starts := np.unique(sample)) > min(_MAX_BINS, len(x) / 10):
        count = min(_MAX_BINS, round(1.5 * len(x) ** (1 / 3)))
        starts = np.unique(sample[np.arange(count) * len(sample) // count])
    return np.searchsorted(starts[1:], x, side="right")


def _extend_legend(
    ax: Axes, curve: tuple[Any, str], others: list[tuple[Any, str]], held_values: list[str]
) -> None:
    """Earlier curves keep their entries, and the title has the held values that all share."""
    entries = [curve, *others]
    if (legend := ax.get_legend()) is not None:
        labels = [text.get_text() for text in legend.get_texts()]
        earlier = list(zip(legend.legend_handles, labels, strict=True))
        shared = {name for _, name in others}
        entries = [entry for entry in earlier if entry[1] not in shared] + entries
        earlier_values = legend.get_title().get_text().replace("\n", " ")[len("At ") :].split(", ")
        held_values = [value for value in held_values if value in earlier_values]
    title = ""
    if held_values:
        title = textwrap.fill(
            f"At {', '.join(held_values)}", _MAX_TITLE_WIDTH, break_on_hyphens=False
        )
    options = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 3, "frameon": False}
    add_legend(ax, entries, title=title, alignment="left", **options)
