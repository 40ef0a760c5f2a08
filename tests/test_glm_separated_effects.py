"""Separation in GLMs with absorbed terms, against a linear program."""

import warnings

import numpy as np
import pandas as pd
import pytest
from fixed_effects_data import create_indicators
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

from fastreg import GLM, DependentColumnsWarning, SeparationWarning, cross_val_error
from fastreg._solvers.fixed_effects.structure import FactorStructure
from fastreg._solvers.newton.fixed_effects import separation

FAMILY_LINKS = [
    ("poisson", "log"),
    ("binomial", "logit"),
    ("binomial", "probit"),
    ("binomial", "cloglog"),
    ("negative_binomial", "log"),
]


def mark_separated_rows(design, signs):
    """The most rows that one direction moves toward their bounds, and no row away from its y."""
    is_bound, column_count = signs != 0, design.shape[1]
    slack = np.eye(len(signs))[:, is_bound]
    constraints = np.hstack([-np.where(is_bound, signs, 1)[:, None] * design, slack])
    result = linprog(
        np.append(np.zeros(column_count), -np.ones(slack.shape[1])),
        np.vstack([constraints, -constraints[~is_bound]]),
        np.zeros(len(signs) + np.count_nonzero(~is_bound)),
        bounds=[(None, None)] * column_count + [(0, 1)] * slack.shape[1],
    )
    return slack @ result.x[column_count:] > 0.5


def make_small_frame():
    return pd.DataFrame(
        {
            "g": np.repeat([1, 2, 3], 4),
            "x": [1, 2, 3, 4, 2, 1, 4, 3, 1, 2, 3, 5],
            "z": [0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0],
            "y": [1, 2, 4, 0, 3, 0, 7, 4, 0, 0, 0, 0],
        }
    )


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_separated_column_and_level_leave_fit_of_other_rows(cov_type):
    frame = make_small_frame()
    with pytest.warns(SeparationWarning, match="by 'z'"):
        model = GLM("poisson", formula="y ~ x + z | g", cov_type=cov_type).fit(frame)
    expected = GLM("poisson", formula="y ~ x + C(g)", cov_type=cov_type).fit(frame[frame.y > 0])
    assert model.coef_[0] == pytest.approx(0.522442, abs=1e-6)
    stderr = 0.285566 if cov_type == "classical" else expected.stderr_[0]
    assert_allclose(model.stderr_, [stderr, np.nan], atol=1e-6)
    assert_array_equal([model.separated_, model.aliased_], [[False, True], [False, False]])
    assert (model.n_separated_, model.df_resid_) == (6, 3)
    assert model.fixed_effects_["g"].estimates[2] == -np.inf
    assert_allclose(
        model.predict(frame),
        np.where(frame.y, expected.predict(frame.assign(g=frame.g.clip(1, 2))), 0),
        atol=1e-9,
    )
    assert model.wald_test("x").pvalue == pytest.approx(expected.pvalues_[0])
    assert np.isnan(model.wald_test("z").pvalue)
    assert "Rows dropped as separated (predicted perfectly): 6." in str(model.summary())


