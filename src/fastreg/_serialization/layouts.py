"""What a file holds for each estimator. docs/saving.md says what every field means.

The keys are the file format, and never change. When an attribute or a class in the code changes,
update a field's attribute or a layout's ``build``, so that old files still load. A new field needs
a ``default``, and a change of meaning needs an entry in ``migrations.py``.
"""

from typing import Any

import numpy as np

from fastreg._estimators.basis_regression import PolynomialRegression, RBFRegression
from fastreg._estimators.basis_transformers import PolynomialBasis, RBFBasis, SplineBasis
from fastreg._estimators.filter_selector import FilterSelector
from fastreg._estimators.gam import GAM
from fastreg._estimators.glm import GLM
from fastreg._estimators.glm_cv import GLMCV
from fastreg._estimators.grouped import GroupedRegression
from fastreg._estimators.lasso import ElasticNet, Lasso
from fastreg._estimators.lasso_cv import ElasticNetCV, LassoCV
from fastreg._estimators.lasso_selector import LassoSelector
from fastreg._estimators.linear import LinearRegression
from fastreg._estimators.loess import Loess
from fastreg._estimators.logistic import LogisticRegression
from fastreg._estimators.logistic_cv import LogisticRegressionCV
from fastreg._estimators.quantile import QuantileRegression
from fastreg._estimators.ridge import Ridge
from fastreg._estimators.ridge_cv import RidgeCV
from fastreg._estimators.robust import RobustRegression
from fastreg._estimators.rolling import RollingRegression
from fastreg._estimators.search import SearchCV
from fastreg._estimators.sgd import SGDRegressor
from fastreg._estimators.subset_selector import SubsetSelector
from fastreg._inference.inference import DeferredInference
from fastreg._serialization.fields import Field, Layout, create_fields, create_layout

_MAX_SAVED_FOLDS = 100


