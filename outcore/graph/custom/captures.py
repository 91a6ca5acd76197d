"""Finding the tensors and arrays that a user's function uses without being given them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from outcore.base.functions.reachability import REFLECTION
from outcore.base.functions.walker import FunctionWalker
from outcore.graph.core.node import Node
from outcore.graph.custom.ops import MapBlocks, Pairwise

_ITERATION = REFLECTION | {"values", "items", "_asdict"}
_CONTAINERS = dict, list, tuple


def find_captured(target: Node) -> list[Node]:
    """The nodes of the tensors that the user's function in `target`, if any, can reach.

    The function is not called. An attribute or a key is followed only if the code names it, so
    that a method does not seem to use every tensor that its object holds.
    """
    return [each for each in _list_reached(target) if isinstance(each, Node)]


def find_captured_arrays(target: Node) -> list[np.ndarray]:
    """Do as `find_captured` does, for NumPy arrays of numbers, and for floats as one more array.

    Single integers are left out, since a function may count its own calls.
    """
    reached = _list_reached(target)
    arrays = [x for x in reached if type(x) is np.ndarray and x.dtype.kind in "biufc"]
    holders = (x.values() if type(x) is dict else x for x in reached if type(x) in _CONTAINERS)
    floats = [x for items in holders for x in items if isinstance(x, float | complex | np.inexact)]
    return [*arrays, np.array(floats, complex)] if floats else arrays


def _list_reached(target: Node) -> list[Any]:
    if not isinstance(target, Pairwise | MapBlocks):
        return []
    walker = _CaptureWalker()
    walker.walk(target.function)
    names = walker.graph.list_names() | walker.literals
    for holder, items in walker.keyed if names.isdisjoint(_ITERATION) else ():
        if named := names.intersection(items):
            walker.graph.unlink(holder, [items[key] for key in named])
    return walker.graph.list_reached(target.function)


class _CaptureWalker(FunctionWalker):
    def __init__(self) -> None:
        super().__init__()
        self.keyed: list[tuple[Any, Mapping[Any, Any]]] = []  # These are dicts and named tuples.

    def describe(self, value: Any, triggers: Any = ()) -> Any:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            self.keyed.append((value, dict(zip(value._fields, value, strict=True))))
        elif isinstance(value, dict) and not self.is_namespace(value):
            self.keyed.append((value, value))
        return super().describe(value, triggers)

    def describe_parts(self, value: Any) -> Any:
        return None if isinstance(value, Node) else super().describe_parts(value)
