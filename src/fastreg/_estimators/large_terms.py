"""Least squares on several categorical terms with many levels, written without a formula's '|'."""

from dataclasses import fields

from fastreg._estimators.base import Fitted
from fastreg._estimators.linear_model import get_result_attributes
from fastreg._estimators.robust_covariance import RobustEstimator
from fastreg._inference.inference import Inference
from fastreg._inference.partial_inference import PartialInference
from fastreg._inference.score_sums import LeastSquaresScorer
from fastreg._io.source import MemorySource
from fastreg._solvers.elimination.several_terms import AbsorbedTerms


def get_absorbed_attributes(absorbed: AbsorbedTerms) -> Fitted | None:
    """All but the inference. None if another solver must find the coefficients."""
    if (result := absorbed.expand_result()) is None:
        return None
    fitted = get_result_attributes(result, absorbed.data.schema)
    return fitted | {"rank_": result.rank, "aliased_": result.aliased, "moments_": None}


def create_partial_inference(
    model: RobustEstimator, absorbed: AbsorbedTerms
) -> PartialInference | str:
    """With the model's covariance, or the reason why there is none."""
    if (rows := absorbed.get_rows(model.cov_type in ("HC2", "HC3"))) is None:
        return (
            f"cov_type={model.cov_type!r} needs leverages, which are not computed for several "
            "categorical terms with this many levels. Refit with cov_type='HC1' or 'cluster'"
        )
    inference = Inference.from_result(absorbed.within, absorbed.columns.moments, False)
    inference = model._apply_weight_type(inference, rows.total_weight)
    inference = inference.add_absorbed_parameters(absorbed.structure.parameter_count)
    inference = model._add_covariance(inference, MemorySource(rows), LeastSquaresScorer(inference))
    state = {x.name: getattr(inference, x.name) for x in fields(Inference)}
    state["total_squares"] = absorbed.total_squares
    return PartialInference(
        **state,
        other_columns=absorbed.terms.other_columns,
        has_intercept=absorbed.fit_intercept,
    )
