"""What editors and `help` show of the API."""

import dataclasses
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import outcore as oc
from outcore.scheduling.options import Options

SEGMENT_FUNCTIONS = [name for name in oc.__all__ if "segment_" in name]
# Each line that ends in `type: ignore` must be an error, or mypy reports the comment as unused.
PROGRAM = """
from typing import assert_type

import numpy as np
import outcore as oc

options = oc.RunOptions(memory="1GiB", threads=2)
a = assert_type(oc.open("a.npy", decode=False), oc.Tensor)
gram = assert_type((2 * a.T @ a - 1)[:5].sum(0).cumsum(), oc.Tensor)
assert_type(oc.save(gram, "gram.zarr", key="x", **options), oc.Tensor)
assert_type(oc.save(np.eye(2), "eye.zarr", overwrite=True), oc.Tensor)
factor = assert_type(oc.save(oc.cho_factor(a), "factor.zarr"), oc.Factor)
assert_type(oc.open("factor.zarr", kind=oc.Factor).solve([1.0]), oc.Tensor)
codes = assert_type(oc.save(oc.quantize(a)[::2], "codes.zarr"), oc.QuantizedTensor)
assert_type(oc.dequantize(oc.open("codes.zarr", kind=oc.QuantizedTensor)), oc.Tensor)
assert_type(oc.quantized_matmul(codes, codes.T), oc.QuantizedTensor)
assert_type(oc.segment_sum(a, [0, 1], num_segments=2, skipna=True), oc.Tensor)
assert_type(oc.plan(factor, workers=2, **options), oc.Plan)
assert_type(oc.submit(a, "a.zarr", dims=["x"], progress=False), oc.Run)

a.compute(memroy="1GiB")  # type: ignore[call-arg]
oc.svd(a, 2, threads="two")  # type: ignore[arg-type]
oc.save(a, "a.zarr", workers=2)  # type: ignore[call-overload]
oc.unsorted_segment_cumsum(a, [0, 1])  # type: ignore[call-arg]
factor.T  # type: ignore[attr-defined]
"""


@pytest.mark.integration
def test_mypy_knows_the_types_in_a_users_program():
    flags = ["--follow-imports=silent", "--warn-unused-ignores", "--ignore-missing-imports"]
    command = [sys.executable, "-m", "mypy", "--config-file=", *flags, "-c", PROGRAM]
    checked = subprocess.run(
        command, cwd=Path(oc.__file__).parents[1], capture_output=True, text=True, check=False
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_typed_options_are_those_that_a_run_takes():
    taken = {field.name for field in dataclasses.fields(Options)}
    assert {*oc.RunOptions.__annotations__, "workers"} == taken


@pytest.mark.parametrize("name", SEGMENT_FUNCTIONS)
def test_each_segment_function_has_its_own_name_signature_and_example(name):
    function = getattr(oc, name)
    assert function.__name__ == name
    assert f">>> oc.{name}(" in function.__doc__
    assert list(inspect.signature(function).parameters)[:2] == ["data", "ids"]
    assert pickle.loads(pickle.dumps(function)) is function
