"""The table of average marginal effects."""

from collections.abc import Sequence

import numpy as np

from fastreg._inference.hypothesis_tests import compute_critical_value, compute_t_pvalues
from fastreg._inference.inference import Inference
from fastreg._inference.marginal_effects import Variable
from fastreg._io.schema import Schema
from fastreg._reporting.covariance_notes import describe_covariance
from fastreg._reporting.table import Table
from fastreg._runtime.types import Array


def create_effect_table(
    inference: Inference,
    schema: Schema,
    targets: Sequence[str],
    variables: Sequence[Variable],
    values: Array,
    stderr: Array,
    level: float,
    row_description: str,
) -> Table:
    """``values`` and ``stderr`` have a row for each effect and a column for each target."""
    names = [name for variable in variables for name in variable.effect_names]
    if inference.n_targets > 1:
        names = [f"{target}: {name}" for target in targets for name in names]
    values, stderr, df = values.T.ravel(), stderr.T.ravel(), inference.df_tests
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = values / stderr
    margin = compute_critical_value(level, df) * stderr
    columns = {
        "effect": values,
        "stderr": stderr,
        "z" if df == np.inf else "t": statistic,
        "pvalue": compute_t_pvalues(statistic, df),
        "lower": values - margin,
        "upper": values + margin,
    }
    notes = [
        f"Averaged over {row_description}. Intervals cover {100 * level:g}%.",
        f"Standard errors: delta method, {describe_covariance(inference)}.",
    ]
    if references := [f"{x.name} = {x.levels[0]}" for x in variables if x.levels]:
        notes.append(f"Levels are compared with {_join_first(references)}.")
    if stepped := [x.name for x in variables if x.has_steps]:
        notes.append(f"Derivatives do not include the jumps in {_join_first(stepped)}.")
    if np.isnan(stderr).any():
        notes.append(
            "An effect is nan if the data do not determine it, if its variable enters only by "
            "jumps, or if a row's derivative is infinite. For a nan error alone, see summary()."
        )
    title = "Average marginal effects"
    if schema.response_name is not None:
        title += f" on {schema.response_name}"
    return Table(title, names, columns, notes, "variable")


def _join_first(texts: list[str], max_count: int = 8) -> str:
    remainder = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + remainder
