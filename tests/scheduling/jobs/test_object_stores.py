"""Inputs, scratch and outputs on a real S3 server."""

import itertools
import shutil
import traceback

import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from faults import (
    TIMEOUT,
    interrupted_save,
    matrix,
    pipeline,
    pipeline_value,
    watched_save,
)
from s3_server import BUCKET, ENVIRONMENT, KEY, SECRET, s3_server

import outcore as oc
from helpers import dense
from outcore.scheduling.jobs.upkeep import clean, verify
from outcore.storage.files.locate import locate
from outcore.storage.files.remote import RemoteLocation
from outcore.storage.tiles import metadata

s3fs = pytest.importorskip("s3fs")
pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not on PATH")
_numbers = itertools.count()


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        with s3_server(tmp_path_factory.mktemp("s3")) as options:
            yield options


class Folder:
    """One test's part of the bucket."""

    def __init__(self, options):
        self.url, self.options = f"s3://{BUCKET}/test-{next(_numbers)}", options
        self.fs = s3fs.S3FileSystem(use_listings_cache=False, **options)
        self.out, self.access = f"{self.url}/out.zarr", {"storage_options": options}

    def names(self):
        """The top-level names below which there are objects."""
        return sorted({name.split("/")[2] for name in self.fs.find(self.url)})

    def value(self):
        return dense(oc.open(self.out, **self.access).compute())

    def clean(self):
        return [each.outcome for each in clean(locate(self.url, self.options), self.options, False)]


@pytest.fixture
def s3(options):
    return Folder(options)


@pytest.mark.integration
def test_a_job_resumes_on_a_cluster_and_shows_its_credentials_nowhere(s3, source, gate, processes):
    processes.start_worker(env=ENVIRONMENT)
    processes.wait_for_workers(1)
    client = processes.client
    s3.fs.put_file(str(source), f"{s3.url}/a.npy")
    tensor = pipeline(oc.open(f"{s3.url}/a.npy", **s3.access), gate)
    options = s3.access | {"scratch": f"{s3.url}/scratch"}
    error = interrupted_save(tensor, gate, s3.out, **options)
    assert s3.names() == ["a.npy", "out.zarr.outcore-job", "scratch"]
    shown = [
        repr(tensor),
        *traceback.format_exception(error),
        *s3.fs.cat(s3.fs.find(s3.url)).values(),
    ]

    gate.hold(after=1)
    calls, run = len(gate.callers), oc.submit(tensor, s3.out, client=client, **options)
    gate.held()
    shown += client.run_on_scheduler(
        lambda dask_scheduler: [
            repr((task, task.run_spec, getattr(task.run_spec, "args", ())))
            for task in dask_scheduler.tasks.values()
        ]
    )
    gate.open()
    np.testing.assert_allclose(run.result(TIMEOUT).compute(), pipeline_value(matrix()), atol=1e-9)
    assert len(gate.callers) - calls == 9 - 3
    assert s3.names() == ["a.npy", "out.zarr"]
    assert watched_save(tensor, s3.out, **options) is None
    shown += [
        s3.fs.cat(f"{s3.out}/zarr.json"),
        client.get_worker_logs(),
        client.get_scheduler_logs(),
    ]
    assert KEY not in str(shown)
    assert SECRET not in str(shown)


@pytest.mark.parametrize(
    "values",
    [matrix(), sp.csr_array(np.triu(matrix())), np.array(2.0), np.arange(1_500_000.0)],
    ids=["dense", "sparse", "scalar", "in several parts"],
)
def test_a_store_is_written_and_read(values, s3):
    oc.save(values, s3.out, threads=1, **s3.access)
    np.testing.assert_array_equal(s3.value(), dense(values))


def test_zarr_python_reads_ours_and_we_read_its(s3):
    zarr.create_array(f"{s3.url}/in.zarr", data=matrix(), chunks=(24, 24), **s3.access)
    oc.save(oc.open(f"{s3.url}/in.zarr", **s3.access) + 1, s3.out, key="x", **s3.access)
    group = zarr.open_group(s3.out, mode="r", **s3.access)
    np.testing.assert_array_equal(group["x"][:], matrix() + 1)


def test_a_tile_larger_than_one_part_is_put_whole_or_not_at_all(s3):
    def parts(fail):
        yield from (bytes([number]) * 2**20 for number in range(11))
        if fail:
            raise RuntimeError

    folder = locate(s3.url, s3.options)
    with pytest.raises(RuntimeError):
        folder.put("a", parts(fail=True))
    assert s3.names() == []
    folder.put("a", parts(fail=False))
    assert (folder / "a").read_bytes() == b"".join(parts(fail=False))


@pytest.mark.parametrize("damage", ["deleted", "emptied", "flipped"])
def test_damage_is_named_and_repaired(damage, s3):
    oc.save(oc.asarray(matrix()) + 1, s3.out, max_tile=24, **s3.access)
    chunk, location = f"{s3.out}/c/1/0", locate(s3.out, s3.options)
    data = s3.fs.cat(chunk)
    s3.fs.rm(chunk)
    if damage != "deleted":
        s3.fs.pipe(chunk, b"" if damage == "emptied" else bytes([data[0] ^ 1]) + data[1:])
    with pytest.raises(oc.IntegrityError, match="chunk c/1/0"):
        s3.value()
    assert list(verify(metadata.open_store(location), location)) == [(1, 0)]
    assert watched_save(oc.asarray(matrix()) + 1, s3.out, **s3.access).tiles_computed == 1
    assert s3.fs.cat(chunk) == data
    assert s3.names() == ["out.zarr"]


