"""The fingerprint of a user's function: its code, and every value that the code can reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from outcore.base.functions.walker import FunctionWalker
from outcore.graph.core.node import Node
from outcore.storage.formats.in_memory.arrays import hash_arrays

# Given a node and a way to describe functions, this gives a description, and whether that misses
# some changes of the node's inputs.
DescribeGraph = Callable[[Node, Callable[[Any], Any]], tuple[Any, bool]]


def describe_function(
    function: Any, describe_graph: DescribeGraph
) -> tuple[str, set[str], str | None]:
    """Return a text that changes when the function does, its packages, and what the text misses."""
    walker = _HashingWalker(describe_graph)
    return repr(walker.walk(function)), walker.packages, walker.find_untracked(function)


class _HashingWalker(FunctionWalker):
    def __init__(self, describe_graph: DescribeGraph) -> None:
        super().__init__()
        self._describe_graph = describe_graph

    def describe_array(self, array: np.ndarray) -> Any:
        return hash_arrays(array), array.dtype

    def describe_parts(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return super().describe_parts(value)
        description, is_untracked = self._describe_graph(value, self.describe)
        if is_untracked:
            self.note_untracked("a tensor with an input")
        return description
