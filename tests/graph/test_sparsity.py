"""Whether a product is sparse is decided once, or pinned, and the ops that read it agree."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from cases import stored
from helpers import dense
from outcore.graph.array.views import ToDense
from outcore.graph.linalg.matmul import sparse as sparse_products


def draw(shape, density, seed=0):
    return sp.random_array(shape, density=density, rng=seed, format="csr")


@pytest.mark.parametrize("multiply", [oc.matmul, oc.sparse_matmul])
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("kinds", ["thin", "full", "left", "right", "dense", "empty", "no inner"])
def test_a_pinned_product_has_that_kind_whatever_the_data(multiply, sparse, kinds, tmp_path):
    rows, inner = 0 if kinds == "empty" else 40, 0 if kinds == "no inner" else 30
    density = 0.02 if kinds == "thin" else 0.6
    a, b = draw((rows, inner), density), draw((inner, 50), density, 1)
    left = a.toarray() if kinds in ("right", "dense") else a
    product = multiply(left, b.toarray() if kinds in ("left", "dense") else b, sparse=sparse)
    saved = oc.save(product, tmp_path / "out", max_tile=16)
    assert product.is_sparse == saved.is_sparse == sparse
    for result in (product.compute(), saved.compute()):
        assert isinstance(result, np.ndarray) != sparse
        np.testing.assert_allclose(dense(result), (a @ b).toarray())


def test_the_zeros_of_a_product_pinned_as_sparse_cancel_a_nan():
    x, weights = oc.asarray(sp.csr_array([[1.0, 0], [0, 2]])), np.array([np.nan, 1])
    chosen = x @ x  # This one is too full to stay sparse.
    for product in (oc.matmul(x, x, sparse=True), oc.matmul(chosen, oc.eye(2), sparse=True)):
        np.testing.assert_array_equal((product @ weights).compute(), [np.nan, 4])
    for product in (chosen, oc.matmul(x, x, sparse=False)):
        np.testing.assert_array_equal((product @ weights).compute(), [np.nan, np.nan])


def test_pinning_makes_another_job(tmp_path):
    x = oc.asarray(draw((30, 30), 0.02))
    assert oc.save(x @ x, tmp_path / "out").is_sparse
    assert not oc.save(oc.matmul(x, x, sparse=False), tmp_path / "out", overwrite=True).is_sparse


@pytest.mark.parametrize(("shape", "sparse"), [((3,), True), ((2, 3, 3), True), ((3, 3), "yes")])
def test_a_pin_that_cannot_hold_is_refused(shape, sparse):
    with pytest.raises(oc.OutcoreError, match=r"matmul: .*sparse"):
        oc.matmul(oc.eye(3, sparse=True), np.ones(shape), sparse=sparse)


@pytest.mark.parametrize("density", [0.02, 0.3])
@pytest.mark.parametrize(
    ("use", "expect"),
    [
        (lambda p, x: p.todense() + 1, lambda p, x: p + 1),
        (lambda p, x: p.T @ x @ x - x, lambda p, x: p.T @ x @ x - x),
        (lambda p, x: np.concatenate([p, x])[5:], lambda p, x: np.concatenate([p, x])[5:]),
        (lambda p, x: p.var(0) + p.max(1), lambda p, x: p.var(0) + p.max(1)),
        (lambda p, x: p.T / np.zeros(30), lambda p, x: np.where(p.T, np.inf, 0)),
        (lambda p, x: oc.map_blocks(lambda a, b: a.tocoo() * b.tocoo(), x, p), np.multiply),
        (lambda p, x: oc.map_blocks(lambda a, b: a.tocoo() * b.tocoo(), p, x), np.multiply),
    ],
)
def test_ops_give_the_same_values_for_either_choice(use, expect, density):
    matrix = draw((30, 30), density)
    x, values = oc.asarray(matrix), matrix.toarray()
    assert isinstance((x @ x).compute(), np.ndarray) == (density > 0.1)
    result = dense(use(x @ x, x).compute(max_tile=16))
    np.testing.assert_allclose(result, expect(values @ values, values), atol=1e-12)


def test_the_planner_catches_an_op_that_changes_kind(monkeypatch):
    monkeypatch.setattr(ToDense, "lower", lambda op, planner: op.operand)
    with pytest.raises(AssertionError, match="lowering turned"):
        oc.plan(oc.eye(3, sparse=True).todense())


@pytest.mark.parametrize("index", [-1, 3])
def test_a_stray_index_is_refused_before_a_kernel_sees_it(index):
    with pytest.raises(oc.OutcoreError, match="column index"):
        oc.asarray(sp.csr_array(([1.0], [index], [0, 1]), shape=(1, 3)))


@pytest.mark.parametrize(("inner", "width", "is_single"), [(1, 4000, True), (200, 40, False)])
def test_a_task_multiplies_once_if_the_rows_it_needs_fit(
    inner, width, is_single, monkeypatch, tmp_path
):
    def count(*operands, **options):
        calls.append(operands)
        return multiply(*operands, **options)

    a, b = draw((300, 60_000), inner * 2e-4), draw((60_000, width), 8 / width, 1)
    product = oc.matmul(a, oc.save(b, tmp_path / "b", memory="12MiB"), sparse=True)
    calls, multiply = [], sparse_products.sparse_products.sparse_product
    monkeypatch.setattr(sparse_products.sparse_products, "sparse_product", count)
    result = product.compute(threads=1).to_scipy_sparse()
    assert abs(result - a @ b).max() < 1e-10
    assert (len(calls) == oc.plan(product, threads=1).stages[-1].tasks) == is_single


@pytest.mark.parametrize("kind", ["power law", "overlapping", "transposed", "wide"])
def test_each_task_of_a_sparse_product_holds_its_own_memory(kind, on_task, monkeypatch, tmp_path):
    def measure(run, stage, coords):
        if not stage.sparse:
            return run()
        tracemalloc.start()
        try:
            receipt, peak = run(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        sizes.append((peak, stage.work(coords[0]).bytes))
        return receipt

    rng, n = np.random.default_rng(0), 30_000
    rows = np.repeat(np.arange(n), np.minimum(2 + 2 * rng.pareto(1.3, n), n // 2).astype(int))
    a = b = sp.csr_array((rng.random(len(rows)), (rows, rng.integers(0, n, len(rows)))), (n, n))
    if kind == "overlapping":
        a, b = draw((30, n), 0.5), draw((n, 100), 0.3)
    elif kind == "transposed":
        a = b = draw((n, n), 6 / n)
    elif kind == "wide":
        b = draw((n, 10**7), 5e-7)
    expected = a.T @ b.T if kind == "transposed" else a @ b
    left, right = stored([a, b], tmp_path, memory="12MiB")
    product = oc.matmul(left, right, *[kind == "transposed"] * 2, sparse=True)
    product.sum().compute()  # This loads the kernels.
    # Blocks that are read ahead have an allowance of their own.
    monkeypatch.setattr("outcore.graph.core.stream._WAIT_SECONDS", np.inf)
    sizes = []
    on_task(measure)
    result = oc.save(product, tmp_path / "out", memory="24MiB", threads=1)
    assert max(peak - planned for peak, planned in sizes) <= 2**18, sizes
    assert len({planned for _, planned in sizes}) > 1
    assert abs(result.compute().to_scipy_sparse() - expected).max() < 1e-9


def test_a_compiled_function_scales_a_filled_in_product_as_a_sparse_one():
    x, weights = oc.asarray(sp.csr_array([[1.0, 0], [0, 2]])), np.array([np.inf, 1])
    scale = oc.compile(lambda v: (x @ x) * v, weights)
    np.testing.assert_array_equal(dense(scale(weights)), [[np.inf, 0], [0, 4]])
