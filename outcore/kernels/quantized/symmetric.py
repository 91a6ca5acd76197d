"""Symmetric int8 for a model's weights: scales, codes and errors while the values are in cache.

The codes are those of SCALED mode with a narrow range. Floats are handled as their bits, which
order them by magnitude and need no float16 or bfloat16 in Numba.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numpy import float32, int32

from outcore.kernels.jit.compile import Input, Loop, Output, jit, jit_inline
from outcore.kernels.jit.lanes import address_of, emit_inline, load, store
from outcore.kernels.jit.vector import Vector, call
from outcore.kernels.quantized.loops import round_away

_LANES = 16
_RUN = 1024  # Errors are summed in float32 over runs of this many values.
_LARGEST = np.finfo(float32).max
LARGEST_VALUE = float32(1e38)  # Near the end of float32, 127 steps can round to infinity.
_ALMOST_HALF = float(np.nextafter(float32(0.5), float32(0)))


@emit_inline
def _read(builder: ir.IRBuilder, address: ir.Value) -> Any:
    return Vector.full(builder, 0, float32, _LANES).load(address)


@emit_inline
def _repeat(builder: ir.IRBuilder, number: ir.Value) -> Any:
    return Vector.full(builder, number, float32, _LANES)


@emit_inline
def _encode(builder: ir.IRBuilder, values: Any, scale: Any, target: ir.Value, tally: Any) -> Any:
    """Store the codes, and add to the squared errors, the squared values and the largest error."""
    steps = values * scale
    sign = steps.view(int32) & -(2**31)
    codes = (steps + (steps.like(_ALMOST_HALF).view(int32) | sign).view(float32)).astype(int32)
    narrow = builder.trunc(codes.value, ir.VectorType(ir.IntType(8), _LANES))
    Vector(builder, narrow, np.int8).store(target)
    # Counting in steps, and not in values, keeps the squares from overflowing.
    error = abs(steps - codes.astype(float32))
    worst = np.where(error > tally[2], error, tally[2])
    return error.multiply_add(error, tally[0]), steps.multiply_add(steps, tally[1]), worst


@emit_inline
def _fold(builder: ir.IRBuilder, lanes: Any, op: str) -> Any:
    while lanes.width > 1:
        first, second = lanes.halves()
        lanes = first + second if op == "add" else np.where(first > second, first, second)
    return builder.fpext(builder.extract_element(lanes.value, ir.IntType(32)(0)), ir.DoubleType())


@emit_inline
def _from_half(builder: ir.IRBuilder, bits: ir.Value) -> Any:
    """Widen float16 by scaling its bits, which needs no instruction that a CPU may lack."""
    word = Vector.full(builder, 0, np.int16, _LANES).load(bits).astype(int32)
    size = (word & 0x7FFF) << 13
    finite = (size.view(float32) * 2.0**112).view(int32)
    return (np.where(size < 0x7C00 << 13, finite, 0x7F800000) | (word & -(2**31))).view(float32)


@emit_inline
def _from_bfloat(builder: ir.IRBuilder, bits: ir.Value) -> Any:
    return (Vector.full(builder, 0, np.uint16, _LANES).load(bits).astype(int32) << 16).view(float32)


@emit_inline
def _raise_peak(builder: ir.IRBuilder, peak: Any, values: Any) -> Any:
    """Compare as integers, where NaN is greatest."""
    bits, held = values.view(int32) & 0x7FFFFFFF, peak.view(int32)
    return np.where(bits > held, bits, held).view(float32)


@emit_inline
def _fold_peak(builder: ir.IRBuilder, peak: Any) -> Any:
    name, bits = f"llvm.vector.reduce.smax.v{_LANES}i32", peak.view(int32).value
    largest = builder.bitcast(call(builder, name, ir.IntType(32), bits), ir.FloatType())
    return builder.fpext(largest, ir.DoubleType())


@jit_inline
def _widen(source: int, count: int, kind: int, spare: int) -> Any:
    """Read up to a vector of values. A shorter one passes through `spare`, and ends in zeros."""
    if count < _LANES:
        store(_repeat(float32(0)), spare, 0, _repeat(float32(0)))
        for i in range(count * (2 if kind else 4)):
            store(np.uint8(0), spare, i, load(np.uint8(0), source, i))
        source = spare
    return _read(source) if kind == 0 else _from_half(source) if kind == 1 else _from_bfloat(source)


@jit_inline
def _find_scaling(peak: Any) -> Any:
    scale = min(float32(127) / peak, _LARGEST)
    return scale, float32(127) / scale / float32(127)


@cache
def make_row_quantizer(dtype: str) -> Loop:
    """Return the loop for blocks that lie within the rows. It gives False at NaN or a huge value.

    `data` has the bytes of a matrix. The loop fills `codes` and `steps`, and adds to `tally`.
    """
    kind = ("float32", "float16", "bfloat16").index(dtype)
    size = 2 if kind else 4

    def quantize_rows(data: Input, block: int, codes: Output, steps: Output, tally: Output) -> bool:
        spare, zeros, columns = np.empty(4 * _LANES, np.uint8), _repeat(float32(0)), codes.shape[1]
        at, squares, total, largest = address_of(spare), 0.0, 0.0, tally[2]
        for row in range(len(codes)):
            source = address_of(data) + row * columns * size
            target = address_of(codes) + row * columns
            for group in range(steps.shape[1]):
                start, stop, peaks = group * block, min(columns, (group + 1) * block), zeros
                for i in range(start, stop, _LANES):
                    peaks = _raise_peak(peaks, _widen(source + i * size, stop - i, kind, at))
                peak = float32(_fold_peak(peaks))
                if not peak <= LARGEST_VALUE:
                    return False
                scale, step = _find_scaling(peak)
                steps[row, group], scales, unit = step, _repeat(scale), np.float64(step)
                for first in range(start, stop, _RUN):
                    sums = zeros, zeros, zeros
                    for i in range(first, min(stop, first + _RUN), _LANES):
                        values = _widen(source + i * size, stop - i, kind, at)
                        is_short = stop - i < _LANES
                        sums = _encode(values, scales, at if is_short else target + i, sums)
                        for j in range(stop - i if is_short else 0):
                            store(np.int8(0), target, i + j, load(np.int8(0), at, j))
                    squares += _fold(sums[0], "add") * unit * unit
                    total += _fold(sums[1], "add") * unit * unit
                    largest = max(largest, _fold(sums[2], "max") * unit)
        tally[0], tally[1], tally[2] = tally[0] + squares, tally[1] + total, largest
        return True

    return jit(quantize_rows)


@jit
def quantize_columns(
    values: Input, peaks: Input, codes: Output, steps: Output, tally: Output
) -> None:
    """Quantize float32 rows that share one finite peak in each column."""
    scales, sums = np.empty_like(peaks), np.zeros((3, len(peaks)), float32)
    for j in range(len(peaks)):
        scales[j], steps[j] = _find_scaling(peaks[j])
    for i in range(len(values)):
        for j in range(len(peaks)):
            exact = values[i, j] * scales[j]
            error = abs(exact - round_away(exact))
            codes[i, j] = int32(round_away(exact))
            sums[0, j] += error * error
            sums[1, j] += exact * exact
            sums[2, j] = max(sums[2, j], error)
    for j in range(len(peaks)):
        unit = np.float64(steps[j])
        tally[0] += sums[0, j] * unit * unit
        tally[1] += sums[1, j] * unit * unit
        tally[2] = max(tally[2], sums[2, j] * unit)
