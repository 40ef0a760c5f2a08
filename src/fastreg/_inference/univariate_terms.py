"""F tests of each term of a formula against y, given only the terms that are marginal to it."""

from dataclasses import replace

import numpy as np

from fastreg._design.categorical import CategoricalDesign
from fastreg._design.composite import CompositeDesign
from fastreg._design.dense import DenseDesign
from fastreg._inference.univariate import UnivariateFits
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._moments.moments import compute_factored_moments
from fastreg._runtime.threads import limit_blas_threads
from fastreg._runtime.types import Array
from fastreg._solvers.subset.incremental_fit import ScaledColumns
from fastreg._solvers.subset.marginality import find_marginality


def find_joint_terms(schema: Schema) -> list[int]:
    """The terms of several columns, other than a full set of one factor's indicators."""
    complete = {feature.column for feature in schema.categoricals if not feature.drops_first}
    widths = np.bincount(schema.input_indices).tolist()
    return [index for index, width in enumerate(widths) if width > 1 and index not in complete]


def retest_terms(data: Dataset, fits: UnivariateFits, has_classes: bool) -> None:
    """Replace the entries of ``fits`` for interactions and joint terms, in one pass for each."""
    schema = data.schema
    marginality = find_marginality(schema)
    indices = set(find_joint_terms(schema)) | {
        x.column for x in schema.categoricals if x.drops_first
    }
    indices.update(() if marginality is None else marginality.terms.tolist())
    targets: CategoricalDesign | DenseDesign = DenseDesign(data.y)
    if has_classes:
        codes = data.y[:, 0].astype(np.int32)
        targets = CategoricalDesign(codes, np.zeros(codes.max() + 1))
    for index in indices:
        margins = [] if marginality is None else marginality.get_margins(index).tolist()
        columns = [column for term in (*margins, index) for column in schema.terms[term].columns]
        design = CompositeDesign([data.X.select_columns(np.array(columns)), targets])
        joined = replace(data, X=design, y=data.y[:, :0], schema=Schema(design.shape[1]))
        starts = [len(columns) - len(schema.terms[index].columns), len(columns)]
        test = _test_term(ScaledColumns(compute_factored_moments(joined), True), starts)
        fits.correlation[index], fits.df[index], fits.df_resid[index] = test


def _test_term(columns: ScaledColumns, starts: list[int]) -> tuple[float, int, int]:
    """The partial correlation and its degrees of freedom, from Pillai's trace.

    The columns are the margins', the term's and the targets, which begin at ``starts``.
    """
    rounding = columns.compute_rounding(columns.precision)
    varies = rounding < 1
    tolerance = np.linalg.norm(rounding[varies])

    def compute_basis(matrix: Array) -> Array:
        vectors, values, rotation = np.linalg.svd(matrix, full_matrices=False)
        if matrix.shape[1] == 1:  # keeps the sign of a correlation
            vectors *= rotation
        return vectors[:, values > tolerance]

    with limit_blas_threads(len(rounding) ** 3):
        margins, *others = np.split(columns.r_factor * varies / columns.scale, starts, axis=1)
        margins = compute_basis(margins)
        term, targets = (compute_basis(x - margins @ (margins.T @ x)) for x in others)
        cosines = term.T @ targets
    rank = min(cosines.shape)
    correlation = min(np.linalg.norm(cosines) / max(rank, 1) ** 0.5, 1.0)
    if cosines.size == 1 and others[0].shape[1] == others[1].shape[1] == 1:
        correlation *= np.sign(cosines.item())
    df_resid = columns.n_samples - 1 - margins.shape[1] - sum(cosines.shape) + rank
    return float(correlation), cosines.size, rank * df_resid
