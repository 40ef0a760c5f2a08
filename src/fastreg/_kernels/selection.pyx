"""Branch-free column selection from a CSR matrix."""
from fastreg._kernels.rows cimport index_t


def filter_csr_entries(
    const index_t[::1] indices, const index_t[::1] indptr, const index_t[::1] new_index,
    index_t[::1] entries, index_t[::1] kept_indices, index_t[::1] kept_indptr, Py_ssize_t start,
    Py_ssize_t stop,
):
    """Append the entries of rows start:stop whose columns have a non-negative new_index.

    ``entries`` gets their positions in ``indices``, and ``kept_indices`` their new columns.
    Both need capacity for every entry.
    """
    cdef Py_ssize_t row, entry, count = kept_indptr[start]
    cdef index_t column
    with nogil:
        for row in range(start, stop):
            for entry in range(indptr[row], indptr[row + 1]):
                column = new_index[indices[entry]]
                entries[count], kept_indices[count] = entry, column
                count += column >= 0
            kept_indptr[row + 1] = count
