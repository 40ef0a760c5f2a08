"""The fits of one model along a sequence of penalties."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from fastreg._io.alignment import check_row_alignment
from fastreg._io.categorical import Encoding
from fastreg._io.column_arguments import resolve_columns
from fastreg._io.missing import find_incomplete_rows
from fastreg._io.offsets import add_formula_offset, read_offset
from fastreg._io.reader import Reader
from fastreg._io.schema import Schema
from fastreg._reporting.plots import draw_path
from fastreg._runtime.types import Array
from fastreg._solvers.path_result import PathResult


@dataclass(eq=False, repr=False)
class Path:
    """A model's fits at a sequence of penalties, as ``compute_path`` returns them.

    With a two-dimensional ``y``, each array but ``alphas`` has a second axis for the targets.

    Attributes
    ----------
    alphas : ndarray of shape (n_alphas,)
        The penalties, from the largest to the smallest.
    coefs : ndarray of shape (n_alphas, n_coefficients)
        The coefficients, in the columns' own units and labeled by ``coef_names``.
    intercepts : ndarray of shape (n_alphas,)
        The intercepts.
    df : ndarray of shape (n_alphas,)
        The number of coefficients that are not zero; for ridge, the effective degrees of freedom.
    dual_gaps : ndarray of shape (n_alphas,)
        A bound on each objective's distance from its minimum. Zero for ridge, and
        an estimate from Newton's steps for a GLM.
    scales : ndarray of shape (n_coefficients,), or None
        With ``standardize=True``, the columns' standard deviations.
    """

    alphas: Array
    coefs: Array
    intercepts: Array
    df: Array
    dual_gaps: Array
    schema: Schema
    missing: str = "raise"
    unknown: str = "raise"
    inverse_link: Callable[[Array], Array] | None = None
    has_offset: bool = False
    scales: Array | None = None

    @property
    def coef_names(self) -> Array:
        """The name of each coefficient: a column's, or ``column[level]`` for a category."""
        return np.array(self.schema.design_names, dtype=object)

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Predicted means of shape (n_samples, n_alphas), with a last axis for several targets.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A frame's columns are matched by name.
        offset : float or array of shape (n_samples,), optional
            Required if the path is of a GLM that was fitted with one.
        """
        X, arguments = resolve_columns(X, {"offset": offset}, self.schema.variables)
        offset = arguments["offset"]
        check_row_alignment(X=X, offset=offset)
        reader = Reader("Path", self.missing, Encoding(unknown=self.unknown))
        design, _ = reader.read_features(X, self.schema)
        coef = self.coefs.reshape(-1, self.coefs.shape[-1]).T
        predicted = design.dot(coef, constant=self.intercepts.ravel())
        if not np.isfinite(predicted).all():
            find_incomplete_rows(design, self.schema, self.missing)
        add_formula_offset(predicted, X, self.schema, self.missing)
        offset = read_offset(offset, self.has_offset, len(predicted), self.missing)
        if offset is not None:
            predicted += offset[:, None]
        if self.inverse_link is not None:
            predicted = self.inverse_link(predicted)
        return predicted.reshape(len(predicted), *self.intercepts.shape)

    def plot(
        self,
        against: str = "alpha",
        *,
        target: int = 0,
        mark: float | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw each coefficient along the path, times its column's scale if that was standardized.

        Parameters
        ----------
        against : {"alpha", "df", "l1"}
            The horizontal axis: the penalty, the degrees of freedom or the coefficients' 1-norm.
        target : int
            Which target's coefficients, if there are several.
        mark : float, optional
            A penalty to mark with a vertical line.
        ax : matplotlib Axes, optional
            Where to draw. By default, in a new figure.
        """
        k, p = len(self.alphas), self.coefs.shape[-1]
        coefs, df = self.coefs.reshape(k, -1, p)[:, target], self.df.reshape(k, -1)[:, target]
        names = self.schema.design_names
        return draw_path(
            self.alphas,
            coefs,
            df,
            names=names,
            scales=self.scales,
            against=against,
            mark=mark,
            ax=ax,
        )

    def __repr__(self) -> str:
        return (
            f"Path({len(self.alphas)} alphas from {self.alphas[0]:.4g} to {self.alphas[-1]:.4g}, "
            f"{self.coefs.shape[-1]} coefficients)"
        )


def create_path(
    result: PathResult, schema: Schema, missing: str, unknown: str, scales: Array | None = None
) -> Path:
    """A solver's result in the public layout, which has no axis for a one-dimensional ``y``."""
    coefs = np.ascontiguousarray(result.coefs.swapaxes(1, 2))
    df = np.count_nonzero(coefs, axis=2) if result.df is None else result.df
    coefs, intercepts, df, gaps = (
        array[:, 0] if schema.flat_target else array
        for array in (coefs, result.intercepts, df, result.dual_gaps)
    )
    return Path(result.alphas, coefs, intercepts, df, gaps, schema, missing, unknown, scales=scales)
