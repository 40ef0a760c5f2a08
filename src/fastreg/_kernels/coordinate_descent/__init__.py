"""Kernels for coordinate descent."""
