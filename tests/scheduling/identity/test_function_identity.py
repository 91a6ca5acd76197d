"""Whatever a user's function can reach changes its job's identity, or counts as untracked."""

import importlib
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
from users_functions import EVERYDAY, FOLLOWED, UNTRACKED, identify_function, identity_of

import outcore as oc
from outcore.base import installed
from outcore.scheduling.identity import versions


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
    assert not before.untracked
    assert before.functions != after.functions
    assert before == again or "file" in kind  # Writing a file again changes its time.


@pytest.mark.parametrize("kind", UNTRACKED)
def test_what_has_no_fingerprint_is_named(kind):
    code, what = UNTRACKED[kind]
    assert f" uses {what}, which cannot be fingerprinted" in identify_function(code).untracked


@pytest.mark.parametrize("kind", EVERYDAY)
def test_an_everyday_function_is_tracked(kind):
    identity = identify_function(EVERYDAY[kind])
    assert not identity.untracked
    assert identity == identify_function(EVERYDAY[kind])


@pytest.mark.integration
def test_identities_are_the_same_in_another_process(tmp_path):
    code = f"""
import json, sys; sys.dont_write_bytecode = True
sys.path.append({str(Path(__file__).parent)!r})
from users_functions import *
from outcore.base import installed
installed._FOLDERS += ({str(tmp_path / "package")!r},)
codes = [v for k, v in (FOLLOWED | EVERYDAY).items() if "file" not in k]
found = [identify_function(each).record for each in codes]
print(json.dumps(found + [identify_function(each).untracked for each, _ in UNTRACKED.values()]))
"""
    first, second = (json.loads(output_of(code, env={"PYTHONHASHSEED": seed})) for seed in "12")
    assert first == second


def test_a_ufunc_counts_by_its_library_or_by_its_code():
    x = oc.asarray(np.arange(3.0))
    pairs = [(np.exp2, scipy.special.exp2), (scipy.special.erf, scipy.special.erfc)]
    for one, other in pairs:
        assert identity_of(one(x)) != identity_of(other(x))
        assert not identity_of(other(x)).untracked
    assert not identity_of(scipy.special.erf(x)).functions
    parallel = numba.vectorize(["f8(f8)"], target="parallel")(lambda v: v)
    assert identity_of(parallel(x)).untracked


def test_an_untracked_input_is_passed_on(monkeypatch):
    x = oc.asarray(np.arange(3.0))
    monkeypatch.setattr(x._node.data, "untracked", "the server gives no time")
    assert identity_of(x + 1).untracked == "the server gives no time"
    assert identity_of(oc.map_blocks(lambda v: x.compute(), [1.0] * 3, dtype=float)).untracked


@pytest.mark.parametrize("upgraded", ["gadget", "widget"])
def test_an_upgrade_of_a_library_that_a_function_calls_is_noticed(upgraded, tmp_path, monkeypatch):
    (site := tmp_path / "package").mkdir()
    (site / "gadget.py").write_text("def double(x):\n import widget\n return x * widget.K")
    monkeypatch.syspath_prepend(site)

    def install(name, version):
        (info := site / f"{name}.dist-info").mkdir(exist_ok=True)
        needs = "Requires-Dist: widget" if name == "gadget" else ""
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{needs}")
        (info / "top_level.txt").write_text(name)
        versions._read_metadata.cache_clear()

    (site / "widget.py").write_text("K = 2")
    install("gadget", 1)
    install("widget", 1)
    versions._list_distributions.cache_clear()
    gadget = importlib.import_module("gadget")
    tensor = oc.map_blocks(lambda x: gadget.double(x), np.ones(3))
    oc.save(tensor, "out.zarr")
    install(upgraded, 2)
    with pytest.raises(oc.OutputExistsError, match=f"uses {upgraded}, which was 1 and is now 2"):
        oc.save(tensor, "out.zarr")
    del sys.modules["gadget"], sys.modules["widget"]


def test_a_function_depends_on_the_libraries_that_it_uses_and_on_no_others():
    libraries = identity_of(oc.map_blocks(lambda x: scipy.special.erf(x), [1.0])).libraries
    assert libraries == {"numpy": np.__version__, "scipy": scipy.__version__}
    assert not identity_of(oc.eye(2) + 1).libraries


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
