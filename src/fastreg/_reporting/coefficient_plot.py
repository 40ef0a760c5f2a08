"""The plot of coefficients or marginal effects with their confidence intervals."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from fastreg._reporting.drawing import (
    GUIDE_STYLE,
    PLAIN_TEXT,
    add_legend,
    resolve_axes,
    shorten_label,
)
from fastreg._reporting.fit_report import INTERCEPT_NAME
from fastreg._reporting.plot_data import drop_none, unwrap_model
from fastreg._reporting.quantile_plot import has_several_quantiles, plot_quantile_curves
from fastreg._reporting.summary import Section
from fastreg._reporting.table import Table

_MAX_ROWS = 100
_MAX_SERIES = 10  # the colors in matplotlib's cycle
_MARKERS = "os^Dv"


def plot_coefficients(
    models: Any,
    *,
    terms: Collection[str] | None = None,
    level: float = 0.95,
    exponentiate: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw each coefficient with its confidence interval, for one model or several side by side.

    A model with several quantiles is drawn as curves across them, with a panel for each of up to 24
    coefficients unless ``ax`` is given. The result is then the first panel.

    Parameters
    ----------
    models : fitted estimator, Table or dict
        A model with coefficients, the result of ``marginal_effects``, or up to 10 of them by name.
    terms : list of str, optional
        The terms or coefficients to show, in order. By default, all but the intercept and those
        that a penalty set to zero in every model. The limit is 100 coefficients.
    level : float
        The intervals' coverage. A Table has its own, and a penalized model has no intervals.
    exponentiate : bool
        Whether to show a GLM's odds or rate ratios, on a logarithmic axis.
    ax : matplotlib Axes, optional
        Where to draw. By default, a new figure whose height fits the rows.
    """
    named = models if isinstance(models, Mapping) else {"": models}
    by_model = {str(name): _read_sections(x, level, exponentiate) for name, x in named.items()}
    series = [
        (": ".join(filter(None, [name, section.heading])), section)
        for name, sections in by_model.items()
        for section in sections
    ]
    names = list(dict.fromkeys(_select_names([section for _, section in series], terms)))
    if any(map(has_several_quantiles, by_model.values())):
        return plot_quantile_curves(by_model, names, level, ax)
    if not 0 < len(series) <= _MAX_SERIES:
        raise ValueError(f"models has {len(series):,} models or targets; pass 1 to {_MAX_SERIES}.")
    if not 0 < len(names) <= _MAX_ROWS:
        raise ValueError(
            f"There are {len(names):,} coefficients to draw. Select 1 to {_MAX_ROWS} with terms."
        )

    ax = resolve_axes(ax, height=1.4 + len(names) * (0.16 + 0.08 * len(series)))
    ax.axvline(float(exponentiate), **GUIDE_STYLE)
    entries, has_intervals = [], False
    for index, (name, section) in enumerate(series):
        row_by_name = {row_name: row for row, row_name in enumerate(section.row_names)}
        positions = np.flatnonzero([row_name in row_by_name for row_name in names])
        rows = [row_by_name[names[position]] for position in positions]
        heights = positions + (index - (len(series) - 1) / 2) * min(0.22, 0.7 / len(series))
        estimates = section.columns[section.estimate_name][rows]
        if section.aliased is not None:
            estimates = np.where(section.aliased[rows], np.nan, estimates)
        (points,) = ax.plot(estimates, heights, _MARKERS[index % len(_MARKERS)], ms=4.5, zorder=3)
        style: dict[str, Any] = {"color": points.get_color()}
        if "lower" in section.columns:
            lower, upper = (section.columns[bound][rows] for bound in ("lower", "upper"))
            ax.hlines(heights, lower, upper, linewidth=1.4, **style)
            has_intervals, estimates = True, estimates + lower
        for height in heights[np.isnan(estimates)]:  # a blank would read as an absent term
            style |= {"transform": ax.get_yaxis_transform(), "va": "center", "fontsize": "x-small"}
            ax.text(0.99, height, "not determined", ha="right", **style)
        entries.append((points, name))
    if exponentiate:
        _set_ratio_axis(ax)
    ax.set_yticks(range(len(names)), list(map(shorten_label, names)), **PLAIN_TEXT)
    ax.set_ylim(len(names) - 0.5, -0.5)
    if any(name for name, _ in series):
        add_legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    labels = dict.fromkeys(_describe_estimate(section) for _, section in series)
    has_table = any(isinstance(model, Table) for model in named.values())
    suffix = " with interval" if has_table else f" with {100 * level:g}% interval"
    ax.set_xlabel(" or ".join(labels).capitalize() + suffix * has_intervals)
    return ax


def _read_sections(model: Any, level: float, exponentiate: bool) -> Sequence[Section]:
    model, _ = unwrap_model(model)
    if exponentiate and not hasattr(model, "_get_fitted_family"):
        raise ValueError(f"exponentiate=True needs a GLM, not {type(model).__name__}.")
    if isinstance(model, Table) and "effect" in model.columns:
        return [Section({}, model.index, {name: model[name] for name in model.columns})]
    if hasattr(model, "_check_is_fitted"):
        model._check_is_fitted()
    if not hasattr(model, "coef_names_"):
        raise ValueError(
            "models must be fastreg models with coefficients, or results of marginal_effects; "
            f"this {type(model).__name__} is neither."
        )
    has_tests = hasattr(model, "conf_int") and (exponentiate or hasattr(model, "stderr_"))
    if has_tests or hasattr(model, "quantiles_"):
        return model.summary(level, **drop_none(exponentiate=exponentiate or None)).sections
    coef, names = np.atleast_2d(model.coef_), list(model.coef_names_)
    headings = getattr(model, "classes_", model._schema.target_names) if len(coef) > 1 else [""]
    return [
        Section(
            {},
            names,
            {"coef": row},
            f"y{k}" if headings is None else str(headings[k]),
            is_zero=row == 0,
        )
        for k, row in enumerate(coef)
    ]


def _select_names(sections: list[Section], terms: Collection[str] | None) -> Iterator[str]:
    if terms is None:
        for section in sections:
            shown = range(len(section.row_names))
            for row in shown if section.is_zero is None else np.flatnonzero(~section.is_zero):
                if (name := section.row_names[int(row)]) != INTERCEPT_NAME:
                    yield name
        return
    all_names = [name for section in sections for name in section.row_names]
    for term in [terms] if isinstance(terms, str) else terms:
        names = [x.row_names[row] for x in sections for row in x.term_rows.get(term, ())]
        names = names or [x for x in all_names if x == term or x.startswith(f"{term}[")]
        if not names:
            raise ValueError(
                f"terms must name terms or coefficients, such as {all_names[:10]}, not {term!r}."
            )
        yield from names


def _describe_estimate(section: Section) -> str:
    name = section.estimate_name
    return {"coef": "coefficient", "effect": "average marginal effect"}.get(
        name, name.replace("_", " ")
    )


def _set_ratio_axis(ax: Axes) -> None:
    """A logarithmic axis with plain labels, since ratios often span less than a decade."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

    ax.set_xscale("log")
    low, high = ax.get_xlim()
    multiples = (1, 2, 5) if high < 1000 * low else (1,)
    locator = (
        MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]) if high < 8 * low else LogLocator(10, multiples)
    )
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
