"""What GLMCV and LogisticRegressionCV share: folds, the grid, the choice and the last fit."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from sklearn.base import is_classifier

from fastreg._estimators.base import Fitted
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.glm_base import GeneralizedLinearModel
from fastreg._estimators.glm_path import add_link, create_glm_path
from fastreg._estimators.grid_edges import warn_if_best_at_grid_edge
from fastreg._estimators.inference import PENALIZED
from fastreg._estimators.lasso import EPS_RULE, read_alphas
from fastreg._estimators.missing_inference import MissingMember
from fastreg._estimators.parameters import (
    FRACTION,
    SCORING,
    Rule,
    check_grid_size,
    create_list_rule,
)
from fastreg._estimators.routing import MetadataRequestMixin
from fastreg._io.labels import Labels
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource
from fastreg._model_selection.fold_batches import FoldSource, MemoryFolds, StreamFolds
from fastreg._model_selection.folds import (
    check_fold_classes,
    check_stream_folds,
    check_training_classes,
    get_binary_classes,
    make_folds,
    resolve_seed,
)
from fastreg._model_selection.glm import FoldPaths, PathSettings, search_grid
from fastreg._model_selection.scores import Scores
from fastreg._model_selection.scoring import describe_scoring
from fastreg._objective.losses.base import Family
from fastreg._objective.losses.multinomial import Multinomial
from fastreg._reporting.cv_result import CVResult
from fastreg._reporting.fit_report import FitReport
from fastreg._reporting.path import Path
from fastreg._runtime.types import Array
from fastreg._solvers.newton.path import NewtonPathSolver
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.path import compute_alpha_grid

_MAX_FINAL_TOL = 1e-8
L1_RATIOS = FRACTION | create_list_rule(FRACTION)
CV_RULES: dict[str, Rule] = {"eps": EPS_RULE, "scoring": SCORING}


@dataclass(frozen=True)
class PenaltySearch:
    """The candidates are the alphas of each ratio in turn."""

    state: SolverState
    """Of all the rows."""
    ratios: list[float]
    alphas: Array
    paths: list[FoldPaths]
    result: CVResult


class CrossValidatedGLM(GeneralizedLinearModel):
    """Comes before the estimator whose penalty it chooses, which is ``_plain_class``."""

    _plain_class: ClassVar[type[GeneralizedLinearModel]]
    _keeps_fold_paths: ClassVar[bool] = False
    _absorbs_effects, _requires_terms, _has_panel_groups = False, True, False
    _uses_first_row = True
    cov_type = "classical"
    compute_path = MissingMember("compute_path", "its fit computes the path. Use path_")

    alphas: Any
    eps: float | None
    cv: Any
    rule: str
    scoring: Any
    shuffle: bool
    random_state: Any
    alpha_: float
    l1_ratio_: float
    alphas_: Array
    cv_: CVResult
    _path: Path
    _has_offset: bool

    _requires_groups = MetadataRequestMixin._requires_groups

    def _get_cv(self) -> Any:
        return 5 if self.cv is None else self.cv

    def _get_alphas(self) -> int | Array:
        return read_alphas(self.alphas)

    def _compute_strength(self, total_weight: float) -> float:
        """Any value above 0, so that no reference level is dropped."""
        return 1.0

    def _check_labels(self, given: set[str], is_stream: bool) -> None:
        """``groups`` are for the folds."""

    def _score_folds(self, *arguments: Any) -> None:
        """A search is cross-validated by refits."""

    def _get_unpenalized_setting(self) -> str:
        return f"{self._plain_class.__name__}(alpha=0)"

    def _create_plain_model(self, alpha: float, l1_ratio: float) -> Any:
        names = set(self._plain_class._get_param_names()) & set(self._get_param_names())
        parameters = {name: getattr(self, name) for name in names}
        return self._plain_class(
            **parameters
            | {"alpha": alpha, "l1_ratio": l1_ratio, "tol": min(self.tol, _MAX_FINAL_TOL)}
        )

    @property
    @use_snapshot
    def path_(self) -> Path:
        """The fit to all the rows at each of ``alphas_``, with ``l1_ratio_``."""
        self._check_is_fitted()
        return add_link(self._path, self._get_fitted_family(), self._has_offset)

    def _fit_loss(self, family: Family | Multinomial, source: DataSource) -> tuple[Schema, Fitted]:
        if source.dataset is None:
            check_stream_folds(self._get_cv(), self.shuffle)
            if self.scoring not in (None, "neg_log_loss"):
                raise ValueError(
                    f"scoring={self.scoring!r} needs all of a fold's rows at once. With batches or "
                    "Dask, pass scoring=None for the deviance."
                )
        search = self._search_penalties(self._create_training_state(family, source))
        attributes = {"alphas_": search.alphas, "cv_": search.result}
        return search.state.summary.schema, self._fit_chosen_penalty(search) | attributes

    def _search_penalties(self, state: SolverState) -> PenaltySearch:
        alphas, ratios = self._get_alphas(), np.ravel(self._get_l1_ratios()).astype(float).tolist()
        is_count = isinstance(alphas, int)
        count = alphas if isinstance(alphas, int) else len(alphas)
        check_grid_size("alphas × l1_ratio", count * len(ratios))
        folds, classes = self._create_folds(state)
        models = [self._create_plain_model(1.0, ratio) for ratio in ratios]
        objectives, options = [x._create_objective(state) for x in models], self._create_options()
        solvers = [NewtonPathSolver(state, x.penalty, options) for x in objectives]
        if isinstance(alphas, int):
            ends = np.array([compute_alpha_grid(solver, 2, self.eps) for solver in solvers])
            unit = 1 if self._is_per_weight else state.summary.total_weight
            alphas = unit * np.geomspace(ends.max(), ends.min(), alphas)
        scorer = self._create_scorer(self.scoring, classes)
        settings = PathSettings(
            options, self._is_per_weight, scorer, self._keeps_fold_paths, bool(self.verbose)
        )
        paths = [FoldPaths(folds, objective, settings, True) for objective in objectives]
        is_default_grid = is_count and self.eps is None
        alphas = search_grid(paths, solvers[0], alphas, is_default_grid)
        result = self._create_result(ratios, alphas, paths)
        for failure in [failure for path in paths for failure in path.failures][:1]:
            self._warn_about_fit(failure, state.summary.schema)
        # No penalty above one that selects nothing can do better.
        row, column = divmod(result.best_index, len(alphas))
        is_null = column == 0 and (is_count or not paths[row].path.coefs[0].any())
        names = ["l1_ratio"] if is_default_grid or is_null else ["alpha", "l1_ratio"]
        warn_if_best_at_grid_edge(result, names)
        return PenaltySearch(state, ratios, alphas, paths, result)

    def _create_result(
        self, ratios: list[float], alphas: Array, paths: list[FoldPaths]
    ) -> CVResult:
        scores = Scores.concatenate([path.create_scores() for path in paths])
        loss_name = self._loss_name if self.scoring is None else describe_scoring(self.scoring)
        params = [
            {"alpha": alpha} | ({"l1_ratio": ratio} if len(ratios) > 1 else {})
            for ratio in ratios
            for alpha in alphas.tolist()
        ]
        return scores.create_path_result(params, np.tile(alphas, (len(ratios), 1)), loss_name)

    def _create_folds(self, state: SolverState) -> tuple[FoldSource, Array | None]:
        """The folds, and the labels of a classifier whose rows are in memory."""
        is_binary = state.n_outputs == 1 and self._get_family().is_binary
        if (data := state.source.dataset) is None:
            class_count = 2 if is_binary else state.n_outputs * (state.n_outputs > 1)
            stream = StreamFolds(
                state.source, self._get_cv(), resolve_seed(self.random_state), class_count
            )
            if stream.class_sizes is not None and stream.class_sizes.min() < 2:
                raise ValueError(
                    f"y has a class with {stream.class_sizes.min()} rows, so the training rows of "
                    "a fold would lack it. Merge or drop the class."
                )
            return stream, np.arange(class_count) if is_classifier(self) else None
        data.check_finite()
        labels, classes = None, get_binary_classes(data) if is_binary else None
        if is_classifier(self):
            labels = data.input_labels["y"].levels
            classes = Labels(data.y[:, 0].astype(np.intp), labels)
        folds = make_folds(self._get_cv(), data, self.shuffle, self.random_state, classes)
        if classes is not None:
            check_training_classes(folds, classes)
        if state.n_outputs > 1 and classes is not None and not check_fold_classes(folds, classes):
            raise ValueError(
                "The training rows of some fold lack a class of y. Use stratified folds, as a "
                "number cv gives, or SearchCV."
            )
        return MemoryFolds(data, folds), labels

    def _fit_chosen_penalty(self, search: PenaltySearch) -> Fitted:
        row, column = divmod(search.result.index(self.rule), len(search.alphas))
        alpha, ratio, path = (
            float(search.alphas[column]),
            search.ratios[row],
            search.paths[row].path,
        )
        state, model = search.state, self._create_plain_model(alpha, ratio)
        state.warm_start = Iterate(
            NewtonPathSolver.get_point(path, column).with_origin(state.origin)
        )
        fitted = model._fit_objective(state.loss, state)
        public_path = create_glm_path(self, state, model._create_objective(state).penalty, path)
        return fitted | {
            "alpha_": alpha,
            "l1_ratio_": ratio,
            "_path": public_path,
            "_inference": PENALIZED,
        }

    def _add_deviances(self, report: FitReport) -> None:
        super()._add_deviances(report)
        result, count = self.cv_, len(self.cv_.params)
        chosen = {"alpha": self.alpha_, "l1_ratio": self.l1_ratio_}
        for index in range(count):
            if result.params[index].items() <= chosen.items():
                report.header["Cross-validation"] = f"{result.loss}, {count:,} candidates"
                report.statistics["Held-out error"] = result.mean[index]
                report.statistics["Its standard error"] = result.se[index]
                break
