"""Quantile regression: the exact minimizer of the check loss."""
