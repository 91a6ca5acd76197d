"""What makes a job the same job: outcore's version, the graph, its inputs and users' functions."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from outcore.base.errors import InputChangedError
from outcore.base.functions.libraries import find_package
from outcore.base.functions.walker import FunctionWalker
from outcore.base.traversal import ancestors
from outcore.base.version import __version__
from outcore.graph.core.canonical import make_key
from outcore.graph.core.node import Leaf, Node, identifying_fields
from outcore.scheduling.identity.versions import find_versions
from outcore.storage.formats.in_memory.arrays import hash_arrays
from outcore.storage.source import Data

Marks = Mapping[Data, list[str]]


@dataclasses.dataclass(frozen=True)
class Identity:
    """All that a job's result depends on."""

    version: str
    graph: str
    inputs: list[list[str]]  # Each has the hashes of its path and of its fingerprint.
    functions: list[list[str]]  # Each has a name and a fingerprint.
    libraries: dict[str, str]  # These are the versions of the packages that the functions use.
    untracked: str | None  # This says why an equal identity may not mean an equal result.
    labels: Sequence[str] = dataclasses.field(compare=False)  # Messages name the inputs by these.

    @property
    def record(self) -> dict[str, Any]:
        """The fields of a manifest or a store. They hold no path, since stores are handed on."""
        parts = {"graph": self.graph, "inputs": self.inputs, "functions": self.functions}
        identity = parts | {"libraries": self.libraries, "untracked": bool(self.untracked)}
        return {"outcore": self.version, "identity": identity}

    def is_recorded_in(self, record: Mapping[str, Any]) -> bool:
        """Whether a manifest or a store was written by this job."""
        return all(record.get(name) == value for name, value in self.record.items())

    def tell_from(self, record: Mapping[str, Any]) -> str:
        """Say, for a message, how this job differs from the one that wrote `record`."""
        if record["outcore"] != self.version:
            return f"it was made by outcore {record['outcore']}, and this is {self.version}"
        old = record["identity"]
        if old["graph"] == self.graph:
            for before, now, label in zip(old["inputs"], self.inputs, self.labels, strict=True):
                what = "an input in memory" if label == "memory" else f"the input {label}"
                if before != now:
                    return f"{what} {'changed' if before[0] == now[0] else 'replaces another'}"
            for name, version in self.libraries.items():
                if (earlier := old["libraries"].get(name, version)) != version:
                    return f"a function uses {name}, which was {earlier} and is now {version}"
            for before, now in zip(old["functions"], self.functions, strict=True):
                if before != now:
                    return f"the function {before[0]}, or a value that it uses, changed"
        return "the computation, or the shape or dtype of an input, changed"


def digest(*parts: Any) -> str:
    """Hash plain data, alike in any process."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def inputs_of(outputs: Sequence[Node]) -> list[Data]:
    """List the data that the outputs are computed from, each once."""
    return list(dict.fromkeys(each.data for each in ancestors(outputs) if isinstance(each, Leaf)))


def mark_input(data: Data) -> list[str]:
    """Hash the label and the present fingerprint of an input."""
    return [digest(data.label), digest(data.fingerprint())]


def check_unchanged(before: Marks) -> None:
    """Raise if an input no longer has the mark that it had `before`."""
    for data, mark in before.items():
        if mark_input(data) != mark:
            what = data.label if data.location else f"an input of shape {data.shape} in memory"
            raise InputChangedError(f"{what} changed while the job ran; run it again")


def identify(
    outputs: Sequence[Node], extra: Any, mark: Callable[[Data], list[str]] = mark_input
) -> Identity:
    """Work out the identity of the job that computes `outputs`, with the settings in `extra`."""
    inputs = inputs_of(outputs)
    marks = list(map(mark, inputs))
    reasons = [data.untracked for data in inputs]
    functions: list[list[str]] = []
    packages: set[str] = set()

    def record(function: Any) -> str:
        fingerprint, used, untracked = hash_function(function)
        functions.append([_name_function(function), fingerprint])
        packages.update(used)
        reasons.append(untracked)
        return "function"

    graph = digest(_describe_graph(outputs, record), extra)
    untracked, labels = next(filter(None, reasons), None), [data.label for data in inputs]
    return Identity(
        __version__, graph, marks, functions, find_versions(packages), untracked, labels
    )


def list_functions(outputs: Sequence[Node]) -> list[Any]:
    """List the users' functions that the outputs are computed with."""
    functions: list[Any] = []
    _describe_graph(outputs, functions.append)
    return functions


