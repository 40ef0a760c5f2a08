"""The cross-validation engine: it scores candidates by their shortcut, or else by refits."""

from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from numbers import Real
from threading import current_thread, main_thread
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import indexable
from sklearn.utils.parallel import Parallel, delayed
from tqdm.auto import tqdm

from fastreg._io.alignment import check_row_alignment
from fastreg._io.arrow import normalize_arrow_columns
from fastreg._io.binary_target import apply_binary_classes, find_binary_classes, is_numeric_target
from fastreg._io.classes import encode_target
from fastreg._io.dask_guard import check_not_dask
from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels, encode_labels
from fastreg._io.reader import Reader, require_rows
from fastreg._model_selection.folds import (
    Folds,
    check_training_classes,
    get_binary_classes,
    get_fold_columns,
    make_folds,
)
from fastreg._model_selection.inputs import keep_common_rows, resolve_inputs
from fastreg._model_selection.protocol import get_family, is_native
from fastreg._model_selection.refits import (
    Inputs,
    check_fit_arguments,
    clone_for_fold,
    compute_mean_loss,
    concatenate_inputs,
    create_constant_model,
    fit_model,
    fit_transform,
    get_declined_arguments,
    get_final_estimator,
    get_loss_name,
    is_frozen,
)
from fastreg._model_selection.scores import Scores
from fastreg._model_selection.scoring import check_fold_errors
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array

Params = dict[str, Any]


@dataclass(frozen=True)
class CVOptions:
    """The options of ``cross_val_error`` and ``SearchCV``."""

    cv: Any
    shuffle: bool = True
    random_state: Any = 0
    training: bool = False
    """Whether to compute training errors too."""
    n_jobs: int | None = None
    verbose: bool = False
    scoring: Any = None


def clone_with_params(estimator: Any, params: Params) -> Any:
    copy = clone(estimator)
    for name in params:
        path, _, key = name.rpartition("__")
        if key == "estimator" and isinstance(copy.get_params().get(path, copy), FrozenEstimator):
            raise ValueError(f"grid sets {name}, but a FrozenEstimator must not be changed.")
    return copy.set_params(**clone(params, safe=False)) if params else copy


def score_candidates(
    estimator: Any, grid: list[Params], inputs: Inputs, options: CVOptions
) -> Scores:
    """The scores of the estimator with each setting in the grid, all on the same folds."""
    check_not_dask("Cross-validation of a given estimator", **vars(inputs))
    candidates = [clone_with_params(estimator, params) for params in grid]
    inputs = resolve_inputs(candidates, inputs)
    if inputs.y is None:
        raise ValueError("Cross-validation requires y to be passed, but the target y is None.")
    if is_native(estimator):
        for candidate in candidates:
            candidate._check_parameters()
    _check_comparable(candidates, options.scoring)
    for candidate in {type(get_final_estimator(model)): model for model in candidates}.values():
        check_fit_arguments(candidate, inputs)
    inputs = keep_common_rows(candidates, inputs)
    shared_names = getattr(estimator, "_shared_parameters", ())
    has_shortcut = _has_shortcut(estimator, inputs, options.scoring)
    # A penalty of zero may change how categories are encoded, and so the dataset.
    encodings = [has_shortcut and candidate._get_reference_levels() for candidate in candidates]
    groups = [
        [i for i in group if encodings[i] == encoding]
        for group in _group_candidates(grid, lambda name: name in shared_names or not has_shortcut)
        for encoding in dict.fromkeys(encodings[i] for i in group)
    ]
    folds, parts = None, []
    scored_indices: list[int] = []
    refit_indices: list[int] = []
    with use_threads(options.n_jobs):
        shows_progress = options.verbose and has_shortcut
        for group in tqdm(groups, "Candidates", unit="path") if shows_progress else groups:
            members = [candidates[i] for i in group]
            if shows_progress and len(groups) == 1 and "verbose" in vars(members[0]):
                members[0] = clone_with_params(members[0], {"verbose": True})  # a finer bar
            data = _read_dataset(members[0], inputs, options.cv)
            folds = folds or _create_folds(members[0], data, inputs, options)
            scores = None
            if has_shortcut:
                arguments = [data, folds, members, options.training]
                if _scores_predictions(estimator):
                    arguments += [options.scoring, options.verbose and len(groups) == 1]
                with use_threads(members[0].n_jobs):
                    scores = members[0]._score_folds(*arguments)
            if scores:
                parts.append(scores)
                scored_indices += group
            else:
                refit_indices += group
        if refit_indices:
            assert folds is not None
            data.check_finite()  # here a message can give the row's number in the user's data
            is_named = options.scoring is None or isinstance(options.scoring, str)
            if type(estimator) is Pipeline and len(estimator) > 1 and is_named:
                scorer: _RefitScorer = _PipelineScorer(estimator, grid, options.scoring)
            else:
                scorer = _RefitScorer([candidates[i] for i in refit_indices], options.scoring)
            parts.append(_score_refits(scorer, inputs, data.row_numbers, folds, options))
    return Scores.concatenate(parts, np.argsort(scored_indices + refit_indices))


