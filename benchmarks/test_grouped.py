"""A regression for each group. Every implementation returns the slopes, sorted by key."""

from functools import partial

import numpy as np
import pytest

from benchmarks import grouped_peers
from benchmarks.comparison import Peer
from fastreg import GroupedRegression


def fit_numpy_groups(X, y, groups):
    """``bincount`` of the raw products, and one batched solve."""
    columns = [None, *X.T, y]
    sums = np.empty((groups.max() + 1, len(columns), len(columns)))
    for j, left in enumerate(columns[:-1]):
        for k, right in enumerate(columns[j:], j):
            sums[:, j, k] = sums[:, k, j] = np.bincount(groups, left * right if j else right)
    if X.shape[1] > 1:
        return np.linalg.solve(sums[:, :-1, :-1], sums[:, :-1, -1:])[:, 1:, 0]
    (count, x_sum, y_sum), (_, squares, products), _ = sums.transpose(1, 2, 0)
    return ((count * products - x_sum * y_sum) / (count * squares - x_sum**2))[:, None]


def compare_fits(compare_timings, n, p, group_count, is_sorted, target):
    rng = np.random.default_rng(0)
    X, groups = rng.standard_normal((n, p)), np.arange(n) * group_count // n
    y = X.sum(axis=1) + rng.standard_normal(n)
    groups = groups if is_sorted else rng.permutation(groups)
    columns = {f"x{j}": X[:, j].copy() for j in range(p)} | {"y": y, "key": groups}
    functions = {}
    if group_count <= 1000:  # these two call a plugin for each group, which takes many seconds
        functions |= {"polars_ols": grouped_peers.fit_polars_ols}
        functions |= {"polars_ds": grouped_peers.fit_polars_ds}
    if p == 1:
        functions |= {"polars": grouped_peers.fit_polars, "duckdb": grouped_peers.fit_duckdb}
    peers = [
        Peer(module.replace("_", "-"), module, partial(function, columns))
        for module, function in functions.items()
    ]
    compare_timings(
        f"{n:,} × {p} in {group_count:,} {'sorted' if is_sorted else 'unsorted'} groups",
        fastreg=lambda: GroupedRegression().fit(X, y, groups=groups).coef_,
        numpy=lambda: fit_numpy_groups(X, y, groups),
        peers=peers,
        check=1e-6,
        targets={"NumPy": target} | ({"peers": target} if peers else {}),
        work={"bytes": X.nbytes},
    )


@pytest.mark.parametrize(("is_sorted", "target"), [(False, 5), (True, 15)])
def test_many_groups(compare_timings, is_sorted, target):
    n = compare_timings.select_size(5_000_000, quick=500_000)
    compare_fits(compare_timings, n, 5, n // 50, is_sorted, target)


@pytest.mark.full_only
@pytest.mark.parametrize("p", [1, 5])
def test_ten_groups(compare_timings, p):
    compare_fits(compare_timings, 5_000_000, p, 10, False, 2)


@pytest.mark.full_only
@pytest.mark.parametrize("p", [1, 2])
def test_groups_of_five_rows(compare_timings, p):
    compare_fits(compare_timings, 5_000_000, p, 1_000_000, False, 2)


def test_small_input(compare_timings):
    compare_fits(compare_timings, 2000, 5, 20, False, 2)
