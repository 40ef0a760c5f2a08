"""Local polynomial regression (LOESS)."""
