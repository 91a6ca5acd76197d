"""Users' sparse arrays become CSR, or are refused."""

import pytest
import scipy.sparse as sp

import outcore as oc


def test_more_rows_than_memory_has_offsets_for_are_refused():
    tall = sp.coo_array(([1.0], ([2**39], [1])), shape=(2**40, 3))
    with pytest.raises(oc.BudgetError, match=r"asarray: .*1099511627776, 3.*leave out the empty"):
        oc.asarray(tall)
    assert oc.asarray(sp.coo_array((tall.data, ([0], tall.col)))).sum().compute() == 1
