"""The summaries of fitted models, with and without standard errors."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._estimators.base import Estimator
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.missing_inference import InferenceError
from fastreg._inference.covariance import CoefficientCovariance
from fastreg._inference.inference import Inference
from fastreg._io.schema import Schema
from fastreg._reporting.blocks import join_names, make_printable
from fastreg._reporting.covariance_notes import describe_covariance, explain_covariance
from fastreg._reporting.fit_report import FitReport
from fastreg._reporting.summary import Summary
from fastreg._runtime.types import Array


@dataclass(frozen=True)
class _DesignNames(Sequence[str]):
    """A schema's ``design_names``, computed on access."""

    schema: Schema
    column_count: int

    def __len__(self) -> int:
        return self.column_count

    def __getitem__(self, index: Any) -> Any:
        return self.schema.get_design_name(index)

    def __iter__(self) -> Iterator[str]:
        return iter(self.schema.design_names)


def describe_model(model: Any, title: str, coefficient_schema: Schema | None = None) -> FitReport:
    """A report with the names of a fitted model's variables, and no statistics.

    ``coefficient_schema`` names the entries of ``coef_``, where the model's own schema does not.
    """
    model._check_is_fitted()
    schema, report = model._schema, FitReport(title)
    coef = np.atleast_2d(getattr(model, "coef_", ()))
    responses = list(map(str, schema.target_names or filter(None, [schema.response_name])))
    classes = getattr(model, "classes_", np.empty(0)).tolist()
    if len(coef) > 1 and classes:
        report.headings = list(map(str, classes))
    elif len(coef) > 1:
        report.headings = report.target_names = responses or [f"y{k}" for k in range(len(coef))]
    if responses:
        report.header["Response"] = join_names(list(map(make_printable, responses)))
    if len(classes) == 2 and classes != [0, 1]:
        report.header["Positive class"] = str(classes[1])
    if schema.formula is not None:
        report.header["Formula"] = " ".join(schema.formula.text.split())
    if getattr(model, "_has_offset", False) or (schema.formula and schema.formula.offsets):
        report.header["Offset"] = "yes"
    if hasattr(model, "coef_"):
        _describe_terms(report, coefficient_schema or schema, coef.shape[1])
    if model.n_dropped_:
        report.notes.append(f"Rows dropped for missing values: {model.n_dropped_:,}.")
    return report


def _describe_terms(report: FitReport, schema: Schema, column_count: int) -> None:
    report.coef_names = _DesignNames(schema, column_count)
    terms = schema.terms if schema.has_grouped_columns else ()
    report.term_columns = {
        term.name: term.columns
        for term in terms
        if len(term.columns) > 1 or any(factor.levels for factor in term.factors)
    }
    report.references = {name: str(x) for term in terms for name, x in term.references.items()}
    if report.references:
        report.header["Reference levels"] = ", ".join(
            f"{make_printable(name)} = {make_printable(level)}"
            for name, level in report.references.items()
        )


def describe_penalty(model: Any) -> str:
    """The parameters that define the penalty, except those that the model chose."""
    model = model._restore_fit_parameters()
    parameters = model.get_params(deep=False)
    strength = "alpha" if parameters.get("C") is None else "C"
    settings = [
        f"{name}={join_names([f'{x:g}' for x in np.ravel(parameters[name])])}"
        for name in (strength, "l1_ratio")
        if name in parameters and not hasattr(model, f"{name}_")
    ]
    settings += [f"{name}=True" for name in ("standardize", "positive") if getattr(model, name, 0)]
    names = "penalty_factor", "feature_groups"
    settings += [f"with {name}" for name in names if parameters.get(name) is not None]
    return ", ".join(settings)


def add_row_count(model: Any, report: FitReport) -> None:
    if hasattr(model, "_n_samples"):  # older files do not have it
        report.statistics["Observations"] = model._n_samples
        report.compared.append("Observations")


