from fastreg._kernels.glm import LossKernel
from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

def validate_sparse_indices(
    indices: Array, indptr: Array, n_columns: int, start: int, stop: int
) -> tuple[bool, bool]: ...
def gather_product(
    data: Array,
    indices: Array,
    indptr: Array,
    values: Array,
    constant: Array | None,
    out: Array,
    start: int,
    stop: int,
) -> None: ...
def scatter_product(
    data: Array, indices: Array, indptr: Array, values: Array, out: Array, start: int, stop: int
) -> None: ...
def add_normal_product(
    data: Array,
    indices: Array,
    indptr: Array,
    vector: Array,
    constant: float,
    weights: Array | None,
    out: Array,
    start: int,
    stop: int,
) -> None: ...
def add_cross_products(
    data: Array,
    indices: Array,
    indptr: Array,
    dense: Rows,
    shift: Array,
    weights: Array | None,
    with_sparse: Array,
    with_dense: Array,
    low: int,
    high: int,
    start: int,
    stop: int,
) -> None: ...
def add_column_sums(
    data: Array,
    indices: Array,
    indptr: Array,
    is_csr: bool,
    values: Array,
    weights: Array | None,
    out: Array,
    start: int,
    stop: int,
) -> None: ...
def add_sparse_gradient(
    kernel: LossKernel,
    data: Array,
    indices: Array,
    indptr: Array,
    y: Array,
    coef: Array,
    intercept: float,
    out: Array,
    start: int,
    stop: int,
) -> None: ...
