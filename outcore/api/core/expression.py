"""A node with NumPy's operators and methods. It builds graphs, and cannot run them.

NumPy's functions are composed from these, and `Tensor` is the subclass that offers those functions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from outcore.api.core.conversion import TensorLike, as_key, as_node, as_nodes, as_operands, as_shape
from outcore.base.dtypes import as_dtype
from outcore.graph.array import elementwise, rearrange, views
from outcore.graph.core.node import Node
from outcore.graph.linalg.matmul.op import matmul
from outcore.graph.reductions import statistics
from outcore.graph.reductions.op import reduce
from outcore.graph.selection.keys import select
from outcore.graph.selection.tosparse import DropZeros
from outcore.kernels.reductions import declared as reductions

Axis = int | Sequence[int] | None


def as_expression(value: TensorLike) -> Expression:
    """Wrap an array. A tensor stays as it is, so a quantized one keeps its range."""
    return value if isinstance(value, Expression) else Expression(as_node(value, "asarray"))


def apply_ufunc(ufunc: np.ufunc, inputs: Sequence[TensorLike]) -> Node:
    """Return the node for `np.matmul`, or for an element-wise ufunc with one result."""
    if ufunc is np.matmul:
        return matmul(*as_nodes("matmul", *inputs))  # type: ignore[arg-type]
    return elementwise.ufunc(ufunc, *as_operands(ufunc.__name__, *inputs))


class Expression(NDArrayOperatorsMixin):
    """A node that takes operators. A subclass overrides `_over` and `_plain` to wrap results."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def _as_operand(self, op: str) -> Node:
        """The node for `op` to compute with. A quantized tensor refuses."""
        return self._node

    def _over(self, node: Node) -> Self:
        """Wrap a node that moves or selects these elements. A quantized tensor keeps its range."""
        return type(self)(node)

    def _plain(self, node: Node) -> Any:
        """Wrap a node that computes new values from this one's."""
        return Expression(node)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._node.shape

    @property
    def dtype(self) -> np.dtype:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def nbytes(self) -> int:
        """The size as a dense array."""
        return self.size * self.dtype.itemsize

    @property
    def is_sparse(self) -> bool:
        """Whether zeros are left out. A product made without `sparse=` may turn out dense."""
        return self._node.sparse

    def __getitem__(self, key: Any) -> Self:
        return self._over(select(self._node, as_key(key)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        is_call = method == "__call__" and not keywords
        return Expression(apply_ufunc(ufunc, inputs)) if is_call else NotImplemented

    if TYPE_CHECKING:  # NumPy's mixin defines these, and leaves their results untyped.

        def __add__(self, other: Any) -> Self: ...
        def __neg__(self) -> Self: ...

        __sub__ = __mul__ = __matmul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rmatmul__ = __rtruediv__ = __rpow__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __xor__ = __add__
        __abs__ = __invert__ = __neg__

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        """Each matrix of a batch, transposed."""
        return self._over(views.matrix_transpose(self._node))

    def transpose(self, *axes: Any) -> Self:
        """As in NumPy.

        >>> oc.asarray(np.ones((2, 3, 4))).transpose(1, 0, 2).shape
        (3, 2, 4)
        """
        order: Any = (
            axes[0] if len(axes) == 1 and (axes[0] is None or np.iterable(axes[0])) else axes
        )
        return self._over(views.transpose(self._node, order if axes else None))

    def reshape(self, *shape: Any) -> Self:
        """As in NumPy, in C order. A reduction or a save reads it with no copy.

        >>> oc.eye(2).reshape(-1).compute()
        array([1., 0., 0., 1.])
        """
        sizes = as_shape(shape[0] if len(shape) == 1 else shape, "reshape", least=-1)
        return self._over(rearrange.reshape(self._node, sizes))

    def todense(self) -> Self:
        """The same values with the zeros filled in, a tile at a time.

        >>> oc.eye(2, sparse=True).todense().is_sparse
        False
        """
        return self._over(views.dense(self._node))

    def tosparse(self) -> Self:
        """The same matrix without its zeros. The dense one is never stored.

        Planning a run counts the non-zeros, which takes one pass over the matrix.

        >>> oc.asarray([[0, 3], [0, 0]]).tosparse().to_scipy().nnz
        1
        """
        return self._plain(DropZeros(self._as_operand("tosparse")))

    def nonzero(self) -> tuple[Self, ...]:
        """As in NumPy. The shape of the positions depends on the values, so this runs at once.

        >>> oc.compute(*oc.asarray([[0, 3], [4, 0]]).nonzero())
        (array([0, 1]), array([1, 0]))
        """
        return np.nonzero(self)  # type: ignore[arg-type, return-value]

    def astype(self, dtype: Any, *, copy: bool = True) -> Self:
        """As in NumPy; `"bfloat16"` is a dtype too. Tensors never change, so none needs a `copy`.

        >>> oc.eye(2).astype("bfloat16").dtype.name
        'bfloat16'
        """
        return self._plain(elementwise.cast(self._as_operand("astype"), as_dtype(dtype, "astype")))

    def conj(self) -> Self:
        """As in NumPy.

        >>> oc.asarray(1j).conj().item()
        -1j
        """
        return self._plain(elementwise.conjugate(self._as_operand("conj")))

    @property
    def real(self) -> Self:
        x = self._as_operand("real")
        return self._plain(
            elementwise.elementwise(elementwise.REAL, x) if x.dtype.kind == "c" else x
        )

    @property
    def imag(self) -> Self:
        return self._plain(elementwise.elementwise(elementwise.IMAG, self._as_operand("imag")))

    def _reduce(
        self, reduction: reductions.Reduction, axis: Axis, keepdims: bool, dtype: Any = None
    ) -> Self:
        dtype = None if dtype is None else as_dtype(dtype, reduction.name)
        return self._plain(
            reduce(self._as_operand(reduction.name), reduction, axis, keepdims, dtype)
        )

    def sum(self, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Self:
        """As in NumPy. Floats are added in double precision.

        >>> oc.eye(2, 3).sum(axis=0).compute()
        array([1., 1., 0.])
        """
        return self._reduce(reductions.SUM, axis, keepdims, dtype)

    def prod(self, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Self:
        """As in NumPy, but a partial product never overflows.

        >>> oc.asarray([1e300, 1e300, 0.0]).prod().item()
        0.0
        """
        return self._reduce(reductions.PROD, axis, keepdims, dtype)

    def mean(self, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Self:
        """As in NumPy.

        >>> oc.eye(4).mean().item()
        0.25
        """
        return self._reduce(reductions.MEAN, axis, keepdims, dtype)

    def var(
        self, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Self:
        """As in NumPy, in one pass.

        >>> oc.asarray([1.0, 3.0]).var().item()
        1.0
        """
        x = self if dtype is None else self.astype(dtype)
        return self._plain(
            statistics.measure_spread("var", x._as_operand("var"), axis, ddof, keepdims)
        )

    def std(
        self, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Self:
        """As in NumPy.

        >>> oc.asarray([1.0, 5.0]).std().item()
        2.0
        """
        x = self if dtype is None else self.astype(dtype)
        return self._plain(
            statistics.measure_spread("std", x._as_operand("std"), axis, ddof, keepdims)
        )

    def min(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        """As in NumPy.

        >>> oc.asarray([2, 1]).min().item()
        1
        """
        return self._reduce(reductions.MIN, axis, keepdims)

    def max(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        """As in NumPy.

        >>> oc.asarray([2, 1]).max().item()
        2
        """
        return self._reduce(reductions.MAX, axis, keepdims)

    def any(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        """As in NumPy.

        >>> bool(oc.eye(2).any())
        True
        """
        return self._reduce(reductions.ANY, axis, keepdims)

    def all(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        """As in NumPy.

        >>> bool(oc.eye(2).all())
        False
        """
        return self._reduce(reductions.ALL, axis, keepdims)
