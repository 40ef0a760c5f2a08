"""Cluster-robust scores from the pass that also estimates the fixed effects."""

import numpy as np

from fastreg._inference.sandwich import ScoreProducts
from fastreg._inference.whitening import Whitening
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.absorption import RunSource


def sum_run_scores(source: RunSource, whitening: Whitening, residual_map: Array) -> ScoreProducts:
    """``sum_scores`` for clusters, and for the residuals [X y] @ residual_map."""
    matrix = whitening.matrix[:-1]  # there is no intercept
    products = source.sum_score_products(residual_map)
    meat = np.array([matmul(matrix.T, matmul(x, matrix)) for x in products])
    return ScoreProducts("cluster", meat, source.clusters)
