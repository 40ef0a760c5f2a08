"""The size thresholds and cost models that select a method.

They change the time and memory of a fit, not its result. Costs are in multiply-adds, the unit of
``Design.row_work``. Tolerances that decide accuracy stay with their algorithms.
"""

from fastreg._design.base import Design
from fastreg._design.composite import split_categorical
from fastreg._design.layout import get_contiguous_rows
from fastreg._moments.scatter import GRAM_COPIES
from fastreg._runtime.memory import fits_in_memory
from fastreg._runtime.threads import READ_COST
from fastreg._runtime.types import Array

# The Gram matrix against passes over the rows

SMALL_GRAM_COLUMNS = 200
"""Up to this size, a Gram matrix costs less than the setup of any other method."""
CHEAP_GRAM_COLUMNS = 1_500
"""Up to this size, it is factored in tens of milliseconds, which inference alone justifies."""
MAX_GRAM_COLUMNS = 4_096
"""Above this size, its memory (130 MB a copy) and cubic factorization outweigh iteration."""
_PASS_OVERHEAD = 2e6  # the interpreter's time for one iteration


def _estimate_pass_work(design: Design) -> float:
    return 1.5 * design.shape[0] * design.row_work + _PASS_OVERHEAD


def _estimate_factorization_work(design: Design) -> float:
    p = design.shape[1]
    return p**3 / 6 + 150 * p * p


def estimate_gram_passes(design: Design) -> float:
    """The cost of forming and factoring the Gram matrix, in passes over the design."""
    work = design.shape[0] * design.gram_row_work + _estimate_factorization_work(design)
    return work / _estimate_pass_work(design)


def is_wide(n_rows: int, n_columns: int) -> bool:
    """Whether the n × n kernel matrix of the dual form is cheaper than the Gram matrix."""
    return n_columns > max(n_rows, SMALL_GRAM_COLUMNS)


def prefers_gram(design: Design, pass_count: float) -> bool:
    """Whether the Gram matrix costs less than a method that makes ``pass_count`` passes."""
    n, p = design.shape
    if p <= SMALL_GRAM_COLUMNS:
        return True
    if is_wide(n, p) or not fits_in_memory(GRAM_COPIES * p * p):
        return False
    return estimate_gram_passes(design) <= pass_count


# Gradient methods and subset search

MAX_SGD_REFERENCE_COLUMNS = 300
"""Up to this size, SGD checks its convergence against a direct solution, and above by L-BFGS."""
MIN_RANK_TEST_COLUMNS = 100
"""From this size, one rank test of all columns costs a subset search less than a test of each."""
MIN_PARALLEL_SEARCH_GROUPS = 20
"""Branch and bound on fewer input columns ends before a second thread would start."""
_DESCENT_PASS_COUNT = 400  # a typical gradient descent makes 200 steps of two passes


def prefers_gram_descent(design: Design) -> bool:
    """Whether gradient descent is cheaper on the Gram matrix, where a step costs p²."""
    n, p = design.shape
    is_step_cheaper = p <= SMALL_GRAM_COLUMNS or p * p <= n * design.row_work / READ_COST
    return is_step_cheaper and prefers_gram(design, _DESCENT_PASS_COUNT)


def prefers_row_search(design: Design, step_count: int, search_count: int) -> bool:
    """Whether subset searches cost less by Gram-Schmidt on the rows than on the Gram matrix."""
    n, p = design.shape
    step_cost = n * (design.row_work + 4 * READ_COST * step_count) + 1.5 * _PASS_OVERHEAD
    # A search on moments costs p³, including the factorization that prefers_gram counts.
    work = search_count * (step_count * step_cost - p**3) + _estimate_factorization_work(design)
    return not prefers_gram(design, work / _estimate_pass_work(design))


# Least squares and ridge

MAX_ALWAYS_REFINED_VALUES = 30_000
"""Up to this many values of X, iterative refinement adds digits at a negligible cost."""
MAX_REFINED_TARGETS = 16
"""Refinement makes passes for each target, while one QR factorization solves all."""
MAX_QR_UPDATE_COLUMNS = 64
"""Below this, rotating a penalty into an existing R factor is faster than a new Cholesky."""
MIN_TARGET_GROUP_SIZE = 64
"""Each group of targets repeats the work on X, and adds its own size squared."""


