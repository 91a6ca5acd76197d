"""Programs that each define a function `f`, as a user's script would."""

import importlib
import sys
import types
from pathlib import Path

import numpy as np

import outcore as oc
from outcore.scheduling.identity.identify import identify

HEAD = """
import abc, builtins, collections, dataclasses, datetime, enum, functools, importlib, logging, math
import os, pathlib, random, re, sys, threading, time, types, typing, warnings, weakref
import h5py, numba, numpy as np, pandas as pd, scipy.interpolate, scipy.sparse as sp, zarr
import scipy.linalg, scipy.sparse.linalg, scipy.spatial, scipy.special, scipy.stats
import outcore as oc
"""
CALL = "\ndef f(x): return g(x)"

# In each, the result depends on the number that replaces `$`. The modules `mine`, which is the
# user's, and `package`, which counts as installed, hold `K = 1` and `scale(x)`.
FOLLOWED = {
    "function attribute": "def f(x): return x * f.k\nf.k = $",
    "attribute under a decorator": "@np.errstate()\ndef f(x): return x * f.k\nf.k = $",
    "class attribute": "class C: k = $\ndef f(x): return x * C.k",
    "empty subclass": "class B: k = $\nclass C(B): pass\ndef f(x): return x * C.k",
    "metaclass": "class M(type): k = $\nclass C(metaclass=M): pass\ndef f(x): return x * C.k",
    "property": "class C:\n k = property(lambda self: $)\no = C()\ndef f(x): return x * o.k",
    "slot": "class C: __slots__ = 'k'\no = C(); o.k = $\ndef f(x): return x * o.k",
    "left out of the pickle": (
        "class C:\n def __getstate__(self): return {}\no = C(); o.k = $\ndef f(x): return x * o.k"
    ),
    "wrapper object": (
        "class C:\n def __call__(self, x): return self.__wrapped__(x) * self.k\n"
        "f = functools.update_wrapper(C(), abs); f.k = $"
    ),
    "partial keyword": "f = functools.partial(np.clip, a_min=0, a_max=$)",
    "field names": (
        "p = collections.namedtuple('P', 'a b'.split()[::5 - 2 * $])(1, 2)\nf = lambda x: p.a"
    ),
    "default factory": "d = collections.defaultdict(lambda: $)\ndef f(x): return x * d[0]",
    "dict subclass": "class D(dict): pass\nd = D(); d.k = $\ndef f(x): return x * d.k",
    "float subclass": "class F(float): k = $\nv = F(1)\ndef f(x): return x * v.k",
    "array subclass": (
        "class A(np.ndarray): pass\na = np.ones(1).view(A); a.k = $\nf = lambda x: a.k"
    ),
    "enum": "class E(enum.Enum): A = [$]\ndef f(x): return x * E.A.value[0]",
    "record names": (
        "a = np.array([(1, 2)], [(n, 'i1') for n in 'ab'[::5 - 2 * $]])\nf = lambda x: a['a']"
    ),
    "mapping proxy": "d = types.MappingProxyType({0: $})\ndef f(x): return x * d[0]",
    "dict view": "d = {0: $}.values()\ndef f(x): return x * sum(d)",
    "weak reference": "a = np.array($); r = weakref.ref(a)\ndef f(x): return x * r()",
    "pattern": "p = re.compile('a{$}')\ndef f(x): return x * bool(p.match('aa'))",
    "set of objects": "s = {enum.IntEnum('E', {'A': $}).A, 'a', (1, 'b')}\nf = lambda x: len(s)",
    "builtin": "builtins.scale = $\ndef f(x): return x * scale",
    "vectorize's types": "f = np.vectorize(lambda x: x, otypes=[f'f{2**$}'])",
    "frompyfunc": "g = np.frompyfunc(lambda x: x * $, 1, 1)" + CALL,
    "numba closure": "g = (lambda k: numba.njit(lambda x: x * k))($)" + CALL,
    "numba option": "f = numba.njit(fastmath=$ == 3)(lambda x: x != x)",
    "numba signature": "f = numba.njit(f'f8(f{2**$})')(lambda x: x)",
    "numba ufunc": "g = numba.vectorize(lambda x: x * $)" + CALL,
    "module by getattr": "import mine; mine.K = $\ndef f(x): return x * getattr(mine, 'k'.upper())",
    "module by vars": "import mine; mine.K = $\ndef f(x): return x * vars(mine)['K']",
    "module passed on": (
        "import mine; mine.K = $\ndef h(m): return m.K\ndef f(x): return x * h(mine)"
    ),
    "module in a list": "import mine; mine.K = $; ms = [mine]\ndef f(x): return ms[0].scale(x)",
    "module's __getattr__": "import mine; mine.__getattr__ = lambda _: $\nf = lambda x: mine.other",
    "package's value": "import package; package.K = $\ndef f(x): return x * package.K",
    "package's setting": "import package; package.K = $\ndef f(x): return package.scale(x)",
    "package imported late": (
        "import package; package.K = $\ndef f(x):\n from package import scale\n return scale(x)"
    ),
    "value put in numpy": "np.scale = $\ndef f(x): return x * np.scale",
    "function put in numpy": "np.scale = lambda x: x * $\ndef f(x): return np.scale(x)",
    "memory map": "m = np.memmap('m', 'f8', 'w+', shape=9); m[4] = $\ndef f(x): return x * m[4]",
    "tensor": "t = oc.asarray([1.0]) * $\ndef f(x): return x * t.compute()",
    "tensor's function": "t = oc.map_blocks(lambda v: v * $, [1.0])\nf = lambda x: t.compute()",
    "tensor made of f": "f = lambda x: t.shape * $\nt = oc.map_blocks(f, [1.0], dtype=float)",
    "tensor in a file": (
        "np.save('t', np.ones($)); t = oc.open('t.npy')[:1]\nf = lambda x: t.compute()"
    ),
    "seed": "seed = $\ndef f(x): return np.random.default_rng(seed).normal()",
    "distribution": "f = scipy.stats.norm($).cdf",
    "token": "f = lambda x: np.loadtxt('k')\nf.__dask_tokenize__ = lambda: $",
}

