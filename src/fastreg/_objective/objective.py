"""The function that a fit minimizes."""

from dataclasses import dataclass

from fastreg._objective.losses.base import Loss
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty


@dataclass(slots=True)
class Objective:
    """Σ w·loss(y, intercept + x·coef + offset) + penalty(coef)."""

    loss: Loss
    penalty: ElasticNetPenalty
    fit_intercept: bool = True