def has_many_targets(n_columns: int, n_targets: int) -> bool:
    """Whether the targets' cross-products cost more than a second pass that omits them."""
    return n_targets > max(n_columns, 256)


def prefers_conjugate_gradient(design: Design, solver: str, positive: bool) -> bool:
    """Whether a direct method is so expensive that it is only the fallback for iteration."""
    n, p = design.shape
    if design.access == "blocks":  # a constrained ridge has no dual form
        return positive and p > max(n, CHEAP_GRAM_COLUMNS)
    return solver == "auto" and p > MAX_GRAM_COLUMNS


def compute_iteration_budget(design: Design, n_targets: int) -> int:
    """The iterations that cost as much as factoring the Gram matrix; 0 if too few to converge."""
    budget = int(_estimate_factorization_work(design) / _estimate_pass_work(design) / n_targets)
    return budget if budget >= 12 else 0


def prefers_sparse_refinement(design: Design) -> bool:
    """Whether packing sparse rows, for residuals in twice the precision, is too expensive."""
    return design.access != "blocks" and design.shape[0] * design.shape[1] > 1e6


# Ridge paths

MAX_SEPARATE_ALPHAS = 4
"""Up to this many, a Cholesky factorization for each costs less than one tridiagonalization."""
MAX_CHEAP_SVD_WORK = 1e8
"""Above this n²·p, a wide path accepts two digits fewer to avoid an SVD."""
MAX_SPARSE_PRODUCT_DENSITY = 0.2
"""Above this density, SIMD code on whole rows is faster than scalar code on their non-zeros."""
MIN_LANCZOS_ALPHAS = 3
"""Fewer are solved faster by conjugate gradients, which can be preconditioned."""
MAX_LANCZOS_STEPS = 3_000
"""Each step stores a vector of length p."""


def is_decomposable(design: Design) -> bool:
    """Whether decomposing the Gram or kernel matrix costs less than iterating for a path."""
    return design.access == "blocks" or min(design.shape) <= MAX_GRAM_COLUMNS


def compute_lanczos_stall_limit(n_iter: int) -> int:
    """The step budget for one more alpha, if the smallest took ``n_iter`` alone."""
    return 5 + n_iter // 8


def prefers_eigenvectors(n_columns: int, n_leverages: int) -> bool:
    """They cost twice a tridiagonalization, and make each leverage three times as cheap."""
    return n_leverages > 2 * n_columns * n_columns


def prefers_column_panels(design: Design, n_vectors: int) -> bool:
    """Whether threads should split a wide Xᵀ·V by columns, which needs no p × k sum for each."""
    return design.access == "blocks" and n_vectors > 16


def prefers_row_space_folds(design: Design, n_folds: int) -> bool:
    """Whether one reduction to n columns costs less than a kernel matrix for each fold."""
    n, p = design.shape
    return p > 2 * n > 4 and n_folds > 2


# Newton's method

MIN_NEWTON_REDUCTION_COLUMNS = 150
"""From this size, working sets or the row space save more than their passes over X cost."""
SUBSAMPLE_RUN, SUBSAMPLE_PERIOD = 16, 256
"""A warm start is fitted to this many consecutive rows in each period."""
CLASS_WORK = 80
"""Of one row's softmax, for each class."""
_NEWTON_L1_PASS_COUNT, _NEWTON_CG_PASS_COUNT = 5, 200  # for one step without a Gram matrix
_CLASS_CG_PASS_COUNT = 60  # the same for K classes, whose preconditioner is stronger
_CLASS_DESCENT_WORK = 2_000  # of one step's coordinate descent, for each entry of X and class
_PRECONDITIONER_ROWS_PER_COLUMN = 8
_MIN_LBFGS_HESSIAN_COST = 3.2
_MIN_CHORD_COLUMNS = 32
_CACHED_VALUES = 4e6
_SMALL_ROW_SPACE_ROWS = 600
_MIN_ROW_SPACE_RATIO = 1.5  # of columns to rows
_CHEAP_ROW_SPACE_WORK = 1e8  # n²·p


