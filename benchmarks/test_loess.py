from functools import cache

import numpy as np
import pytest

from benchmarks.comparison import Peer
from fastreg import Loess, lowess

EXACT = 1e-8
INTERPOLATION = "interpolates between fits, with no error bound"
DIRECT = "one solve per point"


def make_curve_data(n, spacing="uniform"):
    rng = np.random.default_rng(0)
    x = {
        "uniform": lambda: rng.uniform(0, 10, n),
        "skewed": lambda: rng.lognormal(0, 1, n),
        "tied": lambda: rng.integers(0, 1000, n) / 100,
        "normal": lambda: rng.normal(0, 2, n),
        "tightly clustered": lambda: rng.integers(0, 5, n) + rng.normal(0, 1e-4, n),
    }[spacing]()
    return x, np.sin(x) + 0.3 * rng.normal(size=n)


def make_surface_data(n, p=2, spacing="uniform"):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n, p)) if spacing == "uniform" else rng.normal(0, 0.3, (n, p))
    return X, np.sin(6 * X[:, 0]) * np.cos(4 * X[:, 1]) + 0.3 * rng.normal(size=n)


def compute_numpy_loess(X, y, span, degree, *, query_rows=slice(None), weights=1.0, bandwidth=None):
    """A solve for each of the rows ``query_rows``. A bandwidth is the Gaussian kernel's."""
    if X.shape[1] > 1:
        trim = int(np.ceil(0.1 * len(X)))
        X = X / np.sort(X, axis=0)[trim:-trim].std(axis=0, ddof=1)
    columns, count, fits = X.T.copy(), int(span * len(X) + 1e-5), []
    weights = np.broadcast_to(weights, len(X))
    for query in X[query_rows]:
        offsets = columns - query[:, None]
        squares = np.einsum("ji,ji->i", offsets, offsets)
        if bandwidth:
            neighbors, kernel = slice(None), np.exp(squares / (-2 * bandwidth**2))
        else:
            neighbors = np.argpartition(squares, count - 1)[:count]
            u = squares[neighbors] / squares[neighbors[-1]]
            kernel = 1 - u * np.sqrt(u)
            kernel *= kernel * kernel
        terms = [np.ones(len(kernel)), *offsets[:, neighbors]]
        if degree == 2:
            terms += [a * b for i, a in enumerate(terms[1:]) for b in terms[1 + i :]]
        design = np.array(terms)
        weighted = design * (kernel * weights[neighbors])
        fits.append(np.linalg.solve(weighted @ design.T, weighted @ y[neighbors])[0])
    return np.array(fits)


def compute_numpy_lowess(x, y, span):
    weights = 1.0
    for _ in range(4):
        fitted = compute_numpy_loess(x[:, None], y, span, 1, weights=weights)
        absolute_residuals = np.abs(y - fitted)
        weights = (
            np.maximum(1 - (absolute_residuals / (6 * np.median(absolute_residuals))) ** 2, 0) ** 2
        )
    return fitted


def create_fastlowess_peer(x, y, delta):
    settings = {"scaling_method": "mar", "boundary_policy": "noboundary", "delta": delta}
    settings["parallel"] = len(x) > 100
    return Peer(
        "fastlowess, exact" if delta == 0 else "fastlowess, approximate",
        "fastlowess",
        lambda m: m.Lowess(0.3, iterations=3, **settings).fit(x, y).y,
        check=1e-3 if delta == 0 else 0.03,
        algorithm=DIRECT if delta == 0 else INTERPOLATION,
    )


def create_fastloess_peer(X, y, span, mode):
    settings = {"iterations": 0, "degree": "quadratic", "boundary_policy": "noboundary"}
    return Peer(
        "fastloess, exact" if mode == "direct" else "fastloess, approximate",
        "fastloess",
        lambda m: (
            m.Loess(span, dimensions=X.shape[1], surface_mode=mode, **settings).fit(X.ravel(), y).y
        ),
        # Its interpolation error is 30% to 130% of the largest fitted value.
        is_checked=mode == "direct",
        algorithm=DIRECT if mode == "direct" else INTERPOLATION,
    )


