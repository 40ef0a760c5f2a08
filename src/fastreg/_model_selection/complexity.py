"""The complexity order of candidates, from their parameters, for the one-standard-error rule."""

from numbers import Real
from typing import Any

import numpy as np

from fastreg._runtime.types import Array

_SIMPLER_WHEN_LARGER = {
    "alpha", "bandwidth", "ccp_alpha", "l1_ratio", "l2_regularization", "min_samples_leaf",
    "min_samples_split", "n_neighbors", "span", "width",
}  # fmt: skip
_SIMPLER_WHEN_SMALLER = {
    "C", "centers", "degree", "gamma", "k", "max_depth", "max_leaf_nodes", "n_components",
    "n_estimators", "n_features", "n_features_to_select", "n_knots", "n_nonzero_coefs",
    "percentile",
}  # fmt: skip


def rank_by_complexity(grid: list[dict[str, Any]], names: list[str]) -> Array:
    """Lexicographic ranks by ``names``, equal for candidates of equal complexity."""
    keys = [[_get_complexity(name, params.get(name)) for name in names] or [0.0] for params in grid]
    return np.unique(keys, axis=0, return_inverse=True)[1].ravel()


def has_known_order(names: list[str]) -> bool:
    return any(_get_complexity(name, 1) for name in names)


def _get_complexity(name: str, value: Any) -> float:
    name = name.rpartition("__")[2]
    sign = (name in _SIMPLER_WHEN_SMALLER) - (name in _SIMPLER_WHEN_LARGER)
    if not sign:
        return 0.0
    if name == "centers" and np.ndim(value):
        value = len(value)
    # None means no limit, and a string such as "auto" has unknown complexity.
    return sign * float(value) if isinstance(value, Real) else np.inf
