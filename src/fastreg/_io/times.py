"""The ``time`` of each row, and durations on it."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastreg._io.dask_guard import check_not_dask
from fastreg._io.dates import read_dates
from fastreg._io.frames import _wrap_native
from fastreg._io.reader import read_vector
from fastreg._runtime.types import Array

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": _SECOND, "h": 3600 * _SECOND}
_NANOSECONDS |= dict.fromkeys(["m", "min"], 60 * _SECOND)
_NANOSECONDS |= {"d": _DAY, "D": _DAY, "w": 7 * _DAY, "W": 7 * _DAY}
_MONTHS = {"mo": 1, "q": 3, "y": 12}
_DURATION_PART = r"(\d{1,20}(?:\.\d{1,20})?) ?([A-Za-z]+)"
_MAX_MONTHS = 120_000  # any longer window gives the same rows
_INT64 = np.iinfo(np.int64)


@dataclass(frozen=True)
class Duration:
    size: Fraction
    unit: str
    """Nanoseconds ("ns"), calendar months ("mo"), or the unit of a numeric time ("i")."""


def parse_duration(value: Any) -> Duration | None:
    """A positive timedelta, or a string such as "1h30m", "3mo" or "10i". Otherwise None."""
    if isinstance(value, timedelta):
        value = getattr(value, "asm8", None) or np.timedelta64(value)  # pandas has nanoseconds
    if isinstance(value, np.timedelta64) and not np.isnat(value):
        unit, step = np.datetime_data(value.dtype)
        value = f"{int(value.astype(np.int64)) * step}{ {'M': 'mo', 'Y': 'y'}.get(unit, unit) }"
    if not (isinstance(value, str) and re.fullmatch(f"(?:{_DURATION_PART})+", value)):
        return None
    parts = re.findall(_DURATION_PART, value)
    for unit, sizes in [("ns", _NANOSECONDS), ("mo", _MONTHS), ("i", {"i": 1})]:
        with suppress(KeyError):
            size = sum((Fraction(number) * sizes[name] for number, name in parts), Fraction())
            is_valid = size > 0 and (unit != "mo" or size.is_integer())
            return Duration(size, unit) if is_valid else None
    return None


@dataclass(frozen=True)
class Times:
    values: Array
    """Contiguous int64 or float64."""
    missing_rows: Array
    dtype: np.dtype
    """datetime64 or timedelta64 if ``values`` counts its unit."""
    has_time_zone: bool = False

    def convert_duration(self, duration: Duration, name: str) -> Fraction:
        """A duration in the unit of ``values``. ``name`` is its parameter, for messages."""
        if self.dtype.kind not in "mM":
            if duration.unit != "i":
                raise ValueError(
                    f"{name} is a duration of clock time, but time holds numbers. Convert time "
                    f"to dates, or give {name} in the unit of time, such as '10i'."
                )
            return duration.size
        if duration.unit != "ns":
            raise ValueError(
                f"{name} must be a fixed duration such as '30d' for time of dtype {self.dtype}. "
                "The unit 'i' is for numbers, and calendar months are for a window on dates."
            )
        unit, step = np.datetime_data(self.dtype)
        return duration.size / (_NANOSECONDS[unit] * step)

    def subtract_window(self, values: Array, window: Duration) -> Array:
        """``values - window`` for some of ``self.values``, rounded down."""
        if window.unit == "mo" and self.dtype.kind == "M":
            return self._subtract_months(values, min(int(window.size), _MAX_MONTHS))
        size = self.convert_duration(window, "window")
        if values.dtype.kind == "f":
            return values - float(size)
        steps = min(math.ceil(size), _INT64.max)
        return np.maximum(values, _INT64.min + steps) - steps

    def _subtract_months(self, values: Array, count: int) -> Array:
        """A day that the earlier month lacks becomes its last day."""
        if self.has_time_zone:
            raise ValueError(
                "window is in calendar months, so time must have no time zone. Convert it to "
                "local times without one, or give window in days."
            )
        times = values.view(self.dtype)
        days, months = times.astype("M8[D]"), times.astype("M8[M]")
        earlier = months - np.timedelta64(count, "M")
        last_days = earlier + np.timedelta64(1, "M") - np.timedelta64(1, "D")
        shifted = np.minimum(earlier + (days - months), last_days)
        # A date before the first row may be outside the range of the dtype.
        is_in_range = shifted >= days.min()
        limits = np.where(is_in_range, shifted, days) + (times - days)
        return np.where(is_in_range, limits.view(np.int64), _INT64.min)


def read_times(time: Any, row_count: int, owner: str) -> Times:
    """Dates, timedeltas or numbers. Integers stay exact."""
    check_not_dask(owner, time=time)
    wrapped: Any = time if type(time) is np.ndarray else _wrap_native(time)
    is_series = isinstance(wrapped, nw.Series)
    is_missing = None
    if is_series and wrapped.dtype.is_integer():
        is_missing, array = wrapped.is_null().to_numpy(), wrapped.fill_null(0).to_numpy()
    elif dates := read_dates(wrapped, "time"):
        return _create_times(dates.values, None, row_count, dates.has_time_zone)
    else:
        array = wrapped.to_numpy() if is_series else np.asanyarray(time)
    if array.dtype.kind not in "ium" or np.ma.is_masked(array):
        if any(isinstance(value, str) for value in array.ravel()[:100].tolist()):
            raise ValueError("time holds text. Convert it to dates or numbers.")
        array = read_vector(time, "time")
    return _create_times(np.asarray(array), is_missing, row_count, False)


def _create_times(
    array: Array, is_missing: Array | None, row_count: int, has_time_zone: bool
) -> Times:
    if array.shape != (row_count,):
        raise ValueError(f"X has {row_count} rows, but time has shape {array.shape}.")
    if array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] not in _NANOSECONDS:
        is_calendar = np.datetime_data(array.dtype)[0] in ("M", "Y")
        array = array.astype(f"{array.dtype.kind}8[{'D' if is_calendar else 'ns'}]")
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "f" and (rows := np.flatnonzero(np.isinf(array))).size:
        raise ValueError(f"time contains infinity at row {rows[0]}.")
    if dtype == np.uint64 and array.max() > _INT64.max:
        raise ValueError(f"time has the value {array.max()}, which exceeds the range of int64.")
    if dtype.kind in "fmM":
        is_missing = np.isnan(array)
    values = np.ascontiguousarray(array, dtype if dtype.kind in "fmM" else np.int64)
    return Times(
        values if dtype.kind == "f" else values.view(np.int64),
        np.empty(0, np.intp) if is_missing is None else np.flatnonzero(is_missing),
        dtype,
        has_time_zone,
    )
