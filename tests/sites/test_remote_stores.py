"""S3, Azure, SFTP and HTTP servers that throttle, fail, cut replies and deny deletions."""

import itertools
import json
from contextlib import ExitStack
from functools import cache
from urllib.parse import unquote

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from faults import interrupted_save, matrix, pipeline, pipeline_value, watched_save
from stores import STARTERS

import cases
import outcore as oc
from helpers import dense
from outcore.scheduling.jobs.status import read_status
from outcore.scheduling.jobs.upkeep import clean
from outcore.storage.files.locate import locate

pytestmark = pytest.mark.integration
CASES = cases.CASES | cases.FACTOR_CASES | cases.ANALYSIS_CASES | cases.UNSORTED_CASES
WRITABLE = ["s3", "azure", "sftp"]
_numbers = itertools.count()


class Site:
    """One test's folder on a server. Files are made in `local`, and then uploaded."""

    def __init__(self, store, local):
        name, self.faults = f"test-{next(_numbers)}", store.faults
        self.url, self.access = f"{store.url}/{name}", {"storage_options": store.options}
        self.is_writable = store.folder is None
        self.local = (store.folder or local) / name
        self.local.mkdir()
        self.out = f"{self.url if self.is_writable else local}/out.zarr"

    def locate(self, url):
        return locate(url, self.access["storage_options"])

    def open(self, name, key=None):
        for path in [self.local / name, *(self.local / name).rglob("*")] * self.is_writable:
            if path.is_file():
                self.locate(self.url).put(str(path.relative_to(self.local)), [path.read_bytes()])
        return oc.open(f"{self.url}/{name}", key, **self.access)


@pytest.fixture(scope="module")
def find_store(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(STARTERS[kind](tmp_path_factory.mktemp(kind))))


@pytest.fixture
def site(request, find_store, tmp_path):
    store = find_store(request.param)
    yield Site(store, tmp_path)
    store.faults.reset()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("outcore.base.retrying.PAUSES", (0,))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


def on(*kinds):
    return pytest.mark.parametrize("site", kinds, indirect=True)


# Every op runs on S3. The other stores take turns, since each has its own code only for requests.
@pytest.mark.filterwarnings("ignore:save.*computed again")
@pytest.mark.parametrize(
    ("site", "name"),
    [*zip(itertools.repeat("s3"), CASES), *zip(itertools.cycle([*STARTERS][1:]), CASES)],
    indirect=["site"],
)
def test_with_5_percent_of_requests_failing_every_op_gives_the_same_bits(site, name, tmp_path):
    case, options = CASES[name], {"max_tile": 16, "threads": 2, "memory": "1GiB"}
    local = cases.stored(case.inputs(np.random.default_rng(0), 24), site.local)
    expected = oc.save(case.op(*local), tmp_path / "expected.zarr", **options).compute()
    site.faults.rate = 0.05
    inputs = [site.open(path.name) for path in sorted(site.local.iterdir())]
    result = oc.save(case.op(*inputs), site.out, **options, **site.access).compute()
    assert dense(result).tobytes() == dense(expected).tobytes()
    assert not site.locate(f"{site.out}.outcore-job").files()


@on(*WRITABLE)
def test_large_tiles_outlive_faults_and_a_job_resumes(site, gate):
    values = np.random.default_rng(0).random((4 * 900, 900))
    np.save(site.local / "a.npy", values)
    tensor, site.faults.rate = gate.over(site.open("a.npy")), 0.05
    interrupted_save(tensor, gate, site.out, after=7, max_tile=None, **site.access)
    found = read_status(site.locate(site.out), site.access["storage_options"])
    assert (found["status"], found["resumable"]) == ("failed", True)
    assert watched_save(tensor, site.out, **site.access).tiles_resumed == found["tiles"] > 0
    np.testing.assert_array_equal(oc.open(site.out, **site.access).compute(), values)
    assert site.faults.faults > 0


@on(*WRITABLE)
def test_a_request_gives_the_true_answer_or_an_error(site, monkeypatch):
    monkeypatch.setattr("outcore.base.retrying.PAUSES", (0, 0))
    folder, data = site.locate(site.url), bytes(range(256)) * 9
    for name in ("a", "b/c", "b/d"):
        folder.put(name, [data])
    questions = {
        (folder / "a").read_bytes: data,
        (folder / "a").exists: True,
        (folder / "a").is_file: True,
        (folder / "b").is_folder: True,
        folder.children: ["a", "b"],
        folder.files: folder.files(),
    }
    site.faults.rate, answered = 0.3, 0
    for ask, answer in [*questions.items()] * (4 if site.url.startswith("sftp") else 25):
        try:
            found = ask()
        except (FileNotFoundError, PermissionError):
            raise
        except OSError:
            continue
        assert found == answer, ask
        answered += 1
    assert answered > 6


