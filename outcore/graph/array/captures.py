"""Finding the tensors that a user's function uses without being given them."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import outcore
from outcore.graph.array.custom import MapBlocks, Pairwise
from outcore.graph.core.node import Node, ancestors

_ATOMS = (type(None), bool, int, float, complex, bytes)
# Libraries' modules hold no tensors, and searching them would take many seconds.
_LIBRARIES = (
    "<frozen",
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(outcore.__file__) + os.sep,
)


def find_captured(target: Node) -> list[Node]:
    """The nodes of the tensors that the user's function in `target`, if any, can reach.

    The function is not called. An attribute is followed only if the code names it, so that a
    method does not seem to use every tensor that its object holds.
    """
    if not isinstance(target, Pairwise | MapBlocks):
        return []
    names = {"__call__", "__wrapped__", "py_func", "func"}
    while True:
        known, captured = len(names), []
        seen, pending = {}, [target.function]
        while pending:
            value = pending.pop()
            if isinstance(value, _ATOMS) or id(value) in seen:
                continue
            seen[id(value)] = value
            if hasattr(type(value), "_as_operand"):
                captured.append(value._node)  # type: ignore[attr-defined]
                continue
            with suppress(Exception):  # A proxy may refuse to be inspected.
                pending.extend(_list_reached(value, names))
        if len(names) == known:
            return captured


def _list_reached(value: Any, names: set[str]) -> Iterator[Any]:
    """What code can get from `value` in one step. Names that turn up are added to `names`."""
    match value:
        case str():
            names.add(value)
        case types.FunctionType():
            yield from _list_used_by(value, names)
        case types.MethodType():
            yield from (value.__func__, value.__self__)
        case functools.partial():
            yield from (value.func, *value.args, *value.keywords.values())
        case property():
            yield value.fget
        case dict():
            yield from (value[key] for key in names.intersection(value) or value)
        case list() | tuple() | set() | frozenset() if not hasattr(value, "_fields"):
            yield from value
        case tuple():
            yield from (getattr(value, name) for name in names & {*value._fields} or value._fields)  # type: ignore[attr-defined]
        case types.ModuleType() if _is_library(value):
            return
        case type() if _is_library(sys.modules.get(value.__module__, outcore)):
            return
        case _:
            for name in names.intersection(dir(value)):
                member = inspect.getattr_static(value, name, None)
                is_slot = inspect.ismemberdescriptor(member)
                yield getattr(value, name, None) if is_slot else member


def _is_library(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__") or ""
    return module.__name__ in sys.builtin_module_names or file.startswith(_LIBRARIES)


def _list_used_by(function: types.FunctionType, names: set[str]) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if function.__code__.co_filename.startswith(_LIBRARIES):
        return
    for code in ancestors([function.__code__], _list_nested_code):
        names.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
        yield from (function.__globals__.get(name) for name in code.co_names)


def _list_nested_code(code: types.CodeType) -> list[types.CodeType]:
    return [each for each in code.co_consts if isinstance(each, types.CodeType)]
