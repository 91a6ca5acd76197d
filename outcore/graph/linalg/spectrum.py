"""Where the results of `svd` and `eigh` came from. Only `grad` ever looks at these nodes."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from outcore.base.errors import UnsupportedError
from outcore.base.regions import Shape
from outcore.graph.array.elementwise import adjoint, ufunc
from outcore.graph.core.node import Node, node
from outcore.graph.linalg.matmul.op import matmul


@node
class Vectors(Node):
    """Singular vectors or eigenvectors of `matrix`."""

    name: str
    matrix: Node
    shape: Shape
    dtype: np.dtype

    def gradient(self, upstream: Node, position: int) -> Node:
        raise UnsupportedError(
            f"grad: {self.name} has a gradient for its values, and none for its vectors, which "
            "would need the whole spectrum; to hold them fixed, use oc.asarray(v.compute())"
        )


@node
class Values(Node):
    """The values that belong to the columns of `left` and `right`, which are `Vectors`."""

    name: str
    matrix: Node
    left: Node
    right: Node
    dtype: np.dtype

    def __post_init__(self) -> None:
        self.shape = self.left.shape[1:]

    def select_differentiated(self, wanted: Collection[Node]) -> Sequence[int]:
        return [0]

    def gradient(self, upstream: Node, position: int) -> Node:
        return matmul(ufunc(np.multiply, self.left, upstream), adjoint(self.right))
