from typing import Any

from fastreg._runtime.types import Array

class Cells:
    starts: Any
    codes: Any
    weights: Any
    def __init__(self, starts: Array, codes: Array, weights: Array | None) -> None: ...
    def multiply(self, x: Array, out: Array, start: int, stop: int) -> None: ...
    def eliminate(
        self,
        levels: Array,
        inverse_weights: Array,
        primary: Array,
        secondary: Array,
        start: int,
        stop: int,
    ) -> Array: ...
    def substitute(
        self,
        levels: Array,
        inverse_weights: Array,
        primary: Array,
        secondary: Array,
        start: int,
        stop: int,
    ) -> None: ...
    def add_effects(
        self,
        levels: Array,
        y: Array,
        primary: Array,
        secondary: Array,
        values: Array,
        start: int,
        stop: int,
    ) -> None: ...
    def merge(self, level_count: int, group_count: int, capacity: int) -> Cells | None: ...

def dot_lanes(x: Array, y: Array, weights: Array | None = None) -> Array: ...
def multiply_lanes(x: Array, y: Array, weights: Array | None) -> Array: ...
def combine_lanes(a: Array, x: Array, b: Array, y: Array) -> None: ...
def scale_levels(factors: Array, x: Array, out: Array, adds: bool = False) -> None: ...
def add_combinations(panel: Array, coef: Array, out: Array) -> None: ...
