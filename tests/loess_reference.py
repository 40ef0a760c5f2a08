"""LOESS from its definition: one least-squares solve for each query."""

from itertools import combinations_with_replacement

import mpmath
import numpy as np


def compute_trimmed_scale(X):
    trim = int(np.ceil(0.1 * len(X)))
    return np.sort(X, axis=0)[trim:-trim].std(axis=0, ddof=1)


def create_local_problem(X, query, span=0.75, degree=2, kernel="tricube", bandwidth=None):
    """The local design in radii, the kernel's weights, and the radius."""
    offsets = X - query
    distances = np.sqrt((offsets**2).sum(axis=1))
    count = min(len(X), int(len(X) * span + 1e-5))
    radius = bandwidth or np.sort(distances)[count - 1] * np.sqrt(max(span, 1))
    u = distances / radius
    if kernel == "gaussian":
        weights = np.exp((u.min() ** 2 - u**2) / 2)
    else:
        weights = np.maximum(1 - u**3, 0) ** 3 if kernel == "tricube" else np.maximum(1 - u**2, 0)
    terms = [
        np.prod(offsets[:, list(factors)] / radius, axis=1)
        for order in range(degree + 1)
        for factors in combinations_with_replacement(range(X.shape[1]), order)
    ]
    return np.column_stack(terms), weights, radius


def compute_operator(X, query, weights=1.0, **method):
    """The matrix that takes y to the local intercept and slopes."""
    design, kernel, radius = create_local_problem(X, query, **method)
    root = np.sqrt(kernel * weights)
    weighted = design * root[:, None]
    norms = np.linalg.norm(weighted, axis=0)
    norms[norms == 0] = 1
    rows = np.linalg.pinv(weighted / norms, rcond=1e-14) / norms[:, None] * root
    rows[1:] /= radius
    return rows[: 1 + X.shape[1]]


def compute_hat_matrix(X, queries, weights=1.0, **method):
    return np.array([compute_operator(X, query, weights, **method)[0] for query in queries])


def compute_precise_fit(X, y, query, weights=1.0, **method):
    """One fit in 60 digits, for neighborhoods that are too ill-conditioned for doubles."""
    design, kernel, _ = create_local_problem(X, query, **method)
    kept = np.flatnonzero(kernel * weights)
    with mpmath.workdps(60):
        offsets = [mpmath.mpf(value) - mpmath.mpf(query[0]) for value in X[kept, 0]]
        k = design.shape[1]
        powers = [
            [mpmath.mpf(w) * d**j for w, d in zip((kernel * weights)[kept], offsets, strict=True)]
            for j in range(2 * k - 1)
        ]
        gram = mpmath.matrix([[mpmath.fsum(powers[i + j]) for j in range(k)] for i in range(k)])
        right = mpmath.matrix([mpmath.fdot(powers[i], y[kept].tolist()) for i in range(k)])
        return float(mpmath.lu_solve(gram, right)[0])


SPACINGS = {
    "uniform": lambda r, n: r.uniform(0, 10, n),
    "grid": lambda r, n: r.permutation(n) * 0.1,
    "lognormal": lambda r, n: r.lognormal(0, 1, n),
    "very skewed": lambda r, n: r.lognormal(0, 3, n),
    "cauchy": lambda r, n: r.standard_cauchy(n),
    "clusters": lambda r, n: r.integers(0, 5, n) + r.normal(0, 0.01, n),
    "tight clusters": lambda r, n: r.integers(0, 4, n) ** 2 + r.normal(0, 1e-6, n),
    "gap": lambda r, n: r.uniform(0, 1, n) + 1000 * (r.uniform(size=n) < 0.25),
    "ties": lambda r, n: r.integers(0, 200, n).astype(float),
    "timestamps": lambda r, n: 1.7e9 + r.exponential(0.01, n).cumsum(),
}


def make_curve(x, rng, noise=0.3):
    """A response with curvature wherever there are points."""
    ranks = np.searchsorted(np.sort(x), x) / len(x)
    return np.sin(8 * ranks) + noise * rng.normal(size=len(x))
