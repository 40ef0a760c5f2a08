"""Fit 80 GB of generated rows, then some Parquet files, and print the time and peak memory.

Needs pyarrow and a Unix system.
"""

import resource
import sys
import tempfile
import time

import numpy as np

import fastreg

ROW_COUNT, COLUMN_COUNT, BATCH_SIZE = 200_000_000, 50, 100_000
TRUE_COEF = np.r_[np.arange(1.0, 6), np.zeros(COLUMN_COUNT - 5)]


def generate_batches(n_rows):
    rng = np.random.default_rng(0)
    for _ in range(n_rows // BATCH_SIZE):
        X = rng.random((BATCH_SIZE, COLUMN_COUNT))
        yield X, X[:, :5].dot(TRUE_COEF[:5]) + rng.standard_normal(BATCH_SIZE)


def fit_and_report(title, model, batches):
    read_seconds = 0.0

    def iter_timed_batches():
        nonlocal read_seconds
        resume_time = time.perf_counter()
        for batch in batches:
            read_seconds += time.perf_counter() - resume_time
            yield batch
            resume_time = time.perf_counter()

    start = time.perf_counter()
    model.fit_batches(iter_timed_batches())
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 1e6 if sys.platform == "darwin" else 1e6 / 1024
    print(
        f"{title}: {seconds:.1f} s, of which {read_seconds:.1f} s in the source; peak {peak:.0f} MB"
    )
    print(f"  largest error in a coefficient: {np.abs(model.coef_ - TRUE_COEF).max():.1e}")


def read_parquet(directory):
    import pyarrow.dataset

    for path in pyarrow.dataset.dataset(directory).files:
        table = pyarrow.parquet.read_table(path)
        yield table.drop_columns("y"), table["y"]


def write_parquet(directory, n_rows):
    import pyarrow.parquet

    for index, (X, y) in enumerate(generate_batches(n_rows)):
        table = pyarrow.table({f"x{j}": X[:, j] for j in range(COLUMN_COUNT)} | {"y": y})
        pyarrow.parquet.write_table(table, f"{directory}/{index}.parquet", use_dictionary=False)


fit_and_report(
    f"10-fold LassoCV, {ROW_COUNT:,} × {COLUMN_COUNT}",
    fastreg.LassoCV(cv=10),
    generate_batches(ROW_COUNT),
)
with tempfile.TemporaryDirectory() as directory:
    write_parquet(directory, 5_000_000)
    fit_and_report(
        "Least squares, 5,000,000 Parquet rows", fastreg.LinearRegression(), read_parquet(directory)
    )
