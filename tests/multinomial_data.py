"""Data with several classes, and the optimality conditions of a fit to it."""

import numpy as np
from scipy import sparse, special


def generate_classes(rng, n, p, n_classes, density=1.0):
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < density)
    logits = X[:, :5] @ rng.normal(size=(min(p, 5), n_classes)) * 0.7
    y = (logits + rng.gumbel(size=(n, n_classes))).argmax(axis=1)
    y[:n_classes] = range(n_classes)
    return X if density == 1 else sparse.csr_array(X), y


def compute_kkt_error(model, X, y, weights=1.0):
    """The largest violation of the optimality conditions, per row."""
    residuals = special.softmax(X @ model.coef_.T + model.intercept_, axis=1)
    residuals[np.arange(len(y)), y] -= 1
    residuals *= np.reshape(weights, (-1, 1))
    factors = 1.0 if model.penalty_factor is None else np.asarray(model.penalty_factor)
    l1, l2 = (model.alpha * factors * ratio for ratio in (model.l1_ratio, 1 - model.l1_ratio))
    gradient = (X.T @ residuals).T + l2 * model.coef_
    errors = np.where(model.coef_, abs(gradient + l1 * np.sign(model.coef_)), abs(gradient) - l1)
    return max(errors.max(), model.fit_intercept * abs(residuals.sum(axis=0)).max()) / len(y)
