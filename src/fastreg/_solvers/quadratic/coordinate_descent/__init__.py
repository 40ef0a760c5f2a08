"""Coordinate descent for the lasso and the elastic net."""
