"""Rows that the fixed effects of one or two terms separate, found exactly from the signs of y.

A row's sign is that of the infinite predictor which fits it, or 0 if a finite one does.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from fastreg._objective.losses.base import Family
from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.structure import FactorStructure

_SAMPLED_ROWS_PER_LEVEL = 30
_EDGE_WORK = 400


def compute_limit_signs(family: Family, y: Array) -> Array:
    signs = np.zeros(len(y))
    for bound in filter(math.isfinite, (family.min_target, family.max_target)):
        with np.errstate(over="ignore"):
            limit = family.link.compute_predictor(bound)
        if math.isinf(limit):
            signs += math.copysign(1, limit) * (y == bound)
    return signs


def find_perfect_levels(structure: FactorStructure, signs: Array) -> list[Array]:
    """For each factor and level, the sign that all its rows share, or else 0."""
    level_signs = np.trunc(structure.sum_levels(signs) / structure.row_counts)
    return [level_signs[span] for span in structure.spans]


def mark_perfect_rows(structure: FactorStructure, level_signs: Sequence[Array]) -> Array:
    is_perfect = np.zeros(structure.n_rows, bool)
    for codes, signs in zip(structure.codes, level_signs, strict=True):
        if signs.any():
            is_perfect |= (signs != 0).take(codes)
    return is_perfect


def mark_separated_rows(structure: FactorStructure, signs: Array) -> Array:
    """The rows that some pair of factors separates, even by way of many levels.

    Along a direction a − b of two factors' effects, no row's loss rises if a ≥ b where its sign is
    positive, a ≤ b where it is negative, and a = b elsewhere. With an edge for each inequality,
    a = b is forced exactly within the strongly connected components.
    """
    is_separated = np.zeros(structure.n_rows, bool)
    if not signs.any():
        return is_separated
    level_signs = find_perfect_levels(structure, signs)
    if not structure.secondary:
        return mark_perfect_rows(structure, level_signs)
    for first, second in combinations([structure.primary, *structure.secondary], 2):
        codes, other_codes = structure.codes[first], structure.codes[second]
        counts = structure.level_counts[first], structure.level_counts[second]
        if not level_signs[first].any() and _is_sample_connected(codes, other_codes, signs, counts):
            continue
        labels, other_labels = _label_components(codes, other_codes, signs, counts)
        is_separated |= labels.take(codes) != other_labels.take(other_codes)
    return is_separated


def _is_sample_connected(
    codes: Array, other_codes: Array, signs: Array, counts: tuple[int, int]
) -> bool:
    """Whether some of the first factor's levels connect all those of the second.

    If every level of the first has an edge from and to the second, the graph is one component.
    """
    is_sampled = np.arange(counts[0]) < _SAMPLED_ROWS_PER_LEVEL * math.prod(counts) / len(codes)
    for is_retry in (False, True):
        if 2 * np.count_nonzero(is_sampled) > counts[0]:
            break
        rows = np.flatnonzero(is_sampled.take(codes))
        _, labels = _label_components(codes[rows], other_codes[rows], signs[rows], counts)
        is_outside = labels != np.bincount(labels).argmax()
        if is_retry or not is_outside.any():
            return not is_outside.any()
        is_sampled[codes[is_outside.take(other_codes)]] = True
    return False


def _label_components(
    codes: Array, other_codes: Array, signs: Array, counts: tuple[int, int]
) -> list[Array]:
    """The strongly connected component of each level, for each of the two factors."""
    first, second = codes.astype(np.int32), other_codes.astype(np.int32) + counts[0]
    forward, backward = np.flatnonzero(signs >= 0), np.flatnonzero(signs <= 0)
    sources = np.concatenate([first.take(forward), second.take(backward)])
    targets = np.concatenate([second.take(forward), first.take(backward)])
    graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), (sum(counts),) * 2)
    _, labels = call_lapack(
        _EDGE_WORK * len(sources), lambda: connected_components(graph.tocsr(), connection="strong")
    )
    return np.split(labels, counts[:1])
