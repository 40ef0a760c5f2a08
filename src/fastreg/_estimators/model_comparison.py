"""The test of one model against a larger one that contains it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fastreg._estimators.concurrency import create_snapshot
from fastreg._estimators.hypothesis_tests import HypothesisTests
from fastreg._estimators.missing_inference import InferenceError, check_has_level_covariance
from fastreg._inference.constraints import Constraints
from fastreg._inference.nesting import RTOL, have_same_targets, match_columns, spans_constant
from fastreg._objective.losses.base import Family
from fastreg._objective.losses.gaussian import Gaussian
from fastreg._reporting.hypothesis_test import HypothesisTest
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array

_DEVIANCE_RTOL = 1e-6  # a GLM's deviance is only as accurate as its convergence


def anova(small: Any, large: Any, *, assume_nested: bool = False) -> HypothesisTest:
    """Test whether the terms that ``large`` adds to ``small`` improve the fit.

    The test is F, or the likelihood ratio for a family whose dispersion is 1. If ``large`` has a
    robust covariance, it is Wald's test of the added coefficients. Raises ValueError unless the
    models were fitted to the same rows and are nested.

    Parameters
    ----------
    small, large : estimator
        Fitted least-squares models or GLMs of one family, without a penalty.
    assume_nested : bool
        Whether to accept columns of ``small`` that are not columns of ``large``, because they are
        combinations of them, as x is of a spline in x.
    """
    for name, model in (("small", small), ("large", large)):
        if not isinstance(model, HypothesisTests):
            raise InferenceError(
                f"{name} is a {type(model).__name__}, but anova needs models with standard errors, "
                "such as LinearRegression or GLM."
            )
        check_has_level_covariance(model._get_inference(), "anova of two models")
        if not (model._get_inference().is_least_squares or hasattr(model, "deviance_")):
            raise InferenceError(
                f"{name} is a {type(model).__name__}, which has no deviance for anova to compare. "
                "Test the added terms with large.wald_test."
            )
    small, large = create_snapshot(small), create_snapshot(large)
    first, second = small._get_inference(), large._get_inference()
    _check_same_likelihood(small, large)
    df = round(first.df_resid - second.df_resid)
    if df <= 0:
        counts = [x.whitening.n_parameters for x in (first, second)]
        raise ValueError(
            f"large must have more independent coefficients than small, but has {counts[1]} "
            f"against {counts[0]}. Pass the smaller model first."
        )
    matches = _match_coefficients(small, large)
    if not assume_nested:
        _check_nested(small, large, matches)
    decrease = first.deviance - second.deviance
    if _estimates_theta(large):  # each deviance is relative to its own θ's saturated model
        decrease = 2 * (large._compute_loglik() - small._compute_loglik())
    if (decrease < -_DEVIANCE_RTOL * first.deviance - second.residual_rounding**2).any():
        raise ValueError("The models are not nested: large fits worse than small.")
    if second.meat is not None:
        return _test_added_columns(small, large, matches, df)
    with np.errstate(divide="ignore", invalid="ignore"):
        chi2 = np.where(first.is_exact_fit, np.nan, np.maximum(decrease, 0) / second.dispersion)
    title = "Likelihood-ratio test" if second.has_known_scale else "F test"
    return large._create_test(f"{title} of nested models", chi2, df, _describe_models(small, large))


def _check_same_likelihood(small: Any, large: Any) -> None:
    first, second = small._get_inference(), large._get_inference()
    families = list(map(_describe_family, (small, large)))
    if families[0] != families[1]:
        raise ValueError(f"small has {families[0]}, but large has {families[1]}.")
    if first.total_squares is not None or second.total_squares is not None:
        raise ValueError("anova cannot compare models with instruments. Use large.wald_test.")
    if first.meat is not None and second.meat is None:
        raise ValueError(
            f"small has cov_type={first.cov_type!r}, but the test uses the covariance of large, "
            "which is classical. Fit both with the same cov_type."
        )
    if first.n_samples != second.n_samples:
        raise ValueError(
            f"The models must be fitted to the same rows, but small has {first.n_samples:,} and "
            f"large has {second.n_samples:,}. Drop incomplete rows before fitting either."
        )
    if first.n_absorbed != second.n_absorbed or _get_absorbed(small) != _get_absorbed(large):
        raise ValueError("The models must absorb the same fixed effects.")
    is_same = have_same_targets(first, second)
    has_intercept = {x.column_whitening.has_intercept for x in (first, second)}
    if not (second.is_least_squares or _estimates_theta(large)) and len(has_intercept) == 1:
        is_same &= math.isclose(small.null_deviance_, large.null_deviance_, rel_tol=100 * RTOL)
    if not is_same:
        raise ValueError(
            "The models must be fitted to the same rows, but their targets, weights or offsets "
            "differ."
        )


def _get_family(model: Any) -> Family:
    return model._get_fitted_family() if hasattr(model, "_get_fitted_family") else Gaussian()


def _estimates_theta(model: Any) -> bool:
    return _get_family(model).estimates_theta


def _describe_family(model: Any) -> str:
    """The name and the settings that determine the likelihood."""
    family = _get_family(model)
    theta = "auto" if family.estimates_theta else family.theta
    settings = {"link": family.link.name, "power": family.power, "theta": theta}
    listed = ", ".join(f"{name}={x!r}" for name, x in settings.items() if x is not None)
    return f"the {family.name} family ({listed})"


def _get_absorbed(model: Any) -> set[frozenset[str]]:
    formula = model._schema.formula
    return set(map(frozenset, () if formula is None else formula.absorbed))


def _match_coefficients(small: Any, large: Any) -> Array:
    """Marks the pairs of equal columns. Names decide where fingerprints are absent or tied."""
    counts = len(small.coef_names_), len(large.coef_names_)
    description = f"Matching {counts[0]:,} coefficients with {counts[1]:,}"
    require_memory(3.0 * counts[0] * counts[1], description, "Use large.wald_test.")
    same_name = small.coef_names_[:, None] == large.coef_names_
    same_name &= bool(small._schema.names and large._schema.names)
    matches = match_columns(small._get_inference(), large._get_inference())
    if matches is None:
        return same_name
    named_matches = matches & same_name
    return np.where(named_matches.any(axis=1, keepdims=True), named_matches, matches)


def _check_nested(small: Any, large: Any, matches: Array) -> None:
    first, second = small._get_inference(), large._get_inference()
    is_varied = first.column_whitening.sums_of_squares > 0
    unmatched = list(small.coef_names_[is_varied & ~matches.any(axis=1)])
    if spans_constant(first) and not spans_constant(second):
        unmatched.append("(intercept)")
    if unmatched:
        raise ValueError(
            f"The models are not nested, or were fitted to different rows: small's column "
            f"{str(unmatched[0])!r} matches no column of large. If it is a combination of them, or "
            "the rows were only reordered, pass assume_nested=True."
        )


def _test_added_columns(small: Any, large: Any, matches: Array, df: int) -> HypothesisTest:
    first = small._get_inference()
    has_intercept = large._get_inference().column_whitening.has_intercept
    adds_intercept = has_intercept and not spans_constant(first)
    columns = np.flatnonzero(np.append(adds_intercept, ~matches.any(axis=0)))
    test = large._test_constraints("Wald test of nested models", Constraints(columns))
    if test.df != df or not matches[~small.aliased_].any(axis=1).all():
        raise ValueError(
            "With a robust covariance, anova tests the columns that large adds to small, but it "
            "cannot tell which they are. State the constraints with large.wald_test."
        )
    notes = [*_describe_models(small, large), *test.table.notes]
    return replace(test, table=replace(test.table, notes=notes))


def _describe_models(small: Any, large: Any) -> list[str]:
    notes = []
    for name, model in (("Small", small), ("Large", large)):
        inference, formula = model._get_inference(), model._schema.formula
        parts = [] if formula is None else [" ".join(formula.text.split())]
        parts.append(f"{inference.df_resid:,.0f} residual df")
        if _estimates_theta(model):
            parts.append(f"theta {_get_family(model).theta:.6g}")
            parts.append(f"log-likelihood {model.loglik_:.6g}")
        elif inference.n_targets == 1:
            parts.append(f"deviance {inference.deviance[0]:.6g}")
        notes.append(f"{name} model: {'; '.join(parts)}.")
    return notes
