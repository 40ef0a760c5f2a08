"""User input as validated datasets: arrays, frames, batches and Dask collections."""
