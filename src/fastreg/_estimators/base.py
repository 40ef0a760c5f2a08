"""Base classes: input validation, and atomic replacement of the fitted state."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from fastreg._design.base import Design
from fastreg._estimators.concurrency import replace_state, use_snapshot
from fastreg._estimators.parameters import SHARED_RULES, Rule
from fastreg._estimators.routing import MetadataRequestMixin
from fastreg._inference.frequency_weights import check_counts
from fastreg._io.batches import Batch
from fastreg._io.categorical import Encoding
from fastreg._io.cluster_columns import split_cluster_columns
from fastreg._io.column_arguments import resolve_columns
from fastreg._io.dask import Partitions
from fastreg._io.dask_guard import is_dask
from fastreg._io.dataset import Dataset
from fastreg._io.formula.parser import Formula, parse_formula
from fastreg._io.formula.variables import read_response
from fastreg._io.learning_pass import check_fixed_transforms
from fastreg._io.missing import find_incomplete_rows
from fastreg._io.reader import Reader, require_rows
from fastreg._io.response import check_target
from fastreg._io.schema import Schema
from fastreg._moments.moments import Moments
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array
from fastreg._runtime.warning import warn as warn

Fitted = dict[str, Any]
"""Fitted attributes by name."""


@lru_cache
def _create_reader(
    owner: str, missing: str, formula: str | None, *args: Any, **kwargs: Any
) -> Reader:
    """Cached, because construction is a measurable part of a one-row prediction or update."""
    return Reader(owner, missing, Encoding(*args, **kwargs), formula)


class Estimator(MetadataRequestMixin, BaseEstimator):
    """Subclasses have ``formula``, ``missing``, ``unknown`` and ``n_jobs``, or these defaults."""

    _rules: ClassVar[dict[str, Rule]] = {}
    _is_multi_output: ClassVar[bool] = False
    _requires_target: ClassVar[bool] = True
    _encodes_target: ClassVar[bool] = False
    """Whether the subclass calls ``_resolve_columns`` itself, to replace y by class codes."""
    _absorbs_effects: ClassVar[bool] = False
    _takes_instruments: ClassVar[bool] = False
    _takes_smooths: ClassVar[bool] = False
    _takes_formula_offset: ClassVar[bool] = False
    _subtracts_offset: ClassVar[bool] = False
    """Whether the loss is squared error, so that an offset can be subtracted from y."""
    _requires_terms: ClassVar[bool] = False

    formula: str | None = None
    missing: str = "raise"
    unknown: str = "raise"
    n_jobs: int | None = None
    n_dropped_: int
    _schema: Schema

    def _get_reference_levels(self) -> str:
        """Which categorical columns drop their first level. See ``Encoding``."""
        return "none"

    @classmethod
    @cache
    def _get_parameter_rules(cls) -> list[tuple[str, Rule, Any]]:
        """Each parameter that has a rule, with the rule and its default value if that is valid."""
        rules, parameters = SHARED_RULES | cls._rules, inspect.signature(cls).parameters
        defaults = {name: parameters[name].default for name in cls._get_param_names()}
        return [
            (name, rules[name], default if rules[name].accepts(default) else object())
            for name, default in defaults.items()
            if name in rules
        ]

    def _check_parameters(self) -> None:
        for name, rule, default in self._get_parameter_rules():
            if (value := getattr(self, name)) is not default:  # saves 5% of a small fit
                rule.check(name, value)
        if self.formula is not None:
            self._check_formula(parse_formula(self.formula))

    def _check_formula(self, formula: Formula) -> None:
        """Raise ValueError for a part of the formula that this model cannot fit."""
        owner = type(self).__name__
        formula.check_supported(
            owner, self._absorbs_effects, self._takes_instruments, self._takes_smooths
        )
        if formula.offsets and not self._takes_formula_offset:
            raise ValueError(
                f"{owner} does not support offset() in formula={formula.text!r}. Use GLM, or "
                "subtract the offset from a numeric response, as in I(y - x) ~ z."
            )
        if not (formula.has_intercept or hasattr(self, "fit_intercept")):
            raise ValueError(
                f"{owner} always has an intercept, but formula={formula.text!r} removes it."
            )

    def _check_partial_fit(self) -> None:
        self._check_parameters()
        if self.formula is not None:
            formula = parse_formula(self.formula)
            limitation = "partial_fit sees them a batch at a time"
            check_fixed_transforms(formula, limitation, "Fit all rows at once")
            if formula.absorbed:
                raise ValueError(
                    f"formula={self.formula!r} absorbs fixed effects, and a model does not keep "
                    "the levels' sums that partial_fit would need. Use fit or fit_batches."
                )

    def _check_same_formula(self, schema: Schema) -> None:
        """Raise ValueError unless the rows that ``schema`` describes were read by ``formula``."""
        if (text := schema.formula and schema.formula.text) != self.formula:
            raise ValueError(
                f"The earlier rows or moments have formula={text!r}, but the model has "
                f"formula={self.formula!r}. Use fit or fit_batches."
            )

    @property
    def _has_intercept(self) -> bool:
        """``fit_intercept``, unless the formula removes the intercept or absorbs it."""
        if not getattr(self, "fit_intercept", True):
            return False
        if self.formula is None:
            return True
        formula = parse_formula(self.formula)
        return formula.has_intercept and not formula.absorbed

    def _read_training_data(
        self, X: Any, y: Any, sample_weight: Any = None, **extras: Any
    ) -> Dataset:
        """Check the parameters, and read the arguments of ``fit``."""
        self._check_parameters()
        reader = self._get_training_reader()
        return require_rows(self._read_dataset(reader, X, y, sample_weight, None, **extras))

    def _get_training_reader(self, is_batch: bool = False) -> Reader:
        unpenalized: frozenset[int | str] = frozenset()
        penalty_factor = getattr(self, "penalty_factor", None)
        if penalty_factor is not None and self._has_intercept:
            if isinstance(penalty_factor, Mapping):
                unpenalized = frozenset(name for name, x in penalty_factor.items() if x == 0)
            else:
                unpenalized = frozenset(np.flatnonzero(np.equal(penalty_factor, 0)).tolist())
        return _create_reader(
            type(self).__name__,
            self.missing,
            self.formula,
            self._get_reference_levels(),
            unpenalized,
            is_batch,
            has_frequency_weights=getattr(self, "weight_type", None) == "frequency",
        )

    def _resolve_columns(
        self, X: Any, schema: Schema | None, **arguments: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Replace column names in ``arguments`` by the columns, which are then not predictors.

        ``schema`` is that of an earlier fit or batch, or None. With ``_encodes_target``, a y of
        None becomes the formula's response; for other models the reader evaluates that.
        """
        if (formula := self._get_formula(schema)) is None:
            predictors = None if schema is None else schema.names
            return resolve_columns(X, arguments, predictors, self._is_multi_output)
        if formula.offsets and arguments.get("offset") is not None:
            raise ValueError(
                f"offset must be None, because formula={formula.text!r} has offset(). Add another "
                "offset() term instead."
            )
        X, arguments = resolve_columns(
            X, arguments, formula.required_columns, self._is_multi_output
        )
        if formula.responses and "y" in arguments and not is_dask(X):
            if arguments["y"] is not None:
                check_target(formula, X, arguments["y"])
            elif self._encodes_target:
                arguments["y"] = read_response(formula, X)
        return X, arguments

    def _resolve_row_arguments(
        self, X: Any, y: Any, weights: Any, schema: Schema | None, extras: dict[str, Any]
    ) -> tuple[Any, Any, Any, dict[str, Any]]:
        """``_resolve_columns`` for rows in memory, with an extra for each column of clusters."""
        X, extras = self._resolve_columns(X, schema, y=y, sample_weight=weights, **extras)
        if extras.get("clusters") is not None:
            extras |= split_cluster_columns(extras.pop("clusters"))
        return X, extras.pop("y"), extras.pop("sample_weight"), extras

    def _get_formula(self, schema: Schema | None) -> Formula | None:
        """That of ``schema``, or without one that of the parameter."""
        if schema is not None:
            return schema.formula
        if self.formula is None:
            return None
        SHARED_RULES["formula"].check("formula", self.formula)
        return parse_formula(self.formula)

    def _read_dataset(
        self, reader: Reader, X: Any, y: Any, weights: Any, schema: Schema | None, **extras: Any
    ) -> Dataset:
        is_plain = type(X) is type(y) is np.ndarray and not (extras or type(weights) is str)
        if not (is_plain or self._encodes_target):
            X, y, weights, extras = self._resolve_row_arguments(X, y, weights, schema, extras)
        if y is None and self._requires_target:
            formula = self._get_formula(schema)
            if formula is None or not formula.responses:
                raise ValueError(
                    f"{reader.owner} requires y to be passed, but the target y is None."
                    + " Pass y, or name it before the ~ of formula." * (formula is not None)
                )
        with use_threads(self.n_jobs):
            data = reader.read_dataset(X, y, weights, schema, **extras)
        if self._requires_terms and not data.X.shape[1]:
            raise ValueError(
                f"formula={self.formula!r} has no terms for {reader.owner} to fit. For the "
                "intercept alone, use LinearRegression or GLM."
            )
        if self._requires_target and not self._is_multi_output:
            if data.y.shape[1] > 1:
                raise ValueError(f"{reader.owner} takes one target, but y has {data.y.shape[1]}.")
            if not data.schema.flat_target:
                warn(
                    "A column-vector y was passed when a 1d array was expected. Pass y.ravel().",
                    DataConversionWarning,
                )
                data.schema = replace(data.schema, flat_target=True)
        if weights is not None and getattr(self, "weight_type", None) == "frequency":
            check_counts(data)
        if "offset" in data.extras and self._subtracts_offset:
            extras = data.extras.copy()
            offset = extras["subtracted_offset"] = extras.pop("offset")
            return replace(data, y=data.y - offset[:, None], extras=extras)
        return data

    def _read_scoring_data(
        self, X: Any, y: Any, sample_weight: Any = None, **extras: Any
    ) -> Dataset:
        """Read rows with targets for a fitted model, as ``score`` does."""
        reader = self._get_prediction_reader()
        return require_rows(self._read_dataset(reader, X, y, sample_weight, self._schema, **extras))

    def _check_is_fitted(self) -> None:
        if "_schema" not in self.__dict__:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _get_prediction_reader(self) -> Reader:
        self._check_is_fitted()
        return _create_reader(type(self).__name__, self.missing, None, unknown=self.unknown)

    def _read_features(self, X: Any) -> Design:
        """X for a fitted model. It is not scanned for NaN: see ``_find_incomplete_rows``."""
        design, _ = self._get_prediction_reader().read_features(X, self._schema)
        if not design.shape[0]:
            raise ValueError(
                f"X has 0 sample(s) (shape={design.shape}) while a minimum of 1 is required."
            )
        return design

    def _find_incomplete_rows(self, design: Design) -> Array:
        return find_incomplete_rows(design, self._schema, self.missing)

    def _apply_to_complete_rows(self, X: Any, compute: Callable[[Design], Array]) -> Array:
        """``compute`` on the finite rows of X, with NaN for those that have missing values."""
        design = self._read_features(X)
        with use_threads(self.n_jobs):
            incomplete = self._find_incomplete_rows(design)
            if not incomplete.size:
                return compute(design)
            complete = np.delete(np.arange(design.shape[0]), incomplete)
            values = compute(design.take(complete))
        result = np.full((design.shape[0], *values.shape[1:]), np.nan)
        result[complete] = values
        return result

    def _set_fitted(self, schema: Schema, n_dropped: int, fitted: Fitted) -> Self:
        """Replace all fitted state, cached values included. The last step of a fit.

        Fitted state is every attribute that ends in an underscore, and those that earlier fits set.
        """
        state = self.__dict__.copy()  # which readers of the current state may add caches to
        for name in [name for name in state if name[-1] == "_" and name[:2] != "__"]:
            del state[name]
        for name in state.get("_private_state", ()):
            state.pop(name, None)
        state.pop("_private_state", None)
        fitted = {"_fit_parameters": state.copy()} | fitted
        names = schema.names if schema.formula is None else schema.variables
        n_features = schema.n_features if names is None else len(names)
        state.update(fitted, _schema=schema, n_features_in_=n_features, n_dropped_=n_dropped)
        state["_private_state"] = [name for name in fitted if name[-1] != "_"]
        if names is not None:
            state["feature_names_in_"] = np.array(names, dtype=object)
        replace_state(self, state)
        return self

    def _get_replaced_parameters(self) -> dict[str, Any]:
        """The values at the fit of the parameters that have been set since."""
        original, current = self.__dict__.get("_fit_parameters", {}), self.__dict__
        names = filter(original.__contains__, self._get_param_names())
        return {name: original[name] for name in names if original[name] is not current[name]}

    def _restore_fit_parameters(self) -> Self:
        """A shallow copy whose parameters are those of the fit, for reports to read."""
        self._check_is_fitted()
        restored = object.__new__(type(self))
        restored.__dict__ = self.__dict__ | self._get_replaced_parameters()
        return restored

    def __sklearn_is_fitted__(self) -> bool:
        return "_schema" in self.__dict__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing == "drop"
        tags.target_tags.required = self._requires_target
        tags.target_tags.multi_output = self._is_multi_output
        return tags


