"""The options and the result of a single fit, common to all solvers."""

from dataclasses import dataclass

from fastreg._moments.moments import Moments
from fastreg._runtime.types import Array

DEFAULT_TOL = 1e-6


@dataclass(slots=True)
class SolverOptions:
    """The settings of a fit other than its data, loss and penalty. Solvers do not modify them."""

    fit_intercept: bool = True
    solver: str = "auto"
    tol: float = DEFAULT_TOL
    """The relative error at which an iterative solver may stop."""
    max_iter: int | None = None
    """None selects the solver's default."""
    defers_factor: bool = False
    """Whether a well-conditioned, unpenalized result may have ``moments`` but no ``r_factor``."""


@dataclass(slots=True)
class SolverResult:
    """A fit in the user's units. A field that the solver does not compute is None."""

    coef: Array
    """Of shape (p, K), for K targets or classes."""
    intercept: Array
    """Of shape (K,). The linear predictor at ``origin``."""
    deviance: Array | None
    """One for each target, or one for all classes. For least squares, the unpenalized RSS."""
    solver: str
    rank: int | None = None
    """Of the design without its intercept."""
    aliased: Array | None = None
    """Mask of the columns in a linear dependence, whose coefficients are not identified."""
    basis: Array | None = None
    """The indices of ``rank`` independent columns that span the others."""
    r_factor: Array | None = None
    """Upper triangular R, with RᵀR the (centered, penalized) Gram matrix of the basis columns."""
    null_space: Array | None = None
    """Of shape (p, p − rank): coefficient vectors that add only a constant to the fitted values."""
    n_iter: int = 1
    converged: bool = True
    moments: Moments | None = None
    """Of [X y]; for a GLM, with the final working weights."""
    design_moments: Moments | None = None
    target_mean: Array | None = None
    """With ``design_moments``, those of X alone, it replaces ``moments`` for many targets."""
    origin: Array | None = None
    """Of shape (p,), or None for zero. A nonzero origin keeps the digits of off-center columns."""
    dual_gap: float = 0.0
    """A bound on, or an estimate of, the objective's distance from its minimum."""
    loss_history: Array | None = None
    """The loss after each iteration."""
    n_absorbed: int = 0
    """The parameters of a GLM's fixed effects, which are not in ``coef``."""
    n_nested: int = 0
    """Those of them whose terms are nested in clusters."""
    separated_columns: Array | None = None
    """The indices of the coefficients that diverge. None without separation."""
    is_intercept_separated: bool = False
    is_at_boundary: bool = False
    """Whether a restricted link leaves some fitted means at an end of their range."""
    divergent_contrasts: Array | None = None
    """For K classes, a K × (1 + p) mask of the [intercept, coef] that diverge from class 0's."""
