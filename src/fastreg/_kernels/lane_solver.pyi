from fastreg._runtime.types import Array

class LaneSolver:
    p: int
    def __init__(self, precision: Array, alpha: float, fit_intercept: bool) -> None: ...
