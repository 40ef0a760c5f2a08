"""Leave-one-out influence diagnostics, such as Cook's distance, without refitting."""

from dataclasses import dataclass

import numpy as np

from fastreg._design.base import Design
from fastreg._inference.inference import Inference
from fastreg._runtime.types import Array

_MAX_LEVERAGE = 1.01


@dataclass(frozen=True, eq=False)
class Influence:
    """Diagnostics with one entry for each row, or one column for each of several targets.

    A row that the fit dropped has NaN throughout. One of leverage 1 has NaN wherever leaving it
    out is involved, since the model cannot predict it from the others.

    Attributes
    ----------
    leverage : ndarray
        The weight of the row's target in its own fitted value.
    residuals : ndarray
        The target minus the fitted value.
    loo_residuals : ndarray
        The target minus the prediction of a fit to the other rows.
    standardized_residuals : ndarray
        Residuals divided by their standard errors.
    studentized_residuals : ndarray
        The same, with the scale estimated from the other rows.
    cooks_distance : ndarray
        How far leaving out the row moves the coefficients.
    """

    leverage: Array
    residuals: Array
    loo_residuals: Array
    standardized_residuals: Array
    studentized_residuals: Array
    cooks_distance: Array


def compute_residual_variance_fraction(
    inference: Inference, leverage: Array, at_zero: float
) -> Array:
    """1 − leverage, but ``at_zero`` where that is only rounding."""
    fraction = 1 - leverage
    fraction[fraction < inference.leverage_tolerance] = at_zero
    return fraction


def compute_influence(
    inference: Inference,
    design: Design,
    weights: Array | None,
    residuals: Array,
    pearson: Array,
    signed_deviance: Array,
    effect_leverage: Array | None = None,
) -> list[Array]:
    """The fields of ``Influence``, each with a column for every target or one for all.

    ``weights`` are those that the rows had in the factor. For least squares, the Pearson and
    deviance residuals are both √w·residuals. ``effect_leverage`` is that of absorbed effects, over
    the weight.
    """
    # The residuals of an exact fit are rounding errors, which must not be scaled up.
    whitening, is_exact = inference.whitening, inference.is_exact_fit
    dispersion = np.where(is_exact, np.nan, inference.dispersion)
    leverage = whitening.leverage_form(design)[:, None]
    if effect_leverage is not None:
        leverage += effect_leverage[:, None]
    if weights is not None:
        leverage *= weights[:, None]
    if leverage.max() > _MAX_LEVERAGE:
        raise ValueError(
            "influence needs the rows and weights that the model was fitted on, but one of these "
            f"has a leverage of {leverage.max():.3g}, which none of those can have."
        )
    parameter_count = whitening.n_parameters + inference.n_absorbed
    fraction = compute_residual_variance_fraction(inference, leverage, at_zero=np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        coef_change = np.square(pearson) * (leverage / fraction)
        deviance_change = np.square(signed_deviance) + coef_change  # without the row
        if not inference.has_known_scale:
            df = inference.df_resid - 1 if inference.df_resid > 1 else np.nan
            loo_deviance = np.maximum(inference.deviance - np.square(signed_deviance) / fraction, 0)
            deviance_change *= np.where(is_exact, np.nan, df) / loo_deviance
        return [
            np.minimum(leverage, 1, out=leverage),
            residuals,
            residuals / fraction,
            signed_deviance / np.sqrt(fraction * dispersion),
            np.copysign(np.sqrt(deviance_change), residuals),
            coef_change / (fraction * (dispersion * parameter_count)),
        ]
