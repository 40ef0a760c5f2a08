"""The elastic net penalty, against values computed by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastreg._objective.penalties.elastic_net import ElasticNetPenalty


def create_penalty(positive=False):
    """Its L1 term is [0, 1, 6], and its quadratic term [0, 3, 54]."""
    penalty = ElasticNetPenalty(4, 0.25, np.array([0.0, 1, 2]), True, positive)
    return penalty.resolve_scales(np.zeros(3), np.array([4.0, 1, 9]))


def test_value_sums_over_targets():
    coef = np.array([5.0, -2, 1])
    assert create_penalty().compute_value(coef) == pytest.approx(8 + 33)
    assert create_penalty().compute_value(np.c_[coef, -coef]) == pytest.approx(2 * (8 + 33))


@pytest.mark.parametrize(("positive", "expected"), [(False, [2, 3, 4]), (True, [0, 3, 0])])
def test_kkt_violation(positive, expected):
    coef, gradient = np.array([0.0, 1, 0]), np.array([2.0, -1, 10])
    assert_allclose(create_penalty(positive).compute_kkt_violation(coef, gradient), expected)


@pytest.mark.parametrize(("positive", "expected"), [(False, 8), (True, 4)])
def test_alpha_max_ignores_unpenalized_columns(positive, expected):
    assert create_penalty(positive).compute_alpha_max(np.array([-99.0, -1, 12])) == expected


def test_derived_penalties_keep_scales():
    penalty = create_penalty().with_strength(8).select_columns(np.array([2, 1]))
    assert_allclose(penalty.get_l1_term(2), [12, 2])
    assert_allclose(penalty.get_quadratic_term(2), [108, 6])
