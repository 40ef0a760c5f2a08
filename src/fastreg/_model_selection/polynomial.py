"""Cross-validating polynomial degrees and penalties, from one pass at the highest degree."""

from dataclasses import replace

import numpy as np

from fastreg._design.basis.polynomial import PolynomialExpansion
from fastreg._io.basis import expand_dataset
from fastreg._io.dataset import Dataset
from fastreg._model_selection.fold_moments import compute_fold_moments, fold_moments_fit_in_memory
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.leave_one_out import score_leave_one_out, should_keep_errors
from fastreg._model_selection.linear_scores import compute_squared_errors, score_linear
from fastreg._model_selection.scores import Scores
from fastreg._moments.basis import standardize_basis
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.basis.candidates import fit_candidates
from fastreg._solvers.elimination.term import find_path_term
from fastreg._solvers.quadratic.ridge_path.solver import RidgePathSolver
from fastreg._solvers.result import SolverOptions

_MIN_SCALE_FRACTION = 1e-4  # of the highest power's scale, in a fold's training rows


def score_polynomials(
    data: Dataset,
    folds: Folds,
    basis: PolynomialExpansion,
    options: SolverOptions,
    degrees: Array,
    alphas: Array,
    training: bool,
) -> Scores | None:
    """The scores of each pair of a degree and a penalty, or None if only refits can give them."""
    if folds.is_leave_one_out and options.fit_intercept and not alphas.any():
        bases = [replace(basis, degree=int(degree)) for degree in degrees]
        keeps_errors = should_keep_errors(data.n_rows, len(bases))
        scores = Scores.concatenate(
            [_score_by_leverage(expand_dataset(data, b), keeps_errors) for b in bases]
        )
        if np.isfinite(scores.mean).all():
            return scores
    rows = expand_dataset(data, basis)
    is_eliminated = bool(find_path_term(rows.X))
    if not fold_moments_fit_in_memory(rows, folds, is_eliminated):
        return None
    moments = compute_fold_moments(rows, folds, is_eliminated=is_eliminated)
    for fold in range(len(moments)):
        # If a held-out outlier sets the shared scale, the training rows lose their digits.
        scale = standardize_basis(moments.get_training(fold), basis).scale
        if ((scale > 0) & (scale < _MIN_SCALE_FRACTION ** (1 / basis.degree) * basis.scale)).any():
            return None
    return score_linear(
        moments, lambda train: fit_candidates(train, basis, options, degrees, alphas), training
    )


def _score_by_leverage(rows: Dataset, keeps_errors: bool) -> Scores:
    """Leave-one-out for least squares. NaN if a column is dependent, or a leverage is 1."""
    solver = RidgePathSolver(rows, ElasticNetPenalty(), SolverOptions())
    (segment,) = solver.compute_segments(np.zeros(1), with_leverages=True)
    unknown = np.full((1, rows.y.shape[1]), np.nan)
    (scores,) = score_leave_one_out(rows, segment, lambda *_: unknown, False, keeps_errors)
    scores.training = compute_squared_errors(rows, segment.coefs, segment.intercepts).mean(axis=1)
    if segment.df[0] != rows.X.shape[1]:
        scores.mean[:] = np.nan
    return scores
