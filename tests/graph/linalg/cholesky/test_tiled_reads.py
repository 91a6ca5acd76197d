"""A tiled factorization reads what its plan says."""

import json

import numpy as np
import pytest

import outcore as oc


@pytest.mark.parametrize("max_tile", [300, 500])
def test_tiles_that_are_no_multiple_of_a_slab(max_tile, tmp_path):
    np.save(tmp_path / "a.npy", np.eye(2000, dtype="float32") * 2000 + 1)
    factor, report = oc.cholesky(oc.open(tmp_path / "a.npy")), tmp_path / "report.json"
    oc.save(factor, tmp_path / "f.zarr", max_tile=max_tile, threads=2, report=report)
    figures = json.loads(report.read_text())
    planned = figures["planned"]["bytes_read"]
    assert figures["measured"]["bytes_read"] == pytest.approx(planned, rel=0.05)
