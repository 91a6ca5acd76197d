"""Element-wise functions with NumPy's broadcasting, on dense and sparse operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.dtypes import HALVES, SUPPORTED, check_dtype, widen
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import Region, Shape, extent, volume
from outcore.graph.array import derivatives
from outcore.graph.array.support import count_foreign_bytes, find_support, unite_patterns
from outcore.graph.array.views import (
    Needs,
    ToDense,
    broadcast_shape,
    dense,
    matrix_transpose,
    unbroadcast,
)
from outcore.graph.core import cost
from outcore.graph.core.node import Fused, Node, node
from outcore.kernels import elementwise as kernels
from outcore.kernels import stored_entries, ufuncs
from outcore.storage.source import Block

Operand = Node | complex  # A Python number is kept as it is, so it adapts to the tensor's dtype.


@dataclass(frozen=True)
class Function:
    """A kernel, called as `kernel(*blocks, out=None, **options)`, and what an element costs."""

    name: str
    kernel: Callable[..., Any]
    cost: float = cost.SIMPLE
    temporary_bytes: int = 0
    compiled: bool = False
    quantizes: bool = False
    uses_out: bool = False


_SIMPLE_UFUNCS = {
    *("add", "subtract", "multiply", "divide", "negative", "positive", "absolute", "conjugate"),
    *("square", "maximum", "minimum", "equal", "not_equal", "less", "less_equal", "greater"),
    *("greater_equal", "logical_and", "logical_or", "logical_not", "isnan", "isfinite", "isinf"),
    *("left_shift", "right_shift", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
}
CAST = Function("cast", kernels.cast, uses_out=True)
WHERE = Function("where", kernels.where, uses_out=True)
REAL = Function("real", kernels.real)
IMAG = Function("imag", kernels.imag)
RELU = Function("relu", kernels.relu)
RELU_GRAD = Function("relu_grad", kernels.relu_grad, temporary_bytes=1)
STORED = Function("stored", kernels.ones)
FILL_NAN = Function("fill_nan", kernels.fill_nan, temporary_bytes=1)
NAN_TO_NUM = Function("nan_to_num", kernels.nan_to_num, 4 * cost.SIMPLE, temporary_bytes=12)
ROUND = Function("round", kernels.round_to, 2 * cost.SIMPLE, temporary_bytes=16)
ISCLOSE = Function("isclose", kernels.isclose, 8 * cost.SIMPLE, temporary_bytes=48)
REQUIRE_FINITE = Function("check_finite", kernels.require_finite, temporary_bytes=1)


@node
class Elementwise(Fused):
    """`function` of broadcast `operands`. The result is sparse if their zeros stay zero."""

    function: Function
    operands: tuple[Operand, ...]
    dtype: np.dtype
    options: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        function = self.function
        self.name, self.cost, self.compiled = function.name, function.cost, function.compiled
        self.quantizes = function.quantizes
        self.shape = broadcast_shape(self.name, *(each.shape for each in self.inputs))
        first = self.inputs[0]
        # The result is zero wherever none of these has an entry.
        self.carriers = self._find_carriers()
        if self.carriers:
            self.sparse, self.pattern = True, unite_patterns(self.carriers)
            supports = set(map(find_support, self.carriers))
            self.support = supports.pop() if len(supports) == 1 else None
        elif len(self.inputs) == 1 and first.pattern and not first.sparse and self._keeps_zero():
            self.pattern = first.pattern

    def _find_carriers(self) -> tuple[Node, ...]:
        sparse = tuple(each for each in self.inputs if each.sparse)
        if not sparse or any(each.shape != self.shape for each in sparse):
            return ()
        if self.function == WHERE and self.dtype not in HALVES:
            branches = [each for each in self.operands[1:] if not _is_zero(each)]
            if self.operands[0] is sparse[0] and _is_zero(self.operands[2]):
                return sparse[:1]
            if len(branches) == 1 and branches[0] is sparse[-1]:
                return sparse[-1:]
        if len(sparse) == len(self.inputs):
            return sparse if self._keeps_zero() else ()
        scales = self.name == "multiply" or (self.name == "divide" and self.inputs[0].sparse)
        return sparse if scales and len(self.inputs) == 2 else ()

    def _keeps_zero(self) -> bool:
        if self.function == STORED:
            return True
        with np.errstate(all="ignore"):
            return not self.call([np.zeros(1, each.dtype) for each in self.inputs], None).any()

    @property
    def drops_zeros(self) -> bool:
        """Whether a sparse result leaves out the entries that come to zero, as SciPy's sums do."""
        return len(self.carriers) > 1 or (self.function == WHERE and len(self.inputs) > 1)

    def call(self, blocks: Sequence[np.ndarray], out: np.ndarray | None) -> np.ndarray:
        """Apply the function to one dense array for each input."""
        remaining = iter(blocks)
        values = [next(remaining) if isinstance(each, Node) else each for each in self.operands]
        kernel = self.function.kernel
        if out is not None and isinstance(kernel, np.ufunc):
            if kernel.nin == 1:
                return ufuncs.call_unary_ufunc(kernel, blocks[0], out)
            if self.name in _SIMPLE_UFUNCS:
                return ufuncs.call_exact_ufunc(kernel, values, out)
        return np.asarray(kernel(*values, out=out, **dict(self.options)), self.dtype)

    # Without the cache, an operand that is used twice would double the time at each level.
    @cached_property
    def grain(self) -> Shape:
        # Fetching a small broadcast operand again costs less than reading the others in its grain.
        largest = max(each.size for each in self.inputs)
        large = (each for each in self.inputs if 16 * each.size >= largest)
        grains = [(1,) * (self.ndim - each.ndim) + each.grain for each in large]
        return tuple(map(max, zip(*grains, strict=True)))

    @cached_property
    def is_column_major(self) -> bool:
        full = [each.is_column_major for each in self.inputs if each.shape == self.shape]
        return bool(full) and all(full)

    @property
    def works_in_place(self) -> bool:
        return not self.sparse and ufuncs.works_in_place(self.function.kernel)

    def needs(self, region: Region) -> Needs:
        return [(each, unbroadcast(region, each.shape)) for each in self.inputs]

    def working_bytes(self, region: Region) -> int:
        if self.sparse:
            assert self.pattern is not None
            if len(self.inputs) == 1:  # The result shares its operand's indices.
                return self.pattern.bound(region) * (self.dtype.itemsize + self._temporary_bytes)
            size = (1 + len(self.inputs)) * self.block_bytes(region)
            if not self.drops_zeros or self.name in stored_entries.MERGES:
                return size
            lookups = stored_entries.LOOKUP_BYTES * self.pattern.bound(region)
            return size + lookups + self._foreign_bytes
        densified = sum(each.dtype.itemsize for each in self.inputs if each.sparse)
        return volume(region) * (self.dtype.itemsize + self._temporary_bytes + densified)

    @cached_property
    def _temporary_bytes(self) -> int:
        if self.function != WHERE:
            return self.function.temporary_bytes
        branches = (each for each in self.operands[1:] if isinstance(each, Node))
        return 1 + sum(self.dtype.itemsize for each in branches if each.dtype != self.dtype)

    @cached_property
    def _foreign_bytes(self) -> int:
        return count_foreign_bytes(self) if len(self.carriers) == 1 else 0

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if not self.sparse:
            if out is None and self.function.uses_out:
                out = ufuncs.allocate_result(extent(region), self.dtype, blocks)
            return self.call([b.toarray() if sp.issparse(b) else b for b in blocks], out)
        matrices = [b for b, x in zip(blocks, self.inputs, strict=True) if x in self.carriers]
        merge = stored_entries.MERGES.get(self.name) if len(matrices) == 2 else None
        if merge and not stored_entries.have_same_entries(*matrices):
            return merge(*matrices).astype(self.dtype, copy=False)
        matrix = stored_entries.unite(matrices)
        values = self.call([stored_entries.at_entries(b, matrix) for b in blocks], None)
        result = stored_entries.with_values(matrix, values)
        # A zero that `where` takes from a dense operand has a sign.
        is_signed = self.function == WHERE and not all(each.sparse for each in self.inputs)
        return stored_entries.without_zeros(result, is_signed) if self.drops_zeros else result

    def gradient(self, upstream: Node, position: int) -> Node | None:
        at = [i for i, each in enumerate(self.operands) if isinstance(each, Node)][position]
        if self.function in (CAST, REAL, REQUIRE_FINITE):
            return upstream
        if self.function == ROUND:
            return None
        if self.function == FILL_NAN:
            return where(ufunc(np.isnan, dense(self.inputs[0])), 0, upstream)
        if self.function == NAN_TO_NUM:
            return where(ufunc(np.isfinite, dense(self.inputs[0])), upstream, 0)
        if self.function == IMAG:
            return ufunc(np.multiply, upstream, 1j)
        if self.function in (RELU, RELU_GRAD):
            return None if at else elementwise(RELU_GRAD, upstream, self.operands[-1])
        if self.function == WHERE:
            branches = (upstream, 0) if at == 1 else (0, upstream)
            return where(self.operands[0], *branches) if at else None
        if self.name not in derivatives.RULES:
            return super().gradient(upstream, position)
        return derivatives.chain(self.name, at, upstream, self.operands, self, _apply_in_derivative)


