"""Queries, patterns, throttling and coarse times, and Zarr on a server that lists nothing."""

import os
import time
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
from web_server import HonoursRanges, serve_folder

import outcore as oc
from helpers import dense
from outcore.storage.files.locate import locate

pytest.importorskip("aiohttp")
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
SIGNATURE = "?sv=2024-01-01&sig=c2VjcmV0/"


def backdate_files():
    for path in Path().rglob("*"):
        os.utime(path, (0, 0))


class ChoosesByQuery(HonoursRanges):
    def translate_path(self, path):
        return super().translate_path(path.replace("?id=", ""))


class Bucket(HonoursRanges):
    """Lists nothing, and refuses a request that lacks its `query`."""

    query, for_folders = "", 404

    def do_HEAD(self):
        return self._refuse() or super().do_HEAD()

    def do_GET(self):
        return self._refuse() or super().do_GET()

    def _refuse(self):
        status = self.for_folders * os.path.isdir(self.translate_path(self.path))
        if status := status if self.path.endswith(self.query) else 403:
            self.send_error(status)
        return status


def test_urls_that_differ_only_in_their_queries_are_two_inputs(tmp_path):
    for number in (1, 2):
        with open(f"get.mtx{number}", "wb") as file:
            scipy.io.mmwrite(file, sp.eye_array(2) * number)
    backdate_files()
    with serve_folder(tmp_path, ChoosesByQuery) as url:
        one, two = (oc.open(f"{url}/get.mtx?id={number}") for number in (1, 2))
        assert [one.sum().item(), two.sum().item(), (two - one).sum().item()] == [2, 4, 2]
        oc.save(one, "out.zarr")
        with pytest.raises(oc.OutputExistsError):
            oc.save(two, "out.zarr")


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("h/a?id=1&X-Amz-Date=1&X-Amz-Signature=a", "h/a?id=1&X-Amz-Date=2&X-Amz-Signature=b", 1),
        ("h/a?id=1&X-Amz-Signature=a", "h/a?id=2&X-Amz-Signature=a", 0),
        ("h/a?sv=2024-01-01&se=1&sig=a", "h/a?sv=2024-01-01&se=2&sig=b", 1),
        ("h/a?st=CA", "h/a?st=NY", 0),
        ("me:old@h/a", "me:new@h/a", 1),
        ("me@h/a", "you@h/a", 0),
    ],
)
def test_a_renewed_signature_or_password_is_the_same_input(first, second, is_same):
    hashes = {locate(f"https://{each}").hash_address() for each in (first, second)}
    assert len(hashes) == 2 - is_same


@pytest.mark.parametrize(("version", "query", "status"), [(2, "", 403), (3, SIGNATURE, 404)])
def test_xarrays_store_keeps_its_labels_where_nothing_is_listed(version, query, status, tmp_path):
    coords = {"x": [3, 1], "y": [0.5, 1.5], "name": ("x", [7, 8]), "depth": 5.0}
    array = xr.DataArray([[1.0, 2], [3, 4]], coords, ("x", "y"), "t")
    array.to_zarr("a.zarr", zarr_format=version)
    array.to_zarr("loose.zarr", zarr_format=version, consolidated=False)
    with serve_folder(tmp_path, Bucket, query=query, for_folders=status) as url:
        for name, key in [("a.zarr", None), ("a.zarr/t", None), ("loose.zarr/", "t")]:
            found = oc.open(f"{url}/{name}{query}", key).to_xarray()
            xr.testing.assert_identical(found.compute(), array)
        with pytest.raises(oc.OutcoreError, match=r"needs a key.*cannot be listed"):
            oc.open(f"{url}/loose.zarr{query}")


def test_a_store_opens_behind_a_signature(tmp_path):
    matrix = sp.random_array((6, 6), density=0.5, rng=0)
    oc.save(matrix, "a.zarr", max_tile=4)
    with serve_folder(tmp_path, Bucket, query=SIGNATURE) as url:
        found = oc.open(f"{url}/a.zarr{SIGNATURE}").compute()
        with pytest.raises(oc.OutcoreError, match="denies access"):
            oc.open(f"{url}/a.zarr?sig=expired")
    np.testing.assert_array_equal(dense(found), matrix.toarray())


class Throttles(HonoursRanges):
    """Refuses every request before the time `opens`, and counts those in `refused`."""

    def do_HEAD(self):
        return self._refuse() or super().do_HEAD()

    def do_GET(self):
        return self._refuse() or super().do_GET()

    def _refuse(self):
        if is_early := time.time() < self.opens:
            self.refused.append(self.path)
            self.send_response(429)
            self.send_header("Retry-After", self.retry_after)
            self.send_header("Content-Length", "0")
            self.end_headers()
        return is_early


def test_a_server_is_given_the_pause_that_it_asks_for(tmp_path):
    np.save("a.npy", [1, 2])
    backdate_files()
    settings = {"opens": time.time() + 1, "retry_after": "1", "refused": []}
    with serve_folder(tmp_path, Throttles, **settings) as url:
        assert oc.open(f"{url}/a.npy").sum().item() == 3
    assert len(settings["refused"]) <= 1


def test_a_long_pause_is_named_at_once(tmp_path):
    for retry_after in ("3600", formatdate(time.time() + 3600, usegmt=True)):
        settings = {"opens": time.time() + 3600, "retry_after": retry_after, "refused": []}
        with (
            serve_folder(tmp_path, Throttles, **settings) as url,
            pytest.raises(oc.JobStoppedError, match=r"pause of 3[56]\d\d seconds"),
        ):
            oc.open(f"{url}/a.npy")
        assert len(settings["refused"]) == 2


def test_a_file_that_is_rewritten_within_a_second_is_a_new_input(tmp_path):
    with serve_folder(tmp_path) as url:
        for number in (1, 2):
            scipy.io.mmwrite("a.mtx", sp.eye_array(2) * number)
            assert oc.open(f"{url}/a.mtx").sum().item() == 2 * number


def test_a_pattern_keeps_the_container_and_the_account(monkeypatch):
    adlfs = pytest.importorskip("adlfs")
    fs = type("Listing", (), {"glob": lambda _, path: [path.replace("*", n) for n in "ba"]})()
    monkeypatch.setattr(
        "fsspec.url_to_fs", lambda url, **_: (fs, adlfs.AzureBlobFileSystem._strip_protocol(url))
    )
    folder = "abfss://box@account.dfs.core.windows.net/t"
    found = locate(f"{folder}/*.parquet").list_matches()
    assert list(map(str, found)) == [f"{folder}/a.parquet", f"{folder}/b.parquet"]
