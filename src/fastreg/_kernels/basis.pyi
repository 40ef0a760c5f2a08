from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

class PolynomialRows(Rows):
    def __init__(
        self, source: Rows, origin: Array, steps: Array, gain: Array, damping: Array
    ) -> None: ...

class RadialRows(Rows):
    def __init__(
        self, source: Rows, origin: Array, multiplier: Array, centers: Array, rate: Array
    ) -> None: ...

def expand_sparse(
    data: Array,
    indices: Array,
    indptr: Array,
    multiplier: Array,
    offsets: Array,
    has_products: bool,
    has_powers: bool,
    out_data: Array,
    out_indices: Array,
    out_indptr: Array,
    start: int,
    stop: int,
) -> None: ...
def compute_basis_change_table(
    slope: Array,
    intercept: Array,
    gain: Array,
    damping: Array,
    other_gain: Array,
    other_damping: Array,
    degree: int,
) -> Array: ...
