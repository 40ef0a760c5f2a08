"""Least squares and ridge on polynomial and radial basis expansions."""
