"""``compare_models``: validates its arguments, and builds a ``Comparison``."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from fastreg._reporting.compared_column import ComparedColumn
from fastreg._reporting.comparison_table import Comparison, merge_names
from fastreg._reporting.summary import Summary

_MAX_DECIMALS = 15
_MAX_STARS = 3


def compare_models(
    models: Any,
    *,
    terms: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    statistics: Sequence[str] | None = None,
    stars: Sequence[float] = (0.05, 0.01, 0.001),
    decimals: int | None = None,
) -> Comparison:
    """A table with a column for each model: coefficients, standard errors and fit statistics.

    Parameters
    ----------
    models : dict or list
        Fitted models or their summaries, by name. A list is numbered from (1). A model with
        several targets has a column for each.
    terms : list of str, optional
        The coefficients or whole terms to show, in this order. By default all, with long factors
        and zeros folded as in ``summary()``.
    labels : dict, optional
        The text to print for a coefficient, a response, a fixed effect or a statistic.
    statistics : list of str, optional
        The keys of ``summary().facts`` to show. By default, the main ones for each kind of model.
    stars : tuple of float
        The p-values below which a coefficient gets one, two and three stars. ``()`` gives none.
    decimals : int, optional
        The decimals of coefficients and standard errors. By default, enough for two digits of
        the smallest, up to six.
    """
    _check_options(labels, stars, decimals)
    columns = [
        ComparedColumn(f"{name}: {section.heading}" if section.heading else name, summary, section)
        for name, summary in _read_summaries(models)
        for section in summary.sections
    ]
    keys = None
    if terms is not None:
        known = merge_names([*x.section.term_rows, *x.names] for x in columns)
        names = _read_names("terms", terms, known)
        keys = list(
            dict.fromkeys(k for name in names for x in columns for k in x.find_term_keys(name))
        )
    if statistics is None:
        compared = (x.section.facts.keys() & set(x.summary._compared_facts) for x in columns)
        statistics = _order_statistics(columns, set().union(*compared))
    else:
        known = merge_names(column.section.facts for column in columns)
        statistics = _read_names("statistics", statistics, known)
    return Comparison(columns, keys, labels or {}, statistics, sorted(stars)[::-1], decimals)


def _order_statistics(columns: Sequence[ComparedColumn], names: set[str]) -> list[str]:
    """In the summaries' order, with the count first and the information criteria last."""
    ordered = merge_names(column.section.facts for column in columns)
    priority = {"Observations": -1, "AIC": 1, "BIC": 2}
    return sorted((name for name in ordered if name in names), key=lambda x: priority.get(x, 0))


def _check_options(labels: Any, stars: Any, decimals: Any) -> None:
    if not (labels is None or isinstance(labels, Mapping)):
        raise TypeError(f"labels must be a dict from names to text, or None; got {labels!r}.")
    is_sequence = isinstance(stars, tuple | list) and len(stars) <= _MAX_STARS
    if not (is_sequence and all(isinstance(x, Real) and 0 < float(x) < 1 for x in stars)):
        raise ValueError(
            f"stars must be a tuple of at most {_MAX_STARS} p-values between 0 and 1, or () for "
            f"none; got {stars!r}."
        )
    if not (
        decimals is None or (isinstance(decimals, Integral) and 0 <= int(decimals) <= _MAX_DECIMALS)
    ):
        raise ValueError(
            f"decimals must be an integer from 0 to {_MAX_DECIMALS}, or None; got {decimals!r}."
        )


def _read_summaries(models: Any) -> Iterator[tuple[str, Summary]]:
    if not isinstance(models, Mapping):
        listed = models if isinstance(models, list | tuple) else [models]
        models = {f"({number})": model for number, model in enumerate(listed, 1)}
    if not models:
        raise ValueError("models is empty. Pass a dict or a list of fitted models.")
    for name, model in models.items():
        try:
            # hasattr is false for a model whose summary raises to explain its absence.
            summary = model.summary() if "summary" in dir(type(model)) else model
        except ValueError as error:
            error.add_note(f"The model is {name!r} in compare_models.")
            raise
        if not isinstance(summary, Summary):
            raise TypeError(
                f"Model {name!r} must be a fitted fastreg model or its summary(); got "
                f"{type(model).__name__}. For a Pipeline, pass its last step."
            )
        yield str(name), summary


def _read_names(parameter: str, names: Sequence[str], known: list[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, 1)
            suggestion = f" The nearest name is {nearest[0]!r}." if nearest else ""
            raise ValueError(f"{parameter} has {name!r}, which no model has.{suggestion}")
    return names
