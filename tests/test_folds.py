import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import (
    BaseCrossValidator,
    GroupKFold,
    KFold,
    LeaveOneOut,
    PredefinedSplit,
    RepeatedKFold,
    StratifiedKFold,
    check_cv,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastreg import GLM, Lasso, LinearRegression, LogisticRegression, Ridge, cross_val_error
from fastreg._kernels.folds import generate_fold_labels
from fastreg._model_selection.folds import _assign_stratified_folds
from tests.crossval_helpers import assert_equals_refits, assert_same_result, make_data

BOTH_ROUTES = pytest.mark.parametrize(
    "model", [Ridge(), linear_model.Ridge()], ids=["shortcut", "refits"]
)


def test_shuffled_folds_are_balanced_and_depend_on_the_row_number_alone():
    labels = generate_fold_labels(0, 70_000, 7, 3)
    runs = labels.reshape(-1, 7)
    assert (np.sort(runs) == np.arange(7)).all()
    for place in runs.T:
        assert_allclose(np.bincount(place), 10_000 / 7, rtol=0.1)
    assert_array_equal(generate_fold_labels(12, 30, 7, 3), labels[12:42])
    assert (generate_fold_labels(0, 70, 7, 4) != labels[:70]).any()
    assert generate_fold_labels(14, 0, 7, 3).size == 0


def test_seed_keeps_its_folds_between_releases():
    assert generate_fold_labels(0, 10, 5, 0).tolist() == [1, 4, 0, 3, 2, 2, 1, 3, 0, 4]


@BOTH_ROUTES
def test_equivalent_cv_forms_give_equal_errors(rng, model):
    X, y, weights = make_data(rng, 43)
    splits, labels = list(KFold(4).split(X)), np.repeat(range(4), [11, 11, 11, 10])
    masks = [(labels != k, labels == k) for k in range(4)]
    words = np.array(list("abcd"))[labels]
    for cv in (4, KFold(4), splits, iter(splits), masks, labels, list(words), pd.Series(words)):
        result = cross_val_error(model, X, y, cv=cv, shuffle=False, sample_weight=weights)
        assert_equals_refits(result, [model], X, y, splits, weights)


@BOTH_ROUTES
def test_folds_of_one_row_are_pooled(rng, model):
    X, y, _ = make_data(rng, 15)
    for cv in ("loo", LeaveOneOut(), 15):
        result = cross_val_error(model, X, y, cv=cv)
        assert_equals_refits(result, [model], X, y, list(KFold(15).split(X)))


@BOTH_ROUTES
def test_non_partition_splits(rng, model):
    X, y, weights = make_data(rng)
    repeated = list(RepeatedKFold(n_splits=3, n_repeats=2, random_state=0).split(X))
    bootstrap = [(rng.integers(30, size=30), np.arange(30, 40)) for _ in range(2)]
    for splits in (repeated, bootstrap, repeated[:1]):
        result = cross_val_error(model, X, y, cv=splits, sample_weight=weights)
        assert_equals_refits(result, [model], X, y, splits, weights)
    with pytest.raises(ValueError, match="needs a standard error"):
        result.index("1se")


@BOTH_ROUTES
def test_groups_are_held_out_whole(rng, model):
    X, y, _ = make_data(rng)
    groups = rng.integers(8, size=40)
    for cv, splits in [
        (GroupKFold(3), GroupKFold(3).split(X, groups=groups)),
        (3, PredefinedSplit(generate_fold_labels(0, 8, 3, 0)[groups]).split()),
        ("loo", PredefinedSplit(groups).split()),
    ]:
        result = cross_val_error(model, X, y, cv=cv, groups=groups)
        assert_equals_refits(result, [model], X, y, list(splits))


@pytest.mark.parametrize("model", [Ridge(), linear_model.Ridge(), Ridge(missing="drop")], ids=repr)
@pytest.mark.parametrize("form", ["count", "loo", "splitter", "labels", "pairs", "predefined"])
def test_dropped_rows_equal_removed_rows(rng, model, form):
    X, y, weights = make_data(rng, 30)
    labels, kept = np.arange(30) % 3, np.arange(30) % 7 != 0
    if getattr(model, "missing", None) == "drop":
        X[~kept, 1] = np.nan
    else:
        weights[~kept] = 0

    def error(rows):
        predefined = PredefinedSplit(labels[rows])
        cv = {"count": 4, "loo": "loo", "splitter": KFold(3), "labels": labels[rows]}
        cv |= {"pairs": list(predefined.split()), "predefined": predefined}
        return cross_val_error(model, X[rows], y[rows], cv=cv[form], sample_weight=weights[rows])

    assert_same_result(error(slice(None)), error(kept))


def test_default_folds_shuffle_sorted_rows():
    x = np.linspace(0, 1, 200)[:, None]
    shuffled, blocks = (
        cross_val_error(LinearRegression(), x, x[:, 0] ** 2, cv=2, shuffle=choice).mean[0]
        for choice in (True, False)
    )
    assert_allclose(shuffled, 1 / 180, rtol=0.05)
    assert blocks > 10 * shuffled


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        (1, "cv must be"),
        (2.5, "cv must be"),
        (None, "cv must be"),
        ("ten", "cv must be"),
        (41, "needs at least 41 rows"),
        (np.arange(39), "X has 40 rows, but cv has 39"),
        (np.zeros(40), "one label for every row"),
        (np.r_[np.nan, np.arange(39) % 2], "cv contains NaN"),
        ([], "holds out no rows"),
        ([([], [1])], "no rows to train on"),
        ([([0, 1], [40])], "not among the 40 rows"),
        ([(np.arange(39) < 9, np.arange(39) >= 9)], "mask in cv has 39"),
        ([([0.5], [1])], "list of row numbers"),
        ([([0], [1], [2])], "pair"),
    ],
)
def test_invalid_cv_raises(rng, cv, message):
    with pytest.raises(ValueError, match=message):
        cross_val_error(Ridge(), *make_data(rng)[:2], cv=cv)


