"""Field and Layout, which declare the contents of a file, and validation of field types."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

NO_DEFAULT = object()

_ARRAY = re.compile(r"(\w+)\[(.*)\]")
_KINDS = {"float": "f", "int": "iu", "bool": "b"}
_SCALARS: dict[str, Any] = {
    "none": type(None),
    "bool": bool | np.bool_,
    "int": int | np.integer,
    "float": float | int | np.floating,
    "text": str,
    "parameters": dict,
    "label": object,
}


@dataclass(frozen=True)
class Field:
    """A named value in a file, and the attribute that holds it in memory.

    ``kind`` lists alternatives with " | ": a scalar, the name of a record, "list of" or "tuple of"
    one of those, or an array such as "float[p, k]". Within a record, a letter is one length.
    "absent" lets the attribute not exist.
    """

    kind: str
    attribute: str | None = None
    """Where that is not the field's name, with an underscore after it for an estimator."""
    default: Any = NO_DEFAULT
    """The value where an older file lacks the field, or a function of the other fields by name."""
    convert: Callable[[Any], Any] | None = None
    """Applied on loading, to restore a type that JSON does not keep."""

    @property
    def options(self) -> list[str]:
        return self.kind.split(" | ")


@dataclass(frozen=True)
class Layout:
    """How a class is stored. ``build`` makes a record from its attributes, if its class cannot."""

    python_class: type
    fields: Mapping[str, Field]
    build: Callable[..., Any] | None = None


def matches_kind(
    value: Any, option: str, lengths: dict[str, int], records: Mapping[str, Layout]
) -> bool:
    """Whether a value is of a kind. ``lengths`` collects the lengths that letters stand for."""
    container, _, item = option.partition(" of ")
    if item:
        is_sequence = isinstance(value, {"list": list, "tuple": tuple}[container])
        return is_sequence and all(matches_kind(entry, item, lengths, records) for entry in value)
    if option in records:
        return isinstance(value, records[option].python_class)
    if not (match := _ARRAY.fullmatch(option)):
        return isinstance(value, _SCALARS.get(option, ()))
    if not isinstance(value, np.ndarray):
        return False
    if match[1] != "label" and value.dtype.kind not in _KINDS[match[1]]:
        return False
    letters = match[2].split(", ")
    return letters == ["..."] or (
        len(letters) == value.ndim
        and all(
            lengths.setdefault(letter, length) == length
            for letter, length in zip(letters, value.shape, strict=True)
        )
    )


def create_fields(**fields: str | Field) -> dict[str, Field]:
    return {name: Field(kind) if isinstance(kind, str) else kind for name, kind in fields.items()}


def create_layout(python_class: type, /, **fields: str | Field) -> Layout:
    return Layout(python_class, create_fields(**fields))
