"""The extension of a default grid of penalties, while a smaller one may lower the error."""

from collections.abc import Callable

import numpy as np

from fastreg._model_selection.scores import Scores
from fastreg._runtime.types import Array

_NEGLIGIBLE_ERROR_RATIO = 1e-3
_NEGLIGIBLE_SE_RATIO = 0.1


def is_grid_truncated(
    scores: Scores, best: int, alphas: Array, estimate_cost: Callable[[float], float]
) -> bool:
    """Whether a penalty below ``alphas`` may improve on the candidate ``best``.

    The candidates are paths of that length in turn. ``estimate_cost(error)`` is how much the last
    alpha adds to the held-out error.
    """
    error = scores.mean[best]
    tolerance = np.fmax(_NEGLIGIBLE_ERROR_RATIO * error, _NEGLIGIBLE_SE_RATIO * scores.se[best])
    is_last = (best + 1) % len(alphas) == 0
    if is_last and scores.mean[best - 1] - error > tolerance * np.log(alphas[-2] / alphas[-1]):
        return True
    return bool(estimate_cost(error) > tolerance)


def compute_extension(grids: Array, initial_count: int) -> Array:
    """The next alphas of geometric grids along the last axis: a third of their initial length."""
    return grids[..., -1:] * (grids[..., 1 : 1 + (initial_count + 1) // 3] / grids[..., :1])
