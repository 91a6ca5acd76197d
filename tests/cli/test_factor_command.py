"""The factoring commands give remedies that work in a shell."""

import numpy as np
import pytest
from click.testing import CliRunner

from outcore.cli import main


def test_a_triangle_can_be_named(tmp_path, monkeypatch):
    def run(line, status):
        result = CliRunner().invoke(main, [*line.split(), "--quiet"])
        assert result.exit_code == status, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    np.save("a.npy", [[4.0, 2], [0, 3]])
    assert "outcore factor --triangle upper" in run("cholesky a.npy -o l.zarr", 1)
    message = run("factor a.npy -o f.zarr", 1)
    assert "oc." not in message
    for triangle, determinant in ("lower", 12), ("upper", 8):
        assert f"--triangle {triangle}" in message
        printed = run(f"factor a.npy -o {triangle}.zarr --triangle {triangle}", 0)
        assert float(printed.split()[-1]) == pytest.approx(np.log(determinant))
