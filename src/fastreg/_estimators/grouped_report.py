"""The summary of a ``GroupedRegression``."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from fastreg._estimators.parameters import (
    NONE,
    OPEN_FRACTION,
    create_choice_rule,
    create_integer_rule,
)
from fastreg._estimators.reports import describe_model
from fastreg._inference.autocorrelation import rank_times, resolve_max_lag
from fastreg._inference.fama_macbeth import compute_finite_mean, compute_mean_table
from fastreg._io.keys import GroupKeys
from fastreg._io.labels import Labels
from fastreg._reporting.blocks import join_names, make_printable
from fastreg._reporting.summary import Summary
from fastreg._runtime.types import Array
from fastreg._solvers.multi_fit.result import FitArrays


def _stack_estimates(fits: FitArrays) -> Array:
    """Of shape (1 + p, n_targets, n_groups), with the intercept first."""
    return np.concat([fits.intercept.T[None], fits.coef.T])


def compute_mean_coef(fits: FitArrays) -> Array:
    """Of shape (1 + p, n_targets), over the groups that determine all their coefficients."""
    estimates = _stack_estimates(fits)
    estimates[:, np.isnan(estimates).any(axis=0)] = np.nan
    return compute_finite_mean(estimates)


def _order_by_time(keys: GroupKeys) -> Array:
    if len(keys.names) > 1:
        raise ValueError(
            f"cov_type='newey-west' needs one key column, of times, but groups has "
            f"{len(keys.names)}: {list(keys.names)}."
        )
    try:
        return np.argsort(rank_times(Labels(np.arange(len(keys)), keys.to_numpy())))
    except ValueError as error:
        raise ValueError(f"cov_type='newey-west' reads groups as the time, and {error}") from None


def summarize_grouped_fit(model: Any, level: float, cov_type: str, max_lag: int | None) -> Summary:
    OPEN_FRACTION.check("level", level)
    create_choice_rule("fama-macbeth", "newey-west").check("cov_type", cov_type)
    (NONE | create_integer_rule(0)).check("max_lag", max_lag)
    fits, keys, errors = model._fits, model._keys, "Fama-MacBeth"
    estimates = _stack_estimates(fits).swapaxes(0, 1)
    if cov_type == "newey-west":
        estimates = estimates[..., _order_by_time(keys)]
        max_lag = resolve_max_lag(max_lag, len(keys))
        errors += f", Newey-West (max_lag={max_lag})"
    elif max_lag is not None:
        raise ValueError(f"max_lag needs cov_type='newey-west', not {cov_type!r}.")
    table = compute_mean_table(estimates, max_lag or 0, level)
    mean_model = SimpleNamespace(
        coef_=table["coef"][:, 1:],
        n_dropped_=model.n_dropped_,
        _schema=model._schema,
        _check_is_fitted=model._check_is_fitted,
    )
    report = describe_model(mean_model, "Grouped regression: mean coefficients")
    report.header["Grouped by"] = join_names(list(map(make_printable, keys.names)))
    if model.alpha:
        report.header["Penalty"] = f"alpha={model.alpha:g}"
        report.notes.append("The penalty biases each group's coefficients, and so their mean.")
    report.header |= {"Standard errors": errors, "Intervals": f"{100 * level:g}%"}
    report.statistics = {
        "Observations": fits.n_samples.sum(axis=0),
        "Groups": np.count_nonzero(fits.n_samples, axis=0),
        "Mean R²": compute_finite_mean(fits.r2.T),
    }
    report.compared += report.statistics
    if (table["groups"] == len(keys)).all():
        del table["groups"]
    else:
        report.notes.append("Each mean is over the groups that determine that coefficient.")
    if np.isnan(table["stderr"]).any():
        report.notes.append("A standard error needs two groups or more, and is otherwise nan.")
    return report.create_summary(table, has_intercept=model._has_intercept)
