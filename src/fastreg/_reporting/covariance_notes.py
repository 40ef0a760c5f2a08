"""What a summary states about a fit's standard errors."""

from collections.abc import Sequence

import numpy as np

from fastreg._inference.covariance import CoefficientCovariance
from fastreg._inference.inference import Inference
from fastreg._inference.level_inference import LevelInference
from fastreg._inference.partial_inference import PartialCovariance
from fastreg._reporting.blocks import join_names, make_printable
from fastreg._reporting.fit_report import INTERCEPT_NAME
from fastreg._solvers.method_selection import MAX_GRAM_COLUMNS

_SCORE_UNITS = {"cluster": "cluster", "driscoll-kraay": "period"}
_PARTIAL_NOTE = (
    "The categorical terms with many levels were absorbed, so their coefficients and the intercept "
    "have no standard errors, and a robust F is nan."
)
_OMITTED_LEVELS_NOTE = (
    "The intercept and the largest categorical term have no standard errors, and F is nan: they "
    "are not computed for this many rows times lags, or for Newey-West with frequency weights."
)


def describe_covariance(inference: Inference) -> str:
    """How the standard errors were computed, for a summary's header and for comparisons."""
    description = _describe_cov_type(inference)
    return f"{description}, frequency weights" if inference.has_frequency_weights else description


def _describe_cov_type(inference: Inference) -> str:
    if inference.cov_type == "classical":
        return "classical"
    if inference.max_lag is not None:
        name = inference.cov_type.title()
        return f"{name} (max_lag={inference.max_lag}, {inference.n_periods:,} periods)"
    if inference.cov_type != "cluster":
        return f"robust ({inference.cov_type})"
    if not any(inference.cluster_names):
        return f"clustered ({inference.n_clusters:,} clusters)"
    columns = zip(inference.cluster_names, inference.cluster_counts, strict=True)
    return "clustered by " + " and ".join(f"{name} ({n:,} clusters)" for name, n in columns)


def explain_covariance(covariance: CoefficientCovariance, coef_names: Sequence[str]) -> list[str]:
    """The reason for each standard error or test that is NaN."""
    inference, notes = covariance.inference, []
    if isinstance(covariance, PartialCovariance):
        names = [coef_names[column] for column in covariance.other_columns.tolist()]
        return [*explain_covariance(covariance.within, names), _PARTIAL_NOTE]
    if not inference.df_resid and (inference.meat is not None or not inference.has_known_scale):
        notes.append("The fit has no residual degrees of freedom to estimate its errors from.")
    elif inference.is_exact_fit.any():
        notes.append(
            "The fit is exact: its residuals are rounding errors, so a coefficient of zero has "
            "no test (nan)."
        )
    if inference.unidentified_directions is None:
        return notes
    notes += explain_negative_eigenvalues(covariance, coef_names)
    has_levels = isinstance(inference, LevelInference)
    if isinstance(inference, LevelInference) and inference.omits_levels:
        return [*notes, _OMITTED_LEVELS_NOTE]
    if np.isnan(covariance.compute_stderr()[:, ~covariance.aliased]).any():
        unit = _SCORE_UNITS.get(inference.cov_type, "row (leverage 1)")
        notes.append(
            f"Some standard errors are nan: those coefficients depend on an effect that a "
            f"single {unit} determines, or on zero residuals, so cov_type="
            f"{inference.cov_type!r} cannot estimate their variance."
        )
        if has_levels and len(inference.cluster_counts) > 1:
            notes.append(
                "A level's standard error is also nan if its multi-way variance is negative."
            )
    rank = inference.model_df
    if rank and np.isnan(inference.f_value).any():
        cause = "the robust covariance of the coefficients is not positive definite"
        if inference.n_clusters and inference.n_clusters <= rank:
            cause = f"{inference.n_clusters:,} clusters cannot test {rank:,} coefficients"
        elif has_levels and rank >= MAX_GRAM_COLUMNS and not inference.cov_type.startswith("HC"):
            cause = (
                f"a joint test with this covariance is limited to {MAX_GRAM_COLUMNS:,} coefficients"
            )
        notes.append(f"F is nan: {cause}.")
    return notes


def explain_negative_eigenvalues(
    covariance: CoefficientCovariance, coef_names: Sequence[str]
) -> list[str]:
    notes = []
    if covariance.inference.is_floored:
        notes.append(
            "The multi-way covariance had negative eigenvalues, which were set to zero in "
            "standardized coordinates. More clusters would make it more reliable."
        )
        indices = np.flatnonzero(covariance.mark_negative_variances()).tolist()
        if names := [make_printable(coef_names[j - 1]) if j else INTERCEPT_NAME for j in indices]:
            notes.append(
                f"The variance of {join_names(names)} was negative before "
                "that, so a standard error and p-value there may be far too small."
            )
    return notes