def _check_comparable(candidates: list[Any], scoring: Any) -> None:
    models = [get_final_estimator(candidate) for candidate in candidates]
    for model in models:
        if not hasattr(model, "predict"):
            raise TypeError(
                f"{type(model).__name__} makes no predictions to score. Put it in a pipeline "
                "that ends with a model."
            )
    losses = {(get_loss_name(x), getattr(get_family(x), "deviance_key", None)) for x in models}
    if len(losses) > 1 and scoring is None:
        raise ValueError(
            "The candidates have different likelihoods or losses, so their errors cannot be "
            "compared. Search each family by itself, or pass scoring."
        )


def _group_candidates(grid: list[Params], may_differ: Callable[[str], bool]) -> list[list[int]]:
    """Indices of candidates, in groups that differ only in parameters that ``may_differ``."""
    groups: dict[Any, list[int]] = {}
    for i, params in enumerate(grid):
        key = tuple(
            (name, type(value), value if isinstance(value, Real | str) else id(value))
            for name, value in sorted(params.items())
            if not may_differ(name)
        )
        groups.setdefault(key, []).append(i)
    return list(groups.values())


def _read_dataset(model: Any, inputs: Inputs, cv: Any) -> Dataset:
    """The rows that are not dropped. For another library's estimator, X is left unread."""
    extras = get_fold_columns(cv, inputs.groups) | {"offset": inputs.offset}
    if is_native(model):
        return model._read_training_data(inputs.X, inputs.y, inputs.sample_weight, **extras)
    indexes = check_row_alignment(**vars(inputs), cv=extras["cv"])
    (X,) = indexable(inputs.X)
    placeholder = np.broadcast_to(0.0, (X.shape[0] if hasattr(X, "shape") else len(X), 1))
    reader = Reader(type(model).__name__, getattr(get_final_estimator(model), "missing", "raise"))
    y, family = inputs.y, get_family(get_final_estimator(model))
    is_binomial = family is not None and family.is_binary and not is_classifier(model)
    if is_classifier(model):
        y = np.where(_encode_classes(y).missing, np.nan, 0.0)
    elif is_binomial and not is_numeric_target(y):
        y = encode_target(y, reader.owner)[0]
    data = require_rows(reader.read_dataset(placeholder, y, inputs.sample_weight, **extras))
    if is_binomial:
        data = apply_binary_classes(find_binary_classes(data), data)
    return replace(data, input_indexes=indexes)


def _encode_classes(y: Any) -> Labels:
    y = normalize_arrow_columns(y) if isinstance(y, Sized) else np.asarray(y)
    return encode_labels(np.asarray(y, object)[:, 0] if np.shape(y)[1:] == (1,) else y, "y")


def _get_classes(model: Any, data: Dataset, y: Any) -> Labels | None:
    """The class of each row of ``data``, for a classifier or a binomial GLM of 0 and 1."""
    if is_classifier(model):
        classes = _encode_classes(y)
        if data.row_numbers is not None:
            classes = replace(classes, codes=classes.codes[data.row_numbers])
        if classes.missing.any():
            data.raise_non_finite()
        return classes
    family = get_family(get_final_estimator(model))
    return get_binary_classes(data) if family is not None and family.is_binary else None


def _create_folds(model: Any, data: Dataset, inputs: Inputs, options: CVOptions) -> Folds:
    classes = _get_classes(model, data, inputs.y)
    folds = make_folds(options.cv, data, options.shuffle, options.random_state, classes)
    if classes is not None and not is_frozen(model):
        check_training_classes(folds, classes)
    return folds


def _scores_predictions(model: Any) -> bool:
    return hasattr(type(model), "_create_scorer")