def create_scikit_misc_peer(X, y, span):
    def fit(module):
        model = module.loess(X, y, span=span, trace_hat="approximate")
        model.fit()
        return np.array(model.outputs.fitted_values)

    return Peer(
        "scikit-misc, approximate",
        "skmisc.loess",
        fit,
        check=0.01 if X.shape[1] == 1 else 0.1,
        algorithm=INTERPOLATION,
    )


@pytest.mark.full_only
@pytest.mark.parametrize(
    ("n", "is_exact", "target"),
    [(50, False, None), (1_000, False, 2), (20_000, True, 200), (1_000_000, False, 2)],
)
def test_lowess(compare_timings, n, is_exact, target):
    x, y = make_curve_data(n)
    delta = 0.0 if is_exact else 0.01 * np.ptp(x)
    statsmodels = Peer(
        "statsmodels, approximate",
        "statsmodels.nonparametric.smoothers_lowess",
        lambda m: m.lowess(y, x, 0.3, 3, delta, return_sorted=False),
        check=0.01,
        algorithm=INTERPOLATION,
    )
    compare_timings(
        f"lowess, 3 robust passes, {n:,} points",
        fastreg=lambda: lowess(x, y, 0.3),
        numpy=(lambda: compute_numpy_lowess(x, y, 0.3)) if n <= 1000 else None,
        numpy_algorithm=DIRECT,
        peers=[create_fastlowess_peer(x, y, delta), *([] if is_exact else [statsmodels])],
        check=EXACT,
        targets={"peers": target} if target else {},
        work={"rows": n},
    )


