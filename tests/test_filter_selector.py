import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn.feature_selection import f_classif, f_regression, mutual_info_regression
from sklearn.pipeline import make_pipeline

from fastreg import FilterSelector, LinearRegression, LogisticRegression
from fastreg._inference.univariate import UnivariateFits


def test_matches_scikit_learn_and_scipy(rng):
    X = rng.normal(size=(80, 13))
    y = X[:, :3] @ [1, -2, 0.5] + rng.normal(size=80)
    model = FilterSelector(2).fit(X, y)
    assert_allclose([model.scores_, model.pvalues_], f_regression(X, y), rtol=1e-10)
    by_r = FilterSelector(2, method="correlation").fit(X, y)
    assert_allclose([by_r.scores_, by_r.pvalues_], stats.pearsonr(X, y[:, None]), rtol=1e-10)
    assert by_r.ranking_[:2].tolist() == model.ranking_[:2].tolist() == [2, 1]


def test_weights_and_categories_match_weighted_least_squares(rng):
    formula = pytest.importorskip("statsmodels.formula.api")
    X = pd.DataFrame({"x": rng.normal(size=90), "g": rng.choice(list("abcd"), 90), "one": "a"})
    y, w = rng.normal(size=90) + (X.g == "b") - 0.3 * X.x, rng.uniform(0.1, 4, 90)
    fits = [formula.wls(f"y ~ {name}", X.assign(y=y), weights=w).fit() for name in "xg"]
    model = FilterSelector(1).fit(X, y, w)
    assert_allclose(model.scores_, [fit.fvalue for fit in fits] + [0])
    assert_allclose(model.pvalues_, [fit.f_pvalue for fit in fits] + [1])
    by_r = FilterSelector(method="correlation").fit(X, y, w)
    assert_allclose(by_r.scores_, [-(fits[0].rsquared ** 0.5), fits[1].rsquared ** 0.5, 0])


def test_a_level_left_only_in_dropped_rows_does_not_count(rng):
    X, y = pd.DataFrame({"g": ["a", "b", "c"] * 20 + ["d"]}), np.append(rng.normal(size=60), np.nan)
    model = FilterSelector(missing="drop").fit(X, y)
    assert_allclose([*model.scores_, *model.pvalues_], stats.f_oneway(*y[:60].reshape(20, 3).T))


def test_categorical_column_ranks_by_underflowing_p_value(rng):
    n = 20_000
    level, weak = rng.integers(200, size=n), rng.normal(size=n)
    X = pd.DataFrame({"weak": weak, "level": pd.Categorical(level)})
    model = FilterSelector(1).fit(X, weak + 2 * rng.normal(size=200)[level] + rng.normal(size=n))
    assert not model.pvalues_.any()
    assert model.scores_[0] > model.scores_[1]
    assert model.ranking_.tolist() == [2, 1]


def test_log_p_values():
    dfs = np.array([3, 1, 40, 300])
    fits = UnivariateFits(np.sqrt([0.01, 0.6, 0.6, 0.9]), dfs, 2000 - dfs)
    exact = [
        float(mpmath.log(mpmath.betainc((2000 - df) / 2, df / 2, 0, 1 - r * r, regularized=True)))
        for r, df in zip(fits.correlation.tolist(), fits.df.tolist(), strict=True)
    ]
    assert_allclose(fits.compute_log_p_values(fits.p_values), exact, rtol=1e-5)


def test_perfect_and_constant_columns():
    k = np.arange(20.0)
    X = np.c_[
        np.full(20, 0.1), np.cos(k), 1.7e9 + 60 * k, np.where(k % 2, 0.3, np.nextafter(0.3, 1))
    ]
    model = FilterSelector("all").fit(X, 5 + 0.5 * k)
    assert model.ranking_.tolist() == [3, 2, 1, 4]
    assert model.scores_[2] > 1e15
    assert model.scores_[[0, 3]].tolist() == [0, 0]
    assert model.pvalues_[[0, 3]].tolist() == [1, 1]
    assert model.support_.all()


def test_mutual_information_detects_nonlinear_relation(rng):
    X = rng.normal(size=(300, 4))
    y = X[:, 2] ** 2 + 0.1 * rng.normal(size=300)
    expected = mutual_info_regression(X, y, random_state=0)
    for given in X, sparse.csr_array(X), X + 1.7e9:
        model = FilterSelector(1, method="mutual_info").fit(given, y)
        assert_allclose(model.scores_, expected, atol=3e-3)
        assert model.get_support(indices=True).tolist() == [2]
    with pytest.raises(ValueError, match="cannot weight rows"):
        model.fit(X, y, np.arange(300.0))


