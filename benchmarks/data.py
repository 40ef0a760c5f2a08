"""Seeded data that several topics use."""

import numpy as np


def make_linear_data(
    n: int,
    p: int,
    *,
    correlation: float = 0.0,
    n_true: int | None = None,
    noise: float = 0.5,
    order: str = "C",
) -> tuple[np.ndarray, np.ndarray]:
    """X with AR(1) standard normal columns, and y = 1 + X·b plus ``noise`` times the signal's sd.

    ``n_true`` evenly spaced coefficients are not zero; by default none is zero.
    """
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p))
    if correlation:
        for block in np.array_split(X, max(1, n // 2000)):
            block[:, 1:] *= np.sqrt(1 - correlation**2)
            for column in range(1, p):
                block[:, column] += correlation * block[:, column - 1]
    coef = np.zeros(p)
    support = np.linspace(0, p - 1, n_true or p).round().astype(int)
    coef[support] = rng.standard_normal(len(support))
    signal = X @ coef
    y = 1 + signal + noise * signal.std() * rng.standard_normal(n)
    return np.asarray(X, order=order), y
