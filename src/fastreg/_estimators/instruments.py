"""The members of a model whose formula has instruments: two-stage least squares."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fastreg._estimators.absorbed_least_squares import AbsorbingLeastSquares
from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.linear_model import (
    DependentColumnsWarning,
    get_coefficient_attributes,
    warn_if_aliased,
)
from fastreg._estimators.missing_inference import InferenceError
from fastreg._inference.inference import Inference
from fastreg._inference.influence import Influence
from fastreg._inference.instrument_tests import InstrumentTests
from fastreg._inference.instruments import CovarianceRequest, infer_two_stage
from fastreg._io.formula.first_stage import FirstStageSchema
from fastreg._io.formula.parser import Formula, parse_formula
from fastreg._io.formula.schema import FormulaSchema
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._reporting.fit_report import FitReport
from fastreg._reporting.instruments import describe_instruments
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.absorption import Absorption
from fastreg._solvers.quadratic.rank import add_product_rounding
from fastreg._solvers.two_stage import (
    ColumnRoles,
    Stage,
    TwoStageResult,
    list_column_names,
    solve_two_stage,
)


@dataclass(frozen=True, eq=False)
class FirstStage:
    """The regression of one endogenous column on the exogenous columns and the instruments.

    Attributes
    ----------
    model : LinearRegression
        The fitted regression, with the rows, fixed effects and covariance of the second stage.
    fvalue : float
        The F statistic for all instruments' coefficients being zero, under that covariance.
    f_pvalue : float
        Its p-value.
    conditional_fvalue : float
        Sanderson and Windmeijer's F, for what the instruments explain of this column and not of
        the other endogenous columns. It is ``fvalue`` if there are no others.
    partial_r2 : float
        The fraction that the instruments explain, of the variation that the other terms leave.
    """

    model: Any = field(repr=False)
    fvalue: float
    f_pvalue: float
    conditional_fvalue: float
    partial_r2: float


class InstrumentedEstimator(AbsorbingLeastSquares):
    """A fit with instruments stores its first stages. Its schema has no instrument terms."""

    _takes_instruments = True
    _first_stages: list[Any] | None = None
    _instrument_tests: InstrumentTests
    solver: str
    positive: bool

    @property
    def _has_instruments(self) -> bool:
        """Whether the parameter ``formula`` has any."""
        return self.formula is not None and parse_formula(self.formula).has_instruments

    @property
    @use_snapshot
    def first_stage_(self) -> dict[str, FirstStage]:
        """For each endogenous column of ``[d ~ z]``, its first stage and the instruments' tests."""
        self._check_is_fitted()
        if self._first_stages is None:
            raise AttributeError("first_stage_ needs a formula with instruments: 'y ~ [d ~ z]'.")
        tests = self._instrument_tests
        columns = tests.first_stage_f, tests.first_stage_pvalues, tests.conditional_f
        rows = np.column_stack([*columns, tests.partial_r2]).tolist()
        return {
            model._schema.response_name: FirstStage(model, *row)
            for model, row in zip(self._first_stages, rows, strict=True)
        }

    def _check_formula(self, formula: Formula) -> None:
        super()._check_formula(formula)
        if not formula.has_instruments:
            return
        if self.cov_type in ("HC2", "HC3"):
            raise ValueError(
                f"cov_type={self.cov_type!r} needs leverages, which two-stage least squares does "
                "not define. Use cov_type='HC1' with the instruments in formula."
            )
        if self.positive or self.solver not in ("auto", "cholesky", "qr"):
            setting = "positive=True" if self.positive else f"solver={self.solver!r}"
            raise ValueError(
                f"{setting} cannot fit the instruments in formula. Use solver='auto' and "
                "positive=False."
            )

    def _check_partial_fit(self) -> None:
        super()._check_partial_fit()
        if isinstance(vars(self).get("_schema"), FirstStageSchema):
            raise ValueError(
                "partial_fit cannot continue a model from first_stage_. Call partial_fit on the "
                "two-stage model, which updates its first stages."
            )

    def _fit_instrumented(self, source: DataSource) -> Self:
        if self.cov_type != "classical":
            source.require_multiple_passes(f"cov_type={self.cov_type!r}")
        with use_threads(self.n_jobs):
            if self._is_absorbing:
                absorption = self._absorb(source)
                moments = replace(absorption.moments, n_dropped=source.n_dropped)
                return self._fit_two_stage(moments, absorption.source, absorption)
            moments = source.map_reduce(compute_factored_moments)
            moments.n_dropped = source.n_dropped
            source.drop_absent_levels(moments.schema)
            return self._fit_two_stage(moments, source)

    def _set_fitted_from_summary(self, summary: Any) -> Self:
        if self._has_instruments and summary is not None and summary.n_samples:
            needs_rows = self._is_absorbing or self.cov_type != "classical"
            if not needs_rows:
                return self._fit_two_stage(add_product_rounding(summary), None)
        return super()._set_fitted_from_summary(summary)

    def _fit_two_stage(
        self, summary: Moments, source: DataSource | None, absorption: Absorption | None = None
    ) -> Self:
        """``summary`` and ``source`` have the instruments among their columns."""
        moments = self._remove_absent_levels(summary)
        schema, roles = moments.schema, ColumnRoles.from_schema(moments.schema)
        assert isinstance(schema, FormulaSchema)
        result = solve_two_stage(moments, roles, self._has_intercept)
        second_schema = schema.select_terms(
            index for index, term in enumerate(schema.terms) if term.role != "instrument"
        )
        _warn_if_dependent(result, second_schema)
        stages = [result.second_stage, *result.first_stages]
        schemas = [
            second_schema,
            *(FirstStageSchema.from_column(schema, j) for j in roles.endogenous),
        ]
        states = [
            self._get_stage_attributes(result, stage, stage_schema, absorption)
            for stage, stage_schema in zip(stages, schemas, strict=True)
        ]
        second, *firsts = (state["_inference"] for state in states)
        second.total_squares = result.moments.squares[moments.n_columns :].copy()
        request = None
        if self.cov_type != "classical":
            assert source is not None
            nested_count = 0 if absorption is None else absorption.nested_parameter_count
            request = CovarianceRequest(source, self.cov_type, self.max_lag, nested_count)
        second, firsts, tests = infer_two_stage(result, second, firsts, request)
        for state, inference in zip(states, [second, *firsts], strict=True):
            state["_inference"] = inference

        parameters, n_dropped = self.get_params(deep=False), summary.n_dropped
        models = [
            type(self)(**parameters | {"formula": x.formula.text})._set_fitted(x, n_dropped, state)
            for x, state in zip(schemas[1:], states[1:], strict=True)
        ]
        fitted = states[0] | {"_first_stages": models, "_instrument_tests": tests}
        fitted["moments_"] = summary if absorption is None else None
        return self._set_fitted(second_schema, n_dropped, fitted)

    def _get_stage_attributes(
        self, result: TwoStageResult, stage: Stage, schema: Schema, absorption: Absorption | None
    ) -> Fitted:
        """With the classical inference."""
        solution, moments = stage.result, result.moments
        assert solution.moments is not None
        inference = Inference.from_result(solution, solution.moments, self._has_intercept)
        fitted = get_coefficient_attributes(solution.coef, solution.intercept, schema)
        fitted.update(
            solver_=solution.solver,
            n_iter_=1,
            rank_=solution.rank,
            aliased_=solution.aliased,
            moments_=None,
            _n_samples=moments.n_samples,
            _inference=self._apply_weight_type(inference, moments.total_weight),
        )
        if absorption is not None:
            absorption = replace(absorption, total_squares=absorption.total_squares[stage.targets])
            self._add_fixed_effects(fitted, absorption, stage.residual_map)
        return fitted

    def _compute_loglik(self) -> Array:
        """NaN for two-stage least squares, which maximizes no likelihood."""
        loglik = super()._compute_loglik()
        return loglik if self._first_stages is None else np.full(len(loglik), np.nan)

    def _compute_influence(self, *arguments: Any) -> Influence:
        if self._first_stages is not None:
            raise InferenceError(
                "influence needs leverages, which two-stage least squares does not define. Use "
                "first_stage_[name].model.influence for a first stage."
            )
        return super()._compute_influence(*arguments)

    def _describe_fit(self) -> FitReport:
        report = super()._describe_fit()
        if self._first_stages is not None:
            names = [model._schema.response_name for model in self._first_stages]
            tests, inference = self._instrument_tests, self._get_inference()
            assert self._schema.formula is not None
            describe_instruments(report, self._schema.formula, names, tests, inference)
        return report


def _warn_if_dependent(result: TwoStageResult, second_schema: Schema) -> None:
    warn_if_aliased(result.second_stage.result.aliased, second_schema)
    if (unused := np.setdiff1d(result.roles.instruments, result.factor.basis)).size:
        warn(
            "These instruments are linearly dependent on the other instruments, the exogenous "
            "columns or the fixed effects, and do not count: "
            f"{list_column_names(result.moments.schema, unused)}.",
            DependentColumnsWarning,
        )
