"""A stack of the same statistic of many selections takes one pass over their source."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import outcore as oc

STATISTICS = {
    "mean": lambda g, a: g.mean(a),
    "nanmean": lambda g, a: np.nanmean(g, a),
    "nanstd": lambda g, a: np.nanstd(g, a),
    "var": lambda g, a: g.var(a),
    "nanmax of all": lambda g, a: np.nanmax(g),
    "argmin": lambda g, a: g.argmin(a),
    "prod": lambda g, a: (1 + g / 9).prod(a),
    "range": lambda g, a: (g.max(a) - g.min(a)).T,
    "count": lambda g, a: (g > 0.5).sum(a).max(0),
    "share": lambda g, a: (g / g.shape[a] + np.zeros_like(g)).sum(a, keepdims=True),
    "above mean": lambda g, a: (g > g.mean(a, keepdims=True)).sum(a),
}


def draw_ids(rng, size):
    """Return ids that repeat, are sorted or are random. Those of -1 are in no group."""
    count, rows = rng.integers(3, 9), np.arange(size)
    ids = [rows // rng.integers(1, 5) % count, rows * count // size, rng.permutation(rows) % count]
    return np.where(rng.random(size) < rng.choice([0, 0.2]), -1, ids[rng.integers(3)])


@pytest.mark.filterwarnings("ignore:.*(slice|freedom)")
@pytest.mark.parametrize("seed", range(4 * len(STATISTICS)))
def test_random_stacks_agree_with_numpy(seed):
    rng, name = np.random.default_rng(seed), list(STATISTICS)[seed % len(STATISTICS)]
    axis, shape = int(rng.integers(3)), rng.integers(2, 6, 3)
    shape[axis] = rng.integers(60, 120)
    array, ids = rng.random(shape), draw_ids(rng, shape[axis])
    array[rng.random(shape) < (0.3 if "nan" in name else 0.002)] = np.nan
    place = int(rng.choice([0, -1]))

    def stack(x):
        groups = (x[*(slice(None),) * axis, ids == each] for each in np.unique(ids[ids >= 0]))
        return np.stack([STATISTICS[name](each, axis) for each in groups], place)

    result, options = stack(oc.asarray(array)), {"max_tile": [None, 3, 16][rng.integers(3)]}
    assert "group_" in str(oc.plan(result, **options))
    np.testing.assert_allclose(result.compute(**options), stack(array), rtol=1e-12, strict=True)


def test_other_operands_are_selected_or_shared():
    rng = np.random.default_rng(0)
    arrays, ids = (rng.random((5, 40)), rng.random(40), rng.random((5, 1))), np.arange(40) % 6

    def stack(x, weights, scale):
        parts = [(x[:, ids == n] * weights[ids == n] * scale).sum(1) + x[:, 0] for n in range(6)]
        return np.stack(parts)

    result = stack(*map(oc.asarray, arrays))
    assert "group_sum" in str(oc.plan(result))
    np.testing.assert_allclose(result.compute(max_tile=4), stack(*arrays))


@pytest.mark.parametrize("max_tile", [None, 4])
def test_the_first_selected_operand_may_be_broadcast(max_tile, rng):
    arrays, ids = (rng.random((40, 1)), rng.random((40, 5)), rng.random(5)), np.arange(40) % 6

    def stack(weights, x, scale):
        return np.stack([(weights[ids == n] * scale * x[ids == n]).sum(0) for n in range(6)])

    result = stack(*map(oc.asarray, arrays))
    assert "group_sum" in str(oc.plan(result))
    np.testing.assert_allclose(result.compute(max_tile=max_tile), stack(*arrays))


@pytest.mark.parametrize(
    "part",
    [
        lambda x, n: x[n : n + 5].sum(0),
        lambda x, n: x[[n + 4, n]].argmax(0),
        lambda x, n: (np.sin if n else np.cos)(x[n::4]).sum(0),
        lambda x, n: (x[n::4] * x[:5]).sum(0),
        lambda x, n: x[n::4].sum(1),
        lambda x, n: (x[n::4] - x[3 - n :: 4]).max(0),
        lambda x, n: x[n::4].sum(0) * (1.0 if n else 2),
        lambda x, n: (x[n::4].astype("int8").max(0) > 100 * n) * 1,
        lambda x, n: x[n::4, n % 2 :][:, :2].sum(0),
    ],
)
def test_graphs_that_only_look_alike_keep_their_values(part):
    array = np.random.default_rng(0).random((20, 3)) * 100
    found, expected = (np.stack([part(x, n) for n in range(4)]) for x in (oc.asarray(array), array))
    np.testing.assert_allclose(found.compute(), expected, strict=True)


def test_one_stack_may_feed_another_over_the_same_groups():
    def stack(x):
        means = np.stack([x[n::3].mean(0) for n in range(3)])
        centre = means.mean(0)
        return np.stack([(x[n::3] - centre).max(0) for n in range(3)]) + means

    array = np.random.default_rng(0).random((20, 3))
    np.testing.assert_allclose(stack(oc.asarray(array)).compute(), stack(array))


def test_planning_may_examine_a_stack():
    x = oc.asarray(np.arange(12) // 8)
    ids = np.stack([(x[4 * n : 4 * n + 4] > 0).sum() for n in range(3)])
    assert oc.segment_sum(np.arange(3), ids, num_segments=5).compute().tolist() == [1, 0, 0, 0, 2]


def test_overflow_is_an_error_only_within_a_group():
    def totals(values):
        x = oc.asarray(np.array(values))
        return np.stack([x[rows].sum(dtype="int8") for rows in ([0, 4], [1, 5], [2, 6])]).compute()

    assert totals([1, 2, 3, 1000, 4, 5, 6]).tolist() == [5, 7, 9]
    with pytest.raises(oc.OutcoreError, match="int8"):
        totals([100, 2, 3, 0, 100, 5, 6])


def label(values):
    times = pd.date_range("2000-01-01", periods=len(values))
    return xr.DataArray(values, dims=("time", "y", "x"), coords={"time": times})


CLIMATOLOGIES = {
    "day": lambda x: x.groupby("time.dayofyear").mean(),
    "month": lambda x: x.groupby("time.month").sum(),
    "season": lambda x: x.T.groupby("time.season").max(),
    "weekday": lambda x: x.to_dataset(name="t").groupby("time.dayofweek").count().t,
    "resampled": lambda x: x.resample(time="YS").mean(...),
}


@pytest.mark.parametrize("chunks", [(30, 100, 100), (1, 100, 100), (4000, 10, 10)])
@pytest.mark.parametrize("name", CLIMATOLOGIES)
def test_a_climatology_takes_one_pass(name, chunks, tmp_path):
    zarr.create_array(tmp_path / "x", shape=(13_000, 100, 100), dtype="f4", chunks=chunks)
    x = oc.open(tmp_path / "x")
    plan = oc.plan(CLIMATOLOGIES[name](label(x)).data, memory="512MiB", threads=2)
    assert plan.bytes_read < 1.5 * x.nbytes
    assert plan.bytes_written < 0.1 * x.nbytes


@pytest.mark.parametrize("name", CLIMATOLOGIES)
def test_xarray_gets_its_own_values_on_workers(name, tmp_path, client, monkeypatch):
    array = np.random.default_rng(0).random((800, 6, 5), "float32")
    array[array < 0.2] = np.nan
    expected = CLIMATOLOGIES[name](label(array))
    # With flox installed, xarray would hand it the tensor.
    monkeypatch.setattr("xarray.core._aggregations.module_available", lambda *_, **__: True)
    monkeypatch.setattr("xarray.core._aggregations.flox_available", True)
    found = CLIMATOLOGIES[name](label(oc.save(array, tmp_path / "x.npy")))
    xr.testing.assert_allclose(found.copy(data=found.data.compute(client=client)), expected)
