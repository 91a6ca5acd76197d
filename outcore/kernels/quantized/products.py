"""Products with 8-bit codes, which accumulate in place."""

from typing import NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Shape, ceil_div, round_up, split
from outcore.kernels.jit.vector import allocate_aligned

CODE_DEPTH = 512  # This many terms are summed in 32 bits, where they cannot overflow.
MOST_PACKED_ROWS = 64  # More rows of activations than this repay a call to BLAS.


class Weights(NamedTuple):
    """A matrix of codes, which stand for `(code - shift) * step + base`."""

    codes: np.ndarray
    line: tuple[np.ndarray, ...]  # These are the shift, and each group's step and base.
    groups: Shape
    offsets: Shape  # This is the place of the first code in its group.


def _allocate_zeros(shape: Shape, dtype: str) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return allocate_aligned(size).view(dtype).reshape(shape)


def _arrange(weights: Weights) -> tuple[bool, tuple]:
    """Say whether the codes' columns are contiguous, and give the loops' arguments that way up."""
    codes, (shift, *terms), groups, offsets = weights
    terms = list(np.broadcast_arrays(*terms))
    if is_transposed := codes.strides[0] == 1 and codes.strides[1] != 1:
        codes, terms = codes.T, [each.T for each in terms]
        groups, offsets = groups[::-1], offsets[::-1]
    codes = codes if codes.strides[1] == 1 else np.ascontiguousarray(codes)
    steps, bases = (np.array(each, order="C") for each in terms)
    return is_transposed, (codes, shift[()], steps, bases, np.array([*groups, *offsets]))


def decode_weights(weights: Weights) -> np.ndarray:
    """Return the float32 values of a piece of the weights."""
    from outcore.kernels.quantized import product_loops as loops

    is_transposed, arguments = _arrange(weights)
    values = buffers.empty(arguments[0].shape, np.float32)
    loops.decode_weights(*arguments, values)
    return values.T if is_transposed else values


def pack_rows(rows: np.ndarray) -> np.ndarray:
    """Return float32 activations as (panel, position, row), for `add_weight_product`."""
    from outcore.kernels.quantized.product_loops import FEW_ROWS, WIDTH

    width = 1 if len(rows) <= FEW_ROWS else WIDTH
    panels = _allocate_zeros((ceil_div(len(rows), width), rows.shape[1], width), "float32")
    for panel, span in zip(panels, split(range(len(rows)), width), strict=True):
        panel[:, : len(span)] = rows[span.start : span.stop].T
    return panels


def add_weight_product(total: np.ndarray, panels: np.ndarray, weights: Weights) -> None:
    """Add the product of packed activations and weights to `total`."""
    from outcore.kernels.quantized import product_loops as loops

    is_transposed, arguments = _arrange(weights)
    count, width, columns = len(panels), panels.shape[2], total.shape[1]
    if width == 1:
        shape = (1, 16384)
    else:
        shape = (loops.HEIGHT, 2048) if is_transposed else (32, 32 * loops.HEIGHT)
    sums = _allocate_zeros((count, round_up(columns, loops.HEIGHT), width), "float32")
    is_affine = bool(arguments[1] or arguments[3].any())
    loop = loops.make_weight_product(is_affine, is_transposed, width == 1)
    loop(panels, sums, _allocate_zeros(shape, "float32"), *arguments)
    for panel, span in zip(sums, split(range(len(total)), width), strict=True):
        total[span.start : span.stop] += panel[:columns, : len(span)].T


def add_code_product(
    total: np.ndarray, a: np.ndarray, b: np.ndarray, a_zeros: np.ndarray, b_zeros: np.ndarray
) -> None:
    """Add `(a - a_zeros) @ (b - b_zeros)` to an int64 `total`, for up to `CODE_DEPTH` terms.

    The zeros are a column and a row of int64, or single numbers.
    """
    from outcore.kernels.quantized import product_loops as loops

    (rows, depth), columns = a.shape, b.shape[1]
    # The loop takes 16-bit operands. A zero far outside the codes is made up for afterwards.
    a_near, b_near = (each.clip(-256, 256).astype(np.int16) for each in (a_zeros, b_zeros))
    # The margin keeps the rows from lying a power of two apart, where they share cache sets.
    left = _allocate_zeros((round_up(rows, loops.HEIGHT), round_up(depth, 2) + 32), "int16")
    np.subtract(a, a_near, out=left[:rows, :depth])
    shape = ceil_div(columns, loops.CODE_WIDTH), ceil_div(depth, 2), loops.CODE_WIDTH, 2
    panels = _allocate_zeros(shape, "int16")
    loops.pack_pairs(b, np.broadcast_to(b_near, (1, columns))[0].copy(), panels)
    assert columns == 1 or total.strides[1] == 8, "the loop needs contiguous rows"
    loops.multiply_codes(left, panels, (total.ctypes.data, *total.strides), rows, columns)
    a_far, b_far = a_zeros - a_near, b_zeros - b_near
    if a_far.any() or b_far.any():
        total -= a_far * (b.sum(0, np.int64, keepdims=True) - depth * b_zeros)
        total -= left[:rows].sum(1, np.int64, keepdims=True) * b_far
