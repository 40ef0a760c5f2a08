import numpy as np

from fastreg._runtime.types import Array

WINDOW_ROWS: int

def draw_order(n_rows: int, generator: np.random.Generator | None) -> tuple[Array, ...]: ...
