"""Coordinates in which the difference penalties of a smooth are diagonal.

The null space then has coordinates of its own, so any smoothing parameter is well conditioned.
"""

from functools import lru_cache, reduce

import numpy as np
from scipy.linalg import eigh

from fastreg._design.additive.design import evaluate_splines
from fastreg._design.additive.groups import Margin
from fastreg._runtime.types import Array

_MIN_METRIC = 1e-12


def diagonalize_penalties(margins: tuple[Margin, ...]) -> tuple[Array, Array]:
    """Unit vectors of spline coefficients as columns, and each margin's penalty on each as a row.

    The first vector is the constant function. The results are shared: do not write to them.
    """
    return _diagonalize_product(tuple((x.spline_count, x.is_cyclic) for x in margins))


@lru_cache(32)
def _diagonalize_product(shapes: tuple[tuple[int, bool], ...]) -> tuple[Array, Array]:
    margins = [Margin(0, count, is_cyclic, 0.0, 1.0) for count, is_cyclic in reversed(shapes)]
    vectors, roughness, sizes = zip(
        *(_diagonalize_margin(margin, len(shapes) > 1) for margin in margins), strict=True
    )
    penalties = [
        reduce(np.kron, [*sizes[:index], roughness[index], *sizes[index + 1 :]])
        for index in reversed(range(len(margins)))
    ]
    return reduce(np.kron, vectors), np.array(penalties)


def _diagonalize_margin(margin: Margin, is_tensor: bool) -> tuple[Array, Array, Array]:
    """Vectors, with their squared second differences and their squared sizes.

    A tensor product sums one margin's roughness over the size of the others. As in mgcv, that is
    over their values at equally spaced points, or over their coefficients if they are cyclic.
    """
    count = margin.spline_count
    identity = metric = np.eye(count)
    if margin.is_cyclic:
        differences = np.diff(np.vstack([identity, identity[:2]]), 2, axis=0)
    else:
        differences = np.diff(identity, 2, axis=0)
        if is_tensor:
            values = evaluate_splines((margin,), np.linspace([0], [1], count))
            metric = values.T @ values
    penalty = differences.T @ differences
    _, vectors = eigh(penalty, penalty + metric)
    null_size = 2 - margin.is_cyclic
    vectors[:, :null_size] = np.vander(np.linspace(-1, 1, count), null_size, increasing=True)
    vectors /= np.linalg.norm(vectors, axis=0)
    roughness = np.square(differences @ vectors).sum(axis=0)
    roughness[:null_size] = 0
    sizes = np.maximum(np.einsum("ij,ij->j", vectors, metric @ vectors), _MIN_METRIC)
    return vectors[np.arange(margin.width) % count], roughness, sizes
