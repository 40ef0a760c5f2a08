"""The terms after a formula's bar as integer codes, and the removal of singletons."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels, factorize_column, validate_labels
from fastreg._kernels.fixed_effects.structure import copy_codes, peel_singletons
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.structure import FactorStructure
lazy from fastreg._io.formula.parser import get_absorbed_key


@dataclass(frozen=True)
class AbsorbedTerm:
    """A factor, or the combinations of several that occur. Every level has a row."""

    variables: tuple[str, ...]
    codes: Array
    levels: tuple[Array, ...]
    """For each variable, its label in each level of the term."""

    @property
    def name(self) -> str:
        return ":".join(self.variables)

    @property
    def level_count(self) -> int:
        return len(self.levels[0])


def read_absorbed_terms(data: Dataset, terms: Sequence[tuple[str, ...]]) -> list[AbsorbedTerm]:
    labels = {
        name: validate_labels(data.get_labels(get_absorbed_key(name)), f"Column {name!r}")
        for name in dict.fromkeys(name for variables in terms for name in variables)
    }
    return [combine_labels(variables, labels) for variables in terms]


def combine_labels(variables: tuple[str, ...], labels: dict[str, Labels]) -> AbsorbedTerm:
    first, *others = (labels[name] for name in variables)
    codes, levels = first.codes, [first.levels]
    for other in others:
        pairs = factorize_column(codes * len(other.levels) + other.codes, ":".join(variables))
        left, right = np.divmod(pairs.levels, len(other.levels))
        codes, levels = pairs.codes, [*(x[left] for x in levels), other.levels[right]]
    return AbsorbedTerm(variables, codes, tuple(levels))


def create_structure(terms: Sequence[AbsorbedTerm]) -> FactorStructure:
    return FactorStructure([term.codes for term in terms], [term.level_count for term in terms])


@dataclass(frozen=True)
class Singletons:
    """Rows that the effects fit exactly, because each is the last row of some level."""

    rows: Array
    """In the order of their removal."""
    levels: Array
    """The level that removed each, numbered as in the table of the structure of all rows."""
    codes: Array
    """Each one's level of every factor, numbered likewise."""
    spans: Sequence[slice]


def find_singletons(structure: FactorStructure, frequencies: Array | None = None) -> Singletons:
    """Recursively. A row whose frequency weight is not 1 is no singleton."""
    rows = levels = np.empty(0, np.intp)
    codes = np.empty((0, len(structure.codes)), np.int32)
    if structure.row_counts.min() == 1:
        codes = np.empty((structure.n_rows, len(structure.codes)), np.int32)
        for column, span in enumerate(structure.spans):
            copy_codes(structure.codes[column], span.start, codes[:, column])
        counts = structure.row_counts.copy()
        if frequencies is not None:
            counts[codes[frequencies != 1]] += 1
        rows, levels = structure.run_pass(lambda: peel_singletons(codes, counts))
    return Singletons(rows, levels, codes[rows], structure.spans)


def drop_rows(
    data: Dataset, terms: Sequence[AbsorbedTerm], rows: Array
) -> tuple[Dataset, list[AbsorbedTerm], list[Array]]:
    """The data and terms without some rows, and each term's former indices of its levels."""
    kept = np.delete(np.arange(data.n_rows), rows)
    new_terms, kept_levels, labels = [], [], {}
    for term in terms:
        selected = Labels(term.codes[kept], np.arange(term.level_count)).drop_unused_levels()
        levels = tuple(values[selected.levels] for values in term.levels)
        new_terms.append(replace(term, codes=selected.codes, levels=levels))
        kept_levels.append(selected.levels)
        for key, values in data.extras.items():
            if values is term.codes:  # such as clusters, which then need no copy of their own
                labels[key] = replace(
                    data.input_labels[key], codes=selected.codes, levels=levels[0]
                )
    others = {key: values for key, values in data.extras.items() if key not in labels}
    subset = replace(data, extras=others).take(kept)
    subset.extras |= {key: values.codes for key, values in labels.items()}
    subset.input_labels = data.input_labels | labels
    return subset, new_terms, kept_levels
