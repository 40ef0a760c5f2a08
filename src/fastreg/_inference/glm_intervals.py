"""Intervals for a GLM's mean, and for a new observation from the family's distribution."""

from typing import Protocol

import numpy as np
from scipy import special

from fastreg._inference.hypothesis_tests import compute_critical_value
from fastreg._objective.losses.base import Family
from fastreg._runtime.threads import parallel_ranges, raise_if_cancelled
from fastreg._runtime.types import Array

_MIN_TAIL = 1e-15
_BLOCK_ROWS = 4096
_QUANTILE_WORK = 1e4  # of one row, in the thread pool's units


class ErrorScale(Protocol):
    """What intervals need of a fit, besides the variances of its predictions."""

    @property
    def dispersion(self) -> Array: ...
    @property
    def df_resid(self) -> float: ...
    @property
    def df_tests(self) -> float: ...


def convert_to_means(family: Family, eta: Array, bounds: Array) -> Array:
    """From n × 2 bounds of the predictors ``eta``. NaN for a predictor that has no valid mean."""
    if not family.is_restricted:
        return family.link.compute_mean(bounds)
    lower, upper = family.predictor_bounds
    means = family.link.compute_mean(bounds.clip(lower, upper))
    means[(eta < lower) | (eta > upper)] = np.nan
    return means[:, ::-1].copy() if family.link.exponent < 0 else means


def compute_prediction_bounds(
    family: Family, inference: ErrorScale, level: float, eta: Array, variances: Array, noise: Array
) -> Array:
    """Quantiles of new observations, widened for the ``variances`` of ``eta``, as n × 2.

    The critical value z is divided between the estimated mean and the noise, in proportion to
    their standard deviations: z·sin a and z·cos a. That is exact for a normal y. ``noise`` holds
    the reciprocals of the rows' weights.
    """
    dispersion, signs = float(inference.dispersion[0]), np.array([-1.0, 1.0])
    noise_df = np.inf if family.has_known_dispersion else inference.df_resid
    with np.errstate(all="ignore"):
        stderr = np.sqrt(variances)
        deviations = np.sqrt(dispersion * noise * family.compute_variance(family.predict_mean(eta)))
        angles = np.arctan2(stderr * np.abs(family.link.compute_mean_derivative(eta)), deviations)
    margins = compute_critical_value(level, inference.df_tests) * np.sin(angles) * stderr
    bounds = convert_to_means(family, eta, eta[:, None] + np.outer(margins, signs))
    scores = np.outer(compute_critical_value(level, noise_df) * np.cos(angles), signs)
    probabilities = special.ndtr(scores).clip(_MIN_TAIL, 1 - _MIN_TAIL)
    # A mean at an end of its range has no noise. A weight of 0 has infinite noise.
    is_random = (bounds > family.min_target) & (bounds < family.max_target) & (dispersion > 0)
    is_unbounded = np.isinf(noise)[:, None] & ~np.isnan(bounds)
    np.copyto(bounds, [family.min_target, family.max_target], where=is_unbounded)
    is_random &= ~is_unbounded

    def fill_rows(start: int, stop: int) -> None:
        for first in range(start, stop, _BLOCK_ROWS):
            raise_if_cancelled()
            rows, ends = is_random[first : min(first + _BLOCK_ROWS, stop)].nonzero()
            rows += first
            bounds[rows, ends] = family.compute_quantiles(
                probabilities[rows, ends], bounds[rows, ends], 1 / noise[rows], dispersion
            )

    parallel_ranges(fill_rows, len(eta), _QUANTILE_WORK)
    return bounds
