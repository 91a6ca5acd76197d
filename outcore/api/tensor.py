"""The lazy tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Self, Unpack

import numpy as np
import scipy.sparse as sp

from outcore.api.core.conversion import to_user
from outcore.api.core.expression import Expression
from outcore.api.core.function_trials import make_map_blocks
from outcore.api.core.options import RunOptions, new_session
from outcore.api.dask_collection import DaskCollection
from outcore.api.linear_operator import Operator
from outcore.api.numpy_functions.dispatch import call_function, call_ufunc
from outcore.api.numpy_functions.methods import ArrayMethods
from outcore.api.xarray.manager import NoticingXarray
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.extras import require
from outcore.base.traversal import ancestors
from outcore.base.units import MiB, format_bytes
from outcore.display import tensor_view
from outcore.graph.core.node import Leaf, Node
from outcore.graph.gradients.origins import Stored, label_node
from outcore.scheduling import computing, dask_export
from outcore.storage.formats.labels import XarrayLabels, read_attributes, read_labels
from outcore.storage.source import Data

# Other libraries call `np.asarray` on whatever they are given, which must not load huge data.
_LARGEST_IMPLICIT = 256 * MiB
_CACHES = "_export", "_operator"


class Tensor(Expression, ArrayMethods, DaskCollection):
    """A lazy, immutable array. Nothing is read or computed before `compute` or `oc.save`.

    Tensors come from `oc.asarray`, `oc.open` and the ops. They take NumPy's operators, ufuncs and
    indexing. An index that is itself a tensor is computed at once.

    >>> t = oc.asarray(np.arange(6.0).reshape(2, 3))
    >>> (np.sqrt(t * t) @ t.T)[0].compute()
    array([ 5., 14.])
    """

    _labels: XarrayLabels | None = None  # A tensor that was joined from several files has these.

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise UnsupportedError("a Tensor is not made directly; use oc.asarray or oc.open")
        self._node = node

    def _plain(self, node: Node) -> Tensor:
        return Tensor(node)

    def _stored_as(self, data: Data) -> Self:
        """A tensor that reads this one's value from `data`, and through which gradients flow."""
        return self._over(Stored(data, self._node))

    def __getstate__(self) -> tuple[list[Node], str, dict[str, Any]]:
        # Each node is pickled after its inputs, so that a deep graph causes no deep recursion.
        attributes = {name: value for name, value in vars(self).items() if name not in _CACHES}
        return list(ancestors([self._node])), label_node(self._node), attributes

    def __setstate__(self, state: tuple[list[Node], str, dict[str, Any]]) -> None:
        _, label, attributes = state
        vars(self).update(attributes)
        label_node(self._node, label)

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the attributes in the file that this was opened from. Ops do not keep them."""
        if self._labels is not None:
            return dict(self._labels.attrs)
        return read_attributes(self._node.data) if isinstance(self._node, Leaf) else {}

    def __repr__(self) -> str:
        return tensor_view.tensor_text(type(self).__name__, self._node)

    def _repr_html_(self) -> str:
        return tensor_view.tensor_html(type(self).__name__, self._node)

    def compute(self, **options: Unpack[RunOptions]) -> Any:
        """The value, as a NumPy array or a pydata/sparse one. See `oc.compute` for the options.

        >>> oc.eye(2).compute(memory="64MiB")
        array([[1., 0.],
               [0., 1.]])
        """
        return to_user(computing.compute(new_session("compute", options), [self._node])[0])

    def persist(self, **options: Unpack[RunOptions]) -> Self:
        """Compute into scratch, for use in several runs. The scratch goes when the tensor does.

        `oc.grad` flows through the result for as long as that is in use.

        >>> factor = oc.cholesky(4 * oc.eye(2)).persist()
        >>> float(factor[0, 0]), float(factor.sum())
        (2.0, 4.0)
        """
        (store,) = computing.persist(new_session("persist", options), [self._node])
        return self._stored_as(store)

    def to_dask(self, **options: Unpack[RunOptions]) -> Any:
        """A lazy Dask array. Its graph holds this tensor's tasks, and no data is gathered.

        >>> float(oc.cholesky(4 * oc.eye(3)).to_dask().sum().compute())
        6.0
        """
        if options.get("report"):
            raise InvalidArgumentError("to_dask: Dask runs the tasks, so leave out report")
        return dask_export.to_dask(new_session("to_dask", options), self._node)

    def to_scipy(self, **options: Unpack[RunOptions]) -> Any:
        """Compute a matrix into SciPy's `csr_array`. The options are those of `compute`.

        >>> oc.eye(3, sparse=True).to_scipy().nnz
        3
        """
        if self.ndim != 2:
            raise InvalidArgumentError(f"to_scipy: the shape is {self.shape}; give a matrix")
        session = new_session("to_scipy", options)
        return sp.csr_array(computing.compute(session, [self._node], to_pydata=False)[0])

    def to_xarray(self) -> Any:
        """A lazy `xarray.DataArray`, with the dimensions and coordinates of the opened file.

        >>> oc.eye(2).to_xarray().mean("dim_0").values
        array([0.5, 0.5])
        """
        labels, xarray = self._labels, require("xarray", "netcdf", "to_xarray")
        if labels is None:
            labels = (
                read_labels(self._node.data) if isinstance(self._node, Leaf) else XarrayLabels()
            )
        return xarray.DataArray(self, *labels)

    @cached_property
    def _operator(self) -> Operator:
        return Operator(self._as_operand("matvec"))

    def matvec(self, vector: Any) -> np.ndarray:
        """`self @ vector`, computed now. With this, `scipy.sparse.linalg` takes a tensor.

        The first call computes the matrix and plans the product, as `oc.compile` does. The options
        come from Dask's config.

        >>> oc.asarray([[1, 2], [3, 4]]).matvec([1, 1])
        array([3, 7])
        """
        return self._operator.multiply("matvec", vector, False)

    def rmatvec(self, vector: Any) -> np.ndarray:
        """As `matvec`, with the conjugate transpose.

        >>> oc.asarray([[1, 2], [3, 4]]).rmatvec([1, 1])
        array([4, 6])
        """
        return self._operator.multiply("rmatvec", vector, True)

    def matmat(self, columns: Any) -> np.ndarray:
        """As `matvec`, for several columns in one pass.

        >>> oc.asarray([[1, 2]]).matmat([[1, 0], [1, 1]])
        array([[3, 2]])
        """
        return self._operator.multiply("matmat", columns, False)

    def rmatmat(self, columns: Any) -> np.ndarray:
        """As `rmatvec`, for several columns in one pass.

        >>> oc.asarray([[1], [2]]).rmatmat([[1, 0], [1, 1]])
        array([[3, 2]])
        """
        return self._operator.multiply("rmatmat", columns, True)

    def map_blocks(
        self,
        function: Callable[..., Any],
        *,
        dtype: Any = None,
        whole_axes: int | Sequence[int] = (),
        shape: int | Sequence[int] | None = None,
    ) -> Tensor:
        """`oc.map_blocks` of this tensor.

        >>> oc.asarray([2, 1]).map_blocks(np.sort, whole_axes=0).compute()
        array([1, 2])
        """
        return Tensor(make_map_blocks(function, [self], dtype, whole_axes, shape))

    def plot(self, ax: Any = None, *, size: int = 400, **options: Unpack[RunOptions]) -> Any:
        """Draw a matrix of any size as a heat map or, if sparse, its pattern. Returns the axes.

        Each of the picture's at most `size` by `size` cells stands for a block of elements.

        >>> oc.eye(1000).plot().get_title()  # doctest: +ELLIPSIS
        '...1,000 × 1,000...'
        """
        from outcore.display.plotting import plot

        return plot(new_session("plot", options), self._node, ax, size)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise InvalidArgumentError("a tensor has no array to share; leave out copy=False")
        if self.is_sparse:
            raise UnsupportedError("a sparse tensor is not made dense silently; call .todense()")
        if self.nbytes > _LARGEST_IMPLICIT:
            raise UnsupportedError(
                f"a tensor of {format_bytes(self.nbytes)} is not loaded for another library's "
                "function; use outcore's own (oc.matmul, say), or call .compute() first"
            )
        return np.asarray(self.compute(), dtype)

    def item(self) -> Any:
        """The only element, computed now.

        >>> oc.eye(3).sum().item()
        3.0
        """
        if self.size != 1:
            raise InvalidArgumentError(
                f"a tensor of shape {self.shape} is not one number; reduce it, or use .compute()"
            )
        return self.todense().compute().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise UnsupportedError(
                f"a {self.dtype.name} tensor of shape {self.shape} is not one integer"
            )
        return int(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    __hash__ = object.__hash__

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedError("a scalar tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return _as_tensors(call_ufunc(ufunc, method, inputs, keywords))

    @partial(NoticingXarray, DaskCollection)
    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return _as_tensors(call_function(function, arguments, keywords))

    def _rebind(self, other: Any) -> Any:
        return NotImplemented  # Python then runs `t += x` as `t = t + x`.

    __iadd__ = __isub__ = __imul__ = __imatmul__ = __itruediv__ = __ifloordiv__ = _rebind
    __imod__ = __ipow__ = __ilshift__ = __irshift__ = __iand__ = __ixor__ = __ior__ = _rebind


def _as_tensors(result: Any) -> Any:
    """Turn the expressions in what one of NumPy's functions returns into tensors."""
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_as_tensors, result))
    return Tensor(result._node) if type(result) is Expression else result
