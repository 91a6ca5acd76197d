"""What a Python function's code refers to, found without running it."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

_MISSING = object()
_GLOBAL_LOADS = "LOAD_GLOBAL", "LOAD_NAME"
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_SEEDED = {
    *("default_rng", "RandomState", "Random", "SeedSequence"),
    *("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"),
}


def read_cells(function: types.FunctionType) -> list[Any]:
    """Read the values that a function closes over. One that is not set yet is None."""
    values: list[Any] = []
    for cell in function.__closure__ or ():
        values.append(None)
        with suppress(ValueError):
            values[-1] = cell.cell_contents
    return values


def read_defaults(function: types.FunctionType) -> list[Any]:
    """Read the default values of a function's arguments."""
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


class References:
    """The references of one function, with those of the functions that are defined inside it."""

    def __init__(self, function: types.FunctionType) -> None:
        codes = list(dict.fromkeys(_walk_code(function.__code__)))
        self._home = function.__globals__
        self._builtins = cast(Any, function).__builtins__
        self._cells = dict(zip(function.__code__.co_freevars, read_cells(function), strict=True))
        self._steps = [
            step
            for code in codes
            for step in dis.get_instructions(code)
            if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")
        ]
        self.names = [name for code in codes for name in code.co_names]
        self.strings = [each for code in codes for each in code.co_consts if isinstance(each, str)]
        self.globals = {
            step.argval: self._home.get(step.argval)
            for step in self._steps
            if step.opname in _GLOBAL_LOADS
        }

    def list_builtins(self) -> list[tuple[str, Any]]:
        """List the names that the function finds among Python's built-ins, and their values."""
        names = (name for name in self.globals if name not in self._home)
        return [(name, self._builtins[name]) for name in names if name in self._builtins]

    def import_modules(self) -> Iterator[types.ModuleType]:
        """Import the modules that the function imports as it runs."""
        steps = self._steps
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    yield __import__(step.argval, self._home, None, members.argval, level.argval)

    def follow_modules(self) -> Iterator[tuple[types.ModuleType, str | None]]:
        """Yield the last module and name of each expression such as `np.linalg.norm`.

        The name is None where a module itself is stored or passed on.
        """
        for at in range(len(self._steps)):
            module = self._load(at)
            while isinstance(module, types.ModuleType):
                at += 1
                name = self._attribute(at)
                member = None if name is None else getattr(module, name, None)
                if not isinstance(member, types.ModuleType):
                    yield module, name
                module = member

    def lacks_seed(self) -> bool:
        """Whether the function makes a random generator with no seed that can be seen here."""
        for at in range(len(self._steps)):
            loaded = self._load(at)
            name = loaded.__name__ if inspect.isroutine(loaded) or inspect.isclass(loaded) else None
            if self._steps[at].opname.startswith("LOAD_FAST"):
                name = self._steps[at].argval
            if (name or self._attribute(at)) in _SEEDED and not self._is_seed(at + 1):
                return True
        return False

    def _is_seed(self, at: int) -> bool:
        step = self._steps[at]
        value = step.argval if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else self._load(at)
        while value is not _MISSING and (name := self._attribute(at := at + 1)):
            value = inspect.getattr_static(value, name, _MISSING)
        return value is not None and value is not _MISSING

    def _load(self, at: int) -> Any:
        step = self._steps[at]
        if step.opname in _GLOBAL_LOADS:
            return self._home.get(step.argval, self._builtins.get(step.argval, _MISSING))
        return self._cells.get(step.argval, _MISSING) if step.opname == "LOAD_DEREF" else _MISSING

    def _attribute(self, at: int) -> str | None:
        step = self._steps[at]
        return step.argval if step.opname in _ATTRIBUTE_LOADS else None


def _walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _walk_code(each)
    yield code
