"""A row with no label gets no other group's value."""

import numpy as np
import pytest

import outcore as oc

NAN = np.nan


@pytest.fixture(params=["memory", "file"])
def ids(request, tmp_path):
    if request.param == "memory":
        return oc.group_ids(np.array([7, NAN, 3, 7]))[0]
    (tmp_path / "a.csv").write_text("key,x\nb,1\n,2\na,3\nb,4\n")
    return oc.group_ids(tmp_path / "a.csv", "key")[0]


def test_a_row_of_no_group_gets_nan(ids):
    means = oc.unsorted_segment_mean([1.0, 2, 3, 4], ids, 2)
    for rows in (means[ids], np.take(means, ids), means[ids.persist().astype("int64")]):
        np.testing.assert_array_equal(rows.compute(), [2.5, NAN, 3, 2.5])
    np.testing.assert_array_equal(means[ids[1:3]].compute(), [NAN, 3])
    assert np.isnan(means[ids[1]].item())
    assert means[oc.asarray([-1])].item() == 2.5


def test_the_nan_lands_on_the_indexed_axis(ids):
    cube = np.arange(8, dtype="float32").reshape(2, 2, 2)
    for axis, make_key in [
        (0, lambda i: (i, ..., None)),
        (1, lambda i: (slice(None), i)),
        (1, lambda i: (..., i, 0)),
        (2, lambda i: (None, ..., i)),
    ]:
        padded = np.insert(cube, 2, NAN, axis)
        result = oc.asarray(cube)[make_key(ids)].compute()
        np.testing.assert_array_equal(result, padded[make_key(ids.compute())], strict=True)


def test_a_tensor_that_has_no_nan_is_refused(ids):
    counts = oc.unsorted_segment_sum([1, 1, 1, 1], ids, 2)
    with pytest.raises(oc.OutcoreError, match="-1 for a missing label"):
        counts[ids]
    assert counts[ids[ids >= 0]].compute().tolist() == [2, 1, 2]
    np.testing.assert_array_equal(counts.todense().astype(float)[ids].compute(), [2, NAN, 1, 2])


def test_ids_that_are_saved_as_zarr_still_give_nan(ids, tmp_path):
    means, path = oc.asarray([1.0, 2]), tmp_path / "ids.zarr"
    for stored in (oc.save(ids, path), oc.save(ids, path), oc.open(path)):
        np.testing.assert_array_equal(means[stored].compute(), [2, NAN, 1, 2])
