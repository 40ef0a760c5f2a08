"""What the selectors share: a mask of the input columns or terms, and a transform by it."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils._set_output import _get_output_config

from fastreg._estimators.base import Estimator, warn
from fastreg._estimators.concurrency import snapshot_transformer_methods, use_snapshot
from fastreg._estimators.parameters import BOOLEAN, create_integer_rule, format_terms
from fastreg._io.categorical import Encoding
from fastreg._io.column_selection import (
    select_array_columns,
    select_frame_columns,
    select_sparse_columns,
)
from fastreg._io.dask_guard import check_not_dask
from fastreg._io.formula.schema import FormulaSchema
from fastreg._io.frames import wrap_feature_frame
from fastreg._io.missing import find_incomplete_rows
from fastreg._io.schema import Schema
from fastreg._io.term_selection import create_submodel_schema
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array


@snapshot_transformer_methods
class Selector(SelectorMixin, Estimator):
    _requires_terms = True

    support_: Array

    def transform(self, X: Any) -> Any:
        """The chosen columns, with their values and types as they are.

        With a ``formula``, a dense matrix of the chosen terms' columns, in treatment coding.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A frame's columns are matched by name, and a frame of the same library is returned.
        """
        reader = self._get_prediction_reader()
        check_not_dask(reader.owner, X=X)
        if (schema := self._selected_schema) is not None:
            design, _ = reader.read_features(X, schema)
            if not self._find_chosen().size:
                return np.empty(design.shape)
            with use_threads(self.n_jobs):
                find_incomplete_rows(design, schema, self.missing)
                return design.copy_shifted(np.zeros(design.shape[1]))
        # Unseen levels are validated by the next step of a pipeline.
        reader = replace(reader, encoding=Encoding(validates_levels=False))
        is_array = type(X) is np.ndarray or sparse.issparse(X)
        frame = None if is_array else wrap_feature_frame(X, self._schema)
        design, _ = reader.read_features(X if frame is None else frame, self._schema)
        with use_threads(self.n_jobs):
            self._find_incomplete_rows(design)
        chosen = self._find_chosen()
        if frame is not None:
            output = _get_output_config("transform", self)["dense"]
            return select_frame_columns(frame, self._schema, chosen, output)
        if sparse.issparse(X):
            return select_sparse_columns(X if X.format == "csc" else X.tocsr(), chosen)
        with use_threads(self.n_jobs):
            return select_array_columns(np.asanyarray(X), chosen)

    def inverse_transform(self, X: Any) -> Any:
        """X with a column of zeros for each column that was not chosen.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_selected_features)
            The result of ``transform``, for a selector without a ``formula``.
        """
        if self._selected_schema is not None:
            raise ValueError("inverse_transform cannot recover X from the terms of formula.")
        return super().inverse_transform(X)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The names of the columns that ``transform`` returns.

        Parameters
        ----------
        input_features : array of str, optional
            The names of X's columns, if it had none. A ``formula`` supplies its own.
        """
        if (schema := self._selected_schema) is None:
            return super().get_feature_names_out(input_features)
        return np.array(schema.design_names, dtype=object)

    @property
    @use_snapshot
    def term_names_(self) -> Array:
        """The name of each entry of ``support_``: an input column, or a term of ``formula``."""
        self._check_is_fitted()
        return np.array(self._schema.input_names, dtype=object)

    @property
    @use_snapshot
    def formula_(self) -> str:
        """``formula`` with only the chosen terms, for fitting another model."""
        if (schema := self._selected_schema) is None:
            raise AttributeError(f"formula_ needs a {type(self).__name__} with a formula.")
        return schema.text

    @property
    def _selected_schema(self) -> FormulaSchema | None:
        """The chosen terms, as least squares codes them."""
        self._check_is_fitted()
        if not isinstance(schema := self._schema, FormulaSchema):
            return None
        chosen = np.flatnonzero(self.support_).tolist()
        return create_submodel_schema(schema, chosen, self._has_intercept)

    def _find_chosen(self) -> Array:
        chosen = np.flatnonzero(self.support_)
        if not chosen.size:
            warn(
                f"{type(self).__name__} chose no column, because none improves the prediction of y."
            )
        return chosen

    def _get_support_mask(self) -> Array:
        self._check_is_fitted()
        return self.support_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def compute_ranks(*keys: Array) -> Array:
    """Ranks from 1 in lexicographic order of the keys, with ties broken by position."""
    ranks = np.empty(len(keys[0]), np.intp)
    ranks[np.lexsort(keys[::-1])] = np.arange(1, len(ranks) + 1)
    return ranks


def read_keep(keep: Any, schema: Schema) -> tuple[int, ...]:
    """The positions of input columns, from their positions, their names or a mask."""
    if keep is None:
        return ()
    entries, p = np.atleast_1d(np.asarray(keep, dtype=object)).tolist(), schema.n_features
    if entries and all(map(BOOLEAN.accepts, entries)):
        if len(entries) != p:
            raise ValueError(f"keep is a mask of {len(entries)} entries, but X has {p} columns.")
        return tuple(np.flatnonzero(entries).tolist())
    positions = set()
    for entry in entries:
        if isinstance(entry, str) and entry in (schema.names or ()):
            positions.add(schema.input_names.index(entry))
        elif create_integer_rule(-p).accepts(entry) and entry < p:
            positions.add(int(entry) % p)
        elif schema.formula is not None:
            raise ValueError(
                f"keep has {entry!r}, but the terms of formula are {format_terms(schema)}."
            )
        else:
            raise ValueError(
                f"keep has {entry!r}, which is not the name or position of one of X's {p} columns. "
                "A number is a position: write a name as text."
            )
    return tuple(sorted(positions))
