"""Describing values as plain data that is the same in any process."""

from __future__ import annotations

import abc
import enum
import gc
import importlib.machinery
import re
import sys
import types
import typing
import weakref
from collections.abc import Collection, Hashable, ItemsView, Iterator, KeysView, ValuesView
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from outcore.base.functions import libraries
from outcore.base.functions.reachability import REFLECTION, Reachability, list_triggers
from outcore.base.installed import is_installed

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.dtype, np.generic)
# These base classes call no methods that a subclass adds.
_PASSIVE_BASES = {object, tuple, abc.ABC, typing.Generic, enum.Enum}
_NUMBA_OPTIONS = "fastmath", "error_model", "identity"


class ValueWalker:
    """Describes data, classes and objects. A subclass adds functions and modules."""

    def __init__(self) -> None:
        self.graph = Reachability()
        self.trusted: set[int] = set()  # What is reached only through these needs no fingerprint.
        self.path: list[Any] = [self]  # Each of these holds the next, down to the current value.
        self.seen: dict[int, int] = {}
        self.packages: set[str] = set()  # These are the installed packages that were reached.

    def describe(self, value: Any, triggers: Collection[str] = ()) -> Any:
        """Describe a value, which is in use only if one of `triggers`, if any, is mentioned."""
        if type(value) is str and value.isidentifier():
            self.graph.strings.add(value)
        if type(value) in PLAIN or (isinstance(value, PLAIN) and not _is_own(value)):
            return (value.dtype, value.tobytes()) if isinstance(value, np.void) else value
        self.graph.link(self.path[-1], value, triggers)  # This keeps its id from being reused.
        self._note_holder(value, triggers)
        if id(value) in self.seen:
            return "again", self.seen[id(value)]
        if type(value) is not tuple and (_is_own(value) or not isinstance(value, tuple)):
            self.seen[id(value)] = len(self.seen)
        self.path.append(value)
        try:
            if type(value) in (tuple, list, dict) and value is not sys.modules:
                return self._describe_items(value)
            if self.check_library_use(value) and not callable(value):
                return type(value).__qualname__
            return (
                self.describe_parts(value),
                self.describe(self._vouch(value)),
                _hash_binary(value),
            )
        except Exception as error:  # Walking calls users' code, such as __getattr__ and __reduce__.
            self.note_untracked(f"a value that raises {type(error).__name__} when it is examined")
            return None
        finally:
            self.path.pop()

    def describe_array(self, array: np.ndarray) -> Any:
        """Describe an array of numbers. Only a fingerprint is worth reading the elements for."""
        return None

    def find_untracked(self, root: Any) -> str | None:
        """Name something that `root` uses and no description covers, the same in any process."""
        reached = self.graph.list_reached(root, self.trusted)
        return min((each for each in reached if type(each) is str), default=None)

    def note_untracked(self, what: str, triggers: Collection[str] = ()) -> None:
        """Record that the current value uses something that has no fingerprint."""
        self.graph.link(self.path[-1], what, triggers)

    def check_library_use(self, value: Any) -> bool:
        """Note which uses of a library's value reach the outside world, and say if all do."""
        kind = value if isinstance(value, type) else type(value)
        self._note_packages(value)
        if libraries.is_harmless(value) or isinstance(value, np.ndarray):
            return False
        if is_installed(kind.__module__):
            for name in libraries.list_outside_methods(kind):
                self.note_untracked(f"{kind.__name__}.{name}", [name])
        if what := libraries.name_outside_use(value):
            self.note_untracked(what)
        return bool(what)

    def _note_packages(self, value: Any) -> None:
        names = [type(value).__module__]
        if isinstance(value, types.ModuleType):
            names.append(value.__name__)
        elif isinstance(value, np.ufunc):
            names.append(libraries.find_package(value) or "")
        elif callable(value):
            names.append(str(getattr(value, "__module__", "")))
        self.packages.update(name.partition(".")[0] for name in names if is_installed(name))

    def describe_parts(self, value: Any) -> Any:
        """Describe a value that is met for the first time."""
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self.describe_array(value)
        if isinstance(value, (*PLAIN, tuple, list, set, frozenset, dict)):
            items, factory = self._describe_items(value), getattr(value, "default_factory", None)
            kind = type(value) if _is_own(value) else None
            return items, self.describe((kind, _read_attributes(value) or None, factory))
        if isinstance(value, types.MethodType):
            if self._vouch(value.__self__):
                self.trusted.add(id(value))
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, property):
            return self.describe(value.fget)
        if wrapped := getattr(value, "py_func", None) or getattr(value, "__wrapped__", None):
            return self.describe((wrapped, _read_wrapper(value)))
        return self._describe_object(value)

    def _describe_items(self, value: Any) -> Any:
        if isinstance(value, PLAIN):
            return value.__getnewargs__()  # type: ignore[union-attr]
        if isinstance(value, dict):
            is_state = len(self.path) > 3 and _is_closed(type(self.path[-3]))
            is_state = is_state and value.keys() == _read_attributes(self.path[-3]).keys()
            return [
                (self.describe(key), self.describe(item, list_triggers(key) if is_state else ()))
                for key, item in value.items()
            ]
        if isinstance(value, tuple | list):
            return (tuple if isinstance(value, tuple) else list)(map(self.describe, value))
        # The order of a set differs between processes, so no item may refer back to another.
        before, items = self.seen, []
        for item in value:
            self.seen = dict(before)
            items.append(repr(self.describe(item)))
        self.seen = before
        return sorted(items)

    def _describe_class(self, kind: type) -> Any:
        members = {} if is_installed(kind.__module__) else vars(kind)
        own = {k: v for k, v in members.items() if callable(v) or not k.startswith(("__", "_abc"))}
        # From Python 3.14 on, a class has a function that gives its annotations.
        own = {name: member for name, member in own.items() if not name.startswith("__annotate")}
        self.graph.link(self, own)
        self.seen[id(own)] = len(self.seen)
        described = [
            (name, self.describe(member, list_triggers(name) if _is_closed(kind) else ()))
            for name, member in own.items()
        ]
        lineage = (kind.__bases__, type(kind)) if members else ()
        home = None if members else kind.__module__
        return home, kind.__qualname__, described, self.describe(lineage)

    def _describe_object(self, value: Any) -> Any:
        if value is np.random.random.__self__:  # type: ignore[attr-defined]
            return "NumPy's generator"  # Every SciPy distribution holds it, and few draw from it.
        is_ufunc = isinstance(value, np.ufunc)
        try:
            parts = value.__reduce_ex__(4)
        except Exception:
            name = getattr(value, "__name__", None)
            return self.describe((type(value).__qualname__, name, self._look_inside(value)))
        if isinstance(parts, str):
            is_named = not is_ufunc and is_installed(getattr(value, "__module__", "builtins"))
            return parts, self.describe(None if is_named else self._look_inside(value))
        parts = [list(part) if isinstance(part, Iterator) else part for part in parts]
        description = self.describe(parts)
        if not _is_own(value):
            return description
        # A class may leave attributes out of its pickle, and still compute with them.
        pickled = set(map(id, _flatten(parts, depth=3)))
        left_out = {
            name: item
            for name, item in _read_attributes(value).items()
            if id(item) not in pickled
            and not (isinstance(value, enum.Enum) and name[0] == "_" and isinstance(item, Hashable))
        }
        return description, self.describe((left_out, type(value)))

    def _look_inside(self, value: Any) -> Any:
        """Return what stands for an object whose pickle says nothing, or note it as untracked."""
        if isinstance(value, types.MappingProxyType | KeysView | ValuesView | ItemsView):
            return [dict(value) if isinstance(value, types.MappingProxyType) else list(value)]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if libraries.is_harmless(value) or _hash_binary(value):
            return None
        if callable(value) and (package := libraries.find_package(value)):
            return package
        if isinstance(value, np.ufunc) and (source := _find_source(value)):
            return [source]
        self.note_untracked(libraries.name_object(value))
        return None

    def _note_holder(self, value: Any, triggers: Collection[str]) -> None:
        """Note what depends on the holder, such as a random generator outside a fitted model.

        This runs on every visit, since one value may have several holders.
        """
        if not isinstance(value, (type, *libraries.GENERATORS)) and not _is_own(value):
            return
        holder = next(x for x in reversed(self.path) if type(x) not in (tuple, list, dict))
        module = type(holder).__module__
        in_library = (
            holder is not self and is_installed(module) and not libraries.is_standard(module)
        )
        if isinstance(value, libraries.GENERATORS):
            # A fitted model keeps the generator that it was fitted with, and seldom draws again.
            if not in_library:
                self.note_untracked("a random generator", triggers)
        elif not isinstance(value, type):
            self.graph.mention(value, REFLECTION if in_library else ())
        elif not is_installed(value.__module__) and value not in type(holder).__mro__:
            is_base = isinstance(holder, type) and value in holder.__mro__
            self.graph.mention(self.path[-1], () if is_base else ["__init__"])

    def _vouch(self, value: Any) -> tuple[Any, ...]:
        """Trust a value that cannot change a result, or whose author gives a token for it."""
        is_compiled = isinstance(value, types.BuiltinFunctionType) and is_installed(
            value.__module__
        )
        if libraries.is_harmless(value) or (is_compiled and not libraries.name_outside_use(value)):
            self.trusted.add(id(value))
        holder = value if isinstance(value, types.FunctionType) else type(value)
        method = getattr(holder, "__dask_tokenize__", None)
        if method is None or is_installed(method.__module__):
            return ()
        self.trusted.add(id(value))
        return (value.__dask_tokenize__(),)


