"""Finding the tensors that a user's function uses without being given them."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from outcore.base.bytecode import References, read_cells, read_defaults
from outcore.base.installed import is_installed
from outcore.graph.array.custom import MapBlocks, Pairwise
from outcore.graph.core.node import Node

_ATOMS = (type(None), bool, int, float, complex, bytes)


def find_captured(target: Node) -> list[Node]:
    """The nodes of the tensors that the user's function in `target`, if any, can reach.

    The function is not called. An attribute is followed only if the code names it, so that a
    method does not seem to use every tensor that its object holds.
    """
    if not isinstance(target, Pairwise | MapBlocks):
        return []
    names = {"__call__", "__wrapped__", "__func__", "py_func", "pyfunc", "func"}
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
        # Libraries' modules hold no tensors, and searching them would take many seconds.
        case types.ModuleType() if is_installed(value.__name__):
            return
        case type() if is_installed(value.__module__):
            return
        case _:
            for name in names.intersection(dir(value)):
                member = inspect.getattr_static(value, name, None)
                is_slot = inspect.ismemberdescriptor(member)
                yield getattr(value, name, None) if is_slot else member


def _list_used_by(function: types.FunctionType, names: set[str]) -> Iterator[Any]:
    yield from (*read_cells(function), *read_defaults(function), *vars(function).values())
    if not is_installed(function.__globals__.get("__name__")):
        references = References(function)
        names.update(references.names, references.strings)
        yield from (*references.globals.values(), *references.import_modules())
