"""Kernels that absorb fixed effects."""
