"""The routes of a subset search, on each side of their thresholds."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fastreg import SubsetSelector
from fastreg._solvers.subset import incremental_fit, methods
from fastreg._solvers.subset.gram_schmidt import GramSchmidtQR


def spy_on(module, name):
    return patch.object(module, name, wraps=getattr(module, name))


@pytest.mark.parametrize(
    ("shape", "options", "uses_rows"),
    [
        ((50, 50), {"n_features": 2}, True),
        ((51, 50), {"n_features": 2}, False),
        ((500, 200), {"n_features": 1}, False),
        ((500, 300), {"n_features": 2}, True),
        ((500, 300), {"n_features": 40}, False),
        ((500, 300), {"n_features": 2, "criterion": "cp"}, False),
    ],
)
def test_search_uses_rows_when_wide_or_short(rng, shape, options, uses_rows):
    with spy_on(incremental_fit, "GramSchmidtQR") as gram_schmidt:
        SubsetSelector(**options).fit(rng.normal(size=shape), rng.normal(size=shape[0]))
    assert gram_schmidt.called == uses_rows


@pytest.mark.parametrize(("convert", "vector_count"), [(np.array, 12), (sparse.csr_array, 1)])
def test_row_search_precomputes_candidates_only_for_dense_data(rng, convert, vector_count):
    X, multiply = rng.normal(size=(40, 60)), GramSchmidtQR._multiply_columns
    with patch.object(
        GramSchmidtQR, "_multiply_columns", autospec=True, side_effect=multiply
    ) as spy:
        SubsetSelector(n_features=3).fit(convert(X), rng.normal(size=40))
    assert max(len(call.args[1]) for call in spy.call_args_list) == vector_count


@pytest.mark.parametrize(("n_columns", "expected"), [(99, False), (100, True)])
def test_many_columns_get_one_rank_test(rng, n_columns, expected):
    with spy_on(incremental_fit, "is_clearly_independent") as rank_test:
        SubsetSelector().fit(rng.normal(size=(300, n_columns)), rng.normal(size=300))
    assert rank_test.called == expected


@pytest.mark.parametrize(("level_count", "factorization_count"), [(32, 1), (33, 2)])
def test_wide_categorical_column_gets_a_lookahead_factorization(
    rng, level_count, factorization_count
):
    frame = pd.DataFrame({"x": rng.normal(size=200)})
    frame["group"] = pd.Categorical(np.arange(200) % level_count)
    with spy_on(np, "divide") as divide:  # each HouseholderQR scales its matrix once, into out
        SubsetSelector(n_features=1).fit(frame, frame.x + rng.normal(size=200))
    assert sum("out" in call.kwargs for call in divide.call_args_list) == factorization_count


@pytest.mark.parametrize(
    ("n_columns", "has_duplicate", "task_count"), [(19, False, 1), (20, False, 2), (20, True, 1)]
)
def test_branch_and_bound_is_parallel_for_many_independent_columns(
    rng, n_columns, has_duplicate, task_count
):
    X = rng.normal(size=(100, n_columns))
    X[:, 0] = X[:, int(has_duplicate)]
    with spy_on(methods, "BranchAndBound") as kernel:
        SubsetSelector("exhaustive", max_features=3, n_jobs=2).fit(X, rng.normal(size=100))
    assert kernel.call_count == task_count
    assert (kernel.call_args.args[-2] is not None) == has_duplicate
