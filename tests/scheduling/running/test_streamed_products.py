"""Products read their operands ahead, within the plan and with the same bits."""

import numpy as np
import pytest
import scipy.sparse as sp
import test_overlap
from test_overlap import slow_down  # noqa: F401

import outcore as oc
from cases import stored

# ruff: noqa: F811


@pytest.mark.parametrize("name", ["matmul", "gram_complex", "sparse_matmul"])
def test_a_slow_store_is_read_ahead(name, slow_down, tmp_path):
    rng = np.random.default_rng(0)
    case = test_overlap.CASES[name]
    case.op(*map(oc.asarray, case.inputs(rng, 600))).compute()  # This loads the kernels.
    test_overlap.test_a_slow_store_is_read_ahead_within_the_plan(name, slow_down, tmp_path)


@pytest.mark.parametrize(("width", "sparse"), [(500, False), (500, True), (4, None)])
def test_sparse_operands_are_read_ahead(width, sparse, slow_down, tmp_path):
    a = sp.random_array((400, 60_000), density=0.01, rng=0, format="csr")
    b = sp.random_array((60_000, width), density=0.01, rng=1, format="csr")
    operands = stored([a, b.toarray() if sparse is None else b], tmp_path, memory="12MiB")
    product = oc.matmul(*operands, sparse=sparse)
    quick, readers = product.compute(threads=1), slow_down()
    slow = product.compute(threads=1)
    assert any(each.startswith("outcore-reader") for each in readers)
    np.testing.assert_array_equal(test_overlap.dense(slow), test_overlap.dense(quick))
    np.testing.assert_allclose(test_overlap.dense(slow), (a @ b).toarray())
