"""The cases recorded from TensorFlow."""

import json
from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
from partial_runs import split_every_tile

import outcore as oc
from helpers import GOLDEN, keep_quick
from strict_runs import shuffle_tasks

CASES = json.loads((GOLDEN / "cases.json").read_text())


def load(op, reference):
    with np.load(GOLDEN / f"{op}.npz") as arrays:
        array = arrays[reference["key"]]
    return array.view(ml_dtypes.bfloat16) if reference["dtype"] == "bfloat16" else array


def assert_matches(actual, expected, tolerance):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.name in ("float16", "bfloat16"):
        actual, expected = actual.astype("float32"), expected.astype("float32")
    if tolerance.get("exact"):
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual, expected, **tolerance)


def check(case, folder, **options):
    op = case["op"]
    inputs = {name: load(op, reference) for name, reference in case["inputs"].items()}
    if op == "ImmutableConst":
        inputs.pop("file_bytes").tofile(folder / "constant.bin")
        inputs["memory_region_name"] = str(folder / "constant.bin")
    gradients = case.get("gradients", {})
    inputs |= {name: oc.asarray(inputs[name]) for name in gradients}

    def outputs():
        result = getattr(oc.raw_ops, op)(**inputs, **case["attrs"])
        tensors = list(result) if isinstance(result, tuple) else [result]
        if gradients:
            tensors += oc.grad(result, [inputs[n] for n in gradients], load(op, case["upstream"]))
        with split_every_tile() if options["max_tile"] else nullcontext():
            return oc.compute(*tensors, **options)

    if "error" in case:
        with pytest.raises(oc.OutcoreError):
            outputs()
        return
    for actual, reference in zip(outputs(), [*case["outputs"], *gradients.values()], strict=True):
        assert_matches(actual, load(op, reference), reference.get("tolerance", case["tolerance"]))


@pytest.mark.parametrize("max_tile", [None, 7, 16])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_on_threads(case, max_tile, tmp_path):
    with shuffle_tasks(max_tile) if max_tile else nullcontext():
        check(case, tmp_path, max_tile=max_tile)


@pytest.mark.parametrize("max_tile", keep_quick([None, 7, 16], [16]))
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_on_worker_processes(case, max_tile, tmp_path, client):
    check(case, tmp_path, max_tile=max_tile, client=client)
