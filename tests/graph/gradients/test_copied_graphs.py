"""A graph that was pickled or copied has equal parameters, but not the same objects."""

import pickle

import numpy as np
import pytest

import outcore as oc

IDS = np.array([0, 0, 1, 1, 1])


@pytest.mark.parametrize(
    "op",
    [
        np.cumsum,
        np.cumprod,
        np.mean,
        lambda x: oc.segment_cumsum(x, IDS),
        lambda x: oc.segment_mean(x, IDS),
        lambda x: oc.relu(x - 2).sum(),
    ],
)
def test_a_pickled_graph_has_the_same_gradient(op):
    x = oc.asarray(np.arange(1.0, 6))
    pair = op(x), x
    original, copied = (oc.grad(y, [x])[0] for y, x in (pair, pickle.loads(pickle.dumps(pair))))
    np.testing.assert_array_equal(copied.compute(), original.compute())
