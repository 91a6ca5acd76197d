"""Feeding arrays of any strides to a loop that takes flat, contiguous ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_BUFFER = 2**16


def flat_pieces(
    inputs: Sequence[np.ndarray], out: np.ndarray, produced: np.dtype
) -> Iterator[tuple[np.ndarray, ...]]:
    """Matching pieces of the broadcast `inputs`, then of `out` as dtype `produced`.

    Whatever is not contiguous passes through a buffer of 2**16 elements.
    """
    arrays = (*inputs, out)
    if out.dtype == produced and all(_is_plain(array, out.shape) for array in arrays):
        yield tuple(array.reshape(-1) for array in arrays)
        return
    access: Any = [["readonly", "contig", "aligned", "nbo"]] * len(inputs)
    with np.nditer(
        arrays,
        ["external_loop", "buffered", "grow_inner", "zerosize_ok"],
        [*access, ["writeonly", "contig", "aligned"]],
        [*(array.dtype for array in inputs), produced],
        casting="unsafe",
        buffersize=_BUFFER,
    ) as pieces:
        for *sources, target in pieces:
            # Older NumPy may hand over a broadcast input with stride 0 in spite of "contig".
            yield *map(np.ascontiguousarray, sources), target


def _is_plain(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    flags = array.flags
    return array.shape == shape and flags.c_contiguous and flags.aligned and array.dtype.isnative
