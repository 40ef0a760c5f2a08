"""The library and column types of the user's frame, in which results are returned."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._runtime.types import Array

_LIBRARIES = ("pandas", "polars", "pyarrow")
_ARROW_ALIASES = ("large_string", "string_view", "time64[ns]", "time32[s]", "time32[ms]")
"""Types that Arrow does not infer from their values."""


@dataclass(frozen=True, eq=False)
class ColumnType:
    """What NumPy does not keep of a column's type, but a join on it needs."""

    name: str = ""
    """One of "enum", "ordered", "categorical", "decimal", an Arrow type's alias, or empty."""
    time_zone: str | None = None
    categories: Array | None = None
    parameters: tuple[str, ...] = ()
    """A decimal's precision and scale, or an Arrow dictionary's types and whether it is ordered."""


@dataclass(frozen=True, eq=False)
class OutputColumn:
    """A column of labels: ``values[indices]``, where a negative index is missing."""

    values: Array
    indices: Array | None = None
    """None takes every value in order."""
    type: ColumnType = ColumnType()

    def take(self, indices: Array) -> OutputColumn:
        if self.indices is not None:
            indices = np.where(indices < 0, -1, self.indices[indices])
        return OutputColumn(self.values, indices, self.type)

    def to_numpy(self) -> Array:
        """No index may be negative."""
        return self.values if self.indices is None else self.values[self.indices]

    def __len__(self) -> int:
        return len(self.values if self.indices is None else self.indices)


def find_library(*arguments: Any) -> str:
    """That of the first frame or series among ``arguments``, or "pandas" if there is none."""
    packages = (type(value).__module__.partition(".")[0] for value in arguments)
    return next((name for name in packages if name in _LIBRARIES), "pandas")


def read_column_type(column: Any) -> ColumnType:
    package = type(column).__module__.partition(".")[0]
    dtype = getattr(column, "type" if package == "pyarrow" else "dtype", None)
    if dtype is not None and hasattr(dtype, "precision") and package != "pandas":
        return ColumnType("decimal", parameters=(str(dtype.precision), str(dtype.scale)))
    if package == "polars":
        name = type(column.dtype).__name__.lower()
        if name == "enum":
            return ColumnType(name, categories=column.dtype.categories.to_numpy())
        time_zone = getattr(column.dtype, "time_zone", None)
        return ColumnType(name if name == "categorical" else "", time_zone)
    if package == "pyarrow":
        if hasattr(column.type, "index_type"):
            parameters = column.type.index_type, column.type.value_type, column.type.ordered
            return ColumnType("categorical", parameters=tuple(map(str, parameters)))
        name = str(column.type)
        return ColumnType(name if name in _ARROW_ALIASES else "", getattr(column.type, "tz", None))
    if package == "pandas" and column.dtype.name == "category":
        name = "ordered" if column.dtype.ordered else "categorical"
        return ColumnType(name, categories=column.dtype.categories.to_numpy())
    return ColumnType()


def create_frame(
    library: str, columns: Mapping[str, Array | OutputColumn], index: Any = None
) -> Any:
    """A frame that shares no memory with ``columns``. Only pandas has an ``index``."""
    if library == "pandas":
        import pandas as pd

        converted = {name: _convert_to_pandas(values) for name, values in columns.items()}
        return pd.DataFrame(converted, index=index, copy=True)
    if library == "polars":
        import polars as pl

        return pl.DataFrame({name: _convert_to_polars(x) for name, x in columns.items()})
    import pyarrow as pa

    return pa.table({name: _convert_to_arrow(values) for name, values in columns.items()})


def _convert_to_pandas(column: Array | OutputColumn) -> Any:
    import pandas as pd

    if not isinstance(column, OutputColumn):
        return column
    values = pd.Series(column.values).infer_objects().array
    if column.type.name in ("enum", "ordered", "categorical"):
        categories = column.type.categories
        if categories is not None and not values.isin(categories).all():
            categories = None  # later batches declared other levels
        values = pd.Categorical(values, categories, column.type.name == "ordered")
    if column.type.time_zone:
        values = values.tz_localize("UTC").tz_convert(column.type.time_zone)
    return values if column.indices is None else values.take(column.indices, allow_fill=True)


def _convert_to_polars(column: Array | OutputColumn) -> Any:
    import polars as pl

    if not isinstance(column, OutputColumn):
        return pl.Series(np.array(column))
    values = pl.Series(_get_portable_values(column.values), strict=False)
    if column.type.name == "enum":
        categories = [*column.type.categories, *values]  # type: ignore[misc]
        values = values.cast(pl.Enum(list(dict.fromkeys(categories))))
    elif column.type.name == "categorical" and values.dtype == pl.String:
        values = values.cast(pl.Categorical)
    elif column.type.name == "decimal":
        values = values.cast(pl.Decimal(*map(int, column.type.parameters)))
    if column.type.time_zone:
        values = values.dt.replace_time_zone("UTC").dt.convert_time_zone(column.type.time_zone)
    if column.indices is None:
        return values
    return values.gather(pl.Series(column.indices).replace(-1, None))


def _convert_to_arrow(column: Array | OutputColumn) -> Any:
    import pyarrow as pa

    if not isinstance(column, OutputColumn):
        return pa.array(np.array(column))
    values = pa.array(_get_portable_values(column.values))
    if column.indices is not None:
        values = values.take(pa.array(column.indices, mask=column.indices < 0))
    if column.type.name in _ARROW_ALIASES:
        return values.cast(column.type.name)
    if column.type.name == "decimal":
        precision, scale = map(int, column.type.parameters)
        return values.cast((pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale))
    if column.type.time_zone:
        return values.cast(pa.timestamp(values.type.unit, column.type.time_zone))
    if not column.type.parameters:
        return values
    index_type, value_type, is_ordered = column.type.parameters
    value_type = value_type if value_type in _ARROW_ALIASES else values.type
    dictionary = pa.dictionary(index_type, value_type, is_ordered == "True")
    return values.dictionary_encode().cast(dictionary)


def _get_portable_values(values: Array) -> Any:
    """A copy from which Polars and Arrow infer a type."""
    return values.tolist() if values.dtype == object else values.copy()
