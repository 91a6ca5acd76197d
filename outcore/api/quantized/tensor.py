"""Quantized tensors, which carry their range."""

from __future__ import annotations

import base64
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np

from outcore.api.core.conversion import TensorLike, as_key, as_node
from outcore.api.core.options import RunOptions, new_session
from outcore.api.quantized import ranges
from outcore.api.quantized.ranges import RangeGroups, as_bound
from outcore.api.tensor import Tensor
from outcore.base.dtypes import QUANTIZED, REAL, as_dtype, check_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.array.elementwise import cast
from outcore.graph.array.views import Transpose, dense, unit_axes
from outcore.graph.core.leaves import Constant
from outcore.graph.core.node import Node
from outcore.graph.gradients.origins import Stored
from outcore.graph.quantized import grouped
from outcore.graph.quantized import ops as quantized
from outcore.graph.quantized.ops import FLOAT32, Quantized
from outcore.graph.reductions.op import reduce
from outcore.graph.selection.keys import select
from outcore.kernels.quantized.ops import MODES
from outcore.kernels.reductions.declared import MAX, MIN
from outcore.scheduling import computing

# A store lists the ranges in its metadata, which every reader loads whole.
_MOST_SAVED_RANGES = 2**20


class QuantizedTensor(Tensor):
    """Integer `codes` with the range of real values that they stand for.

    `compute` gives the codes. Slices, transposes, `oc.save` and `oc.open` keep the range.

    With an `axis`, the bounds are vectors, and give each slice along it a range. With a
    `block_size` too, they have the codes' shape but for one element for each block of that axis.

    >>> q = oc.QuantizedTensor(np.array([0, 255], "uint8"), 0.0, 2.0)
    >>> float(q.max_range), oc.dequantize(q[::-1]).compute()
    (2.0, array([2., 0.], dtype=float32))
    """

    def __init__(
        self,
        codes: TensorLike,
        min_range: TensorLike,
        max_range: TensorLike,
        mode: str = "MIN_FIRST",
        narrow_range: bool = False,
        *,
        axis: int | None = None,
        block_size: int | None = None,
    ) -> None:
        op = "QuantizedTensor"
        super().__init__(dense(as_node(codes, op)))
        check_dtype(op, "the codes' dtype", self.dtype, QUANTIZED.values())
        if mode not in MODES:
            raise InvalidArgumentError(f"{op}: mode is {mode!r}; use {' or '.join(MODES)}")
        self.codes, self.mode, self.narrow_range = Tensor(self._node), mode, bool(narrow_range)
        grouping = RangeGroups.parse(op, self.shape, axis, block_size)
        self.min_range, self.max_range = (
            Tensor(grouping.convert(each, op)) for each in (min_range, max_range)
        )
        self.axis, self.block_size = grouping.axis, grouping.block_size

    def _as_operand(self, op: str) -> Node:
        raise UnsupportedError(f"{op}: the tensor is quantized; use oc.dequantize, or its .codes")

    def _with_ranges(
        self, codes: Node, axis: int | None, block_size: int | None, bounds: Sequence[Node]
    ) -> Self:
        (low, high), coding = map(Tensor, bounds), (self.mode, self.narrow_range)
        return type(self)(Tensor(codes), low, high, *coding, axis=axis, block_size=block_size)

    def _over(self, node: Node) -> Self:
        bounds = self._parts[1:]
        if self.axis is None or node is self._node:
            return self._with_ranges(node, self.axis, self.block_size, bounds)
        if isinstance(node, Transpose) and node.operand is self._node:
            moved = ranges.transpose_ranges(self._grouping, bounds, node.axes)
            return self._with_ranges(node, *moved)
        raise ranges.make_refusal(node.name)

    def __getitem__(self, key: Any) -> Self:
        if self.axis is None:
            return super().__getitem__(key)
        items = as_key(key)
        codes = select(self._node, items)
        moved = ranges.select_ranges(self._grouping, self._parts[1:], items)
        return self._with_ranges(codes, *moved)

    def reshape(self, *shape: Any) -> Self:
        """As `Tensor.reshape`. The axis of the ranges, if there is one, must stay whole.

        >>> oc.quantize(np.ones((2, 3, 4)), axis=2).reshape(6, 4).axis
        1
        """
        if self.axis is None:
            return super().reshape(*shape)
        codes = self.codes.reshape(*shape)._node
        moved = ranges.reshape_ranges(self._grouping, self._parts[1:], codes.shape)
        return self._with_ranges(codes, *moved)

    @property
    def _grouping(self) -> RangeGroups:
        return RangeGroups(self.shape, self.axis, self.block_size)

    @property
    def _aligned(self) -> Quantized:
        """The parts, with bounds that have as many axes as the codes."""
        return Quantized(self._node, *map(self._grouping.align, self._parts[1:]))

    @property
    def _parts(self) -> Quantized:
        return Quantized(self._node, self.min_range._node, self.max_range._node)

    def __mul__(self, other: Any) -> Any:
        return quantized_mul(self, other)

    def persist(self, **options: Unpack[RunOptions]) -> Self:
        """As `Tensor.persist`, range included.

        >>> float(oc.quantize([0.0, 2.0]).persist().max_range)
        2.0
        """
        stores = computing.persist(new_session("persist", options), self._parts)
        if self.axis is not None:
            codes, *bounds = map(Stored, stores, self._parts)
            return self._with_ranges(codes, self.axis, self.block_size, bounds)
        low, high = (store.read(()) for store in stores[1:])
        return type(self)(
            Tensor(Stored(stores[0], self._node)), low, high, self.mode, self.narrow_range
        )

    def _list_settings(self) -> tuple[Any, ...]:
        """Return all that a store's notes hold besides the bounds, which must not be too many."""
        if self.min_range.size > _MOST_SAVED_RANGES:
            raise UnsupportedError(
                f"save: the tensor has {self.min_range.size:,} ranges, and a store holds up to "
                f"{_MOST_SAVED_RANGES:,}; save its .codes, .min_range and .max_range apart"
            )
        return self.mode, self.narrow_range, self.axis, self.block_size

    def _notes(self, *bounds: np.ndarray) -> dict[str, Any]:
        scale: dict[str, Any] = {"mode": self.mode, "narrow_range": self.narrow_range}
        if self.axis is None:
            low, high = (repr(float(each)) for each in bounds)  # JSON has no infinity.
        else:
            low, high = (base64.b64encode(each.astype("<f4").tobytes()).decode() for each in bounds)
            scale |= {"axis": self.axis, "block_size": self.block_size}
        return {"quantized": {"min": low, "max": high, **scale}}


