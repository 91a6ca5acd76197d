"""The states of reductions, and their arithmetic.

A state is a few *planes* of one dtype. `combine` and `tidy` take planes that are either NumPy
arrays or the vectors of `jit/vector.py`, so that NumPy and the compiled loops share them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from outcore.base.dtypes import HALVES, widest
from outcore.base.integers import find_magnitude
from outcore.kernels.reductions.axes import reduce_axes

Planes = tuple[Any, ...]

# Mantissas are at least 1/2, so a product of this many is far from underflow.
MOST_UNTIDY = 512

_INT64 = np.dtype("int64")
_MODERATE = 2.0**250  # Four factors between this and its inverse stay in float64's range.
_BOOST = 54  # Scaling by 2**54 makes every subnormal number normal.


@dataclass(frozen=True)
class Accumulator:
    """A state of one plane of `dtype`, which `ufunc` combines."""

    name: str  # The function of this module that returns it, by which compiled loops find it.
    ufunc: np.ufunc
    dtype: np.dtype
    neutral: Planes  # The state of no data.

    def combine(self, a: Planes, b: Planes) -> Planes:
        """Return the state of the data of both `a` and `b`."""
        return (self.ufunc(a[0], b[0]),)

    def tidy(self, planes: Planes) -> Planes:
        """Return the form that is stored. It is also due after `MOST_UNTIDY` numbers."""
        return planes

    def reduce_array(self, data: np.ndarray, axes: tuple[int, ...]) -> Planes:
        """Return the state of `data` reduced over `axes`, with a new first axis of length 1."""
        # Comparisons are exact in any dtype, and faster in the narrow one.
        exact = self.ufunc in (np.minimum, np.maximum) and data.dtype not in HALVES
        dtype = data.dtype if exact and self.dtype.kind != "b" else self.dtype
        return (np.asarray(reduce_axes(self.ufunc, data, axes, dtype), self.dtype)[np.newaxis],)

    def reduce_vectors(self, numbers: Planes, source: np.dtype) -> Planes:
        """Return the state of each lane of up to four vectors, widened from dtype `source`."""
        return (reduce(self.ufunc, numbers),)


class WideSum(Accumulator):
    """A 128-bit integer sum, as a plane of low words and a plane of high words."""

    def combine(self, a: Planes, b: Planes) -> Planes:
        low = a[0] + b[0]
        carry = low.view(np.uint64) < a[0].view(np.uint64)
        return low, a[1] + b[1] + carry.astype(_INT64)

    def reduce_array(self, data: np.ndarray, axes: tuple[int, ...]) -> Planes:
        reduce_plainly = super().reduce_array
        return self.add_up(data, lambda values: reduce_plainly(values, axes)[0])

    def add_up(self, data: np.ndarray, total: Callable[[np.ndarray], np.ndarray]) -> Planes:
        """Return the state of the int64 sums that `total` takes of under 2**31 elements each."""
        if data.dtype.itemsize < 8 or find_magnitude(data) * data.size < 2**63:
            low = total(data)
            return low, low >> 63
        upper, lower = total(data >> 32), total(data & (2**32 - 1))
        return self.combine((upper << 32, upper >> 32), (lower, 0))

    def reduce_vectors(self, numbers: Planes, source: np.dtype) -> Planes:
        if source.itemsize < 8:
            numbers = super().reduce_vectors(numbers, source)
        wide: list[Planes] = [(x, x >> 63 if source.kind == "i" else x.like(0)) for x in numbers]
        return reduce(self.combine, wide)


class ScaledProduct(Accumulator):
    """A product that cannot overflow, as a plane of mantissas and a plane of exponents.

    A tidy mantissa's largest component is in [0.5, 1). Zero, inf and NaN are the exceptions, and
    their exponents mean nothing.
    """

    def combine(self, a: Planes, b: Planes) -> Planes:
        return a[0] * b[0], a[1] + b[1]

    def tidy(self, planes: Planes) -> Planes:
        mantissa, exponent = _split(planes[0])
        return mantissa, exponent + planes[1]

    def reduce_array(self, data: np.ndarray, axes: tuple[int, ...]) -> Planes:
        """This raises FloatingPointError if a plain product leaves float64's normal range."""
        with np.errstate(over="raise", under="raise"):
            (product,) = super().reduce_array(data, axes)
        return _split(product)

    def reduce_vectors(self, numbers: Planes, source: np.dtype) -> Planes:
        def multiply_then_split() -> Planes:
            return _split(reduce(np.multiply, numbers))

        def split_then_multiply() -> Planes:
            return reduce(self.combine, map(_split_subnormal, numbers))

        if source.char in "fF":  # Every float32 is moderate.
            return multiply_then_split()
        moderate = [(x < _MODERATE) & ((x > 1 / _MODERATE) | (x == 0)) for x in map(_size, numbers)]
        return reduce(np.bitwise_and, moderate).branch(multiply_then_split, split_then_multiply)


