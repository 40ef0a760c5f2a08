"""The design of an additive model. It is never stored: a kernel expands blocks of the input."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastreg._design.additive.groups import Group, GroupLayout, Margin, Storage, get_numeric_index
from fastreg._design.base import Design
from fastreg._design.categorical import UNSEEN, CategoricalDesign
from fastreg._design.composite import CompositeDesign
from fastreg._design.dense import DenseDesign
from fastreg._design.reduction import parallel_sum
from fastreg._design.subsets import BlockDesign
from fastreg._kernels.additive import AdditiveRows, compute_ranges
from fastreg._kernels.moments import choose_shift
from fastreg._kernels.rows import Rows
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import EPS, Array, RowIndexer

_SEGMENT_WORK, _SEGMENT_PAIR_WORK = 50, 40


@dataclass(frozen=True)
class AdditiveInputs:
    """An input design, as numeric columns and the codes of its categorical parts."""

    numeric: Design
    codes: Array
    """int32, with a row for each entry of ``storage``."""
    storage: Storage = ()
    unseen_fractions: tuple[tuple[int, Array], ...] = ()
    """For each part that has an unseen level: its first column, and that level's encoding."""

    @staticmethod
    def from_design(design: Design) -> AdditiveInputs:
        composite = design if isinstance(design, CompositeDesign) else CompositeDesign([design])
        pairs = zip(composite.spans, composite.parts, strict=True)
        factors = {span.start: part for span, part in pairs if isinstance(part, CategoricalDesign)}
        codes = np.empty((len(factors), design.shape[0]), np.int32)
        if not factors:
            return AdditiveInputs(design, codes)
        for row, part in zip(codes, factors.values(), strict=True):
            row[:] = part.read_codes(slice(None))
        numeric = [part for part in composite.parts if not isinstance(part, CategoricalDesign)]
        numeric += [part.values for part in factors.values() if part.values is not None]
        return AdditiveInputs(
            CompositeDesign(numeric or [DenseDesign(np.empty((design.shape[0], 0)))]),
            codes,
            tuple((start, x.shape[1], x.values is not None) for start, x in factors.items()),
            tuple(
                (start, x.fractions) for start, x in factors.items() if UNSEEN in x.special_codes
            ),
        )

    def read_column(self, column: int) -> Array:
        """A numeric column, by its index in the input design."""
        index = get_numeric_index(self.storage, column)
        if isinstance(self.numeric, DenseDesign):
            return self.numeric.array[:, index].astype(np.float64, copy=False)
        return self.numeric.select_columns(np.array([index])).copy_shifted(np.zeros(1))[:, 0]

    def get_codes(self, first_column: int) -> Array:
        return self.codes[[start for start, _, _ in self.storage].index(first_column)]

    def take(self, indexer: RowIndexer) -> AdditiveInputs:
        codes = np.ascontiguousarray(self.codes[:, indexer])
        return replace(self, numeric=self.numeric.take(indexer), codes=codes)


def compute_input_ranges(design: Design) -> Array:
    """The minimum and the maximum of each numeric column, as two rows. Indicators have zeros."""
    composite = design if isinstance(design, CompositeDesign) else CompositeDesign([design])
    ranges = np.zeros((2, design.shape[1]))
    for span, part in zip(composite.spans, composite.parts, strict=True):
        if part.shape[1] and not isinstance(part, CategoricalDesign):
            work = 2 * part.row_work
            chunks = np.array(
                parallel_ranges(partial(compute_ranges, part.rows), part.shape[0], work)
            )
            ranges[:, span] = chunks[:, 0].min(axis=0), chunks[:, 1].max(axis=0)
    return ranges


