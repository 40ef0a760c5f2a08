"""Fast, accurate regression for large data."""

from importlib.metadata import version as _version

from fastreg._estimators.basis_regression import PolynomialRegression, RBFRegression
from fastreg._estimators.basis_transformers import PolynomialBasis, RBFBasis, SplineBasis
from fastreg._estimators.cross_val import cross_val_error
from fastreg._estimators.filter_selector import FilterSelector
from fastreg._estimators.gam import GAM
from fastreg._estimators.glm import GLM
from fastreg._estimators.glm_base import SeparationWarning
from fastreg._estimators.glm_cv import GLMCV
from fastreg._estimators.grouped import GroupedRegression
from fastreg._estimators.instruments import FirstStage
from fastreg._estimators.lasso import ElasticNet, Lasso
from fastreg._estimators.lasso_cv import ElasticNetCV, LassoCV
from fastreg._estimators.lasso_selector import LassoSelector
from fastreg._estimators.linear import LinearRegression
from fastreg._estimators.linear_model import DependentColumnsWarning
from fastreg._estimators.loess import Loess, lowess
from fastreg._estimators.logistic import LogisticRegression
from fastreg._estimators.logistic_cv import LogisticRegressionCV
from fastreg._estimators.missing_inference import InferenceError
from fastreg._estimators.model_comparison import anova
from fastreg._estimators.quantile import QuantileRegression
from fastreg._estimators.ridge import Ridge
from fastreg._estimators.ridge_cv import RidgeCV
from fastreg._estimators.robust import RobustRegression
from fastreg._estimators.rolling import RollingRegression
from fastreg._estimators.search import SearchCV
from fastreg._estimators.sgd import SGDRegressor
from fastreg._estimators.subset_selector import SubsetSelector
from fastreg._moments.moments import Moments
from fastreg._reporting.coefficient_plot import plot_coefficients
from fastreg._reporting.comparison import compare_models
from fastreg._reporting.comparison_table import Comparison
from fastreg._reporting.config import show_config
from fastreg._reporting.cv_result import CVResult
from fastreg._reporting.fit_plot import plot_fit
from fastreg._reporting.hypothesis_test import HypothesisTest
from fastreg._reporting.path import Path
from fastreg._reporting.plots import plot_loss
from fastreg._reporting.residual_plots import plot_residuals
from fastreg._reporting.rolling_plot import plot_rolling
from fastreg._reporting.summary import Summary
from fastreg._reporting.table import Table
from fastreg._reporting.term_plot import plot_terms
from fastreg._serialization.archive import load, save
from fastreg._solvers.subset.search import SubsetPath

__version__ = _version("fastreg")

__all__ = [  # noqa: RUF022  (in the order of the API reference)
    "LinearRegression",
    "Ridge",
    "Lasso",
    "ElasticNet",
    "RidgeCV",
    "LassoCV",
    "ElasticNetCV",
    "SGDRegressor",
    "GLM",
    "LogisticRegression",
    "GLMCV",
    "LogisticRegressionCV",
    "RobustRegression",
    "QuantileRegression",
    "RollingRegression",
    "PolynomialBasis",
    "RBFBasis",
    "SplineBasis",
    "PolynomialRegression",
    "RBFRegression",
    "GAM",
    "GroupedRegression",
    "Loess",
    "lowess",
    "FilterSelector",
    "SubsetSelector",
    "LassoSelector",
    "cross_val_error",
    "SearchCV",
    "Moments",
    "save",
    "load",
    "FirstStage",
    "CVResult",
    "Path",
    "SubsetPath",
    "Summary",
    "Table",
    "anova",
    "HypothesisTest",
    "compare_models",
    "Comparison",
    "plot_fit",
    "plot_residuals",
    "plot_coefficients",
    "plot_terms",
    "plot_rolling",
    "plot_loss",
    "show_config",
    "DependentColumnsWarning",
    "SeparationWarning",
    "InferenceError",
]
