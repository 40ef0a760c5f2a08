"""Weighted means and cross-products: accumulation, factorization and merging."""
