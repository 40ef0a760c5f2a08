"""The one cross-validation engine: folds, an estimator's shortcut if it has one, else refits."""
