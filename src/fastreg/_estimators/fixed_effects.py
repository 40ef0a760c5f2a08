"""The members of a model whose formula absorbs fixed effects."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastreg._design.base import Design
from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.inference import CoefficientInference
from fastreg._estimators.missing_inference import InferenceError
from fastreg._estimators.robust_covariance import RobustEstimator
from fastreg._inference.inference import Inference
from fastreg._io.cluster_columns import get_cluster_names
from fastreg._io.dataset import Dataset, raise_first_non_finite
from fastreg._io.fixed_effect import FixedEffect, sum_fixed_effects
from fastreg._io.formula.parser import get_absorbed_key, parse_formula
from fastreg._io.formula.variables import FormulaFrame
from fastreg._io.labels import encode_labels, to_python_values
from fastreg._io.source import DataSource, MemorySource
from fastreg._io.text_levels import LevelError
from fastreg._reporting.fit_report import FitReport
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.absorption import Absorption, absorb_dataset
from fastreg._solvers.fixed_effects.streaming import absorb_stream


class LevelEstimates(NamedTuple):
    """The value of ``fixed_effects_`` for one term."""

    levels: Array
    estimates: Array


@dataclass(eq=False)
class AbsorbedFit:
    """What a model keeps of its absorbed terms."""

    effects: tuple[FixedEffect, ...]
    level_counts: tuple[int, ...]
    """For each term, in the rows that were fitted."""
    n_singletons: int
    total_squares: Array
    """Each target's sum of squares about its mean, before absorption, or a GLM's null deviance."""
    n_separated: int = 0


def check_not_absorbed(inference: Inference, member: str) -> None:
    """For a member that needs the variance of fitted values."""
    if inference.n_absorbed:
        raise InferenceError(
            f"{member} needs the covariance of the fixed effects, which absorbing them does not "
            "compute. Move the terms before the formula's '|', as in C(firm)."
        )


class AbsorbingEstimator(CoefficientInference, RobustEstimator):
    """A fit with absorbed terms stores an ``AbsorbedFit``, and has no intercept."""

    _absorbs_effects = True
    _absorbed: AbsorbedFit | None = None
    _predicts_undetermined = False
    """Cross-validation sets this, because it needs a prediction for every row."""
    max_iter: Any
    solver: str

    @property
    def _is_absorbing(self) -> bool:
        """Whether the parameter ``formula`` has absorbed terms."""
        return self.formula is not None and bool(parse_formula(self.formula).absorbed)

    def _get_absorbed_fit(self, member: str) -> AbsorbedFit:
        self._check_is_fitted()
        if self._absorbed is None:
            raise AttributeError(f"{member} needs a formula with absorbed terms: 'y ~ x | firm'.")
        return self._absorbed

    @property
    @use_snapshot
    def fixed_effects_(self) -> dict[str, LevelEstimates]:
        """For each absorbed term, the pair of its ``levels`` and their ``estimates``."""
        result = {}
        for effect in self._get_absorbed_fit("fixed_effects_").effects:
            levels, estimates = effect.levels[0].copy(), effect.estimates.copy()
            if len(effect.levels) > 1:
                combinations = zip(*map(to_python_values, effect.levels), strict=True)
                levels = np.fromiter(combinations, object, len(levels))
            is_flat = self._schema.flat_target
            result[effect.name] = LevelEstimates(levels, estimates[:, 0] if is_flat else estimates)
        return result

    @property
    @use_snapshot
    def n_singletons_(self) -> int:
        """The rows left out of the fit as the only remaining row of an absorbed level."""
        return self._get_absorbed_fit("n_singletons_").n_singletons

    def _absorb(self, source: DataSource) -> Absorption:
        if (data := source.dataset) is None:
            if self.cov_type != "classical":
                source.require_multiple_passes(f"cov_type={self.cov_type!r}")
            terms, is_frequency = (
                parse_formula(self.formula).absorbed,
                self.weight_type == "frequency",
            )
            return absorb_stream(source, terms, has_frequency_weights=is_frequency)
        assert data.schema.formula is not None
        absorption = absorb_dataset(
            data,
            data.schema.formula.absorbed,
            cluster_names=get_cluster_names(data),
            has_frequency_weights=self.weight_type == "frequency",
            max_iter=self.max_iter,
            needs_rows=self.cov_type not in ("classical", "cluster") or self.solver == "qr",
        )
        if not absorption.converged:
            warn(
                f"The fixed effects did not converge in {absorption.n_iter:,} iterations, so the "
                f"results are inexact. Raise max_iter, which is {self.max_iter:,}, or remove "
                "sample_weight values that differ by many orders of magnitude.",
                ConvergenceWarning,
            )
        if self.cov_type in ("HC2", "HC3"):
            absorbed = absorption.source.dataset
            assert absorbed is not None
            assert absorption.compute_leverage is not None
            extras = absorbed.extras | {"effect_leverage": absorption.compute_leverage()}
            absorption.source = MemorySource(replace(absorbed, extras=extras))
        return absorption

    def _add_fixed_effects(
        self, fitted: Fitted, absorption: Absorption, combination: Array
    ) -> None:
        """Call it before the covariance. [X y] @ combination is each target less X·coef."""
        target_count = combination.shape[1]
        fitted["_absorbed"] = AbsorbedFit(
            absorption.estimate_effects(combination),
            tuple(absorption.level_counts.values()),
            absorption.n_singletons,
            absorption.total_squares[-target_count:].copy(),
        )
        fitted["n_iter_"], fitted["moments_"] = max(absorption.n_iter, 1), None
        if not isinstance(inference := fitted["_inference"], str):
            fitted["_inference"] = inference.add_absorbed_parameters(absorption.parameter_count)

    def _read_effects(self, X: Any, design: Design) -> Array | None:
        """The effects of new rows, for each target. None for a model without them."""
        if (formula := self._schema.formula) is None or self._absorbed is None:
            return None
        frame, columns = FormulaFrame(X), {}
        for name in formula.absorbed_variables:
            key = get_absorbed_key(name)
            labels = columns[name] = encode_labels(frame.get_native_column(name), key, False)
            if self.missing != "drop":
                rows = np.flatnonzero(labels.missing)
                raise_first_non_finite(key, (rows, rows, np.full(len(rows), np.nan)))
        arguments = self._absorbed.effects, columns, self.unknown, self._predicts_undetermined
        try:
            return sum_fixed_effects(*arguments)
        except LevelError:  # it is no error in a row that a missing value leaves out
            if self.missing != "drop":
                raise
        is_complete = ~np.any([labels.missing for labels in columns.values()], axis=0)
        is_complete[self._find_incomplete_rows(design)] = False
        return sum_fixed_effects(*arguments, is_complete)

    def _get_scored_effects(self, data: Dataset) -> Array | None:
        """``_read_effects`` for rows that are scored, each of which must have a prediction."""
        if (formula := self._schema.formula) is None or self._absorbed is None:
            return None
        columns = {x: data.get_labels(get_absorbed_key(x)) for x in formula.absorbed_variables}
        effects = sum_fixed_effects(
            self._absorbed.effects, columns, self.unknown, self._predicts_undetermined
        )
        if self._absorbed.n_separated and (is_undetermined := np.isnan(effects)).any():
            # Dropping separated rows disconnects levels, even those of the training rows.
            estimates = sum_fixed_effects(self._absorbed.effects, columns, self.unknown, True)
            np.copyto(effects, estimates, where=is_undetermined)
        if (rows := np.flatnonzero(np.isnan(effects[:, 0]))).size:
            row = rows[0] if data.row_numbers is None else data.row_numbers[rows[0]]
            raise ValueError(
                f"The training rows do not determine the fixed effects of {len(rows):,} rows, such "
                f"as row {row}: its levels are not connected. Score only the rows for which "
                "predict is not NaN."
            )
        return effects

    def _describe_fit(self) -> FitReport:
        report = super()._describe_fit()
        if (absorbed := self._absorbed) is not None:
            names = (effect.name for effect in absorbed.effects)
            report.fixed_effects = dict(zip(names, absorbed.level_counts, strict=True))
            if absorbed.n_singletons:
                report.notes.append(f"Rows dropped as singletons: {absorbed.n_singletons:,}.")
            if absorbed.n_separated:
                report.notes.append(
                    f"Rows dropped as separated (predicted perfectly): {absorbed.n_separated:,}."
                )
        return report
