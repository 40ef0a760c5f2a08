"""Loess and lowess against R and NIST."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fastreg import Loess, lowess

R = json.loads((Path(__file__).parent / "r" / "loess.json").read_text())
X, y, w, queries = (np.array(R[name]) for name in ("X", "y", "w", "queries"))


@pytest.mark.parametrize("case", R["loess"], ids=lambda case: f"{case['p']} {case['settings']}")
def test_loess_equals_r(case):
    p = case["p"]
    model = Loess(**case["settings"]).fit(X[:, :p], y, w if case["weighted"] else None)
    # R rounds robustness weights that are within 2e-6 of 1, or 4e-6 of 0.
    close = {"rtol": 0, "atol": 1e-5 if case["settings"]["robust_iter"] else 1e-10}
    assert_allclose(model.fitted_values_, case["fitted"], **close)
    assert_allclose(model.predict(queries[:, :p]), case["predicted"], **close)
    assert_allclose(model.df_, case["trace"], rtol=1e-11)
    assert_allclose(model.df_resid_, case["residual_df"], rtol=1e-11)
    assert_allclose(model.summary().facts["Equivalent parameters"], case["enp"], rtol=1e-11)
    assert_allclose(model.residual_scale_, case["scale"], **close)

    t, signs = stats.t.ppf(0.95, case["df"]), np.array([-1, 1])
    center, se = np.array(case["predicted"])[:, None], np.array(case["se"])[:, None]
    band = model.predict_interval(queries[:, :p], level=0.9, kind="confidence")
    assert_allclose(band, center + signs * t * se, **close)
    interval = model.predict_interval(queries[:, :p], level=0.9, sample_weight=4.0)
    assert_allclose(interval, center + signs * t * np.hypot(se, case["scale"] / 2), **close)


@pytest.mark.parametrize("case", R["lowess"], ids=lambda case: f"{case['frac']:.2f}")
def test_lowess_equals_r(case):
    # R also rounds tricube weights that are within 3e-9 of 1, or 3e-8 of 0.
    tolerance = 1e-6 if case["iterations"] else 1e-8
    fitted = lowess(X[:, 0], y, case["frac"], case["iterations"])
    assert_allclose(fitted, case["fitted"], rtol=0, atol=tolerance)


def test_nist_example(reference):
    path = reference / "nist" / "loess_example.csv"
    response, x, expected = np.loadtxt(path, delimiter=",", skiprows=1, unpack=True)
    assert_allclose(lowess(x, response, 1 / 3, 0), expected, rtol=5e-7)
