"""Recognizing Dask collections without importing Dask."""

from typing import Any


def is_dask(value: Any) -> bool:
    return type(value).__module__.startswith("dask")


def check_not_dask(owner: str, **arguments: Any) -> None:
    """Reading a Dask collection as an array would bring all its rows to this process."""
    for name, value in arguments.items():
        if is_dask(value):
            raise TypeError(
                f"{name} is a Dask collection, but {owner} needs these rows in memory. If they fit "
                f"there, pass {name}.compute(). Models that have fit_batches can fit a Dask X."
            )
