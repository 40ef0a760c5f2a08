"""Which route runs on each side of the thresholds in labels, inference and cross-validation."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.model_selection import KFold, RepeatedKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastreg import LinearRegression, Ridge, SearchCV, cross_val_error
from fastreg._inference import identification, whitened_products
from fastreg._io import frames, integer_labels, labels
from fastreg._model_selection import engine, fold_moments
from fastreg._solvers import leverage


@pytest.fixture
def spy(monkeypatch):
    def install_spy(owner, name):
        mock = Mock(wraps=getattr(owner, name))
        monkeypatch.setattr(owner, name, mock)
        return mock

    return install_spy


@pytest.mark.parametrize(("largest", "expected"), [(39, True), (40, False)])
def test_integer_labels_use_lookup_table_for_narrow_range(largest, expected, spy):
    look_up_codes = spy(integer_labels, "look_up_codes")
    labels.factorize_column(np.append(np.arange(9), largest), "x")
    assert look_up_codes.called == expected


@pytest.mark.parametrize(("text", "expected"), [("abcd", True), ("abcde", False)])
def test_text_labels_are_compared_for_few_levels(text, expected):
    assert (labels._factorize_few_strings(np.array(list(text))) is not None) == expected


@pytest.mark.parametrize(("row_count", "array_count"), [(10_000, 1), (10_001, 2)])
def test_short_frame_is_copied_into_one_matrix(row_count, array_count):
    frame = pd.DataFrame({"a": np.zeros(row_count), "b": np.arange(row_count)})
    assert len(frames.read_numeric_arrays(frames.wrap_frame(frame), ["a", "b"])) == array_count


@pytest.mark.parametrize(("noise", "expected"), [(1e-2, False), (1e-3, True)])
def test_ill_conditioned_sandwich_whitens_rows(rng, spy, noise, expected):
    mock, X = spy(whitened_products, "_sum_whitened_rows"), rng.normal(size=(200, 2))
    X[:, 1] = X[:, 0] + noise * X[:, 1]
    LinearRegression(cov_type="HC0").fit(X, rng.normal(size=200))
    assert mock.called == expected


@pytest.mark.parametrize(("row_count", "is_sampled"), [(639, False), (640, True)])
def test_few_clusters_are_checked_on_row_sample(rng, spy, row_count, is_sampled):
    mock, X = spy(identification, "sum_whitened_products"), rng.normal(size=(row_count, 4))
    clusters = np.arange(row_count) % 3
    LinearRegression(cov_type="cluster").fit(X[:, 1:], X[:, 0], clusters=clusters)
    assert [call.args[4:] for call in mock.call_args_list] == ([(8,)] if is_sampled else [(), ()])


@pytest.mark.parametrize(("density", "expected"), [(0.1, True), (0.3, False)])
def test_leverages_use_sparse_kernel_at_low_density(rng, spy, density, expected):
    mock = spy(leverage, "add_sparse_quadratic_forms")
    X, y = sparse.random_array((300, 40), density=density, rng=rng).tocsr(), rng.normal(size=300)
    model = LinearRegression().fit(X, y)
    assert_allclose(model.influence(X, y).leverage.sum(), 41)
    assert mock.called == expected


@pytest.mark.parametrize(
    ("cv", "pass_count"),
    [
        (KFold(3), 0),  # a partition: one grouped pass
        (RepeatedKFold(n_splits=3, n_repeats=2, random_state=0), 1 + 6),  # training = all − test
        (TimeSeriesSplit(3), 1 + 3 + 2),  # only the last split has complementary sides
    ],
)
def test_fold_moments_make_fewest_passes(rng, spy, cv, pass_count):
    mock = spy(fold_moments, "accumulate_moments")
    cross_val_error(Ridge(), rng.normal(size=(120, 2)), rng.normal(size=120), cv=cv)
    assert mock.call_count == pass_count


@pytest.mark.parametrize(("outlier", "expected"), [(10, False), (100, True)])
def test_dominant_fold_is_not_subtracted(rng, spy, outlier, expected):
    mock, X = spy(fold_moments, "accumulate"), rng.normal(size=(120, 2))
    X[0, 0] = outlier
    cross_val_error(Ridge(), X, rng.normal(size=120), cv=3)
    assert mock.called == expected


@pytest.mark.parametrize(("alphas", "expected"), [([1, 2], False), ([1, 2, 0], True)])
def test_pipeline_uses_last_step_shortcut_for_three_candidates(rng, spy, alphas, expected):
    mock, X = spy(engine, "concatenate_inputs"), rng.normal(size=(60, 2))
    search = SearchCV(make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": alphas}, cv=3)
    search.fit(X, X.sum(axis=1))
    assert mock.called == expected
