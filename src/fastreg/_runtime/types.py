"""Type aliases and constants shared by every layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type RowIndexer = slice | NDArray[np.intp]

EPS = float(np.finfo(np.float64).eps)
