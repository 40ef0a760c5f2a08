"""A frame for the tests of estimators with a formula, and the containers that can hold it."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

CONTAINERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3),
}


def create_frame(row_count=120, seed=0):
    """``y`` is a count, ``label`` has two classes, and no formula uses ``identifier``."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "a": rng.uniform(1, 5, row_count),
            "b": rng.normal(size=row_count),
            "c": rng.normal(size=row_count),
            "g": rng.choice(list("pqr"), row_count),
            "weight": rng.uniform(0.5, 2, row_count),
            "identifier": [f"row {chr(97 + i % 26)}{i}" for i in range(row_count)],
        }
    )
    signal = np.log(frame.a) + frame.b * (frame.g == "q") - frame.c**2 / 4
    frame["y"] = rng.poisson(np.exp(1 + signal / 2)).astype(float)
    frame["label"] = np.where(signal + rng.logistic(size=row_count) > 1, "yes", "no")
    return frame


def split_frame(frame, size=50):
    return [frame[start : start + size] for start in range(0, len(frame), size)]
