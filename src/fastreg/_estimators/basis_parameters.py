"""From parameters to a basis: what the transformers and the basis models share."""

from typing import Any, ClassVar

import numpy as np

from fastreg._design.base import compute_scales
from fastreg._design.basis.monomials import VALUES_PER_TERM, count_terms
from fastreg._design.basis.polynomial import PolynomialExpansion
from fastreg._design.basis.radial import RBFExpansion, compute_neighbor_widths, select_centers
from fastreg._estimators.base import Estimator, Fitted
from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.parameters import (
    BOOLEAN,
    NONE,
    POSITIVE,
    Rule,
    create_choice_rule,
    create_integer_rule,
    create_list_rule,
)
from fastreg._io.arrays import read_numbers
from fastreg._io.basis import expand_schema, get_numeric_columns, split_numeric_and_categorical
from fastreg._io.dataset import Dataset
from fastreg._io.frames import read_series, wrap_frame
from fastreg._io.reader import read_vector
from fastreg._io.schema import Schema
from fastreg._moments.columns import compute_column_moments
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array

# Its square is finite, and the function is zero where the kernel clips distances.
_MAX_WIDTH = 1e140


def compute_input_statistics(data: Dataset) -> tuple[Array, Array]:
    """The mean and standard deviation of each numeric column. This is also the scan for NaN."""
    numeric, _ = split_numeric_and_categorical(data.X, data.schema)
    if not data.n_rows:
        return np.zeros(numeric.shape[1]), np.zeros(numeric.shape[1])
    columns = compute_column_moments(data)
    mean, variance = columns.mean, columns.variance
    if data.schema.categoricals:
        is_numeric = ~data.schema.is_categorical[data.schema.input_indices]
        mean, variance = mean[is_numeric], variance[is_numeric]
    return mean, compute_scales(mean, variance)


class BasisMixin(Estimator):
    """An estimator that expands its numeric columns."""

    _basis: Any

    def _require_memory(self, size: int, description: str, remedy: str) -> None:
        """Raise MemoryError if this estimator cannot hold a basis of ``size`` functions."""
        require_memory(VALUES_PER_TERM * size, description, remedy)

    def _get_expanded_names(self, schema: Schema) -> Array:
        return np.array(expand_schema(schema, self._basis).design_names, dtype=object)


class PolynomialMixin(BasisMixin):
    _rules: ClassVar[dict[str, Rule]] = {
        "degree": create_integer_rule(1),
        "interactions": BOOLEAN | create_choice_rule("only"),
    }
    degree: int
    interactions: bool | str
    _basis: PolynomialExpansion

    @property
    @use_snapshot
    def powers_(self) -> Array:
        """The power of each numeric column (across) in each term (down)."""
        self._check_is_fitted()
        columns, powers = self._basis.terms.factors
        table = np.zeros((len(columns), len(self._basis.center)), dtype=np.intp)
        np.add.at(table, (np.arange(len(columns))[:, None], columns), powers)
        return table

    def _count_terms(self, n_inputs: int) -> int:
        return count_terms(n_inputs, int(self.degree), self.interactions)

    def _create_raw_basis(self, schema: Schema, checks_memory: bool = True) -> PolynomialExpansion:
        p, degree = len(get_numeric_columns(schema)), int(self.degree)
        interactions = self.interactions if self.interactions == "only" else bool(self.interactions)
        size = min(self._count_terms(p), 10**100)  # to square as a float
        if checks_memory:
            self._require_memory(
                size,
                f"A polynomial of degree {degree} in {p:,} columns has {size:,} terms, and",
                "Use a lower degree, fewer columns or interactions=False.",
            )
        return PolynomialExpansion.create_raw(p, degree, interactions)