def describe_penalized_fit(model: Any, report: FitReport, remedy: str) -> None:
    """``remedy`` says how to obtain standard errors."""
    if penalty := describe_penalty(model):
        report.header["Penalty"] = penalty
    add_row_count(model, report)
    count = np.count_nonzero(model.coef_, axis=1 if report.target_names else None)
    statistics = {"Nonzero coefficients": count}
    for name in ("alpha", "l1_ratio"):
        if (chosen := getattr(model, f"{name}_", None)) is not None:
            statistics[f"Chosen {name}"] = chosen
    report.statistics |= statistics
    report.compared += statistics
    report.notes[:0] = [
        "Penalized or constrained coefficients are biased, so they have no standard errors.",
        f"For those, {remedy}.",
    ]


def create_untested_summary(model: Any, report: FitReport) -> Summary:
    """A summary whose table has only the coefficients."""
    coef = np.atleast_2d(model.coef_)
    table = np.column_stack([np.broadcast_to(model.intercept_, len(coef)), coef])
    is_zero = table == 0
    is_zero[:, 0] = False
    has_intercept = model._restore_fit_parameters()._has_intercept
    return report.create_summary({"coef": table}, has_intercept=has_intercept, is_zero=is_zero)


class InferenceSummary(Estimator):
    """The summary of a model with standard errors. Subclasses extend ``_describe_fit``."""

    aliased_: Array
    _get_inference: Callable[[], Inference]
    _create_covariance: Callable[[], CoefficientCovariance]
    _compute_table: Callable[..., dict[str, Array]]
    _compute_loglik: Callable[[], Array]
    _compute_criterion: Callable[[float], Array]

    def _get_title(self) -> str:
        raise NotImplementedError

    def _get_coefficient_schema(self) -> Schema:
        """The schema whose design columns are the entries of ``coef_``."""
        return self._schema

    def _add_goodness_of_fit(self, report: FitReport) -> None:
        """Add the statistics that come between the counts and the likelihood."""

    def _explain_covariance(self, coef_names: Sequence[str]) -> list[str]:
        return explain_covariance(self._create_covariance(), coef_names)

    def _summarize_without_tests(self) -> Summary | None:
        """The summary of a fit whose coefficients have no tests by design. None for others."""
        return None

    def _describe_fit(self) -> FitReport:
        """Everything in the summary except the coefficients, for all targets at once."""
        inference = self._get_inference()
        report = describe_model(self, self._get_title(), self._get_coefficient_schema())
        report.header["Standard errors"] = describe_covariance(inference)
        report.statistics["Observations"] = inference.n_samples
        report.statistics["Residual df"] = inference.df_resid
        report.compared.append("Observations")
        self._add_goodness_of_fit(report)
        with suppress(InferenceError):  # some models have no likelihood
            report.statistics |= {
                "Log-likelihood": self._compute_loglik(),
                "AIC": self._compute_criterion(2),
                "BIC": self._compute_criterion(math.log(inference.n_samples)),
            }
            report.compared += ["AIC", "BIC"]
        if self.aliased_.any():
            report.notes.append(
                "The data do not determine the coefficients shown as aliased: their columns are "
                "constant or linearly dependent."
            )
        report.notes += self._explain_covariance(report.coef_names)
        return report

    @use_snapshot
    def summary(self, level: float = 0.95) -> Summary:
        """The coefficients with their tests and intervals, and the statistics of the fit.

        Parameters
        ----------
        level : float
            The intervals' coverage.
        """
        if (summary := self._summarize_without_tests()) is not None:
            return summary
        inference, table = self._get_inference(), self._compute_table(level)
        names = {"statistic": "z" if inference.df_tests == np.inf else "t"}
        report = self._describe_fit()
        report.header["Intervals"] = f"{100 * level:g}%"
        return report.create_summary(
            {names.get(key, key): values for key, values in table.items()},
            has_intercept=inference.column_whitening.has_intercept,
            aliased=self._create_covariance().aliased,
        )
