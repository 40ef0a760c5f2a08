"""The base of the models that hold many least-squares fits: one for each group or window."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from fastreg._estimators.base import Estimator, Fitted, warn
from fastreg._estimators.concurrency import use_snapshot
from fastreg._io.dataset import Dataset
from fastreg._io.frame_format import OutputColumn, create_frame, find_library, read_column_type
from fastreg._io.keys import split_key_columns
from fastreg._io.reader import Reader
from fastreg._io.schema import Schema
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array
from fastreg._solvers.multi_fit.result import STATISTIC_COUNT, FitArrays


def _create_result_property(name: str, doc: str) -> Any:
    def get_result(self: MultiFitEstimator) -> Array:
        self._check_is_fitted()
        values = getattr(self._fits, name)
        return values[:, 0] if self._schema.flat_target else values

    return property(use_snapshot(get_result), doc=doc)


class MultiFitEstimator(Estimator):
    """A subclass passes ``_describe_fits`` to ``_set_fitted``, and defines ``_get_frame_keys``."""

    _is_multi_output = True
    _fit_noun: ClassVar[str]
    """What one fit is of, for messages: "group" or "window"."""
    _missing_targets: ClassVar[str] = "all"
    """See ``Reader.missing_targets``."""

    alpha: float
    fit_intercept: bool
    _fits: FitArrays
    _frame_library: str

    coef_ = _create_result_property("coef", "Each fit's coefficients: NaN where undetermined.")
    intercept_ = _create_result_property("intercept", "Each fit's intercept.")
    stderr_ = _create_result_property("stderr", "The standard error of each entry of ``coef_``.")
    intercept_stderr_ = _create_result_property(
        "intercept_stderr", "The standard error of each entry of ``intercept_``."
    )
    r2_ = _create_result_property("r2", "Each fit's R² on its own rows.")
    residual_scale_ = _create_result_property(
        "residual_scale", "Each fit's residual standard deviation."
    )
    n_samples_ = _create_result_property("n_samples", "The number of rows in each fit.")

    @property
    @use_snapshot
    def coef_names_(self) -> Array:
        """The name of each coefficient."""
        self._check_is_fitted()
        return np.array(self._schema.design_names, dtype=object)

    def _get_reference_levels(self) -> str:
        """As ``Ridge``."""
        if self.alpha > 0:
            return "none"
        return "all" if self._has_intercept else "later"

    def _get_training_reader(self, is_batch: bool = False) -> Reader:
        return self._keep_missing_targets(super()._get_training_reader(is_batch))

    def _get_prediction_reader(self) -> Reader:
        return self._keep_missing_targets(super()._get_prediction_reader())

    def _keep_missing_targets(self, reader: Reader) -> Reader:
        if self.missing != "drop":
            return reader
        return replace(reader, missing_targets=self._missing_targets)

    def _resolve_columns(
        self, X: Any, schema: Schema | None, **arguments: Any
    ) -> tuple[Any, dict[str, Any]]:
        if isinstance(arguments.get("groups"), str) and find_library(X) == "pyarrow":
            arguments["groups"] = [arguments["groups"]]  # an Arrow column has no name
        return super()._resolve_columns(X, schema, **arguments)

    def _resolve_row_arguments(
        self, X: Any, y: Any, weights: Any, schema: Schema | None, extras: dict[str, Any]
    ) -> tuple[Any, Any, Any, dict[str, Any]]:
        X, y, weights, extras = super()._resolve_row_arguments(X, y, weights, schema, extras)
        if extras.get("groups") is not None:
            extras |= split_key_columns(extras.pop("groups"))
        return X, y, weights, extras

    def _read_dataset(
        self, reader: Reader, X: Any, y: Any, weights: Any, schema: Schema | None, **extras: Any
    ) -> Dataset:
        X, y, weights, extras = self._resolve_row_arguments(X, y, weights, schema, extras)
        data = super()._read_dataset(reader, X, y, weights, schema, **extras)
        data.frame_library = find_library(X, *extras.values(), y)
        data.column_types = {name: read_column_type(x) for name, x in extras.items()}
        return data

    def _check_output_size(self, fit_count: int, data: Dataset) -> None:
        """Raise MemoryError if the results would not fit. Call this before computing them."""
        column_count, target_count = data.X.shape[1], data.y.shape[1]
        require_memory(
            fit_count * target_count * (STATISTIC_COUNT + 2 * column_count + 1),
            f"The output for {fit_count:,} {self._fit_noun}s, {target_count:,} target(s) and "
            f"{column_count:,} column(s)",
            f"Fit fewer {self._fit_noun}s or targets at a time.",
        )

    def _describe_fits(self, fits: FitArrays, undetermined_count: int, library: str) -> Fitted:
        """The fitted state, after a warning if any fit has an undetermined coefficient."""
        if undetermined_count:
            warn(
                f"{undetermined_count:,} of {fits.row_counts.size:,} fits have coefficients that "
                f"their {self._fit_noun} does not determine, because it has too few rows, or "
                "constant or linearly dependent columns. Those coefficients are NaN."
            )
        return {"_fits": fits, "_frame_library": library}

    def _get_frame_keys(self) -> dict[str, OutputColumn]:
        """The leading columns of ``to_frame``, with one entry for each fit."""
        raise NotImplementedError

    def _get_frame_index(self) -> Any:
        """The pandas index of the fits, or None."""
        return None

    def _get_frame_extras(self) -> dict[str, Array]:
        """The trailing columns of ``to_frame``, each of shape (n_fits, n_targets)."""
        return {}

    @use_snapshot
    def to_frame(self) -> Any:
        """The results as a frame of the input's library, or of pandas for arrays.

        It has a row for each fit and target. The columns are the keys, ``target`` if y has two
        dimensions, ``intercept``, each coefficient under its name, their standard errors as
        ``<name>_stderr``, ``r2``, ``residual_scale`` and ``n_samples``. A name that an earlier
        column has gets a trailing underscore.
        """
        model = self._restore_fit_parameters()
        fits, schema = self._fits, self._schema
        keys, index = [*self._get_frame_keys().items()], self._get_frame_index()
        if not schema.flat_target:
            target_count, fit_count = fits.row_counts.shape
            rows, targets = np.divmod(np.arange(fit_count * target_count), target_count)
            names = schema.target_names
            labels = np.arange(target_count) if names is None else np.array(names, object)
            keys = [(name, column.take(rows)) for name, column in keys]
            keys.append(("target", OutputColumn(labels, targets)))
            index = None if index is None else index.take(rows)
        terms = [("intercept", fits.intercept, fits.intercept_stderr)] * model._has_intercept
        for column, name in enumerate(schema.design_names):
            terms.append((name, fits.coef[..., column], fits.stderr[..., column]))
        results = [(name, coef) for name, coef, _ in terms]
        results += [(f"{name}_stderr", stderr) for name, _, stderr in terms]
        results += [(name, getattr(fits, name)) for name in ("r2", "residual_scale", "n_samples")]
        results += self._get_frame_extras().items()
        columns: dict[str, Array | OutputColumn] = {}
        named: list[tuple[str, Array | OutputColumn]] = list(keys)
        named += [(name, values.reshape(-1)) for name, values in results]
        for name, values in named:
            while name in columns:
                name += "_"
            columns[name] = values
        return create_frame(self._frame_library, columns, index)
