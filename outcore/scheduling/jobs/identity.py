"""What makes a job the same job: its inputs, its graph, and the code of users' functions."""

from __future__ import annotations

import dis
import functools
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
import xxhash

import outcore
from outcore.base.errors import InputChangedError
from outcore.graph.core.node import Node, ancestors
from outcore.graph.core.reader import Leaf
from outcore.storage.formats.arrays import hash_arrays
from outcore.storage.source import Data

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(outcore.__file__) + os.sep,
)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.dtype, np.generic)


class Identity(TypedDict):
    graph: str
    inputs: list[list[str]]  # label, fingerprint
    functions: list[list[str]]  # name, fingerprint


def digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def inputs_of(outputs: Sequence[Node]) -> list[Data]:
    return list(dict.fromkeys(each.data for each in ancestors(outputs) if isinstance(each, Leaf)))


def fingerprints(inputs: Sequence[Data]) -> list[list[str]]:
    return [[data.label, digest(data.fingerprint())] for data in inputs]


def check_unchanged(inputs: Sequence[Data], before: list[list[str]]) -> None:
    for data, old, new in zip(inputs, before, fingerprints(inputs), strict=True):
        if old != new:
            what = data.label if data.location else f"an input of shape {data.shape} in memory"
            raise InputChangedError(f"{what} changed while the job ran; run it again")


def identify(outputs: Sequence[Node], extra: Any) -> Identity:
    inputs = inputs_of(outputs)
    positions: dict[Any, int] = {data: at for at, data in enumerate(inputs)}
    functions: list[list[str]] = []

    def argument(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(argument, value))
        if isinstance(value, Node | Data):
            return type(value).__name__, positions[value], value.shape, value.dtype.name
        if callable(value) and not _is_ours(value):
            name = getattr(value, "__name__", type(value).__name__)
            functions.append([name, digest(_described(value, {}))])
            return "function"
        # Our own kernels and reductions go by name, so an upgrade does not make every job new.
        return (
            value if isinstance(value, _PLAIN) else getattr(value, "name", None) or value.__name__
        )

    nodes = []
    for each in ancestors(outputs):
        nodes.append((type(each).__name__, argument(each.identifying_arguments())))
        positions[each] = len(positions)
    graph = digest(nodes, [positions[each] for each in outputs], extra)
    return Identity(graph=graph, inputs=fingerprints(inputs), functions=functions)


def what_changed(old: Identity, new: Identity) -> str:
    if old["graph"] == new["graph"]:
        for (name, before), (label, now) in zip(old["inputs"], new["inputs"], strict=True):
            if name != label:
                return f"the input {name} is now {label}"
            if before != now:
                return (
                    f"{'an input in memory' if name == 'memory' else f'the input {name}'} changed"
                )
        for (name, before), (_, now) in zip(old["functions"], new["functions"], strict=True):
            if before != now:
                return f"the function {name}, or a value that it uses, changed"
    return "the computation, or the shape or dtype of an input, changed"


def _is_ours(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("outcore.kernels")


def _is_installed(module_name: str | None) -> bool:
    name = module_name or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name in sys.builtin_module_names or file.startswith(_LIBRARIES)


def _described(value: Any, seen: dict[int, tuple[int, Any]]) -> Any:
    """Plain data that is the same in any process for the same code and values."""
    if isinstance(value, _PLAIN):
        return value
    if id(value) in seen:
        return "again", seen[id(value)][0]
    inner = functools.partial(_described, seen=seen)
    if isinstance(value, tuple):
        return tuple(map(inner, value))
    seen[id(value)] = len(seen), value
    if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        return hash_arrays(value)
    if isinstance(value, list):
        return list(map(inner, value))
    if isinstance(value, set | frozenset):
        return sorted(repr(_described(item, dict(seen))) for item in value)
    if isinstance(value, dict):
        return [(inner(key), inner(item)) for key, item in value.items()]
    if isinstance(value, types.CodeType):
        arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        return (
            value.co_code,
            value.co_exceptiontable,
            inner(value.co_consts),
            value.co_names,
            arguments,
        )
    if isinstance(value, types.MethodType):
        return inner((value.__func__, value.__self__))
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):
        return inner(_function_parts(value))
    if isinstance(value, type):
        members = {} if _is_installed(value.__module__) else vars(value)
        own = {k: v for k, v in members.items() if callable(v) or not k.startswith(("__", "_abc"))}
        return value.__qualname__, inner(own), inner(value.__bases__ if own else ())
    if isinstance(value, property):
        return inner(value.fget)
    wrapped = getattr(value, "py_func", None) or getattr(value, "__wrapped__", None)
    return inner(wrapped or _state(value))


def _state(value: Any) -> Any:
    try:
        parts = value.__reduce_ex__(4)
    except Exception:  # a lock or an open file says nothing about the result
        return type(value).__qualname__, getattr(value, "__name__", None)
    if isinstance(parts, str):
        return parts
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:
            cells.append(None)
    home = function.__globals__
    if _is_installed(home.get("__name__")):
        ours = home["__name__"].partition(".")[0] == "outcore"
        source = None if ours else (_file_digest(home.get("__file__")), function.__code__)
        return function.__module__, function.__qualname__, cells, source
    codes = list(ancestors([function.__code__], _nested_code))
    steps = [step for code in codes for step in dis.get_instructions(code)]
    used = {s.argval: home.get(s.argval) for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    names = [name for code in codes for name in code.co_names]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]

    def own_modules(values: Iterable[Any]) -> list[types.ModuleType]:
        modules = (each for each in values if isinstance(each, types.ModuleType))
        return [module for module in modules if not _is_installed(module.__name__)]

    reached = own_modules([*used.values(), *cells, *defaults, *_imported_by(codes, home)])
    for module in ancestors(reached, lambda module: own_modules(map(vars(module).get, names))):
        used |= {f"{module.__name__}.{name}": vars(module).get(name) for name in names}
    return function.__code__, function.__defaults__, function.__kwdefaults__, cells, used


def _imported_by(codes: Iterable[types.CodeType], home: dict[str, Any]) -> Iterator[Any]:
    """The user's own modules that the code imports as it runs."""
    for code in codes:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            with suppress(ImportError):
                top = None if level.argval else importlib.util.find_spec(step.argval.split(".")[0])
                if top is None or not (top.origin or "").startswith(_LIBRARIES):
                    yield __import__(step.argval, home, None, members.argval or (), level.argval)


def _file_digest(path: str | None) -> str | None:
    with suppress(OSError), open(path or "", "rb") as file:
        return xxhash.xxh3_128_hexdigest(file.read())
    return None


def _nested_code(code: types.CodeType) -> list[types.CodeType]:
    return [each for each in code.co_consts if isinstance(each, types.CodeType)]
