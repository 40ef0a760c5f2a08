"""Penalties on the coefficients, one in each module."""
