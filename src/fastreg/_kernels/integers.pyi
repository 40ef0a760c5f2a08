from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

class IntegerRows(Rows):
    def __init__(self, array: Array) -> None: ...
