"""The summaries of the selectors."""

from typing import Any

import numpy as np

from fastreg._estimators.reports import (
    add_row_count,
    create_untested_summary,
    describe_model,
    describe_penalized_fit,
)
from fastreg._reporting.fit_report import FitReport
from fastreg._reporting.summary import Section, Summary
from fastreg._reporting.table import Table
from fastreg._runtime.types import Array

_NEARBY_SIZE_COUNT = 5  # on each side of the chosen size
_REFIT_REMEDY = (
    "fit LinearRegression to transform(X), on other rows than those that chose the columns"
)
_CRITERION_NAMES = {"aic": "AIC", "bic": "BIC", "cp": "Cp", "cv": "cv_error"}
_SCORE_NAMES = {"f": "F", "correlation": "correlation", "mutual_info": "mutual_info"}


def summarize_subset_selector(model: Any) -> Summary:
    model = model._restore_fit_parameters()
    report = describe_model(model, f"Subset selection ({model.method})")
    criterion = _CRITERION_NAMES[model.criterion]
    if model.n_features is not None:
        report.header["Size chosen by"] = f"n_features={model.n_features}"
    else:
        report.header["Size chosen by"] = criterion.replace("cv_error", "cross-validation")
    path = model.path_
    chosen = int(np.flatnonzero(path.sizes == model.n_features_)[0])
    add_row_count(model, report)
    _add_feature_counts(model, report)
    report.statistics["Residual sum of squares"] = path.rss[chosen]
    stop = min(chosen + _NEARBY_SIZE_COUNT + 1, len(path.sizes))
    rows = range(max(chosen - _NEARBY_SIZE_COUNT, 0), stop)
    names = model._schema.input_names
    columns = {
        "change": [_describe_change(path.supports, row, names) for row in rows],
        "rss": path.rss[rows],
        criterion: path.scores[rows],
    }
    sizes = [f"{path.sizes[row]}{' (chosen)' * (row == chosen)}" for row in rows]
    report.tables.append(Table("Best subset by size", sizes, columns, index_name="size"))
    report.notes[:0] = [
        "Selection biases the coefficients, so they have no standard errors or tests.",
        f"For those, {_REFIT_REMEDY}.",
    ]
    return create_untested_summary(model, report)


def _describe_change(supports: Array, row: int, names: list[str]) -> str:
    """The columns that a subset adds to the next smaller one, and those that it drops."""
    current = supports[row]
    previous = supports[row - 1] if row else np.zeros_like(current)
    changed = np.flatnonzero(current != previous)
    return ", ".join(f"{'+' if current[index] else '-'}{names[index]}" for index in changed)


def summarize_lasso_selector(model: Any) -> Summary:
    report = describe_model(model, "Lasso selection")
    describe_penalized_fit(model, report, _REFIT_REMEDY)
    _add_feature_counts(model, report)
    chosen = np.flatnonzero(model.support_)
    chosen, names = chosen[np.argsort(model.ranking_[chosen])], model._schema.input_names
    columns = {"rank": model.ranking_[chosen], "entry_alpha": model.entry_alphas_[chosen]}
    if chosen.size:
        title = "Selected features, in order of entry"
        report.tables.append(Table(title, [names[index] for index in chosen], columns))
    return create_untested_summary(model, report)


def summarize_filter_selector(model: Any) -> Summary:
    model = model._restore_fit_parameters()
    report = describe_model(model, "Filter selection")
    _add_feature_counts(model, report)
    order, names = np.argsort(model.ranking_), model._schema.input_names
    columns = {"rank": model.ranking_, _SCORE_NAMES[model.method]: model.scores_}
    if model.pvalues_ is not None:
        columns["pvalue"] = model.pvalues_
        report.notes.append("The p-values are not adjusted for the number of columns.")
    columns["selected"] = model.support_
    section = Section(
        report.statistics,
        [names[index] for index in order.tolist()],
        {name: values[order] for name, values in columns.items()},
        is_zero=~model.support_[order],
        zero_label="unselected",
    )
    return Summary(
        report.title, [section], report.notes, report.header, _compared_facts=report.compared
    )


def _add_feature_counts(model: Any, report: FitReport) -> None:
    report.statistics["Candidate features"] = len(model.support_)
    report.statistics["Selected features"] = np.count_nonzero(model.support_)
    report.compared.append("Selected features")
