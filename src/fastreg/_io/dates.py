"""Columns of dates as numbers of days, for smoothers and their plots."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import get_pandas
from scipy import sparse

from fastreg._design.base import Design
from fastreg._io.dask_guard import check_not_dask
from fastreg._io.dataset import Dataset
from fastreg._io.formula.learning import FormulaSummary, LearningState
from fastreg._io.formula.parser import parse_formula
from fastreg._io.formula.variables import FormulaFrame
from fastreg._io.frames import order_column_labels, wrap_feature_frame
from fastreg._io.labels import factorize_column
from fastreg._io.reader import Reader
from fastreg._io.schema import DateColumn, Schema
from fastreg._runtime.types import Array

_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Dates:
    values: Array
    """datetime64 of any unit, in UTC if ``has_time_zone``. NaT is missing."""
    has_time_zone: bool = False

    def describe_column(self, column: int) -> DateColumn:
        """The origin is the earliest date, so that differences of days keep their digits."""
        known = self.values[~np.isnat(self.values)]
        seconds = int(known.min().astype("M8[s]").astype(np.int64)) if known.size else 0
        return DateColumn(column, seconds, self.has_time_zone)

    def to_days(self, origin: int) -> Array:
        """Days since ``origin``, which are the same in every unit. NaT gives NaN."""
        whole, second = self.values.astype("M8[s]"), np.timedelta64(1, "s")
        seconds = (whole - np.datetime64(origin, "s")) / second + (self.values - whole) / second
        return seconds / _SECONDS_PER_DAY


def read_dates(values: Any, name: str) -> Dates | None:
    """A vector or a series as dates, or None if it does not hold dates."""
    frame = None if isinstance(values, nw.Series | np.ndarray) else wrap_feature_frame(values, None)
    if frame is not None and frame.shape[1] == 1:
        values = frame.get_column(frame.columns[0])
    has_time_zone = False
    if isinstance(values, nw.Series):
        if not (values.dtype.is_temporal() or values.dtype in (nw.Object, nw.Unknown)):
            return None
        if has_time_zone := bool(getattr(values.dtype, "time_zone", None)):
            values = values.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        values = values.to_numpy()
    array = np.asanyarray(values)
    if array.ndim != 1 or array.dtype.kind not in "MO":
        return None
    if array.dtype.kind == "M":
        return Dates(np.ma.filled(array, np.array("NaT", array.dtype)[()]), has_time_zone)
    dates = _convert_objects(array, name)
    return dates and replace(dates, has_time_zone=has_time_zone or dates.has_time_zone)


def _convert_objects(objects: Array, name: str) -> Dates | None:
    pandas = get_pandas()
    date_types = (date, np.datetime64, *([pandas.Period] if pandas else []))
    if not any(issubclass(kind, date_types) for kind in set(map(type, objects))):
        return None
    # Equal wall-clock times in one zone compare equal even where a clock change separates them.
    objects = np.fromiter(map(_convert_to_utc, objects), object, len(objects))
    labels = factorize_column(objects, name)
    levels, zone_flags = [], set()
    for code, level in enumerate(labels.levels):
        if not isinstance(level, date_types):
            row = np.argmax(labels.codes == code)
            raise ValueError(f"{name} holds dates, but has {level!r} at row {row}.")
        zone_flags.add(getattr(level, "tzinfo", None) is not None)
        level = getattr(level, "start_time", level)  # a pandas Period
        if hasattr(level, "to_datetime64"):  # a pandas Timestamp, which may have nanoseconds
            level = level.to_datetime64()
        levels.append(level.replace(tzinfo=None) if isinstance(level, datetime) else level)
    if len(zone_flags) > 1:
        raise ValueError(f"{name} mixes dates with and without a time zone. Localize them all.")
    values = np.array([*map(np.datetime64, levels), np.datetime64("NaT", "s")])
    return Dates(values[labels.codes], any(zone_flags))


def _convert_to_utc(value: Any) -> Any:
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value


def read_date_array(X: Any) -> tuple[Any, dict[int, Dates]]:
    """X, as an array unless it is sparse, and its columns of dates by index."""
    array = X if sparse.issparse(X) else np.asanyarray(X)
    if array.ndim != 2 or array.dtype.kind not in "MO":
        return array, {}
    columns = (read_dates(column, f"Column {index}") for index, column in enumerate(array.T))
    return array, {index: dates for index, dates in enumerate(columns) if dates}


def replace_array_columns(array: Array, columns: dict[int, Array]) -> Array:
    """A copy of a datetime64 or object array, with numbers in its columns of dates."""
    numbers = array.copy() if array.dtype == object else np.empty(array.shape)
    for index, values in columns.items():
        numbers[:, index] = values
    return numbers


class DateReader(Reader):
    """Reads each column of dates in X as days since an origin that the schema records.

    With a formula, ``DateColumn.column`` indexes ``Schema.variables``.
    """

    def read_dataset(
        self, X: Any, y: Any, sample_weight: Any = None, schema: Schema | None = None, **extras: Any
    ) -> Dataset:
        if schema is not None and schema.formula is not None:
            X = self._convert_variables(X, schema)
        if schema is not None or self.formula is None:
            return super().read_dataset(X, y, sample_weight, schema, **extras)
        X, columns = self._learn_formula_dates(X)
        data = super().read_dataset(X, y, sample_weight, **extras)
        if columns:
            data.schema = replace(data.schema, date_columns=columns)
        return data

    def _learn_formula_dates(self, X: Any) -> tuple[Any, tuple[DateColumn, ...]]:
        check_not_dask(self.owner, X=X)
        source, formula = FormulaFrame(X), parse_formula(self.formula or "")
        formula = formula.expand_dot(source.labels) if formula.has_dot else formula
        names = tuple(dict.fromkeys(name for x in formula.factors for name in x.variables))
        source.require_columns(names)
        return self._convert_dates(X, Schema(len(names), names), learns_origins=True)

    def _describe_dates(self, dates: Dates, column: int) -> DateColumn:
        return dates.describe_column(column)

    def read_features(
        self, X: Any, schema: Schema | None = None, weights: Array | None = None
    ) -> tuple[Design, Schema]:
        if schema is not None and schema.formula is not None:
            return super().read_features(self._convert_variables(X, schema), schema, weights)
        is_numeric = (type(X) is np.ndarray and X.dtype.kind not in "MO") or sparse.issparse(X)
        if is_numeric and not (schema and schema.date_columns):
            return super().read_features(X, schema, weights)
        X, columns = self._convert_dates(
            X,
            schema,
        )
        design, learned = super().read_features(X, schema, weights)
        return design, learned if schema or not columns else replace(learned, date_columns=columns)

    def _convert_variables(self, X: Any, schema: Schema) -> Any:
        """X for a fitted formula."""
        if not schema.date_columns:
            return X
        FormulaFrame(X).require_columns(names := schema.variables)
        return self._convert_dates(X, Schema(len(names), names, date_columns=schema.date_columns))[
            0
        ]

    def _convert_dates(
        self, X: Any, schema: Schema | None, learns_origins: bool = False
    ) -> tuple[Any, tuple[DateColumn, ...]]:
        """X with days in place of the dates among the schema's columns, and their origins."""
        check_not_dask(self.owner, X=X)
        if (frame := wrap_feature_frame(X, schema)) is None:
            X, dates = read_date_array(X)
            if X.ndim != 2 and (vector := read_dates(X, "X")):
                X = vector.to_days(0)  # the reader then explains the shape
        else:
            labels = order_column_labels(frame.columns, schema)
            types = frame.schema
            dates = {
                index: column
                for index, label in enumerate(labels)
                if not types[label].is_numeric()
                and (column := read_dates(frame.get_column(label), f"Column {label!r}"))
            }
        if schema is None or learns_origins:
            columns = tuple(self._describe_dates(values, index) for index, values in dates.items())
        else:
            columns = schema.date_columns
            if frame is not None or X.ndim == 2:
                self._check_date_types(dates, schema)
        days = {c.column: dates[c.column].to_days(c.origin) for c in columns if c.column in dates}
        if days and frame is None:
            X = replace_array_columns(X, days)
        elif days and frame is not None:
            backend = frame.implementation
            series = (nw.new_series(labels[j], days[j], backend=backend) for j in days)
            X = frame.with_columns(*series).to_native()
        return X, columns

    def _check_date_types(self, dates: dict[int, Dates], schema: Schema) -> None:
        descriptions = {
            None: "numbers",
            False: "dates without a time zone",
            True: "dates with a time zone",
        }
        fitted = {column.column: column.has_time_zone for column in schema.date_columns}
        for index in sorted(fitted.keys() | dates.keys()):
            expected = fitted.get(index)
            actual = dates[index].has_time_zone if index in dates else None
            if expected != actual and index < schema.n_features:
                found = "no dates" if actual is None else descriptions[actual]
                raise ValueError(
                    f"{self.owner} was fitted on {descriptions[expected]} in "
                    f"{schema.describe_column(index)}, but X has {found} there. Convert the "
                    f"column to {descriptions[expected]}."
                )


class EpochDateReader(DateReader):
    """Reads dates as days since 1970-01-01, so that the batches of a stream agree."""

    def _describe_dates(self, dates: Dates, column: int) -> DateColumn:
        return DateColumn(column, 0, dates.has_time_zone)

    def _summarize_batch(
        self, state: LearningState, X: Any, y: Any, sample_weight: Any = None, **extras: Any
    ) -> FormulaSummary:
        X, columns = self._learn_formula_dates(X)
        summary = super()._summarize_batch(state, X, y, sample_weight, **extras)
        return replace(summary, targets=replace(summary.targets, date_columns=columns))
