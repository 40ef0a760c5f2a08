"""Models that predict with ``X @ coef_ + intercept_``."""

import math
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastreg._design.base import Design
from fastreg._estimators.base import Fitted, Regressor, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.lazy import wrap_prediction
from fastreg._estimators.missing_inference import explain_missing_inference
from fastreg._estimators.reports import (
    create_untested_summary,
    describe_model,
    describe_penalized_fit,
)
from fastreg._io.offsets import add_formula_offset
from fastreg._io.schema import Schema
from fastreg._reporting.summary import Summary
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.result import SolverResult


class LinearModel(Regressor):
    _takes_formula_offset = True

    coef_: Array
    intercept_: Any
    fit_intercept: bool

    @property
    @use_snapshot
    def coef_names_(self) -> Array:
        """The name of each coefficient: a column's, or ``column[level]`` for a category."""
        self._check_is_fitted()
        return np.array(self._schema.design_names, dtype=object)

    @wrap_prediction
    def predict(self, X: Any) -> Array:
        """Predict each row's target.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A frame's columns are matched by name.
        """
        design = self._read_features(X)
        with use_threads(self.n_jobs):
            predicted = self._predict_design(design)
            self._check_predictions(design, predicted)
            if self._schema.formula is None:
                return predicted
            return self._add_formula_terms(X, design, predicted)

    def _add_formula_terms(self, X: Any, design: Design, predicted: Array) -> Array:
        """Add, in place, the terms that have no column in ``design``."""
        return add_formula_offset(predicted, X, self._schema, self.missing)

    def _check_predictions(self, design: Design, predicted: Array) -> None:
        """Raise for a prediction that is not finite, unless its row has a missing value."""
        if not math.isfinite(np.einsum("i->", predicted.ravel())):
            rows = np.nonzero(~np.isfinite(predicted))[0]
            if (rows := np.setdiff1d(rows, self._find_incomplete_rows(design))).size:
                raise ValueError(
                    f"X has values so large at row {rows[0]} that the prediction overflows."
                )

    def _predict_design(self, design: Design) -> Array:
        coef = np.asarray(self.coef_, dtype=np.float64)
        columns = coef.T if coef.ndim == 2 else coef[:, None]
        if len(columns) != design.shape[1]:
            raise ValueError(f"coef_ has shape {coef.shape}, but X has {design.shape[1]} columns.")
        predicted = design.dot(columns, constant=np.full(columns.shape[1], self.intercept_, float))
        return predicted if coef.ndim == 2 else predicted[:, 0]

    def _get_unpenalized_reference_levels(self) -> str:
        return "all" if self._has_intercept else "later"


@explain_missing_inference(
    "a penalty biases its coefficients. For standard errors, tests and intervals, fit "
    "LinearRegression, which is the model at alpha=0"
)
class PenalizedModel(LinearModel):
    """A linear model whose coefficients are shrunk, and so have no tests."""

    @use_snapshot
    def summary(self) -> Summary:
        """The coefficients by name, and the penalty if the model chose it."""
        report = describe_model(self, type(self).__name__)
        describe_penalized_fit(self, report, "fit LinearRegression, which is the model at alpha=0")
        return create_untested_summary(self, report)


def get_coefficient_attributes(coef: Array, intercept: Array, schema: Schema) -> Fitted:
    """``coef_`` and ``intercept_`` in scikit-learn's shapes, from one column for each target."""
    if schema.flat_target:
        return {"coef_": coef[:, 0].copy(), "intercept_": intercept[0]}
    return {"coef_": coef.copy().T, "intercept_": intercept.copy()}


class DependentColumnsWarning(UserWarning):
    """Some columns are linear combinations of others, so their coefficients are not determined."""


def format_column_names(columns: Array, schema: Schema, attribute: str, max_count: int) -> str:
    """The first names of some design columns, which the fitted ``attribute`` marks."""
    listed = ", ".join(repr(schema.get_design_name(int(x))) for x in columns[:max_count])
    if len(columns) > max_count:
        listed += f" and {len(columns) - max_count:,} more (see {attribute})"
    return listed


def warn_if_aliased(aliased: Array | None, schema: Schema) -> None:
    if aliased is None or not (columns := aliased.nonzero()[0]).size:
        return
    listed = format_column_names(columns, schema, "aliased_", max_count=12)
    warn(
        f"These columns are constant or linearly dependent, to within rounding: {listed}. The data "
        "do not determine their coefficients, so the smallest that fit are returned.",
        DependentColumnsWarning,
    )


def get_result_attributes(result: SolverResult, schema: Schema) -> Fitted:
    """The fitted attributes of a least-squares result. Warns as ``check_result`` does."""
    check_result(result, schema)
    attributes = get_coefficient_attributes(result.coef, result.intercept, schema)
    attributes["solver_"], attributes["n_iter_"] = result.solver, result.n_iter
    return attributes


def check_result(result: SolverResult, schema: Schema) -> None:
    """Warn if columns are aliased or the solver did not converge."""
    warn_if_aliased(result.aliased, schema)
    if not result.converged:
        warn(
            f"The {result.solver} solver stopped after {result.n_iter:,} iterations without "
            "converging, because the columns are nearly dependent. Use a larger ridge penalty.",
            ConvergenceWarning,
        )
