"""A cheaper way to a value, which leaves the identity of finished jobs as it was."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from outcore.graph.core.node import Node, ancestors, node


@node
class Shortcut(Node):
    """Two graphs of one value. Jobs are known by `recorded`, and `cheaper` is the one that runs."""

    recorded: Node
    cheaper: Node
    name = "shortcut"

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.recorded.shape, self.recorded.dtype

    def select_differentiated(self, wanted: Collection[Node]) -> Sequence[int]:
        return [0]

    def gradient(self, upstream: Node, position: int) -> Node:
        return upstream


def choose_branches(outputs: Sequence[Node], recorded: bool = False) -> list[Node]:
    """Return the graph with each shortcut replaced by its `recorded` branch, or its cheaper one."""

    def list_inputs(each: Node) -> Sequence[Node]:
        if isinstance(each, Shortcut):
            return [each.recorded if recorded else each.cheaper]
        return each.inputs

    made: dict[Node, Node] = {}
    for each in ancestors(outputs, list_inputs):
        is_fork = isinstance(each, Shortcut)
        made[each] = made[list_inputs(each)[0]] if is_fork else each.rewire(made.__getitem__)
    return [made[each] for each in outputs]
