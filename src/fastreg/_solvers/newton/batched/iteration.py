"""Proximal quasi-Newton steps for a batch of fits, in lockstep along a path.

One pass gives every fit's exact gradient. Each fit keeps its Hessian and that one's factor while
its steps shrink quickly, which they do from a start that is extrapolated along the path. With many
rows for each column, one pass at the fit to all rows gives the Hessians of all folds.

Under an L1 penalty on many columns, the passes read a copy of the columns that any fit may need,
and a last pass checks the KKT conditions of the others.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fastreg._design.layout import materialize
from fastreg._io.source import DataSource, MemorySource
from fastreg._objective.losses.base import Loss
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import parallel_map, raise_if_cancelled
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import (
    MIN_NEWTON_REDUCTION_COLUMNS,
    MIN_PARALLEL_STEP_SIZE,
    MIN_WORKING_SET_CAPACITY,
    get_max_newton_working_set_size,
    prefers_batched_steps,
    prefers_fold_hessians,
)
from fastreg._solvers.newton.batched.model import QuadraticModel, create_quadratic_model
from fastreg._solvers.newton.batched.passes import (
    compute_fit_hessian,
    compute_fold_hessians,
    compute_negative_gradients,
    compute_scores,
    create_predictor,
)
from fastreg._solvers.result import SolverOptions

# A rate is the ratio of a step's length to that of the step before it.
_MAX_REUSED_RATE = 0.17  # at which a Hessian is kept for the next strength
_MAX_RATE = 0.3  # at which it is kept for the next step
_MIN_ASSUMED_RATE = 0.1  # a slower direction may not show in the steps yet
_MAX_STRENGTH_RATIO = 4  # near a separation, the curvature is proportional to the strength
_MAX_STEPS = 30
_MIN_TOL = 1e-11
_COPIED_KKT_RATIO, _REQUIRED_KKT_RATIO, _MODELED_KKT_RATIO = 0.88, 0.95, 0.96


@dataclass(frozen=True)
class FitBatch:
    """Fits of one loss to the rows of ``source``, whose datasets have ``extras[COUNTS]``."""

    source: DataSource
    size: int
    is_partition: bool
    """Whether fit 0 has all the rows, and each row is held out from exactly one other fit."""
    loss: Loss
    fit_intercept: bool


@dataclass
class FitState:
    penalty: ElasticNetPenalty
    """With the scales of the fit's own rows."""
    scale: float
    """That of its ``SolverState``."""
    null_weight: float
    """The sum of the working weights at the null model."""
    strength: float = math.nan
    model: QuadraticModel | None = None
    model_columns: Array = field(default_factory=partial(np.empty, 0, np.intp))
    model_variables: Array = field(default_factory=partial(np.empty, 0, np.intp))
    """Indices into the fit's flattened parameters on the copied columns."""
    model_strength: float = math.nan
    rate: float = 0.0
    decrement: float = math.inf
    n_iter: int = 0
    is_stale: bool = True
    converged: bool = False
    has_failed: bool = False


