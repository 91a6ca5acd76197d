"""Whatever a user's function can reach changes its job's identity, or puts it in doubt."""

import json
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
import scipy.special
from faults import output_of
from users_functions import DOUBTED, EVERYDAY, FOLLOWED, identify_function, identity_of

import outcore as oc
from outcore.base import installed

# These are the digests that outcore 0.1.0 gave to the everyday functions.
RELEASED = json.loads(Path(__file__).with_name("released_functions.json").read_text())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(installed, "_FOLDERS", (*installed._FOLDERS, str(tmp_path / "package")))
    for module in (np, sys.modules["builtins"]):
        monkeypatch.setattr(module, "scale", 0, raising=False)


@pytest.mark.parametrize("kind", FOLLOWED)
def test_a_value_that_a_function_can_reach_changes_its_identity(kind):
    before, again, after = (identify_function(FOLLOWED[kind], k) for k in (2, 2, 3))
    assert "doubt" not in before
    assert before["functions"] != after["functions"]
    assert before == again or "file" in kind  # Writing a file again changes its time.


@pytest.mark.parametrize("kind", DOUBTED)
def test_what_has_no_fingerprint_is_named_in_a_doubt(kind):
    code, what = DOUBTED[kind]
    assert f" uses {what}, which cannot be fingerprinted" in identify_function(code)["doubt"]


@pytest.mark.parametrize("kind", EVERYDAY)
def test_an_everyday_function_has_no_doubt_and_its_released_digest(kind):
    identity = identify_function(EVERYDAY[kind])
    assert "doubt" not in identity
    if [list(sys.version_info[:3]), np.__version__, scipy.__version__] == RELEASED["versions"]:
        assert identity["functions"][0][1] == RELEASED["digests"][kind]


@pytest.mark.integration
def test_identities_are_the_same_in_another_process(tmp_path):
    code = f"""
import json, sys; sys.dont_write_bytecode = True
from users_functions import *
from outcore.base import installed
installed._FOLDERS += ({str(tmp_path / "package")!r},)
codes = [v for k, v in (FOLLOWED | EVERYDAY).items() if "file" not in k]
found = [identify_function(each) for each in codes]
print(json.dumps(found + [identify_function(each)["doubt"] for each, _ in DOUBTED.values()]))
"""
    first, second = (json.loads(output_of(code, env={"PYTHONHASHSEED": seed})) for seed in "12")
    assert first == second


def test_a_ufunc_counts_by_its_library_or_by_its_code():
    x = oc.asarray(np.arange(3.0))
    pairs = [(np.exp2, scipy.special.exp2), (scipy.special.erf, scipy.special.erfc)]
    for one, other in pairs:
        assert identity_of(one(x)) != identity_of(other(x))
        assert "doubt" not in identity_of(other(x))
    assert not identity_of(scipy.special.erf(x))["functions"]  # It counted by name in 0.1.0 too.
    parallel = numba.vectorize(["f8(f8)"], target="parallel")(lambda v: v)
    assert "doubt" in identity_of(parallel(x))


def test_the_doubt_of_an_input_is_passed_on(monkeypatch):
    x = oc.asarray(np.arange(3.0))
    monkeypatch.setattr(x._node.data, "doubt", "the server gives no time")
    assert identity_of(x + 1)["doubt"] == "the server gives no time"
    assert "doubt" in identity_of(oc.map_blocks(lambda v: x.compute(), [1.0] * 3, dtype=float))


def solve(x, k):
    factor = sp.linalg.splu(sp.csc_array(np.eye(3) / k))
    return oc.map_blocks(lambda v: factor.solve(v), x, whole_axes=[0])


def read(x, k):
    Path("k.txt").write_text(str(k))
    return oc.map_blocks(lambda v: v * np.loadtxt("k.txt"), x)


STALE = {
    "compiled object": solve,
    "ufunc": lambda x, k: numba.vectorize(["f8(f8)"])(lambda v: v * k)(x),
    "file": read,
    "downstream": lambda x, k: oc.save(read(x, k), "up.zarr", overwrite=True) + 1,
    "hint on a": lambda _, k: oc.sparse_matmul([[0.0, 1]], [[np.nan], [1]], a_is_sparse=k == 2),
    "hint on b": lambda _, k: oc.sparse_matmul([[np.nan, 1]], [[0.0], [1]], b_is_sparse=k == 2),
}


@pytest.mark.filterwarnings("ignore::outcore.OutcoreWarning")
@pytest.mark.parametrize("kind", STALE)
def test_save_agrees_with_compute_after_a_change(kind):
    results = []
    for k in (2, 3):
        tensor = STALE[kind](oc.asarray(np.arange(3.0)), k)
        results.append(oc.save(tensor, "out.zarr", overwrite=True).compute())
        np.testing.assert_array_equal(results[-1], tensor.compute())
    assert not np.array_equal(*results)
