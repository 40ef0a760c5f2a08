"""Least squares on an array that two worker processes hold."""

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, wait

from benchmarks.comparison import Peer
from fastreg import LinearRegression


@pytest.fixture
def _two_workers():
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=0,  # spilling to disk would slow Dask's QR, which holds a second copy of X
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )
    with cluster, Client(cluster):
        yield


def compute_cross_products(X, y):
    return np.c_[X.T @ X, X.T @ y]


@pytest.mark.full_only  # its hot loop is that of least squares, which the gate has
@pytest.mark.usefixtures("_two_workers")
def test_fit(compare_timings):
    """Needs 17 GB of memory."""
    n, p, chunk = compare_timings.select_size(20_000_000, quick=2_000_000), 50, 250_000
    rng = da.random.default_rng(0)
    X = rng.random((n, p), chunks=(chunk, p)).persist()
    y = (X @ np.arange(p) + rng.standard_normal(n, chunks=chunk)).persist()
    wait([X, y])

    def run_numpy():
        blocks = da.map_blocks(
            compute_cross_products, X, y[:, None], chunks=(p, p + 1), dtype=float
        )
        sums = blocks.reshape(-1, p, p + 1).sum(axis=0).compute()
        return np.linalg.solve(sums[:, :p], sums[:, p])

    compare_timings(
        f"Dask, two workers, {n:,} × {p}",
        fastreg=lambda: LinearRegression(fit_intercept=False).fit(X, y).coef_,
        numpy=run_numpy,
        peers=[
            Peer(
                "Dask lstsq",
                "dask.array.linalg",
                lambda m: m.lstsq(X, y)[0].compute(),
                algorithm="QR",
            )
        ],
        targets={"peers": 5},
        work={"bytes": X.nbytes},
    )
