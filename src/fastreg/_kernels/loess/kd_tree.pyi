from fastreg._runtime.types import Array

class KDTree:
    points: Array
    order: Array
    def __init__(self, points: Array, leaf_size: int) -> None: ...
    def find_radii(self, queries: Array, count: int, radii: Array) -> None: ...