def scale(number: Any, exponent: Any) -> Any:
    """Return `number * 2**exponent`. Unlike `np.ldexp`, this takes complex arrays."""
    if number.dtype.kind != "c" or not isinstance(number, np.ndarray):
        return np.ldexp(number, exponent)
    scaled = np.empty_like(number)
    np.ldexp(number.real, exponent, out=scaled.real)
    np.ldexp(number.imag, exponent, out=scaled.imag)
    return scaled


def _size(number: Any) -> Any:
    is_complex = number.dtype.kind == "c"
    return np.maximum(abs(number.real), abs(number.imag)) if is_complex else abs(number)


def _split(number: Any) -> Planes:
    """Return the mantissa and the exponent, both in the dtype of `number`."""
    if number.dtype.kind == "c":
        exponent = np.frexp(_size(number))[1]
        mantissa = scale(number, 0 - exponent)
    else:
        mantissa, exponent = np.frexp(number)
    return mantissa, exponent.astype(number.dtype)


def _split_subnormal(number: Any) -> Planes:
    """Split a vector that may hold subnormal numbers, which its `frexp` does not handle."""
    size = _size(number)
    boost = np.where(size < np.finfo(float).smallest_normal.item(), size.like(_BOOST), 0)
    mantissa, exponent = _split(scale(number, boost))
    return mantissa, exponent - boost.astype(number.dtype)


def choose_state_dtype(dtype: np.dtype) -> np.dtype:
    """Return the 64-bit dtype of the same kind, which also holds a count or a position."""
    names = {"b": "int64", "i": "int64", "u": "uint64", "c": "complex128"}
    return np.dtype(names.get(dtype.kind, "float64"))


def total(dtype: np.dtype) -> Accumulator:
    """Add in 64 bits. Integers wrap."""
    return Accumulator("total", np.add, choose_state_dtype(dtype), (0,))


def unwrapped_total(dtype: np.dtype) -> Accumulator:
    """Add as `total` does, but keep integers exact."""
    if dtype.kind in "biu":
        return WideSum("unwrapped_total", np.add, _INT64, (0, 0))
    return total(dtype)


def scaled_product(dtype: np.dtype) -> Accumulator:
    """Multiply any numbers as floats, with the exponent kept apart."""
    return ScaledProduct("scaled_product", np.multiply, widest(dtype), (0.5, 1))


def product(dtype: np.dtype) -> Accumulator:
    """Multiply in 64 bits. Integers wrap, and floats do not overflow midway."""
    if dtype.kind in "biu":
        return Accumulator("product", np.multiply, choose_state_dtype(dtype), (1,))
    return scaled_product(dtype)


def minimum(dtype: np.dtype) -> Accumulator:
    """Keep the smallest number, or NaN if there is one."""
    wide = choose_state_dtype(dtype)
    highest = np.iinfo(wide).max if wide.kind in "iu" else np.inf
    return Accumulator("minimum", np.minimum, wide, (highest,))


def maximum(dtype: np.dtype) -> Accumulator:
    """Keep the largest number, or NaN if there is one."""
    wide = choose_state_dtype(dtype)
    lowest = np.iinfo(wide).min if wide.kind in "iu" else -np.inf
    return Accumulator("maximum", np.maximum, wide, (lowest,))


def any_true(dtype: np.dtype) -> Accumulator:
    """Note whether any number is not zero."""
    return Accumulator("any_true", np.logical_or, np.dtype(bool), (False,))


def all_true(dtype: np.dtype) -> Accumulator:
    """Note whether no number is zero."""
    return Accumulator("all_true", np.logical_and, np.dtype(bool), (True,))