def test_quadratic(compare_timings):
    """In the quick form, here and below, NumPy solves at a few of the points that fastreg fits."""
    n = compare_timings.select_size(1_000_000, quick=100_000)
    x, y = make_curve_data(n)
    order, query_rows = (
        compare_timings.select_size(slice(None), quick=np.argsort(x)),
        slice(None, None, n // 20),
    )
    X, y = x[order, None], y[order]
    returned_rows = compare_timings.select_size(slice(None), quick=query_rows)
    compare_timings(
        f"loess, degree 2, {n:,} points",
        fastreg=lambda: Loess(0.3).fit(X, y).fitted_values_[returned_rows],
        numpy=(lambda: compute_numpy_loess(X, y, 0.3, 2, query_rows=query_rows))
        if compare_timings.is_quick
        else None,
        numpy_algorithm=DIRECT,
        peers=[]
        if compare_timings.is_quick
        else [
            create_fastloess_peer(X, y, 0.3, "interpolation"),
            create_scikit_misc_peer(X, y, 0.3),
        ],
        check=EXACT,
        targets={} if compare_timings.is_quick else {"peers": 4},
        work={"rows": n},
    )


@pytest.mark.full_only
@pytest.mark.parametrize("spacing", ["skewed", "tied", "normal", "tightly clustered"])
def test_uneven(compare_timings, spacing):
    n = 1_000_000
    (x, y), (even_x, even_y) = make_curve_data(n, spacing), make_curve_data(n)
    compare_timings(
        f"lowess, {n:,} points, {spacing} x",
        fastreg=lambda: lowess(x, y, 0.3),
        numpy=None,
        references={"uniform x": lambda: lowess(even_x, even_y, 0.3)},
        targets={"uniform x": 1 / 3} if spacing in ("skewed", "tied") else {},
        work={"rows": n},
    )


@pytest.mark.full_only
def test_band(compare_timings):
    n = 1_000_000
    x, y = make_curve_data(n)
    X = x[:, None]
    compare_timings(
        f"loess fit and confidence band, {n:,} points",
        fastreg=lambda: Loess(0.3).fit(X, y).predict_interval(X, kind="confidence"),
        numpy=None,
        references={"plain fit": lambda: Loess(0.3).fit(X, y)},
        targets={"plain fit": 1 / 5},
        work={"rows": n},
    )


@pytest.mark.full_only
def test_gaussian(compare_timings):
    n = 10_000
    x, y = make_curve_data(n)
    X = x[:, None]
    model = Loess(degree=1, kernel="gaussian", bandwidth=0.3)
    statsmodels = Peer(
        "statsmodels",
        "statsmodels.nonparametric.kernel_regression",
        lambda m: m.KernelReg(y, X, "c", bw=[0.3], rng=0).fit()[0],
        algorithm=DIRECT,
    )
    compare_timings(
        f"local linear, Gaussian kernel, {n:,} points",
        fastreg=lambda: model.fit(X, y).fitted_values_,
        numpy=lambda: compute_numpy_loess(X, y, 1, 1, bandwidth=0.3),
        numpy_algorithm=DIRECT,
        peers=[statsmodels],
        check=EXACT,
        targets={"peers": 200},
        work={"rows": n},
    )


def test_surface_direct(compare_timings):
    n = compare_timings.select_size(10_000, quick=5_000)
    X, y = make_surface_data(n)
    query_rows = compare_timings.select_size(slice(None), quick=slice(None, None, 20))
    compare_timings(
        f"loess, 2 predictors, exact, {n:,} points",
        fastreg=lambda: Loess(0.2, surface="direct").fit(X, y).fitted_values_[query_rows],
        numpy=lambda: compute_numpy_loess(X, y, 0.2, 2, query_rows=query_rows),
        numpy_algorithm=DIRECT,
        peers=[] if compare_timings.is_quick else [create_fastloess_peer(X, y, 0.2, "direct")],
        check=EXACT,
        targets={} if compare_timings.is_quick else {"peers": 5},
        work={"rows": n},
    )


def test_surface_interpolated(compare_timings):
    n = compare_timings.select_size(200_000, quick=50_000)
    X, y = make_surface_data(n)
    query_rows = compare_timings.select_size(slice(None), quick=slice(None, None, n // 40))
    compare_timings(
        f"loess, 2 predictors, within 0.001 sd, {n:,} points",
        fastreg=lambda: Loess(0.2).fit(X, y).fitted_values_[query_rows],
        numpy=(lambda: compute_numpy_loess(X, y, 0.2, 2, query_rows=query_rows))
        if compare_timings.is_quick
        else None,
        numpy_algorithm=DIRECT,
        peers=[]
        if compare_timings.is_quick
        else [
            create_fastloess_peer(X, y, 0.2, "interpolation"),
            create_scikit_misc_peer(X, y, 0.2),
        ],
        check=lambda ours, theirs: np.abs(ours - theirs).max() <= 1e-3 * y.std(),
        targets={} if compare_timings.is_quick else {"peers": 2},
        work={"rows": n},
    )


@pytest.mark.full_only
@pytest.mark.parametrize(("n", "p"), [(200_000, 2), (30_000, 3)])
def test_surface_of_normal_predictors(compare_timings, n, p):
    X, y = make_surface_data(n, p, "normal")
    compare_timings(
        f"loess, {p} normal predictors, within 0.001 sd, {n:,} points",
        fastreg=lambda: Loess(0.2).fit(X, y).fitted_values_,
        numpy=None,
        peers=[create_fastloess_peer(X, y, 0.2, "interpolation")],
        work={"rows": n},
    )


@pytest.mark.full_only
@pytest.mark.parametrize("n", [2_000, 300_000])
def test_few_predictions(compare_timings, n):
    x, y = make_curve_data(n)
    X, grid = x[:, None], np.linspace(1, 9, 100)[:, None]
    model = Loess(0.3).fit(X, y)

    @cache
    def fitted(module):
        theirs = module.loess(X, y, span=0.3, trace_hat="approximate")
        theirs.fit()
        return theirs

    def predict(module):
        return np.array(fitted(module).predict(grid).values)

    compare_timings(
        f"loess, 100 predictions from {n:,} points",
        fastreg=lambda: model.predict(grid),
        numpy=None,
        peers=[
            Peer(
                "scikit-misc, approximate",
                "skmisc.loess",
                predict,
                check=0.01,
                algorithm=INTERPOLATION,
            )
        ],
    )
