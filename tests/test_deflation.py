"""The factor of a design that is ill-conditioned, although no column is nearly dependent."""

import numpy as np
from numpy.testing import assert_allclose

from fastreg import LinearRegression
from fastreg._moments import deflation


def test_independent_columns_need_no_final_qr(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 1)) + 0.005 * rng.normal(size=(3000, 12))
    y = X @ np.arange(12) + rng.normal(size=3000)
    monkeypatch.setattr(deflation, "compute_r_factor", None)
    model = LinearRegression(fit_intercept=False).fit(X, y)
    assert model.solver_ == "qr"
    inverse = np.linalg.pinv(X)
    variance = np.sum((y - X @ (inverse @ y)) ** 2) / (3000 - 12)
    assert_allclose(model.coef_, inverse @ y, rtol=1e-9)
    assert_allclose(model.stderr_, np.sqrt(variance) * np.linalg.norm(inverse, axis=1), rtol=1e-9)
