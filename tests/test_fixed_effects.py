"""LinearRegression with absorbed terms, against the dense regression on indicators and fixest."""

import json
import pickle
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from fixed_effects_data import create_indicators, make_chain, project_out
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold

import fastreg
from fastreg import DependentColumnsWarning, LinearRegression, compare_models, cross_val_error

FIXEST = json.loads((Path(__file__).parent / "r/fixed_effects.json").read_text())
COVARIANCES = {
    "classical": ({}, {}),
    "HC1": ({"cov_type": "HC1"}, {}),
    "HC2": ({"cov_type": "HC2"}, {}),
    "HC3": ({"cov_type": "HC3"}, {}),
    "worker": ({"cov_type": "cluster"}, {"clusters": "worker"}),
    "state": ({"cov_type": "cluster"}, {"clusters": "state"}),
    "firm+worker": ({"cov_type": "cluster"}, {"clusters": ["firm", "worker"]}),
    "newey-west": ({"cov_type": "newey-west", "max_lag": 2}, {"time": "year", "groups": "worker"}),
    "driscoll-kraay": ({"cov_type": "driscoll-kraay", "max_lag": 2}, {"time": "year"}),
}


def make_frame(seed=0, n=240, level_counts=(25, 9, 4)):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(dict(zip("abc", rng.integers(0, level_counts, (n, 3)).T, strict=True)))
    frame["x"] = rng.normal(size=n) + frame.a / 10
    frame["z"] = rng.normal(size=n) - frame.b / 3
    frame["y"] = 2 * frame.x - frame.z + np.sin(frame.a) + frame.b * frame.c + rng.normal(size=n)
    frame["w"] = rng.uniform(0.5, 3, n)
    return frame


def fit(formula, frame, *arguments, **parameters):
    return LinearRegression(formula=formula, **parameters).fit(frame, None, *arguments)


def get_codes(frame, terms):
    return [frame.groupby(term.split(":")).ngroup().to_numpy() for term in terms.split(" + ")]


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("terms", ["a", "b + a", "a + b + c", "a + b:c", "a:b"])
@pytest.mark.parametrize("seed", range(2))
def test_fit_matches_dense_regression(seed, terms, is_weighted):
    frame = make_frame(seed)
    weights = frame.w.to_numpy() if is_weighted else np.ones(len(frame))
    model = fit(f"y ~ x + z | {terms}", frame, "w" if is_weighted else None)
    values, rank = project_out(get_codes(frame, terms), frame[["x", "z", "y"]].to_numpy(), weights)
    X, y = values[:, :2], values[:, 2]
    inverse = np.linalg.inv(X.T @ (X * weights[:, None]))
    coef = inverse @ X.T @ (weights * y)
    residuals, df = y - X @ coef, len(frame) - 2 - rank
    assert_allclose(model.coef_, coef, rtol=1e-10)
    assert model.df_resid_ == df
    assert_allclose(model.cov_, inverse * (weights @ residuals**2) / df, rtol=1e-9)
    assert_allclose(model.within_r2_, 1 - (weights @ residuals**2) / (weights @ y**2))
    assert_allclose(model.predict(frame), frame.y - residuals, atol=1e-8)
    assert_allclose(model.score(frame), r2_score(frame.y, frame.y - residuals))


@pytest.mark.parametrize(
    ("case", "name"), [(x, name) for x in FIXEST["fits"] for name in x["stderr"]]
)
def test_standard_errors_match_fixest(case, name):
    parameters, arguments = COVARIANCES[name]
    model = LinearRegression(formula=f"y ~ x1 + x2 + kind | {case['term']}", **parameters)
    weights = "w" if case["weighted"] else None
    model.fit(pd.DataFrame(FIXEST["data"]), sample_weight=weights, **arguments)
    assert model.n_singletons_ == len(FIXEST["data"]["y"]) - case["n"] > 0
    assert_allclose(model.coef_, case["coef"], rtol=1e-8)
    assert_allclose([model.r2_, model.adjusted_r2_, model.within_r2_], case["r2"], rtol=1e-8)
    assert_allclose(model.stderr_, case["stderr"][name], rtol=1e-7)
    assert_allclose(model.pvalues_, case["pvalue"][name], rtol=1e-5)


