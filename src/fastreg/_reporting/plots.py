"""Plots of coefficient paths, cross-validation curves and loss histories."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from fastreg._reporting.drawing import (
    GUIDE_STYLE,
    add_legend,
    is_geometric,
    label_axes,
    resolve_axes,
    set_category_ticks,
    set_log_x_scale,
    shorten_label,
)
from fastreg._reporting.plot_data import drop_none, unwrap_model
from fastreg._runtime.types import Array

_PATH_AXES = {"alpha": "alpha", "df": "Degrees of freedom", "l1": "Fraction of the largest L1 norm"}
_MAX_LEGEND_LINES = 10  # the colors in matplotlib's cycle
_MAX_PATHS = 500


def draw_path(
    alphas: Array,
    coefs: Array,
    df: Array,
    *,
    names: Sequence[str],
    scales: Array | None = None,
    against: str = "alpha",
    mark: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One line for each column of ``coefs``. The largest are colored and named."""
    if against not in _PATH_AXES:
        raise ValueError(f"against must be 'alpha', 'df' or 'l1', not {against!r}.")
    ax = resolve_axes(ax)
    order = np.argsort(alphas)
    alphas, coefs = alphas[order], coefs[order] * (1 if scales is None else scales)
    norms, sizes = np.abs(coefs).sum(axis=1), np.abs(coefs).max(axis=0)
    x = {"alpha": alphas, "df": df[order], "l1": norms / (norms.max() or 1)}[against]
    ranked = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]

    ax.axhline(0, **GUIDE_STYLE)
    entries: list[tuple[Any, str]] = []
    for column in ranked[:_MAX_LEGEND_LINES]:
        (line,) = ax.plot(x, coefs[:, column], marker="o" if len(x) == 1 else "", zorder=3)
        entries.append((line, shorten_label(names[column])))
    if len(others := ranked[_MAX_LEGEND_LINES:]):
        shown = coefs[:, others[:_MAX_PATHS]].T
        # NaN breaks one line into many, which draws far faster than as many artists.
        heights = np.column_stack([shown, np.full(len(shown), np.nan)]).ravel()
        (line,) = ax.plot(np.resize(np.append(x, np.nan), len(heights)), heights, "0.75", lw=0.6)
        drawn = "" if len(others) <= _MAX_PATHS else f" ({_MAX_PATHS} drawn)"
        entries.append((line, f"{len(others):,} more{drawn}"))
    if mark is not None:
        line = ax.axvline(float(np.interp(mark, alphas, x)), linestyle="--", **GUIDE_STYLE)
        entries.append((line, f"alpha = {mark:.3g}"))
    if against == "alpha":
        set_log_x_scale(ax, alphas)
    if entries:
        add_legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    label = "Coefficient" if scales is None else "Coefficient per standard deviation"
    return label_axes(ax, _PATH_AXES[against], label)


def draw_cv(
    params: Sequence[Mapping[str, Any]],
    mean: Array,
    se: Array,
    best_index: int,
    one_se_index: int,
    *,
    train: Array | None = None,
    against: str | None = None,
    label: str = "Mean squared error",
    ax: Axes | None = None,
) -> Axes:
    """Held-out error against one parameter, with a curve for each setting of the others."""
    names = dict.fromkeys(name for candidate in params for name in candidate)
    columns = {name: [candidate.get(name) for candidate in params] for name in names}
    texts = {name: [_format_value(value) for value in values] for name, values in columns.items()}
    if against is None:
        against = max(texts, key=lambda name: len(set(texts[name])), default=None)
    elif against not in columns:
        raise ValueError(f"against must be one of {list(columns)}, not {against!r}.")
    ax = resolve_axes(ax)
    x = _set_up_x_axis(ax, [""] * len(mean) if against is None else columns[against])
    mean, se = np.where(np.isfinite(mean), mean, np.nan), np.where(np.isfinite(se), se, np.nan)

    others = [name for name in texts if name != against and len(set(texts[name])) > 1]
    curves: dict[str, list[int]] = {}
    for index in np.argsort(x, kind="stable").tolist():
        setting = ", ".join(f"{name} = {shorten_label(texts[name][index])}" for name in others)
        curves.setdefault(setting or "Held-out error ± 1 se", []).append(index)
    ranked = sorted(curves, key=lambda name: np.fmin.reduce(mean[curves[name]], initial=np.inf))
    entries: list[tuple[Any, str]] = []
    for setting, indices in curves.items():
        if setting not in ranked[:_MAX_LEGEND_LINES]:
            ax.plot(x[indices], mean[indices], color="0.8", linewidth=0.6, zorder=1)
            continue
        width = 0.8 if len(indices) <= 30 else 0.3
        bars = ax.errorbar(x[indices], mean[indices], se[indices], fmt=".-", ms=4, elinewidth=width)
        entries.append((bars, setting))
        if train is not None and best_index in indices:
            style = {"color": bars[0].get_color(), "marker": "x" if len(indices) == 1 else ""}
            (line,) = ax.plot(x[indices], np.asarray(train)[indices], linestyle="--", **style)
            entries.append((line, "Training error"))
    if against is not None:
        ax.axhline(mean[best_index] + se[best_index], linestyle=":", **GUIDE_STYLE)
        for index, rule, marker in ((best_index, "min", "o"), (one_se_index, "1se", "s")):
            (point,) = ax.plot(
                x[index], mean[index], marker, color="k", mfc="none", ms=10, zorder=4
            )
            values = (
                f"{name} = {shorten_label(texts[name][index])}" for name in [against, *others]
            )
            entries.append((point, f"{rule}: {', '.join(values)}"))
    # Overfitted candidates can be worse by orders of magnitude, and would flatten the rest.
    if np.nanmax(mean) > 30 * mean[best_index] > 0:
        ax.set_yscale("log", nonpositive="clip")
    add_legend(ax, entries)
    return label_axes(ax, against or "", label)


def plot_loss(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the loss after each epoch or iteration of an iterative fit.

    Parameters
    ----------
    model : fitted estimator
        One with ``loss_history_``. Any ``validation_loss_history_`` is drawn beside it.
    ax : matplotlib Axes, optional
        Where to draw. By default, a new figure.
    """
    model, _ = unwrap_model(model)
    history = getattr(model, "loss_history_", None)
    if history is None or not len(history):
        raise ValueError(
            f"This {type(model).__name__} has no loss_history_. Fit it first, with an iterative "
            "solver."
        )
    ax, entries = resolve_axes(ax), []
    held_out = getattr(model, "validation_loss_history_", None)
    for name, losses in drop_none(Training=history, Validation=held_out).items():
        (line,) = ax.plot(range(1, len(losses) + 1), losses, "." * (len(losses) <= 60) + "-")
        entries.append((line, name))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    if np.nanmax(history) > 20 * np.nanmin(history) > 0:
        ax.set_yscale("log")
    if len(entries) > 1:
        add_legend(ax, entries)
    return label_axes(ax, "Epoch or iteration", "Loss")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)


def _set_up_x_axis(ax: Axes, values: list[Any]) -> Array:
    """Each value's position along the x axis, whose scale and ticks are set to match."""
    from matplotlib.ticker import MaxNLocator

    if not all(map(_is_number, values)):
        return set_category_ticks(ax, list(map(_format_value, values)))
    x = np.array(values, dtype=np.float64)
    if is_geometric(np.unique(x)):
        set_log_x_scale(ax, x)
    elif (x == x.round()).all():
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return x
