"""The key columns in ``groups``, as one integer code for each distinct combination of labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastreg._io.cluster_columns import split_label_columns
from fastreg._io.dataset import Dataset
from fastreg._io.fixed_effect import FixedEffect
from fastreg._io.frame_format import ColumnType, OutputColumn
from fastreg._io.integer_labels import factorize_numbers
from fastreg._io.labels import Labels, concatenate_labels, validate_labels
from fastreg._runtime.types import Array

_DEFAULT_NAME = "group"
_MAX_KEY_COLUMNS = 16

type KeyColumns = dict[str, Labels]
"""The labels of each key column, by its key in ``Dataset.extras``."""


@dataclass(eq=False)
class GroupKeys:
    """The distinct keys, sorted by the first column, then by the second, and so on."""

    names: tuple[str, ...]
    columns: tuple[OutputColumn, ...]
    """Each with one label for each group."""

    def __len__(self) -> int:
        return len(self.columns[0])

    def get_output_columns(self, codes: Array | None = None) -> dict[str, OutputColumn]:
        """The keys of the groups ``codes``, or of all groups. A negative code is missing."""
        columns = self.columns if codes is None else [x.take(codes) for x in self.columns]
        return dict(zip(self.names, columns, strict=True))

    def to_numpy(self) -> Array:
        """The labels of one column, or a structured array with a field for each of several."""
        arrays = [column.to_numpy() for column in self.columns]
        if len(arrays) == 1:
            return arrays[0]
        fields = dict(zip(self.names, arrays, strict=True))
        keys = np.empty(len(self), [(name, array.dtype) for name, array in fields.items()])
        for name, array in fields.items():
            keys[name] = array
        return keys

    @cached_property
    def _lookup(self) -> FixedEffect:
        """A term whose levels are the groups. It has no estimates."""
        levels = tuple(column.to_numpy() for column in self.columns)
        return FixedEffect(self.names, levels, np.empty((len(self), 0)), np.empty(0))

    def find_groups(self, columns: KeyColumns, unknown: str, is_used: Array | None) -> Array:
        """As ``FixedEffect.find_levels``. Columns match by name if they have these names."""
        if len(columns) != len(self.names):
            raise ValueError(
                f"groups has {len(columns)} column(s), but the model was fitted with "
                f"{len(self.names)}: {list(self.names)}."
            )
        names = tuple(map(get_key_name, columns))
        names = names if set(names) == set(self.names) else self.names
        labels = dict(zip(names, columns.values(), strict=True))
        return self._lookup.find_levels(labels, unknown, is_used)


def split_key_columns(groups: Any) -> dict[str, Any]:
    return split_label_columns(groups, "groups", _MAX_KEY_COLUMNS)


def get_key_arguments(data: Dataset) -> list[str]:
    """The keys of the columns of ``groups`` in ``data.extras``."""
    return [key for key in data.input_labels if key.startswith("groups")]


def get_key_name(argument: str) -> str:
    return argument.removeprefix("groups")[1:-1] or _DEFAULT_NAME


def read_group_keys(
    data: Dataset, *, all_input_rows: bool = False
) -> tuple[Array, GroupKeys] | tuple[None, None]:
    """Each row's group and the groups' keys, or two Nones if ``groups`` was not given.

    ``all_input_rows`` includes the rows that were dropped, with -1 where a label is missing.
    """
    if not (arguments := get_key_arguments(data)):
        return None, None
    columns = [data.input_labels[x] if all_input_rows else data.get_labels(x) for x in arguments]
    codes, indices = combine_labels(columns)
    labels = dict(zip(arguments, columns, strict=True))
    return codes, _create_keys(labels, indices, data.column_types)


def _create_keys(
    columns: KeyColumns, indices: Sequence[Array | None], types: Mapping[str, ColumnType]
) -> GroupKeys:
    output_columns = (
        OutputColumn(validate_labels(labels, argument).levels, level_indices, types[argument])
        for (argument, labels), level_indices in zip(columns.items(), indices, strict=True)
    )
    return GroupKeys(tuple(map(get_key_name, columns)), tuple(output_columns))


def create_group_keys(columns: KeyColumns, types: Mapping[str, ColumnType]) -> GroupKeys:
    """From the distinct keys of a stream."""
    return _create_keys(columns, [labels.codes for labels in columns.values()], types)


def encode_key_columns(data: Dataset) -> tuple[Array, KeyColumns, int]:
    """For a batch: each row's group, the distinct keys without validation, and their count."""
    return _find_distinct_keys({name: data.get_labels(name) for name in get_key_arguments(data)})


def concatenate_keys(parts: Sequence[KeyColumns]) -> tuple[Array, KeyColumns, int]:
    """``encode_key_columns`` of the keys of several batches, in order."""
    for part in parts:
        if part.keys() != parts[0].keys():
            raise ValueError(
                f"groups has the columns {list(map(get_key_name, part))}, but earlier batches "
                f"have {list(map(get_key_name, parts[0]))}."
            )
    columns = {name: concatenate_labels([x[name] for x in parts], name) for name in parts[0]}
    return _find_distinct_keys(columns)


def _find_distinct_keys(columns: KeyColumns) -> tuple[Array, KeyColumns, int]:
    codes, indices = combine_labels(list(columns.values()))
    distinct = {
        name: replace(labels, codes=np.arange(len(labels.levels)) if index is None else index)
        for (name, labels), index in zip(columns.items(), indices, strict=True)
    }
    return codes, distinct, len(next(iter(distinct.values())).codes)


def combine_labels(columns: Sequence[Labels]) -> tuple[Array, list[Array | None]]:
    """Each row's combination, and for each column the index of its level in each combination.

    A row with a missing label has the code -1. The levels of a single column are its
    combinations, for which the index is None.
    """
    codes = columns[0].codes
    if len(columns) == 1:
        return codes, [None]
    if any(labels.codes.min(initial=0) < 0 for labels in columns):
        is_complete = np.all([labels.codes >= 0 for labels in columns], axis=0)
        codes = np.full(len(codes), -1, np.intp)
        codes[is_complete], complete_indices = combine_labels(
            [Labels(labels.codes[is_complete], labels.levels) for labels in columns]
        )
        return codes, complete_indices
    indices = [np.arange(len(columns[0].levels))]
    for labels in columns[1:]:  # encoding after each column keeps the products within int64
        size = max(len(labels.levels), 1)
        products = codes * size
        products += labels.codes
        codes, combinations = factorize_numbers(products)
        prefixes, last = np.divmod(combinations, size)
        indices = [*(index[prefixes] for index in indices), last]
    return codes, [*indices]