class RBFMixin(BasisMixin):
    _rules: ClassVar[dict[str, Rule]] = {
        "centers": create_integer_rule(1)
        | Rule("an array with a row for each", lambda value: np.ndim(value) > 0),
        "width": create_choice_rule("auto") | POSITIVE | create_list_rule(POSITIVE),
        "normalize": BOOLEAN,
        "scales": NONE | create_list_rule(POSITIVE),
    }
    centers: Any
    width: Any
    normalize: bool
    scales: Any
    _basis: RBFExpansion

    def _find_learned_parameter(self, schema: Schema) -> str | None:
        """The parameter that must be given, if the basis would otherwise depend on the rows."""
        if np.ndim(self.centers) == 0:
            return "centers"
        if self.scales is None and self.normalize and len(get_numeric_columns(schema)) > 1:
            return "scales (or normalize=False)"
        if isinstance(self.width, str) and not np.ptp(self._read_centers(schema), axis=0).any():
            return "width"
        return None

    def _fit_rbf_basis(self, data: Dataset) -> RBFExpansion:
        _, deviations = compute_input_statistics(data)
        if np.ndim(self.centers):
            return self._create_expansion(self._read_centers(data.schema), deviations)
        count = min(int(self.centers), data.n_rows)
        self._require_center_memory(count)
        numeric, _ = split_numeric_and_categorical(data.X, data.schema)
        centers = select_centers(numeric, data.weights, self._get_scales(deviations), count)
        return self._create_expansion(centers, deviations)

    def _create_given_basis(self, schema: Schema) -> RBFExpansion:
        """The basis, if nothing in it is learned from the rows."""
        centers = self._read_centers(schema)
        return self._create_expansion(centers, np.zeros(centers.shape[1]))

    def _require_center_memory(self, count: int) -> None:
        self._require_memory(count, f"A basis of {count:,} centers", "Use fewer.")

    def _create_expansion(self, centers: Array, deviations: Array) -> RBFExpansion:
        scales, width = self._get_scales(deviations), self.width
        if isinstance(width, str):
            width = compute_neighbor_widths((centers - centers[0]) / scales)
            if width is None:
                width = np.linalg.norm(deviations / scales) or 1.0
        elif np.ndim(width) and len(width) != len(centers):
            raise ValueError(f"width has {len(width)} entries, for {len(centers)} centers.")
        widths = np.full(len(centers), width, dtype=np.float64)
        if (extreme := widths[(widths < 1 / _MAX_WIDTH) | (widths > _MAX_WIDTH)]).size:
            raise ValueError(
                f"width must be between {1 / _MAX_WIDTH:g} and {_MAX_WIDTH:g}, but one is "
                f"{extreme[0]:g}. Change it, or the units of X."
            )
        return RBFExpansion(centers, widths, scales)

    def _get_scales(self, deviations: Array) -> Array:
        p = len(deviations)
        if self.scales is None:
            return np.where((deviations > 0) & bool(self.normalize and p > 1), deviations, 1.0)
        if len(self.scales) != p:
            raise ValueError(f"scales has {len(self.scales)} entries, for {p} numeric columns.")
        return read_vector(self.scales, "scales").copy()

    def _read_centers(self, schema: Schema) -> Array:
        given, columns = self.centers, get_numeric_columns(schema)
        if (frame := wrap_frame(given)) is not None:
            names = [schema.names[column] if schema.names else str(column) for column in columns]
            index_by_label = {str(label): index for index, label in enumerate(frame.columns)}
            if not (missing_names := [name for name in names if name not in index_by_label]):
                given = frame[:, [index_by_label[name] for name in names]].to_native()
            elif schema.names:
                raise ValueError(f"centers lacks these columns of X: {missing_names}.")
        values, _ = read_numbers(read_series(given, "centers"), "centers")
        centers = values[:, None] if values.ndim == 1 and len(columns) == 1 else values
        if centers.shape[1:] != (len(columns),) or not len(centers):
            raise ValueError(
                f"centers has shape {values.shape}, but needs a row for each center, with a value "
                f"for each of the {len(columns)} numeric columns of X."
            )
        if not np.isfinite(centers).all():
            raise ValueError("centers contains NaN or infinity.")
        self._require_center_memory(len(centers))
        return np.array(centers, dtype=np.float64, order="C")


def get_rbf_attributes(basis: RBFExpansion) -> Fitted:
    return {"centers_": basis.centers, "widths_": basis.widths, "scales_": basis.scales}
