import io
import json
import os
import subprocess
import sys

import dask
import numpy as np
import pytest
from held_runs import eventually, held_factor, interrupted_save

import outcore as oc
from outcore.base.units import format_bytes
from outcore.display import following, progress_bars, wording


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_log_lines_count_resumed_work(tmp_path, capsys):
    gate, path = tmp_path / "gate", tmp_path / "factor.zarr"
    factor = held_factor(gate)
    interrupted_save(factor, path, gate, max_tile=16)
    oc.save(factor, path, max_tile=16, progress=True, report=tmp_path / "run.json")
    resumed = json.loads((tmp_path / "run.json").read_text())["tiles"]["resumed"]
    first, *_, last = capsys.readouterr().err.splitlines()
    assert resumed > 1
    assert "cholesky to factor.zarr: started" in first
    assert f"{resumed} tiles resumed" in first
    assert "finished in" in last


def test_by_default_progress_appears_only_after_a_moment(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    monkeypatch.setattr(progress_bars, "LOG_SECONDS", 0.01)
    monkeypatch.setattr(following, "MOMENT_SECONDS", 1000)
    with dask.config.set({"outcore.progress": None}):
        oc.eye(2).compute()
        assert not log.getvalue()
        monkeypatch.setattr(following, "MOMENT_SECONDS", 0.01)
        run = oc.submit(held_factor(tmp_path / "gate"), max_tile=16, progress=None)
    eventually(lambda: "s left" in log.getvalue())
    (tmp_path / "gate").touch()
    run.result()
    assert "\x1b" not in log.getvalue()


def test_no_progress_when_it_is_turned_off(monkeypatch, capsys):
    monkeypatch.setattr(following, "MOMENT_SECONDS", 0)
    oc.eye(2).compute(progress=False)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar_and_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    oc.save(oc.eye(2), tmp_path / "[red]\x1b[2J.zarr", progress=True)
    assert "━" in terminal.getvalue()
    assert "finished in" in terminal.getvalue()
    assert r"[red]\x1b[2J.zarr" in terminal.getvalue()


def test_a_closed_stderr_does_not_fail_the_run(monkeypatch):
    monkeypatch.setattr(sys, "stderr", closed := io.StringIO())
    closed.close()
    assert oc.eye(2).sum().compute(progress=True) == 2


def test_a_short_run_imports_no_display_library():
    code = (
        "import sys, outcore as oc, outcore.display.following as following\n"
        "following.MOMENT_SECONDS = 1000\n"
        "print(oc.eye(2).compute(memory='64MiB').shape, oc.eye(2), file=sys.stderr)\n"
        "print(*{'rich', 'IPython', 'matplotlib', 'distributed'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()


def test_the_report_sets_measured_against_planned(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((300, 200)))
    oc.save(oc.open(tmp_path / "a.npy") + 1, tmp_path / "b.zarr", report=tmp_path / "run.json")
    report = json.loads((tmp_path / "run.json").read_text())
    planned, measured = report["planned"], report["measured"]
    assert (report["format_version"], report["status"], report["error"]) == (1, "finished", None)
    assert measured["bytes_read"] == planned["bytes_read"] == 480_000
    assert measured["bytes_written"] == planned["bytes_written"]
    assert report["tiles"] == {"computed": report["stages"][0]["tiles"], "resumed": 0}
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "b.zarr", "run.json"]


def test_a_failure_is_reported_without_credentials(tmp_path):
    def fail(block):
        raise RuntimeError("no s3://me:pass@bucket/a?token=abc with hunter22")

    options = {"report": tmp_path / "run.json", "storage_options": {"secret": "hunter22"}}
    with pytest.raises(Exception, match="hunter22"):
        oc.map_blocks(fail, np.ones(3), dtype="float64").compute(**options)
    report = json.loads((tmp_path / "run.json").read_text())
    assert report["status"] == "failed"
    assert "no s3://bucket/a with ***" in report["error"]


def test_a_call_that_starts_no_run_leaves_a_report_of_its_own(tmp_path):
    report, output = tmp_path / "run.json", tmp_path / "a.zarr"
    oc.save(oc.eye(2), output, report=report)
    first = report.read_text()
    oc.plan(oc.eye(2), report=report)
    assert report.read_text() == first
    oc.save(oc.eye(2), output, report=report)
    repeat = json.loads(report.read_text())
    assert (repeat["status"], repeat["fraction"], repeat["stages"]) == ("finished", 1, [])
    with pytest.raises(oc.BudgetError):
        oc.eye(10**6).compute(report=report)
    refusal = json.loads(report.read_text())
    assert (refusal["status"], refusal["fraction"], refusal["resumable"]) == ("failed", 0, False)
    assert "oc.save" in refusal["error"]
    with pytest.raises(oc.OutcoreError):
        oc.save(oc.eye(2), output, format="tiff", report=report)
    assert "tiff" in json.loads(report.read_text())["error"]


def test_a_report_never_replaces_data(tmp_path):
    np.save(source := tmp_path / "a.npy", np.ones(3))
    for report in (source, tmp_path / "b.zarr"):
        with pytest.raises(oc.OutcoreError, match="report"):
            oc.save(oc.open(source), tmp_path / "b.zarr", report=report)
    assert (np.load(source).sum(), os.listdir(tmp_path)) == (3, ["a.npy"])


@pytest.mark.parametrize("option", [{"progress": "no"}, {"overwrite": "no"}, {"scratch": 3}])
def test_an_option_of_the_wrong_type_is_named(tmp_path, option):
    with pytest.raises(oc.OutcoreError, match=f"save: {next(iter(option))} is"):
        oc.save(oc.eye(2), tmp_path / "a.zarr", **option)


def test_a_misspelt_option_in_the_config_is_refused():
    with dask.config.set({"outcore.memroy": 1}), pytest.raises(ValueError, match="memroy"):
        oc.eye(2).compute()


def test_probes_are_not_reported(tmp_path):
    oc.plan(oc.cholesky(oc.eye(600, sparse=True)), report=tmp_path / "run.json")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["missing/run.json", ".", "x" * 300, True])
