"""Held-out deviances by refitting, as a reference for the shared paths."""

import numpy as np
from sklearn.base import clone
from sklearn.utils import _safe_indexing


def generate_counts(rng, n, p):
    X = rng.normal(size=(n, p))
    return X, rng.poisson(np.exp(0.5 + X[:, 0] / 2 - X[:, 1] / 3))


def get_label_splits(labels):
    return [(np.flatnonzero(labels != k), np.flatnonzero(labels == k)) for k in np.unique(labels)]


def compute_refit_errors(model, alphas, X, y, splits, weights=None):
    """Alphas × folds."""
    errors, y = np.empty((len(alphas), len(splits))), np.asarray(y)
    weights = np.ones(len(y)) if weights is None else weights
    for i, k in np.ndindex(errors.shape):
        train, test = splits[k]
        fit = clone(model).set_params(alpha=alphas[i])
        fit.fit(_safe_indexing(X, train), y[train], weights[train])
        losses = fit._compute_row_losses(_safe_indexing(X, test), y[test])
        errors[i, k] = np.average(losses, weights=weights[test])
    return errors
