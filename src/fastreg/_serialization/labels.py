"""Values that JSON lacks, but that users' categories and class labels may be."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np


class LabelCodec(NamedTuple):
    class_name: str
    """With its package, so that recognizing a value of pandas does not import it."""
    decompose: Callable[[Any], list[Any]]
    build: Callable[..., Any]


def _get_pandas_constructor(name: str) -> Callable[..., Any]:
    return lambda *parts: getattr(import_module("pandas"), name)(*parts)


def _format_iso(value: Any) -> list[str]:
    return [value.isoformat()]


LABELS = {
    "bytes": LabelCodec("builtins.bytes", lambda value: [value.hex()], bytes.fromhex),
    "decimal": LabelCodec("decimal.Decimal", lambda value: [str(value)], Decimal),
    "date": LabelCodec("datetime.date", _format_iso, datetime.date.fromisoformat),
    "time": LabelCodec("datetime.time", _format_iso, datetime.time.fromisoformat),
    "datetime": LabelCodec("datetime.datetime", _format_iso, datetime.datetime.fromisoformat),
    "duration": LabelCodec(
        "datetime.timedelta",
        lambda value: [value.days, value.seconds, value.microseconds],
        datetime.timedelta,
    ),
    "timedelta64": LabelCodec(
        "numpy.timedelta64",
        lambda value: [int(value.astype(np.int64)), value.dtype.name],
        lambda count, dtype: np.array(count).astype(dtype)[()],
    ),
    "timestamp": LabelCodec("pandas.Timestamp", _format_iso, _get_pandas_constructor("Timestamp")),
    "timedelta": LabelCodec("pandas.Timedelta", _format_iso, _get_pandas_constructor("Timedelta")),
    "period": LabelCodec(
        "pandas.Period",
        lambda value: [str(value), value.freqstr],
        _get_pandas_constructor("Period"),
    ),
    "interval": LabelCodec(
        "pandas.Interval",
        lambda value: [value.left, value.right, value.closed],
        _get_pandas_constructor("Interval"),
    ),
}
_TAGS = {label.class_name: tag for tag, label in LABELS.items()}


def get_label_tag(value: Any) -> str | None:
    return _TAGS.get(f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}")
