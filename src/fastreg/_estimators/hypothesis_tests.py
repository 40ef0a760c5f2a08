"""The members that test several coefficients of a fitted model at once."""

from typing import Any

import numpy as np

from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.missing_inference import check_has_level_covariance
from fastreg._estimators.reports import InferenceSummary
from fastreg._inference.constraints import Constraints, get_hypothesis_texts, read_constraints
from fastreg._inference.level_inference import LevelCovariance, LevelTester
from fastreg._inference.partial_inference import PartialCovariance, PartialTester
from fastreg._inference.variance_inflation import compute_inflation_factors
from fastreg._inference.wald import WaldTester
from fastreg._reporting.covariance_notes import describe_covariance
from fastreg._reporting.hypothesis_test import (
    HypothesisTest,
    create_hypothesis_test,
    create_term_table,
    create_test_columns,
)
from fastreg._reporting.table import Table
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array

_MAX_TITLE_LENGTH = 200
_ALIASED_NOTE = (
    "Some of these coefficients are aliased. df counts only the combinations that the data "
    "determine, and there is no test (nan) where it is 0."
)


class HypothesisTests(InferenceSummary):
    """``wald_test``, ``anova`` and ``vif``, from the model's covariance."""

    coef_names_: Any

    def _create_tester(self) -> WaldTester:
        covariance, coef = self._create_covariance(), self._compute_table()["coef"]
        if isinstance(covariance, LevelCovariance):
            return LevelTester(covariance, coef)
        if isinstance(covariance, PartialCovariance):
            return PartialTester(covariance, coef)
        return WaldTester(covariance, coef)

    def _get_target_names(self) -> list[str]:
        schema, count = self._schema, self._get_inference().n_targets
        names = [schema.response_name or "y"] if count == 1 else [f"y{k}" for k in range(count)]
        return list(map(str, schema.target_names or names))

    def _create_test_notes(self, statistics: Array, df: Any, constraint_count: Any) -> list[str]:
        """``statistics`` has a last axis of targets. The others have its leading shape."""
        inference = self._get_inference()
        notes = [f"Covariance: {describe_covariance(inference)}."]
        if np.any(df < constraint_count):
            notes.append(_ALIASED_NOTE)
        if not (inference.df_resid or inference.has_known_scale):
            notes.append("The fit has no residual degrees of freedom, so it has no tests.")
        elif np.any(np.isnan(statistics).any(axis=-1) & (df > 0)):
            notes.append(
                "A test is nan if its coefficients have no finite estimate or no standard error, "
                "or if their covariance is not positive definite, as with too few clusters."
            )
        if inference.is_floored:
            notes.append("The multi-way covariance had negative eigenvalues, which were set to 0.")
        return notes

    def _test_constraints(self, title: str, constraints: Constraints) -> HypothesisTest:
        with use_threads(self.n_jobs):
            statistics, df = self._create_tester().test_constraints(constraints)
        count = len(constraints.columns if constraints.matrix is None else constraints.matrix)
        notes = self._create_test_notes(statistics, df, count)
        return self._create_test(title, statistics, df, notes)

    def _create_test(self, title: str, chi2: Array, df: int, notes: list[str]) -> HypothesisTest:
        names, df_resid = self._get_target_names(), self._get_inference().df_tests
        is_scalar = self._schema.flat_target
        return create_hypothesis_test(title, names, chi2, df, df_resid, notes, is_scalar)

    @use_snapshot
    def wald_test(self, hypothesis: Any) -> HypothesisTest:
        """Test linear constraints on the coefficients jointly, with the model's covariance.

        Parameters
        ----------
        hypothesis : str, list of str, or tuple (R, q)
            Constraints such as "x1 = 0, x2 = 2 * x3", in the names of ``coef_names_`` and
            "(intercept)". A term's name alone means that all its coefficients are zero. (R, q)
            means R @ coef_ = q, where R may have a first column for the intercept.
        """
        has_intercept = self._get_inference().column_whitening.has_intercept
        names, terms = list(map(str, self.coef_names_)), self._get_coefficient_schema().terms
        texts = get_hypothesis_texts(hypothesis)
        constraints = read_constraints(texts or hypothesis, names, terms, has_intercept)
        shown = " ".join(", ".join(texts or ["R @ coef = q"]).split())
        if len(shown) > _MAX_TITLE_LENGTH:
            shown = f"{shown[:_MAX_TITLE_LENGTH]}..."
        return self._test_constraints(f"Wald test of {shown}", constraints)

    @use_snapshot
    def anova(self) -> Table:
        """A Wald test of each term, after all the others except its interactions (type II)."""
        inference, terms = self._get_inference(), self._get_coefficient_schema().terms
        with use_threads(self.n_jobs):
            statistics, df = self._create_tester().test_terms(terms)
        chi2, targets = statistics.T.ravel(), self._get_target_names()
        columns = create_test_columns(chi2, np.tile(df, len(targets)), inference.df_tests)
        if (
            inference.is_least_squares
            and inference.meat is None
            and inference.total_squares is None
        ):
            with np.errstate(invalid="ignore"):
                columns = {"sum_sq": (statistics * inference.dispersion).T.ravel()} | columns
        notes = self._create_test_notes(statistics, df, np.array([len(x.columns) for x in terms]))
        names = [term.name for term in terms]
        return create_term_table("Wald tests of terms (type II)", names, targets, columns, notes)

    @use_snapshot
    def vif(self) -> Table:
        """Each term's variance inflation factor: the generalized one if it has several columns."""
        inference, terms = self._get_inference(), self._get_coefficient_schema().terms
        check_has_level_covariance(inference, "vif")
        with use_threads(self.n_jobs):
            factors = compute_inflation_factors(self._create_covariance(), terms)
        targets, values = self._get_target_names()[: factors.shape[1]], factors.T.ravel()
        df = np.tile([len(term.columns) for term in terms], len(targets))
        columns = {"vif": values, "df": df, "stderr_ratio": values ** (0.5 / np.maximum(df, 1))}
        notes = [
            f"Covariance: {describe_covariance(inference)}.",
            "stderr_ratio is vif^(1 / (2 df)), which is comparable between terms.",
        ]
        if self.aliased_.any():
            notes.append("A term with an aliased coefficient is infinitely inflated.")
        if np.isnan(values).any():
            notes.append("A factor is nan because the covariance is not positive definite.")
        if inference.n_absorbed:
            notes.append("The factors are those of the variation within the fixed effects.")
        elif not inference.whitening.has_intercept:
            notes.append("Without an intercept, the columns' means also inflate the variances.")
        names = [term.name for term in terms]
        return create_term_table("Variance inflation factors", names, targets, columns, notes)
