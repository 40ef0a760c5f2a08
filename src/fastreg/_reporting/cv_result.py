"""The result of cross-validation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._reporting.plots import draw_cv
from fastreg._runtime.types import Array

SQUARED_ERROR = "Mean squared error"


@dataclass(eq=False, repr=False)
class CVResult:
    """The held-out error of each candidate, and the two usual choices among them.

    Parameters
    ----------
    params : list of dict
        Each candidate's parameters.
    mean : ndarray of shape (n_candidates,)
        The weighted mean error over all held-out rows.
    se : ndarray of shape (n_candidates,)
        Its standard error, from the spread between folds. NaN if there is only one split.
    fold_errors : ndarray of shape (n_candidates, n_folds), or None
        The mean error in each fold. None where leave-one-out over several ridge penalties would
        make this more than a million numbers.
    best_index : int
        The candidate with the least error.
    one_se_index : int
        The simplest candidate whose error is within one standard error of the least.
    train_error : ndarray of shape (n_candidates,), or None
        The error on all the rows of the fit to all the rows. :class:`SearchCV` gives it.
    loss : str
        What the errors measure.
    """

    params: list[dict[str, Any]]
    mean: Array
    se: Array
    fold_errors: Array | None
    best_index: int
    one_se_index: int
    train_error: Array | None = None
    loss: str = SQUARED_ERROR

    def index(self, rule: str) -> int:
        """The candidate that a rule chooses.

        Parameters
        ----------
        rule : {"min", "1se"}
            For ``best_index`` or ``one_se_index``.
        """
        if rule not in ("min", "1se"):
            raise ValueError(f"rule must be 'min' or '1se', not {rule!r}.")
        if rule == "1se" and np.isnan(self.se[self.best_index]):
            raise ValueError("rule='1se' needs a standard error, so cv must have several splits.")
        return self.best_index if rule == "min" else self.one_se_index

    def plot(self, against: str | None = None, *, ax: Any = None) -> Any:
        """Draw the errors with their standard errors, mark both choices, and return the axes.

        Parameters
        ----------
        against : str, optional
            The parameter on the horizontal axis. By default, the one with the most values.
        ax : matplotlib.axes.Axes, optional
            Where to draw.
        """
        return draw_cv(
            self.params,
            self.mean,
            self.se,
            self.best_index,
            self.one_se_index,
            train=self.train_error,
            against=against,
            label=self.loss,
            ax=ax,
        )

    def __repr__(self) -> str:
        """A table of the candidates. Of many, it has a sample that includes both choices."""
        count = len(self.params)
        choices = {"min": self.best_index, "1se": self.one_se_index} if count > 1 else {}
        shown_indices = sorted({*range(0, count, 1 + count // 21), count - 1, *choices.values()})
        names = dict.fromkeys(name for params in self.params for name in params)
        columns: list[tuple[str, Any]] = [
            (name, [params.get(name, "") for params in self.params]) for name in names
        ]
        columns += [("training", self.train_error), ("held-out", self.mean), ("se", self.se)]
        cells = [
            [name, *(_format_cell(values[i]) for i in shown_indices)]
            for name, values in columns
            if values is not None
        ]
        aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
        marks = [
            "",
            *(", ".join(rule for rule in choices if choices[rule] == i) for i in shown_indices),
        ]
        lines = ["  ".join(row).rstrip() for row in zip(*aligned, marks, strict=True)]
        title = self.loss + (
            f" ({len(shown_indices)} of {count} candidates)" if len(shown_indices) < count else ""
        )
        return "\n".join([title, *lines])


def _format_cell(value: Any) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= 30 else text[:29] + "…"
