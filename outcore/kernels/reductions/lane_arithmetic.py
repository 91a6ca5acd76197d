"""The arithmetic of `accumulators.py` on SIMD lanes, for the compiled segment loops."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from outcore.base.dtypes import real_of
from outcore.kernels.jit.lanes import INT64, Vector, either

# A number is one vector, or two if complex. A running value is its planes' numbers, end to end.
Parts = tuple[Vector, ...]

_FLOAT64 = np.dtype("float64")
_UINT64 = np.dtype("uint64")
_FIELD = 0x7FF  # The exponent bits of a float64, once shifted down.
_MODERATE = 250  # Four factors within this power of two cannot leave float64's range.
_BOOST = 54  # Scaling by 2**54 makes every subnormal number normal.


@dataclass(frozen=True)
class Arithmetic:
    """A reduction whose running value is a plain number of `dtype`."""

    dtype: np.dtype

    @property
    def part_types(self) -> tuple[np.dtype, ...]:
        return (real_of(self.dtype),) * (2 if self.dtype.kind == "c" else 1)

    @property
    def neutral(self) -> tuple[float, ...]:
        """The running value of no rows. It starts with the number that changes nothing."""
        return (0,) * len(self.part_types)

    def lift(self, numbers: list[Parts], source: np.dtype) -> Parts:
        """The running value of at most four numbers that were widened from `source`."""
        return reduce(self.combine, numbers)

    def combine(self, a: Parts, b: Parts) -> Parts:
        raise NotImplementedError

    def tidy(self, running: Parts) -> Parts:
        """The form to store, which is also due after `MOST_UNTIDY` numbers."""
        return running

    def to_planes(self, running: Parts) -> list[Parts]:
        return [running]

    def from_planes(self, planes: list[Parts]) -> Parts:
        return planes[0]


class Sum(Arithmetic):
    def combine(self, a: Parts, b: Parts) -> Parts:
        return tuple(x + y for x, y in zip(a, b, strict=True))


class WrappingProduct(Arithmetic):
    neutral = (1,)

    def combine(self, a: Parts, b: Parts) -> Parts:
        return (a[0] * b[0],)


class Minimum(Arithmetic):
    relation = "<"

    @property
    def neutral(self) -> tuple[float, ...]:
        return (np.inf if self.dtype.kind == "f" else np.iinfo(self.dtype).max,)

    def combine(self, a: Parts, b: Parts) -> Parts:
        (old,), (new,) = a, b
        best = new.where(new.compare(self.relation, old), old)
        return (new.where(new.compare("!=", new), best) if self.dtype.kind == "f" else best,)


class Maximum(Minimum):
    relation = ">"

    @property
    def neutral(self) -> tuple[float, ...]:
        return (-np.inf if self.dtype.kind == "f" else np.iinfo(self.dtype).min,)


class WideSum(Arithmetic):
    """A 128-bit integer sum: the low word, then the high one."""

    part_types = (INT64, INT64)

    def lift(self, numbers: list[Parts], source: np.dtype) -> Parts:
        if source.itemsize < 8:
            numbers = [reduce(Sum(self.dtype).combine, numbers)]
        wide: list[Parts] = [(x, x >> 63 if source.kind == "i" else x.like(0)) for (x,) in numbers]
        return reduce(self.combine, wide)

    def combine(self, a: Parts, b: Parts) -> Parts:
        low = a[0] + b[0]
        carry = low.view(_UINT64).compare("<", a[0].view(_UINT64))
        return low, a[1] + b[1] + carry.astype(INT64)

    def to_planes(self, running: Parts) -> list[Parts]:
        return [running[:1], running[1:]]

    def from_planes(self, planes: list[Parts]) -> Parts:
        return planes[0] + planes[1]


# Mantissas are at least 1/2, so the product of this many is far from underflow.
MOST_UNTIDY = 512


class ScaledProduct(Arithmetic):
    """A mantissa, then an exponent."""

    @property
    def part_types(self) -> tuple[np.dtype, ...]:
        return (*super().part_types, INT64)

    @property
    def neutral(self) -> tuple[float, ...]:
        return (1, 0, 0) if self.dtype.kind == "c" else (1, 0)

    def lift(self, numbers: list[Parts], source: np.dtype) -> Parts:
        def plainly() -> Parts:
            return _split(reduce(_times, numbers))

        def carefully() -> Parts:
            return reduce(self.combine, map(_split_subnormal, numbers))

        if real_of(source).itemsize == 4:  # Every float32 is moderate.
            return plainly()
        moderate = reduce(Vector.__and__, map(_is_moderate, numbers))
        return either(moderate.builder, moderate.all(), plainly, carefully)

    def combine(self, a: Parts, b: Parts) -> Parts:
        return *_times(a[:-1], b[:-1]), a[-1] + b[-1]

    def tidy(self, running: Parts) -> Parts:
        *mantissa, exponent = _split(running[:-1])
        return *mantissa, exponent + running[-1]

    def to_planes(self, running: Parts) -> list[Parts]:
        exponent = running[-1].astype(_FLOAT64)
        return [running[:-1], (exponent, exponent.like(0))[: len(running) - 1]]

    def from_planes(self, planes: list[Parts]) -> Parts:
        return *planes[0], planes[1][0].astype(INT64)


def _times(a: Parts, b: Parts) -> Parts:
    if len(a) == 1:
        return (a[0] * b[0],)
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _exponent_field(number: Parts) -> Vector:
    fields = [(part.view(INT64) >> 52) & _FIELD for part in number]
    return reduce(lambda a, b: a.where(a.compare(">", b), b), fields)


def _is_moderate(number: Parts) -> Vector:
    unsigned = [part.view(_UINT64) << 1 for part in number]
    size = reduce(lambda a, b: a.where(a.compare(">", b), b), unsigned)
    above_least = size - ((1023 - _MODERATE) << 53)
    return above_least.compare("<", (2 * _MODERATE) << 53) | size.compare("==", 0)


def _split(number: Parts) -> Parts:
    """frexp of a number that is not subnormal. Zero, inf and NaN get an arbitrary exponent."""
    field = _exponent_field(number)
    ordinary = (field - 1).view(_UINT64).compare("<", _FIELD - 1)
    if len(number) == 1:
        bits = (number[0].view(INT64) & ~(_FIELD << 52)) | (1022 << 52)
        return bits.view(_FLOAT64).where(ordinary, number[0]), field - 1022
    # Two steps, because the scale for the largest numbers would itself be subnormal.
    scale = ((field.like(_FIELD) - field) << 52).view(_FLOAT64).where(ordinary, 1)
    return *(part * scale * 0.25 for part in number), field - 1022


def _split_subnormal(number: Parts) -> Parts:
    """frexp of any number."""
    tiny = _exponent_field(number).compare("==", 0)
    boost = number[0].like(2.0**_BOOST).where(tiny, 1)
    *mantissa, exponent = _split(tuple(part * boost for part in number))
    return *mantissa, (exponent - _BOOST).where(tiny, exponent)


ARITHMETICS: dict[str, type[Arithmetic]] = {
    "sum": Sum,
    "wide_sum": WideSum,
    "wrapping_product": WrappingProduct,
    "scaled_product": ScaledProduct,
    "minimum": Minimum,
    "maximum": Maximum,
}
