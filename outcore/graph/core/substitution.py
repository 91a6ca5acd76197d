"""Replacing some nodes of a graph by others."""

from collections.abc import Callable, Mapping, Sequence

from outcore.base.traversal import ancestors
from outcore.graph.core.node import Node


def substitute(
    roots: Sequence[Node],
    replacements: Mapping[Node, Node],
    remake: Callable[[Node, Callable[[Node], Node]], Node] = lambda each, swap: each.rewire(swap),
) -> list[Node]:
    """The graphs of `roots` with the `replacements`. `remake` puts a node over its new inputs."""
    done = dict(replacements)
    for each in ancestors(roots, lambda each: () if each in replacements else each.inputs):
        if each not in done:
            done[each] = remake(each, done.__getitem__)
    return [done[each] for each in roots]
