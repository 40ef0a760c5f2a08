"""Additive models: penalized Newton steps, with smoothing parameters chosen by REML."""