def with_stored_range(codes: Node, notes: Mapping[str, Any]) -> Tensor:
    """The tensor for stored data: a quantized one if the data's `notes` hold ranges."""
    if (scale := notes.get("quantized")) is None:
        return Tensor(codes)
    grouping = RangeGroups(codes.shape, scale.get("axis"), scale.get("block_size"))
    low: Any
    high: Any
    if "steps" in scale:  # A model file holds the value of one step, in a tensor of its own.
        high = Tensor(unit_axes(Constant(scale["steps"]), grouping.bounds_shape)) * 127
        low = -high
    elif grouping.axis is None:
        low, high = float(scale["min"]), float(scale["max"])
    else:
        low, high = (
            np.frombuffer(base64.b64decode(scale[end]), "<f4").reshape(grouping.bounds_shape)
            for end in ("min", "max")
        )
    coding = scale["mode"], scale["narrow_range"]
    return QuantizedTensor(
        Tensor(codes), low, high, *coding, axis=grouping.axis, block_size=grouping.block_size
    )


def _wrap(parts: Quantized, mode: str = "MIN_FIRST", narrow_range: bool = False) -> QuantizedTensor:
    codes, low, high = map(Tensor, parts)
    return QuantizedTensor(codes, low, high, mode, narrow_range)


def expect_quantized(op: str, x: Any, mode: str | None = None) -> QuantizedTensor:
    """Check that `x` is quantized. An op that asks for a `mode` also needs a single range."""
    if not isinstance(x, QuantizedTensor):
        raise UnsupportedError(
            f"{op}: expected a quantized tensor, got {type(x).__name__}; use oc.quantize for "
            "values, or oc.QuantizedTensor for codes"
        )
    if mode and x.mode != mode:
        raise InvalidArgumentError(f"{op}: an operand's mode is {x.mode}; quantize it with {mode}")
    if mode and x.axis is not None:
        raise UnsupportedError(
            f"{op}: an operand has ranges along axis {x.axis}; quantize it with no axis, or "
            "compute with oc.dequantize of it"
        )
    return x


