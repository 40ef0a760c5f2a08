"""Each family's kernel against its NumPy form, and that against finite differences."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastreg._objective.losses import FAMILIES, create_family
from fastreg._objective.losses.base import FisherScoring

PARAMETERS = {
    "tweedie": [{"power": power} for power in (1 + 1e-9, 1.5, 2 - 1e-9, 2.6)],
    "negative_binomial": [{"theta": theta} for theta in (0.01, 3.0, 1e9, math.inf)],
}
CASES = [
    pytest.param(family, id=f"{name}-{link}-{parameters}")
    for name, default in FAMILIES.items()
    if not name.startswith("quasi")
    for link in default.link_names
    for parameters in PARAMETERS.get(name, [{}])
    if not (family := create_family(name, link, **parameters)).is_quadratic
]
MAGNITUDES = np.array([1e-7, 0.003, 0.06, 0.3, 0.9, 1.7, 3.1, 6, 11, 22, 35, 80])


def create_grid(family):
    """Every pair of some targets and predictors, out to means of 1e±35."""
    targets = [0, 1e-9, 0.3, 0.999, 1] if family.is_binary else [-2, 0, 1e-12, 0.4, 3, 250, 1e9]
    eta = np.append(MAGNITUDES, -MAGNITUDES)
    if family.link.exponent:
        eta = np.exp(eta / abs(family.link.exponent))
    lower, upper = family.predictor_bounds
    eta = eta[(lower < eta) & (eta < upper)]
    y, eta = np.meshgrid([x for x in targets if x >= family.min_target], eta)
    return y.ravel().astype(float), eta.ravel()


def evaluate_kernel(loss, y, eta):
    """Each row's loss, gradient and Hessian."""
    rows = []
    residuals, weights = eta.copy(), np.empty(len(y))
    for i in range(len(y)):
        kernel = loss.create_kernel(None, None)
        kernel.write_working_values(y, residuals, weights, i, i + 1)
        rows.append([kernel.loss, -float(residuals[i]) * float(weights[i]), weights[i]])
    return np.transpose(rows)


def assert_close(actual, expected, tolerance):
    is_close = np.abs(actual - expected) <= tolerance + 1e-140
    assert is_close.all(), (np.flatnonzero(~is_close), actual[~is_close], expected[~is_close])


@pytest.mark.parametrize("family", CASES)
def test_kernel_equals_numpy_form(family):
    y, eta = create_grid(family)
    gradient, hessian = family.compute_gradient_hessian(y, eta)
    information = family.compute_derivatives(y, eta)[2]
    constants = np.array([family.compute_constants(np.array([x]), None)[0] for x in y])
    expected = family.compute_loss(y, eta)
    # Rounding of η changes the loss and the gradient by about these.
    sizes = np.abs(eta) if family.link.exponent else 1 + np.abs(eta)
    loss_error, gradient_error = 1e-13 * sizes * np.abs([gradient, hessian])
    losses, gradients, hessians = evaluate_kernel(family, y, eta)
    assert_close(losses - constants, expected, 1e-12 * (expected + abs(constants)) + loss_error)
    assert_close(gradients, gradient, 1e-12 * np.abs(gradient) + gradient_error)
    floor = 2e-10 * np.abs(gradient) * family.has_exact_hessian
    assert_close(hessians, hessian, (1e-10 + 1e-8 * family.is_binary) * hessian + floor)
    informations = evaluate_kernel(FisherScoring(family), y, eta)[2]
    floor *= family.uses_expected_hessian
    assert_close(informations, information, 1e-9 * information + floor)


@pytest.mark.parametrize("family", CASES)
def test_derivatives_equal_finite_differences(family):
    y, eta = create_grid(family)
    lower, upper = family.predictor_bounds
    units = np.minimum(eta - lower, upper - eta)
    units = units if family.link.exponent else np.minimum(units, 1)
    if family.link.name in ("probit", "cloglog"):
        units /= family.compute_margin_slopes(eta).clip(max=700)
    after, before = eta + 1e-4 * units, eta - 1e-4 * units
    gradient, observed, expected = family.compute_derivatives(y, eta)
    for compute, derivative in [
        (lambda x: family.compute_loss(y, x), gradient),
        (lambda x: family.compute_derivatives(y, x)[0], observed),
    ]:
        estimate = (compute(after) - compute(before)) / (after - before)
        rounding = 1e-8 * (np.abs(compute(eta)) / units + np.abs(observed * units))
        assert_close(derivative, estimate, 1e-6 * np.abs(derivative) + rounding)
    mean = family.link.compute_mean(eta)
    rows = (mean > 1e-100) & (mean < family.max_target - 1e-6)
    slopes = family.link.compute_mean_derivative(eta[rows])
    assert_allclose(expected[rows], slopes**2 / family.compute_variance(mean[rows]), 1e-8)


@pytest.mark.parametrize("family", CASES)
def test_loss_is_infinite_or_large_where_it_is_not_defined(family):
    eta = np.array([-1e300, -1e5, -800, -1, 0, 1, 800, 1e5, 1e300])
    y, (lower, upper) = np.full(len(eta), 0.4), family.predictor_bounds
    losses = evaluate_kernel(family, y, eta)[0] - family.compute_constants(y[:1], None)[0]
    expected = family.compute_loss(y, eta)
    assert (expected[(eta <= lower) | (eta >= upper)] == np.inf).all()
    is_moderate = expected < 1e100
    assert not (np.abs(losses[~is_moderate]) < 1e100).any()
    assert_allclose(losses[is_moderate], expected[is_moderate], 1e-9)


@pytest.mark.parametrize("name", ["probit", "cloglog", "inverse", "sqrt"])
def test_link_derivatives_equal_finite_differences(name):
    link = create_family("binomial" if name in ("probit", "cloglog") else "gamma", name).link
    eta = np.array([0.2, 0.7, 1.4]) if link.exponent else np.array([-6, -1, 0.3, 2])
    assert_allclose(link.compute_predictor(link.compute_mean(eta)), eta)
    functions = link.compute_mean, link.compute_mean_derivative, link.compute_mean_second_derivative
    for function, derivative in itertools.pairwise(functions):
        assert_allclose((function(eta + 1e-6) - function(eta - 1e-6)) / 2e-6, derivative(eta), 1e-7)
