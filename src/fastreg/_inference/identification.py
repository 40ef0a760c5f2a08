"""The directions in coefficient space whose variance a robust covariance cannot estimate.

If a combination of the columns is nonzero in only one cluster, or only one row, the fit forces
its score there to zero. The robust covariance is then zero in that direction, whatever y is.
It is also zero, by chance, if the combination is nonzero in only a few rows that have equal y.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import eigh, orth

from fastreg._inference.frequency_weights import get_counts, score_single_copies
from fastreg._inference.inference import Inference
from fastreg._inference.whitened_products import Scorer, sum_whitened_products
from fastreg._io.cluster_columns import get_cluster_names
from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels, concatenate_labels
from fastreg._io.source import DataSource, TransformedSource
from fastreg._moments.cholesky import try_cholesky
from fastreg._moments.triangular import factor_gram, invert_triangular
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import Array

_MIN_EIGENVALUE_RATIO = 1e-6  # a screening test: a false positive costs a pass over the rows
_MAX_PROBE_VARIANCE = 1e-9
_MIN_ZERO_RESIDUAL_LEVERAGE = 0.19  # 5 rows: a binary y is equal in 6% of such levels by chance
_MIN_PROJECTOR_EIGENVALUE = 0.99
_MIN_DISTINCT_SINGULAR_VALUE = 1e-3
_SAMPLE_ROWS_PER_COEFFICIENT = 20
_MIN_STRIDE = 8


def is_nearly_singular(matrix: Array, scale: float) -> bool:
    """Whether an eigenvalue is negligible beside ``scale`` or the largest diagonal entry."""
    shift = _MIN_EIGENVALUE_RATIO * max(scale, matrix.diagonal().max())
    if matrix.diagonal().min() <= shift:
        return True
    return try_cholesky(matrix - shift * np.eye(len(matrix)), None, 0) is None


def find_unidentified_directions(
    inference: Inference, source: DataSource, scorer: Scorer, clusters: dict[str, Labels]
) -> tuple[Array, Array]:
    """Orthonormal bases, in whitened coordinates, of the combinations within one cluster of any
    column, and of those together with the combinations that depend on rows without residuals.
    """
    bases, is_screened = [np.empty((inference.whitening.n_parameters, 0))], bool(clusters)
    for index, labels in enumerate(clusters.values()):
        key = "time" if "time" in clusters else index
        probed = TransformedSource(source, partial(_add_probes, key, _get_levels(labels)))
        if not _is_identified_in_sample(inference, probed, scorer):
            is_screened = False
            compute_weights = partial(_compute_probe_weights, scorer)
            moments = sum_whitened_products(inference.whitening, probed, compute_weights, 3)
            bases.append(_find_constant_probe(moments))
    within_clusters = _join_bases(bases)
    if is_screened:
        return within_clusters, within_clusters
    within_rows = _find_single_row_directions(inference, source, scorer)
    return within_clusters, _join_bases([within_clusters, within_rows])


def _join_bases(bases: list[Array]) -> Array:
    joined = np.hstack(bases)
    if sum(basis.size > 0 for basis in bases) < 2:
        return joined
    return call_lapack(
        4 * joined.size * len(joined), lambda: orth(joined, _MIN_DISTINCT_SINGULAR_VALUE)
    )


def _find_single_row_directions(inference: Inference, source: DataSource, scorer: Scorer) -> Array:
    """An orthonormal basis, in whitened coordinates, of the combinations that are nonzero only in
    rows of leverage 1, or in rows of high leverage whose residual is zero for some target.
    """
    whitening = inference.whitening
    leverage_form, tolerance = whitening.leverage_form, inference.leverage_tolerance
    if not inference.is_least_squares:  # a GLM's factor has the final weights only to within tol
        (gram,) = sum_whitened_products(
            whitening, source, lambda chunk: _get_factor_weights(scorer, chunk)[None], 1
        )
        correction = np.triu(invert_triangular(factor_gram(gram)[0]))
        leverage_form = whitening.create_form(matmul(whitening.matrix, correction))

    def compute_weights(chunk: Dataset) -> Array:
        weights = _get_factor_weights(scorer, chunk)
        leverage = leverage_form(chunk.X) * weights
        if (counts := get_counts(inference, chunk)) is not None:
            leverage /= counts
        is_selected = 1 - leverage < tolerance
        rows = np.flatnonzero(leverage > _MIN_ZERO_RESIDUAL_LEVERAGE)
        if rows.size:
            is_selected[rows] |= _has_zero_residual(inference, scorer, chunk.take(rows))
        return (weights * is_selected)[None]

    (projector,) = sum_whitened_products(whitening, source, compute_weights, 1)
    eigenvalues, vectors = call_lapack(4 * len(projector) ** 3, lambda: eigh(projector))
    return vectors[:, eigenvalues > _MIN_PROJECTOR_EIGENVALUE]


def _has_zero_residual(inference: Inference, scorer: Scorer, chunk: Dataset) -> Array:
    """Marks the rows that are fitted exactly for some target that has other residuals."""
    scores, weights = score_single_copies(inference, scorer, chunk)
    limits = inference.leverage_tolerance * inference.dispersion * ~inference.is_exact_fit
    return (np.square(scores) < (limits if weights is None else limits * weights[:, None])).any(1)


def _get_levels(labels: Labels) -> Labels:
    return replace(labels, codes=np.arange(len(labels.levels)))


def _add_probes(column: str | int, clusters: Labels, data: Dataset) -> Dataset:
    """Add the extra ``probe``: a value r from 0 to 1 that is distinct for each cluster.

    A combination within one cluster is an eigenvector of Σ r·w·u·uᵀ over whose rows r has no
    variance. That needs three matrices for any number of clusters. ``column`` is a key of the
    extras or the index of a cluster column, and ``clusters`` has one code for each cluster.
    """
    count, rng = len(clusters.codes), np.random.default_rng(0)
    probes = (rng.permutation(count) + rng.uniform(0.25, 0.75, count)) / count
    key = column if isinstance(column, str) else get_cluster_names(data)[column]
    labels = data.get_labels(key)
    if labels.levels is not clusters.levels:
        codes = concatenate_labels([clusters, _get_levels(labels)], key).codes
        probe_by_code = np.zeros(codes.max() + 1)
        probe_by_code[codes[:count]] = probes
        probes = probe_by_code[codes[count:]]
    return replace(data, extras=data.extras | {"probe": probes[labels.codes]})


def _compute_probe_weights(scorer: Scorer, chunk: Dataset) -> Array:
    probe, weights = chunk.extras["probe"], _get_factor_weights(scorer, chunk)
    return np.array([weights, weights * probe, weights * probe**2])


def _is_identified_in_sample(inference: Inference, probed: DataSource, scorer: Scorer) -> bool:
    """Fewer clusters than coefficients also make the covariance singular. A sample of rows with
    residuals that has full rank and no single-cluster direction shows that nothing else does.
    """
    whitening = inference.whitening
    stride = inference.n_samples // (_SAMPLE_ROWS_PER_COEFFICIENT * whitening.n_parameters)
    if stride < _MIN_STRIDE:
        return False

    def compute_weights(chunk: Dataset) -> Array:
        return _compute_probe_weights(scorer, chunk) * ~_has_zero_residual(inference, scorer, chunk)

    moments = sum_whitened_products(whitening, probed, compute_weights, 3, stride)
    return not (is_nearly_singular(moments[0], 0) or _find_constant_probe(moments).size)


def _find_constant_probe(moments: Array) -> Array:
    """The eigenvectors with no variance of r, from the sums of w·u·uᵀ times 1, r and r²."""
    gram, first, second = moments
    means, vectors = call_lapack(5 * len(gram) ** 3, lambda: eigh(first, gram))
    variances = np.einsum("ij,ij->j", vectors, matmul(second, vectors)) - means**2
    return vectors[:, variances < _MAX_PROBE_VARIANCE]


def _get_factor_weights(scorer: Scorer, chunk: Dataset) -> Array:
    weights = scorer(chunk)[1]
    return np.ones(chunk.n_rows) if weights is None else weights
