"""The parameter ``feature_groups``, and the penalty that an estimator's parameters define."""

import reprlib
from collections.abc import Hashable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastreg._estimators.parameters import check_one_per_input, format_terms, read_penalty_factor
from fastreg._io.schema import Schema
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._objective.penalties.group_lasso import group_penalty
from fastreg._runtime.types import Array

_FORMS = (
    "'terms', a group size, a label for each column, or a list or dict of groups, each a list of "
    "column names or indices"
)


def read_penalty(model: Any, schema: Schema, strength: float, l1_ratio: float) -> ElasticNetPenalty:
    factors, positive = read_penalty_factor(model.penalty_factor, schema), bool(model.positive)
    penalty = ElasticNetPenalty(strength, l1_ratio, factors, bool(model.standardize), positive)
    if model.feature_groups is None:
        return penalty
    if positive:
        raise ValueError(
            "positive=True is not supported with feature_groups. Pass positive=False, or "
            "feature_groups=None."
        )
    return group_penalty(penalty, _read_labels(model.feature_groups, schema)[schema.input_indices])


def _read_labels(groups: Any, schema: Schema) -> Array:
    """An integer label of 0 or more for each input column or term."""
    count = schema.n_features
    if isinstance(groups, str) and groups == "terms":
        return np.arange(count)
    if isinstance(groups, Integral) and not isinstance(groups, bool):
        if groups < 1 or count % int(groups):
            raise ValueError(
                f"feature_groups={groups} is a group size, which must be a positive divisor of the "
                f"number of columns or terms, {count}."
            )
        return np.arange(count) // int(groups)
    if isinstance(groups, Mapping):
        return _label_members(_list_members(groups), schema)
    if not _is_collection(groups) or isinstance(groups, set | frozenset):
        raise ValueError(f"feature_groups must be {_FORMS}, not {reprlib.repr(groups)}.")
    entries = np.asarray(groups).tolist() if hasattr(groups, "__array__") else list(groups)
    if any(map(_is_collection, entries)):
        return _label_members(entries, schema)
    check_one_per_input("feature_groups", len(entries), groups, schema, f" It must be {_FORMS}.")
    labels: dict[Hashable, int] = {}
    return np.array(
        [j if _is_missing(x) else labels.setdefault(x, j) for j, x in enumerate(entries)], np.intp
    )


def _is_collection(value: Any) -> bool:
    if isinstance(value, int | str | bytes):
        return False
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def _is_missing(label: Any) -> bool:
    """None, NaN or pandas.NA, whose comparison is not a boolean."""
    return label is None or not isinstance(label == label, bool | np.bool_) or label != label


def _list_members(groups: Mapping[Any, Any]) -> list[Any]:
    """The groups of {label: columns}, or of {column: label} if no value is a collection."""
    if any(map(_is_collection, groups.values())):
        return list(groups.values())
    members: dict[Hashable, list[Any]] = {}
    for column, label in groups.items():
        members.setdefault(object() if _is_missing(label) else label, []).append(column)
    return list(members.values())


def _label_members(groups: list[Any], schema: Schema) -> Array:
    """A column that no group lists is a group by itself."""
    count, names = schema.n_features, schema.input_names
    index_by_name, labels = {name: j for j, name in enumerate(names)}, np.arange(count)
    for label, members in enumerate(groups, count):
        for member in members if _is_collection(members) else [members]:
            index = _find_input(member, index_by_name, schema)
            if labels[index] >= count:
                raise ValueError(
                    f"feature_groups lists {names[index]!r} more than once. Groups cannot overlap."
                )
            labels[index] = label
    return labels


def _find_input(member: Any, index_by_name: dict[str, int], schema: Schema) -> int:
    count = schema.n_features
    if isinstance(member, str) and member in index_by_name:
        return index_by_name[member]
    if isinstance(member, Integral) and not isinstance(member, bool) and 0 <= int(member) < count:
        return int(member)
    owner = "the columns of X" if schema.formula is None else "the terms of formula"
    shown = member if isinstance(member, Real) else repr(member)
    raise ValueError(
        f"feature_groups lists {shown}, but {owner} are {format_terms(schema)}, with indices "
        f"from 0 to {count - 1}."
    )