class StoredIndices(BaseCrossValidator):
    def __init__(self, pairs):
        self.pairs = pairs

    def get_n_splits(self, X=None, y=None, groups=None):
        return len(self.pairs)

    def _iter_test_indices(self, X=None, y=None, groups=None):
        return (test for _, test in self.pairs)


class AlternatingMasks:
    def get_n_splits(self, X=None, y=None, groups=None):
        return 2

    def split(self, X, y=None, groups=None):
        mask = np.arange(len(X)) % 2 == 0
        return [(mask, ~mask), (~mask, mask)]


@BOTH_ROUTES
@pytest.mark.parametrize("dropped", [[], [0, 7], [38, 39]], ids=str)
@pytest.mark.parametrize("form", ["masks", "indices", "lists", "first rows"])
@pytest.mark.parametrize("wrap", [check_cv, StoredIndices])
def test_stored_splits_index_the_input_rows(rng, model, dropped, form, wrap):
    X, y, weights = make_data(rng)
    weights[dropped] = 0
    mask = np.arange(40) >= 10 if form == "first rows" else np.arange(40) % 3 > 0
    indices = np.flatnonzero(mask), np.flatnonzero(~mask)
    pair = {"masks": (mask, ~mask), "lists": [rows.tolist() for rows in indices]}.get(form, indices)
    result = cross_val_error(model, X, y, cv=wrap([pair]), sample_weight=weights)
    assert_equals_refits(result, [model], X, y, [indices], weights)


@BOTH_ROUTES
def test_splitter_of_masks_receives_the_kept_rows(rng, model):
    X, y, weights = make_data(rng)
    weights[0] = 0
    result = cross_val_error(model, X, y, cv=AlternatingMasks(), sample_weight=weights)
    odd, even = np.arange(1, 40, 2), np.arange(2, 40, 2)
    assert_equals_refits(result, [model], X, y, [(odd, even), (even, odd)], weights)


@pytest.mark.parametrize("wrap", [list, check_cv])
@pytest.mark.parametrize("first_weight", [1, 0])
@pytest.mark.parametrize(
    ("test", "message"),
    [
        ([-1], "index -1, which is not among the 40 rows"),
        ([40], "index 40, which is not among the 40 rows"),
        (np.array([2**63], np.uint64), "not among the 40 rows"),
        ([30.0], "dtype float64"),
        (np.ones(41, bool), "mask in cv has 41 entries"),
    ],
)
def test_invalid_indices_raise(rng, wrap, first_weight, test, message):
    X, y, weights = make_data(rng)
    weights[0] = first_weight
    with pytest.raises(ValueError, match=message):
        cross_val_error(Ridge(), X, y, cv=wrap([(np.arange(20), test)]), sample_weight=weights)


def test_predefined_split_of_another_length_raises(rng):
    with pytest.raises(ValueError, match=r"X has 40 rows, but cv\.test_fold has 39"):
        cross_val_error(Ridge(), *make_data(rng)[:2], cv=PredefinedSplit(np.arange(39) % 3))


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "model",
    [LinearRegression(), Ridge(), Lasso(0.1, tol=1e-14), GLM(), linear_model.Ridge(tol=1e-14)],
    ids=repr,
)
@pytest.mark.parametrize("p", [4, 60])
def test_duplicate_and_overlapping_indices_equal_refits(rng, model, storage, p):
    X, y, weights = make_data(rng, p=p if getattr(model, "alpha", 0) else 4)
    splits = [(rng.integers(40, size=30), rng.integers(40, size=10)) for _ in range(2)]
    splits.append((np.arange(40, dtype=np.uint8)[::-1], np.arange(40)[::2]))
    result = cross_val_error(model, storage(X), y, cv=splits, sample_weight=weights)
    assert_equals_refits(result, [model], X, y, splits, weights, rtol=1e-6)


