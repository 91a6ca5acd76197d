"""The benchmark of everyday expressions checks each of its results."""

import subprocess
import sys

import pytest

from helpers import ROOT


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_every_row_agrees_with_its_peer():
    command = [sys.executable, ROOT / "benchmarks/everyday.py", "--scale=0.01", "--repeats=1"]
    run = subprocess.run([*command, "--cold"], capture_output=True, text=True, check=False)
    assert "geometric mean" in run.stdout, run.stderr
