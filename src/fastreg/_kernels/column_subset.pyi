from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

class ColumnSubsetRows(Rows):
    def __init__(self, source: Rows, columns: Array) -> None: ...

def copy_columns(
    rows: Rows, origin: Array, scale: Array, slots: Array, out: Array, start: int, stop: int
) -> None: ...
