"""Reductions and reshapes make no needless pass or copy, and 16-bit floats do not overflow."""

import re

import ml_dtypes
import numpy as np
import pytest
import zarr

import outcore as oc
from helpers import random

MiB = 2**20


def chunked(path, shape, chunks, dtype="float32"):
    """An array with no chunk written, which is enough for a plan."""
    zarr.create_array(path / "x.zarr", shape=shape, chunks=chunks, dtype=dtype)
    return oc.open(path / "x.zarr")


def summarize(x, axis):
    extremes = [] if x.dtype.kind == "c" else [x.min(axis), x.max(axis)]
    return [x.mean(axis), x.std(axis), (x != 0).sum(axis), x.any(axis), *extremes]


@pytest.mark.parametrize("memory", ["256MiB", "4GiB"])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_reductions_of_one_input_share_a_pass(axis, memory, tmp_path):
    x = chunked(tmp_path, (40_000, 20_000), (1000, 500), "int32")
    assert oc.plan(*summarize(x, axis), memory=memory, threads=4).bytes_read < 1.1 * x.nbytes


@pytest.mark.parametrize("max_tile", [None, 37])
@pytest.mark.parametrize("dtype", ["float32", "int64", "complex128", "uint8"])
@pytest.mark.parametrize("axis", [0, (0, 2), None])
def test_a_shared_pass_matches_numpy(axis, dtype, max_tile):
    array = (abs(random(np.random.default_rng(0), (150, 3, 50))) * 9).astype(dtype)
    array = array * (1 + 2j) + array[::-1] if dtype == "complex128" else array
    results = oc.compute(*summarize(oc.asarray(array), axis), max_tile=max_tile, threads=3)
    for result, expected in zip(results, summarize(array, axis), strict=True):
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(result, expected, rtol=1e-5 if dtype == "float32" else 1e-12)


def test_a_shared_pass_is_split_into_partials(tmp_path):
    array = random(np.random.default_rng(0), (600_000, 8))
    np.save(tmp_path / "x.npy", array)
    tensors, options = summarize(oc.open(tmp_path / "x.npy"), 0), {"memory": "48MiB", "threads": 3}
    assert any(stage.name.endswith("_partial") for stage in oc.plan(*tensors, **options).stages)
    for result, expected in zip(oc.compute(*tensors, **options), summarize(array, 0), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-9)


@pytest.mark.parametrize("max_tile", [None, 7])
def test_a_variance_far_from_zero_is_accurate(max_tile):
    noise = np.random.default_rng(0).integers(-1000, 1000, (500, 3)) / 1024
    result = oc.asarray(noise + 2.0**40).var(0).compute(max_tile=max_tile)
    np.testing.assert_allclose(result, noise.var(0), rtol=1e-13)


@pytest.mark.parametrize("max_tile", [None, 1, 2])
def test_a_variance_of_special_values_is_numpys(max_tile):
    inf = np.inf
    rows = [[1, inf, 2], [inf] * 3, [1, 2, np.nan], [1e200, -1e200, 3e200], [2.0**700] * 3]
    with np.errstate(all="ignore"):
        expected = np.var(rows, 1)
    np.testing.assert_array_equal(oc.asarray(rows).var(1).compute(max_tile=max_tile), expected)


def test_deviations_from_another_mean_are_not_a_variance():
    a, b = random(np.random.default_rng(0), (2, 6, 6))
    for centre in (lambda x: x.mean(1, keepdims=True), lambda x: (x + b).mean(0, keepdims=True)):
        deviations = abs(oc.asarray(a) - centre(oc.asarray(a)))
        expected = ((a - centre(a)) ** 2).sum(0)
        np.testing.assert_allclose((deviations * deviations).sum(0).compute(), expected)


@pytest.mark.parametrize("memory", ["256MiB", "16GiB"])
@pytest.mark.parametrize("chunks", [(1, 720, 1440), (120, 180, 180), (10, 90, 180)])
def test_a_reduced_reshape_stores_no_copy(chunks, memory, tmp_path):
    s = chunked(tmp_path, (1440, 720, 1440), chunks)
    for result in (s.reshape(120, 12, 720, 1440).mean(0), s.reshape(1440, -1).max(1)):
        plan = oc.plan(result, memory=memory, threads=2)
        assert plan.bytes_written < s.nbytes / 4
        assert plan.bytes_read < 1.2 * s.nbytes


