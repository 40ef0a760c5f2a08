"""Covariances, hypothesis tests, leverage and influence."""
