"""Numbers as text, with one count of decimals for a column."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastreg._reporting.blocks import Cell, Number

_MIN_FIXED, _MAX_FIXED = 1e-4, 1e10  # magnitudes outside this range use scientific notation
_MIN_DECIMALS, _MAX_DECIMALS = 2, 6
_MIN_DISPLAYED_PVALUE = 1e-300
_STATISTIC_COLUMNS = frozenset({"t", "z", "F", "chi2", "statistic"})
ESTIMATE_NAMES = ("coef", "effect", "odds_ratio", "rate_ratio", "hazard_ratio", "mean_ratio")
_ESTIMATE_COLUMNS = frozenset({*ESTIMATE_NAMES, "stderr"})
_BOUND_COLUMNS = frozenset({"lower", "upper"})


def count_decimals(values: Sequence[Any], smallest_digits: int = 3, largest_digits: int = 5) -> int:
    """Decimals that give the smallest and largest value in fixed notation these many digits."""
    magnitudes = [abs(float(x)) for x in values if isinstance(x, Real)]
    if not (fixed := [x for x in magnitudes if _MIN_FIXED <= x < _MAX_FIXED]):
        return _MIN_DECIMALS
    smallest, largest = (math.floor(math.log10(x)) for x in (min(fixed), max(fixed)))
    return min(
        max(smallest_digits - 1 - smallest, largest_digits - 1 - largest, _MIN_DECIMALS),
        _MAX_DECIMALS,
    )


def format_number(value: float, decimals: int) -> str:
    """Fixed notation, unless it would show no digit of ``value`` or too many."""
    if value and not max(_MIN_FIXED, 10.0**-decimals) <= abs(value) < _MAX_FIXED:
        return f"{value:.2e}"
    return f"{value + 0.0:.{decimals}f}"  # adding 0.0 removes the sign of -0.0


def format_columns(columns: Mapping[str, Any]) -> list[list[Cell]]:
    """Each column's cells. Estimates, their errors and their bounds have the same decimals."""
    lists = {name: np.asarray(column, object).tolist() for name, column in columns.items()}
    estimates = [x for name in lists.keys() & _ESTIMATE_COLUMNS for x in lists[name]]
    shared_decimals = count_decimals(estimates)
    formatted = []
    for name, values in lists.items():
        if estimates and name in _ESTIMATE_COLUMNS | _BOUND_COLUMNS:
            decimals = shared_decimals
        else:
            decimals = count_decimals(values)
        if "df" in name.lower().replace("_", " ").split() and all(map(_is_whole, values)):
            values = [
                round(float(x)) if isinstance(x, Real) and math.isfinite(x) else x for x in values
            ]
        formatted.append([_format_cell(name, value, decimals) for value in values])
    return formatted


def format_statistic(name: str, value: Any) -> Cell:
    """One statistic of a fit, outside any column."""
    if not isinstance(value, Real) or isinstance(value, Integral):
        return _format_cell(name, value, 0)
    number = float(value)
    if _is_pvalue(name):
        is_tiny = number < _MIN_DISPLAYED_PVALUE
        return Number(f"<{_MIN_DISPLAYED_PVALUE}" if is_tiny else f"{number:.3g}")
    if name.endswith(" df") and number.is_integer():
        return Number(f"{int(number):,}")
    if 0 < abs(number) < 0.1:
        return Number(f"{number:#.4g}")
    return Number(format_number(number, 2 if abs(number) >= 100 else 4))


def _is_pvalue(name: str) -> bool:
    return name.endswith(("pvalue", "p-value"))


def _is_whole(value: Any) -> bool:
    return not isinstance(value, Real) or not math.isfinite(value) or float(value).is_integer()


def _format_cell(name: str, value: Any, decimals: int) -> Cell:
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    if isinstance(value, Integral):
        return Number(f"{int(value):,}")
    number = float(value)
    if _is_pvalue(name):
        return Number("<0.0001" if number < 1e-4 else f"{number:.4f}")
    if name in _STATISTIC_COLUMNS:
        return Number(f"{number:.2f}" if abs(number) < 1e6 else f"{number:.2e}")
    return Number(format_number(number, decimals))
