"""What a job may replace, and that the old result lasts until the new one is complete."""

import os
import signal

import numpy as np
import pytest
import zarr
from faults import (
    TIMEOUT,
    interrupted_save,
    job_folder,
    matrix,
    script,
    watched_save,
    writings,
)

import outcore as oc
from outcore.scheduling.jobs.upkeep import clean
from outcore.storage.files.locate import locate


def assert_holds(path, values):
    np.testing.assert_array_equal(oc.open(path).compute(), values)


def test_repeating_a_finished_job_does_nothing(source, out):
    oc.save(oc.cholesky(oc.open(source)), out, max_tile=16)
    before = writings(out), out.parent.stat().st_mtime_ns
    assert watched_save(oc.cholesky(oc.open(source)), out) is None
    assert (writings(out), out.parent.stat().st_mtime_ns) == before


@pytest.mark.parametrize("name", ["out.zarr", "out.npy"])
def test_the_old_result_stays_whole_even_as_the_input(name, gate, tmp_path):
    out = tmp_path / name
    oc.save(matrix(), out)
    with pytest.raises(oc.OutputExistsError, match=rf"{name} exists.*overwrite=True"):
        oc.save(oc.open(out) + 1, out)
    interrupted_save(gate.over(oc.open(out) + 1), gate, out, overwrite=True)
    assert_holds(out, matrix())
    assert watched_save(gate.over(oc.open(out) + 1), out, True).tiles_resumed >= 3
    assert_holds(out, matrix() + 1)
    assert list(tmp_path.iterdir()) == [out]


def test_repeating_the_old_job_leaves_the_unfinished_new_one_alone(gate, out):
    oc.save(matrix(), out)
    interrupted_save(gate.over(oc.asarray(matrix() + 1)), gate, out, overwrite=True)
    assert watched_save(matrix(), out) is None
    assert watched_save(gate.over(oc.asarray(matrix() + 1)), out, True).tiles_resumed == 3


def kill_in_publication(out, moment, can_exchange=False):
    """Kill a driver just before it moves the old result aside, or the new one in, or just after."""
    code = f"""
from outcore.storage.files import local
out, moment, renamed = {str(out.resolve())!r}, {moment!r}, []
if not {can_exchange}: local.exchange_paths = lambda *paths: False
def watch(event, arguments):
    if event == "os.rename" and moment == "aside" and arguments[0] == out: os.kill(os.getpid(), 9)
    if event == "os.rename" and moment == "in" and arguments[1] == out: os.kill(os.getpid(), 9)
    if event == "os.rename" and arguments[1] == out: renamed.append(out)
    if event == "shutil.rmtree" and moment == "after" and renamed: os.kill(os.getpid(), 9)
sys.addaudithook(watch)
oc.save(oc.asarray(matrix()) + 1, out, overwrite=True)
"""
    with script(code) as driver:
        output, _ = driver.communicate(timeout=TIMEOUT)
    assert driver.returncode == -signal.SIGKILL, output


@pytest.mark.parametrize(
    ("moment", "can_exchange"), [("aside", False), ("in", False), ("after", False), ("after", True)]
)
def test_a_crash_during_publication_is_made_good_with_no_work(moment, can_exchange, out):
    oc.save(matrix(), out)
    kill_in_publication(out, moment, can_exchange)
    if moment != "in":
        assert_holds(out, matrix() + (moment == "after"))
    assert watched_save(oc.asarray(matrix()) + 1, out, True) is None
    assert_holds(out, matrix() + 1)
    assert list(out.parent.iterdir()) == [out]


def test_clean_completes_a_publication_rather_than_lose_both_results(out):
    oc.save(matrix(), out)
    kill_in_publication(out, "in")
    assert [each.outcome for each in clean(locate(out), None, False)] == ["moved into place"]
    assert_holds(out, matrix() + 1)


def test_what_was_put_at_the_output_after_a_crash_is_not_replaced(out):
    kill_in_publication(out, "in")
    out.mkdir()
    (out / "thesis.tex").write_text("years")
    with pytest.raises(oc.OutputExistsError, match="no Zarr metadata"):
        oc.save(oc.asarray(matrix()) + 1, out, overwrite=True)
    out.rename(out.with_name("kept"))
    assert watched_save(oc.asarray(matrix()) + 1, out).tiles_computed == 0
    assert_holds(out, matrix() + 1)


def test_what_was_put_at_the_output_during_the_run_is_not_replaced(gate, out):
    gate.hold(after=0)
    run = oc.submit(gate.over(oc.asarray(matrix())), out)
    gate.held()
    out.write_text("mine")
    gate.open()
    with pytest.raises(oc.OutputExistsError):
        run.result(TIMEOUT)
    assert out.read_text() == "mine"


