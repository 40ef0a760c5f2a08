"""The inference members of a classifier, which differ from a GLM's for more than two classes."""

from copy import copy
from typing import Any, Self

import numpy as np

from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.glm_base import GeneralizedLinearModel
from fastreg._estimators.missing_inference import InferenceError
from fastreg._inference.covariance import CoefficientCovariance
from fastreg._inference.multinomial import ClassCovariance, ContrastTester, MultinomialInference
from fastreg._inference.wald import WaldTester
from fastreg._reporting.fit_report import FitReport
from fastreg._reporting.summary import Summary
from fastreg._reporting.table import Table
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array


class MultinomialReport(GeneralizedLinearModel):
    """In a copy from ``_to_contrasts``, ``coef_`` has K − 1 rows, as it has for two classes."""

    classes_: Array

    @property
    def _is_multinomial(self) -> bool:
        self._check_is_fitted()
        return len(self.classes_) > 2

    @property
    def _has_contrasts(self) -> bool:
        return len(self.coef_) < len(self.classes_)

    def _require_two_classes(self, member: str, remedy: str) -> None:
        if self._is_multinomial:
            raise InferenceError(
                f"{member} is not defined for more than two classes, but this model has "
                f"{len(self.classes_):,}. {remedy}"
            )

    def _to_contrasts(self) -> Self:
        model = copy(self)
        model.coef_ = self.coef_[1:] - self.coef_[0]
        model.intercept_ = self.intercept_[1:] - self.intercept_[0]
        return model

    @use_snapshot
    def summary(self, level: float = 0.95, *, exponentiate: bool = False) -> Summary:
        """The coefficients and the statistics of the fit. Penalized coefficients have no tests.

        With more than two classes, tests and odds ratios are of each class against the first.

        Parameters
        ----------
        level : float
            The intervals' coverage.
        exponentiate : bool
            Whether to show odds ratios, exp(coef), and their intervals.
        """
        model = self
        if self._is_multinomial and (exponentiate or not isinstance(self._inference, str)):
            model = self._to_contrasts()
        return super(MultinomialReport, model).summary(level, exponentiate=exponentiate)

    def _get_title(self) -> str:
        return "Multinomial logistic regression" if self._is_multinomial else super()._get_title()

    def _add_deviances(self, report: FitReport) -> None:
        super()._add_deviances(report)
        if self._is_multinomial and self._has_contrasts:
            first, *others = self.classes_.tolist()
            report.headings = [f"{label} vs {first}" for label in others]
            report.header["Reference class"] = str(first)

    def _describe_fit(self) -> FitReport:
        report = super()._describe_fit()
        if self._is_multinomial:  # the contrasts share one likelihood
            statistics = report.statistics.items()
            report.statistics = {name: x[0] if np.ndim(x) else x for name, x in statistics}
        return report

    def _squeeze_targets(self, values: Array) -> Any:
        return values if len(values) > 1 else super()._squeeze_targets(values)

    def _create_covariance(self) -> CoefficientCovariance:
        if isinstance(inference := self._get_inference(), MultinomialInference):
            return ClassCovariance(inference, self.aliased_, self._has_contrasts)
        return super()._create_covariance()

    def _create_tester(self) -> WaldTester:
        if isinstance(inference := self._get_inference(), MultinomialInference):
            return ContrastTester(inference)
        return super()._create_tester()

    def _mark_divergent(self) -> Array:
        inference = self._get_inference()
        if isinstance(inference, MultinomialInference) and self._has_contrasts:
            return np.isnan(inference.contrasts)
        return super()._mark_divergent()

    @use_snapshot
    def covariance(self, *, intercept: bool = False) -> Array:
        """The covariance matrix of ``coef_``. For more than two classes, that of ``coef_.ravel()``.

        Parameters
        ----------
        intercept : bool
            Whether each class's coefficients start with its intercept.
        """
        if not self._is_multinomial:
            return super().covariance(intercept=intercept)
        factor: Any = np.concatenate(self._compute_covariance_factors()[:, 0 if intercept else 1 :])
        return matmul(factor, factor.T)

    @use_snapshot
    def vif(self) -> Table:
        """Each term's variance inflation factor. It is not defined for more than two classes."""
        self._require_two_classes("vif", "LinearRegression.vif measures the collinearity of X.")
        return super().vif()
