"""Panels of workers with ten yearly rows each, as dictionaries of integer labels."""

import numpy as np
import pandas as pd

YEAR_COUNT = 10


def make_panel(n):
    worker, year = np.divmod(np.arange(n), YEAR_COUNT)
    return {"worker": worker, "year": 2000 + year}


def make_random_firms(n):
    """Each row has a random firm, and the rows are shuffled."""
    rng = np.random.default_rng(0)
    order = rng.permutation(n)
    labels = {name: values[order] for name, values in make_panel(n).items()}
    return labels | {"firm": rng.integers(0, n // 230, n)}


def make_nearby_moves(n):
    """Firms have Pareto sizes. Each year, 5% of the workers move to one of the nearest 20."""
    rng, firm_count = np.random.default_rng(0), n // 20
    sizes = 1 + rng.pareto(1.5, firm_count)
    steps = rng.integers(-10, 11, (n // YEAR_COUNT, YEAR_COUNT))
    steps *= rng.random(steps.shape) < 0.05
    steps[:, 0] = rng.choice(firm_count, len(steps), p=sizes / sizes.sum())
    return make_panel(n) | {"firm": steps.cumsum(axis=1).ravel() % firm_count}


def make_chain(n, *, is_ring=False):
    """Each worker moves to the next firm after five years. Five workers make each link."""
    worker, year = np.divmod(np.arange(n), YEAR_COUNT)
    firm = worker // 5 + (year >= 5)
    return {"worker": worker, "firm": firm % firm.max() if is_ring else firm}


def make_well_mixed(n):
    """Many small firms, at random: a sparse Cholesky factor would fill in."""
    firm = np.random.default_rng(0).integers(0, n // 20, n)
    return {"worker": make_panel(n)["worker"], "firm": firm}


def make_frame(labels, p):
    """The labels, with columns x0, x1, ... and y that depend on every factor."""
    rng, n = np.random.default_rng(1), len(labels["worker"])
    effects = sum(rng.standard_normal(codes.max() + 1)[codes] for codes in labels.values())
    columns = {f"x{j}": rng.standard_normal(n) + effects / (j + 2) for j in range(p)}
    y = sum(columns.values()) + effects + rng.standard_normal(n)
    return pd.DataFrame(columns | {"y": y} | labels)
