"""Plots of an additive model's smooths and random effects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import CenteredNorm
lazy from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from fastreg._design.additive.design import AdditiveDesign
from fastreg._inference.additive.posterior import AdditivePosterior
from fastreg._inference.hypothesis_tests import compute_critical_value
from fastreg._io.additive import AdditiveTerm
from fastreg._reporting.blocks import join_names
from fastreg._reporting.drawing import (
    GUIDE_STYLE,
    PLAIN_TEXT,
    assign_bins,
    draw_points,
    label_axes,
    resolve_axes,
    set_category_ticks,
    shorten_label,
)
from fastreg._reporting.plot_data import PlotData, unwrap_model
from fastreg._runtime.types import Array

_CURVE_POINTS, _SURFACE_POINTS = 300, 50
_RUG_BINS, _MAX_SURFACE_MARKERS = 1000, 2000
_MAX_PANELS = 36
_MAX_HORIZONTAL_LABELS, _MAX_LABELED_LEVELS = 8, 30
_PANEL_INCHES = 4.0, 3.0


@dataclass
class _Observations:
    """The complete rows of X."""

    design: AdditiveDesign
    residuals: Array | None
    """On the scale of the linear predictor. NaN for a row without a target or a weight."""


def plot_terms(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    terms: str | Sequence[str] | None = None,
    level: float = 0.95,
    residuals: bool = True,
    sample_weight: Any = None,
    offset: Any = None,
    axes: Any = None,
) -> Array:
    """A panel for each smooth of a GAM, on the scale of the linear predictor.

    A smooth is a curve with a confidence band, a tensor product is a surface, and a random effect
    is its levels' estimates in order. Returns the axes, as a one-dimensional array.

    Parameters
    ----------
    model : GAM
        Fitted. It may be the last step of a pipeline, or the result of a search.
    X : array or frame of shape (n_samples, n_features), optional
        Rows to mark, in a rug or on a surface. A model does not keep its training rows.
    y : array of shape (n_samples,), or str, optional
        Their targets, for partial residuals. A str names a column of X. By default, the response
        of ``formula`` if X has it.
    terms : str or list of str, optional
        The names in ``edf_`` to draw. By default, all of them.
    level : float
        The coverage of the bands.
    residuals : bool
        Whether to draw partial residuals: the smooth plus each row's working residual.
    sample_weight : array of shape (n_samples,) or str, optional
        A row of zero weight has no partial residual.
    offset : float, array of shape (n_samples,) or str, optional
        Partial residuals need it if the model was fitted with one.
    axes : matplotlib axes or a sequence of them, optional
        One for each panel. By default, those of a new figure.
    """
    final_model, _ = unwrap_model(model)
    if not hasattr(final_model, "_get_posterior"):
        raise TypeError(f"plot_terms needs a GAM, not {type(final_model).__name__}. Use plot_fit.")
    if not 0 < level < 1:
        raise ValueError(f"level must be a number between 0 and 1, not {level!r}.")
    if X is None and y is not None:
        raise ValueError("y needs the rows of X that it belongs to; got X=None.")
    posterior = final_model._get_posterior()
    selected, observations = _select_terms(posterior, terms), None
    if X is not None:
        observations = _read_observations(model, X, y, sample_weight, offset, residuals)
    axes = _create_axes(len(selected)) if axes is None else np.ravel(axes)
    if len(axes) != len(selected):
        raise ValueError(f"axes has {len(axes)} entries, but there are {len(selected)} terms.")
    critical_value = compute_critical_value(level, posterior.df_tests)
    for ax, term in zip(axes, selected, strict=True):
        ax.set_title(
            f"{shorten_label(term.name)}, edf {posterior.get_edf(term):.1f}",
            fontsize="medium",
            **PLAIN_TEXT,
        )
        if not term.margins:
            _draw_levels(ax, posterior, term, critical_value)
        elif len(term.margins) == 1:
            _draw_curve(ax, posterior, term, critical_value, observations)
        else:
            _draw_surface(ax, posterior, term, observations)
    return axes


def _select_terms(posterior: AdditivePosterior, names: Any) -> list[AdditiveTerm]:
    term_by_name = {term.name: term for term in posterior.basis.smooth_terms}
    names = list(term_by_name) if names is None else [names] if isinstance(names, str) else names
    listed = join_names(list(map(repr, term_by_name))) or "none"
    for name in names:
        if name not in term_by_name:
            raise ValueError(f"terms has {name!r}, but the smooth terms are: {listed}.")
    if not 0 < len(names) <= _MAX_PANELS:
        raise ValueError(
            f"plot_terms draws from 1 to {_MAX_PANELS} terms, not {len(names)}. Pass some of the "
            f"smooth terms as terms: {listed}."
        )
    return [term_by_name[name] for name in names]


def _read_observations(
    model: Any, X: Any, y: Any, sample_weight: Any, offset: Any, draws_residuals: bool
) -> _Observations:
    final_model, features = unwrap_model(model, X)
    formula = final_model._schema.formula
    has_response = formula and formula.responses
    if has_response and y is None:
        columns = set(map(str, getattr(features, "column_names", None) or features.columns))
        has_response = columns.issuperset(formula.responses[0].variables)
    residuals = None
    if draws_residuals and (y is not None or has_response):
        data = PlotData(model, X, y, sample_weight, offset)
        residuals, link = data.targets - data.fitted, final_model._get_fitted_family().link
        with np.errstate(all="ignore"):
            residuals /= link.compute_mean_derivative(link.compute_predictor(data.fitted))
    design = final_model._read_features(features)
    if (incomplete := final_model._find_incomplete_rows(design)).size:
        rows = np.delete(np.arange(design.shape[0]), incomplete)
        design, residuals = design.take(rows), None if residuals is None else residuals[rows]
    return _Observations(final_model._get_posterior().basis.create_design(design), residuals)


def _create_axes(count: int) -> Array:
    column_count = count if count <= 3 else math.ceil(math.sqrt(count))
    row_count = math.ceil(count / column_count)
    figure: Any = resolve_axes(None).figure
    figure.clear()
    figure.set_size_inches(_PANEL_INCHES[0] * column_count, _PANEL_INCHES[1] * row_count)
    return np.array([figure.add_subplot(row_count, column_count, i + 1) for i in range(count)])


def _create_grid(posterior: AdditivePosterior, term: AdditiveTerm, index: int, size: int) -> Array:
    """Equally spaced values over the fitted range of one covariate, or over its period."""
    margin = term.margins[index]
    low, high = (
        (margin.lower, margin.upper) if margin.is_cyclic else posterior.ranges[:, margin.column]
    )
    return np.linspace(low, high, size)


def _configure_axis(axis: Any, posterior: AdditivePosterior, name: str) -> float:
    """Label a covariate's axis. Returns what to add to its values, which is not 0 for dates."""
    schema = posterior.schema
    axis.set_label_text(shorten_label(name), **PLAIN_TEXT)
    if name not in [schema.variables[date.column] for date in schema.date_columns]:
        return 0.0
    axis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
    axis.set_major_formatter(ConciseDateFormatter(locator))
    return float(date2num(np.datetime64(0, "s")))


