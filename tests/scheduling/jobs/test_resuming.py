"""A job that is cut short carries on from its committed tiles."""

import signal
import threading

import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from faults import (
    TIMEOUT,
    chunks,
    contents,
    flip_bit,
    interrupted_save,
    job_folder,
    matrix,
    pipeline,
    pipeline_value,
    script,
    wait_until,
    watched_save,
    writings,
)

import outcore as oc
from helpers import dense
from outcore.storage.files.locate import locate
from outcore.storage.tiles import metadata, shards

ONE_THREAD = {"max_tile": 16, "threads": 1, "memory": "64MiB"}


def unstamped(folder):
    """Every byte of each chunk but its stamp, which is new in each run of a user's function."""
    job = metadata.open_store(locate(folder)).job
    stamps = {name: shards.stamp_for(f"{job}/{name}") for name in contents(folder)}
    return {name: data.split(stamps[name]) for name, data in contents(folder).items()}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
@pytest.mark.parametrize("where", ["threads", "cluster"])
def test_a_stopped_driver_resumes_elsewhere(number, where, source, gate, out, request):
    tensor, whole = pipeline(oc.open(source), gate), out.with_name("whole.zarr")
    uninterrupted = watched_save(tensor, whole, **ONE_THREAD)
    gate.hold(after=4)
    code = f"pipeline(oc.open({str(source)!r}), Gate({gate.folder!r}))"
    with script(f"oc.save({code}, {str(out)!r}, **{ONE_THREAD})") as driver:
        gate.held()
        driver.send_signal(number)
        if number == signal.SIGINT:
            gate.open()
        output, _ = driver.communicate(timeout=TIMEOUT)
    gate.open()
    assert driver.returncode == -number
    assert number == signal.SIGKILL or "again to resume" in output
    with pytest.raises(oc.OutcoreError, match="unfinished"):
        oc.open(out)

    (results,) = job_folder(out).glob("tiles-*/*map_blocks")
    committed, calls = writings(results), len(gate.callers)
    client = request.getfixturevalue("client") if where == "cluster" else False
    resumed = watched_save(tensor, out, client=client)
    assert len(committed) >= 4
    assert committed <= writings(out)
    assert len(gate.callers) - calls == len(chunks(out)) - len(committed)
    assert resumed.tiles_resumed > len(committed)
    assert resumed.tiles_resumed + resumed.tiles_computed == uninterrupted.tiles_computed
    assert unstamped(out) == unstamped(whole)
    assert not job_folder(out).exists()


def test_a_driver_on_a_cluster_stops_at_ctrl_c_and_resumes_on_threads(source, gate, out, client):
    gate.hold(after=3)
    code = f"pipeline(oc.open({str(source)!r}), Gate({gate.folder!r}))"
    connect = f"import distributed; client = distributed.Client({client.scheduler.address!r})"
    with script(f"{connect}\noc.save({code}, {str(out)!r}, max_tile=16)") as driver:
        gate.held(2)
        driver.send_signal(signal.SIGINT)
        output, _ = driver.communicate(timeout=TIMEOUT)
    assert "again to resume" in output
    gate.open()
    assert watched_save(pipeline(oc.open(source), gate), out).tiles_resumed >= 3
    np.testing.assert_allclose(oc.open(out).compute(), pipeline_value(matrix()), atol=1e-9)


def test_stored_intermediates_are_not_computed_again(source, gate, out):
    tensor = oc.cholesky(gate.over(oc.open(source)))
    whole = watched_save(tensor, out.with_name("whole.zarr"), **ONE_THREAD)
    needed = len(gate.callers)
    interrupted_save(tensor, gate, out, **ONE_THREAD)
    resumed = watched_save(tensor, out)
    assert len(gate.callers) == 2 * needed + 1  # the call that failed
    assert resumed.tiles_resumed + resumed.tiles_computed == whole.tiles_computed
    assert unstamped(out) == unstamped(out.with_name("whole.zarr"))


@pytest.mark.parametrize(
    "wrap", [np.asarray, lambda x: da.from_array(x, 50)], ids=["numpy", "dask"]
)
def test_a_job_on_large_inputs_in_memory_moves_from_threads_to_a_cluster(wrap, gate, out, client):
    tensor, whole = pipeline(wrap(matrix(128)), gate), out.with_name("whole.zarr")
    options = ONE_THREAD | {"max_tile": 32}
    oc.save(tensor, whole, **options)
    interrupted_save(tensor, gate, out, **options)
    assert watched_save(pipeline(wrap(matrix(128)), gate), out, client=client).tiles_resumed >= 3
    assert unstamped(out) == unstamped(whole)


def test_a_budget_too_small_for_the_pinned_tiles_is_refused_and_costs_nothing(gate, out):
    tensor = gate.over(oc.cholesky(oc.eye(1024) + 1))
    interrupted_save(tensor, gate, out, after=0, max_tile=512)
    before = writings(job_folder(out))
    with pytest.raises(oc.BudgetError, match=r"started with.*overwrite=True"):
        oc.save(tensor, out, memory="2MiB")
    assert writings(job_folder(out)) == before != set()
    assert oc.save(tensor, out, overwrite=True, memory="2MiB")[0, 0].compute() == np.sqrt(2)


