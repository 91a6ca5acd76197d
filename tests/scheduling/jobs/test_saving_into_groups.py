"""Saves into one group may overlap or be killed, and its readers still see every member."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from faults import TIMEOUT, output_of

import outcore as oc
from outcore.scheduling.jobs.upkeep import clean
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.locate import locate
from outcore.storage.formats.zarr import consolidated

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore:zarr v3 autosharding", "ignore:Writing zarr v2"
)
COUNTS = np.float32([[1, 2, 0], [3, 0, 4]])


def write_store(version=3):
    xr.Dataset({"t": ("i", np.arange(4.0))}).to_zarr("s.zarr", zarr_format=version)


@pytest.mark.parametrize("version", [2, 3])
def test_xarray_sees_all_of_several_saves_at_once(version):
    write_store(version)

    def save(name):
        oc.save(np.ones((4, 2)), "s.zarr", key=name, dims=["i", "j"], coords={"j": [5, 6]})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, "abcdefgh"))
    assert set(xr.open_zarr("s.zarr", consolidated=True).variables) == set("abcdefghjt")


def test_without_locks_a_late_copy_of_the_metadata_hides_nothing(monkeypatch):
    write_store()
    write = consolidated._write

    def write_after_another_save(*arguments):
        monkeypatch.setattr(consolidated, "_write", write)
        oc.save(np.ones(4), "s.zarr", key="b", dims=["i"])
        write(*arguments)

    monkeypatch.setattr(LocalLocation, "lock_folder", lambda self: nullcontext())
    monkeypatch.setattr(consolidated, "_write", write_after_another_save)
    oc.save(np.ones(4), "s.zarr", key="a", dims=["i"])
    assert set(xr.open_zarr("s.zarr", consolidated=True)) == set("abt")


def test_a_coordinate_that_another_save_adds_meanwhile_is_checked():
    write_store()
    has_begun, may_end = threading.Event(), threading.Event()

    def wait(block):
        has_begun.set()
        may_end.wait(TIMEOUT)
        return block

    labels = {"dims": ["mode"], "coords": {"mode": [1, 2]}}
    run = oc.submit(oc.map_blocks(wait, np.ones(2), dtype=float), "s.zarr", key="a", **labels)
    has_begun.wait(TIMEOUT)
    oc.save(np.ones(2), "s.zarr", key="b", dims=["mode"], coords={"mode": [2, 1]})
    may_end.set()
    with pytest.raises(oc.OutputExistsError, match="coordinate 'mode'"):
        run.result(TIMEOUT)


# A child is killed before its nth change of a name, for each n in turn, and leaves its group.
KILLER = """
import itertools, shutil
save = lambda path: oc.save(np.arange(4), path, {overwrite}, **{labels})
shutil.copytree("s.zarr", "warm.zarr"), save("warm.zarr")
for n in itertools.count():
    shutil.copytree("s.zarr", f"{{n}}.zarr")
    if not os.fork():
        left = [n]
        def watch(event, arguments):
            is_inner = event == "os.rename" and ".outcore-job/" in arguments[1]
            if event in ("os.rename", "os.remove") and not is_inner:
                left[0] -= 1
                if left[0] < 0: os.kill(os.getpid(), 9)
        sys.addaudithook(watch)
        save(f"{{n}}.zarr")
        os._exit(0)
    if not os.wait()[1] or n == 6:
        break
