"""The scikit-learn classes: parameters, checks, warnings and fitted attributes."""
