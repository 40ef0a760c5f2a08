"""The monomials of a polynomial basis: their order, their names, and their divisors."""

import math
from functools import cached_property, lru_cache, reduce

import numpy as np

from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array

VALUES_PER_TERM = 30
"""The memory, in float64 values, to list and name one monomial."""


def count_terms(n_inputs: int, degree: int, interactions: bool | str) -> int:
    """The number of terms other than the constant, without listing them."""
    if interactions == "only":
        return sum(math.comb(n_inputs, order) for order in range(1, min(degree, n_inputs) + 1))
    return math.comb(n_inputs + degree, degree) - 1 if interactions else n_inputs * degree


class MonomialTable:
    """The monomials up to a degree, by total power and then by input. Term 0 is the constant.

    Each term is its *parent* times its last input. Term t times an input j that may come next is
    term ``offsets[t] + j``, so a sparse row finds its terms without a list of them all.
    """

    def __init__(self, n_inputs: int, degree: int, interactions: bool | str) -> None:
        self.size = count_terms(n_inputs, degree, interactions)
        self._half_size = count_terms(n_inputs, degree // 2, interactions)
        self.max_power = 1 if interactions == "only" else degree
        self._require_memory(count_terms(n_inputs, degree - 1, interactions))
        # For each total power: the first input that may follow each term, and how many may.
        firsts, counts = [np.zeros(1, np.intp)], [np.full(1, n_inputs)]
        for _ in range(1, min(degree, n_inputs) if interactions == "only" else degree):
            first = _concatenate_ranges(firsts[-1], counts[-1]) + (interactions == "only")
            firsts.append(first)
            counts.append(n_inputs - first if interactions else np.ones_like(first))
        self._firsts, self._counts = np.concatenate(firsts), np.concatenate(counts)
        self.offsets = 1 + np.cumsum(self._counts) - self._counts - self._firsts

    def _require_memory(self, count: int) -> None:
        require_memory(
            VALUES_PER_TERM * count,
            f"A list of {count:,} terms",
            "Use a lower degree, fewer columns or interactions=False.",
        )

    @cached_property
    def steps(self) -> Array:
        """For all but the constant: the last input, the parent, and the parent's parent."""
        self._require_memory(self.size)
        parents = np.repeat(np.arange(len(self._counts)), self._counts)
        inputs = _concatenate_ranges(self._firsts, self._counts)
        return np.column_stack([inputs, parents, np.append(0, parents)[parents]])

    @cached_property
    def _last_factors(self) -> tuple[Array, Array, Array]:
        """For every term: its last input, that input's power, and the term of the other inputs."""
        inputs, parents, _ = np.vstack([[0, 0, 0], self.steps]).T
        powers, cofactors = np.minimum(np.arange(self.size + 1), 1), parents.copy()
        active = np.flatnonzero(cofactors)
        while (
            active := active[
                (cofactors[active] > 0) & (inputs[cofactors[active]] == inputs[active])
            ]
        ).size:
            powers[active] += 1
            cofactors[active] = parents[cofactors[active]]
        return inputs, powers, cofactors

    @property
    def last_powers(self) -> Array:
        """For all but the constant, the power of the last input."""
        return self._last_factors[1][1:]

    @cached_property
    def factors(self) -> Array:
        """[input or power, term, factor], for all but the constant, padded with powers of 0."""
        inputs, powers, cofactors = self._last_factors
        chain = [np.arange(1, self.size + 1)]
        while (rest := cofactors[chain[-1]]).any():
            chain.append(rest)
        indices = np.transpose(chain[::-1])
        return np.array([inputs[indices], powers[indices]])

    @cached_property
    def divisors(self) -> tuple[Array, Array, Array]:
        """Each pair of terms of which the first divides the second, and the flat indices of the
        second's factors in a table by [input, lower power, power]."""
        power_count = self.max_power + 1
        lower, upper = np.zeros(self.size + 1, np.intp), np.arange(self.size + 1)
        entries = np.empty((0, self.size + 1), np.intp)
        for factor in np.pad(self.factors, ((0, 0), (1, 0), (0, 0))).transpose(2, 0, 1):
            inputs, powers = factor[:, upper]
            pairs, blocks = np.arange(len(upper)), []
            for power in range(power_count):
                entry = (inputs[pairs] * power_count + power) * power_count + powers[pairs]
                blocks.append(np.vstack([lower, upper[pairs], entries[:, pairs], entry]))
                has_higher_power = powers[pairs] > power
                pairs = pairs[has_higher_power]
                lower = self.offsets[lower[has_higher_power]] + inputs[pairs]
            table = np.hstack(blocks)
            lower, upper, entries = table[0], table[1], table[2:]
        return lower, upper, entries

    @cached_property
    def products(self) -> Array:
        """The product of each pair of the terms of up to half the degree, with all interactions."""
        inputs, parents, _ = self.steps.T.tolist()
        factor_lists: list[list[int]] = [[]]
        for term in range(self._half_size):
            factor_lists.append([*factor_lists[parents[term]], inputs[term]])
        offsets = self.offsets.tolist()

        def find_index(factors: list[int]) -> int:
            return reduce(lambda term, j: offsets[term] + j, sorted(factors), 0)

        return np.array(
            [[find_index(a + b) for b in factor_lists] for a in factor_lists], dtype=np.intp
        )

    def get_names(self, inputs: list[str]) -> list[str]:
        names = [""]
        for j, power, cofactor in zip(
            *(part[1:].tolist() for part in self._last_factors), strict=True
        ):
            factor = inputs[j] if power == 1 else f"{inputs[j]}^{power}"
            names.append(f"{names[cofactor]} {factor}" if cofactor else factor)
        return names[1:]

    def sum_powers(self, values: Array) -> Array:
        """For each term but the constant, Σ power·values[input]."""
        columns, powers = self.factors
        return np.einsum("tf,tf->t", values[columns], powers)


get_monomial_table = lru_cache(maxsize=32)(MonomialTable)


def _concatenate_ranges(firsts: Array, counts: Array) -> Array:
    """``range(first, first + count)`` for each pair, end to end."""
    return np.arange(counts.sum()) + np.repeat(firsts + counts - np.cumsum(counts), counts)