class Regressor(RegressorMixin, Estimator):
    """A model of squared errors."""

    _subtracts_offset = True

    @use_snapshot
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R², averaged over the targets.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to predict.
        y : array of shape (n_samples,) or (n_samples, n_targets), or str
            Their true values.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Their weights.
        """
        if is_dask(X):
            self._check_is_fitted()
            X, batch = self._resolve_columns(X, self._schema, y=y, sample_weight=sample_weight)
            return self._score_partitions(Partitions(X, batch, self.n_jobs))
        data = self._read_scoring_data(X, y, sample_weight)
        return float(r2_score(*self._predict_targets(data), sample_weight=data.weights))

    def _predict_targets(self, data: Dataset) -> tuple[Array, Array]:
        """The targets and their predictions, both with any offset."""
        if not data.n_rows:
            return data.y, data.y
        with use_threads(self.n_jobs):
            predicted = self._predict_design(data.X).reshape(data.n_rows, -1)
        if not (np.isfinite(predicted).all() and np.isfinite(data.y).all()):
            data.raise_non_finite()
        if (offset := data.extras.get("subtracted_offset")) is None:
            return data.y, predicted
        return data.y + offset[:, None], predicted + offset[:, None]

    def _score_partitions(self, partitions: Partitions) -> float:
        reader = self._get_prediction_reader()

        def summarize(_: int, batch: Batch) -> Moments:
            X, y, weights = batch
            data = self._read_dataset(reader, X, y, weights, self._schema)
            targets, predicted = self._predict_targets(data)
            return Moments.from_data(np.hstack([targets, targets - predicted]), None, data.weights)

        moments = partitions.reduce(summarize)
        if not moments.n_samples:
            raise ValueError("There are no rows to score.")
        variance, error_variance = np.split(moments.cov.diagonal(), 2)
        error = error_variance + np.split(moments.mean, 2)[1] ** 2
        # As in r2_score, a constant target scores 1 if the error is zero, and otherwise 0.
        return float(1 - np.divide(error, variance, out=np.sign(error), where=variance > 0).mean())

    def _predict_design(self, design: Design) -> Array:
        """Predictions, which are not finite wherever the row is not."""
        raise NotImplementedError
