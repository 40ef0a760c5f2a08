from fastreg._runtime.types import Array

def find_windows(
    x: Array,
    queries: Array,
    count: int,
    scale: float,
    radii: Array,
    windows: Array,
    first: int,
    last: int,
) -> None: ...
def fit_sliding_window(
    x: Array,
    weight: Array,
    y: Array,
    variance: Array,
    queries: Array,
    radii: Array,
    windows: Array,
    kernel: int,
    degree: int,
    tolerance: float,
    out: Array,
    start: int,
    stop: int,
) -> None: ...
