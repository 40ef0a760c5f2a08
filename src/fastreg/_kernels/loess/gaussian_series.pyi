from fastreg._kernels.loess.treecode import Treecode
from fastreg._runtime.types import Array

def fit_gaussian_series(
    treecode: Treecode, queries: Array, radii: Array, out: Array, start: int, stop: int
) -> None: ...
