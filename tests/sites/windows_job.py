"""A user's whole job, which test_windows.py runs in Python for Windows."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import outcore as oc


def outcore(*arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "outcore", *arguments], capture_output=True)
    assert done.returncode == status, done.stderr
    return done.stdout.decode()


def stall(block):
    while os.path.exists("hold") and os.path.exists("passed"):
        Path("stalled").touch()
        time.sleep(1)
    Path("passed").touch()
    return block


stall.__dask_tokenize__ = lambda: "stall"
# These hold the bytes that a file opened as text would change: CR, LF and Ctrl-Z.
codes = (np.arange(600 * 600) % 251).astype("uint8").reshape(600, 600)
if len(sys.argv) == 1:
    np.save("codes.npy", codes)
copy = oc.map_blocks(stall, oc.open("codes.npy"), dtype="uint8")
options = {"max_tile": 200, "threads": 1, "report": "run.json"}
if len(sys.argv) > 1:
    oc.save(copy, r"a folder\copy.zarr", **options)
    sys.exit("it was to be killed")

Path("hold").touch()
with subprocess.Popen([sys.executable, __file__, "stall"]) as first:
    try:
        while not os.path.exists("stalled"):
            assert first.poll() is None
            time.sleep(0.1)
        assert "in use" in outcore("clean", "a folder")
    finally:
        first.kill()
os.remove("hold")
assert json.loads(outcore("status", r"a folder\copy.zarr", "--json"))["tiles"] == 1
assert (oc.save(copy, "a folder/copy.zarr", **options).compute() == codes).all()
assert json.loads(Path("run.json").read_text())["tiles"]["resumed"] == 1
assert os.listdir("a folder") == ["copy.zarr"]

matrix = oc.open(Path("a folder/copy.zarr").resolve().as_uri()) / 250.0
gram = oc.add_diagonal(matrix @ matrix.T, 1)
for name in ("factor.zarr", "factor.npy"):
    oc.save(gram, name, max_tile=256)
    oc.save(oc.cholesky(gram), name, overwrite=True, memory="16MiB", max_tile=256)
assert "is sound" in outcore("verify", "factor.zarr")

sp.save_npz("band.npz", sp.eye_array(900, k=1, format="csr"))
outcore("sparse-matmul", "band.npz", "band.npz", "-o", "square.mtx", "--report", "run.html")
