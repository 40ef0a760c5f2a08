"""Robust regression, with a tenth of the rows contaminated."""

import numpy as np
import pytest

from benchmarks.comparison import Peer
from benchmarks.r_peer import RPeer
from fastreg import RobustRegression


def make_contaminated_data(n, p):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p))
    errors = rng.standard_normal(n) + (rng.random(n) < 0.1) * rng.normal(10, 10, n)
    return X, 1 + X @ rng.standard_normal(p) + errors


def fit_numpy_huber(X, y):
    """Iteratively reweighted least squares."""
    design, weights, coef = np.column_stack([X, np.ones(len(y))]), np.ones(len(y)), np.inf
    while True:
        weighted, last_coef = design.T * weights, coef
        coef = np.linalg.solve(weighted @ design, weighted @ y)
        if np.abs(coef - last_coef).max() < 1e-6:
            return coef[:-1]
        magnitudes = np.abs(y - design @ coef)
        cutoff = 1.345 * np.median(magnitudes) / 0.6745
        weights = cutoff / np.maximum(magnitudes, cutoff)


def compare_fits(compare_timings, loss, n, p, target):
    X, y = make_contaminated_data(n, p)

    def fit_statsmodels(module):
        norm = (
            module.robust.norms.HuberT() if loss == "huber" else module.robust.norms.TukeyBiweight()
        )
        return module.RLM(y, module.add_constant(X), norm).fit().params[1:]

    peers = [
        RPeer(
            "MASS::rlm",
            "MASS",
            f"coef(rlm(cbind(1, X), y, psi = psi.{loss}))[-1]",
            {"X": X, "y": y},
        ),
    ]
    if loss == "huber":
        peers.append(
            Peer(
                "scikit-learn",
                "sklearn.linear_model",
                lambda module: module.HuberRegressor(alpha=0).fit(X, y).coef_,
                check=lambda ours, theirs: np.allclose(ours, theirs, 0, 2 / n**0.5),
                algorithm="Huber's joint scale",
            )
        )
    if n < 100_000:
        peers.append(Peer("statsmodels", "statsmodels.api", fit_statsmodels))
    compare_timings(
        f"robust regression, {loss}, {n:,} × {p}",
        fastreg=lambda: RobustRegression(loss).fit(X, y).coef_,
        numpy=(lambda: fit_numpy_huber(X, y)) if loss == "huber" else None,
        peers=peers,
        check=lambda ours, theirs: np.allclose(ours, theirs, 0, 1e-3),
        targets={"peers": target},
        work={"bytes": X.nbytes},
    )


def test_huber(compare_timings):
    compare_fits(
        compare_timings, "huber", compare_timings.select_size(1_000_000, quick=200_000), 20, 15
    )


@pytest.mark.full_only
def test_bisquare(compare_timings):
    compare_fits(compare_timings, "bisquare", 200_000, 50, 2)


def test_few_rows(compare_timings):
    compare_fits(compare_timings, "huber", 500, 5, 2)
