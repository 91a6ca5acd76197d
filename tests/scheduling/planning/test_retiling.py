"""No op reads an input more than four times because of how it is chunked."""

import math

import numpy as np
import pytest
import zarr

import outcore as oc
from outcore.api.core.options import new_session
from outcore.graph.core.needs import expand
from outcore.graph.core.node import Leaf
from outcore.graph.core.traffic import count_bytes, plan_reads
from outcore.scheduling.lowering import end_in_stores, lower_graph


def sort_along(axis):
    return lambda x: oc.map_blocks(lambda b: np.sort(b, axis), x, whole_axes=axis, dtype=x.dtype)


def flatten(x):
    return x.reshape(len(x), -1)


def shuffled(size):
    return np.random.default_rng(0).permutation(size)


# Each of these needs one pass over its input, or two if it is a scan.
OPS = {
    "sort first": sort_along(0),
    "sort last": sort_along(-1),
    "median": lambda x: oc.map_blocks(
        lambda b: np.median(b, 0), x, whole_axes=0, shape=x.shape[1:], dtype=x.dtype
    ),
    "transpose": lambda x: x.T + 1,
    "sum first": lambda x: x.sum(0),
    "std last": lambda x: x.std(-1),
    "argmax": lambda x: x.argmax(0),
    "topk": lambda x: oc.topk(x, 3, 0)[0],
    "flat": lambda x: x.reshape(-1),
    "flat transpose": lambda x: x.T.reshape(-1),
    "cumsum first": lambda x: np.cumsum(x, 0),
    "cumsum last": lambda x: np.cumsum(x, -1),
    "segments": lambda x: oc.segment_sum(x, np.arange(len(x)) // 7),
    "unsorted segments": lambda x: oc.unsorted_segment_sum(x, np.arange(len(x)) % 365, 365),
    "shuffle": lambda x: x[shuffled(len(x))],
    "shuffle last": lambda x: x[..., shuffled(x.shape[-1])],
    "by month": lambda x: np.concatenate(
        [x[np.arange(len(x)) * 120 // len(x) % 12 == n] for n in range(12)]
    ),
    "product": lambda x: x @ np.ones((x.shape[-1], 3), x.dtype),
    "left product": lambda x: np.ones(len(x), x.dtype) @ flatten(x),
}


def draw(rng, folder):
    """Return an array of about 1 GiB that takes no room, in random chunks, and a budget."""
    shape = [(20_000, 12_000), (500_000, 500), (2000, 300, 400)][rng.integers(3)]
    chunks, room = list(shape), 2 ** rng.uniform(15, 21)
    while math.prod(chunks) > room:
        axis = rng.integers(len(shape))
        chunks[axis] = max(1, int(chunks[axis] / 2 ** rng.uniform(1, 12)))
        if math.prod(chunks) < 2**14:
            chunks = list(shape)
    zarr.create_array(folder / "x.zarr", shape=shape, dtype="float32", chunks=chunks)
    return oc.open(folder / "x.zarr"), str(rng.choice(["200MiB", "400MiB", "2GiB"]))


def count_passes(tensor, memory):
    """Return how often the tasks of a saved result fetch its largest input."""
    session = new_session("save", {"memory": memory, "threads": 2})
    stages = lower_graph(session, [tensor._node], end_in_stores, False).stages
    reads = [read for stage in stages for at in stage.tiles() for read in plan_reads(stage, at)]
    stored = [read for read in expand(reads)[1] if isinstance(read.node, Leaf)]
    return count_bytes(stored) / max(x.size * x.dtype.itemsize for x, _, _ in stored)


@pytest.mark.parametrize("name", OPS)
def test_no_chunks_make_an_op_read_its_input_more_than_four_times(name, tmp_path):
    x, memory = draw(np.random.default_rng([0, list(OPS).index(name)]), tmp_path)
    assert count_passes(OPS[name](x), memory) <= 4


def test_a_sort_across_chunks_is_retiled_once(tmp_path):
    zarr.create_array(tmp_path / "x", shape=(1000, 360, 360), dtype="f4", chunks=(30, 360, 360))
    x = oc.open(tmp_path / "x")
    plan = oc.plan(sort_along(0)(x), memory="512MiB", threads=2)
    assert [stage.name for stage in plan.stages] == ["retile", "map_blocks"]
    assert plan.bytes_read < 2.2 * x.nbytes


def test_an_earlier_stage_is_retiled_too():
    x = np.broadcast_to(oc.asarray(1.0), (200_000, 1000))
    plan = oc.plan(sort_along(0)(sort_along(1)(x)), memory="300MiB", threads=2)
    assert [stage.name for stage in plan.stages] == ["map_blocks", "retile", "map_blocks"]
    assert plan.bytes_read < 3 * x.nbytes


def test_passes_that_waste_nothing_make_no_copy(tmp_path):
    zarr.create_array(tmp_path / "x", shape=(20_000, 2000), dtype="f4", chunks=(500, 2000))
    x, ids = oc.open(tmp_path / "x"), np.arange(20_000) // 100
    sums = [oc.segment_sum(x * n, ids) for n in range(2, 8)]
    assert oc.plan(*sums, memory="512MiB", threads=2).bytes_written < x.nbytes / 4


@pytest.mark.parametrize("where", ["threads", "workers"])
def test_a_retiled_input_gives_the_same_values(where, tmp_path, request):
    array = np.random.default_rng(0).random((700, 53, 61), "float32")
    zarr.create_array(tmp_path / "x", data=array, chunks=(7, 53, 61), compressors=None)
    x = oc.open(tmp_path / "x")
    options = (
        {"client": request.getfixturevalue("client")} if where == "workers" else {"threads": 2}
    )
    result = sort_along(0)(x) + x
    assert "retile" in [stage.name for stage in oc.plan(result, x, **options).stages]
    found, same = oc.compute(result, x, **options)
    np.testing.assert_array_equal(found, np.sort(array, 0) + array)
    np.testing.assert_array_equal(same, array)