@on("azure")
def test_a_pattern_in_a_url_that_names_the_container_and_the_account(site):
    for part in (1, 2):
        pd.DataFrame({"x": [part]}).to_parquet(site.local / f"{part}.parquet")
        site.open(f"{part}.parquet", "x")
    container, folder = site.url.removeprefix("az://").split("/")
    # The connection string's endpoint is used, whatever host the URL names.
    url = f"abfss://{container}@test.dfs.core.windows.net/{folder}/*.parquet"
    assert oc.open(url, "x", **site.access).compute().tolist() == [1, 2]


def write_every_format(folder, values):
    np.save(folder / "a.npy", values)
    oc.save(values, folder / "ours.zarr", max_tile=16)
    for version in (2, 3):
        zarr.create_array(folder / f"v{version}", data=values, chunks=(16, 16), zarr_format=version)
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(16, 16))
    scipy.io.mmwrite(folder / "a.mtx", sp.coo_array(values))
    sp.save_npz(folder / "a.npz", sp.csr_array(values))
    (table := pd.DataFrame(values).rename(columns=str)).to_parquet(folder / "a.parquet")
    keys = {"a.h5": "x", "a.parquet": list(table.columns)}
    return {path.name: keys.get(path.name) for path in sorted(folder.iterdir())}


@on(*STARTERS)
def test_every_format_is_read_through_faults(site):
    files, site.faults.rate = write_every_format(site.local, matrix()), 0.05
    for name, key in files.items():
        np.testing.assert_array_equal(dense(site.open(name, key).compute()), matrix(), name)
    with pytest.raises(FileNotFoundError):
        oc.open(f"{site.url}/absent.zarr", **site.access)


@on(*STARTERS)
@pytest.mark.usefixtures("impatient")
def test_an_outage_is_never_taken_for_a_missing_or_changed_input(site, gate, tmp_path):
    files = write_every_format(site.local, matrix())
    for name in ("a.npy", "ours.zarr", "v3", "a.h5", "a.parquet"):
        tensor, out = gate.over(site.open(name, files[name])), tmp_path / f"{name}.zarr"
        gate.hold(after=3)
        run = oc.submit(tensor, out, max_tile=16, threads=1, report=tmp_path / "run.json")
        gate.held()
        site.faults.rate, site.faults.is_down = 1, lambda path: True
        gate.open()
        with pytest.raises(oc.JobStoppedError):
            run.result()
        with pytest.raises(oc.OutcoreError) as caught:
            oc.open(f"{site.url}/{name}", files[name], **site.access)
        assert not isinstance(caught.value, FileNotFoundError | ValueError), name
        assert read_status(locate(out), None)["tiles"] >= 3, name
        site.faults.reset()
        np.testing.assert_array_equal(oc.save(tensor, out).compute(), matrix())


@on(*WRITABLE)
@pytest.mark.usefixtures("impatient")
def test_an_outage_of_the_output_removes_no_tile(site, gate):
    tensor = pipeline(oc.asarray(matrix()), gate)
    interrupted_save(tensor, gate, site.out, **site.access)
    before = site.locate(f"{site.out}.outcore-job").files()
    site.faults.rate, site.faults.is_down = 1, lambda path: True
    with pytest.raises(oc.JobStoppedError):
        oc.save(tensor, site.out, **site.access)
    site.faults.reset()
    assert site.locate(f"{site.out}.outcore-job").files() == before
    result = oc.save(tensor, site.out, **site.access).compute()
    np.testing.assert_allclose(result, pipeline_value(matrix()), atol=1e-9)


@on(*WRITABLE)
def test_a_role_that_may_not_delete_saves_and_never_mixes_two_results(site):
    options = {"max_tile": 2, **site.access}
    site.faults.denies_deletes = True
    with pytest.warns(oc.OutcoreWarning, match="could not be removed"):
        assert oc.save(oc.cholesky(np.eye(4)) + 1, site.out, **options).sum().item() == 20
    if site.url.startswith("sftp"):  # A rename puts the old result aside whole.
        return
    with pytest.raises(oc.JobStoppedError, match=r"den|delet"):
        oc.save(oc.cholesky(np.eye(4)), site.out, overwrite=True, **options)
    assert oc.open(site.out, **site.access).sum().item() == 20
    site.faults.reset()
    assert oc.save(oc.cholesky(np.eye(4)), site.out, True, **options).sum().item() == 4


