"""Refusing a NumPy function, with the name of what to use instead."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.base.errors import UnsupportedError

_POSITIVE_DEFINITE = "if the matrix a is symmetric positive definite"
# Each of these gives the same answer as the NumPy function, under the condition that it states.
_SUBSTITUTES: dict[Any, str] = {
    np.linalg.inv: f"oc.cho_inverse(oc.cholesky(a)) {_POSITIVE_DEFINITE}",
    np.linalg.det: "np.linalg.slogdet",
    np.linalg.pinv: "oc.lstsq(x, y) for its product with y",
    **dict.fromkeys([np.linalg.svd, np.linalg.svdvals], "oc.svd(x, k) for the k largest values"),
    **dict.fromkeys(
        [np.linalg.eigh, np.linalg.eigvalsh], "oc.eigh(a, k) for the k highest eigenvalues"
    ),
    np.sort: "oc.map_blocks(np.sort, x, whole_axes=-1) to sort along the last axis",
    np.argsort: "oc.map_blocks(np.argsort, x, whole_axes=-1) to sort along the last axis",
    np.fft.fft: "oc.map_blocks(np.fft.fft, x, whole_axes=-1) to transform the last axis",
    np.fft.ifft: "oc.map_blocks(np.fft.ifft, x, whole_axes=-1) to transform the last axis",
    (np.add, "accumulate"): "np.cumsum(x, axis)",
    (np.multiply, "accumulate"): "np.cumprod(x, axis)",
}


def make_refusal(what: str, function: Any = None) -> UnsupportedError:
    """Return the error for `what`, which is a use of `function`."""
    use = f"use {_SUBSTITUTES[function]}; or " if function in _SUBSTITUTES else ""
    return UnsupportedError(
        f"{what} is not supported on a tensor; {use}call .compute() first if it fits in memory"
    )
