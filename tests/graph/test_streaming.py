"""Products and solves that only feed something smaller are made inside its tasks."""

import numpy as np
import pytest
import scipy.sparse as sp
from declared_reads import check_declarations

import outcore as oc
from helpers import dense, random
from outcore.base.units import MiB
from outcore.graph.linalg.matmul.dense import ProductTiles
from strict_runs import send_stages, shuffle_tasks

CLUSTER = {"workers": 2, "memory": "512MiB"}


@pytest.fixture
def hollow(tmp_path):
    """Open a file of any size that takes no disk."""

    def make(*shape, dtype="float32"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.lib.format.open_memmap(path, "w+", dtype, shape)
        return oc.open(path)

    return make


def streams(plan):
    return any("in batches" in remark for remark in plan.remarks)


READERS = {
    "argmax": lambda p: p.argmax(1),
    "sum": lambda p: (p * p).sum(),
    "columns": lambda p: abs(p).max(0),
    "transposed": lambda p: (p.T + 1).sum(1),
    "two passes": lambda p: (p - p.max(1, keepdims=True)).min(1),
    "one pass": lambda p: p.max(0) + p.sum(0),
    "triangle": lambda p: np.triu(p, 1).max(1),
    "mask": lambda p: p > 0.5,
    "joined": lambda p: np.concatenate([p, -p]).max(0),
}
PRODUCTS = {
    "dense": lambda rng: (random(rng, (53, 3)), random(rng, (3, 41))),
    "stack": lambda rng: (random(rng, (2, 35, 2)), random(rng, (2, 33))),
    "integer": lambda rng: (rng.integers(-9, 9, (53, 3)), rng.integers(-9, 9, (3, 41))),
    "sparse": lambda rng: (
        sp.random_array((53, 4), density=0.5, format="csr", rng=rng),
        random(rng, (4, 41)),
    ),
}


@check_declarations()
@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize("reader", READERS)
def test_a_streamed_product_is_right(reader, kind, rng):
    a, b = PRODUCTS[kind](rng)
    tensor = READERS[reader](oc.asarray(a) @ oc.asarray(b))
    assert streams(oc.plan(tensor, max_tile=16))
    with shuffle_tasks(0), send_stages():
        result = tensor.compute(max_tile=16)
    np.testing.assert_allclose(result, READERS[reader](dense(a) @ b), atol=1e-12)


def test_every_reader_sees_the_same_bits(rng):
    a = oc.asarray(random(rng, (70, 9), "float32"))
    gram = a @ a.T
    hits, lopsided = (gram == gram.max(1, keepdims=True)).sum(1), (gram != gram.T).sum()
    assert streams(oc.plan(hits, max_tile=16))
    hits, lopsided = oc.compute(hits, lopsided, max_tile=16)
    assert (hits == 1).all()
    assert lopsided == 0


def test_an_overflow_is_still_an_error():
    a = oc.asarray(np.full((40, 2), 100, "int8"))
    largest = (a @ (a - 1).T).max()
    assert streams(oc.plan(largest, max_tile=16))
    with pytest.raises(oc.OutcoreError, match="int8"):
        largest.compute(max_tile=16)


def test_each_tile_is_made_once(rng, monkeypatch):
    a, b, made = random(rng, (2100, 4)), random(rng, (4, 2100)), []
    compute = ProductTiles.compute
    monkeypatch.setattr(
        ProductTiles, "compute", lambda self, at, *rest: made.append(at) or compute(self, at, *rest)
    )
    np.testing.assert_allclose(np.exp(oc.matmul(a, b)).sum(1).compute(), np.exp(a @ b).sum(1))
    assert len(made) == len(set(made)) > 1


def test_reduced_products_take_no_scratch(hollow):
    a, x, w, h = hollow(10**5, 30), hollow(10**5, 20_000), hollow(10**5, 32), hollow(32, 20_000)
    for tensor in ((a @ hollow(10**5, 30).T).argmax(1), ((x - w @ h) ** 2).sum()):
        assert oc.plan(tensor, **CLUSTER).scratch_bytes < 4 * MiB
    plan = oc.plan((w @ h).max(1), **CLUSTER)
    assert plan.flops == pytest.approx(2 * x.size * 32, rel=0.05)


def test_a_costly_product_with_many_readers_is_stored(hollow):
    p = hollow(4000, 10**5) @ hollow(10**5, 4000)
    plan = oc.plan((p - p.max(1, keepdims=True)).sum(1), **CLUSTER)
    assert not streams(plan)
    assert plan.flops < 1.1 * 2 * 4000**2 * 10**5


def test_a_product_that_is_needed_whole_is_made_once(hollow):
    p = hollow(50_000, 30) @ hollow(30, 50_000)
    plan = oc.plan(oc.cholesky(p).sum() + p.sum(), **CLUSTER)
    assert not streams(plan)
    assert plan.scratch_bytes > 9000 * MiB


def test_a_small_budget_gets_small_tiles(hollow):
    tensor = (hollow(10**4, 30, dtype="f8") @ hollow(30, 10**4, dtype="f8")).argmax(1)
    plan = oc.plan(tensor, memory="12MiB")
    assert streams(plan)
    assert plan.peak_memory <= 12 * MiB
