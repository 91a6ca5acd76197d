"""Integer segment ops wrap around as documented, and warn when they really do."""

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc

pytestmark = pytest.mark.filterwarnings("error::outcore.base.errors.OutcoreWarning")
IDS = [0, 0, 0]


def unsorted_sum(data, ids):
    return oc.unsorted_segment_sum(data, ids, 1)


def sparse_sum(data, ids):
    return oc.segment_sum(sp.csr_array(data[:, None]), ids)[0]


@pytest.mark.parametrize("max_tile", [None, 1])
@pytest.mark.parametrize(
    ("function", "data", "expected"),
    [
        (oc.segment_sum, np.full(3, 200, "uint8"), [88]),
        (unsorted_sum, np.full(3, 200, "uint8"), [88]),
        (sparse_sum, np.uint8([200, 0, 200]), [144]),
        (oc.segment_sum, np.int64([2**62, 2**62, 0]), [-(2**63)]),
        (oc.segment_prod, np.int64([2**32, 2**32, 5]), [0]),
        (oc.segment_cumsum, np.uint8([200, 55, 1]), [200, 255, 0]),
        (oc.segment_cumprod, np.int64([2**32, 2**32, 0]), [2**32, 0, 0]),
    ],
)
def test_a_wrapped_result_warns(function, data, expected, max_tile):
    with pytest.warns(oc.OutcoreWarning, match=f"does not fit {data.dtype}.*astype"):
        result = function(data, IDS).compute(max_tile=max_tile)
    assert (result.dtype, result.tolist()) == (data.dtype, expected)


@pytest.mark.parametrize("max_tile", [None, 1])
@pytest.mark.parametrize(
    ("function", "data", "expected"),
    [
        (oc.segment_sum, np.uint8([200, 55, 0]), [255]),
        (oc.segment_sum, np.int64([2**63 - 1, 2**63 - 1, -(2**63) + 1]), [2**63 - 1]),
        (oc.segment_prod, np.int64([2**62, 2**62, 0]), [0]),
        (oc.segment_prod, np.int64([2**31, -(2**31), 2]), [-(2**63)]),
        (oc.segment_cumprod, np.int64([3, 2**61, -1]), [3, 3 * 2**61, -3 * 2**61]),
    ],
)
def test_a_result_that_fits_is_quiet(function, data, expected, max_tile):
    assert function(data, IDS).compute(max_tile=max_tile).tolist() == expected


def test_numpys_scans_wrap_as_quietly_as_in_numpy():
    data = np.full(3, 2**62)
    np.testing.assert_array_equal(np.cumsum(oc.asarray(data)).compute(), np.cumsum(data))


def test_workers_warn_too(client):
    with pytest.warns(oc.OutcoreWarning, match="does not fit uint8"):
        assert oc.segment_sum(np.full(3, 200, "uint8"), IDS).compute(client=client) == [88]