def _has_shortcut(model: Any, inputs: Inputs, scoring: Any) -> bool:
    """A shortcut uses the same weights to fit and to score, so the model must not decline them."""
    if scoring is not None and not (isinstance(scoring, str) and _scores_predictions(model)):
        return False  # a function may need the fitted model, or X
    return hasattr(type(model), "_score_folds") and not get_declined_arguments(model, inputs)


@dataclass
class _RefitScorer:
    candidates: list[Any]
    scoring: Any

    def compute_losses(self, train: Inputs, test: Inputs) -> list[tuple[float, float]]:
        """Each candidate's mean loss, and the weight of the rows that it is the mean of."""
        return [
            compute_mean_loss(fit_model(clone_for_fold(model), train), test, self.scoring)
            for model in self.candidates
        ]


class _PipelineScorer(_RefitScorer):
    """Candidates that differ only in the last step share the transformers fitted to a fold."""

    def __init__(self, pipeline: Pipeline, grid: list[Params], scoring: Any) -> None:
        super().__init__([clone_with_params(pipeline, params) for params in grid], scoring)
        prefix = f"{pipeline.steps[-1][0]}__"
        self.groups = _group_candidates(grid, lambda name: name.startswith(prefix))
        self.grid, self.prefix = grid, prefix

    def compute_losses(self, train: Inputs, test: Inputs) -> list[tuple[float, float]]:
        by_candidate: dict[int, tuple[float, float]] = {}
        for group in self.groups:
            transformer = clone_for_fold(self.candidates[group[0]][:-1])
            transformed = fit_transform(transformer, train)
            parts = replace(train, X=transformed), replace(test, X=transformer.transform(test.X))
            losses = self._compute_last_step_losses(group, *parts)
            by_candidate.update(zip(group, losses, strict=True))
        return [by_candidate[i] for i in range(len(self.candidates))]

    def _compute_last_step_losses(self, group: list[int], train: Inputs, test: Inputs) -> list[Any]:
        models = [self.candidates[i][-1] for i in group]
        if getattr(train.X, "shape", ())[1:] == (0,):  # a selector has kept no column
            train, test = (replace(part, X=np.zeros((len(part.y), 1))) for part in (train, test))
            models = list(map(create_constant_model, models))
        is_matrix = isinstance(train.X, np.ndarray) or sparse.issparse(train.X)
        has_shortcut = _has_shortcut(models[0], train, self.scoring) and models[0].missing != "drop"
        if not (len(models) > 2 and is_matrix and has_shortcut):
            return _RefitScorer(models, self.scoring).compute_losses(train, test)
        n_train, n_test = train.X.shape[0], test.X.shape[0]
        combined = concatenate_inputs(train, test)
        options = CVOptions(
            [(np.arange(n_train), n_train + np.arange(n_test))], scoring=self.scoring
        )
        grid = [
            {k.removeprefix(self.prefix): v for k, v in params.items() if k.startswith(self.prefix)}
            for params in (self.grid[i] for i in group)
        ]
        scores = score_candidates(models[0], grid, combined, options)
        weights = 1.0 if test.sample_weight is None else test.sample_weight
        return [(error, np.broadcast_to(weights, n_test).sum()) for error in scores.mean]


def _score_refits(
    scorer: _RefitScorer,
    inputs: Inputs,
    row_numbers: Array | None,
    folds: Folds,
    options: CVOptions,
) -> Scores:
    X, y, *metadata = map(normalize_arrow_columns, vars(inputs).values())
    inputs = Inputs(*indexable(X, y), *metadata)
    if row_numbers is not None:
        inputs = inputs.take(row_numbers)
    tasks = (delayed(scorer.compute_losses)(*map(inputs.take, split)) for split in folds)
    # joblib's worker processes stop with the main thread, which another thread may outlive.
    backend = None if current_thread() is main_thread() else "threads"
    by_fold = Parallel(options.n_jobs, prefer=backend, return_as="generator")(tasks)
    if options.verbose:
        by_fold = tqdm(by_fold, "Cross-validation", len(folds), unit="fold")
    errors, weights = np.array(list(by_fold)).T
    if options.scoring is not None:
        check_fold_errors(errors, options.scoring)
    scores = Scores.from_folds(errors, weights[0])
    if options.training:
        scores.training = np.array(scorer.compute_losses(inputs, inputs))[:, 0]
    return scores
