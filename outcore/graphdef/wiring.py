"""Tensor names, and the nodes that some outputs need."""

from __future__ import annotations

import difflib
import graphlib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from outcore.base.errors import FormatError, InvalidArgumentError
from outcore.base.traversal import ancestors
from outcore.graphdef.schema import Message


class Port(NamedTuple):
    """One output of one node."""

    node: str
    position: int

    def __str__(self) -> str:
        return f"{self.node}:{self.position}"


def find_port(name: str, nodes: Mapping[str, Message], role: str) -> Port:
    """Parse a tensor's name. `role` says in messages what the name was given as."""
    parts = re.fullmatch(r"(.*?)(?::([0-9]{1,9}))?", name, re.S) if isinstance(name, str) else None
    if parts is None:
        raise InvalidArgumentError(f"{role} is {name!r}; give a tensor's name, such as 'x:0'")
    if parts[1] not in nodes:
        near = difflib.get_close_matches(parts[1], nodes) or list(nodes)[-5:]
        raise InvalidArgumentError(
            f"{role} is {name!r}, and the graph has no such node; it has {quote_names(near)}"
        )
    return Port(parts[1], int(parts[2] or 0))


def ports_read_by(node: Message, nodes: Mapping[str, Message]) -> list[Port]:
    """A node's inputs. Control inputs only order side effects, and no supported op has any."""
    role = f"an input of node {node.name!r}"
    return [find_port(name, nodes, role) for name in node.input if not name.startswith("^")]


def find_needed(
    nodes: Mapping[str, Message], outputs: Iterable[Port], fed: Collection[Port]
) -> dict[str, list[str]]:
    """For each node that has to be evaluated, the nodes that it waits for."""

    def waits_for(name: str) -> list[str]:
        return [port.node for port in ports_read_by(nodes[name], nodes) if port not in fed]

    roots = [port.node for port in outputs if port not in fed]
    return {name: waits_for(name) for name in ancestors(roots, waits_for)}


def sort_nodes(waits: Mapping[str, list[str]]) -> list[str]:
    """Sort the nodes so that each comes after those that it waits for."""
    try:
        return list(graphlib.TopologicalSorter(waits).static_order())
    except graphlib.CycleError as error:
        raise FormatError(
            f"the graph has a cycle through {quote_names(error.args[1][1:])}; break it with an "
            "input"
        ) from None


def quote_names(names: Collection[str], most: int = 5) -> str:
    """Quote the first few names for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, list(names)[:most])) + more
