"""Reading a y of labels, from memory, batches or Dask."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastreg._estimators.streaming import BatchEstimator
from fastreg._io.alignment import check_row_alignment
from fastreg._io.batches import Batch
from fastreg._io.classes import encode_target
from fastreg._io.dask_guard import check_not_dask
from fastreg._io.dataset import Dataset
from fastreg._io.reader import Reader
from fastreg._io.schema import Schema


class LabelEstimator(BatchEstimator):
    """Its datasets have y as codes into their own labels, which are ``input_labels["y"]``."""

    _encodes_target = True

    def _has_labels(self, y: Any) -> bool:
        """Otherwise y is read as numbers."""
        return True

    def _read_dataset(
        self, reader: Reader, X: Any, y: Any, weights: Any, schema: Schema | None, **extras: Any
    ) -> Dataset:
        if not self._encodes_target:
            return super()._read_dataset(reader, X, y, weights, schema, **extras)
        X, y, weights, extras = self._resolve_row_arguments(X, y, weights, schema, extras)
        check_not_dask(reader.owner, X=X, y=y)
        if y is None or not self._has_labels(y):  # None raises
            return super()._read_dataset(reader, X, y, weights, schema, **extras)
        if type(y) is not np.ndarray:  # the codes have no index
            check_row_alignment(X=X, y=y, sample_weight=weights, **extras)
        codes, labels = encode_target(y, reader.owner)
        data = super()._read_dataset(reader, X, codes, weights, schema, **extras)
        data.input_labels["y"] = labels
        name = getattr(y, "name", None)
        if name and isinstance(name, str) and schema is None and not data.schema.response_name:
            data.schema = replace(data.schema, response_name=name)
        return data

    def _call_on_batch(self, function: Callable[..., Any], batch: Batch) -> Any:
        def call_with_codes(X: Any, y: Any, **arguments: Any) -> Any:
            if y is not None and self._has_labels(y):
                y = encode_target(y, type(self).__name__)[0]
            return function(X, y=y, **arguments)

        return super()._call_on_batch(call_with_codes, batch)
