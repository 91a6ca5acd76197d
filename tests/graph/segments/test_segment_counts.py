"""Labels that are mistaken for ids ask for a huge number of segments."""

import numpy as np
import pytest

import outcore as oc


@pytest.mark.parametrize("op", [oc.unsorted_segment_sum, oc.unsorted_segment_cumsum])
def test_labels_taken_for_ids_are_refused_with_a_remedy(op):
    labels = np.array([0, 1, 2**40])
    with pytest.raises(oc.BudgetError, match=r"would be empty.*oc\.group_ids"):
        oc.plan(op(np.ones(3), labels, 2**40 + 1))
    ids, distinct = oc.group_ids(labels)
    assert op(np.ones(3), ids, len(distinct)).compute().tolist() == [1, 1, 1]
