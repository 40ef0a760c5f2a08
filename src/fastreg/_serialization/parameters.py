"""Constructor parameters that are neither JSON nor arrays."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import model_selection

from fastreg._io.frames import wrap_frame

SPLITTERS = {
    splitter.__name__: splitter
    for splitter in (
        model_selection.GroupKFold,
        model_selection.GroupShuffleSplit,
        model_selection.KFold,
        model_selection.LeaveOneGroupOut,
        model_selection.LeaveOneOut,
        model_selection.LeavePGroupsOut,
        model_selection.LeavePOut,
        model_selection.RepeatedKFold,
        model_selection.RepeatedStratifiedKFold,
        model_selection.ShuffleSplit,
        model_selection.StratifiedGroupKFold,
        model_selection.StratifiedKFold,
        model_selection.StratifiedShuffleSplit,
        model_selection.TimeSeriesSplit,
    )
}
_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (
        np.random.MT19937,
        np.random.PCG64,
        np.random.PCG64DXSM,
        np.random.Philox,
        np.random.SFC64,
    )
}


@dataclass(frozen=True)
class NotSaved:
    """A placeholder for a parameter that a file may not hold. A new fit rejects it by name."""

    description: str

    def __repr__(self) -> str:
        return f"<{self.description} that save left out: set it again>"


def to_storable(name: str, value: Any) -> Any:
    """The parameter, unless it is code or describes the training rows."""
    name = name.rpartition("__")[2]
    if value is None or isinstance(value, str | Integral | NotSaved):
        return value
    if name == "cv" and type(value) not in SPLITTERS.values():
        return NotSaved("folds")
    if name in ("complexity", "scoring"):
        return NotSaved("a function")
    if name == "centers" and wrap_frame(value) is not None:  # its columns are matched by name
        return NotSaved("a frame")
    if name == "grid":
        is_single = isinstance(value, Mapping)
        return _to_storable_grid(value) if is_single else [*map(_to_storable_grid, value)]
    return value


def _to_storable_grid(grid: Mapping[str, Any]) -> dict[str, Any]:
    def convert_values(name: str, values: Any) -> Any:
        kept = [to_storable(name, value) for value in values]
        return kept if any(isinstance(value, NotSaved) for value in kept) else values

    return {name: convert_values(name, values) for name, values in grid.items()}


def get_splitter_parameters(splitter: Any) -> dict[str, Any]:
    # A repeated splitter stores n_splits in cvargs.
    attributes = vars(splitter) | getattr(splitter, "cvargs", {})
    return {name: attributes[name] for name in inspect.signature(type(splitter)).parameters}


def create_bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    generator = _BIT_GENERATORS[state["bit_generator"]]()
    generator.state = state  # type: ignore[assignment]
    return generator


def create_random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]]())
    generator.set_state(state)
    return generator
