"""Scratch in a tmpfs would take memory that the budget does not count."""

import tempfile
from types import SimpleNamespace

import dask
import numpy as np
import psutil
import pytest

import outcore as oc
from outcore.base import temporary


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The system's temporary folder, which is in memory, and its folder for large files."""
    small, large = tmp_path / "tmp", tmp_path / "var"
    small.mkdir(), large.mkdir()
    mounts = [SimpleNamespace(mountpoint=str(small.resolve()), fstype="tmpfs")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(tempfile, "tempdir", str(small))
    monkeypatch.setattr(temporary, "_FOR_LARGE_FILES", str(large))
    monkeypatch.delenv("TMPDIR", raising=False)
    with dask.config.set({"temporary-directory": None}):
        yield small, large


def test_scratch_goes_to_the_folder_for_large_files(folders):
    persisted = (oc.eye(1500) + 1).persist(memory="16MiB")
    assert [any(folder.iterdir()) for folder in folders] == [False, True]
    assert persisted[0, 0].item() == 2


def test_a_temporary_folder_in_memory_takes_only_what_the_budget_spares(folders, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(folders[0]))
    tensor = oc.eye(1500) + 1
    with pytest.raises(oc.BudgetError, match="which is in memory; give scratch="):
        tensor.persist(memory="16MiB")
    for options in ({"memory": "16MiB", "scratch": folder} for folder in folders):
        assert tensor.persist(**options)[0, 0].item() == 2
    np.testing.assert_array_equal(tensor.persist(memory="1GiB")[0, :2].compute(), [2, 1])
