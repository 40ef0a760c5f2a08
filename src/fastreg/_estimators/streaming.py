"""Fitting from memory, batches or Dask, for models that need only a mergeable summary."""

import math
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import Any, ClassVar, Self

from fastreg._estimators.base import Estimator, Fitted
from fastreg._estimators.concurrency import hold_update_lock
from fastreg._io.batches import Aggregation, Batch, BatchSource, StreamSource
from fastreg._io.column_arguments import drop_columns, get_column_labels
from fastreg._io.dask import DaskSource, Partitions
from fastreg._io.dask_guard import is_dask
from fastreg._io.dataset import Dataset
from fastreg._io.formula.parser import parse_formula
from fastreg._io.formula.schema import FormulaSchema, choose_codings
from fastreg._io.learning_pass import check_fixed_transforms, needs_learning_pass
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource, MemorySource
from fastreg._model_selection.fold_moments import FoldMoments
from fastreg._model_selection.folds import resolve_seed
from fastreg._model_selection.formula_folds import check_fold_levels
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._runtime.threads import use_threads
from fastreg._solvers.elimination.accumulation import add_rows, summarize_rows


def _count_summary_values(summary: Any) -> float:
    if isinstance(summary, LevelMoments):
        return summary.level_means.size + summary.within.size
    return len(summary.origin) ** 2 if isinstance(summary, Moments) else math.inf


class BatchEstimator(Estimator):
    """A subclass defines ``_fit_dataset`` and ``_fit_summary``, and gets every kind of source.

    A summary is ``Moments``, unless ``_summarize`` makes something else with ``+``, ``n_samples``,
    ``n_dropped`` and ``schema``. If it has ``encoded``, levels without rows are removed.
    """

    _batch_extras: ClassVar[tuple[str, ...]] = ()
    """The arguments of ``fit`` that a batch may hold after its weights."""

    verbose: bool = False

    def _summarize(self, data: Dataset, first_row: int) -> Any:
        """Summarize a batch, which may be empty. ``first_row`` rows were kept before it."""
        return summarize_rows(data)

    def _fit_dataset(self, data: Dataset) -> Fitted:
        """Fit to rows in memory, where a solver need not form the summary."""
        raise NotImplementedError

    def _fit_summary(self, summary: Any) -> Fitted:
        raise NotImplementedError

    def _unpack_batch(self, batch: Batch) -> tuple[Any, Any, Any, dict[str, Any]]:
        names = ("sample_weight", *self._batch_extras)
        if self.formula is not None and not isinstance(batch, tuple | list):
            batch = batch, None
        if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 2 + len(names):
            raise TypeError(f"a batch must be (X, y) or (X, y, {', '.join(names)}).")
        X, y, weights = (*batch, None)[:3]
        return X, y, weights, dict(zip(self._batch_extras, batch[3:], strict=False))

    def _call_on_batch(self, function: Callable[..., Any], batch: Batch) -> Any:
        """``function(X, y, sample_weight, **extras)``, with column names resolved."""
        X, y, weights, extras = self._unpack_batch(batch)
        X, y, weights, extras = self._resolve_row_arguments(X, y, weights, None, extras)
        return function(X, y=y, sample_weight=weights, **extras)

    def _learn_formula(self, source: StreamSource, text: str) -> None:
        """Give the source the formula's levels, knots and scales, by extra passes if it has any."""
        formula = parse_formula(text)
        if hasattr(self, "cv") and self._uses_first_row:
            limitation = "cross-validation over batches or Dask cannot learn it again in each fold"
            check_fixed_transforms(formula, limitation, "Pass the rows to fit in memory")
        if source.is_single_pass:
            limitation = "an iterator of batches can be read only once"
            return check_fixed_transforms(formula, limitation, "Pass a list of batches")
        if source.inspect_first(
            partial(self._call_on_batch, partial(needs_learning_pass, formula))
        ):
            with use_threads(self.n_jobs):
                source.learn_schema(self._get_training_reader(), self._call_on_batch)

    def _read_batch(self, batch: Batch, schema: Schema | None) -> Dataset:
        X, y, weights, extras = self._unpack_batch(batch)
        reader = self._get_training_reader(is_batch=True)
        return self._read_dataset(reader, X, y, weights, schema, **extras)

    def _create_source(self, X: Any, y: Any, sample_weight: Any, **extras: Any) -> DataSource:
        """The source for the arguments of ``fit``."""
        if not is_dask(X):
            return MemorySource(self._read_training_data(X, y, sample_weight, **extras))
        self._check_parameters()
        arguments = {"y": y, "sample_weight": sample_weight}
        arguments |= {name: extras.pop(name, None) for name in self._batch_extras}
        if unsupported := [name for name, value in extras.items() if value is not None]:
            raise TypeError(
                f"{type(self).__name__} cannot use {unsupported[0]} with Dask collections."
            )
        X, arguments = self._resolve_columns(X, None, **arguments)
        if self.formula is not None and not (formula := parse_formula(self.formula)).has_dot:
            labels = {str(label): label for label in get_column_labels(X) or ()}
            if labels.keys() >= set(formula.variables):  # else a message needs all the names
                unused = {labels[name] for name in labels.keys() - formula.variables}
                X = drop_columns(X, unused)  # Dask then does not load them
        partitions, reader = Partitions(X, arguments, self.n_jobs), self._get_training_reader()
        drops_rows = sample_weight is not None or self.missing == "drop"
        source = DaskSource(partitions, self._read_batch, reader.encoding, drops_rows)
        if self.formula is not None:
            source.levels = {}  # the formula learns them
            self._learn_formula(source, self.formula)
        return source

    def _create_batch_source(self, batches: Iterable[Batch]) -> DataSource:
        """The source for the argument of ``fit_batches``."""
        self._check_parameters()
        encoding = self._get_training_reader().encoding
        source = BatchSource(batches, self._read_batch, encoding, self.verbose)
        if self.formula is not None:
            self._learn_formula(source, self.formula)
        return source

    def _fit_source(self, source: DataSource) -> Self:
        """Fit and store the result. A model that needs several passes overrides this."""
        with use_threads(self.n_jobs):
            if (data := source.dataset) is not None:
                fitted = self._fit_dataset(data) | {"_n_samples": data.n_rows}
                return self._set_fitted(data.schema, data.n_dropped, fitted)
            assert isinstance(source, StreamSource)
            model = self._copy_with_fixed_seed()
            aggregation = Aggregation(
                model._summarize, model._update_summary, self._uses_first_row, _count_summary_values
            )
            return self._set_fitted_from_summary(source.aggregate(aggregation))

    @property
    def _uses_first_row(self) -> bool:
        """Whether ``_summarize`` may use ``first_row``, which can cost Dask a pass to count."""
        return type(self)._summarize is not BatchEstimator._summarize

    def _update_summary(self, total: Any, data: Dataset) -> Any:
        if total is None:
            return self._summarize(data, 0)
        if not total.n_samples:  # empty batches define no schema
            data.n_dropped += total.n_dropped
            return self._summarize(data, 0)
        if type(self)._summarize is BatchEstimator._summarize:
            return add_rows(total, data)
        return total + self._summarize(data, total.n_samples)

    def _set_fitted_from_summary(self, summary: Any) -> Self:
        if summary is None or not summary.n_samples:
            raise ValueError("There are no rows to fit.")
        if isinstance(summary, FoldMoments):
            check_fold_levels([moments.schema for moments in summary.test_moments])
        reduced = self._remove_absent_levels(summary)
        fitted = self._fit_summary(reduced) | {"_n_samples": summary.n_samples}
        if reduced is not summary and "moments_" in fitted:
            fitted["moments_"] = summary  # later rows may have the levels that these lack
        return self._set_fitted(reduced.schema, summary.n_dropped, fitted)

    def _remove_absent_levels(self, summary: Any) -> Any:
        """The summary with the levels that ``fit`` would learn from its rows."""
        if isinstance(summary.schema, FormulaSchema):
            schema, columns = summary.schema.drop_absent_levels()
            return summary if schema is summary.schema else summary.select_design(schema, columns)
        if not (summary.schema.categoricals and hasattr(summary, "encoded")):
            return summary
        encoding = self._get_training_reader().encoding
        return summary.encoded(encoding.finalize_features(summary.schema.categoricals))

    def _copy_with_fixed_seed(self) -> Self:
        """This model, with the seed of any folds drawn once for all the batches."""
        if not hasattr(self, "cv"):
            return self
        return copy(self).set_params(random_state=resolve_seed(vars(self)["random_state"]))

    def fit_batches(self, batches: Iterable[Any]) -> Self:
        """Fit to all the rows of some batches, holding one batch at a time.

        Parameters
        ----------
        batches : iterable of (X, y) or (X, y, sample_weight)
            Arrays, sparse matrices or frames, with the same columns. If ``formula`` has a
            response, a batch may be a frame alone.
        """
        return self._fit_source(self._create_batch_source(batches))