def hash_file(path: str | None) -> str | None:
    """Hash a file's bytes, if it can be read."""
    with suppress(OSError), open(path or "", "rb") as file:
        return xxhash.xxh3_128_hexdigest(file.read())
    return None


def _hash_binary(value: Any) -> str | None:
    """Hash the extension module that defines a value, if the user compiled it."""
    module = getattr(value if callable(value) else type(value), "__module__", None) or ""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_binary = file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    return hash_file(file) if is_binary and not is_installed(module) else None


def _is_own(value: Any) -> bool:
    return not is_installed(type(value).__module__)


def _is_closed(kind: type) -> bool:
    """Whether only the user's code uses the attributes of a class and of its objects."""
    bases = (base for base in kind.__mro__ if base not in _PASSIVE_BASES)
    return kind not in _PASSIVE_BASES and not any(is_installed(base.__module__) for base in bases)


def _read_attributes(value: Any) -> dict[str, Any]:
    """Read an object's attributes, those in slots included."""
    attributes: dict[str, Any] = {}
    with suppress(AttributeError):
        attributes |= object.__getattribute__(value, "__dict__")
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return attributes


def _read_wrapper(wrapper: Any) -> Any:
    """Read the settings by which a wrapper can change what its function returns."""
    attributes = _read_attributes(wrapper)
    if _is_own(wrapper):
        return type(wrapper), attributes
    if type(wrapper).__module__.startswith("numba."):
        options = attributes.get("targetoptions", {})
        settings = {name: options[name] for name in _NUMBA_OPTIONS if options.get(name)}
        # Declared types cast the arguments. No public name tells them from inferred types.
        if not getattr(wrapper, "_can_compile", True):
            settings["types"] = list(map(str, wrapper.nopython_signatures))
        if getattr(wrapper, "_frozen", False):
            settings["types"] = wrapper.types
        return settings | {name: str(kind) for name, kind in attributes.get("locals", {}).items()}
    return {
        name: item for name, item in attributes.items() if name[0] != "_" and not callable(item)
    }


def _find_source(ufunc: np.ufunc) -> Any:
    """Find the Python function behind a ufunc from `np.frompyfunc` or `numba.vectorize`."""
    if set(ufunc.types) == {"O" * ufunc.nin + "->" + "O" * ufunc.nout}:
        return [each for each in gc.get_referents(ufunc) if callable(each)]
    # Numba's ufunc does not point back to the object that compiled it.
    compilers = (each for each in gc.get_objects() if type(each).__name__ == "DUFunc")
    return next((each for each in compilers if getattr(each, "ufunc", None) is ufunc), None)


def _flatten(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _flatten(item, depth - 1)
