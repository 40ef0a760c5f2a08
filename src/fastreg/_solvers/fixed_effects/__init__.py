"""Absorption of fixed effects: regression on columns less their fitted effects."""
