"""Kernels for local polynomial regression."""
