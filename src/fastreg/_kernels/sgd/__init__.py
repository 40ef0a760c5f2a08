"""Kernels for stochastic gradient descent."""
