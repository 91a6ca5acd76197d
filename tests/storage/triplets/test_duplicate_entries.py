"""Duplicate entries are summed exactly, or refused."""

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from helpers import dense


def as_coo(values):
    return sp.coo_array((values, ([1] * len(values), [0] * len(values))), (2, 2))


def as_csr(values):
    return sp.csr_array((values, [0] * len(values), [0, 0, len(values)]), (2, 2))


def as_bsr(values):
    return sp.bsr_array((values.reshape(-1, 1, 1), [0] * len(values), [0, 0, len(values)]), (2, 2))


def through_npz(values):
    sp.save_npz("a.npz", as_coo(values))
    return oc.open("a.npz")


def through_h5ad(values):
    matrix = as_csr(values)
    with h5py.File("a.h5ad", "w") as file:
        file.create_group("X").attrs.update({"encoding-type": "csr_matrix", "shape": (2, 2)})
        for name in ("data", "indices", "indptr"):
            file["X"][name] = getattr(matrix, name)
    return oc.open("a.h5ad")


def through_map_blocks(values):
    return oc.map_blocks(lambda _: as_coo(values), sp.eye_array(2), dtype=values.dtype)


@pytest.mark.parametrize(
    "make", [as_coo, as_csr, as_bsr, through_npz, through_h5ad, through_map_blocks]
)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
def test_a_sum_fits_or_is_refused(make, dtype):
    most = np.iinfo(dtype).max
    assert dense(oc.asarray(make(np.array([most - 1, 1], dtype))).compute())[1, 0] == most
    with pytest.raises(oc.OutcoreError, match=rf"\[1, 0\].* {dtype}.*floats"):
        oc.asarray(make(np.array([most, 1], dtype))).compute()
    assert oc.asarray(make(np.array([most, 1], float))).sum().item() == most + 1.0


def test_duplicates_that_cancel_hide_no_overflow():
    with pytest.raises(oc.OutcoreError, match=r"\[0, 2\]"):
        oc.asarray(sp.coo_array((np.int8([1, -1, 0, 99, 99]), ([0] * 5, [0, 0, 1, 2, 2]))))
    assert oc.asarray(sp.dia_array(([[0, 5]], [0]), (2, 2))).sum().item() == 5


@pytest.mark.parametrize(
    ("symmetry", "values"),
    [
        ("general", [2**63 - 1, 1]),
        ("symmetric", [-(2**63), -1]),
        ("skew-symmetric", [1 - 2**63, -1]),
        ("skew-symmetric", [-(2**63)]),
    ],
)
def test_matrix_market_and_its_mirror_image_never_wrap(symmetry, values, tmp_path):
    lines = [f"%%MatrixMarket matrix coordinate integer {symmetry}", f"2 2 {len(values)}"]
    (tmp_path / "a.mtx").write_text("\n".join([*lines, *(f"2 1 {each}" for each in values)]))
    with pytest.raises(oc.OutcoreError, match="int64"):
        oc.open("a.mtx").compute()
