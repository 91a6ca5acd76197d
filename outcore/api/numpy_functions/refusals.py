"""Refusing a NumPy function, with the name of what to use instead."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from outcore.base.errors import UnsupportedError

# Each of these gives the same answer as the NumPy function, under the condition that it states.
_SUBSTITUTES: dict[Any, str] = {
    np.linalg.inv: "oc.cho_inverse(oc.cholesky(a)) if the matrix a is symmetric positive definite",
    np.linalg.det: "np.linalg.slogdet(a) for its sign and its logarithm",
    np.linalg.pinv: "oc.lstsq(x, y, shortest=True) for its product with y",
    **dict.fromkeys([np.linalg.svd, np.linalg.svdvals], "oc.svd(x, k) for the k largest values"),
    **dict.fromkeys(
        [np.linalg.eigh, np.linalg.eigvalsh], "oc.eigh(a, k) for the k highest eigenvalues"
    ),
    **dict.fromkeys([np.partition, np.argpartition], "oc.topk(x, k) for the k largest elements"),
    (np.add, "accumulate"): "np.cumsum(x, axis)",
    (np.multiply, "accumulate"): "np.cumprod(x, axis)",
}
# These work on each line along an axis, and keep its length.
_BY_LINE = {
    np.sort: "np.sort",
    np.argsort: "np.argsort",
    np.fft.fft: "np.fft.fft",
    np.fft.ifft: "np.fft.ifft",
}


def make_refusal(what: str, function: Any = None) -> UnsupportedError:
    """Return the error for `what`, which is a use of `function`."""
    return _refuse(what, _SUBSTITUTES.get(function))


def refuse_call(
    what: str, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> UnsupportedError:
    """Do as `make_refusal` does, with a substitute that suits the arguments."""
    if function not in _BY_LINE:
        return make_refusal(what, function)
    given = inspect.signature(function).bind(*arguments, **keywords).arguments
    x, axis = given.pop("a"), given.setdefault("axis", -1)
    # A vector would be one block, so mapping would hold all that computing it does.
    if np.ndim(x) < 2 or axis is None or given.get("n") is not None:
        return _refuse(what, None)
    options = ", ".join(f"{name}={value!r}" for name, value in given.items())
    tensor = "x.todense()" if getattr(x, "is_sparse", False) else "x"
    mapped = f"lambda b: {_BY_LINE[function]}(b, {options})"
    call = f"oc.map_blocks({mapped}, {tensor}, whole_axes={axis})"
    return _refuse(what, f"{call} if one line along that axis fits in memory")


def _refuse(what: str, substitute: str | None) -> UnsupportedError:
    use = f"use {substitute}; or " if substitute else ""
    return UnsupportedError(
        f"{what} is not supported on a tensor; {use}call .compute() first if it fits in memory"
    )