@BOTH_ROUTES
def test_large_integer_labels_stay_distinct(rng, model):
    X, y, weights = make_data(rng)
    codes, weights[0] = np.arange(40) % 4, 0
    labels = pd.Series(10**18 + codes, dtype="Int64").mask(weights == 0)
    for arguments in ({"cv": labels}, {"cv": "loo", "groups": labels}):
        result = cross_val_error(model, X, y, sample_weight=weights, **arguments)
        assert_equals_refits(result, [model], X, y, list(PredefinedSplit(codes).split()), weights)


@pytest.mark.parametrize("name", ["y", "sample_weight", "groups", "cv"])
@pytest.mark.parametrize("model", [make_pipeline(Ridge()), linear_model.Ridge(), Ridge()], ids=repr)
def test_permuted_index_raises(rng, model, name):
    X, y, weights = make_data(rng)
    arguments = {"y": y, "sample_weight": weights, "groups": np.arange(40), "cv": np.arange(40) % 2}
    arguments[name] = pd.Series(arguments[name])[::-1]
    with pytest.raises(ValueError, match=f"X and {name} have the same index labels"):
        cross_val_error(model, pd.DataFrame(X), **arguments)


CLASSIFIERS = pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        LogisticRegression(class_weight="balanced"),
        GLM("binomial", alpha=0.1),
        make_pipeline(StandardScaler(), LogisticRegression()),
        linear_model.LogisticRegression(),
    ],
    ids=["shortcut", "refits", "binomial", "pipeline", "foreign"],
)


@CLASSIFIERS
@pytest.mark.parametrize(
    "wrap", [np.asarray, lambda labels: list(PredefinedSplit(labels).split())[1:]]
)
def test_training_fold_with_one_class_raises(rng, model, wrap):
    labels = np.arange(30) % 3
    with pytest.raises(ValueError, match=r"fold [12] \(counting from 0\) have only one class, 0"):
        cross_val_error(model, rng.normal(size=(30, 2)), (labels == 2) * 1, cv=wrap(labels))


@CLASSIFIERS
def test_unshuffled_classifier_folds_equal_stratified_k_fold(rng, model):
    X, y = rng.normal(size=(43, 2)), (np.arange(43) < 10) * 1
    assert_same_result(
        cross_val_error(model, X, y, cv=4, shuffle=False),
        cross_val_error(model, X, y, cv=StratifiedKFold(4)),
    )


@pytest.mark.parametrize("groups", [None, np.arange(44) // 2], ids=["rows", "groups"])
def test_shuffled_classifier_folds_are_stratified(groups):
    y = np.where(np.isin(np.arange(44), [0, 9, 20, 31]), "rare", "common")
    model = DummyClassifier()
    for seed in range(5):
        result = cross_val_error(
            model, np.zeros((44, 1)), y, cv=2, groups=groups, random_state=seed
        )
        assert_allclose(result.fold_errors, -2 * (np.log(1 / 11) + 10 * np.log(10 / 11)) / 11)


def test_missing_class_label_raises_for_a_foreign_classifier():
    with pytest.raises(ValueError, match="y contains NaN or a missing value at row 4"):
        cross_val_error(DummyClassifier(), np.zeros((5, 1)), ["a", "b", "a", "b", np.nan], cv=2)


@pytest.mark.parametrize("count", [2, 3, 10])
def test_stratified_folds_are_balanced_to_within_one_row(rng, count):
    strata = rng.permutation(np.repeat([0, 2, 3, 4], [47, 2, 10, 13]))
    by_seed = [_assign_stratified_folds(count, strata, seed) for seed in range(5)]
    for labels in by_seed:
        table = pd.crosstab(strata, labels).to_numpy()
        assert table.shape == (4, count)
        assert np.ptp(table, axis=1).max() <= 1
        assert np.ptp(table.sum(axis=0)) <= 1
    assert len(np.unique(by_seed, axis=0)) == 5


def test_arrow_dictionary_target_with_nulls_equals_list(rng):
    chunks = [["a", None, "b"] * 10, ["b", "a", None] * 10]
    y = pa.chunked_array([pa.array(c).dictionary_encode(null_encoding="encode") for c in chunks])
    X, model = rng.normal(size=(60, 2)), make_pipeline(LogisticRegression(missing="drop"))
    expected = cross_val_error(model, X, chunks[0] + chunks[1])
    assert_allclose(cross_val_error(model, X, y).mean, expected.mean)
