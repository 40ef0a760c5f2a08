"""The training rows, wherever they are stored: in memory, in batches or on Dask workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema


class DataSource(ABC):
    """Rows that a solver reads through ``map_reduce``, one pass per call."""

    dataset: Dataset | None = None
    """All the rows, if they are in memory."""
    n_dropped: int = 0
    """Rows dropped for missing values. Valid after the first pass."""

    @abstractmethod
    def map_reduce[Result](self, function: Callable[[Dataset], Result]) -> Result:
        """Apply ``function`` to each non-empty batch, and add the results in row order."""

    def require_multiple_passes(self, requester: str) -> None:
        """Raise TypeError if the rows can be read only once. Messages name ``requester``."""
        return

    def drop_absent_levels(self, schema: Schema) -> bool:
        """Omit from later passes the levels that no row had in the pass that gave ``schema``.

        Returns whether there were any.
        """
        return False


class MemorySource(DataSource):
    """One batch that holds all the rows."""

    dataset: Dataset

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.n_dropped = dataset, dataset.n_dropped

    def map_reduce[Result](self, function: Callable[[Dataset], Result]) -> Result:
        return function(self.dataset)


class TransformedSource(DataSource):
    """Another source with ``transform`` applied to each batch in each pass."""

    def __init__(self, source: DataSource, transform: Callable[[Dataset], Dataset]) -> None:
        self._source, self._transform = source, transform

    def map_reduce[Result](self, function: Callable[[Dataset], Result]) -> Result:
        transform = self._transform  # a Dask task must not refer to the source
        return self._source.map_reduce(lambda data: function(transform(data)))