def quantize(
    x: TensorLike,
    min_range: TensorLike = None,
    max_range: TensorLike = None,
    dtype: Any = "quint8",
    *,
    axis: int | None = None,
    block_size: int | None = None,
    mode: str | None = None,
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool | None = None,
    ensure_minimum_range: float | None = None,
) -> QuantizedTensor:
    """TensorFlow's QuantizeV2, in the mode that `quantized_mul` needs unless told otherwise.

    A bound that is left out is the data's own, which costs one more pass. The range is widened to
    hold zero, and to a width of `ensure_minimum_range` if that is given; TensorFlow's default is
    0.01. NaN is an error.

    With `axis`, each slice along it gets a range, and with `block_size` too, each run of that many
    elements along it. For a signed `dtype` such ranges are symmetric: the mode is SCALED, and the
    range is narrow, so int8 codes go from -127 to 127.

    >>> oc.quantize([[1.0, -4.0], [0.002, 0.0]], axis=0, dtype="int8").compute()
    array([[  32, -127],
           [ 127,    0]], dtype=int8)
    >>> oc.quantize([0.0, 0.5, 1.0], 0.0, 1.0).compute()
    array([  0, 128, 255], dtype=uint8)
    """
    values = as_node(x, "quantize")
    check_dtype("quantize", "the input", values.dtype, REAL)
    # Bounds are found before the data is rounded, which would hide that it is too small.
    values, measured = cast(values, FLOAT32), values
    measured = measured if measured.dtype == np.float64 else values
    if isinstance(min_range, numbers.Real) and isinstance(max_range, float):
        with np.errstate(over="ignore"):
            quantized.narrow_bound(np.array([max_range]), np.array([min_range], float))
    codes = as_dtype(dtype, "quantize")
    grouping = RangeGroups.parse("quantize", values.shape, axis, block_size)
    is_symmetric = mode is None and axis is not None and codes.kind == "i"
    mode = ("SCALED" if is_symmetric else "MIN_FIRST") if mode is None else mode
    narrow_range = is_symmetric if narrow_range is None else bool(narrow_range)
    if narrow_range and (mode != "SCALED" or codes.kind != "i"):
        raise InvalidArgumentError(
            'quantize: narrow_range needs mode="SCALED" and a signed dtype; give those, or omit it'
        )
    options = {"mode": mode, "round_mode": round_mode, "narrow_range": narrow_range}
    width = 0 if ensure_minimum_range is None else ensure_minimum_range
    if not isinstance(width, numbers.Real) or not 0 <= float(width) < np.inf:
        raise InvalidArgumentError(
            f"quantize: ensure_minimum_range is {width!r}; give a finite number from 0 up"
        )
    settings: dict[str, Any] = {"dtype": codes, "ensure_minimum_range": float(width), **options}
    ends = (min_range, MIN), (max_range, MAX)
    if grouping.axis is None:
        low, high = (
            reduce(measured, extreme) if bound is None else as_bound(bound, "quantize")
            for bound, extreme in ends
        )
        if ensure_minimum_range is None:  # The kernel then widens only a range that is unusable.
            settings["ensure_minimum_range"] = None
        low, high = quantized.narrow_bounds(low, high)
        parts = quantized.quantize(values, low, high, True, **settings)
        return _wrap(parts, mode, narrow_range)
    low, high = (
        grouped.reduce_groups(dense(measured), extreme, grouping.axis, grouping.block_size)
        if bound is None
        else grouping.align(grouping.convert(bound, "quantize"))
        for bound, extreme in ends
    )
    low, high = quantized.narrow_bounds(low, high)
    parts = grouped.quantize(values, low, high, grouping.groups, True, **settings)
    lower, upper = (Tensor(unit_axes(each, grouping.bounds_shape)) for each in parts[1:])
    return QuantizedTensor(
        Tensor(parts.codes), lower, upper, mode, narrow_range, axis=axis, block_size=block_size
    )


def dequantize(x: QuantizedTensor) -> Tensor:
    """The float32 values that the codes stand for.

    >>> oc.dequantize(oc.quantize([0.0, 255.0])).compute()
    array([  0., 255.], dtype=float32)
    """
    x = expect_quantized("dequantize", x)
    if x.axis is not None:
        groups = x._grouping.groups
        return Tensor(grouped.dequantize(x._aligned, groups, x.mode, x.narrow_range, FLOAT32))
    return Tensor(quantized.dequantize(x._parts, x.mode, x.narrow_range, FLOAT32))


def quantized_mul(x: QuantizedTensor, y: QuantizedTensor) -> QuantizedTensor:
    """The qint32 product of two quint8 tensors, bit for bit as TensorFlow's, broadcast as NumPy's.

    >>> x, y = oc.quantize([2.0, 3.0], 0, 255), oc.quantize(4.0, 0, 255)
    >>> oc.dequantize(oc.quantized_mul(x, y)).compute()
    array([ 8., 12.], dtype=float32)
    """
    left, right = (expect_quantized("quantized_mul", each, "MIN_FIRST")._parts for each in (x, y))
    return _wrap(quantized.quantized_mul(left, right, wraps=False))


def requantize(
    x: QuantizedTensor,
    min_range: TensorLike = None,
    max_range: TensorLike = None,
    dtype: Any = "quint8",
) -> QuantizedTensor:
    """qint32 codes as 8-bit ones. A bound that is left out is the data's own.

    >>> x = oc.quantize([1.0, 2.0], 0, 255)
    >>> oc.requantize(x * x, 0, 4).compute()
    array([ 64, 255], dtype=uint8)
    """
    op, parts = "requantize", expect_quantized("requantize", x, "MIN_FIRST")._parts
    bounds = [None if each is None else as_bound(each, op) for each in (min_range, max_range)]
    own = quantized.requantization_range(parts) if None in bounds else bounds
    low, high = (given or found for given, found in zip(bounds, own, strict=True))
    assert low is not None and high is not None  # noqa: PT018
    return _wrap(quantized.requantize(parts, low, high, as_dtype(dtype, op)))
