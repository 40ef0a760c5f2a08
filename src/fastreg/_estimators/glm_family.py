"""The parameters ``family``, ``link``, ``power`` and ``theta``, and the fitted family."""

import math
from collections.abc import Iterable
from typing import Any

from sklearn.utils import Tags

from fastreg._estimators.base import Fitted
from fastreg._estimators.classifier import LabelEstimator
from fastreg._estimators.parameters import NON_NEGATIVE, POSITIVE, Rule, create_choice_rule
from fastreg._io.binary_target import (
    BinarySource,
    apply_binary_classes,
    find_binary_classes,
    is_numeric_target,
)
from fastreg._io.dataset import Dataset
from fastreg._io.reader import Reader
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource
from fastreg._objective.links import LINKS
from fastreg._objective.losses import FAMILIES, create_family
from fastreg._objective.losses.base import Family, Loss
from fastreg._objective.losses.negative_binomial import NegativeBinomial
from fastreg._runtime.types import Array

DEFAULT_POWER = 1.5

FAMILY_RULES: dict[str, Rule] = {
    "family": create_choice_rule(*FAMILIES),
    "link": create_choice_rule("auto", *LINKS),
    "power": Rule(
        "0, or a number of 1 or more",
        lambda value: NON_NEGATIVE.accepts(value) and not 0 < value < 1,
    ),
    "theta": create_choice_rule("auto")
    | POSITIVE
    | Rule("np.inf", lambda value: isinstance(value, float) and value == math.inf),
}


def describe_family(loss: Loss) -> Fitted:
    """The fitted attributes from which ``FamilyMixin`` builds the family again."""
    fitted: Fitted = {"_family_name": loss.name}
    if not isinstance(loss, Family):
        return fitted
    if loss.link.name != loss.link_names[0]:
        fitted["_link_name"] = loss.link.name
    if loss.power is not None:
        fitted["_power"] = loss.power
    if isinstance(loss, NegativeBinomial):
        fitted |= {"theta_": loss.theta, "theta_stderr_": loss.theta_stderr}
        fitted["_estimates_theta"] = loss.estimates_theta
    return fitted


class FamilyMixin(LabelEstimator):
    """For a ``GeneralizedLinearModel`` whose parameters select the family.

    A binomial y of two labels is read as 0 and 1.
    """

    family: str
    link: str
    power: float
    theta: Any
    theta_: float
    theta_stderr_: float
    classes_: Array
    _family_name: str
    _link_name = "auto"
    _power = DEFAULT_POWER
    _estimates_theta: bool

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.power != DEFAULT_POWER and self.family != "tweedie":
            raise ValueError(f"power needs family='tweedie', not {self.family!r}.")
        if self.theta != "auto" and self.family != "negative_binomial":
            raise ValueError(f"theta needs family='negative_binomial', not {self.family!r}.")
        self._get_family()  # which checks the link

    def _get_family(self) -> Family:
        return create_family(self.family, self.link, self.power, self.theta)

    def _get_fitted_family(self) -> Family:
        self._check_is_fitted()
        if "theta_" in self.__dict__:
            return NegativeBinomial(
                self._link_name, self.theta_, self._estimates_theta, self.theta_stderr_
            )
        return create_family(self._family_name, self._link_name, self._power)

    @property
    def _encodes_target(self) -> bool:  # type: ignore[override]
        family = FAMILIES.get(str(self.family))
        return family is not None and family.is_binary

    def _has_labels(self, y: Any) -> bool:
        return self._encodes_target and not is_numeric_target(y)

    def _read_dataset(
        self, reader: Reader, X: Any, y: Any, weights: Any, schema: Schema | None, **extras: Any
    ) -> Dataset:
        data = super()._read_dataset(reader, X, y, weights, schema, **extras)
        if reader.encoding.is_batch or not self._encodes_target:
            return data
        classes = find_binary_classes(data) if schema is None else self.__dict__.get("classes_")
        return apply_binary_classes(classes, data)

    def _create_source(self, X: Any, y: Any, sample_weight: Any, **extras: Any) -> DataSource:
        return self._convert_stream(super()._create_source(X, y, sample_weight, **extras))

    def _create_batch_source(self, batches: Iterable[Any]) -> DataSource:
        return self._convert_stream(super()._create_batch_source(batches))

    def _convert_stream(self, source: DataSource) -> DataSource:
        return BinarySource(source) if source.dataset is None and self._encodes_target else source

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        family = FAMILIES.get(str(self.family))
        tags.target_tags.positive_only = family is not None and family.min_target >= 0
        return tags
