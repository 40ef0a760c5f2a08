"""Sums over rows that do not depend on the coefficients. They add up over batches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._kernels.moments import choose_shift
from fastreg._moments.columns import compute_column_moments
from fastreg._moments.target_correlations import TargetCorrelations
from fastreg._objective.losses.base import Loss, compute_weighted_sum
from fastreg._runtime.types import Array


@dataclass
class TargetSummary:
    """The sums over y, weights and offsets that a fit starts from, and an origin near X's mean."""

    n_samples: int
    total_weight: float
    target_sum: Any
    """Of ``Loss.sum_targets``."""
    offset_sum: float | None
    """Of ``Loss.compute_offset_terms``. None without an offset."""
    saturated_loss: float
    log_likelihood_constant: float
    is_weighted: bool
    log_weight_sum: float
    origin: Array
    schema: Schema
    correlations: TargetCorrelations | None = None
    """For a stream, where they would otherwise cost a pass of their own."""

    def __add__(self, other: TargetSummary) -> TargetSummary:
        if (self.offset_sum is None) != (other.offset_sum is None):
            raise ValueError("Some batches have an offset and some do not. Give it in all or none.")
        total_weight = self.total_weight + other.total_weight
        return TargetSummary(
            self.n_samples + other.n_samples,
            total_weight,
            self.target_sum + other.target_sum,
            None if other.offset_sum is None else (self.offset_sum or 0) + other.offset_sum,
            self.saturated_loss + other.saturated_loss,
            self.log_likelihood_constant + other.log_likelihood_constant,
            self.is_weighted or other.is_weighted,
            self.log_weight_sum + other.log_weight_sum,
            self.origin,
            self.schema.merge(self.total_weight / total_weight, other.schema),
            self.correlations and other.correlations and self.correlations + other.correlations,
        )


def summarize_targets(loss: Loss, data: Dataset, is_batch: bool = False) -> TargetSummary:
    check_target_domain(loss, data)
    y, weights, offset = data.y[:, 0], data.weights, data.extras.get("offset")
    terms = None if offset is None else loss.compute_offset_terms(y, offset)
    return TargetSummary(
        data.n_rows,
        data.total_weight,
        loss.sum_targets(y, weights),
        None if terms is None else compute_weighted_sum(terms, weights),
        *loss.compute_constants(y, weights),
        weights is not None,
        data.weight_summary[2],
        choose_shift(data.X.rows, weights)[0],
        data.schema,
        TargetCorrelations.from_data(data) if is_batch else None,
    )


def check_target_domain(loss: Loss, data: Dataset) -> None:
    y = data.y[:, 0]
    minimum, maximum = float(y.min()), float(y.max())
    if not math.isfinite(maximum - minimum):
        data.raise_non_finite()
    if minimum < loss.min_target or maximum > loss.max_target:
        first = ((y < loss.min_target) | (y > loss.max_target)).argmax()
        row = first if data.row_numbers is None else data.row_numbers[first]
        raise ValueError(
            f"y is {y[first]:g} at row {row}, but for the {loss.name} family it must be "
            f"{loss.domain_description}."
        )


@dataclass
class ColumnSummary:
    """The weighted mean and variance of each column."""

    total_weight: float
    mean: Array
    variance: Array

    def __add__(self, other: ColumnSummary) -> ColumnSummary:
        if not (self.total_weight and other.total_weight):
            return self if self.total_weight else other
        total_weight, difference = self.total_weight + other.total_weight, other.mean - self.mean
        fraction = other.total_weight / total_weight
        variance = (1 - fraction) * (self.variance + fraction * difference**2)
        return ColumnSummary(
            total_weight, self.mean + fraction * difference, variance + fraction * other.variance
        )


def summarize_columns(data: Dataset) -> ColumnSummary:
    if data.weights is not None and not data.weights.any():
        return ColumnSummary(0.0, *np.zeros((2, data.X.shape[1])))
    columns = compute_column_moments(data)
    return ColumnSummary(columns.total_weight, columns.mean, columns.variance)
