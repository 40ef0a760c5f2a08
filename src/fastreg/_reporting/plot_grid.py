"""The rows at which ``plot_fit`` evaluates a model: one column varies, and the others are held."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from fastreg._io.labels import to_python_values
from fastreg._reporting.derived_columns import find_functions, find_products
from fastreg._reporting.drawing import shorten_label
from fastreg._reporting.plot_columns import PlotColumns
from fastreg._runtime.types import Array

MAX_LEVELS = 60
_SAMPLE_SIZE = 10_000
_CURVE_POINTS = 400
_QUANTILE_POINTS = 200
_MAX_DESCRIPTION_LENGTH = 110


class PlotGrid:
    """``x`` is each row's position on the x axis, and ``positions`` are those of the curve.

    A categorical column's positions index ``levels``. ``usable_rows`` are the rows to be drawn.
    """

    def __init__(self, columns: PlotColumns, feature: int, usable_rows: Array) -> None:
        self._columns, self._feature, self._usable_rows = columns, feature, usable_rows
        self._sample = usable_rows[:: 1 + len(usable_rows) // _SAMPLE_SIZE]
        self._numbers: dict[int, Array] = {}
        self._source_rows: dict[int, Array] = {}
        self._products: dict[int, tuple[int, int]] = {}
        self._held_numbers: dict[int, float] = {}
        self._held_rows: dict[int, int] = {}
        self.levels: list[str] | None = None
        self.derived: list[int] = []
        if feature in columns.categoricals:
            self._use_levels(usable_rows)
        else:
            self.x = columns.get_values(feature)
            # A dropped row may be outside the domain of a formula's transforms.
            finite = self.x[usable_rows if columns.has_formula else np.isfinite(self.x)]
            # The data's own values resolve a curve that is steep where they are dense.
            observed = np.unique(self.x[self._sample])
            self.positions = self._numbers[feature] = np.union1d(
                np.linspace(finite.min(), finite.max(), _CURVE_POINTS),
                observed[:: 1 + len(observed) // _QUANTILE_POINTS],
            )
        for column in set(columns.used) - {feature}:
            self._hold_at_typical_value(column)

    def _use_levels(self, rows: Array) -> None:
        labels = self._columns.get_labels(self._feature, rows)
        if len(labels.levels) > MAX_LEVELS:
            raise ValueError(
                f"feature {self._columns.names[self._feature]!r} has {len(labels.levels):,} "
                f"levels; the limit is {MAX_LEVELS}. Pass only the rows of the levels to show."
            )
        self.levels = list(map(str, to_python_values(labels.levels)))
        self.positions = np.arange(float(len(self.levels)))
        self.x = np.full(rows[-1] + 1, np.nan)
        self.x[rows] = labels.codes
        examples = np.empty(len(self.levels), np.intp)
        examples[labels.codes] = rows
        self._source_rows[self._feature] = examples

    def _hold_at_typical_value(self, column: int) -> None:
        values = self._columns.get_values(column, self._sample)
        is_known = np.isfinite(values)
        if not is_known.any():  # the model's pipeline imputes it
            self._held_rows[column] = self._sample[0]
            return
        rows, values = self._sample[is_known], values[is_known]
        if column in self._columns.categoricals:
            mode = np.bincount(values.astype(np.intp)).argmax()
            self._held_rows[column] = rows[np.argmax(values == mode)]
        elif column in self._columns.dates:
            self._held_rows[column] = rows[values.argsort()[len(rows) // 2]]
        else:
            self._held_numbers[column] = float(np.median(values))

    def hold_at(self, values: Mapping[Any, Any]) -> None:
        """Replace typical values with the user's."""
        columns = self._columns
        for key, value in values.items():
            column = columns.find_column(key, "Each key of at")
            name = columns.names[column]
            if column == self._feature or column in self.derived or column in columns.dates:
                raise ValueError(
                    f"at cannot set {name!r}, which holds dates or varies on the x axis."
                )
            if column not in columns.categoricals:
                if not (isinstance(value, Real) and np.isfinite(float(value))):
                    raise ValueError(f"at[{name!r}] must be a finite number, not {value!r}.")
                self._held_rows.pop(column, None)
                self._held_numbers[column] = float(value)
                continue
            labels = columns.get_labels(column)
            if value not in (levels := to_python_values(labels.levels)):
                raise ValueError(
                    f"at[{name!r}] must be a level in X, such as {levels[:10]}, not {value!r}."
                )
            self._held_rows[column] = int(np.argmax(labels.codes == levels.index(value)))

    def move_derived_columns(self) -> None:
        """Stop holding the columns that are computed from a numeric feature."""
        columns, feature = self._columns, self._feature
        if self.levels is not None or len(columns.predictors) == 1:
            return
        x = self.x[self._sample]
        values = {j: columns.get_values(j, self._sample) for j in columns.predictors}
        values = {j: column for j, column in values.items() if np.isfinite(column).all()}
        functions = find_functions(x, {j: values[j] for j in values if j != feature})
        if functions:  # they are known only at the rows' own values of x
            order = x.argsort()
            nearest = np.searchsorted(x[order], self.positions).clip(max=len(x) - 1)
            usable_x = self.x[self._usable_rows]
            extremes = [usable_x.argmin(), usable_x.argmax()]
            rows = np.append(self._sample[order[nearest]], self._usable_rows[extremes])
            self.positions, first = np.unique(self.x[rows], return_index=True)
            self._numbers[feature] = self.positions
            self._source_rows = dict.fromkeys(functions, rows[first])
        numeric = {j: values[j] for j in (*columns.numeric, *columns.booleans) if j in values}
        self._products = find_products(numeric, [feature, *functions])
        self.derived = sorted([*functions, *self._products])
        for column in self.derived:
            self._held_rows.pop(column, None)
            self._held_numbers.pop(column, None)

    def hold_at_median_effects(self, predict: Callable[[Any], Array]) -> None:
        """Hold the absorbed columns at the levels of one row, which the data determine."""
        if not (absorbed := set(self._columns.absorbed) - {self._feature}):
            return
        first_position = np.zeros(len(self._sample), np.intp)
        predicted = predict(self.create_rows(first_position, dict.fromkeys(absorbed, self._sample)))
        median_row = self._sample[predicted.argsort()[np.isfinite(predicted).sum() // 2]]
        self._held_rows |= dict.fromkeys(absorbed, median_row)

    def create_rows(self, indices: Array, overrides: Mapping[int, Array] = {}) -> Any:
        """The rows for ``positions[indices]``. ``overrides`` are other source rows, by column."""
        numbers = {j: np.full(len(indices), value) for j, value in self._held_numbers.items()}
        numbers |= {j: values[indices] for j, values in self._numbers.items()}
        source_rows = {j: np.full(len(indices), row) for j, row in self._held_rows.items()}
        source_rows |= {j: rows[indices] for j, rows in self._source_rows.items()}

        def compute_values(column: int) -> Array:
            if column in self._products:
                return np.multiply(*map(compute_values, self._products[column]))
            if column in numbers:
                return numbers[column]
            return self._columns.get_values(column, source_rows[column])

        numbers |= {column: compute_values(column) for column in self._products}
        return self._columns.create_rows(numbers, source_rows | dict(overrides))

    def describe_held_values(self) -> list[str]:
        """Such as ["sex = female", "educ = 12"], with no-break spaces so that none is wrapped."""
        columns, parts = self._columns, list[str]()
        for column in sorted([*self._held_rows, *self._held_numbers]):
            if sum(len(part) + 2 for part in parts) > _MAX_DESCRIPTION_LENGTH:
                parts.append("…")
                break
            if column in self._held_numbers:
                number = self._held_numbers[column]
                value = f"{number:.0f}" if 1e3 <= abs(number) < 1e10 else f"{number:.4g}"
            else:
                value = str(columns.series[column][int(self._held_rows[column])])
            parts.append(f"{shorten_label(columns.names[column])} = {shorten_label(value)}")
        return [part.replace(" ", "\N{NO-BREAK SPACE}") for part in parts]
