"""The columns of X that a model reads, for ``plot_fit``."""

from datetime import UTC, datetime, timedelta
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastreg._io.arrays import read_numbers
from fastreg._io.column_arguments import describe_missing_column
from fastreg._io.dates import Dates, read_date_array, read_dates, replace_array_columns
from fastreg._io.frames import wrap_feature_frame
from fastreg._io.labels import Labels, encode_labels
from fastreg._io.reader import read_vector
from fastreg._io.schema import Schema
from fastreg._runtime.types import Array


class PlotColumns:
    """The columns of an array or a frame, by position. Those of dates are read as days."""

    def __init__(self, X: Any, schema: Schema | None) -> None:
        self.frame = wrap_feature_frame(X, schema)
        self.has_formula = schema is not None and schema.formula is not None
        self.absorbed: list[int] = []
        self.booleans: list[int] = []
        self.categoricals: set[int] = set()
        if self.frame is None:
            self._read_array(X)
            return
        self.names = list(map(str, self.frame.columns))
        self.predictors = list(range(len(self.names)))
        """The columns that can be on the x axis."""
        self.used = self.predictors
        levels = {}
        if schema is not None and schema.names is not None:
            levels = schema.variable_levels
            self.used = self._find_names(schema.variables)
            self.predictors = self._find_names([x for term in schema.terms for x in term.variables])
            if schema.formula is not None:
                self.absorbed = self._find_names(schema.formula.absorbed_variables)
                self.used = sorted({*self.used, *self.absorbed})
        self.series = {j: self.frame[:, j] for j in self.used}
        others = {
            j: series
            for j, series in self.series.items()
            if self.names[j] not in levels and j not in self.absorbed
        }
        self.numeric = [j for j, series in others.items() if series.dtype.is_numeric()]
        self.booleans = [j for j, series in self.series.items() if series.dtype == nw.Boolean]
        self._set_dates({j: dates for j, x in others.items() if (dates := read_dates(x, "X"))})
        self.categoricals = set(self.used).difference(self.numeric, self.dates)

    def _find_names(self, names: Any) -> list[int]:
        index_by_name = {name: index for index, name in enumerate(self.names)}
        for name in names:
            if name not in index_by_name:
                raise ValueError(describe_missing_column(name, self.names))
        return sorted({index_by_name[name] for name in names})

    def _read_array(self, X: Any) -> None:
        X, dates = read_date_array(np.asanyarray(X)[:, None] if np.ndim(X) == 1 else X)
        self._set_dates(dates)
        self.array, _ = read_numbers(replace_array_columns(X, self.days) if dates else X, "X")
        if self.array.ndim != 2:
            raise ValueError(f"X must have one or two dimensions, but has shape {X.shape}.")
        self.numeric = self.used = self.predictors = list(range(self.array.shape[1]))
        self.names = [f"x{j}" for j in self.used] if len(self.used) > 1 else ["x"]

    def _set_dates(self, dates: dict[int, Dates]) -> None:
        self.dates = {j: values.describe_column(j) for j, values in dates.items()}
        self.days = {j: values.to_days(self.dates[j].origin) for j, values in dates.items()}

    def find_column(self, feature: int | str | None, parameter: str = "feature") -> int:
        candidates = self.predictors if parameter == "feature" else self.used
        if feature is None:
            for kind in (self.numeric, self.dates, candidates):
                if defaults := sorted(set(kind).intersection(candidates)):
                    if len(defaults) == 1:
                        return defaults[0]
                    break
        for column in candidates:
            if feature == (self.names[column] if isinstance(feature, str) else column):
                return column
        listed = [self.names[column] for column in candidates[:10]]
        raise ValueError(
            f"{parameter} must be the name or position of a column that the model's terms read, "
            f"such as one of {listed}, not {feature!r}."
        )

    def get_labels(self, column: int, rows: Any = slice(None)) -> Labels:
        return encode_labels(self.series[column][rows].to_native(), self.names[column], False)

    def get_values(self, column: int, rows: Any = slice(None)) -> Array:
        """Numbers, days or the codes of levels, with NaN for a missing value."""
        if column in self.days:
            return self.days[column][rows]
        if self.frame is None:
            return self.array[rows, column].astype(np.float64, copy=False)
        if column in self.categoricals and column not in self.booleans:
            codes = self.get_labels(column, rows).codes
            return np.where(codes < 0, np.nan, codes)
        return read_vector(self.series[column][rows].to_native(), "X")

    def convert_to_datetimes(self, column: int, days: Array) -> list[datetime]:
        dates = self.dates[column]
        epoch = datetime(1970, 1, 1, tzinfo=UTC if dates.has_time_zone else None)
        return [epoch + timedelta(offset, dates.origin) for offset in days.tolist()]

    def create_rows(self, numbers: dict[int, Array], source_rows: dict[int, Array]) -> Any:
        """Rows like X's. A column has the given ``numbers``, or X's values at ``source_rows``."""
        if self.frame is None:
            values = numbers | {j: self.get_values(j, rows) for j, rows in source_rows.items()}
            matrix = np.column_stack([values[j] for j in self.used])
            matrix = matrix.astype(object) if self.dates else matrix
            for j in self.dates:
                matrix[:, j] = self.convert_to_datetimes(j, values[j])
            return matrix
        backend, frames = self.frame.implementation, []
        for j, series in self.series.items():
            if j in source_rows:
                column: Any = nw.maybe_reset_index(series[source_rows[j]])
            elif j in self.dates:
                dtype = nw.Datetime("us", "UTC" if self.dates[j].has_time_zone else None)
                datetimes = self.convert_to_datetimes(j, numbers[j])
                column = nw.new_series(series.name, datetimes, dtype, backend=backend)
            else:
                column = nw.new_series(series.name, numbers[j], backend=backend)
            frames.append(column.to_frame())
        # nw.from_dict would drop the time zone of a pandas column.
        return nw.concat(frames, how="horizontal").to_native()