class BatchedNewton:
    """``parameters``, of shape (fits, K, p + 1), holds the solutions at the last strengths."""

    def __init__(
        self,
        batch: FitBatch,
        fits: list[FitState],
        origin: Array,
        parameters: Array,
        n_rows: int,
        options: SolverOptions,
    ) -> None:
        self._batch, self._origin, self._n_rows = batch, origin, n_rows
        self.fits, self.parameters = fits, parameters
        self._tol = max(options.tol, _MIN_TOL)
        self._max_steps = min(options.max_iter or _MAX_STEPS, _MAX_STEPS)
        self._has_l1 = fits[0].penalty.with_strength(1).has_l1
        may_screen = len(origin) >= MIN_NEWTON_REDUCTION_COLUMNS and fits[0].penalty.is_separable
        self._is_screened = self._has_l1 and may_screen and batch.source.dataset is not None
        self.columns, self._source = (
            np.arange(0 if self._is_screened else len(origin)),
            batch.source,
        )
        """The columns that the passes read. All other coefficients are zero."""
        self._variables = np.append(self.columns, -1)
        self._previous, self._log_ratio = parameters, 0.0
        self._is_unmodeled = np.ones((len(fits), len(self.columns)), bool)
        """For each fit and each of ``columns``, whether its Hessian lacks that column."""
        if self._is_screened:
            ones = np.ones(len(origin))
            self._entry_factors = np.array([x.penalty.compute_entry_strengths(ones) for x in fits])
            """The strength at which a column enters a fit, per unit of gradient."""
            self._is_unpenalized = self._entry_factors == 0
        self._entry_strengths: list[Array] = []
        """At the last two solutions, for each fit and column."""

    def solve(self, strengths: Array) -> bool:
        """Advance to each fit's next strength, or return False if separate fits would cost less.

        A fit that has not converged afterwards needs a line search.
        """
        log_ratio = math.log(self.fits[0].strength / strengths[0])
        length = min(log_ratio / self._log_ratio, 1) if self._log_ratio > 0 else 0.0
        for fit, strength in zip(self.fits, strengths.tolist(), strict=True):
            is_old = not fit.model_strength < _MAX_STRENGTH_RATIO * strength
            fit.is_stale = is_old or fit.rate > _MAX_REUSED_RATE
            fit.strength, fit.n_iter, fit.converged, fit.has_failed = strength, 0, False, False
        if self._shares_hessians:
            is_stale = 2 * sum(fit.is_stale for fit in self.fits) > len(self.fits)
            for fit in self.fits:
                fit.is_stale = is_stale or fit.model is None
        entry_strengths = self._predict_entry_strengths(length) if self._is_screened else None
        self._extrapolate(length)
        self._log_ratio = log_ratio
        while True:
            if not self._select_columns(entry_strengths, strengths):
                self.parameters = self._previous
                return False
            self._iterate(strengths)
            if entry_strengths is None:
                return True
            entry_strengths = self._compute_entry_strengths()
            for fit, violates in zip(self.fits, entry_strengths > strengths[:, None], strict=True):
                fit.converged = fit.converged and not _has_others(violates, fit.model_columns)
            if all(fit.converged or fit.has_failed for fit in self.fits):
                self._entry_strengths = [self._entry_strengths[-1], entry_strengths]
                return True

    def set_solution(self, index: int, parameters: Array) -> None:
        """Replace a fit that has failed by another solver's."""
        self.parameters[index], self.fits[index].model_strength = parameters, math.nan

    @property
    def _shares_hessians(self) -> bool:
        size = self._batch.loss.n_outputs * (len(self.columns) + 1)
        return self._batch.is_partition and prefers_fold_hessians(self._n_rows, size)

    def _extrapolate(self, length: float) -> None:
        previous, self._previous = self._previous, self.parameters
        self.parameters = self.parameters.copy()
        used = np.append(self.find_used_columns(), -1) if self._is_screened else slice(None)
        current = self._previous[..., used]
        values = current + length * (current - previous[..., used])
        if self._has_l1:
            values[..., :-1] *= (values * current > 0)[..., :-1]
        self.parameters[..., used] = values

    def find_used_columns(self) -> Array:
        """Those with a nonzero coefficient in any fit."""
        return np.flatnonzero((self.parameters != 0).any(axis=(0, 1))[:-1])

    def _predict_entry_strengths(self, length: float) -> Array:
        if not self._entry_strengths:
            self._set_columns(np.arange(len(self._origin)))
            self._entry_strengths = [self._compute_entry_strengths()] * 2
            self._set_columns(self.columns[:0])
        earlier, last = self._entry_strengths
        result = last - earlier
        result *= length
        return np.add(result, last, out=result)

    def _set_columns(self, columns: Array) -> None:
        self.columns, self._variables = columns, np.append(columns, -1)

    def _compute_entry_strengths(self) -> Array:
        """Of every column in every fit."""
        data, restricted = self._batch.source.dataset, self._source.dataset
        assert data is not None
        assert restricted is not None
        origin = self._origin[self.columns]
        scores = compute_scores(
            self._batch.loss, origin, self.parameters[..., self._variables], restricted
        )
        gradients = np.ascontiguousarray(data.X.transposed_dot(scores, self._origin).T)
        np.abs(gradients, out=gradients)
        if self._batch.loss.n_outputs > 1:
            gradients = gradients.reshape(len(self.fits), -1, len(self._origin)).max(axis=1)
        return np.multiply(gradients, self._entry_factors, out=gradients)

    def _select_columns(self, entry_strengths: Array | None, strengths: Array) -> bool:
        """Copy other columns if the fits need them. Returns whether batched steps are efficient."""
        width = len(self.columns)
        if entry_strengths is not None:
            is_active = (self.parameters != 0).any(axis=1)[:, :-1] | self._is_unpenalized
            select = partial(_select_working, entry_strengths, is_active)
            is_required = select(_REQUIRED_KKT_RATIO * strengths)
            if not width or _has_others(is_required.any(axis=0), self.columns):
                self._copy_columns(select(_COPIED_KKT_RATIO * strengths).any(axis=0))
            is_shared = self._shares_hessians
            width = len(self.columns) if is_shared else int(is_required.sum(axis=1).max())
        design = None if self._source.dataset is None else self._source.dataset.X
        return prefers_batched_steps(
            design, width, self._batch.loss.n_outputs, len(self.fits), self._shares_hessians
        )

    def _copy_columns(self, is_copied: Array) -> None:
        data, self._source = self._batch.source.dataset, self._batch.source
        assert data is not None
        if np.count_nonzero(is_copied) > get_max_newton_working_set_size(data.X):
            if len(self.columns) == len(is_copied):
                return
            self._set_columns(np.arange(len(is_copied)))
        else:
            self._set_columns(np.flatnonzero(is_copied))
            design = materialize(data.X.select_columns(self.columns))
            self._source = MemorySource(replace(data, X=design))
        self._is_unmodeled = np.ones((len(self.fits), len(self.columns)), bool)
        for index, fit in enumerate(self.fits):
            if self._shares_hessians or not (fit.model and is_copied[fit.model_columns].all()):
                fit.model = None
            else:
                self._set_model_columns(index, self.columns.searchsorted(fit.model_columns))

    def _set_model_columns(self, index: int, positions: Array) -> None:
        fit, size = self.fits[index], len(self._variables)
        starts = np.arange(0, self._batch.loss.n_outputs * size, size)[:, None]
        fit.model_columns = self.columns[positions]
        fit.model_variables = (starts + np.concatenate([positions, [size - 1]])).ravel()
        self._is_unmodeled[index] = True
        self._is_unmodeled[index, positions] = False

    def _iterate(self, strengths: Array) -> None:
        """Take steps on ``columns`` until every fit has converged or failed."""
        loss, origin = self._batch.loss, self._origin[self.columns]
        parameters, is_shared = self.parameters.take(self._variables, -1), self._shares_hessians
        factors = None
        if self._is_screened and not is_shared:
            factors = self._entry_factors[:, self.columns] / strengths[:, None]
        for fit in self.fits:
            fit.decrement = fit.decrement if fit.converged else math.inf
        while pending := [i for i, x in enumerate(self.fits) if not (x.converged or x.has_failed)]:
            raise_if_cancelled()
            compute = partial(compute_negative_gradients, loss, origin, parameters)
            gradients, first, hessians = self._source.map_reduce(compute), self.fits[0], None
            if is_shared and pending[0] == 0 and (first.is_stale or not first.model):
                point = create_predictor(origin, parameters[0])
                hessians = self._source.map_reduce(partial(compute_fold_hessians, loss, point))
            is_finite = np.isfinite(gradients).all(axis=(1, 2)).tolist()
            is_new = [x.is_stale or not x.model or hessians is not None for x in self.fits]
            is_working = np.ones(self._is_unmodeled.shape, bool)
            if factors is not None:
                with np.errstate(invalid="ignore"):
                    ratios = np.abs(gradients[..., :-1]).max(axis=1) * factors
                for index in ((ratios > 1) & self._is_unmodeled).any(axis=1).nonzero()[0]:
                    is_new[index] = True
                if rows := [index for index in pending if is_new[index]]:
                    is_active = (parameters[rows, :, :-1] != 0).any(axis=1) | (factors[rows] == 0)
                    thresholds = np.full(len(rows), _MODELED_KKT_RATIO)
                    is_working[rows] = _select_working(ratios[rows], is_active, thresholds)
            steps = [(index, is_new[index]) for index in pending if is_finite[index]]
            for index in pending:
                self.fits[index].has_failed = not is_finite[index]
            take_step = partial(self._take_step, parameters, gradients, hessians, is_working)
            size = parameters[0].size if first.model is None else len(first.model.hessian)
            if size < MIN_PARALLEL_STEP_SIZE or self._source.dataset is None:
                for step in steps:
                    take_step(step)
            else:  # the steps that need a Hessian take longest
                parallel_map(take_step, sorted(steps, key=lambda step: not step[1]))
        self.parameters[..., self._variables] = parameters

    def _take_step(
        self,
        parameters: Array,
        gradients: Array,
        hessians: Array | None,
        is_working: Array,
        step: tuple[int, bool],
    ) -> None:
        """``step`` is a fit's index, and whether it needs a new model."""
        index, is_new = step
        fit, point = self.fits[index], parameters[index].reshape(-1)
        if is_new:
            self._create_model(index, point, is_working[index].nonzero()[0], hessians)
        assert fit.model is not None
        variables = fit.model_variables
        end, decrement = fit.model.take_step(
            point[variables], gradients[index].take(variables), fit.strength
        )
        if self._check_step(fit, decrement, is_new):
            point[variables] = end

    def _create_model(
        self, index: int, parameters: Array, positions: Array, hessians: Array | None
    ) -> None:
        fit, batch = self.fits[index], self._batch
        self._set_model_columns(index, positions)
        fit.model, fit.model_strength = None, fit.strength  # the new one can reuse its memory
        if hessians is None:
            start = parameters[fit.model_variables].reshape(batch.loss.n_outputs, -1)
            point = create_predictor(self._origin[fit.model_columns], start)
            compute = partial(compute_fit_hessian, batch.loss, point, index, positions)
            hessian = self._source.map_reduce(compute)
        else:
            hessian = hessians[index]
        penalty = fit.penalty.select_columns(fit.model_columns)
        fit.model = create_quadratic_model(
            hessian, penalty, batch.loss.n_outputs, batch.fit_intercept
        )

    def _check_step(self, fit: FitState, decrement: float, has_new_model: bool) -> bool:
        """Update the fit's status, and return whether to take the step."""
        assert fit.model is not None
        is_first, fit.n_iter = fit.decrement == math.inf, fit.n_iter + 1
        rate = math.sqrt(decrement / fit.decrement) if fit.decrement else 1.0
        # The steps that would follow are a geometric series. tol bounds their weighted RMS.
        assumed_rate = 0.5 if is_first else min(max(rate, _MIN_ASSUMED_RATE), 0.99)
        max_step = self._tol * (1 - assumed_rate) / assumed_rate
        scale = fit.scale * min(1, fit.model.total_weight / fit.null_weight)
        fit.converged = decrement <= scale * max_step**2
        is_stable = fit.converged or rate <= (2 if has_new_model else 1)
        is_exhausted = fit.n_iter >= self._max_steps or (has_new_model and not is_stable)
        fit.has_failed = is_exhausted and not fit.converged
        fit.is_stale = not is_stable or (rate > _MAX_RATE and not has_new_model)
        if is_stable:
            fit.rate, fit.decrement = 0.0 if has_new_model else rate, decrement
        return is_stable


def _has_others(mask: Array, columns: Array) -> bool:
    """Whether a column other than the distinct ``columns`` is marked."""
    return bool(np.count_nonzero(mask) > np.count_nonzero(mask[columns]))


def _select_working(kkt_ratios: Array, is_active: Array, thresholds: Array) -> Array:
    """For each fit, the mask of its active columns and of a limited number above its threshold."""
    is_working = (kkt_ratios > thresholds[:, None]) | is_active
    for mask, ratios, active in zip(is_working, kkt_ratios, is_active, strict=True):
        active_count, count = int(np.count_nonzero(active)), int(np.count_nonzero(mask))
        if not count:
            mask[0] = True
        if (excess := count - active_count - max(MIN_WORKING_SET_CAPACITY, active_count)) > 0:
            candidates = np.flatnonzero(mask & ~active)
            mask[candidates[np.argpartition(ratios[candidates], excess)[:excess]]] = False
    return is_working
