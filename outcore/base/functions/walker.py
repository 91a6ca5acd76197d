"""Walking a user's function: its code, and every value that the code can reach."""

from __future__ import annotations

import types
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from outcore.base.functions.bytecode import References, read_cells, read_defaults
from outcore.base.functions.libraries import is_known_by_name, is_stable
from outcore.base.functions.reachability import REFLECTION, list_triggers
from outcore.base.functions.values import PLAIN, ValueWalker, hash_file
from outcore.base.installed import is_installed
from outcore.base.traversal import ancestors

# These attributes lead to values that no description covers.
_UNDESCRIBED = {"__globals__", "__builtins__", "f_globals", "f_back", "__doc__", "__annotations__"}


class FunctionWalker(ValueWalker):
    """Describes one function, and records in `graph` what it holds."""

    def __init__(self) -> None:
        super().__init__()
        self.literals: set[str] = set()  # These strings stand in the user's code.
        self._namespaces: set[int] = set()
        # A module is loose if the code that takes members from it is not known.
        self._loose: dict[types.ModuleType, None] = {}
        self._covered: set[tuple[str, str]] = set()  # These members of modules are described.
        self._traced: list[Any] = []  # The current function's own uses of these are all known.

    def walk(self, function: Any) -> Any:
        """Return plain data that changes when the function does."""
        return self.describe(function), self._describe_loose_members()

    def is_namespace(self, value: dict[Any, Any]) -> bool:
        """Whether a dict was made here, for the globals that a function uses."""
        return id(value) in self._namespaces

    def describe(self, value: Any, triggers: Collection[str] = ()) -> Any:
        if isinstance(value, types.ModuleType):
            is_traced = any(self.path[-1] is each for each in self._traced)
            if not is_traced or not is_installed(value.__name__):
                self._loose[value] = None
        return super().describe(value, triggers)

    def describe_parts(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, types.CodeType):
            arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            constants = self.describe(value.co_consts)
            return value.co_code, value.co_exceptiontable, constants, value.co_names, arguments
        if hasattr(type(value), "_as_operand"):  # A tensor's pickle has a label that is random.
            return self.describe(value.__getstate__()[2])
        if not isinstance(value, types.FunctionType):
            return super().describe_parts(value)
        is_library = is_installed(value.__globals__.get("__name__"))
        description = self._describe_installed(value) if is_library else self._describe_own(value)
        # A library's decorator gives its wrapper the module of the user's function.
        attributes = {
            name: item
            for name, item in ({} if is_installed(value.__module__) else vars(value)).items()
            if not name.startswith("__") or (name == "__wrapped__" and id(item) not in self.seen)
        }
        return description, self.describe(attributes)

    def _describe_loose_members(self) -> list[Any]:
        """Describe each member of a loose module whose name any code mentions."""
        described = []
        while members := self._list_loose_members():
            for module, name in members:
                self._covered.add((module.__name__, name))
                self.path.append(module)
                if description := self._describe_member(module, name):
                    described.append(description)
                self.path.pop()
        return described

    def _list_loose_members(self) -> list[tuple[types.ModuleType, str]]:
        names = self.graph.list_names()
        return [
            (module, name)
            for module in sorted(self._loose, key=lambda module: module.__name__)
            for name in dir(module)
            if (module.__name__, name) not in self._covered
            and (name == "__getattr__" or not name.startswith("__"))
            and (
                name in names
                or (not is_installed(module.__name__) and (names & REFLECTION or name[:2] == "__"))
            )
        ]

    def _describe_member(self, module: types.ModuleType, name: str) -> Any:
        value = getattr(module, name, None)
        if not is_installed(module.__name__):
            return module.__name__, name, self.describe(value, list_triggers(name))
        use = [value]  # This stands for the member in the graph.
        self.graph.link(self.path[-1], use, [name])
        self.path.append(use)
        try:
            if isinstance(value, types.ModuleType):
                self._loosen(value)
            if self.check_library_use(value) or is_known_by_name(module, name, value):
                return None
            return module.__name__, name, self.describe(value)
        finally:
            self.path.pop()

    def _loosen(self, module: types.ModuleType) -> None:
        self._loose[module] = None
        self.graph.link(self.path[-1], module)

    def _describe_installed(self, function: types.FunctionType) -> Any:
        home = function.__globals__
        is_ours = home["__name__"].partition(".")[0] == "outcore"
        source = None if is_ours else (hash_file(home.get("__file__")), function.__code__)
        parts = function.__module__, function.__qualname__, read_cells(function), source
        description = self.describe(parts)
        if is_stable(home["__name__"]):
            return description
        # A package's settings count. Its private containers are mostly caches, which do not.
        settings = {
            name: value
            for name, value in References(function).globals.items()
            if value is not None
            and isinstance(value, (*PLAIN, np.ndarray, *(() if name[0] == "_" else (dict, list))))
        }
        is_made_at_run_time = "<locals>" in function.__qualname__
        defaults = (function.__defaults__, function.__kwdefaults__) if is_made_at_run_time else ()
        return description, self.describe((settings, defaults))

    def _describe_own(self, function: types.FunctionType) -> Any:
        references, cells = References(function), read_cells(function)
        names, used = references.names, dict(references.globals)
        imported = list(references.import_modules())
        defaults = read_defaults(function)
        self._covered |= {(function.__globals__.get("__name__", ""), name) for name in used}
        reached = _select_own([*used.values(), *cells, *defaults, *imported])
        for module in ancestors(reached, lambda module: _select_own(map(vars(module).get, names))):
            used |= {f"{module.__name__}.{name}": vars(module).get(name) for name in names}
            self._covered |= {(module.__name__, name) for name in names}
        self._traced += cells, used
        self._namespaces.add(id(used))
        self.literals.update(references.strings)
        parts = function.__code__, function.__defaults__, function.__kwdefaults__, cells, used
        description = self.describe(parts)

        self.graph.mention(function, names)
        if references.lacks_seed():
            self.note_untracked("a random generator")
        for name in _UNDESCRIBED.intersection(names):
            self.note_untracked(name)
        for module in imported:
            self._loosen(module)
        members = []
        for module, member in dict.fromkeys(references.follow_modules()):
            if member is None:
                self._loosen(module)
            elif is_installed(module.__name__):
                members.append(self._describe_member(module, member))
        builtins = references.list_builtins()
        added = {
            name: value
            for name, value in builtins
            if not self.check_library_use(value) and not _is_built_in(value)
        }
        return description, members, self.describe(added)


def _select_own(values: Iterable[Any]) -> list[types.ModuleType]:
    modules = (each for each in values if isinstance(each, types.ModuleType))
    return [module for module in modules if not is_installed(module.__name__)]


def _is_built_in(value: Any) -> bool:
    is_code = callable(value) and is_installed(getattr(value, "__module__", None))
    return is_code or value is NotImplemented or value is Ellipsis
