"""No password or signature reaches a message, a view, a report, a log or a store."""

import logging
import os
import pickle
import traceback
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import xarray as xr
from click.testing import CliRunner
from web_server import IgnoresRanges, serve_folder

import outcore as oc
from outcore.base.redaction import without_secrets
from outcore.cli import main

pytest.importorskip("aiohttp")
SECRET = "hunter2"


def sign(url):
    return f"{url.replace('://', f'://me:{SECRET}@')}?to=a@b&sig={SECRET}"


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", -np.eye(3))
    scipy.io.mmwrite("a.mtx", np.eye(3))
    Path("a.csv").write_text("x,y\n1,2\n")
    for name in ("bad.npy", "bad.nc", "bad.h5", "bad.npz", "bad.parquet", "bad.safetensors"):
        Path(name).write_bytes(b"not what its name says")
    for path in Path().iterdir():
        os.utime(path, (0, 0))
    with serve_folder(tmp_path) as url:
        yield lambda name: sign(f"{url}/{name}")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("'http://me:pw@h/a.npy?sig=x' is; bad", "'http://h/a.npy' is; bad"),
        ("(see https://token@h:80/a@b?x=(y)z), why?", "(see https://h:80/a@b), why?"),
        ("sftp://me:p/w?@h/a: no", "sftp://h/a: no"),
        ("sftp://me:p@w@h/a", "sftp://h/a"),
        ("/home/http:/me:pw@h/a?sig=x", "/home/http:/h/a"),
        ("zip://a::ftp://me:pw@h/a.zip", "zip://a::ftp://h/a.zip"),
        ("abfss://box@account/a", "abfss://box@account/a"),
        ("http://h:80/a@b or C:/me@home/a?", "http://h:80/a@b or C:/me@home/a?"),
    ],
)
def test_logins_and_queries_are_left_out(text, shown):
    assert without_secrets(text) == shown


def test_no_error_or_its_causes_hold_a_secret(url, tmp_path):
    with serve_folder(tmp_path, IgnoresRanges) as plain:
        calls = [
            lambda: oc.cholesky(url("a.npy")),
            lambda: oc.cholesky([url("a.npy")]),
            lambda: oc.immutable_const(url("a.npy"), "f8", 3, package=url("a.npy")),
            lambda: oc.open(Path(url("a.npy"))),
            lambda: oc.open([[url("a.npy")]]),
            lambda: oc.open(url("a.npy"), url("key")),
            lambda: oc.open(url("a.csv"), "z"),
            lambda: oc.open(url("*.nc")),
            lambda: oc.open(url("missing.zarr")),
            lambda: oc.open(sign("nothing://host/a.npy")),
            lambda: oc.open(f"sftp://me:{SECRET}/x@127.0.0.1/a.npy"),
            lambda: oc.open(sign(f"{plain}/a.npy")).compute(),
            lambda: oc.save(np.ones(2), url("out.zarr")),
            lambda: oc.save(np.ones(2), url("out.npy")),
            lambda: oc.eye(2).compute(client=url("")),
            *(lambda path=path: oc.open(url(path.name), "x") for path in Path().glob("bad.*")),
        ]
        for call in calls:
            with pytest.raises(oc.OutcoreError) as caught:
                call()
            error = caught.value
            shown = [*traceback.format_exception(error), repr(pickle.loads(pickle.dumps(error)))]
            assert SECRET not in "".join(shown)


@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_no_view_file_or_log_holds_a_secret(on_cluster, url, request, caplog, capfd):
    caplog.set_level(logging.INFO)
    client = on_cluster and request.getfixturevalue("client")
    xr.DataArray([1.0, 2, 3], dims="x", name="t").to_zarr("x.zarr", consolidated=False)
    tensor = oc.open(url("a.npy")) * oc.open(url("a.mtx")) * oc.open(url("x.zarr"), "t")
    views = [oc.open(url("a.npy")), tensor, oc.plan(tensor)]
    shown = [text for each in views for text in (repr(each), each._repr_html_())]
    shown += map(repr, [*tensor.to_dask().dask, tensor._node])
    oc.save(tensor, "done.zarr", report="done.json", progress=True, client=client)
    with pytest.raises(np.linalg.LinAlgError):
        oc.save(oc.cholesky(tensor), "failed.zarr", report="failed.json", client=client)
    key = url("b")
    failing = oc.map_blocks(lambda _: {}[key], tensor, dtype=float)
    with pytest.raises(KeyError):
        oc.save(failing, "stopped.zarr", report="stopped.json", client=False)
    shown += [CliRunner().invoke(main, ["status", "stopped.zarr", "--json"]).output]
    if client:
        shown += map(repr, [client.get_worker_logs(), client.get_scheduler_logs()])
    assert SECRET not in "".join([*shown, caplog.text, *capfd.readouterr()])
    assert not [f for f in Path().rglob("*") if f.is_file() and SECRET.encode() in f.read_bytes()]


def test_the_command_prints_no_secret(url):
    for arguments in [
        ["info", url("a.npy")],
        ["info", url("a.npy"), "--json"],
        ["info", url("a.npy"), url("extra.npy")],
        ["cholesky", url("a.npy"), "-o", "out.zarr", "--dry-run"],
        ["cholesky", url("a.npy"), "-o", url("out.zarr"), "--report", "r.json"],
        ["cholesky", url("a.npy"), "-o", "out.zarr", "--memory", url("a.npy")],
        ["status", url("out.zarr")],
        ["verify", url("a.npy")],
    ]:
        output = CliRunner().invoke(main, arguments).output
        assert output
        assert SECRET not in output
    assert SECRET not in Path("r.json").read_text()
