"""Per-row arguments that are given as the names of columns of X."""

from collections.abc import Collection
from typing import Any

from fastreg._io.dask_guard import is_dask
from fastreg._io.frames import Frame, describe_missing_column, wrap_frame

COLUMN_ARGUMENTS = frozenset(("y", "sample_weight", "offset", "clusters", "groups", "time"))


def resolve_columns(
    X: Any,
    arguments: dict[str, Any],
    predictors: Collection[str] | None = None,
    allows_multiple_targets: bool = False,
) -> tuple[Any, dict[str, Any]]:
    """X without the columns that ``arguments`` name, and the arguments with those columns.

    A named column stays in X if it is among ``predictors``. No data is copied, and a second call
    on the result changes nothing.
    """
    named = find_column_names(X, arguments, allows_multiple_targets)
    if not named:
        return X, arguments
    columns = {name: _select_columns(X, arguments[name]) for name in named}
    labels = {label for names in named.values() for label in names}
    return drop_columns(X, labels.difference(predictors or ())), arguments | columns


def find_column_names(
    X: Any, arguments: dict[str, Any], allows_multiple_targets: bool = False
) -> dict[str, list[str]]:
    """The column names in each argument that holds any. Raises if X lacks one."""
    list_arguments = ("clusters", "groups", "y") if allows_multiple_targets else ("clusters",)
    named = {}
    for name, value in arguments.items():
        is_name = isinstance(value, str) and name in COLUMN_ARGUMENTS
        if not (is_name or (name in list_arguments and isinstance(value, list | tuple))):
            continue
        if (columns := get_column_labels(X)) is None:
            if is_name:
                raise TypeError(
                    f"{name}={value!r} is a column name, so X must be a pandas, Polars, Arrow or "
                    f"Dask frame, not {type(X).__name__}."
                )
        elif is_name or _is_name_list(value, columns, None if is_dask(X) else len(X)):
            named[name] = [value] if is_name else list(value)
            for label in named[name]:
                if label not in columns:
                    raise ValueError(f"{name}: {describe_missing_column(label, columns)}")
                if columns.count(label) > 1:
                    raise ValueError(f"{name}: X has several columns named {label!r}.")
    return named


def drop_columns(X: Any, labels: Collection[str]) -> Any:
    """X without those of ``labels`` that it has, if it is a frame."""
    columns = (labels and get_column_labels(X)) or []
    if not (dropped := [label for label in columns if label in labels]):
        return X
    if hasattr(X, "loc"):
        remaining = X.drop(columns=dropped)
        # The labels 0, 1, 2... would be matched by position, which the complete frame contradicts.
        is_numbered = remaining.columns.tolist() == list(range(len(columns) - len(dropped)))
        return remaining.rename(columns=str) if is_numbered else remaining
    return _wrap_eager_frame(X).drop(dropped).to_native()


def _is_name_list(values: Any, columns: list[Any], row_count: int | None) -> bool:
    """Whether a list holds column names, as opposed to one label for each row."""
    if not (0 < len(values) <= len(columns) and all(isinstance(x, str) for x in values)):
        return False
    is_distinct = len(set(values)) == len(values)
    return is_distinct and (len(values) != row_count or set(values) <= set(columns))


def get_column_labels(X: Any) -> list[Any] | None:
    """The labels of a frame's columns, or None for any other X."""
    if hasattr(X, "loc"):  # pandas or Dask
        return X.columns.tolist() if X.ndim == 2 else None
    frame = wrap_frame(X)
    return None if frame is None else frame.columns


def _wrap_eager_frame(X: Any) -> Frame:
    frame = wrap_frame(X)
    assert frame is not None
    return frame


def _select_columns(X: Any, names: str | Collection[str]) -> Any:
    """A series for a name, and a frame for a list."""
    key = names if isinstance(names, str) else list(names)
    return X[key] if hasattr(X, "loc") else _wrap_eager_frame(X)[key].to_native()
