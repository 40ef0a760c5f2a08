"""The constraint that a model with an interaction also has the terms that it contains."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._io.schema import Schema
from fastreg._runtime.types import Array


@dataclass(frozen=True)
class Marginality:
    """Pairs of term indices, sorted by term: ``margins[i]`` is marginal to ``terms[i]``.

    A ``subset`` is a list of term indices or a mask. The relation is transitive.
    """

    terms: Array
    margins: Array
    term_count: int

    def get_margins(self, term: int) -> Array:
        return self.margins[slice(*np.searchsorted(self.terms, [term, term + 1]))]

    def add_margins(self, subset: Any) -> Array:
        """A mask of the subset and of its terms' margins."""
        mask = self._to_mask(subset)
        mask[self.margins[mask[self.terms]]] = True
        return mask

    def find_addable(self, subset: Any) -> Array:
        """A mask of the terms that have all their margins in the subset."""
        return ~self._to_mask(self.terms[~self._to_mask(subset)[self.margins]])

    def find_removable(self, subset: Any) -> Array:
        """A mask of the terms that are marginal to no term in the subset."""
        return ~self._to_mask(self.margins[self._to_mask(subset)[self.terms]])

    def _to_mask(self, subset: Any) -> Array:
        mask = np.zeros(self.term_count, bool)
        mask[subset] = True
        return mask


def find_marginality(schema: Schema) -> Marginality | None:
    """None if no term is marginal to another."""
    if schema.formula is None:
        return None
    terms, by_first_factor = schema.terms, defaultdict(list)
    for index, term in enumerate(terms):
        by_first_factor[term.factors[0].name].append(index)
    pairs = [
        (index, other)
        for index, term in enumerate(terms)
        for factor in term.factors
        for other in by_first_factor[factor.name]
        if len(terms[other].factors) < len(term.factors) and term.contains(terms[other])
    ]
    if not pairs:
        return None
    indices, margins = np.array(pairs, np.intp).T.copy()
    return Marginality(indices, margins, len(terms))


def add_margins(schema: Schema, support: Array) -> Array:
    """A mask of the terms in ``support`` and of their margins."""
    marginality = find_marginality(schema)
    return support if marginality is None else marginality.add_margins(support)