@on("s3", "azure")
@pytest.mark.usefixtures("impatient")
@pytest.mark.filterwarnings("ignore:.*could not be removed")
def test_a_role_that_may_not_delete_completes_a_publication_that_was_cut_short(site):
    site.faults.denies_deletes = True
    site.faults.is_down = lambda path: unquote(path).endswith("out.zarr/c/1/1")
    with pytest.raises(oc.JobStoppedError, match="to resume"):
        oc.save(matrix(), site.out, max_tile=16, **site.access)
    site.faults.is_down = lambda path: False
    np.testing.assert_array_equal(oc.save(matrix(), site.out, **site.access).compute(), matrix())
    with pytest.raises(oc.JobStoppedError, match="right to delete"):
        list(clean(site.locate(site.out), site.access["storage_options"], False))


@on("s3", "azure")
@pytest.mark.parametrize("edge", [16, 1024])
def test_writing_a_tile_takes_three_requests(site, edge):
    if edge > 16 and site.url.startswith("az"):
        pytest.skip("on Azure, a tile above 5 MiB is sent in blocks")

    def count(tiles):
        site.faults.seen.clear()
        tensor = oc.eye(edge * tiles)[:, :edge] + 1
        run = watched_save(tensor, f"{site.url}/{tiles}.zarr", max_tile=edge, **site.access)
        written = [each for each in site.faults.seen if "/c/" in each[1] and each[0] != "DELETE"]
        return len(written) / run.tiles_computed, run.plan.requests / run.tiles_computed

    assert count(6) == (3, 3)


@on("s3", "http")
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("max_tile", [None, 128])
@pytest.mark.parametrize("op", [lambda a: a, lambda a: a + a.T, oc.cholesky, lambda a: a @ a])
def test_a_read_fetches_little_more_than_it_needs_and_is_planned(
    site, op, max_tile, order, tmp_path
):
    np.save(site.local / "a.npy", (values := matrix(1024)).copy(order))
    options = {"max_tile": max_tile, "memory": "64MiB", "threads": 2}
    needed = watched_save(op(oc.open(site.local / "a.npy")), tmp_path / "local.zarr", **options)
    tensor = op(site.open("a.npy"))
    site.faults.seen.clear()
    oc.save(tensor, tmp_path / "a.zarr", report=tmp_path / "run.json", **options)
    reads = [size for method, _, size in site.faults.seen if method == "GET"]
    report = json.loads((tmp_path / "run.json").read_text())
    assert sum(reads) <= 1.5 * max(values.nbytes, needed.bytes_read)
    assert report["planned"]["requests"] == pytest.approx(len(reads), rel=0.25, abs=2)
    assert max(report["stages"][-1]["tile"]) <= (max_tile or 1024)
    expected = oc.open(tmp_path / "local.zarr").compute()
    np.testing.assert_allclose(oc.open(tmp_path / "a.zarr").compute(), expected, atol=1e-9)


@on("s3")
def test_the_plan_counts_the_requests_of_a_job_that_lives_in_the_store(site):
    zarr.create_array(site.local / "a.zarr", data=matrix(2048), chunks=(256, 256))
    tensor = oc.cholesky(site.open("a.zarr"))
    site.faults.seen.clear()
    plan = watched_save(tensor, site.out, max_tile=256, **site.access).plan
    # Claiming the folder and publishing take some more, however large the job is.
    assert 0.8 * plan.requests < len(site.faults.seen) < 1.2 * plan.requests + 120
    assert "requests" in repr(oc.plan(tensor))


@on("s3", "sftp")
def test_a_member_of_a_remote_group_is_replaced_and_listed(site):
    for name, values in [("a", [1, 2]), ("b", [3, 4]), ("a", [5, 6])]:
        oc.save(values, site.out, True, key=name, dims=["i"], coords={"i": [7, 8]}, **site.access)
    group = json.loads((site.locate(site.out) / "zarr.json").read_bytes())
    listed = group["consolidated_metadata"]["metadata"]
    assert sorted(listed) == ["a", "b", "i"]
    assert listed["a"] == json.loads((site.locate(site.out) / "a/zarr.json").read_bytes())


@on("sftp")
def test_on_sftp_scratch_is_private_and_a_store_keeps_its_mode(site):
    def read_mode(location):
        return location.request(lambda fs, path: fs.ftp.stat(path).st_mode) & 0o777

    kept = oc.eye(2).persist(scratch=site.url, **site.access)
    (scratch,) = site.locate(site.url).children()
    assert read_mode(site.locate(site.url) / scratch) == 0o700
    oc.save(kept, site.out, **site.access)
    site.locate(site.out).request(lambda fs, path: fs.ftp.chmod(path, 0o750))
    oc.save(kept + 1, site.out, overwrite=True, **site.access)
    assert read_mode(site.locate(site.out)) == 0o750
