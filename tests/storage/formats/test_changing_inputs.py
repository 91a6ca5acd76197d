"""outcore reads what NumPy or h5py would, notices a change, or refuses."""

import os
import subprocess
import sys
import tempfile
import zipfile

import fsspec
import h5py
import numpy as np
import pytest
import zarr

import outcore as oc
from outcore.base import errors
from outcore.base.regions import index
from outcore.storage.files.locate import locate
from outcore.storage.formats.flat import open_memmap
from outcore.storage.formats.registry import open_data


def save_double(tensor):
    return oc.save(tensor * 2, "out.zarr", overwrite=True).compute()[0]


def write_part(value, path="part.h5"):
    with h5py.File(path, "w") as file:
        file["d"] = np.full(3, value)


def write_virtual(path, source, key="d"):
    with h5py.File(path, "w") as file:
        layout = h5py.VirtualLayout((3,), "f8")
        layout[:] = h5py.VirtualSource(source, key, (3,))
        file.create_virtual_dataset("d", layout)


@pytest.mark.parametrize("folder", [".", "/dev/shm"])
@pytest.mark.parametrize("how", ["map", "name"])
def test_a_write_to_a_dirty_page_is_noticed(folder, how):
    if not os.path.isdir(folder):
        pytest.skip("there is no file system in memory")
    with tempfile.TemporaryDirectory(dir=folder) as inside:
        mapped = np.lib.format.open_memmap(f"{inside}/a.npy", "w+", "f8", (2000,))
        for value in (1.0, 5.0):
            mapped[:] = value
            tensor = oc.asarray(mapped) if how == "map" else oc.open(f"{inside}/a.npy")
            assert save_double(tensor) == 2 * value


def test_a_writable_map_may_change_between_runs_but_not_during_one():
    mapped = np.memmap("a.bin", "f8", "w+", shape=2000)
    tensor = oc.asarray(mapped)
    for value in (1.0, 5.0):
        mapped[:] = value
        assert tensor.sum().item() == 2000 * value
    with pytest.raises(oc.InputChangedError):
        oc.map_blocks(lambda block: mapped.fill(7) or block, tensor).compute()


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_map_of_a_replaced_or_deleted_file_keeps_its_values(mode):
    np.save("a.npy", np.arange(4.0))
    mapped = np.load("a.npy", mmap_mode=mode)
    np.save("new.npy", np.arange(4.0) + 100)
    os.replace("new.npy", "a.npy")
    other = np.load("a.npy", mmap_mode=mode)
    assert (oc.asarray(other) - mapped).compute().tolist() == [100] * 4
    os.remove("a.npy")
    assert oc.asarray(mapped).compute().tolist() == [0, 1, 2, 3]


