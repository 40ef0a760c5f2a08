"""The interface between penalties and solvers."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

from fastreg._runtime.types import Array


class Penalty(ABC):
    """An immutable convex term added to Σ w·loss, proportional to ``strength``.

    It is the sum of a quadratic term ½·bᵀ·Q·b and a non-smooth term. ``coef`` and ``gradient``
    have shape (p,) or (p, K), and ``gradient`` is that of Σ w·loss alone.
    """

    __slots__ = ()
    strength: float
    is_separable: ClassVar[bool] = True
    """Whether the non-smooth term is a sum over single coefficients, and not over groups."""

    @abstractmethod
    def __bool__(self) -> bool:
        """Whether any coefficient is penalized. A constraint alone is not a penalty."""

    @property
    @abstractmethod
    def is_smooth(self) -> bool:
        """Whether the quadratic term is the whole penalty, with no constraint."""

    @abstractmethod
    def with_strength(self, strength: float) -> Self: ...

    def resolve_scales(self, mean: Array, variance: Array) -> Self:
        """The penalty in the units of columns with these moments. Idempotent."""
        return self

    @abstractmethod
    def compute_value(self, coef: Array) -> float: ...

    @abstractmethod
    def get_quadratic_term(self, n_columns: int) -> Array:
        """Q: its diagonal of shape (p,), or the matrix if it is not diagonal."""

    @abstractmethod
    def compute_kkt_violation(self, coef: Array, gradient: Array) -> Array:
        """For each coefficient, the distance of ``-gradient`` from the subdifferential."""

    @abstractmethod
    def compute_entry_strengths(self, gradient: Array) -> Array:
        """The strength below which each zero coefficient becomes active; 0 if it is unpenalized."""

    def expand_to_groups(self, mask: Array) -> Array:
        """A mask of the columns that enter or leave the model with those of ``mask``."""
        return mask

    def find_suppressed_columns(self, coef: Array, curvatures: Array) -> Array:
        """A mask of those that the non-smooth term holds at or near 0, given the loss's Hessian."""
        return coef == 0

    def compute_alpha_max(self, gradient: Array) -> float:
        """The least strength that zeroes all penalized coefficients, from the gradient there."""
        return float(self.compute_entry_strengths(gradient).max())
