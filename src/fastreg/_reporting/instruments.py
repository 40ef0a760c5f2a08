"""The part of a summary that describes instruments and their diagnostic tests."""

import numpy as np

from fastreg._inference.hypothesis_tests import compute_f_pvalues
from fastreg._inference.inference import Inference
from fastreg._inference.instrument_tests import InstrumentTests
from fastreg._io.formula.parser import Formula
from fastreg._reporting.blocks import make_printable
from fastreg._reporting.fit_report import FitReport
from fastreg._reporting.table import Table

MIN_STRONG_F = 10
"""Staiger and Stock's rule: below it, the bias may exceed a tenth of that of least squares."""
_LIKELIHOOD_STATISTICS = ("Log-likelihood", "AIC", "BIC")


def describe_instruments(
    report: FitReport,
    formula: Formula,
    names: list[str],
    tests: InstrumentTests,
    inference: Inference,
) -> None:
    """Turn the report of a least-squares fit into that of two stages. ``names`` are endogenous."""
    report.title = f"{'Weighted two' if inference.is_weighted else 'Two'}-stage least squares"
    for label, role in (("Endogenous", "endogenous"), ("Instruments", "instrument")):
        report.header[label] = ", ".join(_get_term_variables(formula, role))
    for label in _LIKELIHOOD_STATISTICS:
        report.statistics.pop(label, None)
    report.compared = [x for x in report.compared if x not in _LIKELIHOOD_STATISTICS]
    report.statistics |= _list_statistics(names, tests, inference)
    report.compared += [
        x for x in report.statistics if x.startswith(("First-stage", "Conditional"))
    ]

    columns = {
        "F": tests.first_stage_f,
        "df": [tests.instrument_rank] * len(names),
        "pvalue": tests.first_stage_pvalues,
        "partial R-squared": tests.partial_r2,
    }
    if len(names) > 1:
        columns["conditional F"] = tests.conditional_f
    report.tables.append(Table("First stages", names, columns))
    report.notes += _explain_weakness(names, tests) + _explain_shared_variables(formula)


def _list_statistics(
    names: list[str], tests: InstrumentTests, inference: Inference
) -> dict[str, object]:
    statistics: dict[str, object] = {}
    if len(names) == 1:
        statistics["First-stage F"] = tests.first_stage_f[0]
    else:
        statistics["Conditional F (minimum)"] = np.fmin.reduce(tests.conditional_f)
    df = inference.cluster_df or inference.df_resid - tests.wu_hausman_df
    statistics["Wu-Hausman F"] = tests.wu_hausman
    statistics["Wu-Hausman p-value"] = compute_f_pvalues(tests.wu_hausman, tests.wu_hausman_df, df)
    if count := tests.overidentification_df:
        label = "Sargan" if inference.cov_type == "classical" else "Hansen J"
        statistics[label], statistics[f"{label} df"] = tests.overidentification, count
        pvalues = compute_f_pvalues(tests.overidentification / count, count, np.inf)
        statistics[f"{label} p-value"] = pvalues
    return statistics


def _explain_weakness(names: list[str], tests: InstrumentTests) -> list[str]:
    def list_names(mask: np.ndarray) -> str:
        return ", ".join(make_printable(names[index]) for index in np.flatnonzero(mask))

    notes = []
    is_singular = np.isnan(tests.conditional_f) & ~np.isnan(tests.classical_conditional_f)
    if is_singular.any():
        notes.append(
            f"The first-stage tests of {list_names(is_singular)} are nan: the robust covariance of "
            "the instruments' coefficients is singular, as it is with no more clusters than "
            "instruments. Their strength is judged by the classical F."
        )
    if (np.isnan(tests.classical_conditional_f) & ~np.isnan(tests.partial_r2)).any():
        notes.append(
            "The first stages have no residual degrees of freedom, so the fit is least squares."
        )
    conditional_f = np.where(is_singular, tests.classical_conditional_f, tests.conditional_f)
    is_weak = conditional_f < MIN_STRONG_F
    if is_weak.any():
        notes.append(
            f"The instruments are weak: the {'conditional' if len(names) > 1 else 'first-stage'} F "
            f"of {list_names(is_weak)} is below {MIN_STRONG_F}. The coefficients are biased toward "
            "those of least squares, and their tests and intervals are unreliable."
        )
    return notes


def _get_term_variables(formula: Formula, role: str) -> dict[str, set[str]]:
    """The printable name of each term that has ``role``, with the variables that it reads."""
    return {
        make_printable(":".join(x.text for x in term)): {v for x in term for v in x.variables}
        for term, term_role in zip(formula.terms, formula.roles, strict=True)
        if term_role == role
    }


def _explain_shared_variables(formula: Formula) -> list[str]:
    """For a term such as d:x outside [d ~ z], which is its own instrument."""
    variable_sets = _get_term_variables(formula, "endogenous").values()
    endogenous = {name for variables in variable_sets if len(variables) == 1 for name in variables}
    return [
        f"The term {name} reads an endogenous variable, but is treated as exogenous, which biases "
        "the fit. Move it before the ~ in the brackets, and add an instrument for it."
        for name, variables in _get_term_variables(formula, "exogenous").items()
        if variables & endogenous
    ]
