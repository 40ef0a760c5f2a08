"""Folds from every form of ``cv``, as indices into the rows that are not dropped."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, LeaveOneOut
from sklearn.utils import check_random_state

from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels, to_python_values, validate_labels
from fastreg._kernels.folds import generate_fold_labels
from fastreg._model_selection.splits import Split, read_pairs, run_splitter
from fastreg._runtime.types import Array


@dataclass(frozen=True)
class Folds:
    """Either a partition, where each row is held out once from all the others, or any splits."""

    count: int
    labels: Array | None = None
    """Each row's fold, if the folds are a partition."""
    splits: Sequence[Split] = ()
    allows_approximation: bool = False
    """Whether ``cv="loo"`` was passed, which alone permits a shortcut that differs from refits."""

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Split]:
        return map(self.split, range(self.count))

    @cached_property
    def is_leave_one_out(self) -> bool:
        """Whether fold i is row i."""
        labels = self.labels
        if labels is None or len(labels) != self.count:
            return False
        return bool((labels[1:] > labels[:-1]).all())

    @property
    def min_training_row_count(self) -> int:
        if self.labels is None:
            return min(len(train) for train, _ in self.splits)
        return len(self.labels) - int(np.bincount(self.labels).max())

    def split(self, fold: int) -> Split:
        """The training rows and the held-out rows."""
        if self.labels is None:
            return self.splits[fold]
        is_held_out = self.labels == fold
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def compute_weights(self, data: Dataset) -> Array:
        """The total weight of each fold's held-out rows."""
        weights = data.weights
        if self.labels is not None:
            return np.bincount(self.labels, weights, self.count).astype(np.float64)
        return np.array(
            [len(test) if weights is None else weights[test].sum() for _, test in self.splits],
            dtype=np.float64,
        )


def get_fold_columns(cv: Any, groups: Any) -> dict[str, Any]:
    """The labels that are read with the rows, so that they stay aligned when rows are dropped."""
    return {"groups": groups, "cv": cv if _is_label_array(cv) else None}


def make_folds(
    cv: Any, data: Dataset, shuffle: bool, random_state: Any, classes: Labels | None = None
) -> Folds:
    """The folds of rows read with ``get_fold_columns``. ``classes`` stratify a number of folds."""
    names = data.extras.keys() & {"groups", "cv"}
    labels = {name: validate_labels(data.get_labels(name), name) for name in sorted(names)}
    n, groups = data.n_rows, labels.get("groups")
    if n < 2:
        raise ValueError(f"Cross-validation needs at least 2 rows, but n_samples={n}.")
    if is_fold_count(cv):
        seed = resolve_seed(random_state) if shuffle else None
        strata = None if classes is None else classes.codes
        if groups is None:
            return _make_k_folds(int(cv), n, strata, seed)
        return _make_group_folds(int(cv), _make_folds_from_labels(groups, "groups"), strata, seed)
    if isinstance(cv, LeaveOneOut) or (isinstance(cv, str) and cv == "loo"):
        if groups is not None:
            return _make_folds_from_labels(groups, "groups")
        return Folds(n, np.arange(n), allows_approximation=isinstance(cv, str))
    if "cv" in labels:
        return _make_folds_from_labels(labels["cv"], "cv")
    if hasattr(cv, "get_n_splits"):
        y = data.y[:, 0] if data.y.shape[1] == 1 else data.y
        y = y if classes is None else classes.levels[classes.codes]
        group_values = None if groups is None else groups.levels[groups.codes]
        return _make_folds_from_splits(run_splitter(cv, data, y, group_values), n)
    if isinstance(cv, Iterable) and not isinstance(cv, str):
        return _make_folds_from_splits(read_pairs(cv, data), n)
    raise ValueError(
        "cv must be a number of folds of 2 or more, 'loo', a scikit-learn splitter, (train, test) "
        f"pairs or an array of fold labels, not {cv!r}."
    )


def check_training_classes(folds: Folds, classes: Labels) -> None:
    """Raise if the training rows of any fold have only one class."""
    codes = classes.codes
    if folds.labels is None:
        has_one_class = np.array([np.ptp(codes[train]) == 0 for train, _ in folds])
    else:
        # A class is absent from a fold's training rows if all its rows are in that fold.
        class_count = len(classes.levels)
        first, last = np.full(class_count, len(folds)), np.full(class_count, -1)
        np.minimum.at(first, codes, folds.labels)
        np.maximum.at(last, codes, folds.labels)
        absent_counts = np.bincount(first[first == last], minlength=len(folds))
        has_one_class = np.count_nonzero(last >= 0) - absent_counts < 2
    if has_one_class.any():
        fold = int(has_one_class.argmax())
        label = to_python_values(classes.levels)[codes[folds.split(fold)[0][0]]]
        raise ValueError(
            f"The training rows of fold {fold} (counting from 0) have only one class, {label!r}, "
            "but a classifier needs two. Each class must occur in at least two folds: an integer "
            "cv is stratified."
        )


def check_fold_classes(folds: Folds, classes: Labels) -> bool:
    """Whether every fold trains on every class. Raises ValueError if one tests on another."""
    codes, is_complete = classes.codes, True
    for fold, (train, test) in enumerate(folds):
        is_absent = np.bincount(codes[train], minlength=len(classes.levels)) == 0
        if (untrained := codes[test][is_absent[codes[test]]]).size:
            raise ValueError(
                f"The class {to_python_values(classes.levels)[untrained[0]]!r} is in the test rows "
                f"of fold {fold} (counting from 0) but not in its training rows, so its deviance "
                "is infinite. Merge or drop the class, or use folds that divide its rows."
            )
        is_complete &= not is_absent.any()
    return is_complete


