"""The rows of a long coefficient table that are printed, and the lines that replace the others."""

from collections.abc import Mapping

import numpy as np

from fastreg._runtime.types import Array

_MAX_TERM_ROWS = 50
_MAX_SELECTED_TERM_ROWS = 200  # the levels that a lasso selected are its result
_MAX_ZERO_ROWS = 10
_MAX_ROWS = 500


def fold_rows(
    row_count: int, term_rows: Mapping[str, range], is_zero: Array | None, zero_label: str
) -> tuple[Array, list[tuple[int, str]]]:
    """The indices of the rows to print, and each replacement line with the index that it precedes.

    ``term_rows`` has the rows of the terms that may be folded. ``is_zero`` marks the coefficients
    that a penalty or a constraint set to zero.
    """
    is_shown = np.ones(row_count, bool)
    lines, last_lines, max_term_rows = [], [], _MAX_TERM_ROWS
    if is_zero is not None and (zero_count := np.count_nonzero(is_zero)) > _MAX_ZERO_ROWS:
        is_shown, max_term_rows = ~is_zero, _MAX_SELECTED_TERM_ROWS
        last_lines.append(f"({zero_count:,} {zero_label} folded)")
    for name, rows in term_rows.items():
        if (count := np.count_nonzero(is_shown[rows.start : rows.stop])) > max_term_rows:
            is_shown[rows.start : rows.stop] = False
            lines.append((rows.start, f"{name} ({count:,} rows folded)"))
    shown = np.flatnonzero(is_shown)
    if len(shown) > _MAX_ROWS:
        last_lines.insert(0, f"({len(shown) - _MAX_ROWS:,} more rows folded)")
        shown = shown[:_MAX_ROWS]
    lines += [(row_count, line) for line in last_lines]
    return shown, [(int(np.searchsorted(shown, row)), line) for row, line in lines]
