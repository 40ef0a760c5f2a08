from fastreg._runtime.types import Array

def filter_csr_entries(
    indices: Array,
    indptr: Array,
    new_index: Array,
    entries: Array,
    kept_indices: Array,
    kept_indptr: Array,
    start: int,
    stop: int,
) -> None: ...
