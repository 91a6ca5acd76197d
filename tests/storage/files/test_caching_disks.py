"""What NFS does to its clients, and a disk with no locks, injected into a local disk."""

import errno
import fcntl
import os
import threading
from unittest.mock import Mock

import numpy as np
import pytest
from faults import chunks, interrupted_save, job_folder, matrix, watched_save

import outcore as oc
from outcore.scheduling.jobs.upkeep import clean
from outcore.storage.files import shared_disk
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.locate import locate
from outcore.storage.tiles import flat


def test_a_failed_lookup_is_cached_until_its_folder_is_opened(tmp_path, monkeypatch):
    missing, hits, ranges, scandir = set(), [], LocalLocation.ranges, os.scandir

    def open_through_the_cache(location):
        if location.path in missing and os.path.exists(location.path):
            hits.append(location)
            raise FileNotFoundError(errno.ENOENT, "cached")
        if "/c" in location.path and not os.path.exists(location.path):
            missing.add(location.path)
        return ranges(location)

    def open_folder(path):
        missing.difference_update([each for each in list(missing) if os.path.dirname(each) == path])
        return scandir(path)

    monkeypatch.setattr(LocalLocation, "ranges", open_through_the_cache)
    monkeypatch.setattr(os, "scandir", open_folder)
    factor = oc.cholesky(matrix())
    result = oc.save(factor / factor.max(), tmp_path / "a.zarr", max_tile=16).compute()
    expected = np.linalg.cholesky(matrix())
    np.testing.assert_allclose(result, expected / expected.max(), atol=1e-14)
    assert hits


def test_a_discarded_tile_that_still_seems_to_exist_is_made_again(tmp_path, gate, monkeypatch):
    tensor, out = gate.over(oc.asarray(matrix())), tmp_path / "a.zarr"
    interrupted_save(tensor, gate, out)
    (damaged := chunks(job_folder(out))[-1]).write_bytes(b"")
    lexists = os.path.lexists
    monkeypatch.setattr(os.path, "lexists", lambda path: path == str(damaged) or lexists(path))
    np.testing.assert_array_equal(oc.save(tensor, out).compute(), matrix())


def test_only_one_host_writes_the_pages_of_a_flat_file(tmp_path, monkeypatch):
    driver, write = threading.get_ident(), flat.FlatTiles._write_pieces

    def write_whole_pages(tiles, coord, pieces):
        if threading.get_ident() != driver:  # This host's stale page is zero around the tile.
            with open(tiles.file.path, "r+b") as file:
                file.seek(next(tiles._runs(coord)).start // 4096 * 4096)
                file.write(bytes(4096))
        write(tiles, coord, pieces)

    monkeypatch.setattr("outcore.scheduling.running.threads._THREADS_FROM_SECONDS", -1)
    monkeypatch.setattr(flat, "name_cache", lambda location: threading.get_ident())
    monkeypatch.setattr(flat.FlatTiles, "_write_pieces", write_whole_pages)
    tensor, out = oc.asarray(matrix()) + 0, tmp_path / "a.npy"
    with monkeypatch.context() as patch:
        patch.setattr(flat.FlatTiles, "assemble", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            oc.save(tensor, out, max_tile=16)
    marker = next(job_folder(out).rglob("*.crc"))
    marker.write_bytes(marker.read_bytes()[:-1] + b"?")
    assert watched_save(tensor, out).tiles_computed == 1
    np.testing.assert_array_equal(np.load(out), matrix())


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_with_no_locks_a_killed_job_locks_nobody_out(number, tmp_path, gate, monkeypatch):
    def flock(file, operation):
        if number == errno.ENOSYS or operation != fcntl.LOCK_UN:
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    tensor = gate.over(oc.asarray(matrix()))
    for name in ("resumed.zarr", "cleaned.zarr"):
        interrupted_save(tensor, gate, tmp_path / name)
        (job_folder(tmp_path / name) / "outcore.lock").write_text("1\nanother-host\n")
    assert watched_save(tensor, tmp_path / "resumed.zarr").tiles_resumed >= 3
    assert [each.outcome for each in clean(locate(tmp_path), None, False)] == ["removed"]
    assert os.listdir(tmp_path) == ["resumed.zarr"]


def test_a_lock_that_is_removed_while_open_leaves_no_folder(tmp_path, monkeypatch):
    hidden, remove = tmp_path / "a.zarr.outcore-job" / ".nfs00000001", LocalLocation.remove

    def hide(location):
        os.rename(location.path, hidden) if location.name == "outcore.lock" else remove(location)

    def lock(location):
        unlock = shared_disk.lock_file(location.path)
        return lambda: (unlock(), hidden.unlink())

    monkeypatch.setattr(LocalLocation, "remove", hide)
    monkeypatch.setattr(LocalLocation, "lock", lock)
    oc.save(matrix(), tmp_path / "a.zarr")
    assert os.listdir(tmp_path) == ["a.zarr"]


def test_a_system_without_vectored_calls_reads_and_writes_the_same(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", values := matrix(600))
    for name in ("preadv", "writev", "posix_fadvise", "posix_fallocate", "getxattr", "setxattr"):
        monkeypatch.delattr(os, name, raising=False)
    stored = oc.save(oc.open(tmp_path / "a.npy")[:, 7:], tmp_path / "b.zarr", max_tile=400)
    np.testing.assert_array_equal(stored.compute(), values[:, 7:])