def test_a_mistake_in_the_resuming_call_keeps_the_tiles(gate, out, client):
    lock = threading.Lock()

    def unsendable(block):
        with lock:
            return gate(block)

    tensor = oc.map_blocks(unsendable, matrix(), dtype=float)
    interrupted_save(tensor, gate, out)
    with pytest.raises(oc.OutcoreError, match="cannot be sent"):
        oc.save(tensor, out, client=client)
    assert watched_save(tensor, out).tiles_resumed == 3


def test_a_job_that_can_never_finish_leaves_nothing(out):
    with pytest.raises(np.linalg.LinAlgError):
        oc.save(oc.cholesky(np.diag([1.0] * 40 + [-1.0])), out, max_tile=16)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: path.unlink(),
        flip_bit,
    ],
    ids=["empty", "zeroed", "lost", "flipped"],
)
def test_tiles_that_a_power_cut_spoiled_are_computed_again(damage, source, gate, out):
    tensor, whole = pipeline(oc.open(source), gate), out.with_name("whole.zarr")
    oc.save(tensor, whole, **ONE_THREAD)
    interrupted_save(tensor, gate, out, after=6, **ONE_THREAD)
    assert list(job_folder(out).glob("tiles-*/*/retired"))  # which must be made again too
    for path in chunks(job_folder(out))[::2]:
        damage(path)
    oc.save(tensor, out)
    assert unstamped(out) == unstamped(whole)


@pytest.mark.parametrize("text", ["", "[]", '{"form'])
def test_a_job_whose_manifest_was_lost_starts_again(text, gate, out):
    interrupted_save(gate.over(oc.asarray(matrix())), gate, out)
    (job_folder(out) / "outcore-job.json").write_text(text)
    np.testing.assert_array_equal(oc.save(oc.asarray(matrix()) * 2, out).compute(), matrix() * 2)


READERS = {
    "a.npy": np.load,
    "a.bin": lambda path: np.fromfile(path).reshape(48, 48),
    "a.mtx": lambda path: scipy.io.mmread(path, spmatrix=False),
    "a.mtx.gz": lambda path: scipy.io.mmread(path, spmatrix=False),
    "anndata": lambda path: oc.open(path).compute(),
    "a.zarr": lambda path: oc.open(path).compute(),
}


@pytest.mark.parametrize("name", READERS)
def test_every_format_resumes_and_then_repeats_as_a_no_op(name, source, gate, tmp_path):
    tensor, path = gate.over(oc.open(source) * 2), tmp_path / name
    format = "anndata" if name == "anndata" else None
    interrupted_save(tensor, gate, path, format=format)
    assert not path.exists()
    assert watched_save(tensor, path, format=format).tiles_resumed >= 3
    np.testing.assert_array_equal(dense(READERS[name](path)), matrix() * 2)
    assert watched_save(tensor, path, format=format) is None
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(oc.OutputExistsError, match="overwrite=True"):
        oc.save(tensor + 1, path, format=format)


@pytest.mark.parametrize("shape", [(), (0, 3), (23,), (9, 20), (3, 10, 11), (10, 2, 3)])
@pytest.mark.parametrize("max_tile", [None, 4])
def test_npy_holds_the_elements_in_order_at_any_tiling(shape, max_tile, tmp_path):
    values = np.random.default_rng(0).random(shape)
    oc.save(oc.asarray(values) + 1, tmp_path / "a.npy", max_tile=max_tile)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), values + 1, strict=True)


def test_damage_in_an_unfinished_npy_is_computed_again(gate, tmp_path):
    tensor, path = gate.over(oc.asarray(matrix())), tmp_path / "a.npy"
    interrupted_save(tensor, gate, path, after=8)
    (data,) = job_folder(path).glob("tiles-*/*/data")
    flip_bit(data, 200)
    oc.save(tensor, path)
    np.testing.assert_array_equal(np.load(path), matrix())


def test_an_imported_file_is_not_imported_again(gate, tmp_path, out):
    values = sp.random_array((300, 300), density=0.5, rng=0)
    scipy.io.mmwrite(tmp_path / "a.mtx", values)
    tensor = gate.over(oc.open(tmp_path / "a.mtx").todense())
    interrupted_save(tensor, gate, out, max_tile=100, memory="2MiB")
    (imported,) = job_folder(out).glob("import-*")
    before = writings(imported)
    interrupted_save(tensor, gate, out, after=1)
    assert writings(imported) == before != set()
    np.testing.assert_array_equal(oc.save(tensor, out).compute(), values.toarray())


@pytest.mark.parametrize("where", ["threads", "cluster"])
def test_a_cancelled_run_resumes(where, source, gate, out, request):
    client = request.getfixturevalue("client") if where == "cluster" else False
    tensor = pipeline(oc.open(source), gate)
    gate.hold(after=3)
    run = oc.submit(tensor, out, client=client, max_tile=16, threads=None if client else 1)
    gate.held(2 if client else 1)
    if not client:  # a thread cannot be stopped inside a user's function
        run._session.cancelled.set()
        gate.open()
        wait_until(run.done)
    assert run.cancel()
    with pytest.raises(oc.JobStoppedError, match=r"cancelled.*again to resume"):
        run.result()
    gate.open()
    assert watched_save(tensor, out, client=client).tiles_resumed >= 3
    np.testing.assert_allclose(oc.open(out).compute(), pipeline_value(matrix()), atol=1e-9)
    assert oc.eye(5).sum().compute(client=client) == 5
    assert list(out.parent.iterdir()) == [out]
