"""What makes a job the same job: its inputs, its graph, and the code of users' functions."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import xxhash

from outcore.base.errors import InputChangedError
from outcore.graph.cancelling import cancel_pairs
from outcore.graph.core.node import Leaf, Node, ancestors
from outcore.graph.core.shortcut import choose_branches
from outcore.scheduling.identity.function_hash import describe_function
from outcore.scheduling.identity.libraries import find_package
from outcore.scheduling.identity.value_hash import PLAIN
from outcore.storage.source import Data

# Finished jobs were recorded without these fields of parameters. Each follows from the parameter's
# name or from the op around it. A new field that changes no value is a `check_field` instead.
_UNRECORDED_FIELDS = {
    *("name", "cost", "temporary_bytes", "compiled", "quantizes", "uses_out"),
    *("counted", "takes_complex", "measured", "trusts_patterns"),
}


class Identity(TypedDict):
    """All that a job's result depends on."""

    graph: str
    inputs: list[list[str]]  # Each has a label and a fingerprint.
    functions: list[list[str]]  # Each has a name and a fingerprint.
    doubt: NotRequired[str]  # This says why an equal identity may not mean an equal result.


def digest(*parts: Any) -> str:
    """Hash plain data, alike in any process."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def inputs_of(outputs: Sequence[Node]) -> list[Data]:
    """List the data that the outputs are computed from, each once."""
    return list(dict.fromkeys(each.data for each in ancestors(outputs) if isinstance(each, Leaf)))


def fingerprints(inputs: Sequence[Data]) -> list[list[str]]:
    """Give the label and the present fingerprint of each input."""
    return [[data.label, digest(data.fingerprint())] for data in inputs]


def check_unchanged(inputs: Sequence[Data], before: list[list[str]]) -> None:
    """Raise if an input no longer has the fingerprint that it had `before`."""
    for data, old, new in zip(inputs, before, fingerprints(inputs), strict=True):
        if old != new:
            what = data.label if data.location else f"an input of shape {data.shape} in memory"
            raise InputChangedError(f"{what} changed while the job ran; run it again")


def identify(
    outputs: Sequence[Node],
    extra: Any,
    mark: Callable[[Sequence[Data]], list[list[str]]] = fingerprints,
) -> Identity:
    """Work out the identity of the job that computes `outputs`, with the settings in `extra`."""
    inputs = inputs_of(outputs)
    marks = mark(inputs)
    doubts = [data.doubt for data in inputs if data.doubt]
    functions: list[list[str]] = []

    def record(function: Any) -> str:
        name = str(getattr(function, "__name__", type(function).__name__))
        text, missed = describe_function(function, _describe_captured)
        functions.append([name, xxhash.xxh3_128_hexdigest(text.encode())])
        if missed:
            doubts.append(f"the function {name} uses {missed}, which cannot be fingerprinted")
        return "function"

    graph = digest(*_describe_graph(outputs, record), extra)
    identity = Identity(graph=graph, inputs=marks, functions=functions)
    if doubts:
        identity["doubt"] = doubts[0]
    return identity


def what_changed(old: Identity, new: Identity) -> str:
    """Say, for a message, how a job differs from an earlier one."""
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
        if old == new:
            return "an input file has the same size and time as before, but other contents"
    return "the computation, or the shape or dtype of an input, changed"


def _describe_graph(outputs: Sequence[Node], record: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Describe each node, and say which are outputs. `record` gives a user's function a token."""
    outputs = cancel_pairs(choose_branches(outputs, recorded=True))
    positions: dict[Any, int] = {data: at for at, data in enumerate(inputs_of(outputs))}

    def tokenize(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(tokenize, value))
        if isinstance(value, Node) and value not in positions:  # A parameter holds an expression.
            return _describe_graph([value], record)
        if isinstance(value, Node | Data):
            return _name_class(value), positions[value], value.shape, value.dtype.name
        if callable(value):
            # Our kernels count by name, so that an upgrade does not make every job new.
            return value.__name__ if _is_ours(value, "outcore.kernels.") else record(value)
        if isinstance(value, PLAIN):
            return value
        if _is_ours(value) and isinstance(value, enum.Enum):
            return value.name
        if _is_ours(value) and isinstance(value, tuple):
            return _name_class(value), tokenize(tuple(value))
        if _is_ours(value) and dataclasses.is_dataclass(value):
            name = getattr(value, "name", _name_class(value))
            fields = tokenize(_list_recorded_fields(value))
            return (name, fields) if fields else name
        if _is_ours(value) and getattr(value, "__dict__", None) == {}:
            return _name_class(value)
        raise TypeError(f"a node's parameter of type {type(value).__name__} has no identity")

    nodes = []
    for each in ancestors(outputs):
        nodes.append((_name_class(each), tokenize(each.identifying_arguments())))
        positions[each] = len(positions)
    return nodes, [positions[each] for each in outputs]


def _describe_captured(tensor: Node, record: Callable[[Any], Any]) -> tuple[Any, list[str]]:
    inputs = inputs_of([tensor])
    doubts = [data.doubt for data in inputs if data.doubt]
    return (_describe_graph([tensor], record), fingerprints(inputs)), doubts


def _list_recorded_fields(parameter: Any) -> tuple[tuple[str, Any], ...]:
    """List the fields of a parameter that differ from their defaults, and may change a value."""
    fields = []
    for field in dataclasses.fields(parameter):
        value = getattr(parameter, field.name)
        is_neutral = field.name in _UNRECORDED_FIELDS or field.metadata.get("identity") == "never"
        is_default = type(value) is type(field.default) and value == field.default
        if not (is_neutral or is_default or _is_named_by(parameter, value)):
            fields.append((field.name, value))
    return tuple(fields)


def _is_named_by(parameter: Any, kernel: Any) -> bool:
    """Whether a parameter's name says which kernel it holds."""
    name = getattr(parameter, "name", None)
    if not isinstance(kernel, np.ufunc):
        return name is not None and callable(kernel) and _is_ours(kernel)
    # SciPy has a few ufuncs with the same names as NumPy's.
    owner = "numpy" if name in vars(np) else "scipy"
    return name == kernel.__name__ and find_package(kernel) == owner


def _name_class(value: Any) -> str:
    """A class that is renamed keeps its jobs by setting `identity_name` to its former name."""
    return vars(type(value)).get("identity_name", type(value).__name__)


def _is_ours(value: Any, package: str = "outcore.") -> bool:
    return (getattr(value, "__module__", None) or "").startswith(package)
