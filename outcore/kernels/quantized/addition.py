"""QuantizedAdd, bit for bit as TensorFlow computes it on an x86 CPU."""

from typing import Any

import numpy as np
from numpy import float32, float64

from outcore.base.errors import InvalidArgumentError
from outcore.kernels.quantized.grouped import round_away
from outcore.kernels.quantized.ops import Bound, Range, check_factor_range

_INT32 = np.iinfo(np.int32)


@np.errstate(all="ignore")
def sum_range(min_x: Bound, max_x: Bound, min_y: Bound, max_y: Bound) -> Range:
    """Return the bounds of `quantized_add`'s result."""
    x = check_factor_range("x", min_x, max_x, "QuantizedAdd")
    y = check_factor_range("y", min_y, max_y, "QuantizedAdd")
    reach = max(map(abs, (*x, *y))) * float32(2**14)
    if not np.isfinite(2 * reach):
        raise InvalidArgumentError(
            f"QuantizedAdd: the ranges [{x[0]!s}, {x[1]!s}] and [{y[0]!s}, {y[1]!s}] give the sum "
            "an infinite one; pass bounds within 1e34 of zero"
        )
    return -reach, reach


def _tabulate(lo: float32, hi: float32, reach: float32, is_single: bool) -> np.ndarray:
    """Return each quint8 code as a qint32 one, for the range from `-reach` to `reach`."""
    step = float64(hi - lo) * (256 / 255) / 256
    base = float64(round_away(np.asarray(lo / float32(step))) * float32(step))
    values = (base + np.arange(256) * step).astype(float32).astype(float64)
    scale = 2**32 / (float64(2 * reach) * (2**32 / (2**32 - 1)))
    codes = round_away(values * scale) - round_away(np.asarray(float64(-reach) * scale)) - 2**31
    # TensorFlow converts a lone element itself, and all others along the line through two codes.
    if not is_single:
        codes = codes[0] + np.arange(256) * (codes[1] - codes[0])
    return codes.clip(_INT32.min, _INT32.max).astype(np.int32)


@np.errstate(all="ignore")
def quantized_add(
    x: np.ndarray, y: np.ndarray, *bounds: Any, single: str | None, out: np.ndarray
) -> np.ndarray:
    """Add two quint8 arrays. `single` names the operand that has one element, if either has."""
    from outcore.kernels.quantized import loops

    reach, (min_x, max_x, min_y, max_y) = sum_range(*bounds)[1], map(float32, bounds)
    x_table = _tabulate(min_x, max_x, reach, single == "x")
    y_table = _tabulate(min_y, max_y, reach, single == "y")
    for pieces in loops.cut_flat_pieces([x, y], out, out.dtype):
        loops.add_looked_up(*pieces, x_table, y_table)
    return out
