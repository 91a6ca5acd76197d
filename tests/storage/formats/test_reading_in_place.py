"""Reads that land straight in the caller's buffer are as right, and as checked, as the others."""

import os

import numpy as np
import pytest

import outcore as oc
from outcore.base.regions import Grid, index
from outcore.storage.files.locate import locate
from outcore.storage.formats.registry import open_data
from outcore.storage.tiles import metadata
from outcore.storage.tiles.layout import Layout

MATRIX = np.random.default_rng(0).normal(size=(512, 1024))
COLUMN_OF_SLABS = range(512), range(256, 512)


@pytest.fixture
def store(tmp_path):
    layout = Layout(Grid.regular(MATRIX.shape, MATRIX.shape), MATRIX.dtype, slab=(256, 256))
    made = metadata.new_store(locate(tmp_path / "store"), layout, "job")
    made.prepare()
    made.write((0, 0), MATRIX)
    return made


@pytest.fixture
def flat(tmp_path):
    np.save(tmp_path / "a.npy", MATRIX)
    return open_data(locate(tmp_path / "a.npy"), None)


@pytest.mark.parametrize("kind", ["store", "flat"])
def test_short_reads_are_carried_on(kind, request, monkeypatch):
    source, preadv = request.getfixturevalue(kind), os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, into, at: preadv(fd, [into[0][:1000]], at))
    np.testing.assert_array_equal(source.read(COLUMN_OF_SLABS), MATRIX[index(COLUMN_OF_SLABS)])


def test_a_flipped_bit_is_caught(store, tmp_path):
    with open(tmp_path / "store/c/0/0", "r+b") as file:
        file.seek(5 * store.slab_bytes + 1000)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    with pytest.raises(oc.IntegrityError, match="slab 5 fails its checksum"):
        store.read(COLUMN_OF_SLABS)


def test_a_file_cut_short_during_a_read_is_an_error(flat, tmp_path, monkeypatch):
    preadv = os.preadv

    def cutting(*arguments):
        os.truncate(tmp_path / "a.npy", 10**6)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", cutting)
    with pytest.raises(oc.InputChangedError, match=r"a\.npy"):
        flat.read(COLUMN_OF_SLABS)


@pytest.mark.parametrize("dtype", ["<f8", ">f8", "<c16"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("step", [1, 2, -1])
def test_long_rows_of_any_mapped_view(dtype, order, step, tmp_path):
    whole = np.asarray(np.stack([MATRIX, -MATRIX]), dtype, order)
    np.save(tmp_path / "a.npy", whole)
    mapped = oc.asarray(np.load(tmp_path / "a.npy", mmap_mode="r")[:, ::step])
    for key in (np.s_[1:, 3:200, 100:500], np.s_[:, 3:200, 100:500], np.s_[1, 7, 100:500]):
        np.testing.assert_array_equal(mapped[key].compute(), whole[:, ::step][key])
        np.testing.assert_array_equal((mapped[key].T * 2).compute(), whole[:, ::step][key].T * 2)


def test_a_deleted_file_is_reported_by_the_read_and_not_by_reading_ahead(flat, tmp_path):
    (tmp_path / "a.npy").unlink()
    flat.prefetch(COLUMN_OF_SLABS)
    with pytest.raises(oc.InputChangedError):
        flat.read(COLUMN_OF_SLABS)
