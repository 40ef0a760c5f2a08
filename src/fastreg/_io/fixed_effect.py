"""The fitted effects of an absorbed term, and their lookup for new rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from fastreg._design.categorical import MISSING, UNSEEN
from fastreg._io.categorical import CategoricalColumn, Encoding
from fastreg._io.labels import Labels, factorize_column, to_python_values
from fastreg._io.schema import CategoricalFeature
from fastreg._io.text_levels import LevelError
from fastreg._runtime.types import Array

_MAX_NULL_SUM = 1e-4
UNSEEN_INDEX, MISSING_INDEX = -1, -2


@dataclass(eq=False)
class FixedEffect:
    variables: tuple[str, ...]
    levels: tuple[Array, ...]
    """For each variable, its label in each level of the term."""
    estimates: Array
    """With a row for each level and a column for each target. In a GLM, a level whose rows are all
    separated is infinite if their y is constant, and otherwise NaN."""
    mean: Array
    """The effect of an unseen level, for each target."""
    null_values: Array | None = None
    """Random effects that sum to zero, over the terms, in each training row. They do so in a new
    row only if the data determine its prediction. None if they determine every prediction."""

    @property
    def name(self) -> str:
        return ":".join(self.variables)

    def __getstate__(self) -> dict[str, Any]:
        """Without the lookup tables."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def has_separated_levels(self) -> bool:
        return not np.isfinite(self.estimates).all()

    @cached_property
    def _lookup(self) -> tuple[list[CategoricalFeature], list[Array], Array]:
        """Each variable's labels, the sorted keys of each longer prefix, and each key's level."""
        features: list[CategoricalFeature] = []
        keys, codes = [], np.arange(len(self.estimates))
        for name, levels in zip(self.variables, self.levels, strict=True):
            is_single = len(self.variables) == 1
            labels = Labels(codes, levels) if is_single else factorize_column(levels, name)
            values = tuple(to_python_values(labels.levels))
            if features:
                prefixes, codes = np.unique(codes * len(values) + labels.codes, return_inverse=True)
                keys.append(prefixes)
            else:
                codes = labels.codes
            features.append(CategoricalFeature(0, values, (1 / len(values),) * len(values), False))
        return features, keys, np.argsort(codes)

    def _search_levels(self, columns: Mapping[str, Labels]) -> Array | None:
        """By bisection, for one numeric variable. None if that does not find every label."""
        levels, labels = self.levels[0], columns[self.variables[0]]
        kind = levels.dtype.kind
        if len(self.variables) > 1 or kind not in "iuf" or labels.levels.dtype.kind != kind:
            return None
        indices = levels.searchsorted(labels.levels)
        if (levels.take(indices, mode="clip") != labels.levels).any():
            return None
        return np.append(indices, MISSING_INDEX)[labels.codes]

    def find_levels(
        self, columns: Mapping[str, Labels], unknown: str, is_used: Array | None = None
    ) -> Array:
        """Each row's level. Raises LevelError for an unseen one in a row that ``is_used``."""
        if (codes := self._search_levels(columns)) is not None:
            return codes
        features, keys, level_by_key = self._lookup
        encoding, indices = Encoding(unknown=unknown), []
        for name, feature in zip(self.variables, features, strict=True):
            column = CategoricalColumn(name, columns[name], is_used, encoding)
            indices.append(column.create_design(feature).codes)
        sizes = [len(feature.levels) for feature in features]
        is_missing, is_unseen = (
            np.any([x == size + code for x, size in zip(indices, sizes, strict=True)], axis=0)
            for code in (MISSING, UNSEEN)
        )
        codes = indices[0].astype(np.intp)
        for prefixes, other, size in zip(keys, indices[1:], sizes[1:], strict=True):
            key = codes * size + other
            codes = np.minimum(prefixes.searchsorted(key), len(prefixes) - 1)
            is_unseen |= prefixes[codes] != key
        is_unseen &= ~is_missing
        is_invalid = is_unseen if is_used is None else is_unseen & is_used
        if unknown == "raise" and is_invalid.any():
            row = int(is_invalid.argmax())
            level = tuple(x.levels[i[row]] for x, i in zip(features, indices, strict=True))
            raise LevelError(
                f"The term {self.name!r} has the level {level!r} at row {row}, which the model has "
                "not seen. Pass unknown='mean' to predict with the average effect."
            )
        codes = level_by_key.take(codes, mode="clip")
        codes[is_unseen], codes[is_missing] = UNSEEN_INDEX, MISSING_INDEX
        return codes


def sum_fixed_effects(
    effects: Sequence[FixedEffect],
    columns: Mapping[str, Labels],
    unknown: str,
    allows_undetermined: bool = False,
    is_used: Array | None = None,
) -> Array:
    """Each row's effects, for each target. NaN if a label is missing or the sum is not determined.

    A row with an unseen level has that term's mean effect, and is not tested for determinacy. An
    infinite effect outweighs those that are finite or not determined. ``allows_undetermined``
    replaces a separated level's effect by the mean.
    """
    row_count = len(next(iter(columns.values())).codes)
    total, null_sums = np.zeros((row_count, len(effects[0].mean))), np.zeros(row_count)
    has_unseen, limits = np.zeros(row_count, bool), []
    has_limits = not allows_undetermined and any(x.has_separated_levels for x in effects)
    for effect in effects:
        levels = effect.find_levels(columns, unknown, is_used)
        values = effect.estimates.take(levels, axis=0, mode="clip")
        if allows_undetermined and effect.has_separated_levels:
            values = np.where(np.isfinite(values), values, effect.mean)
        if levels.min(initial=0) < 0:
            values[levels == UNSEEN_INDEX], values[levels == MISSING_INDEX] = effect.mean, np.nan
            has_unseen |= levels < 0
        if has_limits:
            is_limit = np.isinf(values) | (levels == MISSING_INDEX)[:, None]
            limits.append(np.where(is_limit, values, 0))
            values[is_limit] = 0
        total += values
        if effect.null_values is not None and not allows_undetermined:
            null_sums += effect.null_values.take(levels, mode="clip")
    total[(np.abs(null_sums) > _MAX_NULL_SUM) & ~has_unseen] = np.nan
    if has_limits:
        with np.errstate(invalid="ignore"):  # opposite limits give NaN
            limit = np.sum(limits, axis=0)
        np.copyto(total, limit, where=limit != 0)
    return total
