"""Two transposes in a row are one or none, and two conjugates cancel.

They are not merged when they are made. With `a = x.T`, the graph of `a.T` would then no longer
hold `a`, and a gradient for `a` would silently miss that use.
"""

from __future__ import annotations

from collections.abc import Sequence

from outcore.graph.array.elementwise import Elementwise
from outcore.graph.array.views import Transpose, transpose
from outcore.graph.core.node import Node
from outcore.graph.core.substitution import substitute


def cancel_pairs(outputs: Sequence[Node]) -> Sequence[Node]:
    """Return the graph of `outputs` with all such pairs merged, as it is identified and run."""
    return substitute(outputs, {}, lambda each, swap: merge_pair(each.rewire(swap)))


def merge_pair(outer: Node) -> Node:
    """Return `outer` merged with its operand if they are such a pair, and otherwise itself."""
    if isinstance(outer, Transpose) and isinstance(inner := outer.operand, Transpose):
        return transpose(inner.operand, [inner.axes[axis] for axis in outer.axes])
    if _is_conjugate(outer) and _is_conjugate(outer.inputs[0]):
        return outer.inputs[0].inputs[0]
    return outer


def _is_conjugate(x: Node) -> bool:
    is_of_complex = [each.dtype.kind for each in x.inputs] == ["c"]
    return isinstance(x, Elementwise) and is_of_complex and x.name == "conjugate"
