"""The results of tests of several coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._inference.hypothesis_tests import compute_f_pvalues
from fastreg._reporting.blocks import Block
from fastreg._reporting.document import Document
from fastreg._reporting.table import Table
from fastreg._runtime.types import Array


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisTest(Document):
    """The result of ``wald_test`` or ``anova(small, large)``. It prints as a table.

    Attributes
    ----------
    statistic : float or ndarray of shape (n_targets,)
        F if the model's tests are t, and χ² if they are z.
    df : int
        The number of independent constraints that were tested.
    df_resid : float
        The denominator's degrees of freedom of F. Infinite for χ².
    pvalue : float or ndarray of shape (n_targets,)
        The probability of a larger statistic under the hypothesis.
    table : Table
        The same, with a title and notes.
    """

    statistic: Any
    df: int
    df_resid: float
    pvalue: Any
    table: Table

    def to_frame(self) -> Any:
        """The test as a pandas frame, with a row for each target."""
        return self.table.to_frame()

    def _create_blocks(self) -> list[Block]:
        return self.table._create_blocks()


def create_test_columns(chi2: Array, df: Array, df_resid: float) -> dict[str, Array]:
    """The columns of a table of tests, from χ² statistics. They are F if ``df_resid`` is finite."""
    f_values = chi2 / np.maximum(df, 1)
    pvalues = compute_f_pvalues(f_values, np.maximum(df, 1), df_resid)
    if df_resid == np.inf:
        return {"df": df, "chi2": chi2, "pvalue": pvalues}
    return {"df": df, "df_resid": np.full(len(df), df_resid), "F": f_values, "pvalue": pvalues}


def create_hypothesis_test(
    title: str,
    target_names: Sequence[str],
    chi2: Array,
    df: int,
    df_resid: float,
    notes: Sequence[str],
    is_scalar: bool,
) -> HypothesisTest:
    columns = create_test_columns(chi2, np.full(len(chi2), df), df_resid)
    *_, statistic, pvalue = (float(x[0]) if is_scalar else x for x in columns.values())
    table = Table(title, target_names, columns, notes, index_name="target")
    return HypothesisTest(statistic, df, df_resid, pvalue, table)


def create_term_table(
    title: str,
    term_names: Sequence[str],
    target_names: Sequence[str],
    columns: dict[str, Array],
    notes: Sequence[str],
) -> Table:
    """``columns`` have every term for the first target, then for the next."""
    if len(target_names) > 1:
        columns = {"target": np.repeat(np.array(target_names, str), len(term_names))} | columns
    return Table(title, [*term_names] * len(target_names), columns, notes)
