"""The elastic-net problem of one target, per unit of weight."""

import numpy as np

from fastreg._moments.columns import ColumnMoments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import EPS, Array


class TargetProblem:
    """The terms of each column: means of products about the origins, and penalty weights."""

    def __init__(
        self, columns: ColumnMoments, target: int, penalty: ElasticNetPenalty, fit_intercept: bool
    ) -> None:
        self.columns, self.target = columns, target
        self.penalty, self.fit_intercept = penalty, fit_intercept
        mean, y_mean, p = columns.mean, columns.y_mean[target], len(columns.mean)
        self.origin, self.y_origin = mean, y_mean
        self.squares = np.ascontiguousarray(columns.variance)
        self.covariance = np.ascontiguousarray(columns.covariance[:, target])
        self.y_square = columns.y_variance[target]
        if not fit_intercept:
            self.origin, self.y_origin = np.zeros(p), 0.0
            self.squares, self.y_square = self.squares + mean**2, self.y_square + y_mean**2
            self.covariance = self.covariance + mean * y_mean
        self.is_varying = self.squares > (EPS * mean) ** 2
        self.l1_weights = np.ascontiguousarray(penalty.get_weights(p, 1), np.float64)
        self.l2_weights = np.ascontiguousarray(penalty.get_weights(p, 2), np.float64)

    def compute_mse(self, coef: Array, negative_gradient: Array) -> float:
        return float(self.y_square - (coef * (self.covariance + negative_gradient)).sum())
