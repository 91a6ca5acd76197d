"""The layouts of a reduction's state, and their arithmetic in NumPy.

Planes are indexed as `state[0, ...]`, which is a view even for a single element.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from outcore.base.dtypes import HALVES

INT64 = np.dtype("int64")
_LOW_HALF = 2**32 - 1


@dataclass(frozen=True)
class Accumulator:
    """One plane of `dtype`, combined by `ufunc`."""

    name: str  # Its twin in `lane_arithmetic.ARITHMETICS`.
    ufunc: np.ufunc
    dtype: np.dtype
    neutral: tuple[Any, ...]  # One entry a plane.

    def reduce(self, data: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        """The state of `data` reduced over `axes`."""
        # Comparisons are exact in any type, and faster in the narrow one.
        exact = self.ufunc in (np.minimum, np.maximum) and data.dtype not in HALVES
        dtype = data.dtype if exact and self.dtype.kind != "b" else self.dtype
        return np.asarray(self.ufunc.reduce(data, axes, dtype), self.dtype)[np.newaxis]

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        self.ufunc(state, other, out=state)


class WideSum(Accumulator):
    """A 128-bit integer sum, as a plane of low words and a plane of high ones."""

    def reduce(self, data: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        """Exact for fewer than 2**31 elements a result."""
        if data.dtype.itemsize < 8:
            low = np.add.reduce(data, axes, INT64)
            return np.stack([low, low >> 63])
        upper = np.add.reduce(data >> 32, axes, INT64)
        lower = np.add.reduce(data & _LOW_HALF, axes, INT64)
        state = np.stack([upper << 32, upper >> 32])
        self.merge(state, np.stack([lower, np.zeros_like(lower)]))
        return state

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        carry = state[:1].view(np.uint64) > ~other[:1].view(np.uint64)
        state += other
        state[1:] += carry


class ScaledProduct(Accumulator):
    """A product as a plane of mantissas and a plane of exponents, which cannot overflow.

    A mantissa's largest component is in [0.5, 1), unless it is zero, inf or NaN; the exponent
    of those means nothing.
    """

    def reduce(self, data: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        """Raises FloatingPointError if a plain product leaves float64's normal range."""
        with np.errstate(over="raise", under="raise"):
            product = np.multiply.reduce(data, axes, self.dtype)
        state = np.zeros((2, *np.shape(product)), self.dtype)
        state[0] = product
        _normalise(state)
        return state

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        state[:1] *= other[:1]
        state[1:] += other[1:]
        _normalise(state)


def components(array: np.ndarray) -> tuple[np.ndarray, ...]:
    return (array.real, array.imag) if array.dtype.kind == "c" else (array,)


def _normalise(state: np.ndarray) -> None:
    mantissa = state[:1]
    if state.dtype.kind == "c":
        _, exponent = np.frexp(np.maximum(np.abs(mantissa.real), np.abs(mantissa.imag)))
        for part in components(mantissa):
            np.ldexp(part, -exponent, out=part)
    else:
        exponent = np.empty(mantissa.shape, np.intc)
        np.frexp(mantissa, mantissa, exponent)
    state[1:] += exponent


def _widest(dtype: np.dtype) -> np.dtype:
    names = {"b": "int64", "i": "int64", "u": "uint64", "c": "complex128"}
    return np.dtype(names.get(dtype.kind, "float64"))


def total(dtype: np.dtype) -> Accumulator:
    return Accumulator("sum", np.add, _widest(dtype), (0,))


def unwrapped_total(dtype: np.dtype) -> Accumulator:
    return WideSum("wide_sum", np.add, INT64, (0, 0)) if dtype.kind in "biu" else total(dtype)


def scaled_product(dtype: np.dtype) -> Accumulator:
    wide = np.dtype("complex128" if dtype.kind == "c" else "float64")
    return ScaledProduct("scaled_product", np.multiply, wide, (0.5, 1))


def product(dtype: np.dtype) -> Accumulator:
    if dtype.kind in "biu":
        return Accumulator("wrapping_product", np.multiply, _widest(dtype), (1,))
    return scaled_product(dtype)


def minimum(dtype: np.dtype) -> Accumulator:
    wide = _widest(dtype)
    highest = np.iinfo(wide).max if wide.kind in "iu" else np.inf
    return Accumulator("minimum", np.minimum, wide, (highest,))


def maximum(dtype: np.dtype) -> Accumulator:
    wide = _widest(dtype)
    lowest = np.iinfo(wide).min if wide.kind in "iu" else -np.inf
    return Accumulator("maximum", np.maximum, wide, (lowest,))


def any_true(dtype: np.dtype) -> Accumulator:
    return Accumulator("maximum", np.logical_or, np.dtype(bool), (False,))


def all_true(dtype: np.dtype) -> Accumulator:
    return Accumulator("minimum", np.logical_and, np.dtype(bool), (True,))
