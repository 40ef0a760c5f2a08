"""Factorization by a lookup table and by hashing, against sorting."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastreg._io.integer_labels import factorize_numbers


@pytest.mark.parametrize("dtype", ["i1", "i4", ">i4", "i8", "u2", "u8", "f4", "f8", ">M8[s]"])
@pytest.mark.parametrize("spacing", [1, 3, 10**15 + 1])
def test_codes_and_levels_match_unique(spacing, dtype):
    integers = np.random.default_rng(0).integers(-900, 900, 10_000) * spacing
    values = integers.astype(dtype)[::2]
    codes, levels = factorize_numbers(values)
    expected_levels, expected_codes = np.unique(values, return_inverse=True)
    assert_array_equal(codes, expected_codes)
    assert_array_equal(levels, expected_levels)


def test_signed_zeros_are_one_level():
    codes, levels = factorize_numbers(np.tile([0.5, -0.0, 0.0], 1_000))
    assert_array_equal(codes[:3], [1, 0, 0])
    assert_array_equal(levels, [0, 0.5])