def _is_zero(operand: Operand) -> bool:
    return not isinstance(operand, Node) and not operand


def elementwise(function: Function, *operands: Operand, **options: Any) -> Node:
    """Apply `function`, whose result's dtype is found by trying it on empty arrays."""
    samples = [np.empty(0, each.dtype) if isinstance(each, Node) else each for each in operands]
    try:
        with np.errstate(all="ignore"):
            dtype = np.asarray(function.kernel(*samples, out=None, **options)).dtype
    except (TypeError, OverflowError, ValueError) as error:
        kinds = ", ".join(str(getattr(each, "dtype", each)) for each in operands)
        raise UnsupportedError(f"{function.name} of ({kinds}): {error}; use astype") from None
    check_dtype(function.name, "the result", dtype, SUPPORTED)
    result = Elementwise(function, operands, dtype, tuple(options.items()))
    if result.sparse and dtype in HALVES:
        raise UnsupportedError(
            f"{function.name}: a sparse tensor cannot be {dtype.name}; use astype('float32') first"
        )
    dense_shapes = [each.shape for each in result.inputs if not each.sparse]
    densifies = not result.sparse and len(dense_shapes) < len(result.inputs)
    if densifies and result.shape not in dense_shapes:
        raise InvalidArgumentError(
            f"{function.name} would fill in the zeros of a sparse tensor of shape "
            f"{result.shape}; call .todense() on it if that is what you want"
        )
    return result


