"""Products and solves that only feed something smaller are made inside its tasks."""

import numpy as np
import pytest
import scipy.sparse as sp
from declared_reads import check_declarations

import outcore as oc
from cases import kernel
from helpers import dense, positive_definite, random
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
    "in place": lambda p: abs(p.max(0) - 2 * p + p.min(1, keepdims=True)).sum(0),
    "bounded": lambda p: np.maximum(1 - p, 0).sum(1),
    "triangle": lambda p: np.triu(p, 1).max(1),
    "mask": lambda p: p > 0.5,
    "product": lambda p: abs(p) @ np.ones((p.shape[-1], 2)),
    "chain": lambda p: (np.ones((40, p.shape[-2])) @ abs(p)).max(-1),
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


@check_declarations()
@pytest.mark.parametrize("is_sorted", [True, False])
def test_segments_of_a_streamed_product(is_sorted, rng):
    a, b, ids = random(rng, (90, 3)), random(rng, (3, 41)), rng.integers(0, 5, 90)
    ids, product = np.sort(ids) if is_sorted else ids, oc.matmul(a, b)
    sums = oc.segment_sum(product, ids) if is_sorted else oc.unsorted_segment_sum(product, ids, 5)
    assert streams(oc.plan(sums, max_tile=16))
    np.testing.assert_allclose(sums.compute(max_tile=16), np.eye(5)[ids].T @ a @ b)


@pytest.mark.parametrize("shapes", [[(300, 4), (4, 200)], [(2, 1, 30, 4), (3, 4, 50)]])
def test_a_diagonal_alone_costs_its_own_terms(shapes, rng):
    a, b = (random(rng, shape, "complex128") for shape in shapes)
    diagonal = np.diagonal(oc.matmul(a, b), 0, -2, -1)
    assert oc.plan(diagonal).flops < 32 * diagonal.size
    np.testing.assert_allclose(diagonal.compute(), (a @ b).diagonal(0, -2, -1))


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


def test_standardised_operands_are_not_copied(hollow):
    nearest = oc.triu(np.corrcoef(hollow(500_000, 200, dtype="float64")), 1).max(1)
    assert oc.plan(nearest, **CLUSTER).scratch_bytes < 32 * MiB
    codes = hollow(5_000, 10**6, dtype="int8")
    z = ((codes - codes.mean(0)) / codes.std(0)).astype("float32")
    assert oc.plan(z @ z.T, **CLUSTER).scratch_bytes < codes.nbytes / 4


def test_a_users_function_is_shared_out_however_small_its_matrix(rng):
    total = oc.pairwise(kernel, rng.random((3500, 2))).sum()
    assert oc.plan(total, workers=28, memory="512MiB").stages[0].tasks >= 26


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


def laplacian(size, dtype):
    line = sp.diags_array([-1.0, 4.5, -1.0], offsets=(-1, 0, 1), shape=(size, size))
    twist = sp.diags_array(
        np.exp(1j * np.arange(size * size)) if dtype is complex else np.ones(size**2)
    )
    return (twist @ sp.kronsum(line, line) @ twist.conj()).astype(dtype).tocsr()


def factor_of(kind, rng, dtype):
    """Return a matrix of 144 rows, and its factor."""
    if kind == "sparse":
        return (a := laplacian(12, dtype)).toarray(), oc.cho_factor(a)
    if kind == "dense":
        return (a := positive_definite(rng, 144, dtype)), oc.cho_factor(a)

    def wave(x, y):
        gaps = x - y.T
        return np.exp(-4 * abs(gaps)) * (np.exp(1j * gaps) if dtype is complex else 1)

    a = oc.add_diagonal(oc.pairwise(wave, rng.random((144, 1)), dtype=dtype), 0.1)
    return a.compute(), oc.cho_factor(a, tolerance=1e-13)


@check_declarations()
@pytest.mark.parametrize("dtype", [float, pytest.param(complex, marks=pytest.mark.integration)])
@pytest.mark.parametrize("kind", ["dense", "sparse", "low-rank"])
def test_a_streamed_solve_is_right(kind, dtype, rng):
    a, factor = factor_of(kind, rng, dtype)
    factor, b, v = factor.persist(max_tile=16), random(rng, (144, 70), dtype), rng.random(70)
    c, x = oc.asarray(b), np.linalg.solve(a, b)
    draws = [factor.sample(c, precision).compute() for precision in (False, True)]
    for tensor, expected in (
        ((c.conj() * factor.solve(c)).sum(0), (b.conj() * x).sum(0)),
        ((abs(factor.whiten(c)) ** 2).sum(0), (b.conj() * x).sum(0).real),
        (factor.solve(c).real.argmax(1), x.real.argmax(1)),
        (factor.solve(c) @ v, x @ v),
        (factor.solve(c)[[7, 140, 3]], x[[7, 140, 3]]),
        (factor.sample(c).sum(1), draws[0].sum(1)),
        (factor.sample(c, precision=True).sum(1), draws[1].sum(1)),
    ):
        assert streams(oc.plan(tensor, max_tile=32))
        with shuffle_tasks(0), send_stages():
            np.testing.assert_allclose(tensor.compute(max_tile=32), expected, atol=1e-8)


def test_a_streamed_solve_checks_its_triangle(rng):
    lower, b = np.tril(random(rng, (40, 40))) + 9 * np.eye(40), random(rng, (40, 50))
    for place, value, message in (((7, 7), 0, "row 7"), ((3, 30), 1, "triangle|triangular")):
        (faulty := lower.copy())[place] = value
        norms = (oc.solve_triangular(faulty, b) ** 2).sum(0)
        assert streams(oc.plan(norms, max_tile=16))
        with pytest.raises(oc.OutcoreError, match=message):
            norms.compute(max_tile=16)


@pytest.mark.parametrize("kind", ["dense", "sparse", "low-rank"])
def test_variances_at_many_targets_take_few_tasks_and_no_scratch(kind, rng):
    points = rng.random((4096, 1))
    a = (
        laplacian(64, float)
        if kind == "sparse"
        else oc.add_diagonal(oc.pairwise(kernel, points), 1)
    )
    factor = oc.cho_factor(a, tolerance=1e-8 if kind == "low-rank" else None)
    cross = oc.pairwise(kernel, points, rng.random((200_000, 1)))
    plan = oc.plan(1 - (cross * factor.solve(cross)).sum(0), **CLUSTER)
    assert plan.scratch_bytes < cross.nbytes / 32
    assert 8 <= plan.tasks < 500
