"""What the command tells a person or a program about a job or a file."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from commands import outcore
from faults import Gate, flip_bit, interrupted_save, matrix, script, wait_until
from safetensors.numpy import save_file

import outcore as oc


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_matrix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", matrix())


def ask(line, status=0):
    found = json.loads(outcore(f"{line} --json", status).stdout)
    assert found["format_version"] == 1
    return found


def test_status_follows_a_job_from_running_through_killed_to_finished():
    gate = Gate("gate")
    assert "no job and no result" in outcore("status b.zarr", 1).stderr
    gate.hold(after=3)
    with script("oc.save(Gate('gate').over(oc.open('a.npy')), 'b.zarr', max_tile=16, threads=1)"):
        gate.held()
        wait_until(lambda: ask("status b.zarr")["tasks_done"] == 3)
        found = ask("status b.zarr")
        assert (found["status"], found["tiles"], found["tasks"]) == ("running", 3, 9)
    assert ask("status b.zarr.outcore-job/") == found | {"status": "stopped", "seconds_left": None}
    assert "33%" in outcore("status b.zarr").stdout
    assert "resumes it" in outcore("status b.zarr").stdout
    gate.open()
    oc.save(gate.over(oc.open("a.npy")), "b.zarr")
    assert outcore("status b.zarr").stdout.split()[-1] == "finished"


def test_status_takes_a_silent_job_on_another_host_for_stopped():
    gate = Gate("gate")
    interrupted_save(gate.over(oc.open("a.npy")), gate, "b.zarr")
    found = ask("status b.zarr")
    assert (found["status"], found["error"]) == ("failed", "the gate is shut")
    path = Path("b.zarr.outcore-job/outcore-status.json")
    note = json.loads(path.read_text()) | {"status": "running", "host": "another"}
    path.write_text(json.dumps(note))
    assert ask("status b.zarr")["status"] == "running"
    path.write_text(json.dumps(note | {"updated": "2020-01-01T00:00:00+00:00"}))
    assert ask("status b.zarr")["status"] == "stopped"
    (folder,) = ask("clean b.zarr --dry-run")["folders"]
    assert folder["outcome"] == "would be removed"


def test_status_promises_no_resume_after_an_input_has_changed():
    gate = Gate("gate")
    gate.hold(after=3)
    run = oc.submit(gate.over(oc.open("a.npy")), "b.zarr", max_tile=16, threads=1)
    gate.held()
    np.save("a.npy", -matrix())
    gate.open()
    with pytest.raises(oc.InputChangedError):
        run.result()
    assert ask("status b.zarr")["resumable"] is False
    os.mkdir("empty")
    outcore("status empty", 1)


def test_a_report_never_takes_the_place_of_an_input_or_an_output():
    outcore("cholesky a.npy -o l.zarr")
    for line in ("gone.npy -o m.zarr --report m.zarr", "gone.npy -o m.zarr --report gone.npy"):
        outcore(f"cholesky {line}", 1)
    assert sorted(os.listdir()) == ["a.npy", "l.zarr"]
    outcore("cholesky a.npy -o l.zarr --report l.zarr/zarr.json", 1)
    outcore("verify l.zarr")


def test_info_verify_and_a_plan_as_json():
    (plan,) = ask("cholesky a.npy -o l.zarr --max-tile 16 --dry-run")["plans"]
    assert (plan["output"], plan["stages"][-1]["tiles"]) == (os.path.abspath("l.zarr"), 6)
    outcore("cholesky a.npy -o l.zarr --json", 2)
    outcore("cholesky a.npy -o l.zarr --max-tile 16")
    (facts,) = ask("info l.zarr")["tensors"]
    assert (facts["shape"], facts["dense_bytes"], facts["tiles"]) == ([48, 48], 48 * 48 * 8, 6)
    assert ask("verify l.zarr")["damaged"] == {}
    flip_bit(Path("l.zarr/c/1/0"))
    assert list(ask("verify l.zarr", 1)["damaged"]) == ["c/1/0"]
    assert ask("status l.zarr")["status"] == "damaged"


def test_a_model_as_json():
    save_file({"w": np.ones((4, 4), "float32")}, "m.safetensors")
    assert ask("quantize m.safetensors -o q.safetensors --dry-run")["plans"][0]["tasks"] > 0
    outcore("quantize m.safetensors -o q.safetensors")
    assert ask("info q.safetensors")["tensors"][0]["relative_error"] < 0.01


@pytest.mark.parametrize(
    ("line", "cause", "resumable"),
    [
        ("cholesky absent.npy -o l.zarr", "does not exist", None),
        ("cholesky a.npy -o l.zarr --workers 1 --memory 1MiB", "no room", None),
        ("cholesky minus.npy -o l.zarr", "positive definite", False),
    ],
)
def test_every_failure_leaves_a_report(line, cause, resumable):
    np.save("minus.npy", -matrix())
    outcore(f"{line} --report run.json", 1)
    report = json.loads(Path("run.json").read_text())
    assert (report["status"], report["resumable"]) == ("failed", resumable)
    assert cause in report["error"]
    assert report["output"] == os.path.abspath("l.zarr")
