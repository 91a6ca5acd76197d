"""Quantized tensors, which carry their range."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from outcore.api.conversion import TensorLike, as_node, new_session
from outcore.api.tensor import Tensor
from outcore.base.dtypes import QUANTIZED, REAL, as_dtype, check_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.array import quantized
from outcore.graph.array.elementwise import cast
from outcore.graph.array.quantized import FLOAT32, Quantized
from outcore.graph.array.reduce import reduce
from outcore.graph.array.views import dense
from outcore.graph.core.leaves import constant, value_of
from outcore.graph.core.node import Node
from outcore.graph.origins import Stored
from outcore.kernels.quantized.ops import MODES
from outcore.kernels.reductions.declared import MAX, MIN
from outcore.scheduling import computing


def as_bound(value: TensorLike, op: str) -> Node:
    """One end of a range, as a float32 scalar."""
    bound = as_node(value, op)
    check_dtype(op, "a bound", bound.dtype, REAL)
    if bound.ndim:
        raise InvalidArgumentError(f"{op}: a bound has shape {bound.shape}; pass a scalar")
    known = value_of(bound)
    with np.errstate(over="ignore"):
        return cast(bound, FLOAT32) if known is None else constant(known, FLOAT32)


class QuantizedTensor(Tensor):
    """Integer `codes` with the range of real values that they stand for.

    `compute` gives the codes. Slices, transposes, `oc.save` and `oc.open` keep the range.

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
    ) -> None:
        op = "QuantizedTensor"
        super().__init__(dense(as_node(codes, op)))
        check_dtype(op, "the codes' dtype", self.dtype, QUANTIZED.values())
        if mode not in MODES:
            raise InvalidArgumentError(f"{op}: mode is {mode!r}; use {' or '.join(MODES)}")
        self.codes, self.mode, self.narrow_range = Tensor(self._node), mode, bool(narrow_range)
        self.min_range, self.max_range = (Tensor(as_bound(b, op)) for b in (min_range, max_range))

    def _as_operand(self, op: str) -> Node:
        raise UnsupportedError(f"{op}: the tensor is quantized; use oc.dequantize, or its .codes")

    def _over(self, node: Node) -> Self:
        return type(self)(
            Tensor(node), self.min_range, self.max_range, self.mode, self.narrow_range
        )

    @property
    def _parts(self) -> Quantized:
        return Quantized(self._node, self.min_range._node, self.max_range._node)

    def __mul__(self, other: Any) -> Any:
        return quantized_mul(self, other)

    def persist(self, **options: Any) -> Self:
        """As `Tensor.persist`, range included.

        >>> float(oc.quantize([0.0, 2.0]).persist().max_range)
        2.0
        """
        stores = computing.persist(new_session("persist", options), self._parts)
        low, high = (store.read(()) for store in stores[1:])
        return type(self)(
            Tensor(Stored(stores[0], self._node)), low, high, self.mode, self.narrow_range
        )

    def _notes(self, *bounds: np.ndarray) -> dict[str, Any]:
        low, high = (repr(float(each)) for each in bounds)  # JSON has no infinity.
        scale = {"min": low, "max": high, "mode": self.mode, "narrow_range": self.narrow_range}
        return {"quantized": scale}


def with_stored_range(codes: Node, notes: Mapping[str, Any]) -> Tensor:
    """The tensor for stored data: a quantized one if the store's `notes` hold a range."""
    if (scale := notes.get("quantized")) is None:
        return Tensor(codes)
    bounds = float(scale["min"]), float(scale["max"])
    return QuantizedTensor(Tensor(codes), *bounds, scale["mode"], scale["narrow_range"])


def _wrap(parts: Quantized, mode: str = "MIN_FIRST", narrow_range: bool = False) -> QuantizedTensor:
    codes, low, high = map(Tensor, parts)
    return QuantizedTensor(codes, low, high, mode, narrow_range)


def _expect_quantized(op: str, x: Any, mode: str | None = None) -> QuantizedTensor:
    if not isinstance(x, QuantizedTensor):
        raise UnsupportedError(
            f"{op}: expected a quantized tensor, got {type(x).__name__}; use oc.quantize for "
            "values, or oc.QuantizedTensor for codes"
        )
    if mode and x.mode != mode:
        raise InvalidArgumentError(f"{op}: an operand's mode is {x.mode}; quantize it with {mode}")
    return x


def quantize(
    x: TensorLike,
    min_range: TensorLike = None,
    max_range: TensorLike = None,
    dtype: Any = "quint8",
    *,
    mode: str = "MIN_FIRST",
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    ensure_minimum_range: float | None = None,
) -> QuantizedTensor:
    """TensorFlow's QuantizeV2, in the mode that `quantized_mul` needs unless told otherwise.

    A bound that is left out is the data's own, which costs one more pass. The range is widened to
    hold zero, and to a width of `ensure_minimum_range`. That is TensorFlow's 0.01 by default, with
    a warning if most codes then go unused. NaN gets the lowest code, with a warning.

    >>> oc.quantize([0.0, 0.5, 1.0], 0.0, 1.0).compute()
    array([  0, 128, 255], dtype=uint8)
    """
    values = as_node(x, "quantize")
    check_dtype("quantize", "the input", values.dtype, REAL)
    values = cast(values, FLOAT32)
    low, high = (
        reduce(values, extreme) if bound is None else as_bound(bound, "quantize")
        for bound, extreme in ((min_range, MIN), (max_range, MAX))
    )
    options = {"mode": mode, "round_mode": round_mode, "narrow_range": bool(narrow_range)}
    codes = as_dtype(dtype, "quantize")
    width = quantized.MINIMUM_RANGE if ensure_minimum_range is None else ensure_minimum_range
    if not isinstance(width, numbers.Real) or not 0 <= float(width) < np.inf:
        raise InvalidArgumentError(
            f"quantize: ensure_minimum_range is {width!r}; give a finite number from 0 up"
        )
    warns_of = "nan and range" if ensure_minimum_range is None else "nan"
    parts = quantized.quantize(
        values, low, high, warns_of, dtype=codes, ensure_minimum_range=float(width), **options
    )
    return _wrap(parts, mode, narrow_range)


def dequantize(x: QuantizedTensor) -> Tensor:
    """The float32 values that the codes stand for.

    >>> oc.dequantize(oc.quantize([0.0, 255.0])).compute()
    array([  0., 255.], dtype=float32)
    """
    x = _expect_quantized("dequantize", x)
    return Tensor(quantized.dequantize(x._parts, x.mode, x.narrow_range, FLOAT32))


def quantized_mul(x: QuantizedTensor, y: QuantizedTensor) -> QuantizedTensor:
    """The qint32 product of two quint8 tensors, bit for bit as TensorFlow's, broadcast as NumPy's.

    >>> x, y = oc.quantize([2.0, 3.0], 0, 255), oc.quantize(4.0, 0, 255)
    >>> oc.dequantize(oc.quantized_mul(x, y)).compute()
    array([ 8., 12.], dtype=float32)
    """
    left, right = (_expect_quantized("quantized_mul", each, "MIN_FIRST")._parts for each in (x, y))
    return _wrap(quantized.quantized_mul(left, right))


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
    op, parts = "requantize", _expect_quantized("requantize", x, "MIN_FIRST")._parts
    bounds = [None if each is None else as_bound(each, op) for each in (min_range, max_range)]
    own = quantized.requantization_range(parts) if None in bounds else bounds
    low, high = (given or found for given, found in zip(bounds, own, strict=True))
    assert low is not None and high is not None  # noqa: PT018
    return _wrap(quantized.requantize(parts, low, high, as_dtype(dtype, op)))