"""


@pytest.mark.filterwarnings("ignore:Failed to open Zarr store with cons", "ignore:Object at")
@pytest.mark.parametrize(
    ("key", "version"),
    [
        ("t", 3),
        *(pytest.param(*each, marks=pytest.mark.integration) for each in [("t", 2), ("u", 3)]),
    ],
)
def test_a_kill_leaves_the_old_member_or_the_new_and_a_rerun_tidies_up(key, version, tmp_path):
    xr.Dataset({"t": ("i", np.ones(4))}).chunk(1).to_zarr("s.zarr", zarr_format=version)
    labels = {"key": key, "dims": ["i"], "coords": {"i": [5, 6, 7, 8]}}
    output_of(KILLER.format(overwrite=True, labels=labels), cwd=tmp_path)
    seen = set()
    for group in sorted(tmp_path.glob("[0-9].zarr")):
        seen.add(tuple(xr.open_zarr(group, chunks=None).t.values))
        oc.save(np.arange(4), group, True, **labels)
        found = xr.open_zarr(group, consolidated=True, chunks=None)
        assert found[key].sel(i=7) == 2
        assert not [*group.rglob("*.partial"), *group.rglob("*.outcore-job")]
    assert seen == {(1, 1, 1, 1), *[(0, 1, 2, 3)] * (key == "t")}


def test_clean_brings_back_the_metadata_of_nested_groups(monkeypatch):
    zarr.create_group("g.zarr").create_group("in").create_array("t", data=np.ones(4), chunks=(1,))
    zarr.consolidate_metadata("g.zarr")

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("outcore.scheduling.jobs.job.update_consolidated", interrupt)
        oc.save(np.arange(6), "g.zarr/in/t", overwrite=True)
    assert zarr.open_group("g.zarr", mode="r")["in/t"][:].tolist() == list(range(6))
    list(clean(locate("g.zarr/in/t"), None, False))
    assert zarr.open_consolidated("g.zarr", mode="r")["in/t"][:].tolist() == list(range(6))


def test_a_groups_attributes_are_not_lost_with_its_only_array():
    zarr.create_group("g.zarr", attributes={"title": "mine"}).create_array("t", data=np.ones(2))
    with pytest.raises(oc.OutputExistsError, match=r"attributes.*g\.zarr/t without key="):
        oc.save(np.zeros(2), "g.zarr", overwrite=True, key="t")
    oc.save(np.zeros(2), "g.zarr/t", overwrite=True)
    assert zarr.open_group("g.zarr", mode="r").attrs["title"] == "mine"


OBS = pd.DataFrame({"n": [1, 2]}, index=["p", "q"])


@pytest.mark.parametrize(
    "part",
    [
        {"layers": {"counts": COUNTS}},
        {"obsm": {"pca": COUNTS}},
        {"uns": {"note": "years"}},
        {"raw": {"X": COUNTS}},
        {"var": pd.DataFrame(index=list("abc"))},
    ],
    ids=lambda part: next(iter(part)),
)
def test_a_new_anndata_does_not_take_the_place_of_one_that_holds_more(part):
    anndata.AnnData(sp.csr_array(COUNTS), obs=OBS, **part).write_zarr("c.zarr")
    logs, (name,) = np.log1p(oc.open("c.zarr")), part
    with pytest.raises(oc.OutputExistsError, match=rf"lose its {name};.*c\.zarr/X without obs="):
        oc.save(logs, "c.zarr", obs=OBS + 1, overwrite=True)
    oc.save(logs, "c.zarr/X", overwrite=True)
    cells = anndata.read_zarr("c.zarr")
    np.testing.assert_allclose(cells.X.toarray(), np.log1p(COUNTS), rtol=1e-6)
    assert cells.raw.shape == (2, 3) if name == "raw" else len(getattr(cells, name))


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_saving_an_anndata_again_keeps_what_was_added_to_it(kind):
    oc.save(kind(COUNTS[:1]), "c.zarr", obs=OBS[:1])
    oc.save(kind(COUNTS), "c.zarr", obs=OBS, overwrite=True)
    oc.save(COUNTS, "c.zarr/layers/counts")
    oc.save(kind(COUNTS), "c.zarr", obs=OBS)
    oc.save(kind(COUNTS * 2), "c.zarr", obs=OBS, overwrite=True)
    with pytest.raises(oc.OutputExistsError, match=r"lose its layers.*delete this one"):
        oc.save(kind(COUNTS), "c.zarr", obs=OBS + 1, overwrite=True)
    cells = anndata.read_zarr("c.zarr")
    np.testing.assert_array_equal(sp.csr_array(cells.X).toarray(), cells.layers["counts"] * 2)
    shutil.rmtree("c.zarr")
    oc.save(kind(COUNTS), "c.zarr", obs=OBS + 1)


@pytest.mark.parametrize("key", ["X", "raw/X"])
def test_only_a_matrix_becomes_x(key):
    anndata.AnnData(COUNTS, raw={"X": COUNTS}).write_zarr("c.zarr")
    with pytest.raises(oc.OutputExistsError, match="needs a matrix"):
        oc.save(np.ones((2, 3, 4)), f"c.zarr/{key}", overwrite=True)
    assert anndata.read_zarr("c.zarr").shape == (2, 3)
