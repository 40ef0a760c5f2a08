"""The summary of a generalized linear model."""

from collections.abc import Callable

import numpy as np
from scipy import special

from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.inference import CONSTRAINED, PENALIZED, CoefficientInference
from fastreg._estimators.parameters import BOOLEAN
from fastreg._estimators.reports import (
    create_untested_summary,
    describe_model,
    describe_penalized_fit,
)
from fastreg._objective.losses import FAMILIES
from fastreg._objective.losses.base import Family
from fastreg._reporting.fit_report import FitReport
from fastreg._reporting.ratios import exponentiate_summary
from fastreg._reporting.summary import Summary
from fastreg._runtime.types import Array

# Overdispersion is reported if it is significant, and large enough to change errors by a tenth.
_MIN_OVERDISPERSION = 1.2
_MAX_OVERDISPERSION_PVALUE = 0.001


class GLMSummary(CoefficientInference):
    deviance_: float
    null_deviance_: float
    _get_fitted_family: Callable[[], Family]
    _is_separated: Callable[[], bool]

    @property
    def r2_(self) -> float:
        raise NotImplementedError

    def _compute_criterion(self, parameter_cost: float) -> Array:
        theta_cost = parameter_cost * self._get_fitted_family().estimates_theta
        return super()._compute_criterion(parameter_cost) + theta_cost

    @use_snapshot
    def summary(self, level: float = 0.95, *, exponentiate: bool = False) -> Summary:
        """The coefficients and the statistics of the fit. Penalized coefficients have no tests.

        Parameters
        ----------
        level : float
            The intervals' coverage.
        exponentiate : bool
            Whether to show exp(coef) and its interval: odds ratios for the logit link, rate or
            mean ratios for the log link, and hazard ratios for the complementary log-log link.
        """
        BOOLEAN.check("exponentiate", exponentiate)
        self._check_is_fitted()
        if self._inference in (PENALIZED, CONSTRAINED):
            summary = self._create_penalized_summary()
        else:
            summary = super().summary(level)
        return exponentiate_summary(summary, self._get_fitted_family()) if exponentiate else summary

    def _create_penalized_summary(self) -> Summary:
        report = describe_model(self, self._get_title())
        setting = self._restore_fit_parameters()._get_unpenalized_setting()
        if self._inference == CONSTRAINED:
            setting += " and positive=False"
        describe_penalized_fit(self, report, f"refit with {setting}")
        self._add_deviances(report)
        return create_untested_summary(self, report)

    def _get_title(self) -> str:
        family = self._get_fitted_family()
        power = f" (power {family.power:g})" if family.name == "tweedie" else ""
        name = family.name.replace("_", " ")
        return f"Generalized linear model: {name} family{power}, {family.link.name} link"

    def _describe_fit(self) -> FitReport:
        report = super()._describe_fit()
        family = self._get_fitted_family()
        if not family.is_quadratic and np.isnan(self._compute_loglik()[0]):
            names = ("Log-likelihood", "AIC", "BIC")
            report.statistics = {k: v for k, v in report.statistics.items() if k not in names}
            report.compared = [name for name in report.compared if name not in names]
        return report

    def _add_theta(self, report: FitReport) -> None:
        family = self._get_fitted_family()
        if family.theta is None:
            return
        report.statistics["Theta"] = family.theta
        report.compared.append("Theta")
        if not np.isnan(family.theta_stderr):
            report.statistics["Theta standard error"] = family.theta_stderr
        elif family.estimates_theta and family.theta == np.inf:
            report.notes.append("y is not overdispersed, so this is the Poisson fit.")

    def _add_deviances(self, report: FitReport) -> None:
        report.statistics |= {
            "Deviance": self.deviance_,
            "Null deviance": self.null_deviance_,
            "Deviance explained": self.r2_,
        }
        report.compared.append("Deviance explained")
        self._add_theta(report)
        if self._is_separated():
            report.notes.append(
                "Separation leaves some coefficients without a finite estimate: see nan."
            )

    def _add_goodness_of_fit(self, report: FitReport) -> None:
        inference, family = self._get_inference(), self._get_fitted_family()
        statistics, rank = report.statistics, inference.model_df
        statistics["Model df"] = rank
        self._add_deviances(report)
        if family.is_quadratic:
            statistics["Residual scale"] = inference.dispersion[0] ** 0.5
        elif not family.has_known_dispersion:
            statistics["Dispersion"] = inference.dispersion[0]
            report.compared.append("Dispersion")
        elif inference.pearson_dispersion is not None:  # older files do not have it
            self._add_pearson_dispersion(report, inference.pearson_dispersion)
        # The likelihood-ratio test assumes independent rows with the family's variance.
        if inference.has_known_scale and inference.meat is None and not inference.n_absorbed:
            ratio = max(self.null_deviance_ - self.deviance_, 0)
            statistics["Likelihood-ratio p-value"] = special.chdtrc(rank, ratio) if rank else np.nan
        elif self._is_separated():  # Wald's test needs finite estimates
            statistics |= {"F": np.nan, "F p-value": np.nan}
        else:
            statistics |= {"F": inference.f_value[0], "F p-value": inference.f_p_value[0]}

    def _add_pearson_dispersion(self, report: FitReport, dispersion: float) -> None:
        """For a family that assumes a dispersion of 1."""
        inference, df = self._get_inference(), self._get_inference().df_resid
        report.statistics["Pearson dispersion"] = dispersion
        # The saturated likelihood is 1 only for a y of 0 and 1, which cannot be overdispersed.
        if self._compute_loglik()[0] == -self.deviance_ / 2:
            return
        report.compared.append("Pearson dispersion")
        pvalue = special.chdtrc(df, df * dispersion)
        if not (dispersion > _MIN_OVERDISPERSION and pvalue < _MAX_OVERDISPERSION_PVALUE):
            return
        note = f"The counts are overdispersed: Pearson's dispersion is {dispersion:,.2f}, not 1."
        if inference.meat is not None:
            report.notes.append(f"{note} These standard errors allow for it.")
            return
        quasi_family = f"quasi{self._get_fitted_family().name}"
        alternative = f" or family={quasi_family!r}" if quasi_family in FAMILIES else ""
        report.notes += [
            note,
            f"The standard errors are too small, by a factor of about {dispersion**0.5:,.1f}. "
            f"Refit with cov_type='HC1'{alternative}.",
        ]
