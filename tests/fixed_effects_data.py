"""Graphs of levels, and the dense regression on their indicators."""

import numpy as np
from scipy import linalg


def create_indicators(codes):
    return np.hstack([np.equal.outer(x, np.unique(x)).astype(float) for x in codes])


def project_out(codes, values, weights=None):
    """The residuals of the columns of ``values`` on all indicators, and the indicators' rank."""
    indicators = create_indicators(codes)
    root = np.ones((len(values), 1)) if weights is None else np.sqrt(weights)[:, None]
    coef, _, rank, _ = linalg.lstsq(indicators * root, values * root, 1e-11, lapack_driver="gelsy")
    return values - indicators @ coef, rank


def make_chain(firm_count, workers_per_link=1, *, is_ring=False):
    """Each worker has two rows in a firm and two in the next."""
    link_count = firm_count if is_ring else firm_count - 1
    worker = np.repeat(np.arange(link_count * workers_per_link), 4)
    firm = (worker // workers_per_link + np.tile([0, 0, 1, 1], len(worker) // 4)) % firm_count
    return worker, firm


def make_mobility_graph(rng, worker_count, firm_count, move_probability, year_count=6):
    """Workers who move to nearby firms, with the year as a third factor."""
    steps = rng.integers(-8, 9, (worker_count, year_count))
    steps *= rng.random(steps.shape) < move_probability
    firm = (rng.integers(0, firm_count, (worker_count, 1)) + steps.cumsum(axis=1)) % firm_count
    worker, year = np.divmod(np.arange(firm.size), year_count)
    return worker, firm.ravel(), year