@pytest.mark.parametrize("seed", range(12))
def test_any_reshape_matches_numpy(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def draw_shape():
        cuts = np.sort(rng.integers(0, 7, rng.integers(0, 4)))
        return [int(part.prod()) for part in np.split(rng.permutation([2, 2, 3, 3, 5, 4]), cuts)]

    array, shape = rng.random(draw_shape()), draw_shape()
    chunks = [int(rng.integers(size // 3, size)) + 1 for size in array.shape]
    zarr.create_array(tmp_path / "x.zarr", data=array, chunks=chunks)
    for x, max_tile in ((oc.open(tmp_path / "x.zarr"), None), (oc.asarray(array), 5)):
        for use in (lambda y: y + 1, lambda y: y.sum(0), lambda y: y.max(-1), lambda y: y.T):
            result = use(x.reshape(shape)).compute(max_tile=max_tile)
            np.testing.assert_allclose(result, use(array.reshape(shape)))


def unpack(packed, count):
    """Take `count` codes of two bits from each row of bytes, as in PLINK's files."""
    codes = packed[:, :, None] >> np.uint8([0, 2, 4, 6]) & 3
    return codes.reshape(packed.shape[0], -1)[:, :count].astype("float32")


def test_unpacked_codes_are_not_stored(tmp_path):
    np.lib.format.open_memmap(tmp_path / "bed.npy", "w+", "uint8", (200_000, 12_500))
    packed = oc.open(tmp_path / "bed.npy")
    codes, traits = unpack(packed, 49_999), np.ones((49_999, 4), "float32")
    for results in ([codes @ traits], [codes @ traits, codes.var(1)]):
        plan = oc.plan(*results, memory="512MiB", threads=2)
        assert plan.bytes_written < 0.02 * packed.nbytes
        assert plan.bytes_read < 1.2 * packed.nbytes
    in_two_passes = oc.plan((codes - codes.mean(0)) @ traits, memory="512MiB", threads=2)
    assert in_two_passes.bytes_written < 0.02 * packed.nbytes


@pytest.mark.parametrize("max_tile", [None, 3, 10])
def test_unpacked_codes_match_numpy(max_tile):
    packed = np.random.default_rng(0).integers(0, 256, (30, 11), "uint8")
    ours, theirs = unpack(oc.asarray(packed), 43), unpack(packed, 43)
    for use in (lambda x: x[:, 5:] @ x[:, 2:-3].T, lambda x: x[::-1, ::-3]):
        np.testing.assert_array_equal(use(ours).compute(max_tile=max_tile), use(theirs))


def test_more_memory_never_makes_pieces_tiny(tmp_path):
    np.save(tmp_path / "data.npy", np.ones(2**20))
    data, ids = oc.open(tmp_path / "data.npy"), oc.asarray(np.zeros(2**20, "int32"))
    for memory in (12, 24, 48, 96):
        options = {"memory": memory * MiB, "threads": 2}
        plan = oc.plan(oc.segment_prod(data, ids), **options)
        assert max(stage.task_memory for stage in plan.stages) > memory * MiB / 16


def test_a_joined_reshape_is_planned_in_few_tasks():
    parts = np.ones((1025, 3), "float32"), np.ones((1025, 1025), "uint8")
    flat = oc.concatenate(parts, axis=1).reshape(-1)
    try:
        plan = oc.plan(flat, memory="4MiB", threads=2)
    except oc.BudgetError as refusal:
        plan = oc.plan(flat, memory=re.search(r"\d+MiB", str(refusal))[0], threads=2)
    assert plan.tasks < 200


@pytest.mark.parametrize("memory", ["96MiB", "160MiB", "1GiB"])
def test_row_ops_do_not_fetch_chunks_many_times(memory, tmp_path):
    x, ids = chunked(tmp_path, (40_000, 4000), (2000, 500)), np.arange(40_000) // 40
    for tensor, most in [
        (oc.segment_sum(x, ids), 1.6),
        (oc.unsorted_segment_sum(x, ids, 1000), 1.6),
        (oc.segment_cumsum(x, ids), 5),
        (x.reshape(-1), 4),
    ]:
        assert oc.plan(tensor, memory=memory, threads=2).bytes_read < most * x.nbytes


def test_row_ops_of_a_chunked_input_match_numpy(tmp_path):
    array, ids = random(np.random.default_rng(0), (3000, 400)), np.arange(3000) // 30
    zarr.create_array(tmp_path / "x.zarr", data=array, chunks=(700, 90))
    x, grouped = oc.open(tmp_path / "x.zarr"), array.reshape(100, 30, 400)
    for tensor, expected in [
        (oc.segment_sum(x, ids), grouped.sum(1)),
        (oc.unsorted_segment_sum(x, 99 - ids, 100), grouped.sum(1)[::-1]),
        (oc.segment_cumsum(x, ids), grouped.cumsum(1).reshape(array.shape)),
    ]:
        np.testing.assert_allclose(tensor.compute(memory="32MiB", threads=2), expected, atol=1e-12)


def test_a_diagonal_fetches_each_chunk_once(tmp_path):
    x = chunked(tmp_path, (20_000, 20_000), (2000, 2000))
    assert oc.plan(np.trace(x), memory="1GiB", threads=2).bytes_read < 1.1 * x.nbytes / 10


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (np.var, [1, 3]),
        (np.std, [1000, 3000]),
        (np.linalg.norm, [1, 3]),
        (np.mean, [1000, 3000]),
        (lambda x: np.cumsum(np.concatenate([x, -x]))[-1], [1000, 3000]),
        (lambda x: np.dot(x[:600], np.concatenate([x[:300], -x[:300]])), [256, 512]),
        (lambda x: np.trace(np.diag(np.concatenate([x[:200], -x[:200]]))), [1000, 3000]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_no_16_bit_intermediate_overflows(function, values, dtype):
    array = np.tile(np.array(values, dtype), 50_000)
    result = function(oc.asarray(array)).compute()
    assert result.dtype == dtype
    np.testing.assert_allclose(float(result), function(array.astype(float)), rtol=2**-8)


@pytest.mark.parametrize(
    "function",
    [np.var, np.std, np.linalg.norm, np.mean, lambda x: (1 / x[:1] / 4096 / x[:1]).sum()],
)
def test_no_16_bit_gradient_overflows(function):
    array = np.tile(np.float16([2**-8, 300]), 500)
    narrow, wide = oc.asarray(array), oc.asarray(array.astype(float))
    result, expected = (oc.grad(function(x), [x])[0].compute() for x in (narrow, wide))
    np.testing.assert_allclose(result, expected, rtol=2**-8, atol=2**-24)


def test_a_shared_pass_over_thin_chunks_reads_less_than_separate_ones(tmp_path):
    x = chunked(tmp_path, (1440, 720, 1440), (1, 720, 1440))
    plan = oc.plan(x.mean(0), x.std(0), x.min(0), x.max(0), memory="256MiB", threads=2)
    assert plan.bytes_read < 2.1 * x.nbytes


def test_a_sum_over_crossed_chunks_copies_them_first(tmp_path):
    a = chunked(tmp_path, (20_000, 20_000), (10, 20_000))
    assert oc.plan((a + a.T).sum(), memory="64MiB", threads=2).bytes_read < 3.1 * a.nbytes


@pytest.mark.parametrize("threads", [1, 4])
def test_slow_pieces_serve_a_budget_that_nothing_else_fits(threads, tmp_path):
    array = random(np.random.default_rng(0), (705, 700))
    zarr.create_array(tmp_path / "x.zarr", data=array, chunks=(245, 245), compressors=None)
    total = oc.open(tmp_path / "x.zarr").sum(0).compute(memory="9750KiB", threads=threads)
    np.testing.assert_allclose(total, array.sum(0), atol=1e-10)


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("row", [1, 63, 64, 65, 300, 511, 512, 999])
def test_a_descent_is_found_wherever_the_pieces_are_cut(row, width):
    ids = np.arange(1000) // 2 + 1
    ids[row] = ids[row - 1] - 1
    with pytest.raises(oc.OutcoreError, match="not sorted"):
        oc.segment_prod(np.ones((1000, width)), ids, num_segments=502).compute(max_tile=64)
