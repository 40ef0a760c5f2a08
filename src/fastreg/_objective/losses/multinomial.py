"""The multinomial (softmax, cross-entropy) loss. Its kernel is ``_kernels/multinomial.pyx``."""

import numpy as np

from fastreg._objective.losses.base import Loss, NullModel
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array


class Multinomial(Loss):
    """log Σ exp η_k − η_y, where y is a class index and η has a column for each class.

    The loss depends only on the differences within a row of η, so its Hessian is singular.
    """

    name, is_linear_in_y = "multinomial", True
    min_target, domain_description = 0.0, "a class index"

    def __init__(self, n_classes: int) -> None:
        self.n_outputs, self.max_target = n_classes, n_classes - 1.0

    def compute_loss(self, y: Array, eta: Array) -> Array:
        return -compute_log_probabilities(eta)[_index_own_class(y)]

    def compute_gradient_hessian(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """Each row has a vector and a matrix."""
        logs, own, classes = compute_log_probabilities(eta), _index_own_class(y), range(len(eta.T))
        gradient = np.exp(logs)
        hessian = -gradient[:, :, None] * gradient[:, None]
        hessian[:, classes, classes] = -gradient * np.expm1(logs)
        gradient[own] = np.expm1(logs[own])
        return gradient, hessian

    def sum_targets(self, y: Array, weights: Array | None) -> Array:
        """The total weight of each class."""
        return np.bincount(y.astype(np.intp), weights, self.n_outputs)

    def fit_null_model(self, mean: Array, n_samples: int) -> NullModel:
        if not mean.all():
            raise ValueError(f"The class at index {mean.argmin()} has no rows.")
        logs = np.log(mean)
        return NullModel(mean, logs - logs.mean(), mean * (mean.sum() - mean), False)

    def compute_mean_loss(self, mean: Array, eta: Array) -> float:
        return -float(mean.dot(compute_log_probabilities(eta[None])[0]))

    def compute_log_likelihood(
        self, deviance: float, total_weight: float, constant: float
    ) -> float:
        return -deviance / 2

    def compute_margins(self, y: Array, eta: Array) -> Array:
        """The log-odds of each row's own class against every class."""
        return eta[_index_own_class(y)][:, None] - eta

    def is_toward_bound(self, y: Array, margins: Array) -> Array:
        return margins >= 0


def compute_log_probabilities(eta: Array) -> Array:
    """The log-softmax of each row, with a small relative error even for a probability near 1."""
    largest = np.arange(len(eta)), eta.argmax(axis=1)
    logs = eta - eta[largest][:, None]
    odds = np.exp(logs)
    odds[largest] = 0
    return np.subtract(logs, np.log1p(np.einsum("ik->i", odds))[:, None], out=logs)


def center_class_coefficients(coef: Array, penalty: ElasticNetPenalty) -> Array:
    """Shift each row of the p × K ``coef``, which leaves the loss unchanged, to the least penalty.

    That centers its mean, or under a lasso its median: for an even K the midpoint, as in glmnet.
    """
    centers, n_classes = np.einsum("jk->j", coef) / coef.shape[1], coef.shape[1]
    if penalty.has_l1:
        l1, l2 = penalty.get_l1_term(len(coef)), penalty.get_quadratic_term(len(coef))
        rows = np.flatnonzero((l1 > 0) & coef.any(axis=1))
        values = coef[rows]
        if penalty.l1_ratio < 1:  # Li and Osher's median formula
            shifts = np.outer(l1[rows] / l2[rows], np.arange(-n_classes, n_classes + 1, 2))
            values = np.hstack([values, centers[rows, None] + shifts / n_classes])
        centers[rows] = np.median(values, axis=1)
    return coef - centers[:, None]


def _index_own_class(y: Array) -> tuple[Array, Array]:
    return np.arange(len(y)), y.astype(np.intp)
