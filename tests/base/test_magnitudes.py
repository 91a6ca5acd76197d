"""The largest absolute value of integers, on which the checks for overflow rest."""

import numpy as np
import pytest

from outcore.base.integers import find_magnitude


@pytest.mark.parametrize("extreme", [2**63 - 1, -(2**63), -7, 7])
@pytest.mark.parametrize("position", [0, -1])
def test_one_extreme_value_is_found_anywhere(extreme, position):
    values = np.ones((2**8, 2**8), np.int64)[:, ::2]
    values[position, position] = extreme
    assert find_magnitude(values) == find_magnitude(values.T) == abs(extreme)