@pytest.mark.parametrize("seed", range(45))
def test_dropped_rows_equal_linear_program(seed):
    rng, (family, link) = np.random.default_rng(seed), FAMILY_LINKS[seed % 5]
    n, terms = rng.integers(60, 120), "abc"[: 1 + seed % 3]
    frame = pd.DataFrame(dict(zip("abc", rng.integers(0, (14, 9, 5), (n, 3)).T, strict=True)))
    frame["x"] = rng.normal(size=n)
    frame["z"] = (rng.random(n) < 0.03) * rng.integers(1, 4, n) + frame.a % 2 * (seed % 2)
    eta = frame.x + np.sin(frame.a) - 0.5
    is_binary = family == "binomial"
    frame["y"] = 1 * (rng.logistic(size=n) < eta) if is_binary else rng.poisson(np.exp(eta - 0.5))
    design = np.hstack([frame[["x", "z"]], create_indicators([frame[x].to_numpy() for x in terms])])
    y = frame.y.to_numpy()
    is_separated = mark_separated_rows(design, is_binary * (y == 1) - 1.0 * (y == 0))
    model = GLM(family, link=link, formula=f"y ~ x + z | {' + '.join(terms)}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SeparationWarning)
        warnings.simplefilter("ignore", DependentColumnsWarning)
        residuals = y - model.fit(frame).predict(frame)
    assert model.n_separated_ == is_separated.sum()
    assert not (np.abs(residuals[is_separated]) > 1e-6).any()
    assert np.isfinite(residuals[~is_separated]).all()
    if model._get_fitted_family().uses_expected_hessian:
        assert_allclose(residuals[~is_separated] @ design[~is_separated], 0, atol=1e-8)


@pytest.mark.parametrize("has_bridge", [False, True])
def test_sample_of_levels_certifies_only_connected_graph(has_bridge, monkeypatch):
    worker, firm = np.arange(2_000) // 4, np.arange(2_000) % 4
    signs, sizes = np.zeros(2_000), []
    signs[0] = -1
    if has_bridge:  # the last worker's first row, whose y is 0, alone links it to the others
        firm[-3:], signs[-4] = 4, -1
    label = separation._label_components
    monkeypatch.setattr(
        separation, "_label_components", lambda *x: sizes.append(len(x[0])) or label(*x)
    )
    structure = FactorStructure([worker, firm], [500, 4 + has_bridge])
    assert (
        np.flatnonzero(separation.mark_separated_rows(structure, signs)).tolist()
        == [1_996] * has_bridge
    )
    assert (max(sizes) == 2_000) == has_bridge


def test_rows_between_separated_components_are_not_predicted():
    frame = pd.DataFrame({"a": [0, 0, 1, 1, 0], "b": [0, 0, 1, 1, 1], "y": [1, 2, 3, 5, 0]})
    model = GLM("poisson", formula="y ~ 1 | a + b").fit(frame)
    assert_allclose(model.predict(frame), [1.5, 1.5, 4, 4, np.nan])
    assert (model.n_separated_, model.df_resid_) == (1, 2)


def test_perfect_levels_are_predicted_at_their_bounds():
    frame = pd.DataFrame(
        {"a": [0, 0, 0, 1, 1, 2, 2], "b": [0, 0, 0, 0, 1, 0, 2], "y": [0, 1, 1, 0, 0, 1, 1]}
    )
    model = GLM("binomial", formula="y ~ 1 | a + b", missing="drop").fit(frame)
    assert_allclose(model.predict(frame), [2 / 3] * 3 + [0, 0, 1, 1])
    assert_allclose(model.fixed_effects_["a"].estimates, [np.log(2), -np.inf, np.inf])
    new_rows = pd.DataFrame({"a": [1, 1, 0], "b": [2, np.nan, 2]})
    assert_array_equal(model.predict(new_rows), [np.nan, np.nan, 1])
    null_deviance = -2 * (4 * np.log(4 / 7) + 3 * np.log(3 / 7))
    assert model.score(frame) == pytest.approx(1 - model.deviance_ / null_deviance)
    assert model.score(frame.assign(y=1 - frame.y)) == -np.inf


def test_cross_validation_scores_levels_that_fold_separates():
    frame, held_out = make_small_frame(), np.array([8])
    frame.loc[held_out, "y"] = 2
    train = np.delete(np.arange(12), held_out)
    model = GLM("poisson", formula="y ~ x | g", unknown="mean")
    mean = model.fit(frame[:8]).predict(frame.iloc[held_out])[0]
    error = cross_val_error(model, frame, cv=[(train, held_out)]).mean[0]
    assert error == pytest.approx(2 * (2 * np.log(2 / mean) - 2 + mean))


@pytest.mark.parametrize("size", [1e6, 1e11, 1e30])
@pytest.mark.parametrize("y", [0, 1])
def test_outlier_is_not_separation(size, y):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": np.arange(200) % 8, "x": rng.normal(size=200)})
    frame["y"] = 1 * (rng.logistic(size=200) < frame.x)
    frame.loc[0, ["x", "y"]] = size, y
    model = GLM("binomial", formula="y ~ x | a").fit(frame)
    # On the other class's side, the outlier holds the slope at nearly zero.
    expected = GLM("binomial", formula="y ~ x | a" if y else "y ~ 1 | a").fit(frame[1:])
    assert model.coef_[0] == pytest.approx(expected.coef_.sum(), abs=1e-7 + 30 / size * (1 - y))
    assert model.deviance_ == pytest.approx(expected.deviance_, rel=1e-5)
    assert model.n_separated_ == 0


@pytest.mark.parametrize("y", ["x > 2", "g > 1"])
def test_complete_separation_is_error(y):
    frame = make_small_frame().assign(y=lambda x: 1 * x.eval(y))
    with pytest.raises(ValueError, match="predict all 12 rows perfectly"):
        GLM("binomial", formula="y ~ x | g").fit(frame)
