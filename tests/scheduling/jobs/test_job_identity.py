"""Tiles are reused only by the job that made them."""

import functools
import sys

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from faults import TIMEOUT, interrupted_save, job_folder, matrix, output_of, watched_save

import outcore as oc
from outcore.base import installed
from outcore.scheduling.identity import identify


def npy_file(folder, values):
    np.save(folder / "in.npy", values)
    return oc.open(folder / "in.npy")


def foreign_zarr(folder, values):
    if not (path := folder / "in.zarr").exists():
        zarr.create_array(path, shape=values.shape, dtype=values.dtype, chunks=(16, 16))
    zarr.open_array(path, mode="r+")[:] = values  # the metadata stays as it is
    return oc.open(path)


INPUTS = {
    "npy": (npy_file, "in.npy changed"),
    "foreign zarr": (foreign_zarr, "in.zarr changed"),
    "store": (lambda folder, values: oc.save(values, folder / "in.zarr", True), "in.zarr changed"),
    "numpy": (lambda _, values: oc.asarray(values), "an input in memory changed"),
    "scipy": (lambda _, values: oc.asarray(sp.csr_array(values)).todense(), "in memory changed"),
    "dask": (lambda _, values: oc.asarray(da.from_array(values, 16, "x")), "Dask array changed"),
}


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("kind", INPUTS)
def test_a_changed_input_is_named_and_never_reused(kind, finished, gate, tmp_path, out):
    make, message = INPUTS[kind]
    tensor, changed = gate.over(make(tmp_path, matrix())), matrix()
    oc.save(tensor, out) if finished else interrupted_save(tensor, gate, out)
    changed[0, 0] += 1
    tensor = gate.over(make(tmp_path, changed))
    with pytest.raises(oc.OutputExistsError if finished else oc.InputChangedError, match=message):
        oc.save(tensor, out)
    assert watched_save(tensor, out, overwrite=True).tiles_resumed == 0
    np.testing.assert_array_equal(oc.open(out).compute(), changed)


@pytest.mark.parametrize(
    "change", [lambda x: x * 3, lambda x: x + 2, lambda x: x.T * 2, lambda x: x[::-1] * 2]
)
def test_a_changed_computation_is_refused_and_the_old_job_still_resumes(change, source, gate, out):
    interrupted_save(gate.over(oc.open(source) * 2), gate, out)
    with pytest.raises(oc.InputChangedError, match=r"changed.*overwrite=True"):
        oc.save(gate.over(change(oc.open(source))), out)
    assert watched_save(gate.over(oc.open(source) * 2), out).tiles_resumed == 3


@pytest.mark.parametrize("kind", ["npy", "foreign zarr", "store"])
def test_a_store_names_no_path_of_its_inputs(kind, tmp_path, out):
    (folder := tmp_path / "confidential").mkdir()
    oc.save(INPUTS[kind][0](folder, matrix()) + 1, out, scratch=folder / "scratch")
    text = (out / "zarr.json").read_text()
    assert [word for word in ("confidential", "in.npy", "in.zarr") if word in text] == []


def test_another_outcore_does_not_resume(source, gate, out, monkeypatch):
    interrupted_save(gate.over(oc.open(source)), gate, out)
    monkeypatch.setattr(identify, "__version__", "99")
    with pytest.raises(oc.InputChangedError, match=f"made by outcore {oc.__version__}"):
        oc.save(gate.over(oc.open(source)), out)


