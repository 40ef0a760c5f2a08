from typing import Any

from numpy.typing import NDArray

def scan_weights(weights: NDArray[Any], start: int, stop: int) -> tuple[float, float, float]: ...
