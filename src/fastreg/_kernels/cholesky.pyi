from typing import Any

from numpy.typing import NDArray

def factor_gram(
    gram: NDArray[Any], penalty: NDArray[Any] | None = None
) -> tuple[NDArray[Any], float]: ...
def solve_factored(factor: NDArray[Any], sides: NDArray[Any]) -> NDArray[Any]: ...
def solve_gram(
    factor: NDArray[Any], products: NDArray[Any], squares: NDArray[Any], norms: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any], float]: ...
