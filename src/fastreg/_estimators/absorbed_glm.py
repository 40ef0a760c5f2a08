"""The fit, scores and summary of a generalized linear model with fixed effects."""

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastreg._design.base import Design
from fastreg._estimators.base import Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.fixed_effects import AbsorbedFit, AbsorbingEstimator, check_not_absorbed
from fastreg._estimators.glm_base import GeneralizedLinearModel
from fastreg._inference.influence import Influence
from fastreg._inference.sandwich import TIME_COV_TYPES
from fastreg._io.cluster_columns import get_cluster_names
from fastreg._io.dataset import Dataset
from fastreg._io.formula.parser import Formula
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.scores import Scores
from fastreg._objective.losses.base import Family
from fastreg._objective.losses.multinomial import Multinomial
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.leverage import compute_effect_leverage
from fastreg._solvers.newton.fixed_effects.separation import compute_limit_signs
from fastreg._solvers.newton.fixed_effects.solver import minimize_absorbed_loss
from fastreg._solvers.newton.passes import compute_deviance
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.solver import compute_null_deviance
from fastreg._solvers.result import SolverResult


class AbsorbingGLM(AbsorbingEstimator, GeneralizedLinearModel):
    @property
    @use_snapshot
    def n_separated_(self) -> int:
        """The rows left out of a fit with absorbed terms, because it predicts them perfectly."""
        return self._get_absorbed_fit("n_separated_").n_separated

    def _check_formula(self, formula: Formula) -> None:
        super()._check_formula(formula)
        if formula.absorbed and (self.positive or self._compute_strength(1.0)):
            setting = "positive=False" if self.positive else self._get_unpenalized_setting()
            raise ValueError(
                f"formula={self.formula!r} absorbs fixed effects, so the fit can have no penalty, "
                f"path or constraint. Fit with {setting}, or move the terms before the '|'."
            )

    def _fit_loss(self, family: Family | Multinomial, source: DataSource) -> tuple[Schema, Fitted]:
        if not self._is_absorbing:
            return super()._fit_loss(family, source)
        if isinstance(family, Multinomial):
            raise ValueError(
                f"Fixed effects need two classes, but y has {family.n_outputs:,}. Move the terms "
                "before the formula's '|', as in C(firm)."
            )
        if (data := source.dataset) is None:
            raise ValueError(
                f"{type(self).__name__} cannot absorb fixed effects from batches or Dask, because "
                "every Newton step needs each row's levels and predictor. Pass a frame in memory, "
                "or move the terms before the formula's '|', as in C(firm)."
            )
        assert data.schema.formula is not None
        solution = minimize_absorbed_loss(
            family,
            data,
            data.schema.formula.absorbed,
            self._create_options(),
            has_frequency_weights=self.weight_type == "frequency",
            keeps_row_order=self.cov_type in TIME_COV_TYPES,
        )
        state, result, newton = solution.state, solution.result, solution.newton
        extras, structure = state.data.extras, newton.structure
        if self.cov_type in ("HC2", "HC3"):
            extras["effect_leverage"] = compute_effect_leverage(newton.regression.solver)
        clusters = [extras[name] for name in get_cluster_names(state.data)]
        result.n_absorbed = structure.parameter_count
        result.n_nested = structure.count_nested_parameters(clusters)
        self._count_repeated_rows(state)
        fitted = self._create_attributes(
            newton.family, state, self._create_objective(state), result
        )
        fitted["null_deviance_"] = null_deviance = compute_null_deviance(newton.state)
        fitted["_absorbed"] = AbsorbedFit(
            solution.effects,
            tuple(structure.level_counts),
            solution.n_singletons,
            np.array([null_deviance]),
            solution.n_separated,
        )
        return data.schema, fitted

    def _warn_about_fit(self, result: SolverResult, schema: Schema) -> None:
        if result.converged or not result.n_absorbed:
            super()._warn_about_fit(result, schema)
            return
        warn(
            f"{type(self).__name__} stopped after {result.n_iter:,} iterations without converging. "
            f"Raise max_iter, which is {self.max_iter:,}, or absorb terms with fewer levels.",
            ConvergenceWarning,
        )

    def _score_folds(
        self, data: Dataset, folds: Folds, candidates: list[Self], *options: Any
    ) -> Scores | None:
        if self._is_absorbing:
            return None
        return super()._score_folds(data, folds, candidates, *options)

    def _compute_row_influence(self, data: Dataset) -> Influence:
        check_not_absorbed(self._get_inference(), "influence")
        return super()._compute_row_influence(data)

    def _add_effects(self, X: Any, design: Design, eta: Array) -> Array:
        """In place, for new rows."""
        if (effects := self._read_effects(X, design)) is not None:
            eta += effects.reshape(eta.shape)
        return eta

    def _compute_scored_deviance(self, point: LinearPredictor, data: Dataset) -> float:
        """Infinite if a separated level has a row whose y is not at that level's bound."""
        family = self._get_fitted_family()
        if (effects := self._get_scored_effects(data)) is None:
            return compute_deviance(family, point, data)
        effects, is_infinite = effects[:, 0], np.isinf(effects[:, 0])
        if is_infinite.any():
            data.check_finite()
            signs = compute_limit_signs(family, data.y[is_infinite, 0])
            if (signs != np.sign(effects[is_infinite])).any():
                return math.inf
        extras = data.extras | {"offset": effects + data.extras.get("offset", 0.0)}
        finite = replace(data, extras=extras).take(np.flatnonzero(~is_infinite))
        return compute_deviance(family, point, finite) if finite.n_rows else 0.0
