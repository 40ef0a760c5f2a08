"""Summary tables, result objects and plots."""
