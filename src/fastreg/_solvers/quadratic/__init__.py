"""Solvers for the squared loss: least squares, ridge, NNLS and the elastic net."""
