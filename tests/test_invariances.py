"""Changes to the data or the machine alter an answer only as the mathematics says."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, clone

import fastreg as fr
from fastreg._kernels.dispatch import AVAILABLE_LEVELS, LEVEL
from tests.every_estimator import (
    ALL_ESTIMATORS,
    KEYED_ESTIMATOR_TYPES,
    SCALE_INVARIANT_ESTIMATORS,
    create_data,
    fit_and_compute_output,
    output,
)

few_examples = settings(max_examples=6, derandomize=True, deadline=None, database=None)
seeds, sizes = st.integers(0, 2**32 - 1), st.integers(60, 300)


def parametrize_except(models, *words):
    selected = [model for model in models if not any(word in repr(model) for word in words)]
    return pytest.mark.parametrize("model", selected, ids=repr)


def create_triple_strategy(elements):
    return st.lists(elements, min_size=3, max_size=3).map(np.array)


def clone_with_folds(model, labels):
    """Seeded folds go by row number, so to follow the rows they must be given."""
    model = clone(model)
    return model.set_params(cv=labels) if "cv" in model.get_params() else model


def test_every_public_estimator_is_covered():
    public = {getattr(fr, name) for name in fr.__all__}
    estimators = {c for c in public if isinstance(c, type) and issubclass(c, BaseEstimator)}
    assert {type(model) for model in ALL_ESTIMATORS} | KEYED_ESTIMATOR_TYPES == estimators


@parametrize_except(SCALE_INVARIANT_ESTIMATORS)
@few_examples
@given(
    seeds,
    sizes,
    create_triple_strategy(st.floats(-12, 12)),
    create_triple_strategy(st.floats(-1e5, 1e5)),
)
def test_shifting_and_rescaling_columns(model, seed, n, exponents, shifts):
    X, y = create_data(model, n, seed)
    transformed = (X + shifts) * 10.0**exponents
    assert_allclose(
        fit_and_compute_output(model, transformed, y),
        fit_and_compute_output(model, X, y),
        atol=1e-6,
    )


@parametrize_except(ALL_ESTIMATORS, "SGD", "RBF")  # these draw rows by their number
@few_examples
@given(seeds, sizes)
def test_permuting_rows(model, seed, n):
    (X, y), labels = create_data(model, n, seed), np.arange(n) % 4
    order = np.random.default_rng(seed).permutation(n)
    permuted = clone_with_folds(model, labels[order]).fit(X[order], y[order])
    assert_allclose(
        output(permuted, X),
        fit_and_compute_output(clone_with_folds(model, labels), X, y),
        atol=1e-7,
    )


# Neighborhoods, placed centers, quantile knots, SGD's steps, BIC and REML count rows, not weights.
@parametrize_except(ALL_ESTIMATORS, "Loess", "RBF", "Spline", "SGD", "SubsetSelector()", "GAM")
@few_examples
@given(seeds, sizes)
def test_weights_equal_repeated_rows(model, seed, n):
    (X, y), labels = create_data(model, n, seed), np.arange(n) % 4
    counts = np.random.default_rng(seed).integers(0, 4, n)
    rows = np.repeat(np.arange(n), counts)
    repeated = clone_with_folds(model, labels[rows]).fit(X[rows], y[rows])
    weighted = fit_and_compute_output(clone_with_folds(model, labels), X, y, sample_weight=counts)
    assert_allclose(weighted, output(repeated, X), atol=1e-7)


@parametrize_except(ALL_ESTIMATORS)
@few_examples
@given(seeds, sizes, st.sampled_from([np.asfortranarray, pd.DataFrame, np.ndarray.tolist]))
def test_storage(model, seed, n, convert):
    X, y = create_data(model, n, seed)
    assert_allclose(
        fit_and_compute_output(model, convert(X), y), fit_and_compute_output(model, X, y), atol=1e-8
    )


def clone_for_streaming(model):
    """The model, given whatever a stream cannot learn."""
    model = clone(model)
    if isinstance(model, fr.RBFRegression):
        return model.set_params(centers=np.eye(3), width=2.0, normalize=False)
    return model.set_params(cv=3) if model.get_params().get("cv", 0) is None else model


@parametrize_except(
    [clone_for_streaming(model) for model in ALL_ESTIMATORS if hasattr(model, "fit_batches")]
)
@few_examples
@given(seeds, sizes, st.lists(st.integers(0, 300), max_size=5).map(sorted))
def test_batch_boundaries(model, seed, n, split_indices):
    X, y = create_data(model, n, seed)
    batches = list(zip(np.split(X, split_indices), np.split(y, split_indices), strict=True))
    streamed = clone(model).fit_batches(batches)
    assert_allclose(output(streamed, X), fit_and_compute_output(model, X, y), atol=1e-7)


@parametrize_except(ALL_ESTIMATORS)
def test_thread_count(model):
    X, y = create_data(model, 2_000 if isinstance(model, fr.Loess) else 250_000)
    one, three = (clone(model).set_params(n_jobs=count).fit(X, y) for count in (1, 3))
    assert_allclose(output(one, X[:500]), output(three, X[:500]), atol=1e-8)


def compute_all_outputs():
    return [fit_and_compute_output(model, *create_data(model, 777)) for model in ALL_ESTIMATORS]


@pytest.mark.parametrize("level", [level for level in AVAILABLE_LEVELS if level != LEVEL])
def test_simd_level(level):
    script = f"import pickle, sys, tests.{Path(__file__).stem} as t; "
    script += "pickle.dump(t.compute_all_outputs(), sys.stdout.buffer)"
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        env=os.environ | {"FASTREG_SIMD": level},
        cwd=Path(__file__).parents[1],
    )
    for model, actual, expected in zip(
        ALL_ESTIMATORS, pickle.loads(printed), compute_all_outputs(), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-8, err_msg=repr(model))
