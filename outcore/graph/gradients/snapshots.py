"""Noticing that an array in memory has changed between a stored value and its gradient.

The gradient reads both the stored value and the array, so it would mix old numbers with new ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from outcore.base.errors import InputChangedError
from outcore.graph.core.leaves import Constant
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, check_field, node
from outcore.graph.custom.captures import find_captured_arrays
from outcore.graph.custom.ops import Pairwise
from outcore.storage.formats.in_memory.arrays import MemoryArray, MemorySparse, hash_arrays

Check = Callable[[], None]


def fingerprint_arrays(nodes: Iterable[Node]) -> dict[int, Any]:
    """Fingerprint the arrays that some nodes use. The result keeps none of those alive."""
    users = {key: each for each in nodes if (key := _identify_arrays(each))}
    return {key: _fingerprint(each) for key, each in users.items()}


def make_checks(nodes: Iterable[Node], fingerprints: dict[int, Any]) -> list[Check]:
    """Return the calls that raise if the arrays of `nodes` no longer have their `fingerprints`."""
    pairs = ((each, fingerprints.get(_identify_arrays(each))) for each in nodes)
    return [partial(_check_unchanged, each, before) for each, before in pairs if before]


@node
class IfUnchanged(Node):
    """`operand`, once `checks` have passed. A gradient is lazy, so they run when it is planned."""

    operand: Node
    checks: tuple[Check, ...] = check_field(())
    name = "gradient"

    def __post_init__(self) -> None:
        x = self.operand
        self.shape, self.dtype, self.sparse = x.shape, x.dtype, x.sparse

    def lower(self, planner: Planner) -> Node:
        for check in self.checks:
            check()
        return self.operand

    def gradient(self, upstream: Node, position: int) -> Node:
        return upstream


def _identify_arrays(each: Node) -> int:
    """Return the id of what holds a node's arrays, which outlives the node, or else 0."""
    if type(each) is Constant and isinstance(each.data, MemoryArray | MemorySparse):
        return id(each.data)
    return id(each.function) if isinstance(each, Pairwise) else 0


def _fingerprint(each: Node) -> Any:
    if isinstance(each, Constant):
        return each.data.fingerprint()
    return hash_arrays(*arrays) if (arrays := find_captured_arrays(each)) else None


def _check_unchanged(target: Node, before: Any) -> None:
    if _fingerprint(target) != before:
        what = f"an array of shape {target.shape}"
        if isinstance(target, Pairwise):
            what = "a number or an array that the function given to pairwise uses"
        raise InputChangedError(
            f"grad: {what} has changed since persist or save read it, and the gradient needs "
            "both values; compute the gradient before you change it"
        )