class AdditiveDesign(BlockDesign):
    def __init__(self, inputs: AdditiveInputs, layout: GroupLayout) -> None:
        self.inputs, self.layout = inputs, layout
        self.encoding = layout.encode(inputs.storage)
        self.shape = (inputs.numeric.shape[0], layout.width)

    @property
    def rows(self) -> Rows:
        return self._create_rows(None)

    @property
    def row_work(self) -> float:
        return self.inputs.numeric.row_work + _SEGMENT_WORK * self.encoding.segment_count

    @property
    def _pair_work(self) -> float:
        return self.row_work + _SEGMENT_PAIR_WORK * (self.encoding.segment_count + 2) ** 2 / 2

    def take(self, indexer: RowIndexer) -> Design:
        return AdditiveDesign(self.inputs.take(indexer), self.layout)

    def _create_rows(self, origin: Array | None) -> AdditiveRows:
        """Only the dense columns are shifted by ``origin``."""
        inputs, encoding = self.inputs, self.encoding
        shift = np.zeros(inputs.numeric.shape[1])
        if origin is not None:
            shift[encoding.dense_inputs] = origin[encoding.dense_columns]
        tables = inputs.codes, encoding.groups, encoding.margins
        return AdditiveRows(
            inputs.numeric.rows, shift, *tables, self.layout.width, encoding.segment_count
        )

    def dot(self, coef: Array, origin: Array | None = None, constant: Array | None = None) -> Array:
        out = np.full((self.shape[0], coef.shape[1]), 0.0 if constant is None else constant)
        if origin is not None and (remainder := np.where(self.layout.is_dense, 0, origin)).any():
            out -= np.einsum("j,jk", remainder, coef)
        rows = self._create_rows(origin)
        for vector, column in zip(np.ascontiguousarray(coef.T), out.T, strict=True):
            parallel_ranges(partial(rows.add_dot, vector, column), len(out), self.row_work)
        return out

    def compute_cross_products(
        self, y: Array, y_shift: float, weights: Array | None, sums_splines: bool
    ) -> tuple[Array, Array, Array]:
        """Σ w·z·zᵀ for z = [[x y] − shift, 1], that shift, and the unweighted sums of the splines.

        Those sums omit levels and multipliers, and are zero unless ``sums_splines``.
        """
        (n, width), encoding = self.shape, self.encoding
        shift = np.append(np.zeros(width), y_shift)
        if encoding.dense_columns.size:
            numeric_shift, _ = choose_shift(self.inputs.numeric.rows, weights)
            shift[encoding.dense_columns] = numeric_shift[encoding.dense_inputs]
        rows = self._create_rows(shift)

        def add_range(sums: Array, start: int, stop: int) -> None:
            spline_sums = sums[-1] if sums_splines else None
            rows.add_cross_products(y, y_shift, weights, sums, spline_sums, start, stop)

        sums = parallel_sum(add_range, (width + 5, width + 4), n, self._pair_work)
        half = sums[: width + 2, : width + 2]
        with np.errstate(invalid="ignore", over="ignore"):  # the caller reports them
            return half + half.T, shift, sums[-1, :width].copy()

    def compute_quadratic_forms(self, matrix: Array, origin: Array) -> Array:
        """zᵀ·matrix·z for each z = [x − origin, 1, 0, 0, 0]. ``origin`` is 0 unless dense."""
        out, rows = np.empty(self.shape[0]), self._create_rows(origin)
        parallel_ranges(partial(rows.write_quadratic_forms, matrix, out), len(out), self._pair_work)
        return np.maximum(out, 0, out=out)

    def compute_precision(self) -> Array:
        """The relative rounding error of each column. A spline magnifies that of its input."""
        numeric, encoding = self.inputs.numeric, self.encoding
        inputs = np.full(numeric.shape[1], numeric.precision)
        precision = np.full(self.shape[1], EPS)
        precision[encoding.dense_columns] = inputs[encoding.dense_inputs]
        margins = encoding.margins.tolist()
        for span, (*_, first, stop) in zip(
            self.layout.spans, encoding.groups.tolist(), strict=True
        ):
            for column, lower, scale, interval_count, _ in margins[first:stop]:
                precision[span] += inputs[int(column)] * (abs(lower) * scale / interval_count + 1)
        return precision


def evaluate_splines(margins: tuple[Margin, ...], points: Array) -> Array:
    """The dense product of ``margins`` at some points, which have a column for each margin."""
    group = Group(margins=tuple(replace(x, column=index) for index, x in enumerate(margins)))
    inputs = AdditiveInputs.from_design(DenseDesign(points))
    return AdditiveDesign(inputs, GroupLayout([group], len(margins))).to_dense()[:, : group.width]