def hash_function(function: Any) -> tuple[str, set[str], str | None]:
    """Return a function's fingerprint, the packages that it uses, and what it does not cover."""
    walker = _HashingWalker()
    fingerprint, missed = digest(repr(walker.walk(function))), walker.find_untracked(function)
    untracked = (
        f"the function {_name_function(function)} uses {missed}, which cannot be fingerprinted"
    )
    # Any function uses NumPy, whose arrays it is given.
    return fingerprint, walker.packages | {"numpy"}, untracked if missed else None


def _name_function(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _describe_graph(outputs: Sequence[Node], record: Callable[[Any], Any]) -> Hashable:
    """Describe each node, and say which are outputs. `record` gives a user's function a key."""
    positions: dict[Any, int] = {data: at for at, data in enumerate(inputs_of(outputs))}

    def describe_fields(value: Any) -> Hashable:
        # A tensor that was saved is the same input as one that was opened, so leaves have no kind.
        kind: type = type(value)
        fields = tuple(getattr(value, name) for name in identifying_fields(kind))
        return None if isinstance(value, Leaf) else kind.__qualname__, make_key(fields, name_object)

    def name_object(value: Any) -> Hashable:
        if isinstance(value, Node):  # One that is no input is an expression in a parameter.
            return positions[value] if value in positions else _describe_graph([value], record)
        if isinstance(value, Data):
            return type(value).__name__, positions[value], value.shape, value.dtype.name
        if callable(value):
            return _name_kernel(value) or record(value)
        if _is_ours(value) and isinstance(value, enum.Enum):
            return value.name
        if _is_ours(value) and isinstance(value, tuple):
            return type(value).__name__, make_key(tuple(value), name_object)
        if _is_ours(value) and (dataclasses.is_dataclass(value) or not vars(value)):
            return describe_fields(value)
        raise TypeError(f"a node's parameter of type {type(value).__name__} has no identity")

    nodes = []
    for each in ancestors(outputs):
        nodes.append(describe_fields(each))
        positions[each] = len(positions)
    return tuple(nodes), tuple(positions[each] for each in outputs)


class _HashingWalker(FunctionWalker):
    """Describes the arrays and the tensors that a function can reach by their fingerprints."""

    def describe_array(self, array: np.ndarray) -> Any:
        return hash_arrays(array), array.dtype

    def describe_parts(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return super().describe_parts(value)
        inputs = inputs_of([value])
        if any(data.untracked for data in inputs):
            self.note_untracked("a tensor with an input")
        return _describe_graph([value], self.describe), list(map(mark_input, inputs))


def _name_kernel(function: Any) -> Hashable:
    """Name one of outcore's kernels, or a ufunc of NumPy or SciPy. Anything else gives None."""
    is_fixed = _is_ours(function, "outcore.graph.") and not getattr(function, "__closure__", True)
    if is_fixed or _is_ours(function, "outcore.kernels."):
        return function.__module__, function.__qualname__
    package = find_package(function) if isinstance(function, np.ufunc) else None
    return (package, function.__name__) if package in ("numpy", "scipy") else None


def _is_ours(value: Any, package: str = "outcore.") -> bool:
    return (getattr(value, "__module__", None) or "").startswith(package)
