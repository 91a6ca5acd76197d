"""Jobs keep the identities that outcore 0.1.0 gave them, so that finished ones stay finished.

`released/identities.json` and the stores beside it were recorded with that version. Never record
them again: a difference means that users' finished jobs would run again or be refused.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from cases import CASES

RELEASED = Path(__file__).with_name("released")
VALUES = np.arange(12.0).reshape(4, 3) % 5
# A function's digest covers its bytecode, and the source of the NumPy functions that it is.
RECORDED_WITH = (3, 11), "2.4.6"
# These hold a product with a hint, which 0.1.0 confused with the same product without it.
UNSOUND = {"sparse_matmul", "grad_relu_layer"}

INPUTS = {
    "array": lambda: oc.asarray(VALUES),
    "scipy": lambda: oc.asarray(sp.csr_array(VALUES)),
    "dask": lambda: oc.asarray(da.from_array(VALUES, chunks=2)),
    "dask_sparse": lambda: oc.asarray(da.from_array(VALUES, chunks=2).map_blocks(sp.csr_matrix)),
    "npy": lambda: oc.open("a.npy"),
    "memmap": lambda: oc.asarray(np.load("a.npy", mmap_mode="r")),
    "headerless": lambda: oc.immutable_const("a.npy", "float64", (4, 3), 128),
    "npz": lambda: oc.open("plain.npz"),
    "npz_deflated": lambda: oc.open("deflated.npz"),
    "npz_csr": lambda: oc.open("csr.npz"),
    "npz_coo": lambda: oc.open("coo.npz"),
    "npz_dia": lambda: oc.open("dia.npz"),
    "mtx": lambda: oc.open("a.mtx"),
    "mtx_dense": lambda: oc.open("dense.mtx.gz"),
    "hdf5": lambda: oc.open("a.h5", key="dense"),
    "hdf5_csr": lambda: oc.open("a.h5", key="csr"),
    "zarr_2": lambda: oc.open("v2.zarr"),
    "zarr_3": lambda: oc.open("v3.zarr"),
    "zarr_zip": lambda: oc.open("v3.zarr.zip"),
    "zarr_csr": lambda: oc.open("csr.zarr"),
    "store": lambda: oc.open("dense-result.zarr"),
    "sparse_store": lambda: oc.open("sparse-result.zarr"),
}
FINISHED = {
    "dense-result.zarr": lambda: oc.cholesky(oc.add_diagonal(VALUES.T @ oc.asarray(VALUES), 1)),
    "sparse-result.zarr": lambda: oc.asarray(sp.csr_array(VALUES)) * 2,
    "quantized-result.zarr": lambda: oc.quantize(VALUES) * oc.quantize(VALUES[0], 0, 4),
}


@pytest.fixture(scope="module")
def recorded():
    return json.loads((RELEASED / "identities.json").read_text())


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Enters a copy of the sample files, with the times that they had when they were recorded."""
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    for path in folder.rglob("*"):
        os.utime(path, ns=(10**18, 10**18))
    monkeypatch.chdir(folder)
    return folder


def save_for_identity(tensor, path):
    oc.save(tensor, path)
    notes = json.loads((path / "zarr.json").read_text())["attributes"]["outcore"]["notes"]
    return json.loads(json.dumps(notes["job"]["identity"]).replace(os.getcwd(), "."))


def build(name):
    return CASES[name].op(*map(oc.asarray, CASES[name].inputs(np.random.default_rng(0), 24)))


def test_every_recorded_case_still_exists(recorded):
    assert set(recorded["cases"]) <= set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_an_op_keeps_its_identity(name, recorded, tmp_path):
    if name not in recorded["cases"]:
        pytest.skip("the op is newer than the record")
    identity, expected = save_for_identity(build(name), tmp_path / "out"), recorded["cases"][name]
    assert set(identity) == {"graph", "inputs", "functions"}
    assert (identity["graph"] == expected["graph"]) == (name not in UNSOUND)
    if (sys.version_info[:2], np.__version__) == RECORDED_WITH:
        assert identity["functions"] == expected["functions"]


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_keeps_its_identity(name, recorded, files):
    assert save_for_identity(INPUTS[name]() * 2, files / "out") == recorded["inputs"][name]


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_job_is_still_done(name, files):
    oc.save(FINISHED[name](), name, report="report.json")
    assert {path.stat().st_mtime_ns for path in (files / name).rglob("*")} == {10**18}
    assert "was finished already" in (files / "report.json").read_text()
