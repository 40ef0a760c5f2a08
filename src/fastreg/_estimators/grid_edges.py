"""The warning for a search whose least error is at the edge of its grid."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastreg._reporting.cv_result import CVResult
from fastreg._runtime.warning import warn

_UPPER_BOUNDS = {"l1_ratio": 1, "span": 1}
_CONSTANT_RTOL = 1e-5
_PLATEAU_RTOL = 1e-3


def warn_if_best_at_grid_edge(
    result: CVResult,
    names: Iterable[str],
    is_valid: Callable[[str, Any], bool] = lambda name, value: True,
) -> None:
    """Warn for each parameter in ``names`` whose grid ends while the error is still decreasing.

    ``is_valid(name, value)`` tells whether the estimator accepts a value beyond the edge.
    """
    best = result.params[result.best_index]
    for name in names:
        errors = _get_error_profile(result, name)
        if len(errors) < 3 or name.endswith("random_state"):
            continue
        value, values = best[name], sorted(errors)
        if value not in (values[0], values[-1]):
            continue
        direction = 1 if value == values[-1] else -1
        is_integer = all(isinstance(entry, Integral) for entry in values)
        beyond = value + direction * (1 if is_integer else abs(value) / 1000)
        if (
            not _is_natural_bound(name.rpartition("__")[2], value, direction, is_integer)
            and not _is_flat([errors[entry] for entry in values[::-direction]])
            and is_valid(name, beyond)
        ):
            edge, remedy = ("largest", "larger") if direction > 0 else ("smallest", "smaller")
            warn(
                f"The least held-out error is at {name}={value:g}, the {edge} value at the edge "
                f"of the grid. Extend the grid to {remedy} values of {name}."
            )


def _get_error_profile(result: CVResult, name: str) -> dict[Any, float]:
    """The least error at each value of a parameter. Empty unless all its values are numbers."""
    errors: dict[Any, float] = {}
    if name not in result.params[result.best_index]:
        return errors
    for params, error in zip(result.params, result.mean.tolist(), strict=True):
        if name in params:
            if not isinstance(params[name], Real):
                return {}
            errors[params[name]] = min(errors.get(params[name], np.inf), error)
    return errors


def _is_natural_bound(name: str, value: Any, direction: int, is_integer: bool) -> bool:
    if direction > 0:
        return value in (np.inf, _UPPER_BOUNDS.get(name))
    return value == 0 or (value == 1 and is_integer and name not in ("alpha", "C"))


def _is_flat(errors: list[float]) -> bool:
    """Whether errors, in order from the edge, are constant or converge to a plateau there."""
    stride = max(1, len(errors) // 10)  # adjacent values of a dense grid always have similar errors
    edge, near, far = errors[: 2 * stride + 1 : stride]
    rtol = _PLATEAU_RTOL if near - edge < far - near else _CONSTANT_RTOL
    return near - edge <= rtol * abs(edge)
