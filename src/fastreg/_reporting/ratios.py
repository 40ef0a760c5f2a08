"""A GLM's coefficients as odds, rate, mean or hazard ratios."""

from dataclasses import replace

import numpy as np

from fastreg._objective.losses.base import Family
from fastreg._reporting.fit_report import INTERCEPT_NAME
from fastreg._reporting.summary import Section, Summary

_QUANTITY_BY_LINK = {"logit": "odds", "log": "mean", "cloglog": "hazard"}
_COUNT_FAMILIES = ("poisson", "quasipoisson", "negative_binomial")


def exponentiate_summary(summary: Summary, family: Family) -> Summary:
    """The summary with exp(coef) and its interval. The tests do not change."""
    if (quantity := _QUANTITY_BY_LINK.get(family.link.name)) is None:
        raise ValueError(
            "exponentiate=True requires a logit, log or cloglog link, for which exp(coef) is a "
            f"ratio; this model has the {family.link.name} link."
        )
    if quantity == "mean" and family.name in _COUNT_FAMILIES:
        quantity = "rate"
    first, notes = summary.sections[0], list(summary.notes)
    if "stderr" in first.columns:
        notes.append("Ratios have delta-method standard errors, and tests against a ratio of 1.")
    if first.row_names and first.row_names[0] == INTERCEPT_NAME:
        notes.append(f"The intercept's row is the baseline {quantity}, not a ratio.")
    sections = [_exponentiate_section(x, f"{quantity}_ratio") for x in summary.sections]
    return replace(summary, sections=sections, notes=notes)


def _exponentiate_section(section: Section, ratio_name: str) -> Section:
    columns = dict(section.columns)
    with np.errstate(over="ignore", invalid="ignore"):  # a ratio beyond float64 shows as inf
        ratios = np.exp(columns.pop("coef"))
        if "stderr" in columns:
            columns["stderr"] = ratios * columns["stderr"]
            columns |= {name: np.exp(columns[name]) for name in ("lower", "upper")}
    return replace(section, columns={ratio_name: ratios} | columns, zero_label="ratios of 1")