@pytest.mark.parametrize("name", ["out.zarr", "out.zarr.outcore-job"])
def test_a_folder_that_is_no_store_is_never_replaced(name, out):
    (folder := out.with_name(name)).mkdir()
    (folder / "thesis.tex").write_text("years")
    with pytest.raises(oc.OutputExistsError, match=name):
        oc.save(matrix(), out, overwrite=True)
    assert list(out.parent.rglob("*")) == [folder, folder / "thesis.tex"]


def test_a_special_file_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe.npy")
    with pytest.raises(oc.OutputExistsError, match="not a regular file"):
        oc.save(matrix(), tmp_path / "pipe.npy", overwrite=True)


def test_an_empty_folder_and_missing_parents_are_no_obstacle(out):
    out.mkdir()
    for path in (out, out.parent / "new" / "deeper" / "a.zarr"):
        oc.save(matrix(), path)
        assert_holds(path, matrix())


def test_a_parent_that_is_a_file_is_named(source):
    with pytest.raises(oc.OutcoreError, match=r"a\.npy"):
        oc.save(matrix(), source / "a.zarr")


@pytest.mark.parametrize("name", ["a.zarr", "a.npy"])
def test_a_link_is_written_through(name, gate, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (link := tmp_path / name).symlink_to(disk / name)
    oc.save(matrix(), link)
    assert watched_save(matrix(), link) is None
    interrupted_save(gate.over(oc.asarray(-matrix())), gate, link, overwrite=True)
    assert [each.folder.path for each in clean(locate(link), None, True)] == [
        str(job_folder(disk.resolve() / name))
    ]
    oc.save(gate.over(oc.asarray(-matrix())), link, overwrite=True)
    assert link.is_symlink()
    assert_holds(disk / name, -matrix())


def test_an_output_inside_an_input_is_refused_but_beside_it_in_a_group_is_not(tmp_path, out):
    group = tmp_path / "group.zarr"
    zarr.create_group(group).create_array("x", data=matrix())
    stored, member = oc.save(matrix(), out), oc.open(group, "x")
    for tensor, path in [(stored, out / "c" / "y"), (member, group / "x" / "y")]:
        with pytest.raises(oc.OutcoreError, match="inside the input"):
            oc.save(tensor + 1, path, overwrite=True)
    oc.save(member + 1, group / "y")
    np.testing.assert_array_equal(zarr.open_group(group, mode="r")["y"][:], matrix() + 1)


@pytest.mark.parametrize(
    ("source", "inside", "outside"),
    [
        ("in", "in/out.parquet", "in.parquet"),
        (["in/a", "in/b"], "in/b/out.parquet", "in/out.parquet"),
        ("in/*/*.parquet", "in/c/out.parquet", "in/a/out.csv"),
        ("in/**/*.parquet", "link/out.parquet", "in/out.npy"),
        ("in/*", "in/a/deep/out.parquet", "out.parquet"),
        ("text/*.csv", "text/out.csv", "text/out.parquet"),
    ],
)
def test_an_output_that_would_become_part_of_its_input_is_refused(
    source, inside, outside, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("in/a/0.parquet", "in/b/0.parquet", "text/0.csv", "text/1.csv"):
        oc.save([1, 2], name, key="x")
    os.symlink("in", "link")
    ids, _ = oc.group_ids(source, "x")
    for tensor in (oc.open(source, "x") * 1, ids, (ids * 1).persist()):
        with pytest.raises(oc.OutcoreError, match=r"inside the input.*use another path"):
            oc.save(tensor, inside, overwrite=True)
    for _ in range(2):
        assert oc.save(oc.open(source, "x") * 1, outside, overwrite=True).shape == (4,)


def test_saving_with_a_key_never_drops_the_other_arrays_of_a_group(out):
    oc.save(matrix(), out, key="x")
    with pytest.raises(oc.OutputExistsError, match="also holds x"):
        oc.save(matrix(), out, overwrite=True, key="y")
    assert oc.save(-matrix(), out, overwrite=True, key="x")[0, 0].compute() == -matrix()[0, 0]


def test_two_jobs_cannot_share_an_output(gate, out):
    tensor = gate.over(oc.asarray(matrix()))
    gate.hold(after=2)
    first = oc.submit(tensor, out, max_tile=16)
    gate.held()
    for second in (tensor, -tensor):
        with pytest.raises(oc.OutputExistsError, match="another running job"):
            oc.save(second, out, overwrite=True)
    with script(f"oc.save(-matrix(), {str(out)!r}, overwrite=True)") as other:
        assert "another running job" in other.communicate(timeout=TIMEOUT)[0]
    gate.open()
    np.testing.assert_array_equal(first.result(TIMEOUT).compute(), matrix())