@pytest.mark.parametrize("cov_type", ["classical", "HC0", "HC1", "HC2", "HC3"])
def test_statistics_match_model_with_indicators(cov_type):
    frame = make_frame()
    absorbed = fit("y ~ x + poly(z, 2) + C(c):x | a + b", frame, "w", cov_type=cov_type)
    dense = fit("y ~ x + poly(z, 2) + C(c):x + C(a) + C(b)", frame, "w", cov_type=cov_type)
    columns = [list(dense.coef_names_).index(name) for name in absorbed.coef_names_]
    assert len(columns) == 6
    for name in ("coef_", "stderr_", "pvalues_"):
        assert_allclose(getattr(absorbed, name), getattr(dense, name)[columns], rtol=1e-8)
    for name in ("r2_", "adjusted_r2_", "loglik_", "aic_", "bic_", "residual_scale_"):
        assert_allclose(getattr(absorbed, name), getattr(dense, name), rtol=1e-10)


@pytest.mark.parametrize("cov_type", ["HC2", "HC3"])
def test_leverage_with_interaction_and_singletons_matches_indicators(cov_type):
    frame = pd.DataFrame(FIXEST["data"]).assign(cell=lambda x: 10 * x.state + x.year)
    absorbed = fit("y ~ x1 + x2 | worker + state:year", frame, "w", cov_type=cov_type)
    dense = fit("y ~ x1 + x2 + C(worker) + C(cell)", frame, "w", cov_type=cov_type)
    assert_allclose(absorbed.stderr_, dense.stderr_[:2], rtol=1e-8)


def make_disconnected_frame():
    return pd.DataFrame(
        {
            "a": [1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 5, 1, 3],
            "b": [1, 2, 1, 2, 3, 4, 3, 4, 5, 5, 6, 1, 4],
            "x": [1, 3, 2, 7, 4, 5, 9, 6, 2, 8, 3, 2, 8],
            "y": [2, 5, 1, 9, 7, 6, 14, 8, 3, 1, 4, 4, 11],
        }
    )


def test_recursive_singletons_and_two_components():
    frame = make_disconnected_frame()
    model = fit("y ~ x | a + b", frame)
    assert (model.n_singletons_, model.df_resid_) == (3, 3)
    assert_allclose([model.coef_[0], model.stderr_[0]], [1.533333, 0.103638], atol=5e-7)
    assert_allclose(model.predict(frame)[8:11], frame.y[8:11])
    new = pd.DataFrame({"a": [1, 1, 3], "b": [2, 3, 6], "x": 0.0})
    assert_array_equal(np.isnan(model.predict(new)), [False, True, False])
    with pytest.raises(ValueError, match=r"do not determine .* such as row 1"):
        model.score(new.assign(y=1.0))


@pytest.mark.parametrize("seed", range(10))
def test_prediction_is_nan_exactly_outside_the_row_space(seed):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(0, 14, 45), rng.integers(0, 6, 45)
    b = b if seed % 2 else b + 6 * (a % 2)
    c = a // 2 + b if seed % 3 else rng.integers(0, 12, 45)  # age, cohort and period
    frame = pd.DataFrame({"a": a, "b": b, "c": c, "x": rng.normal(size=45)})
    frame["y"] = frame.x + rng.normal(size=45)
    names = list("abc" if seed > 1 else "ab")
    model = fit(f"y ~ x | {' + '.join(names)}", frame)
    new = pd.DataFrame({name: rng.choice(frame[name], 400) for name in [*"abc", "x"]})
    both = pd.concat([frame, new])
    design = np.column_stack([both.x, create_indicators([both[x].to_numpy() for x in names])])
    train, test, inverse = design[:45], design[45:], np.linalg.pinv(design[:45], 1e-10)
    is_determined = np.abs(test @ inverse @ train - test).max(axis=1) < 1e-8
    expected = np.where(is_determined, test @ inverse @ frame.y.to_numpy(), np.nan)
    assert_allclose(model.predict(new), expected, atol=1e-7)


