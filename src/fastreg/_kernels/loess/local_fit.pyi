KERNELS: dict[str, int]
OUTPUT_INDICES: tuple[int, int, int, int]

def count_terms(n_predictors: int, degree: int) -> int: ...