def prefers_newton_gram(
    design: Design, is_penalized: bool, has_l1: bool, n_outputs: int = 1
) -> bool:
    """Whether Newton steps use the Gram matrix. Without a penalty, inference needs it anyway."""
    if n_outputs > 1:
        return _prefers_class_hessian(design, is_penalized, has_l1, n_outputs)
    if not is_penalized:
        return design.shape[1] <= MAX_GRAM_COLUMNS
    return prefers_gram(design, _NEWTON_L1_PASS_COUNT if has_l1 else _NEWTON_CG_PASS_COUNT)


def _prefers_class_hessian(
    design: Design, is_penalized: bool, has_l1: bool, n_classes: int
) -> bool:
    n, p = design.shape
    size = (p + 1) * (n_classes - 1)
    if size > MAX_GRAM_COLUMNS or not is_penalized or size <= SMALL_GRAM_COLUMNS:
        return size <= MAX_GRAM_COLUMNS
    if has_l1:
        descent_work = n * (design.row_value_count + 1) * n_classes * _CLASS_DESCENT_WORK
        return _estimate_class_hessian_work(design, n_classes) <= descent_work
    return estimate_hessian_cost(design, n_classes) <= _CLASS_CG_PASS_COUNT


def _estimate_class_hessian_work(design: Design, n_classes: int) -> float:
    """A Gram matrix for each pair of classes, and the factorization."""
    n, p = design.shape
    size, pair_work = (p + 1) * (n_classes - 1), n * design.gram_row_work
    if design.access != "blocks":  # each pair is a pass
        pair_work += n * design.row_work + _PASS_OVERHEAD
    return n_classes * (n_classes - 1) / 2 * pair_work + size**3 / 6 + 150 * size * size


def estimate_gradient_row_work(design: Design, n_outputs: int) -> float:
    if n_outputs == 1:
        return design.row_work
    product_work = design.row_value_count * (2 if design.access == "blocks" else 8)
    return design.row_work + n_outputs * (product_work + CLASS_WORK)


def get_preconditioner_sample_size(design: Design) -> int:
    """The rows from which each class's Gram matrix is estimated, or 0 for only its diagonal."""
    p = design.shape[1]
    is_affordable = design.access == "blocks" and p <= CHEAP_GRAM_COLUMNS
    return max(1000, _PRECONDITIONER_ROWS_PER_COLUMN * p) if is_affordable else 0


def estimate_hessian_cost(design: Design, n_outputs: int = 1) -> float:
    """The cost of a Newton step in gradients. Each is a fused pass, cheaper than two products."""
    n = design.shape[0]
    if n_outputs > 1:
        gradient_work = n * estimate_gradient_row_work(design, n_outputs) + _PASS_OVERHEAD
        return 1 + _estimate_class_hessian_work(design, n_outputs) / gradient_work
    work = n * (design.gram_row_work + design.row_work) + _estimate_factorization_work(design)
    return 1 + work / (n * design.row_work + _PASS_OVERHEAD)


def prefers_lbfgs(design: Design, n_outputs: int = 1) -> bool:
    """Whether L-BFGS steps between Newton steps save time."""
    # Rows that come from memory slow a gradient down, but are fetched while a Hessian is summed.
    # The gradient of a design that is not dense takes two passes.
    is_cached = design.dense_value_count <= _CACHED_VALUES
    factor = 1 if is_cached and (design.access == "blocks" or n_outputs > 1) else 1.5
    return estimate_hessian_cost(design, n_outputs) >= _MIN_LBFGS_HESSIAN_COST * factor


