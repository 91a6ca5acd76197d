"""A file that only looks like an earlier input is not taken for it."""

import os

import numpy as np
import pytest

import outcore as oc


@pytest.mark.parametrize("name", ["out.zarr", "out.npy"])
def test_a_file_of_the_same_size_and_time_makes_another_job(name, tmp_path):
    def save(value, **options):
        np.save(tmp_path / "a.npy", np.full(9, value))
        os.utime(tmp_path / "a.npy", ns=(10**18, 10**18))
        return oc.save(oc.open(tmp_path / "a.npy") * 2, tmp_path / name, **options).compute()[0]

    assert save(1.0) == 2
    with pytest.raises(oc.OutputExistsError, match="a.npy changed" if "zarr" in name else None):
        save(5.0)
    assert save(5.0, overwrite=True) == 10


def test_one_changed_element_is_noticed_though_the_time_is_put_back(tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros(100_000))
    before = path.stat()
    assert oc.save(oc.open(path).sum(), tmp_path / "out.zarr").item() == 0
    with path.open("r+b") as file:
        file.seek(128 + 8 * 5_000)
        file.write(np.float64(7).tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(oc.OutputExistsError, match=r"a\.npy changed"):
        oc.save(oc.open(path).sum(), tmp_path / "out.zarr")
    assert oc.save(oc.open(path).sum(), tmp_path / "out.zarr", overwrite=True).item() == 7


def test_a_path_that_climbs_out_of_a_link_names_what_numpy_opens(tmp_path):
    (tmp_path / "far/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far/inner")
    np.save(tmp_path / "a.npy", [1])
    np.save(tmp_path / "far/a.npy", [2])
    path = f"{tmp_path}/link/../a.npy"
    assert oc.open(path).item() == np.load(path).item() == 2
