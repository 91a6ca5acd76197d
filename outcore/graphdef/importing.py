"""Turning a graph's nodes into lazy tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from outcore.api.core.conversion import TensorLike
from outcore.api.tensor import Tensor
from outcore.base.errors import InvalidArgumentError, OutcoreError, UnsupportedError
from outcore.graphdef.attributes import Attributes
from outcore.graphdef.feeding import PLACEHOLDERS, feed
from outcore.graphdef.ops import OPS, OpCall, build_outputs
from outcore.graphdef.reading import read_nodes
from outcore.graphdef.schema import Message
from outcore.graphdef.wiring import (
    Port,
    find_needed,
    find_port,
    ports_read_by,
    quote_names,
    sort_nodes,
)
from outcore.storage.files.locate import locate


def import_graphdef(
    path: Any,
    inputs: Mapping[str, TensorLike],
    outputs: Sequence[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Tensor]:
    """A lazy tensor for each of `outputs` of a frozen TensorFlow graph, in a .pb or .pbtxt file.

    Names are TensorFlow's: "x" or "x:0" is the first output of node x. `inputs` gives the
    placeholders' values, and may stand in for any other tensor too. Only the nodes that the
    outputs need are looked at. It needs the `graphdef` extra, and not TensorFlow. The file may
    also be a memmapped package, whose regions are then read in place.

    >>> from pathlib import Path
    >>> _ = Path("factor.pbtxt").write_text('''
    ...     node { name: "a" op: "Placeholder" attr { key: "dtype" value { type: DT_DOUBLE } } }
    ...     node { name: "factor" op: "Cholesky" input: "a" }''')
    >>> (factor,) = oc.import_graphdef("factor.pbtxt", {"a:0": [[4.0]]}, ["factor:0"])
    >>> factor.compute()
    array([[2.]])
    """
    if (
        not isinstance(inputs, Mapping)
        or isinstance(outputs, str)
        or not isinstance(outputs, Iterable)
    ):
        raise InvalidArgumentError(
            "import_graphdef: give inputs as a dict from names to tensors, and outputs as a list "
            "of names"
        )
    location = locate(path, storage_options, "import_graphdef")
    nodes, package = read_nodes(location)
    with _blame(str(location)):
        wanted = [find_port(name, nodes, "an output") for name in outputs]
        values = _feed_all(nodes, inputs)
        waits = find_needed(nodes, wanted, values)
        _check_runnable([nodes[name] for name in waits])
        for node in map(nodes.__getitem__, sort_nodes(waits)):
            with _blame(_label(node)):
                operands = [_value_at(port, values) for port in ports_read_by(node, nodes)]
                call = OpCall(node.op, operands, Attributes(node), location.parent, package)
                results = build_outputs(call)
            for position, result in enumerate(results):
                values.setdefault(Port(node.name, position), result)
        return [_value_at(port, values) for port in wanted]


def _feed_all(nodes: Mapping[str, Message], inputs: Mapping[str, TensorLike]) -> dict[Port, Tensor]:
    values: dict[Port, Tensor] = {}
    for name, value in inputs.items():
        port = find_port(name, nodes, "an input")
        if port in values:
            raise InvalidArgumentError(f"the input {port} is given twice; leave one out")
        with _blame(_label(nodes[port.node])):
            values[port] = feed(nodes[port.node], value)
    return values


def _check_runnable(nodes: Sequence[Message]) -> None:
    unsupported: dict[str, list[str]] = {}
    for node in nodes:
        if node.op not in OPS and node.op not in PLACEHOLDERS:
            unsupported.setdefault(node.op, []).append(node.name)
    if unsupported:
        ops = "; ".join(
            f"{op} (at {quote_names(names, 2)})" for op, names in sorted(unsupported.items())
        )
        raise UnsupportedError(
            f"the outputs need ops that outcore does not run: {ops}. Feed their results as "
            "inputs, or ask for other outputs"
        )
    if missing := [node.name for node in nodes if node.op in PLACEHOLDERS]:
        raise InvalidArgumentError(
            f"the outputs need a value for {quote_names(missing, 20)}; give each placeholder as "
            "an input"
        )


def _value_at(port: Port, values: Mapping[Port, Tensor]) -> Tensor:
    if port not in values:
        raise InvalidArgumentError(
            f"node {port.node!r} has no output {port.position}; check the name {port}"
        )
    return values[port]


def _label(node: Message) -> str:
    return f"node {node.name!r} ({node.op})"


@contextmanager
def _blame(culprit: str) -> Iterator[None]:
    try:
        yield
    except OutcoreError as error:
        raise type(error)(f"{culprit}: {error}") from None
