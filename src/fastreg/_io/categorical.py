"""Categorical columns: their levels, and the codes of their one-hot encoding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._design.categorical import MISSING, REFERENCE, UNSEEN, CategoricalDesign
from fastreg._io.arrays import describe_first_text
from fastreg._io.labels import Labels, to_python_values
from fastreg._io.schema import CategoricalFeature, Category, get_base_type
from fastreg._io.text_levels import (
    LevelError,
    describe_pair,
    find_blank_levels,
    is_blank,
    is_placeholder,
    normalize_text,
    validate_text_levels,
)
from fastreg._io.text_patterns import find_dates, find_numbers
from fastreg._kernels.categorical import sum_by_label
from fastreg._runtime.types import Array

_MIN_IDENTIFIERS = 20
_MAX_SAMPLE_SIZE = 200
_MAX_LOOPED_LEVELS = 50  # up to this many, a Python loop is faster than NumPy's calls
_DTYPE_REMEDY = "If they are categories, give the column a categorical type."


@dataclass
class Encoding:
    """How categorical columns become indicators."""

    reference_levels: str = "none"
    """Which features drop their first level: "all", "none", or "later" for all but the first."""
    unpenalized: frozenset[int | str] = frozenset()
    """Input columns, or terms by index or name, that drop their first level in any case."""
    is_batch: bool = False
    """Whether these are some rows of a stream, where a declared level may first appear later."""
    unknown: str = "raise"
    validates_levels: bool = True
    """If False, no level raises LevelError, and an unseen one is encoded as the mean."""
    has_frequency_weights: bool = False
    """Whether a formula's knots and scales count each row as often as its weight."""

    def drops_first(self, position: int, is_first: bool) -> bool:
        if self.reference_levels == "later" and not is_first:
            return True
        return self.reference_levels == "all" or position in self.unpenalized

    def finalize_features(
        self, categoricals: tuple[CategoricalFeature, ...]
    ) -> tuple[CategoricalFeature, ...]:
        """The features of a stream, as they would be learned from all its rows at once."""
        return tuple(
            self.create_feature(
                feature.column, feature.level_fractions, not number, keeps_all=False
            )
            for number, feature in enumerate(categoricals)
        )

    def create_feature(
        self, position: int, fractions: dict[Category, float], is_first: bool, keeps_all: bool
    ) -> CategoricalFeature:
        kept = fractions
        if not (keeps_all or all(fractions.values())):
            kept = {level: fraction for level, fraction in fractions.items() if fraction}
        # A single level is kept, as a constant column, so that each input column has a coefficient.
        drops_first = self.drops_first(position, is_first) and len(kept) > 1
        return CategoricalFeature(position, tuple(kept), tuple(kept.values()), drops_first)


