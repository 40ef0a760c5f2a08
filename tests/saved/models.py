"""Small fitted models of every kind, and what can be observed of them.

Run this to add each sample that the current format version lacks, with its model's answers.
Existing samples and answers are never rewritten.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

import fastreg as fr
from fastreg._serialization.migrations import get_format_version


def create_rows(start=0, stop=60):
    """A formula, since a generator's stream may change."""
    i = np.arange(start, stop, dtype=float)
    X = pd.DataFrame({"a": np.sin(i), "b": 100 + np.cos(1.7 * i), "c": np.sin(0.3 * i) ** 2})
    X["kind"] = pd.Categorical.from_codes(i.astype(int) % 3, ["low", "middle", "high"])
    return X, (1 + 2 * X.a - (X.b - 100) + i % 3 + 0.5 * np.sin(i * i)).to_numpy()


def create_inputs(model, start, stop):
    """Rows in the form that a model here was fitted on."""
    X, y = create_rows(start, stop)
    if getattr(model, "formula", None):
        i = np.arange(start, stop)
        X = X.assign(firm=i % 7, shop=i % 260, d=X.c + np.cos(i) + np.cos(2.3 * i), z=np.cos(i))
    if type(model) is fr.LogisticRegression and model.l1_ratio == 0.5:
        y = np.digitize(y + 3 * np.cos(9 * y), [1, 3])
    elif isinstance(model, fr.LogisticRegression):
        y = np.where(y + 3 * np.cos(9 * y) > 2, "yes", "no")
    elif getattr(model, "family", "gaussian") != "gaussian":
        y = np.floor(np.abs(y) ** (2 if model.family == "negative_binomial" else 1))
    return (X[["a", "b"]] if isinstance(model, fr.Loess) else X), y


def fit_model(model):
    row_count = 800 if "shop" in (getattr(model, "formula", None) or "") else 60
    arguments = {"groups": "firm"} if isinstance(model, fr.GroupedRegression) else {}
    return model.fit(*create_inputs(model, 0, row_count), **arguments)


def fit_sample_models():
    centers = np.array([[-1, 100, 0], [1, 100, 1], [0, 101, 0.5]])
    models = {
        "linear": fr.LinearRegression(),
        "linear_robust": fr.LinearRegression(cov_type="HC3"),
        "linear_gd": fr.LinearRegression(solver="gd", tol=1e-4),
        "ridge": fr.Ridge(2.0, penalty_factor=np.array([1, 2, 0.5, 1])),
        "lasso": fr.Lasso(0.05),
        "elastic_net": fr.ElasticNet(0.05, standardize=True),
        "ridge_cv": fr.RidgeCV([0.1, 1.0, 10.0], cv=KFold(3)),
        "lasso_cv": fr.LassoCV(alphas=4, cv=np.arange(60) % 4),
        "elastic_net_cv": fr.ElasticNetCV(l1_ratio=[0.5, 0.9], alphas=3, cv=3),
        "sgd": fr.SGDRegressor("huber", penalty="elasticnet", shuffle=False, max_iter=9, tol=None),
        "glm": fr.GLM("poisson"),
        "logistic": fr.LogisticRegression(C=np.inf),
        "polynomial_basis": fr.PolynomialBasis(2),
        "rbf_basis": fr.RBFBasis(4),
        "polynomial": fr.PolynomialRegression(2),
        "rbf": fr.RBFRegression(centers, 1.5, normalize=False),
        "loess": fr.Loess(0.8, 1, robust_iter=2),
        "filter_selector": fr.FilterSelector(2),
        "subset_selector": fr.SubsetSelector(criterion="cv", cv=3),
        "lasso_selector": fr.LassoSelector(cv=3, alphas=5),
        "search": fr.SearchCV(fr.PolynomialRegression(), {"degree": range(1, 3)}, cv=3),
        "formula": fr.LinearRegression(formula="~ a * kind + log(b) + bs(c, df=4)"),
        "fixed_effects": fr.LinearRegression(formula="~ a + b | firm + kind", cov_type="HC1"),
        "instruments": fr.LinearRegression(formula="~ a + [d ~ z + c]"),
        "glm_fixed_effects": fr.GLM("poisson", formula="~ a + b | firm"),
        "negative_binomial": fr.GLM("negative_binomial"),
        "tweedie": fr.GLM("tweedie", power=1.3),
        "multinomial": fr.LogisticRegression(alpha=0, l1_ratio=0.5),
        "group_lasso": fr.Lasso(0.05, feature_groups="terms"),
        "glm_cv": fr.GLMCV("poisson", l1_ratio=1, alphas=4, cv=3),
        "logistic_cv": fr.LogisticRegressionCV(alphas=4, cv=3),
        "robust": fr.RobustRegression("bisquare"),
        "quantile": fr.QuantileRegression([0.3, 0.6]),
        "spline_basis": fr.SplineBasis(),
        "gam": fr.GAM(formula="~ s(a, k=5) + b + kind"),
        "grouped": fr.GroupedRegression(formula="~ a + b"),
        "rolling": fr.RollingRegression(20, formula="~ a + b"),
        "many_levels": fr.LinearRegression(formula="~ a + C(shop)", cov_type="HC1"),
    }
    with warnings.catch_warnings():  # the grids are small to keep the files small
        warnings.filterwarnings("ignore", ".* at the edge of the grid")
        fitted = {name: fit_model(model) for name, model in models.items()}
    return fitted | {"moments": fr.Moments.from_data(*create_rows())}


def compute_answers(model):
    """The results of public methods, as lists. It ends by giving the model more rows, if it can."""
    X, y = create_inputs(model, 60, 64)
    if isinstance(model, fr.Moments):
        model = fr.LinearRegression().fit_moments(model + fr.Moments.from_data(X, y))
    queries = {
        "predict": lambda: (
            model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)
        ),
        "interval": lambda: model.predict_interval(X, kind="confidence"),
        "transform": lambda: pd.DataFrame(model.transform(X)).select_dtypes("number"),
        "stderr": lambda: model.stderr_,
        "aic": lambda: model.aic_,
        "cv": lambda: model.cv_.mean,
    }
    if isinstance(model, fr.GroupedRegression | fr.RollingRegression):
        queries = {"table": lambda: model.to_frame().select_dtypes("number")}
    elif getattr(model, "cov_type", "classical") == "classical" and not getattr(
        model, "formula", 0
    ):
        queries["continued"] = lambda: model.partial_fit(X, y).predict(X)
    answers = {}
    for name, query in queries.items():
        try:
            answers[name] = np.ravel(query()).tolist()
        except AttributeError:
            continue
    return answers


def read_answers(sample_path):
    """The first release recorded the answers of all its samples in one file."""
    if (path := sample_path.with_suffix(".json")).exists():
        return json.loads(path.read_text())
    return json.loads(path.with_name("answers.json").read_text())[sample_path.stem]


def add_samples(output_directory, models):
    output_directory.mkdir(exist_ok=True)
    for name, model in models.items():
        if not (path := output_directory / f"{name}.npz").exists():
            fr.save(model, path)
            path.with_suffix(".json").write_text(json.dumps(compute_answers(model)) + "\n")


if __name__ == "__main__":
    add_samples(Path(__file__).parent / f"v{get_format_version()}", fit_sample_models())
