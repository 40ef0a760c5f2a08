"""Regularization paths of several fits that share their passes over X, such as folds."""