def _draw_curve(
    ax: Axes,
    posterior: AdditivePosterior,
    term: AdditiveTerm,
    critical_value: float,
    observations: _Observations | None,
) -> None:
    assert term.group is not None
    grid = _create_grid(posterior, term, 0, _CURVE_POINTS)
    values, stderr = posterior.evaluate_smooth(term, grid[:, None])
    shift = _configure_axis(ax.xaxis, posterior, term.inputs[0].name)
    is_coefficient = term.group.multiplier is not None
    ax.set_ylabel("Coefficient" if is_coefficient else "Effect")
    ax.axhline(0, linestyle=":", **GUIDE_STYLE)
    if observations is not None:
        rows, (x,) = term.read_covariates(observations.design.inputs)
        if observations.residuals is not None and not is_coefficient:
            partial = (posterior.predict(observations.design, term) + observations.residuals)[rows]
            is_finite = np.isfinite(partial)
            draw_points(ax, x[is_finite] + shift, partial[is_finite])
        if len(x):
            ticks = x[np.unique(assign_bins(x, _RUG_BINS)[0], return_index=True)[1]] + shift
            ax.vlines(ticks, 0, 0.025, "0.2", linewidths=0.5, transform=ax.get_xaxis_transform())
    (line,) = ax.plot(grid + shift, values, zorder=3)
    bounds = values - critical_value * stderr, values + critical_value * stderr
    ax.fill_between(grid + shift, *bounds, color=line.get_color(), alpha=0.3, lw=0, zorder=2.5)


def _draw_surface(
    ax: Axes, posterior: AdditivePosterior, term: AdditiveTerm, observations: _Observations | None
) -> None:
    """A third covariate is held at the middle of its range."""
    grids = [_create_grid(posterior, term, index, _SURFACE_POINTS) for index in range(2)]
    label = "Effect"
    if term.margins[2:]:
        grids.append(_create_grid(posterior, term, 2, 3)[1:2])
        label += f" at {shorten_label(term.inputs[2].name)} = {grids[2][0]:.3g}"
    points = np.column_stack([x.ravel() for x in np.meshgrid(*grids)])
    values = posterior.evaluate_smooth(term, points)[0].reshape(_SURFACE_POINTS, -1)
    x_shift = _configure_axis(ax.xaxis, posterior, term.inputs[0].name)
    y_shift = _configure_axis(ax.yaxis, posterior, term.inputs[1].name)
    x, y = grids[0] + x_shift, grids[1] + y_shift
    contours = ax.contourf(x, y, values, 14, cmap="RdBu_r", norm=CenteredNorm())
    ax.figure.colorbar(contours, ax=ax).set_label(label, **PLAIN_TEXT)
    if observations is not None:
        _, (x, y, *_) = term.read_covariates(observations.design.inputs)
        shown = slice(None, None, len(x) // _MAX_SURFACE_MARKERS + 1)
        ax.scatter(x[shown] + x_shift, y[shown] + y_shift, s=3, c="0.1", alpha=0.4, linewidths=0)


def _draw_levels(
    ax: Axes, posterior: AdditivePosterior, term: AdditiveTerm, critical_value: float
) -> None:
    (factor,) = term.inputs[0].factors
    order = np.argsort(estimates := posterior.coef[term.coefficients])
    variances = posterior.unscaled_covariance.diagonal()[term.coefficients] * posterior.dispersion
    estimates, margins = estimates[order], critical_value * np.sqrt(variances[order])
    label, positions = shorten_label(factor.name), np.arange(1.0, term.size + 1)
    if is_labeled := term.size <= _MAX_LABELED_LEVELS:
        positions = set_category_ticks(ax, [str(factor.levels[index]) for index in order])
    if is_labeled and term.size > _MAX_HORIZONTAL_LABELS:
        ax.tick_params("x", labelrotation=90, labelsize="x-small")
    ax.axhline(0, linestyle=":", **GUIDE_STYLE)
    (line,) = ax.plot(positions, estimates, "o", markersize=4 if is_labeled else 1.5, zorder=3)
    ax.vlines(positions, estimates - margins, estimates + margins, line.get_color(), alpha=0.3)
    label_axes(ax, label if is_labeled else f"Rank of {label}", "Effect")
