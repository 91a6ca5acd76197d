"""Which parts of libraries are known by name, and which depend on the outside world."""

from __future__ import annotations

import io
import os
import random
import re
import sys
import types
from typing import Any

import numpy as np

from outcore.base.installed import CORE_PACKAGES, is_installed

_MATH_CONSTANTS = "pi", "e", "tau", "inf", "nan"

# Everything in these modules is taken to depend on files, the network, the clock or the process.
_OUTSIDE_MODULES = re.compile(
    r"_?(os|posix|nt|genericpath|io|glob|shutil|tempfile|fileinput|linecache|mmap|zipfile|tarfile"
    r"|gzip\.GzipFile|bz2\.BZ2File|lzma\.LZMAFile|dbm|shelve|sqlite3|sqlalchemy|duckdb|redis"
    r"|socket|urllib\.request|urllib3|http|ftplib|requests|httpx|aiohttp|boto3|botocore|fsspec|s3fs"
    r"|subprocess|multiprocessing\.(managers|shared_memory)|platform|getpass|psutil|time|uuid\.uuid[14]"
    r"|secrets|importlib|frozen_importlib|runpy|gc|ctypes|cffi|contextvars|dask|distributed"
    r"|h5py|h5netcdf|netCDF4|tables|zarr|tensorstore|rasterio|tifffile|scipy\.io|xarray\.backends"
    r"|pyarrow\.(parquet|dataset)|pandas\.io\.(pytables|excel|parsers)|numpy\.lib\.npyio"
    r"|builtins\.(eval|exec|globals|input|__import__|id|hash)"
    r"|sys\._getframe|inspect\.(stack|currentframe))(\..*)?"
)
# So is any function or method of a library that has one of these names.
_OUTSIDE_NAMES = re.compile(
    r"(open|load|read|scan|fetch)(_\w+)?|load(txt|mat)|(gen)?from_?(file|txt|regex|pretrained)|memmap"
    r"|imread|exists|is_(file|dir)|iterdir|r?glob|l?stat|readlink|cwd|home|(utc)?now|today"
    r"|immutable_const|ImmutableConst|import_graphdef"
    r"|rvs|sample|ranf|rand(n|int|om|perm)?(_array|_like)?"
)
_HARMLESS_NAMES = {"sleep", "fspath", "PathLike", "StringIO", "BytesIO", "print", "warn"}
_LOCK_NAMES = re.compile(r"lock|\w*(Lock|Semaphore)")
GENERATORS = np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random


def is_standard(module_name: str) -> bool:
    """Whether an installed module comes with Python."""
    return module_name.partition(".")[0] in sys.stdlib_module_names


def is_stable(module_name: str) -> bool:
    """Whether the functions and constants of an installed module are known by their names."""
    return is_standard(module_name) or module_name.partition(".")[0] in CORE_PACKAGES


def is_known_by_name(module: types.ModuleType, name: str, value: Any) -> bool:
    """Whether `module.name` says all about the value that an installed module holds there."""
    if isinstance(value, types.FunctionType) and not is_installed(
        value.__globals__.get("__name__")
    ):
        return is_stable(value.__module__ or "")  # Libraries generate some of their functions.
    if isinstance(value, type | types.ModuleType) or is_harmless(value):
        return True
    declared = getattr(module, "__all__", _MATH_CONSTANTS)
    return is_stable(module.__name__) and (callable(value) or name in declared)


def find_package(value: Any) -> str | None:
    """Find the installed package that defines a compiled function, which may not say so itself."""
    if vars(np).get(getattr(value, "__name__", "")) is value:
        return "numpy"
    if vars(sys.modules.get("scipy.special", sys)).get(getattr(value, "__name__", "")) is value:
        return "scipy"  # The search below takes milliseconds, and these are common.
    packages = {
        name.partition(".")[0]
        for name, module in sys.modules.copy().items()
        if is_installed(name)
        and id(value) in map(id, list(getattr(module, "__dict__", {}).values()))
    }
    return min(packages & {"numpy", "scipy"} or packages, default=None)


def is_harmless(value: Any) -> bool:
    """Whether a value can give nothing to a result: a lock, or a stream that is only written."""
    kind = type(value)
    if _LOCK_NAMES.fullmatch(kind.__name__) and is_installed(kind.__module__):
        return True
    if value is sys.stdout or value is sys.stderr:
        return True
    return isinstance(value, io.IOBase) and (value.closed or not value.readable())


def name_outside_use(value: Any) -> str | None:
    """Name a library's function, class or object if it depends on the outside world."""
    if value is sys.modules or value is os.environ:
        return "sys.modules" if value is sys.modules else "os.environ"
    is_code = isinstance(value, type) or (callable(value) and hasattr(value, "__name__"))
    code = value if is_code else type(value)
    holder = getattr(value, "__self__", None) if is_code else None
    if isinstance(holder, GENERATORS):
        return "a random generator"
    module, name = getattr(code, "__module__", None), str(code.__name__)
    if module is None and holder is not None:
        module = (holder if isinstance(holder, type) else type(holder)).__module__
    if not is_installed(module) or name in _HARMLESS_NAMES or _LOCK_NAMES.fullmatch(name):
        return None
    if _OUTSIDE_MODULES.fullmatch(f"{module}.{name}") or _OUTSIDE_NAMES.fullmatch(name):
        return name if is_code else name_object(value)
    return None


def name_object(value: Any) -> str:
    """Name an object by its class, for a message."""
    name = type(value).__name__
    return f"{'an' if name[0] in 'AEIOaeio' else 'a'} {name} object"


def list_outside_methods(kind: type) -> list[str]:
    """List the methods of a library's class that depend on the outside world."""
    return [name for name in dir(kind) if _OUTSIDE_NAMES.fullmatch(name)]