def test_a_bad_report_path_is_refused_before_the_work(tmp_path, name):
    calls = []
    tensor = oc.map_blocks(lambda block: calls.append(1) or block, np.ones(3), dtype="float64")
    with pytest.raises(oc.OutcoreError, match="report"):
        tensor.compute(report=name if name is True else tmp_path / name)
    assert not calls


def test_a_report_that_fails_at_the_end_leaves_the_result(tmp_path):
    folder = tmp_path / "reports"
    folder.mkdir()

    def remove_folder(block):
        folder.rename(tmp_path / "moved")
        return block

    tensor = oc.map_blocks(remove_folder, np.ones(3), dtype="float64")
    with pytest.warns(RuntimeWarning, match="cannot write"):
        assert tensor.compute(report=folder / "run.json").sum() == 3


def test_figures_round_across_their_units():
    assert [format_bytes(n) for n in (0, 999, 1000, 2**20)] == [
        "0 B",
        "999 B",
        "0.977 KiB",
        "1 MiB",
    ]
    assert [wording.flops(n) for n in (12, 999.9e6)] == ["12 FLOP", "1 GFLOP"]
    times = [wording.duration(n) for n in (0.9999, 59.9, 3599.9, 864_000)]
    assert times == ["1 s", "1 min 0 s", "1 h 0 min", "10 days"]


def test_a_save_that_cannot_be_published_is_reported_as_failed(tmp_path):
    gate, path, report = tmp_path / "gate", tmp_path / "taken.zarr", tmp_path / "run.json"
    run = oc.submit(held_factor(gate), path, max_tile=16, report=report)
    eventually(lambda: run.progress > 0.2)
    path.mkdir()
    (path / "notes.txt").touch()
    gate.touch()
    with pytest.raises(oc.OutputExistsError):
        run.result()
    found = json.loads(report.read_text())
    assert (found["status"], found["output"], found["resumable"]) == ("failed", str(path), True)


def test_the_log_tells_of_a_stall(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    monkeypatch.setattr(progress_bars, "LOG_SECONDS", 0.01)
    monkeypatch.setattr("outcore.scheduling.running.progress.STALL_SECONDS", 0.1)
    run = oc.submit(held_factor(tmp_path / "gate"), max_tile=16, progress=True, threads=1)
    eventually(lambda: "waiting on 1 task of cholesky" in log.getvalue())
    (tmp_path / "gate").touch()
    run.result()
    assert "no progress" not in log.getvalue().splitlines()[-1]
