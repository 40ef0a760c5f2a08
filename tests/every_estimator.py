"""One or more instances of every public estimator, and a way to compare their results."""

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.utils import get_tags

import fastreg as fr

SCALE_INVARIANT_ESTIMATORS = [
    fr.LinearRegression(),
    fr.LinearRegression(solver="gd", tol=1e-10),
    fr.LinearRegression(solver="newton"),
    fr.LinearRegression(positive=True),
    fr.Ridge(5, standardize=True),
    fr.Lasso(0.1, standardize=True),
    fr.ElasticNet(0.1, standardize=True),
    fr.RidgeCV(10, standardize=True),
    fr.LassoCV(alphas=10, standardize=True),
    fr.ElasticNetCV(alphas=10, standardize=True),
    fr.SGDRegressor(random_state=0),
    fr.GLM("poisson"),
    fr.LogisticRegression(C=np.inf),
    fr.RobustRegression(),
    fr.QuantileRegression(0.7),
    fr.GLMCV("poisson", alphas=4, cv=3, standardize=True, tol=1e-9),
    fr.LogisticRegressionCV(alphas=4, l1_ratios=[1], cv=3, standardize=True, tol=1e-9),
    fr.PolynomialRegression(2),
    fr.RBFRegression(8),
    fr.GAM(),
    fr.Loess(degree=1),
    fr.FilterSelector(1),
    fr.SubsetSelector(),
    fr.SubsetSelector("exhaustive", criterion="cv"),
    fr.LassoSelector(),
    fr.SearchCV(fr.PolynomialRegression(), {"degree": [1, 2]}),
]
ALL_ESTIMATORS = [
    *SCALE_INVARIANT_ESTIMATORS,
    fr.Ridge(),
    fr.Lasso(0.1),
    fr.RidgeCV(10, cv=3),
    fr.LassoCV(alphas=10),
    fr.GLM("poisson", alpha=0.02, l1_ratio=0.5),
    fr.LogisticRegression(),
    fr.PolynomialBasis(2),
    fr.RBFBasis(5),
    fr.SplineBasis(),
]
KEYED_ESTIMATOR_TYPES = {fr.GroupedRegression, fr.RollingRegression}
"""These hold a fit for each group or window, and have their own tests of the shared behavior."""


def create_data(model, n=120, seed=0):
    """Three columns, of which the last is noise, and a target that suits the model."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    signal = 1 + X[:, 0] + X[:, 1] / 2
    if is_classifier(model):
        return X, (signal + rng.logistic(size=n) > 1).astype(float)
    if isinstance(model, fr.GLM):
        return X, rng.poisson(np.exp(signal / 2 + 1)).astype(float)
    return X, signal + rng.normal(size=n) / 2


def accepts_sparse(model):
    return get_tags(model).input_tags.sparse


def output(fitted, X):
    """A row of results for each row of X."""
    if is_classifier(fitted):
        return fitted.predict_proba(X)
    if hasattr(fitted, "predict"):
        return fitted.predict(X)
    result = fitted.transform(X)
    if hasattr(fitted, "get_support"):
        return np.tile(fitted.get_support(), (result.shape[0], 1)).astype(float)
    return result.toarray() if sparse.issparse(result) else result


def fit_and_compute_output(model, X, y, **arguments):
    return output(clone(model).fit(X, y, **arguments), X)
