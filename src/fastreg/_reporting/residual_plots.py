"""Residual diagnostics of a fitted model."""

from typing import Any

import numpy as np
from scipy import special
lazy from matplotlib.axes import Axes

from fastreg._objective.losses.base import Probabilities
from fastreg._reporting.drawing import (
    GUIDE_STYLE,
    add_legend,
    assign_bins,
    draw_points,
    label_axes,
    resolve_axes,
)
from fastreg._reporting.plot_data import (
    PlotData,
    create_generator,
    drop_none,
    find_finite_rows,
    flatten_target,
    unwrap_model,
)
from fastreg._runtime.types import Array

_MAX_QUANTILES = 600
_MAX_LINEAR_RANGE = 30  # the ratio of the largest positive mean to the smallest
_RESIDUAL_KINDS = ("fitted", "qq", "scale", "leverage")
_QUANTILE_LABEL = "Quantile residual"


def plot_residuals(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    kind: str = "fitted",
    sample_weight: Any = None,
    offset: Any = None,
    random_state: int | None = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw one of four residual diagnostics.

    A GLM or a classifier gets quantile residuals, which are standard normal if the model is right.

    Parameters
    ----------
    model : fitted estimator
        Anything with ``predict``.
    X : array, sparse matrix or frame of shape (n_samples, n_features)
        The rows to show. For "leverage", those that the model was fitted on.
    y : array of shape (n_samples,) or str, optional
        Their targets, or a column of X. By default, the response of the model's formula.
    kind : {"fitted", "qq", "scale", "leverage"}
        Residuals against fitted values, for curvature; against normal quantiles, for heavy tails;
        their size against fitted values, for uneven variance; or against leverage, for rows that
        influence the fit. The last needs a model with ``influence``.
    sample_weight : array of shape (n_samples,) or str, optional
        The rows' weights, if the fit had any.
    offset : array of shape (n_samples,) or str, optional
        For a model that takes one.
    random_state : int or None
        The seed that randomizes the quantile residuals of a discrete y.
    ax : matplotlib Axes, optional
        Where to draw. By default, a new figure.
    """
    if kind not in _RESIDUAL_KINDS:
        raise ValueError(f"kind must be one of {_RESIDUAL_KINDS}, not {kind!r}.")
    data = PlotData(model, X, y, sample_weight, offset)
    if kind == "leverage":
        return _draw_leverage(data, random_state, ax)
    if (residuals := _compute_quantile_residuals(data, random_state)) is not None:
        label = _QUANTILE_LABEL
    elif kind == "fitted":
        residuals = data.pearson_residuals
        label = "Residual" if data.precisions is None else "Weighted residual"
        label = "Pearson residual" if data.family else label
    else:
        residuals, label = data.pearson_residuals, "Scaled residual"
    is_shown = find_finite_rows(data.fitted, residuals)
    fitted, residuals = data.fitted[is_shown], residuals[is_shown]
    if label == "Scaled residual":
        residuals /= np.sqrt(np.mean(np.square(residuals))) or 1.0

    ax = resolve_axes(ax)
    if kind == "qq":
        _draw_quantiles(ax, residuals, is_standard=label == _QUANTILE_LABEL)
        return label_axes(ax, "Normal quantile", label)
    if kind == "scale":
        residuals, label = np.sqrt(np.abs(residuals)), f"√|{label.lower()}|"
    else:
        ax.axhline(0, **GUIDE_STYLE)
    is_unbounded = data.family is not None and data.family.max_target == np.inf
    if is_unbounded and fitted.max() > _MAX_LINEAR_RANGE * fitted.min() > 0:
        ax.set_xscale("log")
    draw_points(ax, fitted, residuals)
    _draw_trend(ax, fitted, residuals)
    return label_axes(ax, "Fitted value", label)


def _compute_quantile_residuals(data: PlotData, seed: int | None) -> Array | None:
    """None if the model does not define a distribution for these targets."""
    if (family := data.family) is None:
        return None
    is_used = find_finite_rows(data.fitted, data.targets)
    y, mean = data.targets[is_used], data.fitted[is_used]
    if y.min() < family.min_target or y.max() > family.max_target:
        raise ValueError(f"For the {family.name} family, y must be {family.domain_description}.")
    weights = None if data.precisions is None else data.precisions[is_used]
    probabilities = family.compute_probabilities(y, mean, weights, data.estimate_dispersion())
    if probabilities is None:
        return None
    residuals = np.full(data.row_count, np.nan)
    residuals[is_used] = _convert_to_normal(probabilities, create_generator(seed).random(len(y)))
    return residuals


def _convert_to_normal(probabilities: Probabilities, draws: Array) -> Array:
    """Dunn and Smyth's Φ⁻¹(P(Y < y) + draw·P(Y = y)), from the smaller tail, which is accurate."""
    below, equal, above = probabilities
    lower, upper = below + draws * equal, above + (1 - draws) * equal
    tail = np.maximum(np.minimum(lower, upper), np.finfo(np.float64).tiny)
    return np.copysign(special.ndtri(tail), lower - upper)


def _draw_trend(ax: Axes, x: Array, y: Array) -> None:
    """The means of bins, merged until each holds enough rows to be stable."""
    scale = ax.xaxis.get_transform()
    x = scale.transform(x)
    bins, edges = assign_bins(x, 400)
    counts = np.bincount(bins, minlength=len(edges))
    min_count = max(10, len(x) ** 0.6)
    groups_per_row = max(1, len(x) // min_count) / len(x)
    groups = ((counts.cumsum() - counts / 2) * groups_per_row).astype(np.intp)
    sizes, x_sums, y_sums = (
        np.bincount(groups, sums)
        for sums in (counts, np.bincount(bins, x, len(edges)), np.bincount(bins, y, len(edges)))
    )
    is_used = sizes > 0
    centers = scale.inverted().transform(x_sums[is_used] / sizes[is_used])
    ax.plot(centers, y_sums[is_used] / sizes[is_used], "C3", zorder=3)


def _draw_quantiles(ax: Axes, residuals: Array, is_standard: bool) -> None:
    """Ranks evenly spaced on the normal scale keep every point of the tails."""
    n, ordered = len(residuals), np.sort(residuals)
    ranks = np.arange(n)
    if n > _MAX_QUANTILES:
        limit = special.ndtri(0.5 / n)
        ranks = np.unique(
            (special.ndtr(np.linspace(limit, -limit, _MAX_QUANTILES)) * n).astype(int)
        )
    draw_points(ax, special.ndtri((ranks + 0.5) / n), ordered[ranks])
    # A line through the quartiles of quantile residuals would hide overdispersion.
    quartile = special.ndtri(0.75)
    lower, upper = (-quartile, quartile) if is_standard else ordered[[n // 4, 3 * n // 4]]
    slope = (upper - lower) / (2 * quartile)
    ax.axline((0, (lower + upper) / 2), slope=slope, color="C3", linewidth=1)


def _draw_leverage(data: PlotData, seed: int | None, ax: Axes | None) -> Axes:
    model, X = unwrap_model(data.model, data.X)
    if not hasattr(model, "influence"):
        raise ValueError(f"kind='leverage' needs influence, which {type(model).__name__} lacks.")
    options = drop_none(sample_weight=data.sample_weight, offset=data.offset)
    influence = model.influence(X, data.y, **options)
    leverage, label = influence.leverage, _QUANTILE_LABEL
    if (residuals := _compute_quantile_residuals(data, seed)) is None:
        residuals, label = flatten_target(influence.standardized_residuals), "Standardized residual"
    distances = np.nan_to_num(flatten_target(influence.cooks_distance))
    is_shown = find_finite_rows(leverage, residuals)
    ax = resolve_axes(ax)
    ax.axhline(0, **GUIDE_STYLE)
    draw_points(ax, leverage[is_shown], residuals[is_shown])
    entries = []
    for marker in "os^"[: np.count_nonzero(distances)]:
        row = distances.argmax()
        (marker_line,) = ax.plot(
            leverage[row], residuals[row], marker, color="C3", mfc="none", ms=8
        )
        entries.append((marker_line, f"row {row}: {distances[row]:.2g}"))
        distances[row] = 0
    if entries:
        add_legend(ax, entries, title="Cook's distance")
    ax.locator_params(axis="x", nbins=5)
    return label_axes(ax, "Leverage", label)
