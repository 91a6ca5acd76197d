"""Python for Windows, under Wine. Dask's worker processes do not start there."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from programs import need

import outcore as oc
from helpers import ROOT

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]
PYTHON = ROOT / ".tools" / "windows" / "python.exe"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    need("wine", "wineserver")
    if not PYTHON.exists():
        pytest.skip("there is no Python for Windows")
    environment = os.environ | {
        "WINEPREFIX": str(tmp_path_factory.mktemp("wine")),
        "WINEDEBUG": "-all",
        # NumPy needs Microsoft's C library. The others would open dialogs that offer downloads.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=;winedbg.exe=d",
        "WINEPATH": f"Z:{PYTHON.parent}/Library/bin",
        "PYTHONPATH": f"Z:{ROOT}",
    }

    def run(*command, folder=ROOT):
        streams = {"input": b"", "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(["wine", *command], cwd=folder, env=environment, **streams)
        assert done.returncode == 0, done.stdout.decode(errors="replace")[-4000:]

    run("winecfg", "-v", "win10")
    yield lambda *arguments, **options: run(PYTHON, *arguments, **options)
    subprocess.run(["wineserver", "--kill"], env=environment)


def test_a_job_is_killed_and_resumed_and_its_files_open_on_linux(python, tmp_path):
    python(Path(__file__).with_name("windows_job.py"), folder=tmp_path)
    matrix = np.load(tmp_path / "codes.npy") / 250.0
    expected = np.linalg.cholesky(matrix @ matrix.T + np.eye(600))
    np.testing.assert_allclose(oc.open(tmp_path / "factor.zarr").compute(), expected, atol=1e-9)
    np.testing.assert_allclose(np.load(tmp_path / "factor.npy"), expected, atol=1e-9)
    assert (scipy.io.mmread(tmp_path / "square.mtx").toarray() == np.eye(900, k=2)).all()


def test_the_tests_of_stores_and_files_pass(python):
    jobs = [f"scheduling/jobs/test_{name}.py" for name in ("store_formats", "integrity")]
    files = [*jobs, "storage/formats/test_exporting.py"]
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *(f"tests/{each}" for each in files))
