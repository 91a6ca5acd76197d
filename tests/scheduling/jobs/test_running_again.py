"""A job whose result may have changed runs again, and later jobs notice."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from faults import TIMEOUT, chunks, interrupted_save, job_folder, matrix, watched_save

import outcore as oc
from outcore.scheduling.identity import identify
from outcore.scheduling.jobs import save

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning")
REASON = "the function f uses a thing that cannot be fingerprinted"


@pytest.fixture
def untracked(monkeypatch):
    """Gives the call from which on every identity has an untracked dependency."""
    real = save.identify
    return lambda: monkeypatch.setattr(
        save, "identify", lambda *a: replace(real(*a), untracked=REASON)
    )


@pytest.fixture
def scaled(tmp_path, monkeypatch):
    """Gives tensors that differ in their values and in nothing that an identity can hold."""
    real = save.identify

    def forget_functions(*arguments):
        identity = real(*arguments)
        return replace(identity, functions=[[name, "same"] for name, _ in identity.functions])

    monkeypatch.setattr(save, "identify", forget_functions)
    return lambda factor: oc.map_blocks(lambda block: block * factor, np.arange(3.0))


@pytest.mark.parametrize("name", ["out.zarr", "out.npy"])
def test_an_untracked_job_replaces_its_own_result_and_says_why(name, scaled, untracked, tmp_path):
    untracked()
    oc.save(scaled(2), tmp_path / name)
    with pytest.warns(
        oc.OutcoreWarning, match=f"{name} is computed again, because {REASON}"
    ) as seen:
        assert oc.save(scaled(3), tmp_path / name).compute().tolist() == [0, 3, 6]
    assert len(seen) == 1
    with pytest.raises(oc.OutputExistsError, match="not this job's result"):
        oc.save(scaled(3) + 1, tmp_path / name)


def test_an_untracked_job_reuses_no_tile(gate, out, untracked):
    untracked()
    tensor = gate.over(oc.asarray(matrix()))
    assert "cannot resume" in interrupted_save(tensor, gate, out).__notes__[-1]
    with pytest.raises(oc.InputChangedError):
        oc.save(tensor + 1, out)
    with pytest.warns(oc.OutcoreWarning, match=REASON):
        assert watched_save(tensor, out).tiles_resumed == 0


@pytest.mark.parametrize("name", ["out.zarr", "out.npy", "out.mtx"])
@pytest.mark.parametrize("is_untracked", [False, True])
def test_another_versions_result_opens_and_is_replaced_only_on_request(
    name, is_untracked, untracked, tmp_path, monkeypatch
):
    if is_untracked:
        untracked()
    with monkeypatch.context() as patch:
        patch.setattr(identify, "__version__", "0.0.7")
        oc.save(oc.eye(3) + 1, out := tmp_path / name)
    with pytest.raises(oc.OutputExistsError, match=r"\(0\.0\.7\).*oc\.open.*overwrite=True"):
        oc.save(oc.eye(3) + 1, out)
    assert oc.open(out).sum().item() == 12
    assert watched_save(oc.eye(3) + 1, out, overwrite=True).tiles_computed


@pytest.mark.parametrize("name", ["out.zarr", "out.npy"])
def test_overwrite_makes_a_finished_result_again_and_newer(name, tmp_path):
    oc.save(oc.eye(3) + 1, out := tmp_path / name)
    assert watched_save(oc.eye(3) + 1, out) is None
    (later := tmp_path / "later").touch()
    assert watched_save(oc.eye(3) + 1, out, overwrite=True).tiles_computed
    assert out.stat().st_mtime_ns >= later.stat().st_mtime_ns


def test_overwrite_resumes_an_unchanged_unfinished_job(gate, out):
    interrupted_save(tensor := gate.over(oc.asarray(matrix())), gate, out)
    assert watched_save(tensor, out, overwrite=True).tiles_resumed == 3


def test_a_store_made_again_by_a_function_is_a_new_input(scaled, tmp_path, out):
    for factor in (2, 3):
        shutil.rmtree(tmp_path / "up.zarr", ignore_errors=True)
        up = oc.save(scaled(factor), tmp_path / "up.zarr")
        assert oc.save(up + 1, out, overwrite=True)[1].compute() == factor + 1
    assert watched_save(oc.save(scaled(3), tmp_path / "up.zarr") + 1, out) is None


def test_a_store_made_again_by_ops_is_a_new_input_only_in_a_new_version(tmp_path, out, monkeypatch):
    def make_again():
        shutil.rmtree(tmp_path / "up.zarr", ignore_errors=True)
        return oc.save(oc.eye(3) + 1, tmp_path / "up.zarr", memory="64MiB")

    oc.save(make_again() + 1, out)
    assert watched_save(make_again() + 1, out) is None
    with monkeypatch.context() as patch:
        patch.setattr(identify, "__version__", "99")
        newer = make_again()
    with pytest.raises(oc.OutputExistsError, match=r"up\.zarr changed"):
        oc.save(newer + 1, out)


def test_a_store_that_a_function_made_is_repaired_under_its_own_stamp(gate, out):
    tensor = gate.over(oc.asarray(matrix()))
    stored = oc.save(tensor, out, max_tile=16)
    metadata = json.loads((out / "zarr.json").read_text())
    chunks(out)[0].unlink()
    assert watched_save(tensor, out).tiles_computed == 1
    np.testing.assert_array_equal(stored.compute(), matrix())
    assert json.loads((out / "zarr.json").read_text()) == metadata


@pytest.mark.parametrize("whole", [False, True], ids=["the job's folder", "the folder above"])
def test_a_removed_folder_is_named_as_the_cause(whole, gate, tmp_path, monkeypatch):
    monkeypatch.setattr("outcore.base.retrying.PAUSES", ())
    oc.save(np.ones(1), out := tmp_path / "results" / "out.zarr")
    gate.hold(after=1)
    run = oc.submit(gate.over(oc.asarray(matrix())), out, True, max_tile=16, threads=1)
    gate.held()
    shutil.rmtree(out.parent if whole else job_folder(out))
    gate.open()
    with pytest.raises(oc.JobStoppedError, match="was removed while the job ran") as caught:
        run.result(TIMEOUT)
    assert "another job" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "format"), [("a.zarr", None), ("a.npy", None), ("a.mtx", None), ("a", "anndata")]
)
def test_gradients_flow_through_a_saved_tensor(name, format, tmp_path):
    x = oc.asarray(np.float32([[1, 3]]))
    for _ in ("made", "finished already"):
        (gradient,) = oc.grad((oc.save(x * x, tmp_path / name, format=format) + x).sum(), [x])
        np.testing.assert_array_equal(gradient.compute(), np.float32([[3, 7]]), strict=True)
