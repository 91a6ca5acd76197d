"""Segment ops on unsorted ids, with `skipna` and `dtype`, against pandas."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import outcore as oc

REDUCTIONS = "prod", "sum", "mean", "min", "max"
SCANS = "cumprod", "cumsum", "cummin", "cummax"


def draw(rows, segments, columns=3):
    rng = np.random.default_rng(rows)
    data = rng.uniform(0.5, 1.5, (rows, columns))
    data[rng.random(data.shape) < 0.2] = np.nan
    return data, rng.integers(-1, segments, rows)


def by_id(data, ids):
    return pd.DataFrame(data).groupby(np.where(ids < 0, np.nan, ids))


def stage_names(tensor, **options):
    return [stage.name for stage in oc.plan(tensor, **options).stages]


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_reductions_skip_nan_as_pandas_does(name, is_sparse):
    data, ids = draw(200, 70)
    data[data > 1.2] = 0
    empty = {"prod": 1, "sum": 0}.get(name, np.nan)
    expected = by_id(data, ids).agg(name).reindex(range(72), fill_value=empty)
    form = sp.csr_array if is_sparse else np.asarray
    result = getattr(oc, f"unsorted_segment_{name}")(form(data), ids, 72, skipna=True)
    assert f"unsorted_segment_{name.replace('mean', 'sum')}_buckets" in stage_names(
        result, max_tile=16
    )
    for max_tile in (None, 16):
        np.testing.assert_allclose(result.compute(max_tile=max_tile), expected)
    order = np.argsort(ids)[(ids < 0).sum() :]
    result = getattr(oc, f"segment_{name}")(form(data[order]), ids[order], 72, skipna=True)
    np.testing.assert_allclose(result.compute(max_tile=32), expected)


@pytest.mark.parametrize(("name", "step"), list(zip(SCANS, (1, -1, -1, 1), strict=True)))
@pytest.mark.parametrize("segments", [5, 60])
def test_scans_skip_nan_as_pandas_does(name, segments, step):
    data, ids = draw(150, segments)
    ids[::2] = 3  # One bucket is far fuller than the others.
    expected = getattr(by_id(data[::step], ids[::step]), name)().to_numpy()[::step]
    options = {"skipna": True, "reverse": step < 0}
    result = getattr(oc, f"unsorted_segment_{name}")(data, ids, segments, **options)
    way = "parts" if segments > 16 else "carries"
    assert f"unsorted_segment_{name}_{way}" in stage_names(result, max_tile=16)
    np.testing.assert_allclose(result.compute(max_tile=16), expected)
    order = np.argsort(ids, kind="stable")[(ids < 0).sum() :]
    result = getattr(oc, f"segment_{name}")(data[order], ids[order], **options)
    np.testing.assert_allclose(result.compute(max_tile=32), expected[order])


def test_without_skipna_a_nan_reaches_the_rest_of_its_segment():
    result = oc.unsorted_segment_cummax([1, 5, np.nan, 4, 2], [0, 1, 0, 1, 0], 2).compute()
    np.testing.assert_array_equal(result, [1, 5, np.nan, 5, np.nan])


def test_scattered_products_do_not_overflow_midway():
    factors = [1e300, 1e300, -1e-320, 1e-300, 1.7e308, 1e-288]
    ids = np.tile(np.random.default_rng(0).permutation(400), len(factors))
    data = np.repeat(factors, 400)
    data[np.flatnonzero(ids == 0)[1]], data[np.flatnonzero(ids == 1)[1]] = 0, np.inf
    expected = np.r_[0, -np.inf, np.full(398, -1e-320 * 1e300 * 1.7e20)]
    np.testing.assert_allclose(oc.unsorted_segment_prod(data, ids, 400).compute(), expected)
    running = oc.unsorted_segment_cumprod(data, ids, 400).compute()
    np.testing.assert_allclose(running[-400:], expected[ids[-400:]])


def test_booleans_count_and_dtype_widens():
    flags, ids = np.array([True, True, False, True]), [1, 0, 0, 1]
    for name, expected in {"sum": [1, 2], "mean": [0.5, 1], "min": [False, True]}.items():
        result = getattr(oc, f"unsorted_segment_{name}")(flags, ids, 2).compute()
        np.testing.assert_array_equal(result, np.array(expected), strict=True)
    small = np.full(4, 100, "int8")
    assert oc.segment_sum(small, [0, 0, 0, 0], dtype="int64").compute().tolist() == [400]
    with pytest.raises(oc.OutcoreError, match="does not fit int8"):
        oc.unsorted_segment_cumsum(small, ids, 2).compute()
    with pytest.raises(oc.OutcoreError, match="may hold NaN"):
        oc.segment_max([1.0], [0], skipna=True, dtype="int32")


@pytest.mark.parametrize("op", [oc.unsorted_segment_sum, oc.unsorted_segment_cumsum])
@pytest.mark.parametrize("segments", [0, 2, 90])
def test_an_id_that_is_too_large_is_refused(op, segments):
    with pytest.raises(oc.OutcoreError, match="id 90 does not fit"):
        op(np.ones(91), np.arange(91) // 90 * 90, segments).compute(max_tile=16)


def test_the_gradient_of_an_unsorted_scan():
    x = oc.asarray([2.0, 7.0, 3.0, 0.0, 5.0])
    products = oc.unsorted_segment_cumprod(x, [0, -1, 1, 0, 1], 2)
    assert oc.grad(products, [x], np.ones(5))[0].compute().tolist() == [1, 0, 6, 2, 3]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_reads_do_not_grow_with_the_result_tiles(is_sparse, tmp_path):
    rows = 2**20
    ids = oc.save(np.random.default_rng(0).integers(0, rows, rows), tmp_path / "ids.npy")
    data = sp.csr_array(np.ones((rows, 1))) if is_sparse else np.ones(rows)
    data = oc.save(data, tmp_path / "data.zarr", memory="16MiB", threads=1)
    totals = oc.unsorted_segment_sum(data, ids, 4 * rows)
    plan = oc.plan(totals, memory="16MiB", threads=1)
    assert plan.stages[-1].tiles >= 16
    assert plan.bytes_read < 8 * 16 * rows