GENERATOR = "a random generator"
READER = "class C:\n def read(self, x): return np.load('a')\n"
UNTRACKED = {
    "SuperLU": ("g = sp.linalg.splu(sp.eye_array(2).tocsc()).solve" + CALL, "a SuperLU object"),
    "generator": ("g = (k for k in [1])" + CALL, "a generator object"),
    "thread's storage": ("g = threading.local()" + CALL, "a _local object"),
    "open file": ("g = open('mine.py'); clean_up = g.close" + CALL, "a TextIOWrapper object"),
    "HDF5": ("g = h5py.File('h', 'w', 'core', backing_store=False)" + CALL, "a File object"),
    "Zarr": ("g = zarr.ones(1)" + CALL, "an Array object"),
    "ctypes": ("import ctypes; g = ctypes.CDLL(None)" + CALL, "a CDLL object"),
    "open": ("f = lambda x: open('a')", "open"),
    "oc.open": ("f = lambda x: oc.open('a')", "open"),
    "immutable_const": ("f = lambda x: oc.immutable_const('a', 'f8', 1)", "immutable_const"),
    "a docstring": ("def f(x):\n '2'\n return float(f.__doc__)", "__doc__"),
    "np.load": ("f = lambda x: np.load('a')", "load"),
    "an alias": ("from numpy import loadtxt as g" + CALL, "loadtxt"),
    "a partial": ("f = functools.partial(np.fromfile, 'a')", "fromfile"),
    "a late import": ("def f(x):\n from numpy import genfromtxt as g\n return g(x)", "genfromtxt"),
    "a module as default": ("f = lambda x, xp=np: xp.load('a')", "load"),
    "getattr": ("name = 'memmap'\nf = lambda x: getattr(np, name)('a')", "memmap"),
    "pandas": ("f = lambda x: pd.read_csv('a')", "read_csv"),
    "a path": ("p = pathlib.Path('a')\nf = lambda x: p.read_text()", "PosixPath.read_text"),
    "a new path": ("f = lambda x: pathlib.Path('a').exists()", "Path.exists"),
    "the network": ("from urllib.request import urlopen as g" + CALL, "urlopen"),
    "a helper in a module": (
        "import mine; mine.g = lambda: open('a')\nf = lambda x: mine.g()",
        "open",
    ),
    "a method": (READER + "f = C().read", "load"),
    "a method by name": (READER + "o = C()\nf = lambda x: o.read(x)", "load"),
    "a method by getattr": (READER + "o = C()\nf = lambda x: getattr(o, x)()", "load"),
    "a constructor": ("class g:\n def __init__(self, x): open('a')" + CALL, "open"),
    "a method that a library calls": (
        "class C(sp.linalg.LinearOperator):\n def _matvec(self, x): return np.load('a')\n"
        "f = C(float, (1, 1))",
        "load",
    ),
    "eval": ("f = lambda x: eval('k')", "eval"),
    "globals": ("f = lambda x: globals()['k']", "globals"),
    "__globals__": ("f = lambda x: f.__globals__['k']", "__globals__"),
    "importlib": ("f = lambda x: importlib.import_module('mine').K", "import_module"),
    "sys.modules": ("f = lambda x: sys.modules['mine'].K", "sys.modules"),
    "environ": ("f = lambda x: os.environ['K']", "os.environ"),
    "getenv": ("from os import getenv as g" + CALL, "getenv"),
    "time": ("f = lambda x: time.time()", "time"),
    "datetime": ("f = lambda x: datetime.datetime.now()", "datetime.now"),
    "np.random": ("f = lambda x: np.random.normal()", GENERATOR),
    "random": ("f = lambda x: random.gauss()", GENERATOR),
    "a generator": ("rng = np.random.default_rng(0)\nf = lambda x: rng.normal()", GENERATOR),
    "no seed": ("f = lambda x: np.random.default_rng().normal()", GENERATOR),
    "a seed of None": (
        "seed = None\nf = lambda x: np.random.default_rng(seed).normal()",
        GENERATOR,
    ),
    "rvs": ("f = lambda x: scipy.stats.norm.rvs()", "norm_gen.rvs"),
    "an error": (
        "class C:\n def __getattr__(self, name): raise KeyError\ng = C()" + CALL,
        "a value that raises KeyError when it is examined",
    ),
}

