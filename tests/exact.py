"""Answers in rational arithmetic, for the values exactly as they are stored."""

from fractions import Fraction

import numpy as np


def to_fractions(values):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(values, dtype=np.float64))


def compute_exact_moments(X, weights=None):
    """The weighted mean and covariance matrix."""
    X, w = to_fractions(X), to_fractions(np.ones(len(X)) if weights is None else weights)
    mean = w @ X / w.sum()
    centered = X - mean
    return mean.astype(float), ((centered.T * w) @ centered / w.sum()).astype(float)


def compute_exact_fit(X, y, weights=None, penalty=0.0, fit_intercept=True):
    """The intercept, the coefficients and the residual sum of squares."""
    n, p = X.shape
    design = to_fractions(np.c_[X, np.ones(n)] if fit_intercept else X)
    w, y = to_fractions(np.ones(n) if weights is None else weights), to_fractions(y)
    system = (design.T * w) @ np.c_[design, y]
    system[range(p), range(p)] += to_fractions(np.broadcast_to(penalty, p))
    for pivot in range(len(system)):
        system[pivot] /= system[pivot, pivot]
        for row in range(len(system)):
            if row != pivot:
                system[row] -= system[row, pivot] * system[pivot]
    solution = system[:, -1]
    rss = w @ (y - design @ solution) ** 2
    return float(solution[p]) if fit_intercept else 0.0, solution[:p].astype(float), float(rss)
