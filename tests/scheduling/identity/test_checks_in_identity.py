"""The result of an unchecked op is not the finished result of the checked one."""

import numpy as np
import pytest

import outcore as oc

FULL, B = np.array([[4.0, 2], [2, 3]]), np.array([6.0, 5])
ONES = np.ones((1, 200), np.int32) * 2**15
PAIRS = {
    "solve": lambda: (oc.solve_triangular(FULL, B, lower=True), oc.solve_triangular(FULL, B)),
    "cho_solve": lambda: (oc.cho_solve((FULL, True), B), oc.cho_solve(FULL, B)),
    "logdet": lambda: (oc.logdet((FULL, True)), oc.logdet(FULL)),
    "matmul": lambda: (oc.raw_ops.MatMul(a=ONES, b=ONES.T), oc.asarray(ONES) @ ONES.T),
}


@pytest.mark.parametrize("op", PAIRS)
def test_a_check_is_not_skipped_for_a_finished_unchecked_job(op, tmp_path):
    unchecked, checked = PAIRS[op]()
    oc.save(unchecked, tmp_path / "out.zarr")
    with pytest.raises(oc.OutcoreError, match="is not this job's result"):
        oc.save(checked, tmp_path / "out.zarr")


@pytest.mark.parametrize("name", ["factor.zarr", "factor.npy"])
def test_a_script_that_solves_with_its_saved_factor_finds_its_results(name, tmp_path):
    for _ in range(2):
        factor = oc.save(oc.cholesky(FULL), tmp_path / name)
        x = oc.save(oc.cho_solve(factor, B), tmp_path / "x.zarr")
        np.testing.assert_allclose(x.compute(), [1, 1])
