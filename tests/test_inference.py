"""Least-squares inference against R, certified values, exact arithmetic and refits."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

from fastreg import LinearRegression, Moments

R = json.loads((Path(__file__).parent / "r" / "inference.json").read_text())
DATA = pd.DataFrame(R["data"])
MODELS = ["plain", "weighted", "no_intercept", "factor"]
COV_TYPES = ["classical", "HC0", "HC1", "HC2", "HC3", "cluster"]
ignore_aliasing = pytest.mark.filterwarnings("ignore:These columns are constant")


def fit_model(X, y, weights=None, cov_type="classical", clusters=None, **parameters):
    model = LinearRegression(cov_type=cov_type, **parameters)
    return model.fit(X, y, weights, clusters=clusters if cov_type == "cluster" else None)


def fit_like_r(name, cov_type="classical"):
    X = DATA[["a", "group", "b", "c"]] if name == "factor" else DATA[["a", "b", "c"]].to_numpy()
    weights = None if name == "plain" else DATA.w.to_numpy()
    model = fit_model(
        X, DATA.y, weights, cov_type, DATA.cluster, fit_intercept=name != "no_intercept"
    )
    return model, X, weights


def make_noisy_data(rng, n=300, p=4):
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.4)
    y = X.sum(axis=1) + rng.normal(size=n) * (1 + np.abs(X[:, 0]))
    return X, y, rng.uniform(0.5, 2, n), rng.integers(0, 30, n)


@pytest.mark.parametrize("name", MODELS)
def test_summary_equals_r(name):
    (model, _, _), r = fit_like_r(name), R[name]
    table = model.summary(level=0.9).to_frame()
    assert_allclose(table[["coef", "stderr", "t", "pvalue"]], r["table"], rtol=1e-10)
    assert_allclose(table[["lower", "upper"]], r["confint"], rtol=1e-10)
    slopes = table.loc[model.coef_names_]
    assert_allclose([model.stderr_, model.tvalues_, model.pvalues_], slopes.iloc[:, 1:4].T)
    assert_allclose(model.conf_int(0.9), slopes[["lower", "upper"]])
    assert model.intercept_stderr_ == (table.stderr.iloc[0] if model.fit_intercept else 0)
    for ours in ["r2", "adjusted_r2", "loglik", "aic", "bic"]:
        assert getattr(model, f"{ours}_") == pytest.approx(r[ours], rel=1e-11)
    assert model.residual_scale_ == pytest.approx(r["sigma"], rel=1e-11)
    assert_allclose([model.fvalue_, model.rank_, model.df_resid_], r["f"], rtol=1e-11)
    assert model.f_pvalue_ == pytest.approx(stats.f.sf(*r["f"]), rel=1e-9)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("name", MODELS)
def test_covariances_equal_r(name, cov_type):
    model, _, _ = fit_like_r(name, cov_type)
    cov, p = np.array(R[name]["cov"][cov_type]), len(model.coef_)
    assert_allclose(model.covariance(intercept=model.fit_intercept), cov, rtol=1e-9)
    assert_allclose(model.cov_, cov[-p:, -p:], rtol=1e-9)
    wald = model.coef_ @ np.linalg.solve(cov[-p:, -p:], model.coef_) / p
    df = DATA.cluster.nunique() - 1 if cov_type == "cluster" else model.df_resid_
    assert model.fvalue_ == pytest.approx(wald, rel=1e-9)
    assert_allclose(model.pvalues_, 2 * stats.t.sf(np.abs(model.tvalues_), df))


@pytest.mark.parametrize("name", MODELS)
def test_intervals_and_influence_equal_r(name):
    model, X, weights = fit_like_r(name)
    for kind in ["prediction", "confidence"]:
        new = None if weights is None else weights[:5]
        ends = model.predict_interval(X[:5], level=0.9, kind=kind, sample_weight=new)
        assert_allclose(ends, R[name][kind], rtol=1e-10)
    influence = model.influence(X, DATA.y, weights)
    for field in ["leverage", "standardized_residuals", "studentized_residuals", "cooks_distance"]:
        assert_allclose(getattr(influence, field), R[name][field], rtol=1e-9)


def test_loo_residuals_equal_refits(rng):
    X, y, w, _ = make_noisy_data(rng, 25)
    refits = [
        fit_model(*(np.delete(a, i, 0) for a in (X, y, w))).predict(X[[i]])[0] for i in range(25)
    ]
    assert_allclose(fit_model(X, y, w).influence(X, y, w).loo_residuals, y - refits)


@pytest.mark.parametrize(
    "name",
    ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
    + [f"Wampler{i}" for i in range(1, 6)],
)
def test_nist_standard_errors(reference, name):
    certified = json.loads((reference / "nist" / "certified.json").read_text())[name]
    table = np.loadtxt(reference / "nist" / f"{name}.csv", delimiter=",", skiprows=1)
    y, X = table[:, 0], table[:, 1:]
    X = X if name == "Longley" else X ** np.arange(1, certified["degree"] + 1)
    model = fit_model(X, y, fit_intercept=certified["intercept"])
    close = {"rtol": 1e-7 if name == "Filip" else 1e-11}
    close["atol"] = 0 if certified["residual_sd"] else 1e-9
    assert_allclose(model.summary().to_frame().stderr, certified["stderr"], **close)
    assert_allclose(model.residual_scale_, certified["residual_sd"], **close)
    assert_allclose(model.r2_, certified["r2"], **close)


def test_esl_table_3_2(reference):
    published = json.loads((reference / "esl" / "published.json").read_text())["table_3_2"]
    data = pd.read_csv(reference / "esl" / "prostate.csv")
    X, is_training = data.iloc[:, :8], data.train == "T"
    X = (X - X.mean()) / X.std()
    table = fit_model(X[is_training], data.lpsa[is_training]).summary().to_frame().round(2)
    for ours, theirs in [("coef", "coef"), ("stderr", "stderr"), ("t", "z")]:
        assert_allclose(table[ours], published["published"][theirs], atol=1e-12)


def test_zero_weights_are_dropped_rows():
    X, y, w = np.arange(8.0)[:, None], [1, 3, 2, 5, 4, 7, 50, -9], [1] * 6 + [0] * 2
    model = fit_model(X, y, w)
    assert_allclose([model.intercept_stderr_, *model.stderr_], [0.7943965, 0.2623805], rtol=1e-6)
    assert_allclose([model.df_resid_, model.loglik_, model.aic_], [4, -7.856082, 21.712163], 1e-7)
    leverage = model.influence(X, y, w).leverage
    assert np.isnan(leverage[6:]).all()
    assert leverage[:6].sum() == pytest.approx(2)


def compute_closed_form(X, y, w, cov_type, clusters):
    """The covariance with the intercept first, and the leverages."""
    Z = np.c_[np.ones(len(X)), X] * np.sqrt(w)[:, None]
    (n, k), inverse = Z.shape, np.linalg.pinv(Z)
    e = y * np.sqrt(w) - Z @ (inverse @ (y * np.sqrt(w)))
    h = np.einsum("ij,ji->i", Z, inverse)
    if cov_type == "cluster":
        sums = pd.DataFrame((inverse * e).T).groupby(clusters).sum().to_numpy()
        return sums.T @ sums * len(sums) / (len(sums) - 1) * (n - 1) / (n - k), h
    variances = {"classical": e @ e / (n - k), "HC0": e**2, "HC3": (e / (1 - h)) ** 2}[cov_type]
    return inverse * variances @ inverse.T, h


STORAGES = {
    "C": np.array,
    "Fortran": np.asfortranarray,
    "float32": np.float32,
    "reversed": lambda X: X[::-1].copy()[::-1],
    "CSR": sparse.csr_array,
    "CSC": sparse.csc_matrix,
    "frame": pd.DataFrame,
}


@pytest.mark.parametrize("cov_type", ["classical", "HC0", "HC3", "cluster"])
@pytest.mark.parametrize(
    ("storage", "n", "p"),
    [(name, 203, 9) for name in STORAGES] + [("C", 70_001, 14), ("CSR", 70_001, 6), ("C", 50, 1)],
)
def test_every_storage_equals_closed_form(rng, storage, n, p, cov_type):
    X, y, w, clusters = make_noisy_data(rng, n, p)
    X[:, -1] += 30
    X = X.astype(np.float32).astype(float)
    stored = STORAGES[storage](X)
    model = fit_model(stored, y, w, cov_type, clusters * 0.5, n_jobs=2)
    cov, leverage = compute_closed_form(X, y, w, cov_type, clusters)
    assert_allclose(model.covariance(intercept=True), cov, rtol=1e-7)
    assert_allclose(model.influence(stored, y, w).leverage, leverage, rtol=1e-9)
    Z, df = np.c_[np.ones(n), X], len(set(clusters)) - 1 if cov_type == "cluster" else n - p - 1
    width = 2 * stats.t.ppf(0.975, df) * np.sqrt(np.einsum("ij,ij->i", Z @ cov, Z))
    assert_allclose(np.diff(model.predict_interval(stored, kind="confidence"))[:, 0], width, 1e-7)


@pytest.mark.parametrize("cov_type", ["classical", "HC3"])
def test_sparse_columns_with_timestamp_column(rng, cov_type):
    X = rng.normal(size=(900, 60)) * (rng.random((900, 60)) < 0.05)
    X[:, 7], y, w = rng.integers(0, 99, 900), rng.normal(size=900), rng.uniform(0.5, 2, 900)
    stored = sparse.csr_array(X + 1.7e9 * (np.arange(60) == 7))
    model, (cov, leverage) = (
        fit_model(stored, y, w, cov_type),
        compute_closed_form(X, y, w, cov_type, None),
    )
    assert_allclose(model.stderr_**2, cov.diagonal()[1:], rtol=1e-9)
    assert_allclose(model.influence(stored, y, w).leverage, leverage, rtol=1e-9)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("storage", ["C", "CSR"])
def test_inference_is_invariant_to_origin_units_and_conditioning(rng, storage, cov_type):
    _, y, w, clusters = make_noisy_data(rng)
    X = rng.integers(0, 50, (300, 3)) * (rng.random((300, 3)) < 0.3) * 1.0
    change = np.array([[2.0**30, 0, 0], [0, 1, 1], [0, 0, 2.0**-20]])
    moved = STORAGES[storage](X @ change + [0, 1.7e9, 0])
    plain, model = (fit_model(Z, y, w, cov_type, clusters) for Z in (X, moved))
    back = np.linalg.inv(change)
    assert_allclose(model.cov_, back @ plain.cov_ @ back.T, rtol=1e-6)
    assert model.fvalue_ == pytest.approx(plain.fvalue_, rel=1e-5)
    assert_allclose(model.influence(moved, y, w).leverage, plain.influence(X, y, w).leverage, 1e-6)


@pytest.mark.parametrize("cov_type", COV_TYPES)
def test_several_targets_equal_separate_fits(rng, cov_type):
    X, y, w, clusters = make_noisy_data(rng)
    Y = np.c_[y, 100 * rng.normal(size=len(y))]
    both, second = (fit_model(X, target, w, cov_type, clusters) for target in (Y, Y[:, 1]))
    for name in ["stderr", "intercept_stderr", "pvalues", "cov", "r2", "fvalue", "aic", "bic"]:
        assert_allclose(getattr(both, f"{name}_")[1], getattr(second, f"{name}_"))
    assert_allclose(both.conf_int()[1], second.conf_int())
    intervals = [model.predict_interval(X, sample_weight=2) for model in (both, second)]
    assert_allclose(intervals[0][:, 1], intervals[1])
    distances = both.influence(X, Y, w).cooks_distance, second.influence(X, Y[:, 1], w)
    assert_allclose(distances[0][:, 1], distances[1].cooks_distance)
    assert_allclose(both.summary().to_frame().loc["y1"], second.summary().to_frame())


@ignore_aliasing
@pytest.mark.parametrize("cov_type", ["classical", "HC3", "cluster"])
@pytest.mark.parametrize("storage", ["C", "CSR", "float32"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_aliased_columns_do_not_affect_other_standard_errors(rng, cov_type, storage, fit_intercept):
    X, y, w, clusters = make_noisy_data(rng, p=3)
    X = X.astype(np.float32).astype(float)
    wide, store = np.c_[X[:, 0] / 3 - X[:, 2], X, np.zeros(len(X))], STORAGES[storage]
    model, plain = (
        fit_model(store(Z), y, w, cov_type, clusters, fit_intercept=fit_intercept)
        for Z in (wide, X)
    )
    assert np.isnan(model.stderr_).tolist() == [True, True, False, True, True]
    assert model.stderr_[2] == pytest.approx(plain.stderr_[1], rel=1e-5)
    for name in ["intercept_stderr_", "df_resid_", "r2_", "fvalue_", "aic_"]:
        assert getattr(model, name) == pytest.approx(getattr(plain, name), rel=1e-5)
    wide[0, 0] += 0.01
    wide[1, 4] = 1e-9
    ends = model.predict_interval(store(wide), sample_weight=w)
    assert np.isnan(ends[:2]).all()
    assert_allclose(ends[2:], plain.predict_interval(X, sample_weight=w)[2:], atol=1e-5)


@ignore_aliasing
def test_intercept_is_undetermined_only_if_it_is_part_of_a_dependence(rng):
    t = 1.7e9 + rng.uniform(0, 1e5, 50)
    y, dummies = rng.normal(size=50), np.eye(4)[np.arange(50) % 4]
    assert np.isnan(fit_model(dummies, y).intercept_stderr_)
    assert np.isfinite(fit_model(dummies, y).predict_interval(dummies)).all()
    hours, seconds = fit_model(np.c_[t, t / 3600], y), fit_model(t[:, None], y)
    assert hours.intercept_stderr_ == pytest.approx(seconds.intercept_stderr_)
    later = t[:, None] + 1e8
    assert_allclose(hours.predict_interval(later / [1, 3600]), seconds.predict_interval(later))


@ignore_aliasing
@pytest.mark.parametrize("cov_type", ["classical", "HC3", "cluster"])
@pytest.mark.parametrize("n", [2, 4])
def test_no_residual_degrees_of_freedom(rng, cov_type, n):
    X, y = rng.normal(size=(n, 3)), rng.normal(size=n)
    model = fit_model(X, y, None, cov_type, np.arange(n))
    assert (model.df_resid_, model.loglik_) == (0, np.inf)
    assert np.isnan([*model.stderr_, model.fvalue_, *model.predict_interval(X).flat]).all()
    assert np.isnan(model.influence(X, y).cooks_distance).all()
    assert "no residual degrees of freedom" in str(model.summary())


@ignore_aliasing
@pytest.mark.parametrize("cov_type", ["classical", "HC2"])
def test_constant_targets_and_columns(rng, cov_type):
    X, y, _, _ = make_noisy_data(rng)
    exact = fit_model(X, np.full(len(X), 2.0), None, cov_type)
    assert_allclose(exact.predict_interval(X), 2)
    assert "nan" in str(exact.summary())
    mean_only = fit_model(np.zeros((len(y), 1)), y, None, cov_type)
    assert mean_only.intercept_stderr_ == pytest.approx(stats.sem(y))
    nothing = fit_model(np.zeros((len(y), 1)), y, None, cov_type, fit_intercept=False)
    assert np.isnan(nothing.summary().to_frame().stderr).all()


def test_hc3_is_finite_with_leverage_one_row(rng):
    X, y, _, _ = make_noisy_data(rng)
    marked = np.c_[X, np.arange(len(X)) == 0]
    assert_allclose(
        fit_model(marked, y, None, "HC3").stderr_[:4], fit_model(X[1:], y[1:], None, "HC3").stderr_
    )


def test_fewer_clusters_than_coefficients_give_no_f_test(rng):
    X, y, _, clusters = make_noisy_data(rng)
    model = fit_model(X, y, None, "cluster", clusters % 3)
    assert np.isnan(model.fvalue_)
    assert np.isfinite(model.stderr_).all()


def test_influence_keeps_positions_of_dropped_rows(rng):
    X, y, w, clusters = make_noisy_data(rng)
    X[3, 1], labels = np.nan, clusters.astype(str).astype(object)
    labels[5], kept = None, np.delete(np.arange(len(y)), [3, 5])
    model = fit_model(X, y, w, "cluster", labels, missing="drop")
    assert_allclose(
        model.cov_, fit_model(X[kept], y[kept], w[kept], "cluster", clusters[kept]).cov_
    )
    assert np.flatnonzero(np.isnan(model.predict_interval(X, sample_weight=w)[:, 0])) == [3]
    assert np.flatnonzero(np.isnan(model.influence(X, y, w).leverage)) == [3]
    assert "missing values: 2" in str(model.summary())


@pytest.mark.parametrize("cov_type", COV_TYPES)
def test_batches_equal_one_fit(rng, cov_type):
    X, y, w, clusters = make_noisy_data(rng)
    w[:20], labels = 0, np.char.add("firm ", clusters.astype(str))
    parts = (X, y, w, labels) if cov_type == "cluster" else (X, y, w)
    batches = list(zip(*(np.split(a, [0, 10, 30, 30, 31, 200]) for a in parts), strict=True))
    streamed = LinearRegression(cov_type=cov_type).fit_batches(batches)
    whole = fit_model(X, y, w, cov_type, clusters)
    assert_allclose(streamed.summary().to_frame(), whole.summary().to_frame())
    assert streamed.summary().facts == pytest.approx(whole.summary().facts)


def test_robust_covariance_raises_for_single_pass_source(rng):
    X, y, _, _ = make_noisy_data(rng)

    class Source:
        def __init__(self, *passes):
            self.passes = iter(passes)

        def __iter__(self):
            return iter(next(self.passes))

    model = LinearRegression(cov_type="HC1")
    with pytest.raises(TypeError, match="a generator can be read only once"):
        model.fit_batches(batch for batch in [(X, y)])
    with pytest.raises(ValueError, match="0 rows, not 300"):
        model.fit_batches(Source([(X, y)], []))
    with pytest.raises(ValueError, match="another y"):
        model.fit_batches(Source([(X, y)], [(X, y + 1)]))
    with pytest.raises(ValueError, match="Use fit or fit_batches"):
        model.partial_fit(X, y)
    with pytest.raises(ValueError, match="Use fit or fit_batches"):
        model.fit_moments(Moments.from_data(X, y))
    assert not hasattr(model, "coef_")


def test_inference_follows_the_latest_fit_and_keeps_no_rows(rng):
    X, y, _, clusters = make_noisy_data(rng, 20_000)
    model = fit_model(X[:100], y[:100])
    assert model.df_resid_ == 95
    assert_allclose(model.partial_fit(X[100:], y[100:]).stderr_, fit_model(X, y).stderr_)
    robust = fit_model(X, y, None, "cluster", clusters)
    robust.influence(X, y)
    assert len(pickle.dumps(robust)) < 5000
    assert str(pickle.loads(pickle.dumps(robust)).summary()) == str(robust.summary())


def test_errors_name_their_causes(rng):
    X, y, w, clusters = make_noisy_data(rng)
    model, holed = fit_model(X, y, w), X.copy()
    holed[7, 2] = np.nan
    failures = {
        "not fitted": lambda: LinearRegression().summary(),
        "positive=True": lambda: fit_model(X, y, positive=True).stderr_,
        "needs each row's label": lambda: fit_model(X, y, None, "cluster"),
        "needs cov_type='cluster'": lambda: LinearRegression().fit(X, y, clusters=clusters),
        "one label": lambda: fit_model(X, y, None, "cluster", 0 * clusters),
        "clusters has 3": lambda: fit_model(X, y, None, "cluster", [1, 2, 3]),
        "cov_type must be": lambda: fit_model(X, y, None, "hc3"),
        "level must be": lambda: model.conf_int(95),
        "kind must be": lambda: model.predict_interval(X, kind="mean"),
        "new rows' sample_weight": lambda: model.predict_interval(X),
        "negative": lambda: model.predict_interval(X, sample_weight=-w),
        "influence needs sample_weight": lambda: model.influence(X, y),
        "has a leverage of": lambda: model.influence(100 * X, y, w),
        "row 7, column 2": lambda: model.influence(holed, y, w),
        "NaN": lambda: model.predict_interval(holed, kind="confidence"),
    }
    for message, failure in failures.items():
        with pytest.raises(ValueError, match=message):
            failure()
    assert not hasattr(fit_model(X, y, positive=True), "stderr_")


def test_summary_escapes_names(rng):
    X = pd.DataFrame({"<b>&": rng.normal(size=9), "two\nlines": list("ab<") * 3})
    summary = fit_model(X, rng.normal(size=9)).summary()
    assert "&lt;b&gt;&amp;" in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()
    assert repr("two\nlines[a]") in str(summary)


@pytest.mark.parametrize("absent", [None, np.nan, pd.NA])
def test_missing_cluster_label_is_named(rng, absent):
    labels = np.array(["a", "b", absent, "c"] * 5, dtype=object)
    with pytest.raises(ValueError, match="clusters contains NaN or a missing value at row 2"):
        LinearRegression(cov_type="cluster").fit(
            rng.random((20, 2)), rng.random(20), clusters=labels
        )
