"""Designs whose columns are basis functions, evaluated one row block at a time."""
