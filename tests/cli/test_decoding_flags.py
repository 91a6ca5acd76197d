"""The command decodes packed numbers as the library does, and can be told not to."""

import numpy as np
import pytest
import zarr
from click.testing import CliRunner

from outcore.cli import main


@pytest.mark.parametrize(("flags", "expected"), [([], [1, np.nan]), (["--no-decode"], [100, -999])])
def test_convert_decodes_unless_it_is_told_not_to(flags, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    attributes = {"scale_factor": 0.01, "_FillValue": -999}
    zarr.create_array("a.zarr", data=np.int16([100, -999]), attributes=attributes)
    result = CliRunner().invoke(main, ["convert", "a.zarr", "a.npy", *flags])
    assert result.exit_code == 0, result.output
    np.testing.assert_allclose(np.load("a.npy"), expected)
