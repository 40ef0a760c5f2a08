"""Errors that say why a model has no standard errors, and how to get them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from fastreg._inference.inference import Inference
from fastreg._inference.partial_inference import PartialInference

_INFERENCE_MEMBERS = (
    "summary",
    "stderr_",
    "intercept_stderr_",
    "tvalues_",
    "pvalues_",
    "cov_",
    "covariance",
    "conf_int",
    "fvalue_",
    "f_pvalue_",
    "predict_interval",
    "influence",
    "wald_test",
    "anova",
    "vif",
    "marginal_effects",
)


class InferenceError(ValueError, AttributeError):
    """The fit has no standard errors. As an AttributeError, it makes ``hasattr`` false."""


@dataclass
class MissingMember:
    """A descriptor that raises on every access."""

    name: str
    reason: str

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise InferenceError(f"{owner.__name__} has no {self.name}: {self.reason}.")


def explain_missing_inference[Class: type](
    reason: str, *, fitted_attributes: tuple[str, ...] = ()
) -> Callable[[Class], Class]:
    """Make each inference member that a class lacks raise InferenceError with ``reason``.

    ``fitted_attributes`` names the members that the class sets in ``fit``.
    """

    def decorate(cls: Class) -> Class:
        for name in _INFERENCE_MEMBERS:
            if name not in fitted_attributes and not hasattr(cls, name):
                setattr(cls, name, MissingMember(name, reason))
        return cls

    return decorate


def check_has_level_covariance(inference: Inference, member: str) -> None:
    """For a member that needs the covariance of all coefficients."""
    if isinstance(inference, PartialInference):
        raise InferenceError(
            f"{member} needs the covariance of all coefficients, but with several categorical "
            "terms of this many levels, only the other columns have one. Refit with solver='qr'."
        )