EVERYDAY = {
    "numpy": "f = lambda x: np.exp(-np.linalg.norm(x[..., np.newaxis], axis=1)) * np.pi * math.e",
    "scipy": (
        "f = lambda x: scipy.special.erf(x) + scipy.linalg.solve(x, x) + scipy.stats.norm.cdf(x)"
    ),
    "imported names": (
        "from scipy.special import kv\nfrom scipy.linalg.blas import dgemm\nfrom numpy import exp\n"
        "from scipy.spatial.distance import cdist\nf = lambda x: kv(1, "
        "exp(dgemm(1, x, cdist(x, x))))"
    ),
    "late imports": "def f(x):\n import numpy as np\n from math import pi\n return np.exp(x) * pi",
    "ufunc method": "f = np.subtract.outer",
    "closure": "f = (lambda k, a: lambda x: x * k @ a)(0.5, np.eye(3))",
    "sparse": "a = sp.eye_array(3).tocsr()\nf = lambda x: a @ x",
    "partial": "f = functools.partial(np.clip, a_min=0, a_max=1)",
    "vectorize": "f = np.vectorize(lambda x: x)",
    "cache": "@functools.cache\ndef g(x): return 2" + CALL,
    "dataclass": (
        "@dataclasses.dataclass(frozen=True, slots=True)\nclass C:\n k: float = 2\n"
        " def __call__(self, x): return x * self.k\nf = C()"
    ),
    "enum": "class E(enum.Enum): A = 1\nf = lambda x: x * E.A.value",
    "own model": (
        "class B(abc.ABC):\n @abc.abstractmethod\n def apply(self, x): ...\n"
        " @classmethod\n def load(cls, path): return cls(path)\n"
        "class C(B):\n def __init__(self, path=None):\n"
        "  self.w, self.rng = np.load(path) if path else np.ones(3), np.random.default_rng(0)\n"
        " def fit(self): self.w = self.rng.normal(size=3)\n"
        " def apply(self, x): return x @ self.w\nf = C().apply"
    ),
    "spline": "f = scipy.interpolate.CubicSpline(range(4), range(4))",
    "grid": "f = scipy.interpolate.RegularGridInterpolator([range(4)], np.arange(4.0))",
    "frame": "table = pd.DataFrame(np.eye(2))\nf = lambda x: pd.Series(x).map(table[0])",
    "numba": "@numba.njit(parallel=True)\ndef g(x): return np.exp(x) * numba.prange(1)[0]" + CALL,
    "seeded": "f = lambda x: np.random.default_rng(0).normal(size=3)",
    "own module": "import mine\nf = lambda x: mine.scale(x)",
    "logging": (
        "log, lock = logging.getLogger('a'), threading.Lock()\ndef f(x):\n with "
        "lock: log.info('a')\n"
        " print(x, file=sys.stderr); warnings.warn('a'); time.sleep(0)"
    ),
}


def identity_of(tensor):
    return identify([tensor._node], ())


def identify_function(code, k=2):
    """Run a program, in a folder that is on the path, and identify a job that uses its `f`."""
    for name in ("mine", "package"):
        Path(f"{name}.py").write_text("K = 1\ndef scale(x): return x * K")
        sys.modules.pop(name, None)
    importlib.invalidate_caches()
    script = sys.modules["users_script"] = types.ModuleType("users_script")
    exec(HEAD + code.replace("$", str(k)), vars(script))
    identity = identity_of(oc.map_blocks(script.f, np.ones(3), dtype=float))
    vars(script).get("clean_up", int)()
    return identity
