"""The fitted statistics and the summary of an additive model."""

import math
from collections.abc import Callable

import numpy as np

from fastreg._estimators.base import Estimator
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.parameters import OPEN_FRACTION
from fastreg._estimators.reports import describe_model
from fastreg._inference.additive.posterior import AdditivePosterior
from fastreg._inference.additive.term_tests import compute_term_test
from fastreg._inference.hypothesis_tests import compute_critical_value, compute_t_pvalues
from fastreg._objective.losses.base import Family
from fastreg._reporting.blocks import join_names, make_printable
from fastreg._reporting.fit_report import FitReport
from fastreg._reporting.summary import Summary
from fastreg._reporting.table import Table
from fastreg._runtime.types import Array

_MAX_BASIS_PVALUE = 0.001
_MIN_OVERDISPERSION = 1.5


class GAMReport(Estimator):
    deviance_: float
    null_deviance_: float
    loglik_: float
    _posterior: AdditivePosterior
    _basis_pvalues: Array
    _is_separated: bool
    _get_fitted_family: Callable[[], Family]

    def _get_posterior(self) -> AdditivePosterior:
        self._check_is_fitted()
        return self._posterior

    @property
    @use_snapshot
    def term_names_(self) -> Array:
        """The name of each column of ``predict_terms``: parametric terms, then smooths."""
        return np.array([term.name for term in self._get_posterior().basis.terms], dtype=object)

    @property
    @use_snapshot
    def coef_names_(self) -> Array:
        """The name of each entry of ``coef_``."""
        return np.array(self._get_posterior().basis.parametric_names, dtype=object)

    @property
    @use_snapshot
    def coef_(self) -> Array:
        """The coefficients of the parametric terms."""
        posterior = self._get_posterior()
        return posterior.coef[: posterior.basis.parametric_count].copy()

    @property
    @use_snapshot
    def intercept_(self) -> float:
        """The constant of the linear predictor."""
        return self._get_posterior().intercept

    @property
    @use_snapshot
    def stderr_(self) -> Array:
        """The standard error of each entry of ``coef_``: NaN where the data do not determine it."""
        return self._get_posterior().compute_parametric_stderr()[1:]

    @property
    @use_snapshot
    def pvalues_(self) -> Array:
        """The two-sided p-value for each entry of ``coef_`` being zero."""
        return self._compute_table()["pvalue"][1:]

    @use_snapshot
    def conf_int(self, level: float = 0.95) -> Array:
        """The lower and upper confidence bounds of each entry of ``coef_``, as two columns.

        Parameters
        ----------
        level : float
            The coverage.
        """
        table = self._compute_table(level)
        return np.column_stack([table["lower"], table["upper"]])[1:]

    @property
    @use_snapshot
    def edf_(self) -> dict[str, float]:
        """The effective degrees of freedom of each smooth and random effect, by name."""
        posterior = self._get_posterior()
        return {term.name: posterior.get_edf(term) for term in posterior.basis.smooth_terms}

    @property
    @use_snapshot
    def smoothing_(self) -> dict[str, float | tuple[float, ...]]:
        """Their smoothing parameters, by name. A tensor product has one for each covariate."""
        posterior = self._get_posterior()
        values = [posterior.smoothing[rows].tolist() for rows in posterior.basis.penalty_slices]
        pairs = zip(posterior.basis.smooth_terms, values, strict=True)
        return {term.name: tuple(x) if x[1:] else x[0] for term, x in pairs}

    @property
    @use_snapshot
    def df_resid_(self) -> float:
        """The number of rows minus the model's effective degrees of freedom."""
        return self._get_posterior().df_resid

    @property
    @use_snapshot
    def dispersion_(self) -> float:
        """Pearson's estimate, or 1 for the binomial, Poisson and negative binomial families."""
        return float(self._get_posterior().dispersion[0])

    @property
    @use_snapshot
    def aic_(self) -> float:
        """Akaike's criterion, by the effective degrees of freedom and any estimated scale or θ."""
        posterior = self._get_posterior()
        extra_count = (not posterior.has_known_scale) + self._get_fitted_family().estimates_theta
        return 2 * (posterior.total_edf + extra_count - self.loglik_)

    @use_snapshot
    def summary(self, level: float = 0.95) -> Summary:
        """The parametric coefficients, the statistics of the fit, and a table of the smooths.

        Parameters
        ----------
        level : float
            The intervals' coverage.
        """
        columns, report = self._compute_table(level), self._describe_fit()
        report.header["Intervals"] = f"{100 * level:g}%"
        aliased = np.append(False, self._posterior.aliased[: len(report.coef_names)])
        return report.create_summary({key: x[None] for key, x in columns.items()}, aliased=aliased)

    def _compute_table(self, level: float = 0.95) -> dict[str, Array]:
        """The parametric coefficients' columns, with the intercept first."""
        OPEN_FRACTION.check("level", level)
        posterior = self._get_posterior()
        coef, stderr = np.append(self.intercept_, self.coef_), posterior.compute_parametric_stderr()
        with np.errstate(divide="ignore", invalid="ignore"):
            statistics = coef / stderr
        margins = compute_critical_value(level, posterior.df_tests) * stderr
        return {
            "coef": coef,
            "stderr": stderr,
            "z" if posterior.has_known_scale else "t": statistics,
            "pvalue": compute_t_pvalues(statistics, posterior.df_tests),
            "lower": coef - margins,
            "upper": coef + margins,
        }

    def _describe_fit(self) -> FitReport:
        posterior, family = self._posterior, self._get_fitted_family()
        title = f"Generalized additive model: {family.name.replace('_', ' ')} family"
        report = describe_model(self, f"{title}, {family.link.name} link")
        report.coef_names = posterior.basis.parametric_names
        report.term_columns = {
            term.name: range(term.coefficients.start, term.coefficients.stop)
            for term in posterior.basis.terms
            if term.group is None and (term.size > 1 or term.inputs[0].is_categorical)
        }
        is_defined = 0 < self.null_deviance_ < math.inf
        statistics = report.statistics = {
            "Observations": posterior.n_samples,
            "Effective df": posterior.total_edf,
            "Residual df": posterior.df_resid,
            "Deviance": self.deviance_,
            "Null deviance": self.null_deviance_,
            "Deviance explained": 1 - self.deviance_ / self.null_deviance_
            if is_defined
            else np.nan,
        }
        report.header["Standard errors"] = "Bayesian, given the smoothing parameters"
        if family.is_quadratic:
            statistics["Residual scale"] = self.dispersion_**0.5
        elif not family.has_known_dispersion:
            statistics["Dispersion"] = self.dispersion_
        elif self.loglik_ != -self.deviance_ / 2:  # a y of 0 and 1 cannot be overdispersed
            statistics["Pearson dispersion"] = posterior.pearson_dispersion
        if family.theta is not None:
            statistics["Theta"] = family.theta
        for term, variance in posterior.list_random_variances():
            statistics[f"Standard deviation of {make_printable(term.name)}"] = variance**0.5
        if not math.isnan(self.loglik_):
            statistics |= {"Log-likelihood": self.loglik_, "AIC": self.aic_}
        compared = ("Observations", "Effective df", "Deviance explained", "Theta", "AIC")
        report.compared = [name for name in compared if name in statistics]
        if posterior.basis.smooth_terms:
            report.tables.append(self._tabulate_smooths())
        report.notes += self._list_notes(statistics.get("Pearson dispersion", 1.0))
        return report

    def _tabulate_smooths(self) -> Table:
        posterior = self._posterior
        terms = posterior.basis.smooth_terms
        df, statistics, pvalues = np.array([compute_term_test(posterior, x) for x in terms]).T
        columns = {
            "edf": np.array([posterior.get_edf(term) for term in terms]),
            "max_df": np.array([term.size for term in terms]),
            "test_df": df,
            **({"chi2": statistics * df} if posterior.has_known_scale else {"F": statistics}),
            "pvalue": pvalues,
            "k_pvalue": [None if math.isnan(x) else x for x in self._basis_pvalues.tolist()],
        }
        return Table("Smooth terms (approximate tests)", [term.name for term in terms], columns)

    def _list_notes(self, pearson_dispersion: float) -> list[str]:
        posterior, notes = self._posterior, []
        terms = posterior.basis.smooth_terms
        pairs = zip(terms, self._basis_pvalues, strict=True)
        if names := [make_printable(x.name) for x, pvalue in pairs if pvalue < _MAX_BASIS_PVALUE]:
            notes.append(
                f"k looks too small for {join_names(names)}: the residuals still follow the "
                "covariate. Double k or n_splines, or transform a skewed covariate."
            )
        periods = {
            f"{make_printable(covariate.name)} = {x.lower:g} and {x.upper:g}": None
            for term in terms
            for x, covariate in zip(term.margins, term.inputs, strict=False)
            if x.is_cyclic
        }
        notes += [f"A cyclic smooth treats {period} as the same point." for period in periods]
        names = [make_printable(x.name) for x in terms if posterior.aliased[x.coefficients].any()]
        if names:
            notes.append(
                f"The data do not determine the straight-line part of {join_names(names)}, which "
                "is constant or shared with another term. Predictions are not affected."
            )
        if pearson_dispersion > _MIN_OVERDISPERSION:
            notes.append(
                "The counts are overdispersed, so the smooths are too rough and the intervals too "
                "narrow. Use a quasi family, or family='negative_binomial'."
            )
        if self._is_separated:
            notes.append("Separation leaves some terms without a finite estimate or a valid test.")
        return notes