def test_a_changed_object_is_named(s3, source, gate):
    def tensor():
        s3.fs.put_file(str(source), f"{s3.url}/a.npy")
        return gate.over(oc.open(f"{s3.url}/a.npy", **s3.access))

    interrupted_save(tensor(), gate, s3.out, **s3.access)
    np.save(source, -matrix())
    with pytest.raises(oc.InputChangedError, match=r"a\.npy changed"):
        oc.save(tensor(), s3.out, **s3.access)
    assert s3.clean() == ["removed"]
    assert s3.names() == ["a.npy"]


@pytest.mark.parametrize("copies", [0, 1, 2])
def test_a_publication_that_is_cut_short_is_completed(copies, s3, monkeypatch):
    oc.save(matrix(), s3.out, max_tile=16, **s3.access)
    count, real = itertools.count(1), RemoteLocation.copy_to

    def copy_to(self, target, names):
        real(self, target, names if copies else dict([*names.items()][:1]))
        if next(count) >= copies:
            raise ConnectionError("the network is down")

    with monkeypatch.context() as patch:
        patch.setattr(RemoteLocation, "copy_to", copy_to)
        with pytest.raises(oc.JobStoppedError, match="again to resume"):
            oc.save(-matrix(), s3.out, True, max_tile=24, **s3.access)
    if copies < 2:
        with pytest.raises(oc.OutcoreError, match="unfinished"):
            s3.value()
    assert watched_save(-matrix(), s3.out, True, **s3.access) is None
    np.testing.assert_array_equal(s3.value(), -matrix())
    assert len(s3.fs.find(s3.url)) == 4 + 1


@pytest.mark.parametrize("same", [False, True], ids=["another job", "the same job"])
def test_of_two_jobs_at_one_output_the_later_wins_whole(same, s3, gate):
    tensor = gate.over(oc.asarray(matrix()))
    gate.hold(after=1)
    first = oc.submit(tensor, s3.out, max_tile=24, threads=1, **s3.access)
    gate.held()
    second = oc.submit(tensor if same else -matrix(), s3.out, True, threads=1, **s3.access)
    gate.held(2) if same else second.result(TIMEOUT)
    gate.open()
    with pytest.raises(oc.OutputExistsError, match="taken over"):
        first.result(TIMEOUT)
    second.result(TIMEOUT)
    np.testing.assert_array_equal(s3.value(), matrix() if same else -matrix())
    # The loser's late tiles have no manifest, and must not be in anybody's way.
    assert watched_save(tensor if same else -matrix(), s3.out, **s3.access) is None
    assert s3.names() == ["out.zarr"]


def test_a_name_is_never_taken_for_a_pattern(s3):
    for name, values in [("a1.zarr", 1.0), ("a[1].zarr", 2.0), ("a[1].zarr", 3.0)]:
        assert oc.save([values], f"{s3.url}/{name}", True, **s3.access).compute() == values
    assert s3.names() == ["a1.zarr", "a[1].zarr"]


def test_what_is_no_store_is_not_replaced(s3):
    s3.fs.pipe(f"{s3.out}/thesis.tex", b"years")
    with pytest.raises(oc.OutputExistsError, match="no Zarr metadata"):
        oc.save(matrix(), s3.out, True, **s3.access)
    with pytest.raises(oc.OutcoreError, match="whole bucket"):
        oc.save(matrix(), f"s3://{BUCKET}", True, **s3.access)


def test_a_wrong_secret_gives_an_error_that_names_the_url_and_not_the_secret(s3):
    access = {"storage_options": s3.options | {"secret": SECRET + "x"}}
    for call in (lambda: oc.open(s3.out, **access), lambda: oc.save([1], s3.out, **access)):
        with pytest.raises(oc.OutcoreError, match=s3.out) as caught:
            call()
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_credentials_inside_a_url_are_not_shown():
    location = locate(f"s3://{KEY}:{SECRET}@{BUCKET}/a.zarr", {"secret": SECRET})
    assert str(location) == repr(location) == f"s3://{BUCKET}/a.zarr"


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_consolidated_group_shows_what_joins_it(s3):
    zarr.create_group(s3.out, **s3.access).create_array("x", data=np.ones(4), chunks=(1,))
    zarr.consolidate_metadata(zarr.storage.FsspecStore.from_url(s3.out, s3.options))
    oc.save(np.arange(6), f"{s3.out}/x", overwrite=True, **s3.access)
    group = zarr.open_consolidated(s3.out, mode="r", **s3.access)
    assert group["x"][:].tolist() == list(range(6))
    with pytest.raises(oc.OutputExistsError, match="inside the array"):
        oc.save(np.arange(6), f"{s3.out}/x/c", overwrite=True, **s3.access)
