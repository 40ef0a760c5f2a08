"""The levels of a Dask frame's text and categorical columns, merged over its partitions."""

from dataclasses import dataclass
from typing import Any

from fastreg._io.batches import Batch, ReadBatch
from fastreg._io.categorical import validate_categorical_column
from fastreg._io.labels import factorize_column, to_python_values
from fastreg._io.schema import Category
from fastreg._io.text_levels import is_blank

_EARLY_VALIDATION_LEVEL_COUNT = 100_000


@dataclass
class LevelUsage:
    """For each text or categorical column: its levels, and whether a retained row has each."""

    n_rows: int
    is_text: dict[Any, bool]
    is_used: dict[Any, dict[Category, bool]]

    @classmethod
    def from_batch(cls, read: ReadBatch, is_text: dict[Any, bool], batch: Batch) -> LevelUsage:
        X = _as_frame(batch[0]).copy(deep=False)
        is_used = {}
        for label in is_text:  # as categoricals, which are not validated partition by partition
            X[label] = _to_categorical(X[label])
            is_used[label] = {x: False for x in X[label].cat.categories if not is_blank(x)}
        if not all(is_used.values()):  # then no row is complete
            return cls(0, is_text, is_used)
        data = read([X, *batch[1:]], None)
        for feature in data.schema.categoricals if data.n_rows else ():
            is_used[X.columns[feature.column]] |= {
                level: fraction > 0 for level, fraction in feature.level_fractions.items()
            }
        return cls(data.n_rows, is_text, is_used)

    def __add__(self, other: LevelUsage) -> LevelUsage:
        merged = LevelUsage(self.n_rows + other.n_rows, self.is_text, {})
        for label, left in self.is_used.items():
            right = other.is_used[label]
            merged.is_used[label] = left | right | {level: True for level in left if left[level]}
            # Row identifiers are rejected here, before they can fill the client's memory.
            if merged.is_text[label] and len(merged.is_used[label]) > _EARLY_VALIDATION_LEVEL_COUNT:
                used = [level for level, is_used in merged.is_used[label].items() if is_used]
                validate_categorical_column(label, used, merged.n_rows)
        return merged

    def get_levels(self) -> dict[Any, list[Category]]:
        """The levels in use, validated: sorted for text, and otherwise in their declared order."""
        levels = {}
        for label, is_used in self.is_used.items():
            if not is_used:
                raise ValueError(f"Column {label!r} has only missing values. Drop it.")
            # If no row is retained, all levels stay, so that the fit can report the cause.
            levels[label] = [level for level in is_used if is_used[level] or not self.n_rows]
            if self.is_text[label] and self.n_rows:
                levels[label] = factorize_column(levels[label], label).levels.tolist()
                validate_categorical_column(label, levels[label], self.n_rows)
        return levels


def find_categorical_columns(X: Any) -> dict[Any, bool]:
    """For each column that has levels, whether it is text and not declared categorical."""
    if not hasattr(X, "loc"):
        return {}
    from pandas.api.types import is_string_dtype

    is_text = {}
    for label, dtype in _as_frame(X).dtypes.items():
        if dtype.name.startswith(("category", "dictionary")):
            is_text[label] = False
        elif is_string_dtype(dtype) or dtype.name.startswith("string_view"):
            is_text[label] = True
    return is_text


def set_levels(X: Any, levels: dict[Any, list[Category]]) -> Any:
    """Other levels, which occur only in dropped rows, become missing values."""
    X = _as_frame(X).copy(deep=False) if levels else X
    for label, categories in levels.items():
        X[label] = _to_categorical(X[label]).set_categories(categories)
    return X


def _as_frame(X: Any) -> Any:
    return X.to_frame() if X.ndim == 1 else X


def _to_categorical(column: Any) -> Any:
    from pandas import Categorical

    if column.dtype == "category":
        return column.array
    labels = factorize_column(column, f"Column {column.name!r}")
    return Categorical.from_codes(labels.codes, to_python_values(labels.levels))
