"""The plot of a rolling model's coefficients over time, with pointwise bands."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from scipy.special import stdtrit
lazy from matplotlib.axes import Axes
lazy from matplotlib.dates import ConciseDateFormatter

from fastreg._io.dates import read_dates
from fastreg._io.row_keys import RowKeys
from fastreg._reporting.drawing import (
    GUIDE_STYLE,
    PLAIN_TEXT,
    add_legend,
    resolve_axes,
    shorten_label,
)
from fastreg._reporting.fit_report import INTERCEPT_NAME
from fastreg._runtime.types import Array

_MAX_PANELS = 12
_MAX_CURVES = 10  # the colors in matplotlib's cycle
_MAX_BAND_POINTS = 4000
_PANEL_HEIGHT = 1.7  # in inches


def plot_rolling(
    model: Any,
    *,
    terms: Collection[str] | None = None,
    groups: Collection[Any] | None = None,
    targets: Collection[Any] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw a rolling model's coefficients against time, with pointwise confidence bands.

    Each of up to 12 coefficients has a panel, unless ``ax`` is given. A panel holds up to 10
    curves, one for each group and target. The result is the first panel.

    Parameters
    ----------
    model : RollingRegression
        A fitted model. With a ridge penalty it has no bands.
    terms : list of str, optional
        The terms or coefficients to show, in order. By default, all but the intercept.
    groups : list, optional
        The labels of the groups to show, as tuples if there are several key columns.
    targets : list, optional
        The names of the targets to show, or their numbers if y had no names.
    level : float
        The coverage of each window's interval.
    ax : matplotlib Axes, optional
        Where to draw all the curves. By default, a new figure.
    """
    if not hasattr(type(model), "one_step_predictions_"):
        raise ValueError(f"model must be a RollingRegression, not {type(model).__name__}.")
    if not 0 < level < 1:
        raise ValueError(f"level must be a number between 0 and 1, not {level!r}.")
    model = model._restore_fit_parameters()
    fits, schema, keys = model._fits, model._schema, model._row_keys
    columns = _select_columns(model, terms)
    target_labels = list(schema.target_names or range(len(fits.row_counts)))
    group_labels = [None] if keys.groups is None else keys.groups.to_numpy().tolist()
    selected_targets = _select_labels("targets", targets, target_labels)
    selected_groups = _select_labels("groups", groups, group_labels, keys)
    curve_count = len(selected_groups) * len(selected_targets)
    if not 0 < curve_count <= _MAX_CURVES:
        raise ValueError(
            f"There are {curve_count:,} combinations of group and target to draw. Select 1 to "
            f"{_MAX_CURVES} with groups and targets."
        )
    max_count = _MAX_PANELS if ax is None else _MAX_CURVES // curve_count
    if not 0 < len(columns) <= max_count:
        raise ValueError(
            f"There are {len(columns):,} coefficients to draw. Select 1 to {max_count} with terms."
        )

    is_shared = ax is not None and len(columns) > 1
    panels = _create_panels(len(columns)) if ax is None else [ax] * len(columns)
    x, x_label = _get_axis_values(keys, fits.row_counts.shape[1])
    counts = fits.row_counts if model._effective_counts is None else model._effective_counts
    entries = {}
    for number, (group, rows) in enumerate(_iter_group_rows(keys, selected_groups, x)):
        for color, target in enumerate(selected_targets, number * len(selected_targets)):
            degrees = counts[target, rows] - fits.n_columns - model._has_intercept
            sizes, inverse = np.unique(np.maximum(degrees, 1).round(1), return_inverse=True)
            quantiles = stdtrit(sizes, (1 + level) / 2)[inverse]
            labels = [_format_label(group_labels[group])] * (keys.groups is not None)
            labels += [str(target_labels[target])] * (not schema.flat_target)
            for index, (name, (coef, stderr)) in enumerate(columns.items()):
                style = color + is_shared * index * curve_count
                values = x[rows], coef[rows, target], quantiles * stderr[rows, target]
                line = _draw_curve(panels[index], *values, f"C{style}")
                entries[style] = line, shorten_label(": ".join(labels + [name] * is_shared))
    for name, panel in zip(columns, panels, strict=True):
        if not is_shared:
            panel.set_title(shorten_label(name), loc="left", fontsize="medium", **PLAIN_TEXT)
    for panel in dict.fromkeys(panels):
        limits = panel.get_ylim()  # a distant zero would flatten the curve
        panel.axhline(0, zorder=1, **GUIDE_STYLE)
        panel.set_ylim(limits)
    panels[-1].set_xlabel(x_label, **PLAIN_TEXT)
    if x.dtype.kind == "M":
        axis = panels[-1].xaxis
        axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))
    y_label = "Coefficient" + f" with {100 * level:g}% band" * (not model.alpha)
    if len(set(panels)) > 1:
        panels[0].figure.supylabel(y_label, fontsize="medium")
    else:
        panels[0].set_ylabel(y_label)
    if len(entries) > 1 or keys.groups is not None or not schema.flat_target:
        legend = [entries[style] for style in sorted(entries)]
        add_legend(panels[0], legend, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return panels[0]


def _select_columns(model: Any, terms: Collection[str] | None) -> dict[str, tuple[Array, Array]]:
    """The coefficients and standard errors under each name, by row and target."""
    fits, schema = model._fits, model._schema
    columns = {
        name: (fits.coef[..., column], fits.stderr[..., column])
        for column, name in enumerate(schema.design_names)
    }
    term_by_name = dict(
        zip(columns, (schema.input_names[index] for index in schema.input_indices), strict=True)
    )
    if terms is None and columns:
        return columns
    if model._has_intercept:
        columns.setdefault(INTERCEPT_NAME, (fits.intercept, fits.intercept_stderr))
    selected: dict[str, tuple[Array, Array]] = {}
    for term in columns if terms is None else [terms] if isinstance(terms, str) else terms:
        if not (names := [name for name in columns if term in (name, term_by_name.get(name))]):
            raise ValueError(
                f"terms must name terms or coefficients, such as {[*columns][:10]}, not {term!r}."
            )
        selected |= {name: columns[name] for name in names}
    return selected


def _select_labels(
    name: str, requested: Any, labels: list[Any], keys: RowKeys | None = None
) -> list[int]:
    """The index in ``labels`` of each requested one."""
    if requested is None:
        return list(range(len(labels)))
    is_compound = keys is not None and keys.groups is not None and len(keys.groups.names) > 1
    if np.ndim(np.array(requested, object)) == 0 or (is_compound and isinstance(requested, tuple)):
        requested = [requested]
    indices = {label: index for index, label in enumerate(labels)}
    for label in requested:
        if label not in indices:
            raise ValueError(f"{name} must hold labels such as {labels[:5]}, not {label!r}.")
    return [indices[label] for label in requested]


def _format_label(label: Any) -> str:
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _get_axis_values(keys: RowKeys, row_count: int) -> tuple[Array, str]:
    """The time, else an ascending index of dates, else the row number; and the axis label."""
    if keys.time is not None:
        values = keys.time.to_numpy()
        if dates := read_dates(values, "time"):
            return dates.values, keys.time_name
        if values.dtype.kind == "m":
            return values / np.timedelta64(1, "s"), f"{keys.time_name} (seconds)"
        return values.astype(float), keys.time_name
    if len(keys.index_levels) == 1:
        values = keys.index_levels[0].to_numpy()
        if values.dtype.kind == "M" and (values[1:] >= values[:-1]).all():
            return values, str(keys.index_names[0] or "Date")
    return np.arange(row_count), "Row"


def _iter_group_rows(keys: RowKeys, groups: list[int], x: Array) -> Iterator[tuple[int, Array]]:
    for group in groups:
        codes = keys.group_codes
        rows = np.arange(len(x)) if codes is None else np.flatnonzero(codes == group)
        rows = rows[~np.isnan(x[rows])]
        yield group, rows[np.argsort(x[rows], stable=True)]


def _create_panels(count: int) -> list[Axes]:
    first = resolve_axes(None, height=1.3 + _PANEL_HEIGHT * count)
    figure = first.get_figure(root=True)
    assert figure is not None
    figure.clear()
    return list(figure.subplots(count, sharex=True, squeeze=False)[:, 0])


def _draw_curve(ax: Axes, x: Array, coef: Array, margin: Array, color: str) -> object:
    """Returns the line. A long band is drawn as its envelope over short runs of rows."""
    (line,) = ax.plot(x, coef, color=color, linewidth=1.1, zorder=3)
    is_known = np.pad(np.isfinite(coef), 1)
    is_isolated = is_known[1:-1] & ~(is_known[:-2] | is_known[2:])  # a line needs two points
    ax.scatter(x[is_isolated], coef[is_isolated], 4, color=color, zorder=3)
    if np.isfinite(margin).any():
        starts = np.arange(0, len(x), -(-len(x) // _MAX_BAND_POINTS))
        lower, upper = (
            np.fmin.reduceat(coef - margin, starts),
            np.fmax.reduceat(coef + margin, starts),
        )
        band = ax.fill_between(x[starts], lower, upper, color=color, alpha=0.2, linewidth=0)
        band.set_zorder(2)
    return line