class MomentsEstimator(BatchEstimator):
    """Adds ``partial_fit`` and ``fit_moments``. Fits record ``moments_``, or None."""

    _is_multi_output = True
    moments_: Moments | None

    @hold_update_lock
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows. The result is the fit to every row since ``fit`` or the first call.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The new rows.
        y : array of shape (n_samples,) or (n_samples, n_targets), or str
            Their targets.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Their weights.
        """
        self._check_partial_fit()
        total, schema = None, None
        if self.__sklearn_is_fitted__():
            total = self.moments_
            if total is None:
                raise ValueError(
                    "partial_fit cannot continue this fit, which formed no moments because X or y "
                    "had too many columns for them to be efficient. Start again from a new model, "
                    "with partial_fit or fit_batches."
                )
            schema = total.schema
            self._check_same_formula(schema)
        data = self._read_batch((X, y, sample_weight), schema)
        if total is None:
            data.n_dropped += vars(self).get("n_dropped_", 0)  # from calls that left no row
            if not data.n_rows:
                self.n_dropped_ = data.n_dropped
                return self
        with use_threads(self.n_jobs):
            return self._set_fitted_from_summary(self._update_summary(total, data))

    def fit_moments(self, moments: Moments) -> Self:
        """Fit to the rows that some moments summarize.

        Parameters
        ----------
        moments : Moments
            From ``Moments.from_data``, or a sum of such.
        """
        self._check_parameters()
        with use_threads(self.n_jobs):
            return self._set_fitted_from_summary(self._read_moments(moments))

    def _read_moments(self, moments: Any) -> Any:
        """The summary for the argument of ``fit_moments``."""
        if not isinstance(moments, Moments):
            raise TypeError(f"moments must be a Moments, not {type(moments).__name__}.")
        if not moments.n_targets:
            raise ValueError("These moments have no target. Pass y to Moments.from_data.")
        self._check_same_formula(schema := moments.schema)
        if isinstance(schema, FormulaSchema):
            encoding = self._get_training_reader().encoding
            if schema.codings != choose_codings(schema.formula, schema.features, encoding):
                raise ValueError(
                    f"These moments code the levels of formula for another model than this "
                    f"{type(self).__name__}: a penalized term keeps its reference level. Use fit "
                    "or fit_batches."
                )
        return moments