# In each, `f` multiplies by N.
FUNCTIONS = {
    "code": "def f(x): return x * N",
    "global": "k = N\ndef f(x): return x * k",
    "closure": "f = (lambda k: lambda x: x * k)(N)",
    "default": "def f(x, *, k=N): return x * k",
    "helper": "def g(x): return x * N\ndef f(x): return g(x)",
    "nested": "k = N\ndef f(x): return sum([x * k for _ in 'a'])",
    "array": "k = np.full(5000, 7); k[2500] = N\ndef f(x): return x * k[2500]",
    "mask": "k = np.ma.array([1] * 3, mask=np.arange(3) >= N)\ndef f(x): return x * k.sum()",
    "set": "k = {'a', 'b', N}\ndef f(x): return x * (2 if 2 in k else 3)",
    "partial": "f = functools.partial(np.multiply, N)",
    "cached": "@functools.cache\ndef g(): return N\ndef f(x): return x * g()",
    "object": "class F:\n def __call__(self, x): return x * self.k\nf = F(); f.k = N",
    "base class": "class B: k = N\nclass F(B):\n def m(self, x): return x * self.k\nf = F().m",
    "decorated method": (
        "def d(g): return functools.wraps(g)(lambda *a: g(*a))\n"
        "class F:\n @d\n def m(self, x): return x * self.k\no = F(); o.k = N; f = o.m"
    ),
    "module": "from own_package import inner\ndef f(x): return inner.scale(x)",
    "submodule": "import own_package.inner\ndef f(x): return own_package.inner.scale(x)",
    "late import": "def f(x):\n from own_package.inner import scale\n return scale(x)",
    "installed": "from own_package.inner import scale as f",
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_changed_function_is_named(kind, gate, tmp_path, out, monkeypatch):
    (package := tmp_path / "own_package").mkdir()
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    if kind == "installed":
        monkeypatch.setattr(installed, "_FOLDERS", (*installed._FOLDERS, str(package)))

    def tensor(factor):
        (package / "inner.py").write_text(f"K = {factor}\ndef scale(x): return x * K")
        for name in ("own_package", "own_package.inner"):
            sys.modules.pop(name, None)
        names = {"np": np, "functools": functools, "__name__": "users_script"}
        exec(FUNCTIONS[kind].replace("N", str(factor)), names)
        return gate.over(oc.map_blocks(names["f"], matrix(), dtype=float))

    interrupted_save(tensor(2), gate, out)
    with pytest.raises(oc.InputChangedError, match="the function"):
        oc.save(tensor(3), out)
    assert watched_save(tensor(2), out).tiles_resumed >= 3
    np.testing.assert_array_equal(oc.open(out).compute(), matrix() * 2)


def test_an_unchanged_function_resumes_under_another_hash_seed(gate, out):
    code = f"""
import dataclasses, enum, logging, re, threading, scipy.special
class Mode(enum.Enum): FAST = "fast"
@dataclasses.dataclass(frozen=True)
class Settings: names: frozenset; mode: Mode
settings, lock = Settings(frozenset("abcdefg"), Mode.FAST), threading.Lock()
log, word = logging.getLogger("mine"), re.compile("a+")
def f(x):
    with lock: log.debug(word.pattern)
    return scipy.special.erf(x) * len(settings.names) * ("a" in {{"a", "b", "c", "d"}})
gate = Gate({gate.folder!r})
tensor, out = gate.over(oc.map_blocks(f, oc.map_blocks(np.sin, matrix()))), {str(out)!r}
"""
    output_of(code + "interrupted_save(tensor, gate, out)", env={"PYTHONHASHSEED": "1"})
    resume = "# moved down\n" + code + "print(watched_save(tensor, out).tiles_resumed)"
    assert int(output_of(resume, env={"PYTHONHASHSEED": "2"})) >= 3


@pytest.mark.parametrize("kind", ["npy", "foreign zarr", "store", "numpy"])
def test_a_constant_that_changes_under_a_running_job_is_an_error(kind, gate, tmp_path, out):
    make, values = INPUTS[kind][0], matrix()
    gate.hold(after=2)
    run = oc.submit(gate.over(make(tmp_path, values)), out, max_tile=16, threads=1)
    gate.held()
    values += 1
    make(tmp_path, values)
    gate.open()
    with pytest.raises(oc.IntegrityError if kind == "store" else oc.InputChangedError):
        run.result(TIMEOUT)
    assert not out.exists()


def test_an_input_that_is_out_of_reach_for_a_while_costs_no_tiles(source, gate, out):
    gate.hold(after=8)
    run = oc.submit(gate.over(oc.open(source)), out, max_tile=16, threads=1)
    gate.held()
    folder = source.parent
    moved = folder.rename(folder.with_name(f"{folder.name}-away"))
    gate.open()
    with pytest.raises(oc.InputChangedError, match=r"a\.npy"):
        run.result(TIMEOUT)
    moved.rename(folder)
    assert watched_save(gate.over(oc.open(source)), out).tiles_resumed == 9
    assert not job_folder(out).exists()