def ufunc(kernel: np.ufunc, *operands: Operand) -> Node:
    """Apply a NumPy ufunc."""
    base, is_squared = operands[0], type(operands[-1]) in (int, float) and operands[-1] == 2
    if kernel is np.power and is_squared and isinstance(base, Node) and base.dtype.kind == "f":
        return ufunc(np.square, base)
    simple = kernel.__name__ in _SIMPLE_UFUNCS
    flops = cost.SIMPLE if simple else cost.TRANSCENDENTAL
    return elementwise(Function(kernel.__name__, kernel, flops, uses_out=True), *operands)


def _apply_in_derivative(kernel: np.ufunc, *operands: Operand) -> Node:
    """Apply a ufunc densely and in at least 32 bits, so that a derivative is rounded only once."""
    wide = (cast(dense(x), widen(x.dtype)) if isinstance(x, Node) else x for x in operands)
    return ufunc(kernel, *wide)


def cast(x: Node, dtype: np.dtype) -> Node:
    """Convert `x` to `dtype`. A real dtype drops the imaginary part."""
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = elementwise(REAL, x)
    return x if x.dtype == dtype else elementwise(CAST, x, dtype=dtype)


def where(condition: Operand, x: Operand, y: Operand) -> Node:
    """Take `x` where `condition` holds, and `y` elsewhere. A full dense operand makes it dense."""
    result = elementwise(WHERE, condition, x, y)
    is_dense = any(each.shape == result.shape and not each.sparse for each in result.inputs)
    return ToDense(result, keeps_signs=True) if is_dense and result.sparse else result


def conjugate(x: Node) -> Node:
    """Return the complex conjugate."""
    return ufunc(np.conjugate, x) if x.dtype.kind == "c" else x


def adjoint(x: Node) -> Node:
    """Return the conjugate transpose of each matrix."""
    return matrix_transpose(conjugate(x))
