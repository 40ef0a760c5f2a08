"""What identifies each input row in a result with one row for each: group, time and index."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import get_pandas

from fastreg._io.frame_format import ColumnType, OutputColumn, create_frame, read_column_type
from fastreg._io.keys import GroupKeys
from fastreg._runtime.types import Array


@dataclass(eq=False)
class RowKeys:
    """Plain arrays that share no memory with the input, so that they can be saved."""

    groups: GroupKeys | None
    group_codes: Array | None
    """-1 where a label is missing."""
    time: OutputColumn | None
    time_name: str
    index_levels: tuple[OutputColumn, ...] = ()
    """The levels of a pandas index, unless it is the default one."""
    index_names: tuple[Any, ...] = ()

    def get_output_columns(self) -> dict[str, OutputColumn]:
        columns = {} if self.groups is None else self.groups.get_output_columns(self.group_codes)
        if self.time is not None:
            columns[self.time_name + "_" * (self.time_name in columns)] = self.time
        return columns

    def create_index(self) -> Any:
        """The pandas index, or None for the default one."""
        if not self.index_levels:
            return None
        levels = {str(number): level for number, level in enumerate(self.index_levels)}
        index = create_frame("pandas", levels).set_index(list(levels)).index
        return index.set_names(self.index_names)


def create_row_keys(
    groups: GroupKeys | None, group_codes: Array | None, time: Any, name: Any, index: Any
) -> RowKeys:
    """``time`` is the user's column, with ``name``; ``index`` is pandas'. Each may be None."""
    if groups is not None and group_codes is not None:
        group_codes = group_codes.astype(np.min_scalar_type(-len(groups) - 1))
    keys = RowKeys(
        groups,
        group_codes,
        None if time is None else _copy_column(time),
        name if name and isinstance(name, str) else "time",
    )
    if index is None or (index.name is None and index.equals(get_pandas().RangeIndex(len(index)))):
        return keys
    keys.index_names = tuple(index.names)
    if index.nlevels == 1:
        keys.index_levels = (_copy_column(index),)
    else:
        levels = zip(index.levels, index.codes, strict=True)
        keys.index_levels = tuple(_copy_column(level).take(codes) for level, codes in levels)
    return keys


def _copy_column(values: Any) -> OutputColumn:
    if time_zone := getattr(getattr(values, "dtype", None), "tz", None):
        utc_values = get_pandas().DatetimeIndex(values).tz_convert(None)
        return OutputColumn(np.array(utc_values), None, ColumnType(time_zone=str(time_zone)))
    return OutputColumn(np.asarray(values).copy(), None, read_column_type(values))
