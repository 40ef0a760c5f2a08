"""When a stream needs a pass of its own for a formula to learn its levels, knots and scales."""

from typing import Any

from fastreg._io.formula.parser import Formula
from fastreg._io.frames import wrap_feature_frame


def needs_learning_pass(formula: Formula, X: Any, **_: Any) -> bool:
    """Whether a term depends on the rows of later batches. X is the first batch, or empty."""
    if formula.stateful_calls:
        return True
    if (frame := wrap_feature_frame(X, None)) is None:
        return False  # reading the batch reports it
    bare_names = {x.value for x in formula.factors if x.operator == "variable"}
    return any(
        not dtype.is_numeric() and (formula.has_dot or str(label) in bare_names)
        for label, dtype in frame.schema.items()
    )


def check_fixed_transforms(formula: Formula, limitation: str, remedy: str) -> None:
    """Raise ValueError if a transform learns from the rows, which ``limitation`` rules out."""
    if formula.transforms:
        raise ValueError(
            f"{formula.transforms[-1].operator}() in formula learns from all the rows, but "
            f"{limitation}. {remedy}, or state its parameters: bs(x, knots=[...], lower_bound=..., "
            "upper_bound=...), poly(x, 2, raw=True) or I((x - 10) / 3)."
        )
