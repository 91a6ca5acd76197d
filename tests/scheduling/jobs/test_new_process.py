"""Every kind of store and output opens in a process that has imported nothing but outcore."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from faults import HERE

import outcore as oc

# Each path is opened in a child of its own, so that no import that one needs can help the next.
PROGRAM = """
import json, os, sys
import outcore as oc

def summarize(found):
    if isinstance(found, oc.Factor):
        return found.logdet().item()
    found = oc.dequantize(found) if isinstance(found, oc.QuantizedTensor) else found
    return [found.dtype.name, found.todense().compute().astype("float64").tolist()]

if __name__ == "__main__":
    oc.open, oc.Factor, oc.QuantizedTensor, oc.dequantize
    for path, key in json.loads(sys.argv[1]):
        if not os.fork():
            is_bare = path.endswith(".bin")
            found = oc.immutable_const(path, key, (2, 2)) if is_bare else oc.open(path, key)
            print(json.dumps(summarize(found)))
            sys.exit()
        assert os.wait()[1] == 0, path
"""
VALUES = np.array([[4.0, 0], [0, 2]])
pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")


def assert_open_alike(places):
    places = [(str(path), key) for path, key in places]
    command = [sys.executable, "-c", PROGRAM, json.dumps(places)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    exec(PROGRAM, program := {"__name__": "here"})
    for (path, key), line in zip(places, done.stdout.splitlines(), strict=True):
        is_bare = path.endswith(".bin")
        found = oc.immutable_const(path, key, (2, 2)) if is_bare else oc.open(path, key)
        assert json.loads(line) == program["summarize"](found), path


def test_every_released_store_opens():
    stores = sorted(HERE.glob("stores/*/*.zarr"))
    assert len(stores) >= 8
    assert_open_alike((path, None) for path in stores)


def test_every_kind_of_store_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    halves = oc.asarray(VALUES, "bfloat16")
    tensors = {
        "float16": VALUES.astype("float16"),
        "bfloat16": halves,
        "sparse": sp.csr_array(VALUES),
        "codes": oc.quantize(oc.asarray(VALUES, "float32")),
        "ranges": oc.quantize(oc.asarray(VALUES, "float32"), axis=0, dtype="int8"),
        "factor": oc.cho_factor(VALUES),
    }
    for name, tensor in tensors.items():
        oc.save(tensor, f"{name}.zarr")
    oc.save(halves, "group.zarr", key="a")
    oc.save(halves, "a.bin")
    shutil.make_archive("zipped", "zip", "bfloat16.zarr")
    names = [*(f"{name}.zarr" for name in tensors), "group.zarr", "zipped.zip"]
    assert_open_alike([*((name, None) for name in names), ("a.bin", "bfloat16")])


@pytest.mark.integration
def test_every_other_output_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matrix, frame = sp.csr_array(VALUES), pd.DataFrame(index=["a", "b"])
    zarr.create_group("v2.zarr", zarr_format=2)
    saves = {
        "a.npy": (VALUES, {}),
        "a.mtx": (VALUES, {}),
        "a.mtx.gz": (matrix, {}),
        "a.npz": (matrix, {}),
        "csr.zarr": (matrix, {"format": "anndata"}),
        "cells.zarr": (matrix, {"obs": frame}),
        "dense-cells.zarr": (VALUES, {"var": frame}),
        "named.zarr": (VALUES, {"dims": ["x", "y"], "coords": {"x": [5, 6]}}),
        "v2.zarr/a": (VALUES, {}),
        "sparse-factor.zarr": (oc.cho_factor(matrix), {}),
        **{f"a.{end}": (VALUES[0], {}) for end in ("parquet", "csv", "tsv")},
    }
    for name, (tensor, options) in saves.items():
        oc.save(tensor, name, **options)
    assert_open_alike((name, None) for name in saves)
