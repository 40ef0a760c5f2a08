"""Forward selection, backward elimination, stepwise search and best-subset selection.

Each lists its best subset of every size, starting from the forced groups. A subset that has an
interaction has its margins too.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from fastreg._kernels.branch_and_bound import WORK_PER_CALLBACK, BranchAndBound
from fastreg._moments.triangular import compute_r_factor, invert_triangular
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import call_lapack, get_thread_count, parallel_map
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import MIN_PARALLEL_SEARCH_GROUPS
from fastreg._solvers.quadratic.rank import is_clearly_independent
from fastreg._solvers.subset.incremental_fit import IncrementalFit, InformationCriterion, Subsets
from fastreg._solvers.subset.limits import OperationCounter

_IMPROVEMENT_RATIO = 1 - 1e-10  # a subset must improve by more than rounding error
_VERIFY_OVERHEAD = 2e5  # the interpreter's time to refit one subset, in operations


class SubsetSearch:
    """Subsets that start with the groups ``keep`` and have a rank of at most ``max_rank``."""

    def __init__(
        self, fit: IncrementalFit, keep: list[int], criterion: InformationCriterion, max_rank: int
    ) -> None:
        self.fit, self.keep, self.criterion, self.max_rank = fit, keep, criterion, max_rank
        fit.set_active(keep)
        self._kept_rank, self._kept_df = fit.rank, fit.df
        self._is_independent = fit.qr.find_independent_columns()
        self._widths = np.bincount(fit.group_of[self._is_independent], minlength=fit.n_groups)

    def search_forward(self, max_size: int) -> Iterator[list[int]]:
        """Each subset is active in ``fit`` when it is yielded."""
        fit = self.fit
        fit.set_active(self.keep)
        yield self.keep
        while len(fit.active) < max_size and fit.add_best_group(self.criterion, self.max_rank):
            yield list(fit.active)

    def search_backward(self) -> Subsets:
        fit, keep = self.fit, self.keep
        groups = list(keep)
        fit.set_active(keep)
        # A group that narrower or earlier ones explain costs nothing to drop, so it is first.
        margin_starts, margins = self._list_margins()
        for group in np.lexsort((self._widths, np.diff(margin_starts))).tolist():
            rank, required = fit.rank, margins[margin_starts[group] : margin_starts[group + 1]]
            if self._widths[group] and all(margin in groups for margin in required.tolist()):
                fit.add_group(group)
                groups += [group] * (fit.rank > rank)
        subsets = []
        fit.set_active(groups)
        while len(groups) > len(keep):
            subsets.append(groups)
            if self._is_separable():
                removals = fit.order_removals(len(keep), self.criterion, len(groups) - len(keep))
                order = keep + removals[::-1]
                subsets += [order[:size] for size in range(len(order) - 1, len(keep), -1)]
                break
            groups = self._drop_worst_group()
            fit.set_active(groups)
        return [keep, *subsets[::-1]]

    def search_stepwise(self, subsets: Subsets, max_size: int) -> Subsets:
        """Improve subsets until no addition to or removal from a neighboring size is better."""
        fit, first = self.fit, len(self.keep)
        subsets, scores = list(subsets), [self._score_subset(groups) for groups in subsets]
        pending = set(range(1, len(subsets)))

        def record_subset(groups: list[int]) -> None:
            index = len(groups) - first
            if index == len(subsets):  # with nested categories, forward search can end early
                subsets.append([])
                scores.append(np.inf)
            if set(groups) == set(subsets[index]):
                return
            if (score := self._score_subset(groups)) < _IMPROVEMENT_RATIO * scores[index]:
                subsets[index], scores[index] = groups, score
                pending.add(index)

        while pending:
            index = min(pending)
            pending.remove(index)
            groups = subsets[index]
            fit.set_active(groups)
            smaller = self._drop_worst_group()
            if len(groups) < max_size:
                fit.set_active(groups)
                if fit.add_best_group(self.criterion, self.max_rank):
                    record_subset(list(fit.active))
            record_subset(smaller)
        return subsets

    def search_exhaustive(self, max_size: int) -> Subsets:
        fit, keep, criterion, first = self.fit, self.keep, self.criterion, self._kept_rank
        incumbents = list(self.search_forward(max_size))  # so that bounds prune from the start
        if len(incumbents) <= 2:
            return incumbents
        columns = np.append(fit.qr.basis[:first], np.flatnonzero(self._is_independent))
        m, groups = len(columns) + 1, np.flatnonzero(self._widths).tolist()
        count = 1 + min(max_size - len(keep), len(groups))
        thread_count = get_thread_count() if len(groups) >= MIN_PARALLEL_SEARCH_GROUPS else 1
        require_memory(
            thread_count * (count + 3) * m * m,
            f"An exhaustive search of {m - 1:,} columns",
            "Set max_features, or use another method.",
        )
        with_y = np.append(columns, -1)
        r_factor = compute_r_factor(fit.columns.r_factor[:, with_y] / fit.columns.scale[with_y])
        group_of = fit.group_of[columns[first:]]
        counter = OperationCounter(len(groups), len(group_of), len(keep))
        verify, nullity, curvatures = None, 0, np.zeros(fit.n_groups)
        # The kernel's scores omit a reduced term's df, so they are then only lower bounds.
        is_exact = fit.columns.reduced_term is None
        if is_exact and is_clearly_independent(r_factor[:-1, :-1], fit.rounding[columns]):
            curvatures = _compute_curvatures(r_factor[first:-1, first:-1], group_of)
        else:
            verify = partial(self._verify_subset, counter)
            fit.set_active(keep + groups)
            nullity, count = len(columns) - fit.rank, min(count, 1 + fit.rank - first)
        scores, members = np.full(count, np.inf), np.zeros((count, count), np.intp)
        for size, subset in enumerate(incumbents[:count]):
            scores[size], members[size, :size] = self._score_subset(subset), subset[len(keep) :]
        arguments = (
            r_factor[first:, first:],
            group_of,
            curvatures,
            criterion.compute_multiplier(np.arange(m)),
            criterion.additive_penalty,
            nullity,
            scores,
            members,
            *self._list_margins(),
            verify,
            partial(counter.add_operations, WORK_PER_CALLBACK),
        )
        task_count = thread_count if verify is None else 1  # verify is not thread-safe
        parallel_map(lambda i: BranchAndBound(*arguments).run(i, task_count), range(task_count))
        sizes = np.flatnonzero(scores < np.inf)
        # In the order of forward search, most subsets have the previous one as a prefix.
        entry_order = np.full(fit.n_groups, fit.n_groups)
        entry_order[incumbents[-1]] = range(len(incumbents[-1]))
        return [keep + sorted(members[k, :k].tolist(), key=entry_order.__getitem__) for k in sizes]

    def _list_margins(self) -> tuple[Array, Array]:
        """Where each group's entries start, and the entries: its margins that are not kept."""
        terms = margins = np.empty(0, np.intp)
        if marginality := self.fit.marginality:
            is_optional = ~np.isin(marginality.margins, self.keep)
            terms, margins = marginality.terms[is_optional], marginality.margins[is_optional]
        return np.searchsorted(terms, np.arange(self.fit.n_groups + 1)), margins

    def _verify_subset(self, counter: OperationCounter, groups: list[int]) -> float:
        counter.add_operations(_VERIFY_OVERHEAD + len(self.fit.group_of) ** 2)
        return self._score_subset(self.keep + sorted(groups))

    def _score_subset(self, groups: list[int]) -> float:
        fit, max_rank = self.fit, max(self.max_rank, self._kept_df)
        fit.set_active(groups)
        if fit.df > max_rank or fit.has_redundant_group(len(self.keep)):
            return np.inf
        return self._score_active()

    def _score_active(self) -> float:
        return self.criterion.compute_score(self.fit.rss, self.fit.df - self._kept_df)

    def _is_separable(self) -> bool:
        """Whether removing an active group costs just its width in df, in any order."""
        widths = self._widths[self.fit.active]
        return bool(widths.sum() == self.fit.rank - self._kept_rank == self.fit.df - self._kept_df)

    def _drop_worst_group(self) -> list[int]:
        """The active groups, without the one whose removal gives the lowest score."""
        groups, first = list(self.fit.active), len(self.keep)
        if self._is_separable():
            (worst,) = self.fit.order_removals(first, self.criterion, 1)
        else:
            scores, candidates = {}, groups[first:][::-1]
            if marginality := self.fit.marginality:
                candidates = list(filter(marginality.find_removable(groups).item, candidates))
            for group in candidates:
                self.fit.set_active([other for other in groups if other != group])
                scores[group] = self._score_active()
            worst = min(scores, key=scores.__getitem__)
        groups.remove(worst)
        return groups


def _compute_curvatures(r_factor: Array, group_of: Array) -> Array:
    """One d for each group's columns, such that RᵀR − diag(d) is positive semidefinite."""
    inverse = invert_triangular(r_factor)
    variances = np.ones(group_of.max() + 1)
    np.maximum.at(variances, group_of, np.square(inverse).sum(axis=1))
    scaled = inverse / np.sqrt(variances[group_of, None])
    largest = call_lapack(4 * len(scaled) ** 3, lambda: np.linalg.norm(scaled, 2))
    return 0.999 / (variances * largest**2)  # the rest is a margin for rounding