@dataclass
class CategoricalColumn:
    """One column of a frame. Its levels count only in rows whose weight is not zero."""

    name: Any
    labels: Labels
    weights: Array | None
    encoding: Encoding

    def compute_level_fractions(self) -> dict[Category, float]:
        """Each level's fraction of the total weight. Blank text is not a level."""
        levels = to_python_values(self.labels.levels)
        totals = sum_by_label(self.labels.codes, self.weights, len(levels))[1:]
        if self.labels.levels.dtype.kind not in "biufmM" and (blanks := find_blank_levels(levels)):
            levels, totals = [x for x in levels if not is_blank(x)], np.delete(totals, blanks)
        return dict(zip(levels, (totals / (totals.sum() or 1)).tolist(), strict=True))

    def create_feature(self, position: int, is_first: bool) -> CategoricalFeature:
        labels, encoding, fractions = self.labels, self.encoding, self.compute_level_fractions()
        keeps_all = labels.is_declared and encoding.is_batch
        if len(labels.codes) and not fractions:
            if not keeps_all:
                raise ValueError(f"Column {self.name!r} has only missing values. Drop it.")
            # One indicator to hold the NaNs. A batch that keeps no row does not fix the schema.
            fractions = {"(missing)": 0.0}
        feature = encoding.create_feature(position, fractions, is_first, keeps_all)
        if encoding.validates_levels and not labels.is_declared:
            is_present = np.ones(len(labels.levels) + 1, bool)
            is_present[[*find_blank_levels(labels.levels.tolist()), -1]] = False
            is_counted = is_present[labels.codes] & (self.weights is None or self.weights != 0)
            validate_categorical_column(
                self.name, list(feature.levels), int(is_counted.sum()), labels
            )
        return feature

    def create_design(self, feature: CategoricalFeature) -> CategoricalDesign:
        """The indicators of ``feature``. A missing label gives NaN, like any missing number."""
        width = len(feature.levels) - feature.drops_first
        values = tuple(to_python_values(self.labels.levels))
        if (
            len(values) > _MAX_LOOPED_LEVELS
            and values == feature.levels
            and (self.encoding.is_batch or all(feature.fractions))
        ):
            codes = np.arange(-1, len(values), dtype=np.int32) - feature.drops_first
            codes[codes < 0], codes[0] = width + REFERENCE, width + MISSING
            return CategoricalDesign(self.labels.codes, feature.encoded_fractions, codes)
        index_by_level = feature.index_by_level

        def get_code(level: Category) -> int:
            index = index_by_level.get(level)
            if index is None or not (feature.fractions[index] or self.encoding.is_batch):
                return width + (MISSING if is_blank(level) else UNSEEN)
            return (
                index - feature.drops_first if index >= feature.drops_first else width + REFERENCE
            )

        table = [width + MISSING, *map(get_code, values)]
        design = CategoricalDesign(
            self.labels.codes, feature.encoded_fractions, np.array(table, np.int32)
        )
        if self.encoding.validates_levels and width + UNSEEN in table:
            unseen_rows = design.find_rows(UNSEEN)
            if self.weights is not None:
                unseen_rows = unseen_rows[self.weights[unseen_rows] != 0]
            self._check_unseen_levels(unseen_rows, feature)
        return design

    def _check_unseen_levels(self, rows: Array, feature: CategoricalFeature) -> None:
        """Raise LevelError unless ``unknown="mean"`` and no level in ``rows`` is misspelled."""
        levels, codes = to_python_values(self.labels.levels), self.labels.codes
        for row in rows[np.sort(np.unique(codes[rows], return_index=True)[1])]:
            level = levels[codes[row]]
            found = f"Column {self.name!r} has the level {level!r} at row {row}"
            if feature.levels and get_base_type(level) not in feature.level_types:
                example = feature.levels[0]
                raise LevelError(
                    f"{found}, of type {type(level).__name__}, but the model's levels have type "
                    f"{type(example).__name__}, such as {example!r}. Convert the column."
                )
            if not self.labels.is_declared:
                validate_text_levels([level], f"Column {self.name!r}")
                known = feature.level_by_normalized_text.get(normalize_text(str(level)))
                if known is not None and known != level:
                    raise LevelError(
                        f"{found}, which the model has not seen. Use the model's spelling of "
                        f"{describe_pair(known, level)}."
                    )
            if self.encoding.unknown == "raise":
                remedy = "Pass unknown='mean' to predict with the average effect."
                if self.encoding.is_batch:
                    remedy = (
                        "Give the column a categorical type that declares every level from the "
                        "first batch on, and pass that batch to partial_fit or fit_batches, not "
                        "to fit."
                    )
                raise LevelError(f"{found}, which the model has not seen. {remedy}")


def validate_categorical_column(
    name: str, levels: list[Category], n_rows: int, labels: Labels | None = None
) -> None:
    """Raise LevelError for text that is not a clean category. ``labels`` lets it name a row."""
    sample = [str(level) for level in levels[:: 1 + len(levels) // _MAX_SAMPLE_SIZE]]
    sample = [text for text in sample if not is_placeholder(text) and text.lower() != "none"]
    for find_matches, kind in ((find_dates, "dates"), (find_numbers, "numbers")):
        if len(matches := find_matches(sample)) > len(sample) / 2:
            cell = ""
            if labels is not None and kind == "numbers":
                cell = f" Check {describe_first_text(labels)}."
            raise LevelError(
                f"Column {name!r} is text, but its values look like {kind}, such as "
                f"{matches[0]!r}.{cell} Convert it to numbers. {_DTYPE_REMEDY}"
            )
    if len(levels) >= max(_MIN_IDENTIFIERS, 0.9 * n_rows):
        raise LevelError(
            f"Column {name!r} has {len(levels):,} different values in {n_rows:,} rows, like row "
            f"identifiers. Drop it. {_DTYPE_REMEDY}"
        )
    validate_text_levels(levels, f"Column {name!r}")