def prepare_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Factorize a deferred inference, and omit the errors of over ``_MAX_SAVED_FOLDS`` folds.

    Those errors would disclose the residuals of single rows.
    """
    if isinstance(inference := attributes.get("_inference"), DeferredInference):
        attributes = attributes | {"_inference": inference.factorize()}
    fold_axes = {"fold_errors": -1, "mse_path_": -1}
    if "coefs_paths_" in attributes:
        fold_axes |= {"scores_": 0, "coefs_paths_": 0}
    return attributes | {
        name: None
        for name, axis in fold_axes.items()
        if attributes.get(name) is not None and attributes[name].shape[axis] > _MAX_SAVED_FOLDS
    }


_INPUT = create_fields(columns=Field("columns", "_schema"), n_dropped="int")
_MULTI_FIT = _INPUT | create_fields(
    fits=Field("fit_arrays", "_fits"), frame_library=Field("text", "_frame_library")
)
_LINEAR = _INPUT | create_fields(
    coef="float[p] | float[k, p]",
    intercept=Field("float | float[k]", convert=np.float64),
    n_samples=Field("int | absent", "_n_samples"),
)
_LEAST_SQUARES = _LINEAR | create_fields(solver="text", n_iter="int")
_MOMENTS = create_fields(moments="moments | none")
_INFERENCE = create_fields(
    rank="int | none", aliased="bool[p] | none", inference=Field("inference | text", "_inference")
)
_ABSORBED = create_fields(absorbed=Field("absorbed | absent", "_absorbed"))
_INSTRUMENTED = create_fields(
    first_stages=Field("list of estimator | absent", "_first_stages"),
    instrument_tests=Field("instrument_tests | absent", "_instrument_tests"),
)
_L1 = _LINEAR | create_fields(dual_gap="float | float[k]", n_iter="int | int[k]")
_CROSS_VALIDATED = create_fields(
    alpha="float | float[k]",
    alphas="float[...]",
    cv="cross_validation | list of cross_validation",
    path="penalty_path",
)
_L1_CROSS_VALIDATED = _L1 | _CROSS_VALIDATED | create_fields(mse_path="float[...] | none")
_GLM = (
    _LINEAR
    | _INFERENCE
    | _ABSORBED
    | create_fields(
        family=Field("text", "_family_name"),
        has_offset=Field("bool", "_has_offset"),
        deviance="float",
        null_deviance="float",
        log_likelihood=Field("float | none", "_log_likelihood"),
        separated="bool[p]",
        intercept_diverges=Field("bool", "_intercept_diverges"),
        n_iter="int | int[k]",
    )
)
_FAMILY = create_fields(
    link=Field("text | absent", "_link_name"),
    power=Field("float | absent", "_power"),
    classes="label[c] | absent",
    theta="float | absent",
    theta_stderr="float | absent",
    estimates_theta=Field("bool | absent", "_estimates_theta"),
)
_GLM_CROSS_VALIDATED = _GLM | create_fields(
    alpha="float",
    l1_ratio="float",
    alphas="float[...]",
    cv="cross_validation",
    path=Field("penalty_path", "_path"),
)
_POLYNOMIAL = create_fields(basis=Field("polynomial_basis", "_basis"))
_RADIAL = create_fields(
    basis=Field("radial_basis", "_basis"),
    centers="float[c, m]",
    widths="float[c]",
    scales="float[m]",
)
_BASIS_MODEL = (
    _LEAST_SQUARES
    | _INFERENCE
    | create_fields(
        basis_coef=Field("float[q, k]", "_basis_coef"),
        posterior=Field("inference | none", "_posterior"),
        moments="basis_moments | none",
    )
)
_SELECTOR = _INPUT | create_fields(support="bool[m]", ranking="int[m]")

ESTIMATORS = {
    "LinearRegression": Layout(
        LinearRegression,
        _LEAST_SQUARES
        | _MOMENTS
        | _INFERENCE
        | _ABSORBED
        | _INSTRUMENTED
        | create_fields(loss_history="float[t] | absent"),
    ),
    "Ridge": Layout(Ridge, _LEAST_SQUARES | _MOMENTS),
    "Lasso": Layout(Lasso, _L1 | _MOMENTS),
    "ElasticNet": Layout(ElasticNet, _L1 | _MOMENTS),
    "RidgeCV": Layout(
        RidgeCV, _LINEAR | _CROSS_VALIDATED | create_fields(best_score="float | float[k]")
    ),
    "LassoCV": Layout(LassoCV, _L1_CROSS_VALIDATED),
    "ElasticNetCV": Layout(ElasticNetCV, _L1_CROSS_VALIDATED | create_fields(l1_ratio="float")),
    "SGDRegressor": Layout(
        SGDRegressor,
        _LINEAR
        | create_fields(
            progress=Field("sgd_progress", "_state"),
            loss_history="float[t]",
            validation_loss_history="float[t] | none",
            epsilon="float",
            n_iter="int",
            t="float",
        ),
    ),
    "GLM": Layout(GLM, _GLM | _FAMILY),
    "LogisticRegression": Layout(
        LogisticRegression,
        _GLM
        | create_fields(
            classes="label[c]",
            n_iter="int | int[f]",
            inference=Field("inference | multinomial_inference | text", "_inference"),
        ),
    ),
    "RobustRegression": Layout(
        RobustRegression,
        _LINEAR
        | _INFERENCE
        | create_fields(
            loss=Field("text", "_robust_loss_name"),
            threshold="float",
            scale="float",
            rounding=Field("float", "_rounding"),
            n_iter="int",
        ),
    ),
    "GLMCV": Layout(GLMCV, _GLM_CROSS_VALIDATED | _FAMILY),
    "LogisticRegressionCV": Layout(
        LogisticRegressionCV,
        _GLM_CROSS_VALIDATED
        | create_fields(
            classes="label[c]",
            l1_ratios="float[r]",
            n_iter="int[...]",
            scores="float[...] | none",
            coefs_paths="float[...] | none",
        ),
    ),
    "QuantileRegression": Layout(
        QuantileRegression,
        _LINEAR
        | _INFERENCE
        | create_fields(
            inference=Field("quantile_inference | text", "_inference"),
            quantiles="float[k]",
            loss="float | float[k]",
            pseudo_r2="float | float[k]",
        ),
    ),
    "PolynomialBasis": Layout(PolynomialBasis, _INPUT | _POLYNOMIAL),
    "RBFBasis": Layout(RBFBasis, _INPUT | _RADIAL),
    "SplineBasis": Layout(
        SplineBasis,
        _INPUT | create_fields(basis=Field("spline_basis", "_basis"), knots="float[m, k]"),
    ),
    "GAM": Layout(
        GAM,
        _INPUT
        | _FAMILY
        | create_fields(
            family=Field("text", "_family_name"),
            fit=Field("additive_fit", "_posterior"),
            basis_pvalues=Field("float[t]", "_basis_pvalues"),
            has_offset=Field("bool", "_has_offset"),
            is_separated=Field("bool", "_is_separated"),
            deviance="float",
            null_deviance="float",
            loglik="float",
            n_iter="int",
        ),
    ),
    "GroupedRegression": Layout(
        GroupedRegression,
        _MULTI_FIT
        | create_fields(
            keys=Field("group_keys", "_keys"),
            undetermined=Field("undetermined_fits", "_undetermined"),
            n_rows=Field("int", "_n_samples"),
        ),
    ),
    "RollingRegression": Layout(
        RollingRegression,
        _MULTI_FIT
        | create_fields(
            row_keys=Field("row_keys", "_row_keys"),
            predictions=Field("float[k, n]", "_predictions"),
            effective_counts=Field("float[k, n] | none", "_effective_counts"),
        ),
    ),
    "PolynomialRegression": Layout(PolynomialRegression, _BASIS_MODEL | _POLYNOMIAL),
    "RBFRegression": Layout(RBFRegression, _BASIS_MODEL | _RADIAL),
    "Loess": Layout(
        Loess,
        _INPUT
        | create_fields(
            fit=Field("loess_fit", "_model"), fitted_values="float[n]", approximation_error="float"
        ),
    ),
    "FilterSelector": Layout(
        FilterSelector, _SELECTOR | create_fields(scores="float[m]", pvalues="float[m] | none")
    ),
    "SubsetSelector": Layout(
        SubsetSelector,
        _SELECTOR
        | _LINEAR
        | create_fields(n_features="int", path="subset_path", cv="cross_validation | absent"),
    ),
    "LassoSelector": Layout(
        LassoSelector, _SELECTOR | _L1_CROSS_VALIDATED | create_fields(entry_alphas="float[m]")
    ),
    "SearchCV": create_layout(
        SearchCV, best_params="parameters", best_estimator="estimator", cv="cross_validation"
    ),
}