def get_max_newton_working_set_size(design: Design) -> int:
    """The size above which a copy of the working columns saves no time, or exceeds the memory."""
    size = design.shape[1] // 2
    while not fits_in_memory(design.dense_value_count * size // design.shape[1]):
        size //= 2
    return size


def prefers_compiled_newton(design: Design) -> bool:
    """Whether a serial pass over packed rows costs at most a few times a step's Python code."""
    n, p = design.shape
    return p > 0 and (n + p) * (p + 20) ** 2 <= 3e6


def prefers_subsample(design: Design) -> bool:
    """Whether a subsample needs no copy, and is large enough to give a useful warm start."""
    n, p = design.shape
    return n * SUBSAMPLE_RUN / SUBSAMPLE_PERIOD >= max(2000, 30 * p) and not design.take_row_work


def prefers_chord_steps(design: Design) -> bool:
    """Whether a gradient is one fused pass that costs at most about half as much as a Hessian."""
    is_large = design.shape[1] >= _MIN_CHORD_COLUMNS and prefers_subsample(design)
    return is_large and get_contiguous_rows(design) is not None


def prefers_row_space(design: Design) -> bool:
    """Whether to form the row space of a wide design before trying conjugate gradients."""
    n, p = design.shape
    return p > _MIN_ROW_SPACE_RATIO * n and (
        n <= MAX_GRAM_COLUMNS if design.access == "blocks" else n * n * p <= _CHEAP_ROW_SPACE_WORK
    )


def prefers_lbfgs_to_row_space(design: Design) -> bool:
    """Whether to try L-BFGS first, which may make the row space unnecessary."""
    return design.shape[0] > _SMALL_ROW_SPACE_ROWS or design.access != "blocks"


# Batches of GLM paths, such as those of folds

MAX_BATCH_SIZE = 16
"""More fits in a pass add to the memory, and no longer save time on reading X."""
MIN_PARALLEL_STEP_SIZE = 128
"""From this many variables, a step on a factored Hessian takes longer than waking a thread."""
_MIN_SHARED_HESSIAN_ROWS = 3  # for each variable
_SEPARATE_FIT_PASS_COUNT = 40  # of a warm-started fit by Newton's method and L-BFGS


def prefers_fold_hessians(n_rows: int, variable_count: int) -> bool:
    """Whether the folds' fits are so close that they can share their working weights."""
    return n_rows >= _MIN_SHARED_HESSIAN_ROWS * variable_count


def prefers_batched_steps(
    design: Design | None, width: int, n_outputs: int, fit_count: int, shares_hessians: bool
) -> bool:
    """Whether Hessians of ``width`` of the design's columns cost less than separate fits.

    The design of batches or Dask is None. Any of their passes costs more than a factorization.
    """
    size = n_outputs * (width + 1)
    if not fits_in_memory(4 * fit_count * size * size):
        return False
    if design is None or size <= SMALL_GRAM_COLUMNS:
        return True
    fraction, pair_count = width / design.shape[1], max(1, n_outputs * (n_outputs - 1) / 2)
    gram_work = pair_count * design.shape[0] * design.gram_row_work * fraction**2
    work = gram_work / (fit_count if shares_hessians else 1) + size**3 / 3 + 50 * size * size
    row_work = fraction * estimate_gradient_row_work(design, n_outputs)
    return work <= _SEPARATE_FIT_PASS_COUNT * (design.shape[0] * row_work + 2 * _PASS_OVERHEAD)


# Polynomial bases and LOESS

MAX_SPARSE_TERM_DENSITY = 0.1
"""Below this fraction of nonzero terms in a row, a sparse expansion is faster than dense blocks."""
MAX_UNGROUPED_QUERIES = 8
"""Up to this many, LOESS queries are solved faster individually than in groups."""
MAX_GROUPED_TERMS = 100
"""With more terms in a local polynomial, a group's monomials do not fit in the cache."""
MIN_PACKED_SORT_SIZE = 2_000
"""Fewer values are sorted faster by ``argsort``."""
MAX_DIRECT_LOESS_WORK = 5e7
"""Up to this many neighbors, summed over the queries, an interpolating mesh saves little."""
MIN_LARGE_NODE_POINTS = 512
"""A quadrature grid for a smaller k-d tree node saves time only over many LOESS fits."""
MIN_NEIGHBORS_PER_AXIS = 12
"""With fewer neighbors across a box of one radius, LOESS quadrature is no faster than points."""
MAX_MESH_PREDICTORS = 5
"""A mesh cell in six predictors has 15,625 vertices."""


def prefers_dual_polynomial(n_rows: int, n_terms: int) -> bool:
    """Up to 400 terms, moments are cheap and give intervals. Above 100,000, neither form fits."""
    return 400 < n_terms <= 100_000 and is_wide(n_rows, n_terms)


# Coordinate descent

MIN_WORKING_SET_CAPACITY = 100
"""At least this many columns may join a working set in one round."""
WORKING_COLUMN_COST = 30
"""Of solving for a column, relative to checking its KKT condition in a pass."""
MAX_STALLED_NEWTON_COST = 4
"""Below this multiple of the stalled sweeps' cost, a Newton step is preferred to continuation."""
MIN_TALL_ASPECT_RATIO = 20
"""From this n/p, a working set's Gram matrix is faster than a copy of its columns."""
MIN_PARALLEL_PATH_SIZE = 300
"""From this many coefficients in a path, targets are solved in parallel."""
MAX_SUBSAMPLE_DECIDED_COLUMNS = 500
"""Up to this size, the Gram matrix costs so few passes that a subsample's support may select it."""
MIN_ROWS_PER_CACHED_GRAM_COLUMN = 4
"""From this ratio, updates on a working set's Gram matrix save more than forming it costs."""
MAX_LOOSE_SCREENING_ROWS = 2000
"""Above this, copying a column that stays inactive costs more than the extra round it may save."""
MAX_FACTORED_COLUMNS = 6000
"""The largest support whose Cholesky factor is stored for Newton steps."""
PATH_FINISH_WORK, MIN_FINISH_WORK = 1e8, 3e6
"""Values read to finish converged fits exactly: shared by a path, and in addition for each fit."""
_LASSO_PASS_COUNT = 2.8  # for one fit by working sets
_CSC_CONVERSION_PASS_COUNT = 6


def prefers_lasso_gram(design: Design, fit_count: int) -> bool:
    """Whether the Gram matrix costs less than ``fit_count`` fits by working sets."""
    n, p = design.shape
    if n * p * p <= 5e7 and p <= max(4 * n, SMALL_GRAM_COLUMNS):  # less than their setup
        return True
    if any(part.shape[1] > MAX_GRAM_COLUMNS for part in split_categorical(design)[1]):
        return False  # the Gram matrix would be nearly all zeros
    # The Gram matrix is summed by rows, and working sets are read by columns.
    conversions = {"blocks": 0, "rows": 1, "columns": -1}[design.access]
    pass_count = _LASSO_PASS_COUNT * fit_count + _CSC_CONVERSION_PASS_COUNT * conversions
    return estimate_gram_passes(design) <= pass_count and prefers_gram(design, pass_count)


def get_max_working_set_size(design: Design) -> int:
    """The size above which the whole Gram matrix is faster."""
    n, p = design.shape
    may_switch = design.access == "blocks" and p <= n and fits_in_memory(GRAM_COPIES * p * p)
    return p * 2 // 3 if may_switch else p


# Fixed effects. Costs are in products of the Schur complement with a panel of eight columns.

MAX_DENSE_SCHUR_LEVELS = 512
"""Up to this size, forming the complement costs less than the iterations after a stall."""
MAX_DIAGONAL_FACTOR_LEVELS = 64
"""A factor this small adds few eigenvalues, so its graph is not worth factoring."""
MAX_PAIRLESS_ITERATIONS = 80
"""More iterations show that two secondary factors are poorly connected to each other."""


def prefers_dense_schur(level_count: int, n_rows: int, panel_count: int) -> bool:
    """Whether to form the complement of ``level_count`` secondary levels, without iterating."""
    iteration_cost = 10 * panel_count * (n_rows + 5_000)  # an iteration's overhead, in rows
    return level_count / 8 * (n_rows + 2 * level_count + level_count**2 / 8) <= iteration_cost


def prefers_run_passes(n_rows: int, max_run_length: int) -> bool:
    """Whether to demean runs of rows in a buffer, which must be small beside the data and cache.

    Few rows are refined against their residuals, which only the general route keeps.
    """
    return n_rows >= 20_000 and max_run_length <= min(n_rows // 16, 8_192)


def prefers_grouped_rows(design: Design, primary_count: int) -> bool:
    """Whether a GLM sorts a copy of its rows, because the levels' table exceeds the cache."""
    n, p = design.shape
    return primary_count > 8_192 and design.access == "blocks" and fits_in_memory(4 * n * (p + 8))


def is_converging_slowly(errors: list[Array], is_active: Array) -> bool:
    """Whether some squared error fell by less than half in each of the last two iterations."""
    return len(errors) > 4 and bool((is_active & (4 * errors[-1] > errors[-3])).any())


def estimate_laplacian_iterations(edge_count: int, cell_count: int, level_count: int) -> int:
    """The iterations that cost as much as an approximate Cholesky factor of a graph."""
    return 100 * edge_count // (cell_count + 10 * level_count)


# Quantile regression

QUANTILE_PILOT_RATIO = 24
"""The rows for each one in the sample that gives a fit its start."""
_MAX_SIMPLEX_ROWS = 8_000
_MAX_SIMPLEX_WORK = 5e6


def prefers_quantile_simplex(n_rows: int, n_columns: int) -> bool:
    """Whether the simplex method is fastest by itself. It takes a few pivots for each column."""
    work = n_rows * n_columns * (n_columns + 10)
    return (n_rows <= _MAX_SIMPLEX_ROWS and work <= _MAX_SIMPLEX_WORK) or n_rows <= n_columns + 20


def get_quantile_band_size(n_rows: int, n_columns: int, sign_variance: float) -> int:
    """The rows within a few standard errors of the fit, or 0 if too few others would be left."""
    size = int(max(4 * (n_rows * n_columns * sign_variance) ** 0.5, 16 * n_columns))
    return size if 3 * size < n_rows else 0


# A categorical term with many levels, among ordinary columns

MIN_ELIMINATED_LEVELS = 256
"""From this width, eliminating a term's diagonal block costs less than factoring it."""
MAX_NARROW_BORDER = 32
"""Up to this many other columns, an elimination costs only a few passes over the rows."""
_MAX_BORDER_VALUES = 5e7


def prefers_elimination(level_count: int, other_count: int) -> bool:
    """Whether to store levels × other columns, and factor only the other columns."""
    size, border = level_count + other_count, level_count * other_count
    if level_count < MIN_ELIMINATED_LEVELS or other_count > MAX_GRAM_COLUMNS:
        return False
    if size <= MAX_GRAM_COLUMNS:
        return 2 * other_count <= level_count
    return border <= _MAX_BORDER_VALUES or (other_count <= 256 and fits_in_memory(6 * border))


def prefers_eliminated_lasso(level_count: int, other_count: int) -> bool:
    """Its Newton steps are interpreted, so they are faster only than a large Gram matrix."""
    return level_count > 700 and other_count <= MAX_NARROW_BORDER


def prefers_eliminated_path(level_count: int, other_count: int) -> bool:
    """Leave-one-out costs other_count² for each row and alpha, against all columns if dense."""
    if level_count < 450:  # each alpha is solved apart, which costs more than one decomposition
        return False
    is_dense_slower = other_count**2 <= 4 * level_count <= 4 * MAX_GRAM_COLUMNS
    return other_count <= MAX_NARROW_BORDER or is_dense_slower


# Robust covariances

MAX_CACHED_SCORE_SUMS = 100_000
"""Up to this many values, a table of the scores' sums by cluster stays in the cache."""
MAX_SMALL_SCORE_WORK = 2e4
"""Below this work, NumPy multiplies such a table before a kernel is set up, on one thread."""


# Fits by group


def divides_group_rows(row_count: int, group_count: int, column_count: int) -> bool:
    """Whether threads divide the rows, not the groups. Fits are then solved in double-double."""
    return row_count >= max(200_000, 200 * (column_count + 4) * group_count)


def choose_group_table_size(row_count: int, is_sorted: bool) -> int:
    """The most sums that one thread holds at a time.

    Sorted rows are read once whatever the size, so the table stays in the second-level cache.
    Otherwise each table costs a scan of every row's key.
    """
    return 40_000 if is_sorted else max(4_000_000, row_count)


# Additive models


def eliminates_random_effect(level_count: int, coefficient_count: int) -> bool:
    """Whether a Schur complement on the other coefficients is faster than a dense factor."""
    return level_count >= max(100, coefficient_count / 2)