def get_binary_classes(data: Dataset) -> Labels | None:
    """The classes of a y of 0 and 1."""
    is_binary = ((data.y == 0) | (data.y == 1)).all()
    return Labels(data.y[:, 0].astype(np.intp), np.arange(2)) if is_binary else None


def check_stream_folds(cv: Any, shuffle: bool) -> None:
    if not (is_fold_count(cv) and shuffle):
        raise ValueError(
            "One pass over batches needs a number of folds, such as cv=10, with shuffle=True. "
            "Only those folds depend on the row number alone."
        )


def is_fold_count(cv: Any) -> bool:
    return isinstance(cv, Integral) and int(cv) >= 2


def resolve_seed(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(random_state) % 2**64
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    return int(check_random_state(random_state).randint(2**31 - 1))


def require_rows_for_folds(n_folds: int, n_rows: int) -> None:
    if n_folds > n_rows:
        raise ValueError(f"cv={n_folds} needs at least {n_folds} rows, but n_samples={n_rows}.")


def _is_label_array(cv: Any) -> bool:
    if isinstance(cv, str) or not isinstance(cv, Sized) or not isinstance(cv, Iterable):
        return False
    return not isinstance(next(iter(cv), ()), tuple | list | np.ndarray)


def _make_k_folds(count: int, n: int, strata: Array | None, seed: int | None) -> Folds:
    require_rows_for_folds(count, n)
    if strata is not None and count < n:
        return Folds(count, _assign_stratified_folds(count, strata, seed))
    if seed is None or count == n:
        sizes = n // count + (np.arange(count) < n % count)
        return Folds(count, np.repeat(np.arange(count), sizes))
    return Folds(count, generate_fold_labels(0, n, count, seed))


def _make_group_folds(count: int, by_group: Folds, strata: Array | None, seed: int | None) -> Folds:
    codes = by_group.labels
    assert codes is not None
    if count > by_group.count:
        raise ValueError(f"cv={count} needs {count} groups, but there are {by_group.count}.")
    if strata is not None:
        # The stratum of a group is its rarest class, so that rare classes reach many folds.
        frequency_ranks = np.bincount(strata).argsort(stable=True).argsort()
        group_strata = np.full(by_group.count, len(frequency_ranks))
        np.minimum.at(group_strata, codes, frequency_ranks[strata])
        return Folds(count, _assign_stratified_folds(count, group_strata, seed)[codes])
    if seed is None:
        return _make_folds_from_splits(GroupKFold(count).split(codes, groups=codes), len(codes))
    return Folds(count, generate_fold_labels(0, by_group.count, count, seed)[codes])


def _assign_stratified_folds(count: int, strata: Array, seed: int | None) -> Array:
    """Fold labels that balance the fold sizes, and each stratum, to within one row.

    Without a seed they are those of ``StratifiedKFold``, which refuses small classes.
    """
    sizes = np.bincount(strata)
    order = strata.astype(np.min_scalar_type(len(sizes))).argsort(stable=True)  # a radix sort
    members = np.split(order, np.cumsum(sizes[sizes > 0])[:-1])
    labels, start = np.empty(len(strata), np.intp), 0
    for rows in sorted(members, key=lambda rows: rows[0]):
        if seed is None:
            labels[rows] = np.sort(np.arange(start, start + len(rows)) % count)
        else:
            labels[rows] = label_stratum(count, start, len(rows), seed, range(len(rows)))
        start += len(rows)
    return labels


def label_stratum(count: int, start: int, size: int, seed: int, ranks: range) -> Array:
    """The folds of the rows at ``ranks`` in a stratum. ``start`` counts earlier strata's rows."""
    # Complete runs fill every fold equally, and the remainder goes to the smallest folds.
    remainder = size % count
    permutation = generate_fold_labels(start * remainder, remainder, remainder or 1, seed)
    head = (start + permutation[ranks.start : ranks.stop]) % count
    first_row = start * count + max(ranks.start - remainder, 0)
    return np.append(head, generate_fold_labels(first_row, len(ranks) - len(head), count, seed))


def _make_folds_from_labels(labels: Labels, name: str) -> Folds:
    if len(labels.levels) < 2:
        raise ValueError(f"{name} has one label for every row, so no row is left to train on.")
    return Folds(len(labels.levels), labels.codes)


def _make_folds_from_splits(pairs: Iterable[Split], n: int) -> Folds:
    splits = [(train, test) for train, test in pairs if len(test)]
    if not splits:
        raise ValueError("cv holds out no rows. If it is a generator, it may be exhausted.")
    if not all(len(train) for train, _ in splits):
        raise ValueError("A split in cv has no rows to train on.")
    if sum(len(test) for _, test in splits) == n:
        labels = np.full(n, -1)
        for fold, (_, test) in enumerate(splits):
            labels[test] = fold
        if labels.min() >= 0 and all(
            np.array_equal(train, np.flatnonzero(labels != fold))
            for fold, (train, _) in enumerate(splits)
        ):
            return Folds(len(splits), labels)
    return Folds(len(splits), splits=splits)