def test_column_that_a_chain_explains_is_aliased():
    i = np.arange(1200)
    frame = pd.DataFrame({"a": i // 4, "b": (i + 2) // 4, "x": np.sin(i) + i / 10})
    frame["z"] = np.sqrt(frame.a) + np.cos(frame.b)
    frame["y"] = 2 * frame.x + np.cos(3 * i) + frame.a
    with pytest.warns(DependentColumnsWarning, match="'z'"):
        model = fit("y ~ x + z | a + b", frame)
    assert_allclose(model.coef_, [1.99969442, 0], atol=5e-9)
    assert_array_equal(model.aliased_, [False, True])
    assert_array_equal(np.isnan(model.stderr_), [False, True])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("level_counts", [(25, 9, 4), (900, 700, 4)])
def test_combination_that_the_effects_explain_is_aliased(level_counts, dtype):
    frame = make_frame(n=6_000, level_counts=level_counts)
    frame["u"] = (np.sqrt(frame.a) + 30 * np.cos(frame.b) - 3 * frame.x).astype(dtype)
    with pytest.warns(DependentColumnsWarning, match="'x', 'u'"):
        model = fit("y ~ x + z + u | a + b", frame)
    expected = fit("y ~ x + z | a + b", frame)
    assert_allclose(model.coef_[1], expected.coef_[1], rtol=1e-5)
    assert_allclose(model.stderr_, [np.nan, expected.stderr_[1], np.nan], rtol=1e-5)


@pytest.mark.parametrize("level_counts", [(25, 9, 4), (900, 700, 4)])
def test_units_origins_and_large_effects_do_not_change_the_fit(level_counts):
    frame = make_frame(n=6_000, level_counts=level_counts)
    frame["x"] = np.round(frame.x * 64)
    expected = fit("y ~ x + z | a + b", frame)
    moved = frame.assign(x=frame.x + 1.7e12 + 1e5 * (frame.a - frame.b), z=frame.z * 1e-40)
    model = fit("y ~ x + z | a + b", moved)
    assert_allclose(model.coef_ * [1, 1e-40], expected.coef_, rtol=1e-8)
    assert_allclose(model.stderr_ * [1, 1e-40], expected.stderr_, rtol=1e-8)


def test_nearly_dependent_columns_keep_their_digits():
    frame = make_frame(n=3_000, level_counts=(400, 300, 4))
    frame["u"] = frame.x + 1e-6 * frame.z
    coef = fit("y ~ x + u | a + b", frame).coef_
    expected = fit("y ~ x + z | a + b", frame).coef_
    assert_allclose([coef.sum(), 1e-6 * coef[1]], expected, rtol=1e-7)


def test_several_targets_match_separate_fits():
    frame = make_frame(level_counts=(90, 9, 4)).assign(v=lambda x: x.y**2)
    model = LinearRegression(formula="y + v ~ x + z | a + b", cov_type="cluster")
    model.fit(frame, clusters="a")
    for target, name in enumerate("yv"):
        single = LinearRegression(formula=f"{name} ~ x + z | a + b", cov_type="cluster")
        single.fit(frame, clusters="a")
        for member in ("coef_", "stderr_", "r2_", "within_r2_"):
            assert_allclose(getattr(model, member)[target], getattr(single, member))
        assert_allclose(model.predict(frame)[:, target], single.predict(frame))
        estimates = model.fixed_effects_["b"].estimates[:, target]
        assert_allclose(estimates, single.fixed_effects_["b"].estimates)


def test_frequency_weights_equal_repeated_rows():
    frame = make_frame(level_counts=(120, 9, 4)).assign(w=lambda x: np.rint(x.w) - 1)
    parameters = {"formula": "y ~ x + z | a + b", "cov_type": "HC1"}
    model = LinearRegression(weight_type="frequency", **parameters).fit(frame, sample_weight="w")
    repeated = LinearRegression(**parameters).fit(frame.loc[frame.index.repeat(frame.w)])
    assert model.n_singletons_ == repeated.n_singletons_ > 0
    for name in ("coef_", "stderr_", "df_resid_", "adjusted_r2_", "aic_"):
        assert_allclose(getattr(model, name), getattr(repeated, name))


def test_fixed_effects_reproduce_predictions():
    frame = make_frame(n=600).assign(c=lambda x: x.c.map("pqrs".__getitem__))
    model = fit("y ~ x | b:c + a", frame, "w")
    effects = {name: dict(zip(*pair, strict=True)) for name, pair in model.fixed_effects_.items()}
    assert list(effects) == ["b:c", "a"]
    small = frame.a.map(effects["a"])
    large = [effects["b:c"][key] for key in zip(frame.b, frame.c, strict=True)]
    assert_allclose(model.predict(frame), model.coef_[0] * frame.x + small + large)
    assert model.intercept_ == 0
    assert abs(np.average(small, weights=frame.w)) < 1e-10


def test_model_without_other_terms_fits_group_means():
    frame = make_frame()
    model = fit("y ~ 1 | a", frame, cov_type="HC1")
    assert_allclose(model.predict(frame), frame.groupby("a").y.transform("mean"))
    assert_allclose(model.r2_, model.score(frame))
    assert "a (25" in str(model.summary())


def test_target_that_the_effects_explain_has_zero_slope():
    model = fit("y ~ x | a + b", make_frame().assign(y=lambda x: np.sqrt(x.a) + x.b))
    assert (model.coef_[0], model.r2_) == (0, 1)
    assert np.isnan(model.pvalues_[0])


def test_unseen_levels_follow_unknown():
    frame = make_frame(n=600).query("not (b == 1 and c == 1)")
    model = fit("y ~ x | a + b:c", frame)
    new = pd.DataFrame({"a": [3, 99, 3], "b": [2, 2, 1], "c": 1, "x": 0.0})
    with pytest.raises(ValueError, match="'a' has the level 99 at row 1"):
        model.predict(new)
    with pytest.raises(ValueError, match=r"'b:c' has the level \(1, 1\) at row 1"):
        model.predict(new.iloc[[0, 2]])
    predicted = model.set_params(unknown="mean").predict(new)
    assert_allclose(predicted[1], model.predict(frame.assign(b=2, c=1, x=0.0)).mean())
    assert_allclose(predicted[2], model.predict(frame.assign(a=3, x=0.0)).mean())
    with pytest.raises(ValueError, match="of type str"):
        model.predict(new.astype({"a": str}))


def test_missing_values_and_zero_weights_drop_rows():
    frame = make_frame().astype({"a": float})
    frame.loc[3, "a"] = frame.loc[7, "x"] = np.nan
    frame.loc[7, "b"], frame.loc[9, "w"] = 77, 0
    with pytest.raises(ValueError, match="'a' contains NaN or a missing value at row 3"):
        fit("y ~ x | a + b", frame)
    model = fit("y ~ x | a + b", frame, "w", missing="drop")
    expected = fit("y ~ x | a + b", frame.drop([3, 7, 9]), "w")
    assert_allclose([model.coef_, model.stderr_], [expected.coef_, expected.stderr_])
    assert_array_equal(np.flatnonzero(np.isnan(model.predict(frame))), [3, 7])
    with pytest.raises(ValueError, match="'a' contains NaN or a missing value at row 3"):
        expected.predict(frame.drop(7))


@pytest.mark.parametrize("row", [2, 9])
@pytest.mark.parametrize("column", ["x", "y"])
def test_non_finite_value_is_located_in_any_row(column, row):
    frame = make_disconnected_frame().astype(float)
    frame.loc[row, column] = np.inf
    with pytest.raises(ValueError, match=f"infinity at row {row}"):
        fit("y ~ x | a + b", frame)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize(
    "relabel",
    [
        lambda a: "id" + a.astype(str),
        lambda a: a.astype(str).astype("category"),
        lambda a: a * 10**15 + 7,
        lambda a: a / 7,
        lambda a: pd.to_datetime(a, unit="D"),
    ],
)
def test_label_types_and_libraries_give_one_fit(relabel, convert, tmp_path):
    frame = make_frame(n=2_400)
    expected = fit("y ~ x | a + b:c", frame)
    converted = convert(frame.assign(a=relabel(frame.a), c=relabel(frame.c)))
    model = fit("y ~ x | a + b:c", converted)
    assert_allclose(model.stderr_, expected.stderr_)
    fastreg.save(model, tmp_path / "model")
    for copy in (model, pickle.loads(pickle.dumps(model)), fastreg.load(tmp_path / "model")):
        assert_allclose(copy.predict(converted), expected.predict(frame))
        assert str(copy.summary()) == str(model.summary())


def test_clusters_with_the_name_of_an_absorbed_column_keep_their_values():
    frame = make_frame()
    model = LinearRegression(formula="y ~ x | a", cov_type="cluster")
    expected = model.fit(frame, clusters="b").stderr_
    assert_allclose(model.fit(frame, clusters=frame.b.rename("a")).stderr_, expected)


@pytest.mark.parametrize("text", ["ID7", "id7 ", "id7.", "NA", "-"])
def test_invalid_text_among_many_levels_raises(text):
    frame = make_frame(n=900).assign(a=[text, *(f"id{i % 300}" for i in range(899))])
    with pytest.raises(ValueError, match=repr(text)):
        fit("y ~ x | a", frame)


def test_two_spellings_of_a_level_raise():
    frame = make_frame().assign(c=lambda x: x.c.map(["north", "North", "east", "west"].__getitem__))
    with pytest.raises(ValueError, match="'North' and 'north'"):
        fit("y ~ x | c", frame)


def test_dask_prediction_matches_pandas():
    frame = make_frame()
    model, lazy = fit("y ~ x | a + b", frame), dd.from_pandas(frame, npartitions=3)
    assert_allclose(model.predict(lazy).compute(), model.predict(frame))
    assert_allclose(model.score(lazy), model.score(frame))


def test_cross_validation_matches_refits():
    frame, splitter = make_frame(level_counts=(70, 9, 4)), KFold(4)
    errors = []
    for train, test in splitter.split(frame):
        model, held_out = fit("y ~ x | a + b", frame.iloc[train], unknown="mean"), frame.iloc[test]
        errors.append(np.mean((held_out.y - model.predict(held_out)) ** 2))
    result = cross_val_error(LinearRegression(formula="y ~ x | a + b"), frame, cv=splitter)
    assert_allclose(result.mean, np.mean(errors))


def test_cross_validation_scores_disconnected_folds():
    frame = make_frame(n=300, level_counts=(100, 100, 4))
    result = cross_val_error(LinearRegression(formula="y ~ x | a + b"), frame, cv=5)
    assert np.isfinite(result.mean).all()


def test_reports_show_terms_and_singletons():
    frame = make_disconnected_frame()
    model = fit("y ~ x | a + b", frame)
    summary = model.summary()
    assert summary.fixed_effects == {"a": 4, "b": 4}
    assert summary.facts["Observations"] == 10
    assert summary.facts["Within R-squared"] == model.within_r2_
    assert "Rows dropped as singletons: 3." in summary.notes
    assert list(summary.to_frame().index) == ["x"]
    lines = str(compare_models({"pooled": fit("y ~ x", frame), "within": model})).splitlines()
    assert [line.split()[-2:] for line in lines if "Yes" in line] == [["No", "Yes"]] * 2


@pytest.mark.parametrize("weights", [None, "w"])
def test_influence_matches_indicator_regression(weights):
    frame = make_frame()
    frame = frame.assign(w=1.0 + np.arange(len(frame)) % 3)
    frame.loc[3, "a"] = 10_000
    model = LinearRegression(formula="y ~ x | a + b").fit(frame, sample_weight=weights)
    assert model.n_singletons_ == 1
    kept = frame.drop(index=3)
    dense = LinearRegression(formula="y ~ x + C(a) + C(b)").fit(kept, sample_weight=weights)
    actual = vars(model.influence(frame, sample_weight=weights))
    for name, expected in vars(dense.influence(kept, sample_weight=weights)).items():
        assert_allclose(actual[name], np.insert(expected, 3, np.nan), 1e-8, err_msg=name)


@pytest.mark.parametrize("batch_count", [0, 3])
def test_float32_integers_keep_small_variation_within_levels(rng, batch_count):
    a, step = rng.integers(0, 100, 900), rng.random(900) < 0.05
    frame = pd.DataFrame({"a": a, "x": 50_000.0 * a + step, "y": 2 * step + rng.normal(size=900)})
    expected, model = fit("y ~ x | a", frame), LinearRegression(formula="y ~ x | a")
    frame = frame.astype({"x": np.float32})
    if batch_count:
        model.fit_batches([frame[i::batch_count] for i in range(batch_count)])
    else:
        model.fit(frame)
    assert_allclose(model.coef_, expected.coef_, 1e-8)


def test_iteration_limit_warns():
    a, b = make_chain(700)
    frame = make_frame(n=len(a)).assign(a=a, b=b)
    with pytest.warns(ConvergenceWarning, match="did not converge in 3 iterations"):
        fit("y ~ x | a + b", frame, max_iter=3)


def test_unsupported_uses_raise():
    frame = make_frame()
    model = fit("y ~ x | a", frame)
    with pytest.raises(ValueError, match="predict_interval needs the covariance of the fixed"):
        model.predict_interval(frame)
    for other in (frame[:-5], frame.assign(y=frame["y"] + frame["b"])):
        with pytest.raises(ValueError, match="needs all the rows that the model was fitted on"):
            model.influence(other)
    with pytest.raises(ValueError, match="partial_fit"):
        model.partial_fit(frame)
    with pytest.raises(ValueError, match="solver='gd' does not support"):
        fit("y ~ x | a", frame, solver="gd")
    with pytest.raises(ValueError, match=r"each row is a singleton.* 240 in 'w'"):
        fit("y ~ x | w", frame)
    assert not hasattr(fit("y ~ x", frame), "fixed_effects_")
    large = make_frame(n=20_000, level_counts=(2_200, 2_100, 4))
    with pytest.raises(ValueError, match="HC2, HC3 and influence need each row's leverage"):
        fit("y ~ x | a + b", large, cov_type="HC3")