def test_a_file_cut_short_never_kills_the_process():
    code = """if True:
        import os, numpy as np, pytest, outcore as oc
        def cut(block):
            os.truncate("a.npy", 128)
            return block + 1
        for mode in None, "r", "r+", "c":
            np.save("a.npy", np.ones(50_000))
            mapped = mode and np.load("a.npy", mmap_mode=mode)
            tensor = oc.asarray(mapped) if mode else oc.open("a.npy")
            if mode == "c":
                cut(0)
            with pytest.raises(oc.InputChangedError, match="a.npy"):
                oc.map_blocks(cut, tensor, dtype="f8").sum().compute()
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def write_text(path, value):
    with open(path, "w") as file:
        file.write(f"%%MatrixMarket matrix array real general\n1 1\n{value}\n")


WRITERS = {
    "npy": lambda path, value: np.save(path, np.full(3, value)),
    "npz": lambda path, value: np.savez(path, np.full(3, value)),
    "h5": lambda path, value: write_part(value, path),
    "mtx": write_text,
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("how", ["renamed", "rewritten", "relinked"])
def test_another_file_with_the_same_size_and_time_is_noticed(suffix, how):
    old, new, link = (f"{name}.{suffix}" for name in ("old", "new", "link"))
    for path, value in (old, 1.0), (new, 5.0):
        WRITERS[suffix](path, value)
        os.utime(path, (1, 1))
    os.symlink(old, link)
    tensor = oc.open(link)
    os.chmod(old, 0o600)
    assert tensor.max().item() == 1
    if how == "renamed":
        os.replace(new, old)
    elif how == "rewritten":
        WRITERS[suffix](old, 5.0)
        os.utime(old, (1, 1))
    else:
        os.remove(link)
        os.symlink(new, link)
    with pytest.raises(oc.InputChangedError, match="link"):
        tensor.max().compute()
    assert oc.open(link).max().item() == 5


@pytest.mark.parametrize("kind", ["virtual", "nested", "link", "storage"])
def test_hdf5_values_in_other_files(kind):
    part = "part.bin" if kind == "storage" else "part.h5"
    write_virtual("inner.h5", part)
    with h5py.File("all.h5", "w") as file:
        if kind == "link":
            file["d"] = h5py.ExternalLink(part, "d")
        elif kind == "storage":
            file.create_dataset("d", (3,), "f8", external=[(part, 0, 24)])
    if kind in ("virtual", "nested"):
        write_virtual("all.h5", "inner.h5" if kind == "nested" else part)
    for value in (1.0, 5.0):
        np.full(3, value).tofile(part) if kind == "storage" else write_part(value)
        tensor = oc.open("all.h5", key="d")
        assert save_double(tensor) == 2 * value
    with fsspec.open("memory://parts/all.h5", "wb") as remote, open("all.h5", "rb") as local:
        remote.write(local.read())
    with pytest.raises(oc.OutcoreError, match=r"another file|is a link"):
        oc.open("memory://parts/all.h5", key="d")
    os.remove(part)
    with pytest.raises(oc.InputChangedError, match=part):
        tensor.compute()
    with pytest.raises(errors.MissingFileError, match=part):
        oc.open("all.h5", key="d")


def test_a_virtual_dataset_of_nothing_or_of_itself_is_refused():
    write_part(1.0)
    for source, key, message in ("part.h5", "e", "no such dataset"), (".", "d", "itself"):
        write_virtual("all.h5", source, key)
        with pytest.raises(errors.FormatError, match=message):
            oc.open("all.h5")


def test_changing_the_working_folder():
    os.mkdir("elsewhere")
    np.save("a.npy", np.ones(3))
    np.save("elsewhere/a.npy", np.zeros(3))
    write_part(1.0)
    write_virtual("beside.h5", "part.h5")
    os.mkdir("deep")
    write_virtual("deep/apart.h5", "part.h5")  # HDF5 finds this source in the working folder.
    mapped, *opened = np.load("a.npy", mmap_mode="r"), oc.open("a.npy"), oc.open("beside.h5")
    apart = oc.open("deep/apart.h5")
    assert apart.sum().item() == 3
    os.chdir("elsewhere")
    assert [oc.asarray(each).sum().item() for each in (mapped, *opened)] == [3, 3, 3]
    with pytest.raises(oc.InputChangedError, match="relative name"):
        apart.compute()


def test_an_hdf5_file_that_is_being_written_is_untracked():
    write_part(1.0)
    assert open_data(locate("part.h5")).untracked is None
    with h5py.File("part.h5", "r+"):
        assert "open for writing" in open_data(locate("part.h5")).untracked


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_remote_file_with_no_version_is_untracked(suffix, monkeypatch):
    WRITERS[suffix](f"a.{suffix}", 1.0)
    fsspec.filesystem("memory").put_file(f"a.{suffix}", f"/untrackeded/a.{suffix}")
    location = locate(f"memory://untrackeded/a.{suffix}")
    assert open_data(location).untracked is None
    unversioned = location.stat()._replace(version="")
    monkeypatch.setattr(type(location), "stat", lambda _: unversioned)
    assert "no ETag" in open_data(location).untracked


def test_zarr_chunks_behind_links():
    array = zarr.create_array("a.zarr", data=np.ones(3))
    os.rename("a.zarr/c", "chunks")
    os.symlink("../chunks", "a.zarr/c")
    for value in (1.0, 5.0):
        array[:] = value
        assert save_double(oc.open("a.zarr")) == 2 * value
    os.rename("chunks", "gone")
    with pytest.raises(errors.MissingFileError, match="chunks"):
        oc.open("a.zarr").compute()


@pytest.mark.parametrize("name", ["a.npz", "a.zarr.zip"])
def test_a_zip_members_checksum_is_verified_once(name, monkeypatch):
    values = np.ones(300_000)
    if name == "a.npz":
        np.savez(name, values)
    else:
        with zarr.storage.ZipStore(name, mode="w") as store:
            zarr.create_array(
                store, data=values, chunks=(30_000,), shards=(300_000,), compressors=None
            )
    checked, crc32 = [], zipfile.crc32
    monkeypatch.setattr(zipfile, "crc32", lambda b, *a: checked.append(len(b)) or crc32(b, *a))
    assert oc.open(name).sum().compute(max_tile=30_000, threads=2) == 300_000
    assert values.nbytes <= sum(checked) < 1.1 * values.nbytes
    with open(name, "r+b") as file:
        file.seek(file.read().index(values[:9].tobytes()) + 800_007)
        file.write(b"\xbf")
    with pytest.raises(errors.FormatError, match=r"CRC|checksum"):
        oc.open(name).sum().compute(max_tile=30_000, threads=2)


@pytest.mark.parametrize("seed", range(4))
def test_any_region_of_any_view_reads_as_in_numpy(seed):
    random = np.random.default_rng(seed)
    shape = [(3, 40, 3000), (2, 9000, 7), (90_000,), (4, 5, 6, 2100)][seed]
    np.save("a.npy", random.random(shape).astype(">f8" if seed == 1 else "<f8"))
    mapped = np.load("a.npy", mmap_mode="r")
    for _ in range(60):
        view = mapped[tuple(slice(None, None, random.choice([1, 1, 1, -1, 3])) for _ in shape)]
        if random.random() < 0.2:
            view = np.lib.stride_tricks.sliding_window_view(view, 2, -1)
        if random.random() < 0.2:
            view = np.broadcast_to(view, (2, *view.shape))
        view = view.transpose(random.permutation(view.ndim)) if random.random() < 0.4 else view
        ends = [
            sorted(random.integers(n, size=2)) if random.random() < 0.5 else (0, n - 1)
            for n in view.shape
        ]
        region = tuple(range(int(low), int(high) + 1) for low, high in ends)
        expected, source = view[index(region)], open_memmap(view)
        padded = np.zeros([n + 1 for n in expected.shape], order=random.choice(["C", "F"]))
        source.prefetch(region)
        for out in None, padded[tuple(map(slice, expected.shape))]:
            assert np.array_equal(source.read(region, out), expected)
        assert np.count_nonzero(padded) == expected.size


@pytest.mark.parametrize("order", "CF")
def test_regions_of_a_remote_npy(order):
    values = np.arange(6 * 10**5, dtype="f8").reshape((6, -1), order=order)
    with fsspec.open("memory://regions/a.npy", "wb") as file:
        np.save(file, values)
    source = open_data(locate("memory://regions/a.npy"))
    for columns in range(7, 20), range(5, 20_000), range(10**5):
        assert np.array_equal(source.read((range(1, 6), columns)), values[1:, columns])
    fsspec.filesystem("memory").rm("/regions/a.npy")


def test_reads_take_few_calls_and_skip_what_lies_far_between(monkeypatch):
    np.save("a.npy", np.ones((64, 8192)))
    source, sizes, preadv = open_data(locate("a.npy")), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *a: sizes.append(preadv(*a)) or sizes[-1])
    source.read((range(64), range(8192)))
    source.read((range(64), range(5, 6)))
    assert sizes == [64 * 8192 * 8] + [8] * 64
