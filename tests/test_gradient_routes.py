"""The routes of stochastic and batch gradient descent, on each side of their thresholds."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fastreg import LinearRegression, SGDRegressor
from fastreg._solvers.sgd import objective, row_reader
from fastreg._solvers.sgd.objective import HuberObjective


@pytest.mark.parametrize(
    ("convert", "is_staged"),
    [
        pytest.param(np.array, False, id="C"),
        pytest.param(np.float32, False, id="float32"),
        pytest.param(sparse.csr_array, False, id="CSR"),
        pytest.param(np.asfortranarray, True, id="Fortran"),
        pytest.param(pd.DataFrame, True, id="frame"),
    ],
)
def test_sgd_stages_only_noncontiguous_rows(rng, convert, is_staged):
    X = rng.normal(size=(3000, 8))
    with patch.object(row_reader, "stage_rows", wraps=row_reader.stage_rows) as stage_rows:
        SGDRegressor(max_iter=1, tol=None).fit(convert(X), X.sum(axis=1))
    assert stage_rows.called == is_staged


@pytest.mark.parametrize(("n_rows", "buffer_count"), [(2048, 1), (2049, 2)])
def test_sgd_uses_two_buffers_for_more_rows_than_one_holds(rng, n_rows, buffer_count):
    X = rng.normal(size=(250, n_rows)).T
    with patch.object(row_reader, "stage_rows", wraps=row_reader.stage_rows) as stage_rows:
        SGDRegressor(max_iter=1, tol=None).fit(X, X.sum(axis=1))
    assert len({id(call.args[-1]) for call in stage_rows.call_args_list}) == buffer_count


@pytest.mark.parametrize(
    ("n_columns", "options", "is_direct"),
    [
        (300, {"penalty": "l2"}, True),
        (301, {"penalty": "l2"}, False),
        (5, {"penalty": "l1"}, False),
        (5, {"loss": "huber"}, False),
    ],
)
def test_sgd_checks_convergence_by_direct_solution_or_lbfgs(rng, n_columns, options, is_direct):
    X, y = rng.normal(size=(1500, n_columns)), rng.normal(size=1500)
    with (
        patch.object(objective, "solve_quadratic", wraps=objective.solve_quadratic) as direct,
        patch.object(
            HuberObjective, "bound_minimum", autospec=True, side_effect=HuberObjective.bound_minimum
        ) as lbfgs,
    ):
        SGDRegressor(**options).fit(X, y)
    assert (direct.called, lbfgs.called) == (is_direct, not is_direct)


@pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")
@pytest.mark.parametrize(
    ("shape", "uses_moments"),
    [((202, 201), True), ((200, 201), False), ((199, 200), True)],
)
def test_gradient_descent_uses_moments_unless_they_exceed_the_data(rng, shape, uses_moments):
    model = LinearRegression(solver="gd", max_iter=2, tol=None)
    model.fit(rng.normal(size=shape), rng.normal(size=shape[0]))
    assert (model.moments_ is not None) == uses_moments
