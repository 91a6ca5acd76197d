"""What servers send is checked, and their files are known by an ETag or a time."""

import functools
import json
import os

import fsspec
import numpy as np
import pytest
import scipy.io
from fsspec.implementations.memory import MemoryFileSystem
from web_server import HonoursRanges, IgnoresRanges, serve_folder

import outcore as oc
from outcore.scheduling.jobs.save import Saving
from outcore.storage.files.locate import locate

pytest.importorskip("aiohttp")
VALUES = np.arange(1000.0)


@pytest.fixture
def serve(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    (tmp_path / "digits").write_bytes(b"0123456789")
    for name in ("a.npy", "digits"):  # Opening a file of this very second would wait.
        os.utime(tmp_path / name, (0, 0))
    return functools.partial(serve_folder, tmp_path)


def read(url, offset, length):
    with locate(url).ranges() as file:
        return file.read(offset, length).tobytes()


def test_ranges_are_read_as_from_a_file(serve, tmp_path):
    with serve(HonoursRanges) as url:
        np.testing.assert_array_equal(oc.open(f"{url}/a.npy")[5:].compute(), VALUES[5:])
        for span in [(0, 10), (2, 3), (2, 10), (10, 4), (-3, 3), (-20, 20), (0, 0), (4, 0)]:
            assert read(f"{url}/digits", *span) == read(tmp_path / "digits", *span)


def test_a_server_that_ignores_ranges_is_refused(serve):
    with serve(IgnoresRanges) as url:
        with pytest.raises(
            oc.OutcoreError, match=r"^the server.*a\.npy ignores requests for a range.*download"
        ):
            oc.open(f"{url}/a.npy").compute()
        for span in [(0, 3), (2, 10), (-3, 3)]:  # The whole file has the length of the second.
            with pytest.raises(oc.OutcoreError, match="ignores requests for a range"):
                read(f"{url}/digits", *span)


def test_a_file_that_is_read_whole_needs_no_ranges(serve, tmp_path):
    scipy.io.mmwrite(tmp_path / "a.mtx", VALUES[:6].reshape(2, 3))
    with serve(IgnoresRanges) as url:
        np.testing.assert_array_equal(oc.open(f"{url}/a.mtx").compute().ravel(), VALUES[:6])


def test_a_shifted_or_short_reply_is_an_error(serve):
    with serve(HonoursRanges, shift=1) as url, pytest.raises(oc.OutcoreError, match="range"):
        read(f"{url}/digits", 2, 3)
    with serve(HonoursRanges, missing=1) as url, pytest.raises(OSError, match="sent 2 bytes"):
        read(f"{url}/digits", 2, 3)


def test_a_long_reply_from_any_backend_is_an_error(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *_, **__: b"0123456789")
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *_: {"size": 10})
    with pytest.raises(OSError, match="sent 10 bytes for a range of 3"):
        read("memory://digits", 2, 3)


def test_a_file_with_no_etag_is_known_by_its_time(serve, tmp_path):
    with serve(HonoursRanges) as url:
        for factor in (1, 2):
            np.save(tmp_path / "a.npy", VALUES * factor)
            os.utime(tmp_path / "a.npy", (factor * 10**8,) * 2)
            saved = oc.save(oc.open(f"{url}/a.npy") + 1, tmp_path / "out.zarr", overwrite=True)
            np.testing.assert_array_equal(saved.compute(), VALUES * factor + 1)


@pytest.mark.parametrize(
    ("facts", "version"),
    [
        ({"modify": "20260101120000"}, "20260101120000"),
        ({"modificationTime": 1320171722771, "accessTime": 5}, "1320171722771"),
        ({"ETag": '"abc"', "Last-Modified": "today"}, "abc"),
        ({"etag": None}, ""),
    ],
    ids=["FTP", "WebHDFS", "an ETag comes first", "neither"],
)
def test_each_backends_version_is_found(facts, version, monkeypatch):
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "info", lambda *_: {"size": 3} | facts)
    assert locate("memory://a").stat() == (3, version)


class Fails(HonoursRanges):
    """Answers with the status in `failing`, for as long as that list holds one."""

    def do_HEAD(self):
        return self.send_error(*self.failing) if self.failing else super().do_HEAD()

    def do_GET(self):
        return self.send_error(*self.failing) if self.failing else super().do_GET()


@pytest.mark.parametrize(
    ("status", "message"),
    [(403, "denies access"), (404, "does not exist"), (429, "HTTP 429"), (503, "HTTP 503")],
)
def test_only_a_404_means_missing(status, message, serve):
    with serve(Fails, failing=[status]) as url, pytest.raises(oc.OutcoreError, match=message):
        oc.open(f"{url}/a.npy")


def test_a_503_at_the_last_check_of_the_inputs_costs_no_tile(serve, tmp_path, monkeypatch):
    failing, check = [], Saving._check_inputs

    def check_during_an_outage(saving):
        failing.append(503)
        check(saving)

    with serve(Fails, failing=failing) as url:
        tensor, options = oc.open(f"{url}/a.npy") + 1, {"max_tile": 250, "report": tmp_path / "r"}
        with monkeypatch.context() as patch:
            patch.setattr(Saving, "_check_inputs", check_during_an_outage)
            with pytest.raises(oc.JobStoppedError, match=r"HTTP 503.*resume"):
                oc.save(tensor, tmp_path / "out.zarr", **options)
        failing.clear()
        assert oc.save(tensor, tmp_path / "out.zarr", **options).sum().item() == (VALUES + 1).sum()
    assert json.loads((tmp_path / "r").read_text())["tiles"] == {"computed": 0, "resumed": 4}


def test_old_chunks_that_cannot_be_deleted_stop_the_save(monkeypatch):
    url, remove = "memory://kept/out.zarr", MemoryFileSystem.rm
    oc.save(np.ones((4, 4)), url, max_tile=2)

    def ignore_the_output(fs, path, **options):
        return remove(fs, path, **options) if "outcore-job" in path else None

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "rm", ignore_the_output)
        with pytest.raises(oc.JobStoppedError, match="could not be deleted"):
            oc.save(oc.cholesky(np.eye(4)), url, overwrite=True, max_tile=2)
    assert oc.open(url).sum().item() == 16
    assert oc.save(oc.cholesky(np.eye(4)), url, overwrite=True, max_tile=2).sum().item() == 4
    locate("memory://kept").remove()