def test_mutual_information_of_a_categorical_column(rng):
    level = rng.integers(4, size=300)
    y = np.array([0, 3, 1, 3])[level] + rng.normal(size=300)
    model = FilterSelector(method="mutual_info").fit(pd.DataFrame({"g": pd.Categorical(level)}), y)
    expected = mutual_info_regression(level[:, None], y, discrete_features=True, random_state=0)
    assert_allclose(model.scores_, expected, atol=3e-3)


CLASS_CONTAINERS = {
    "array": np.array,
    "list": list,
    "pandas": pd.Series,
    "integer categories": lambda y: pd.Series(
        np.unique(y, return_inverse=True)[1], dtype="category"
    ),
    "unused category": lambda y: pd.Categorical(y, ["other", "oak", "elm", "ash"]),
    "Polars": pl.Series,
    "Arrow dictionary": lambda y: pa.array(y).dictionary_encode(),
}


def create_class_data(rng):
    codes = rng.integers(0, 3, 90)
    X = (rng.normal(size=(90, 5)) + np.outer(codes == 1, [0, 2, 0, 1, 0])) * (
        rng.random((90, 5)) < 0.6
    )
    return X, np.array(["ash", "elm", "oak"])[codes]


@pytest.mark.parametrize("container", CLASS_CONTAINERS)
@pytest.mark.parametrize("storage", [np.array, sparse.csr_array, sparse.csc_array])
def test_class_labels_equal_f_classif(rng, container, storage):
    X, y = create_class_data(rng)
    stored = storage(X * [1, 1e-9, 1, 1e9, 1] + [1e6, 0, 0, 0, 0])
    model = FilterSelector(2).fit(stored, CLASS_CONTAINERS[container](y))
    assert_allclose([model.scores_, model.pvalues_], f_classif(X, y), rtol=1e-7)
    assert model.get_support(indices=True).tolist() == [1, 3]


def test_weighted_class_labels_equal_regression_on_indicators(rng):
    (X, y), weights = create_class_data(rng), rng.uniform(0.5, 2, 90)
    y = y.astype(object)
    y[:2], weights[0] = ["fir", None], 0
    model = FilterSelector(missing="drop").fit(X, y, weights)
    expected = LinearRegression().fit(pd.DataFrame({"y": y[2:]}), X[2:], weights[2:])
    assert_allclose([model.scores_, model.pvalues_], [expected.fvalue_, expected.f_pvalue_])
    with pytest.raises(ValueError, match="y contains NaN or a missing value at row 1"):
        FilterSelector().fit(X, y)


def test_categorical_column_against_class_labels_uses_pillai_trace(rng):
    _, y = create_class_data(rng)
    X = pd.DataFrame({"g": rng.choice(list("abcd"), 90), "constant": 0.1})
    table = pd.crosstab(X.g, y)
    trace = stats.chi2_contingency(table).statistic / 90
    expected = trace / (2 - trace) * 172 / 6
    model = FilterSelector().fit(X, y)
    assert_allclose(model.scores_, [expected, 0])
    assert_allclose(model.pvalues_, [stats.f.sf(expected, 6, 172), 1])
    cramer = stats.contingency.association(table.to_numpy())
    assert_allclose(FilterSelector(method="correlation").fit(X, y).scores_, [cramer, 0])


@pytest.mark.parametrize("method", ["f", "correlation", "mutual_info"])
def test_class_labels_pass_through_a_pipeline(rng, method):
    X, y = create_class_data(rng)
    y = np.where(y == "elm", "elm", "other")
    pipeline = make_pipeline(FilterSelector(1, method=method), LogisticRegression()).fit(X, y)
    assert pipeline[0].get_support(indices=True).tolist() == [1]
    assert set(pipeline.predict(X)) == {"elm", "other"}


def test_numbers_as_text_are_not_class_labels(rng):
    with pytest.raises(ValueError, match="look like numbers"):
        FilterSelector().fit(rng.normal(size=(9, 2)), pd.Series(["1.5", "2.5", "4"] * 3))
