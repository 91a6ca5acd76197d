"""A stand-in for a short NumPy array, whose operations emit LLVM vector instructions.

The same Python function can thus compute on arrays and generate SIMD code. The order of its
floating-point operations is kept, and LLVM cuts each vector to the registers that the CPU has.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.lib.mixins import NDArrayOperatorsMixin

from outcore.base import buffers
from outcore.base.dtypes import real_of

CACHE_LINE = 64
I32, I64 = ir.IntType(32), ir.IntType(64)

_INSTRUCTIONS = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.left_shift: "shl"}
_BITWISE = {np.bitwise_and: "and_", np.bitwise_or: "or_"}
_RELATIONS = {np.less: "<", np.greater: ">", np.equal: "==", np.not_equal: "!="}
_EXTREMES = {np.minimum: "<", np.logical_and: "<", np.maximum: ">", np.logical_or: ">"}


def allocate_aligned(size: int) -> np.ndarray:
    """Return zero bytes that start on a cache line, as a vector across two lines loads slowly."""
    buffer = buffers.empty((size + CACHE_LINE,), np.uint8)
    buffer[...] = 0
    return buffer[-buffer.ctypes.data % CACHE_LINE :][:size]


def vector_type(dtype: np.dtype, width: int) -> ir.VectorType:
    """Return the LLVM type of `width` numbers. A complex one takes two adjacent elements."""
    if dtype.kind in "fc":
        element = ir.DoubleType() if real_of(dtype).itemsize == 8 else ir.FloatType()
        return ir.VectorType(element, width * (2 if dtype.kind == "c" else 1))
    return ir.VectorType(ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize), width)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emit a call to one of LLVM's own functions."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def pointer(builder: ir.IRBuilder, address: ir.Value, offset: Any, target: ir.Type) -> ir.Value:
    """Point to a `target` that lies `offset` bytes past an integer address."""
    start = builder.inttoptr(address, cgutils.voidptr_t)
    offset = offset if isinstance(offset, ir.Value) else I64(offset)
    return builder.bitcast(builder.gep(start, [offset]), target.as_pointer())


def prefetch(builder: ir.IRBuilder, address: ir.Value, size: int) -> None:
    """Start loading `size` bytes into the cache. An invalid address is harmless."""
    for offset in range(0, size, CACHE_LINE):
        line = pointer(builder, address, offset, ir.IntType(8))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


class Vector(NDArrayOperatorsMixin):
    """`width` numbers of one dtype. A vector is the left operand, and types are not promoted."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, dtype: Any) -> None:
        self.builder, self.value, self.dtype = builder, value, np.dtype(dtype)
        self.width = value.type.count // (2 if self.dtype.kind == "c" else 1)

    @classmethod
    def full(cls, builder: ir.IRBuilder, number: Any, dtype: Any, width: int) -> "Vector":
        """Repeat a Python number, or a real LLVM scalar."""
        kind = np.dtype(dtype).kind
        layout = vector_type(np.dtype(dtype), width)
        if isinstance(number, ir.Value):
            single = builder.insert_element(layout(None), number, I32(0))
            return cls(builder, single, dtype).pick([0] * width)
        parts = [float(number), 0.0] if kind == "c" else [(float if kind == "f" else int)(number)]
        return cls(builder, layout(parts * width), dtype)

    @classmethod
    def leading(cls, builder: ir.IRBuilder, count: ir.Value, width: int) -> Any:
        """Return a mask that selects the first `count` lanes."""
        lanes = cls(builder, ir.VectorType(I32, width)(list(range(width))), np.int32)
        return lanes < builder.trunc(count, I32)

    def like(self, other: Any) -> "Vector":
        """Return `other` if it is a vector, and otherwise repeat it in this dtype and width."""
        if isinstance(other, Vector):
            return other
        return Vector.full(self.builder, other, self.dtype, self.width)

    def load(self, address: ir.Value, mask: Any = None) -> "Vector":
        """Read a vector like this one. Memory outside `mask` is not touched, and reads as zero."""
        layout = self.value.type
        source = pointer(self.builder, address, 0, layout)
        if mask is None:
            return self._with(self.builder.load(source, align=1, typ=layout))
        arguments = source, I32(1), self._match(mask), layout(None)
        return self._with(call(self.builder, self._name("masked.load") + ".p0", layout, *arguments))

    def store(self, address: ir.Value, mask: Any = None) -> None:
        """Write the lanes that `mask` selects, or all of them."""
        target = pointer(self.builder, address, 0, self.value.type)
        if mask is None:
            self.builder.store(self.value, target, align=1)
        else:
            arguments = self.value, target, I32(1), self._match(mask)
            call(self.builder, self._name("masked.store") + ".p0", ir.VoidType(), *arguments)

    def pick(self, lanes: Iterable[int], then: "Vector | None" = None) -> "Vector":
        """Take the given lanes from this vector followed by `then`."""
        parts = self.value.type.count // self.width
        order = [lane * parts + part for lane in lanes for part in range(parts)]
        indices, second = ir.VectorType(I32, len(order))(order), self if then is None else then
        return self._with(self.builder.shuffle_vector(self.value, second.value, indices))

    def interleave(self, other: "Vector") -> "Vector":
        """Take lanes from this vector and from `other` in turn."""
        return self.pick((at // 2 + at % 2 * self.width for at in range(2 * self.width)), other)

    def halves(self) -> tuple["Vector", "Vector"]:
        """Split the lanes in the middle."""
        return self.pick(range(self.width // 2)), self.pick(range(self.width // 2, self.width))

    @property
    def real(self) -> "Vector":
        return self.view(real_of(self.dtype)).pick(range(0, 2 * self.width, 2))

    @property
    def imag(self) -> "Vector":
        return self.view(real_of(self.dtype)).pick(range(1, 2 * self.width, 2))

    def view(self, dtype: Any) -> "Vector":
        """Reinterpret the bits."""
        width = self.width * self.dtype.itemsize // np.dtype(dtype).itemsize
        layout = vector_type(np.dtype(dtype), width)
        return Vector(self.builder, self.builder.bitcast(self.value, layout), dtype)

    def astype(self, dtype: Any) -> "Vector":
        """Widen, make complex, or convert between signed integers and floats."""
        dtype, kind = np.dtype(dtype), self.dtype.kind
        if dtype.kind == "c" and kind != "c":
            real = self.astype(real_of(dtype))
            return real.interleave(real.like(0)).view(dtype)
        if dtype.kind in "fc":
            name = "fpext" if kind in "fc" else "sitofp"
        else:
            name = {"f": "fptosi", "i": "sext"}.get(kind, "zext")
        converted = getattr(self.builder, name)(self.value, vector_type(dtype, self.width))
        return Vector(self.builder, converted, dtype)

    def multiply_add(self, factor: Any, total: "Vector") -> "Vector":
        """Return `self * factor + total`, fused if the CPU can."""
        operands = self.value, self.like(factor).value, total.value
        return self._with(call(self.builder, self._name("fmuladd"), self.value.type, *operands))

    def bits(self) -> ir.Value:
        """Turn a mask of up to 64 lanes into an int64 with one bit for each."""
        return self.builder.zext(self.builder.bitcast(self.value, ir.IntType(self.width)), I64)

    def branch(self, usual: Callable[[], Sequence[Any]], rare: Callable[[], Sequence[Any]]) -> Any:
        """Return the vectors of `usual` if this mask selects every lane, or else of `rare`."""
        builder, outcomes = self.builder, []
        is_usual = builder.icmp_unsigned("==", self.bits(), I64(2**self.width - 1))
        with builder.if_else(is_usual, likely=True) as branches:
            for branch, emit in zip(branches, (usual, rare), strict=True):
                with branch:
                    outcomes.append([(vector, builder.block) for vector in emit()])
        merged = []
        for (first, first_block), (second, second_block) in zip(*outcomes, strict=True):
            phi = builder.phi(first.value.type)
            phi.add_incoming(first.value, first_block)
            phi.add_incoming(second.value, second_block)
            merged.append(first._with(phi))
        return tuple(merged)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is not np.where:
            return NotImplemented
        mask, chosen, otherwise = arguments
        values = chosen._match(mask), chosen.value, chosen.like(otherwise).value
        return chosen._with(self.builder.select(*values))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any) -> Any:
        a: Any = self.like(operands[0])
        b: Any = self.like(operands[-1])
        builder, kind = self.builder, self.dtype.kind
        if ufunc is np.multiply and kind == "c":
            real, imag = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
            return real.interleave(imag).view(self.dtype)
        if ufunc in _INSTRUCTIONS:
            name = "f" * (kind in "fc") + _INSTRUCTIONS[ufunc]
        elif ufunc in _BITWISE:
            name = _BITWISE[ufunc]
        elif ufunc is np.right_shift:
            name = "ashr" if kind == "i" else "lshr"
        elif ufunc in _RELATIONS:
            return a._compare(_RELATIONS[ufunc], b)
        elif ufunc in _EXTREMES:
            best = np.where(b._compare(_EXTREMES[ufunc], a), b, a)
            return np.where(b != b, b, best) if kind == "f" else best
        elif ufunc is np.absolute:
            return self._with(call(builder, self._name("fabs"), a.value.type, a.value))
        elif ufunc is np.frexp:
            return _frexp(a)
        else:
            return _ldexp(a, b) if ufunc is np.ldexp else NotImplemented
        return self._with(getattr(builder, name)(a.value, b.value))

    def _compare(self, relation: str, other: "Vector") -> Any:
        floats = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
        name = {"f": floats, "i": "icmp_signed", "u": "icmp_unsigned"}[self.dtype.kind]
        mask = getattr(self.builder, name)(relation, self.value, other.value)
        return Vector(self.builder, mask, bool)

    def _with(self, value: ir.Value) -> "Vector":
        return Vector(self.builder, value, self.dtype)

    def _match(self, real: "Vector") -> ir.Value:
        """Repeat each lane of `real` for both components, if this vector is complex."""
        return (real.interleave(real) if self.dtype.kind == "c" else real).value

    def _name(self, operation: str) -> str:
        letter = "f" if self.dtype.kind in "fc" else "i"
        bits = 8 * real_of(self.dtype).itemsize
        return f"llvm.{operation}.v{self.value.type.count}{letter}{bits}"


def _frexp(number: Any) -> tuple[Any, Any]:
    """Split float64 lanes, with float exponents. Unlike NumPy, leave subnormal numbers whole."""
    power = (number.view(np.uint64) & 0x7FF << 52).view(np.float64)
    # Doubling changes every power of two, but neither zero nor infinity.
    field = np.where(power + power != power, power, 0.5).view(np.uint64)
    mantissa = (number.view(np.uint64) - field + (1022 << 52)).view(np.float64)
    # The last bits of 2**52 count in ones, which converts the integer without a slow instruction.
    return mantissa, (field >> 52 | 1075 << 52).view(np.float64) - (2**52 + 1022)


def _ldexp(number: Any, exponent: Any) -> Any:
    """Scale float64 or complex128 lanes in two steps, as the whole factor may be out of range."""
    whole = exponent.astype(np.int64)
    scaled = number.view(np.float64)
    for step in whole >> 1, whole - (whole >> 1):
        factor = ((step + 1023) << 52).view(np.float64)
        scaled = scaled * scaled._with(number._match(factor))
    return scaled.view(number.dtype)
