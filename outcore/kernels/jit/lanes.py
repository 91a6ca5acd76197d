"""SIMD values for writing numba intrinsics: each operation emits one LLVM vector instruction.

Spelling the lanes out fixes the order of floating-point operations, which the auto-vectoriser may
change only under fastmath. LLVM cuts a vector to the registers that the CPU has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils

# Untyped, because callers leave out the first parameter, which is numba's typing context.
intrinsic: Any = extending.intrinsic

CACHE_LINE = 64
BOOL = np.dtype(bool)
INT64 = np.dtype("int64")
_I32 = ir.IntType(32)


def vector_type(dtype: np.dtype, width: int) -> ir.VectorType:
    if dtype.kind == "f":
        return ir.VectorType(ir.DoubleType() if dtype.itemsize == 8 else ir.FloatType(), width)
    return ir.VectorType(ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize), width)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _suffix(dtype: np.dtype, width: int) -> str:
    return f"v{width}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


@dataclass(frozen=True)
class Vector:
    """Lanes of one dtype. Integers wrap, and floats follow IEEE."""

    builder: ir.IRBuilder
    value: ir.Value
    dtype: np.dtype

    @classmethod
    def full(cls, builder: ir.IRBuilder, scalar: Any, dtype: np.dtype, width: int) -> Vector:
        """Copies of a Python number or of an LLVM scalar."""
        kind = vector_type(dtype, width)
        if not isinstance(scalar, ir.Value):
            number = float(scalar) if dtype.kind == "f" else int(scalar)
            return cls(builder, ir.Constant(kind, [number] * width), dtype)
        single = builder.insert_element(ir.Constant(kind, None), scalar, _I32(0))
        return cls(builder, single, dtype).pick([0] * width)

    @classmethod
    def leading(cls, builder: ir.IRBuilder, count: ir.Value, width: int) -> Vector:
        """The mask of the first `count` lanes, for an int64 count from 0 to `width`."""
        int32 = np.dtype("int32")
        lanes = cls(builder, ir.Constant(vector_type(int32, width), list(range(width))), int32)
        return lanes.compare("<", builder.trunc(count, _I32))

    @classmethod
    def load(
        cls,
        builder: ir.IRBuilder,
        address: ir.Value,
        dtype: np.dtype,
        width: int,
        mask: Vector | None = None,
    ) -> Vector:
        """Consecutive elements. Lanes outside `mask` are zero, and their memory is not touched."""
        kind = vector_type(dtype, width)
        pointer = builder.bitcast(address, kind.as_pointer())
        if mask is None:
            return cls(builder, builder.load(pointer, align=1, typ=kind), dtype)
        name = f"llvm.masked.load.{_suffix(dtype, width)}.p0"
        zeros = ir.Constant(kind, None)
        return cls(builder, call(builder, name, kind, pointer, _I32(1), mask.value, zeros), dtype)

    def store(self, address: ir.Value, mask: Vector | None = None) -> None:
        pointer = self.builder.bitcast(address, self.value.type.as_pointer())
        if mask is None:
            self.builder.store(self.value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(self.dtype, self.width)}.p0"
            call(self.builder, name, ir.VoidType(), self.value, pointer, _I32(1), mask.value)

    @property
    def width(self) -> int:
        return self.value.type.count

    def like(self, other: Any, dtype: np.dtype | None = None) -> Vector:
        if isinstance(other, Vector):
            return other
        return Vector.full(self.builder, other, self.dtype if dtype is None else dtype, self.width)

    def _emit(self, instruction: str, other: Any) -> Vector:
        emit = getattr(self.builder, "f" + instruction if self.dtype.kind == "f" else instruction)
        return Vector(self.builder, emit(self.value, self.like(other).value), self.dtype)

    def __add__(self, other: Any) -> Vector:
        return self._emit("add", other)

    def __sub__(self, other: Any) -> Vector:
        return self._emit("sub", other)

    def __mul__(self, other: Any) -> Vector:
        return self._emit("mul", other)

    def __truediv__(self, other: Any) -> Vector:
        return self._emit("div", other)

    def __and__(self, other: Any) -> Vector:
        return self._emit("and_", other)

    def __or__(self, other: Any) -> Vector:
        return self._emit("or_", other)

    def __lshift__(self, other: Any) -> Vector:
        return self._emit("shl", other)

    def __rshift__(self, other: Any) -> Vector:
        return self._emit("ashr" if self.dtype.kind == "i" else "lshr", other)

    def sqrt(self) -> Vector:
        name = f"llvm.sqrt.{_suffix(self.dtype, self.width)}"
        root = call(self.builder, name, self.value.type, self.value)
        return Vector(self.builder, root, self.dtype)

    def compare(self, relation: str, other: Any) -> Vector:
        """The mask of `self <relation> other`. As in Python, only != holds for a NaN."""
        floats = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
        name = {"f": floats, "i": "icmp_signed", "u": "icmp_unsigned"}[self.dtype.kind]
        mask = getattr(self.builder, name)(relation, self.value, self.like(other).value)
        return Vector(self.builder, mask, BOOL)

    def where(self, mask: Vector, otherwise: Any) -> Vector:
        chosen = self.builder.select(mask.value, self.value, self.like(otherwise).value)
        return Vector(self.builder, chosen, self.dtype)

    def view(self, dtype: np.dtype) -> Vector:
        kind = vector_type(dtype, self.width)
        return Vector(self.builder, self.builder.bitcast(self.value, kind), dtype)

    def astype(self, dtype: np.dtype) -> Vector:
        """Widen, or convert between signed integers and floats."""
        if dtype.kind == "f":
            name = "fpext" if self.dtype.kind == "f" else "sitofp"
        else:
            name = {"f": "fptosi", "i": "sext"}.get(self.dtype.kind, "zext")
        converted = getattr(self.builder, name)(self.value, vector_type(dtype, self.width))
        return Vector(self.builder, converted, dtype)

    def pick(self, lanes: Iterable[int], then: Vector | None = None) -> Vector:
        """The given lanes of this vector followed by `then`."""
        order = list(lanes)
        indices = ir.Constant(ir.VectorType(_I32, len(order)), order)
        picked = self.builder.shuffle_vector(self.value, (then or self).value, indices)
        return Vector(self.builder, picked, self.dtype)

    def bits(self) -> ir.Value:
        """A mask as an integer with one bit a lane."""
        return self.builder.bitcast(self.value, ir.IntType(self.width))

    def all(self) -> ir.Value:
        return self.builder.icmp_unsigned("==", self.bits(), ir.IntType(self.width)(-1))


def either(
    builder: ir.IRBuilder,
    condition: ir.Value,
    usual: Callable[[], Sequence[Vector]],
    otherwise: Callable[[], Sequence[Vector]],
) -> tuple[Vector, ...]:
    """A branch: the vectors that `usual` emits if `condition` holds, or else `otherwise`'s."""
    outcomes, blocks = [], []
    with builder.if_else(condition, likely=True) as branches:
        for branch, emit in zip(branches, (usual, otherwise), strict=True):
            with branch:
                outcomes.append(emit())
                blocks.append(builder.block)
    merged = []
    for options in zip(*outcomes, strict=True):
        phi = builder.phi(options[0].value.type)
        for option, block in zip(options, blocks, strict=True):
            phi.add_incoming(option.value, block)
        merged.append(Vector(builder, phi, options[0].dtype))
    return tuple(merged)


def prefetch(builder: ir.IRBuilder, address: ir.Value, ahead: ir.Value, size: int) -> None:
    """Ask for `size` bytes from `ahead` bytes past `address`. Any address is harmless."""
    start = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [ahead])
    for offset in range(0, size, CACHE_LINE):
        line = builder.gep(start, [_I32(offset)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))
