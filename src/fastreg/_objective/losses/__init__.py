"""Loss functions, one in each module, and the registry of GLM families."""

from functools import lru_cache

from fastreg._objective.losses.base import Family
from fastreg._objective.losses.binomial import Binomial, QuasiBinomial
from fastreg._objective.losses.gamma import Gamma
from fastreg._objective.losses.gaussian import Gaussian
from fastreg._objective.losses.inverse_gaussian import InverseGaussian
from fastreg._objective.losses.negative_binomial import NegativeBinomial
from fastreg._objective.losses.poisson import Poisson, QuasiPoisson
from fastreg._objective.losses.tweedie import Tweedie

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        Gaussian(),
        Binomial(),
        Poisson(),
        Gamma(),
        InverseGaussian(),
        Tweedie(),
        NegativeBinomial(),
        QuasiPoisson(),
        QuasiBinomial(),
    )
}
"""Each with its default link and parameters."""

_NAME_BY_POWER = {0.0: "gaussian", 1.0: "quasipoisson", 2.0: "gamma", 3.0: "inverse_gaussian"}


@lru_cache
def create_family(
    name: str, link: str = "auto", power: float = 1.5, theta: float | str = "auto"
) -> Family:
    """From the parameters of ``GLM``. Raises ValueError if the family does not take the link."""
    if name == "negative_binomial":
        if isinstance(theta, str):
            return NegativeBinomial(link)
        return NegativeBinomial(link, float(theta), estimates_theta=False)
    if name == "tweedie":
        if power not in _NAME_BY_POWER:
            return Tweedie(link, float(power))
        name, link = _NAME_BY_POWER[power], "log" if link == "auto" else link
    return type(FAMILIES[name])(link)
