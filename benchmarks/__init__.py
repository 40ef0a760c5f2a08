"""Benchmarks against NumPy, other libraries and a base commit. See ``python -m benchmarks -h``."""
