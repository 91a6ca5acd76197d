"""Other programs' CSR is read in place, with the checks and the results of an import."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr

import outcore as oc
from outcore.scheduling import analyses
from outcore.storage.formats import csr_rows

SMALL = {"memory": "24MiB", "threads": 1}  # The matrices are too large to be loaded within this.
SHAPE = 4000, 900


def draw(seed, dtype="float32", is_tidy=True):
    """Return the three vectors of a matrix with a run of empty rows."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 160, SHAPE[0]) * (abs(np.arange(SHAPE[0]) - 1000) > 300)
    offsets = np.append(0, lengths.cumsum())
    indices = rng.integers(0, SHAPE[1], offsets[-1])
    matrix = sp.csr_array(((rng.random(offsets[-1]) * 9).astype(dtype), indices, offsets), SHAPE)
    if is_tidy:
        matrix.sum_duplicates()
    return {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}


def write(path, vectors):
    if path.suffix == ".npz":
        np.savez(path, format="csr", shape=SHAPE, **vectors)
    elif path.suffix == ".zarr":
        group = zarr.create_group(path, attributes={"encoding-type": "csr_matrix", "shape": SHAPE})
        for name, vector in vectors.items():
            group.create_array(name, data=vector, chunks=(2000,))
    else:
        with h5py.File(path, "w") as file:
            group = file.create_group("X")
            group.attrs.update({"encoding-type": "csr_matrix", "shape": SHAPE})
            for name, vector in vectors.items():
                group.create_dataset(name, data=vector, chunks=(1000,), compression="gzip")
    return oc.open(path)


def as_matrix(vectors):
    return sp.csr_array((vectors["data"], vectors["indices"], vectors["indptr"]), SHAPE)


@pytest.fixture
def imports(monkeypatch):
    calls, real = [], analyses.import_entries
    monkeypatch.setattr(analyses, "import_entries", lambda *a: calls.append(a) or real(*a))
    return calls


@pytest.mark.parametrize("name", ["x.h5ad", "x.zarr", "x.npz"])
def test_a_pass_reads_the_file_once(name, tmp_path, imports):
    x, matrix = write(tmp_path / name, vectors := draw(0)), as_matrix(vectors)
    plan, size = oc.plan(x.sum(0), **SMALL), sum(each.nbytes for each in vectors.values())
    assert 0.99 * size < plan.bytes_read < 1.3 * size
    np.testing.assert_allclose(x.sum(0).compute(**SMALL), matrix.sum(0), rtol=1e-5)
    assert (x[17:3001:2, 5:700].to_scipy(**SMALL) != matrix[17:3001:2, 5:700]).nnz == 0
    assert not imports


def test_workers_read_what_save_returns_in_place(tmp_path, imports, client):
    matrix = as_matrix(draw(1))
    large = sp.vstack([matrix] * 8, format="csr")
    cells = pd.DataFrame(index=np.arange(large.shape[0]).astype(str))
    x = oc.save(large, tmp_path / "cells.zarr", obs=cells)
    np.testing.assert_allclose(x.max(1).compute(client=client), large.max(1).toarray())
    assert not imports


@pytest.mark.parametrize(("dtype", "width"), [("float32", "<i4"), ("int16", ">u8")])
def test_unsorted_and_repeated_indices_give_the_bits_of_an_import(dtype, width, tmp_path, imports):
    vectors = draw(2, dtype, is_tidy=False)
    x = write(tmp_path / "x.npz", vectors | {"indices": vectors["indices"].astype(width)})
    found, loaded = x.to_scipy(**SMALL), x.to_scipy(memory="1GiB", threads=1)
    assert not imports
    assert found.nnz < len(vectors["data"])
    for name in vectors:
        np.testing.assert_array_equal(getattr(found, name), getattr(loaded, name))


@pytest.mark.parametrize(
    ("name", "at", "value", "message"),
    [
        ("indices", 200_000, 900, "element 200000 of .* is 900, outside 0 to 899"),
        ("indices", 5, -1, "element 5 of .* is -1"),
        ("indptr", 0, 1, "must start at 0"),
        ("indptr", 3000, 7, "decreases at element 3000"),
        ("indptr", -1, 10**7, "outside 0 to"),
    ],
)
def test_every_index_is_checked(name, at, value, message, tmp_path, imports):
    vectors = draw(3)
    vectors[name][at] = value
    with pytest.raises(oc.OutcoreError, match=message):
        write(tmp_path / "x.h5ad", vectors).sum().compute(**SMALL)
    assert not imports


def test_duplicates_that_overflow_are_refused(tmp_path):
    vectors = draw(4, "int8")
    first = vectors["indptr"][2000]
    vectors["data"][first : first + 2], vectors["indices"][first : first + 2] = 100, 3
    with pytest.raises(oc.OutcoreError, match=r"entries at \[2000, 3\] .* overflow int8"):
        write(tmp_path / "x.npz", vectors).sum().compute(**SMALL)


def test_a_damaged_value_fails_the_checksum(tmp_path):
    write(path := tmp_path / "x.npz", draw(5))
    content = bytearray(path.read_bytes())
    content[100_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(oc.OutcoreError, match="CRC"):
        oc.open(path)[:1000].sum().compute(**SMALL)


def test_a_file_that_would_be_read_often_is_imported(tmp_path, imports):
    x, matrix = write(tmp_path / "x.h5ad", vectors := draw(6)), as_matrix(vectors)
    parts = [x[:, first : first + 100].sum(1) for first in range(0, 900, 100)]
    np.testing.assert_allclose(sum(oc.compute(*parts, **SMALL)), matrix.sum(1), rtol=1e-5)
    assert len(imports) == 1


def test_repeated_products_decode_the_file_once(tmp_path, monkeypatch):
    x, matrix = write(tmp_path / "x.h5ad", vectors := draw(7)), as_matrix(vectors)
    vector = np.ones(SHAPE[1], "float32")
    multiply = oc.compile(lambda v: x @ v, vector, **SMALL)
    multiply(vector)
    monkeypatch.setattr(csr_rows.CsrRows, "read", None)
    np.testing.assert_allclose(multiply(vector), matrix @ vector, rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_bands_do_not_depend_on_how_the_offsets_are_read(seed, tmp_path, monkeypatch):
    vectors, most = draw(seed), 10 ** (1 + seed)
    matrix = write(tmp_path / "x.npz", vectors)._node.data
    monkeypatch.setattr(csr_rows, "_ROWS_AT_ONCE", 7 ** (seed % 3))
    bands = csr_rows.cut_bands(matrix, most)
    starts = csr_rows.balanced_starts(vectors["indptr"], most, 2**20)
    assert tuple(bands["rows"]) == starts
    np.testing.assert_array_equal(bands["offsets"], vectors["indptr"][list(starts)])
